"""Ops that MLX does better than the fallback's composition of primitives."""

import math
from collections.abc import Callable
from functools import partial

import mlx.core as mx

from ...backend_api import Kernel
from ...backend_api.calls import (
    ConvCall,
    ElementwiseCall,
    LinearCall,
    TopkCall,
)
from . import delta_rule, store
from .norms import Norms
from .primitives import MlxPrimitives
from .rope import Rope


def kernels(p: MlxPrimitives) -> list[Kernel]:
    ops, norms = _Ops(p), Norms(p)
    kernel = partial(Kernel, name="mlx", trusted=True)
    conv_features = {"bias", "stride", "padding", "dilation", "groups"}
    return [
        kernel(op="linear", run=ops.linear, features={"bias"}),
        kernel(op="conv2d", bind=ops.bind_conv2d, features=conv_features),
        kernel(op="rms_norm", bind=norms.bind_rms_norm, features={"weight"}),
        kernel(op="layer_norm", bind=norms.bind_layer_norm, features={"weight", "bias"}),
        kernel(op="rope", bind=Rope(p).bind, features={"interleaved", "rotary_dim", "inv_freq"}),
        kernel(op="sigmoid", run=ops.sigmoid, features={"invariant"}),
        kernel(op="silu", run=ops.silu, features={"invariant"}),
        kernel(op="topk", run=ops.topk, features={"invariant"}),
        kernel(
            op="gated_delta_rule", bind=partial(delta_rule.bind, p), features=delta_rule.FEATURES
        ),
        kernel(op="update_cache", bind=partial(store.bind, p), features={"invariant"}),
    ]


class _Ops:
    """MLX's own refuse many empty arrays, so none is given one."""

    def __init__(self, p: MlxPrimitives) -> None:
        self.p, self.device = p, p.device

    def linear(self, call: LinearCall) -> mx.array:
        p, (*leading, inputs) = self.p, call.x.shape
        rows, weight = (
            p.reshape(call.x, (math.prod(leading), inputs)),
            p.permute(call.weight, (1, 0)),
        )
        if call.bias is None:
            y = mx.matmul(rows, weight, stream=self.device)
        else:
            y = mx.addmm(call.bias, rows, weight, stream=self.device)
        return p.reshape(y, (*leading, weight.shape[1]))

    def bind_conv2d(self, like: ConvCall) -> Callable[[ConvCall], mx.array] | str:
        is_huge = max(*like.stride, *like.padding, *like.dilation) >= 2**30
        return "counts in 32 bits" if is_huge else self._conv2d

    def _conv2d(self, call: ConvCall) -> mx.array:
        p = self.p
        x, weight = (p.permute(each, (0, 2, 3, 1)) for each in (call.x, call.weight))
        if x.size == 0 or weight.size == 0:
            y = p.full((x.shape[0], *call.out_size, weight.shape[0]), 0, p.dtype_of(x))
        else:
            geometry = call.stride, call.padding, call.dilation, call.groups
            y = p.fitting(mx.conv2d(x, weight, *geometry, stream=self.device))
        return p.permute(y if call.bias is None else p.add(y, call.bias), (0, 3, 1, 2))

    def sigmoid(self, call: ElementwiseCall) -> mx.array:
        p = self.p
        return p.cast(p.sigmoid(p.cast(call.x, "float32")), p.dtype_of(call.x))

    def silu(self, call: ElementwiseCall) -> mx.array:
        p, x = self.p, self.p.cast(call.x, "float32")
        return p.cast(p.mul(x, p.sigmoid(x)), p.dtype_of(call.x))

    def topk(self, call: TopkCall) -> tuple[mx.array, mx.array]:
        p, x, axis = self.p, self.p.fitting(call.x), call.axis
        if x.size == 0 or call.k == 0:
            values = p.slice(x, axis, 0, call.k, 1)
            return values, p.full(values.shape, 0, "int32")
        # A stable sort of the reversed entries, read backward, puts NaN and earlier ties first.
        order = mx.argsort(mx.flip(x, axis, stream=self.device), axis, stream=self.device)
        largest = p.slice(mx.flip(order, axis, stream=self.device), axis, 0, call.k, 1)
        indices = p.sub(x.shape[axis] - 1, p.cast(largest, "int32"))
        return mx.take_along_axis(x, indices, axis, stream=self.device), indices
