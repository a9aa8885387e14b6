"""Hands the activations to the SIMD extension."""

from functools import partial
from typing import Any

from ....backend_api import Kernel
from ....backend_api.calls import GeluCall
from ..primitives import name_of
from .calls import INVARIANT, NO_FLOAT64, Run, Simd, mapped_elements


def kernels(simd: Simd) -> list[Kernel]:
    ops = "relu", "sigmoid", "silu", "mish", "leaky_relu", "softplus", "elu"
    each = [simd.kernel(op, partial(_activation, op), INVARIANT) for op in ops]
    return [*each, simd.kernel("gelu", _gelu, INVARIANT | {"approximate"})]


def _gelu(simd: Simd, call: GeluCall) -> Run | str:
    return _activation("gelu_tanh" if call.approximate else "gelu", simd, call)


def _activation(op: str, simd: Simd, call: Any) -> Run | str:
    if call.x.itemsize == 8:
        return NO_FLOAT64
    number = getattr(call, "parameter", None)
    function = simd.bound("elementwise", op=op, dtype=name_of(call.x.dtype), number=number)
    return lambda call: mapped_elements(function, call.x)
