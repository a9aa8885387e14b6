"""Hands the storing of a cache's new tokens to the SIMD extension, which casts and quantises."""

import numpy as np

from ....backend_api import Kernel
from ....backend_api.calls import CacheWriteCall
from ....backend_api.codes import sides_of
from ..primitives import Array, name_of
from .calls import INVARIANT, NO_FLOAT64, Run, Simd


def kernels(simd: Simd) -> list[Kernel]:
    return [simd.kernel("update_cache", _write, INVARIANT | {"codec"})]


def _write(simd: Simd, call: CacheWriteCall) -> Run | str:
    key_dtype, value_dtype = name_of(call.key.dtype), name_of(call.value.dtype)
    if "float64" in (call.dtype, key_dtype, value_dtype):
        return NO_FLOAT64
    k_codec, v_codec = sides_of(call.codec) if call.codec else (None, None)
    write = simd.bound(
        "write_cache",
        dtype=call.dtype,
        k_codec=k_codec,
        v_codec=v_codec,
        key_dtype=key_dtype,
        value_dtype=value_dtype,
        slots=np.ascontiguousarray(call.slots),
    )

    def run(call: CacheWriteCall) -> list[Array]:
        planes = call.planes
        k_scales, v_scales = planes[2:] or (None, None)
        write(
            key=call.key,
            value=call.value,
            k=planes[0],
            v=planes[1],
            k_scales=k_scales,
            v_scales=v_scales,
        )
        return planes

    return run
