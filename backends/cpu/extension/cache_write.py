"""Hands the storing of a cache's new tokens to the SIMD extension, which casts and quantises."""

from typing import Any, SupportsIndex

import numpy as np

from ....backend_api import Kernel
from ....backend_api.calls import CacheWriteCall
from ..primitives import Array, name_of
from .calls import NO_FLOAT64


def kernels(extension: Any, build: int, threads: SupportsIndex) -> list[Kernel]:
    def write(call: CacheWriteCall) -> list[Array]:
        planes, key, value, dtype, slots, codec = call
        extension.write_cache(
            build=build,
            threads=threads,
            dtype=dtype,
            codec=codec,
            slots=np.ascontiguousarray(slots),
            key=key,
            key_dtype=name_of(key.dtype),
            value=value,
            value_dtype=name_of(value.dtype),
            k=planes[0],
            v=planes[1],
            k_scales=codec and planes[2],
            v_scales=codec and planes[3],
        )
        return planes

    return [Kernel(name="simd", op="update_cache", run=write, features={"codec"}, check=_declines)]


def _declines(call: CacheWriteCall) -> str | None:
    is_wide = call.dtype == "float64" or call.key.itemsize == 8 or call.value.itemsize == 8
    return NO_FLOAT64 if is_wide else None
