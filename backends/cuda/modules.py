"""Module ops, activations and selection on torch's own kernels.

gelu and log_softmax are left to the fallback: torch's lose their relative accuracy in the tails.
So is batch_norm in training, where torch's variance can overflow.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...backend_api import Kernel
from ...backend_api.calls import (
    AxisCall,
    BatchNormCall,
    ConvCall,
    LinearCall,
    ParametricCall,
    PoolCall,
    TopkCall,
)
from ...backend_api.dtypes import FLOAT32_MAX
from ...backend_api.ops import KERNEL_OPS
from .guard import guarded
from .primitives import allows_tf32


def _linear(call: LinearCall) -> Tensor:
    return F.linear(call.x, call.weight, call.bias)


def _conv2d(call: ConvCall) -> Tensor:
    # `F.conv2d` would use TF32 unless the user had turned it off.
    cudnn = torch.backends.cudnn
    return torch._convolution(
        call.x, call.weight, call.bias, call.stride, call.padding, call.dilation, False, (0, 0),
        call.groups, cudnn.benchmark, cudnn.deterministic, cudnn.enabled, allows_tf32(),
    )  # fmt: skip


def _max_pool2d(call: PoolCall) -> Tensor:
    return F.max_pool2d(call.x, call.kernel_size, call.stride, call.padding)


def _avg_pool2d(call: PoolCall) -> Tensor:
    return F.avg_pool2d(
        call.x, call.kernel_size, call.stride, call.padding, False, call.count_include_pad
    )


def _batch_norm(call: BatchNormCall) -> tuple[Tensor, Tensor | None, Tensor | None]:
    x = call.x
    dtype = torch.promote_types(x.dtype, torch.float32)
    mean, var, weight, bias = (
        None if vector is None else vector.to(dtype)
        for vector in (call.running_mean, call.running_var, call.weight, call.bias)
    )
    y = torch.native_batch_norm(x, weight, bias, mean, var, False, call.momentum, call.eps)[0]
    return y, call.running_mean, call.running_var


def _softplus(call: ParametricCall) -> Tensor:
    # Past 40, log1p(exp(x)) is x even in float64. torch's own threshold of 20 is too early.
    return F.softplus(call.x, call.parameter, 40)


def _argmax(call: AxisCall) -> Tensor:
    return call.x.argmax(call.axis, keepdim=True).int()


def _topk(call: TopkCall) -> tuple[Tensor, Tensor]:
    """By a stable sort, since `torch.topk` may break ties either way."""
    ordered = call.x.sort(dim=call.axis, descending=True, stable=True)
    values, indices = (x.narrow(call.axis, 0, call.k) for x in ordered)
    return values.contiguous(), indices.int()


def _bind(run: Callable[[Any], Any], call: Any) -> Callable[[Any], Any] | str:
    if any(0 in getattr(field, "shape", ()) for field in call):
        return "torch refuses some empty arrays"
    if abs(getattr(call, "parameter", 0)) > FLOAT32_MAX:
        return "torch refuses a parameter beyond float32"
    return run


_OPS: dict[Any, Callable[[Any], Any]] = {
    "linear": _linear,
    "conv2d": _conv2d,
    "max_pool2d": _max_pool2d,
    "avg_pool2d": _avg_pool2d,
    "batch_norm": _batch_norm,
    "relu": lambda call: F.relu(call.x),
    "leaky_relu": lambda call: F.leaky_relu(call.x, call.parameter),
    "sigmoid": lambda call: torch.sigmoid(call.x),
    "silu": lambda call: F.silu(call.x),
    "mish": lambda call: F.mish(call.x),
    "softplus": _softplus,
    "elu": lambda call: F.elu(call.x, call.parameter),
    "softmax": lambda call: torch.softmax(call.x, call.axis),
    "argmax": _argmax,
    "topk": _topk,
}
_FEATURES = {"weight", "bias", "stride", "padding", "dilation", "groups", "count_include_pad"}

KERNELS = [
    Kernel(
        name="torch",
        op=op,
        bind=partial(_bind, guarded(run)),
        features=_FEATURES & set(KERNEL_OPS[op].record._field_defaults),
        trusted=True,
    )
    for op, run in _OPS.items()
]
