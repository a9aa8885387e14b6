"""Linear layers, norms and dropout."""

import math
from typing import Any

from ..backend_api.calls import BatchNormCall, LinearCall, NormCall
from .context import Context
from .expr import Expr


def linear(context: Context, call: LinearCall) -> Any:
    x, weight = Expr(context.primitives, call.x), Expr(context.primitives, call.weight)
    if call.weight_dtype:  # A kernel may take the call once all is float32.
        bias = None if call.bias is None else x.wrap(call.bias).widened().data
        return context.run("linear", LinearCall(call.x, weight.widened().data, bias))
    *leading, inputs = x.shape
    rows = x.reshape(math.prod(leading), inputs)
    if call.bias is None:
        y = rows @ weight.swap()
    else:  # Widened, so that the product isn't rounded before the bias is added.
        y = rows.widened() @ weight.widened().swap() + x.wrap(call.bias).widened()
    return y.cast(x.dtype).reshape(*leading, weight.shape[0]).data


def _affine(y: Expr, weight: Any, bias: Any, *shape: int) -> Expr:
    if weight is not None:
        y = y * y.wrap(weight).widened().reshape(*shape)
    if bias is not None:
        y = y + y.wrap(bias).widened().reshape(*shape)
    return y


def _unit_rms(x: Expr, call: NormCall) -> Expr:
    y = x / ((x * x).mean(-1) + call.eps).sqrt()
    return _affine(y, call.weight, call.bias, x.shape[-1])


def rms_norm(context: Context, call: NormCall) -> Any:
    x = Expr(context.primitives, call.x)
    return _unit_rms(x.widened(), call).cast(x.dtype).data


def layer_norm(context: Context, call: NormCall) -> Any:
    x = Expr(context.primitives, call.x)
    wide = x.widened()
    return _unit_rms(wide - wide.mean(-1), call).cast(x.dtype).data


def batch_norm(context: Context, call: BatchNormCall) -> tuple[Any, Any, Any]:
    x = Expr(context.primitives, call.x)
    batch, channels, *rest = x.shape
    count = batch * math.prod(rest)
    running = call.running_mean, call.running_var
    if count == 0:
        return x.data, *running
    wide = x.widened().reshape(batch, channels, count // batch)

    def per_channel(vector: Any) -> Expr:
        return x.wrap(vector).widened().reshape(1, channels, 1)

    def blend(old: Any, new: Expr) -> Any:
        blended = per_channel(old) * (1 - call.momentum) + new * call.momentum
        return blended.reshape(channels).cast(x.dtype).data

    if call.training:
        mean = wide.mean(2).mean(0)
        centred = wide - mean
        var = (centred * centred).mean(2).mean(0)
        if call.running_mean is not None:  # The running variance is the unbiased one.
            running = blend(running[0], mean), blend(running[1], var * (count / (count - 1)))
    else:
        centred, var = wide - per_channel(call.running_mean), per_channel(call.running_var)
    y = _affine(centred / (var + call.eps).sqrt(), call.weight, call.bias, channels, 1)
    return y.reshape(*x.shape).cast(x.dtype).data, *running


def dropout(x: Expr, prob: float, seed: int | None) -> Any:
    if prob == 1:
        return x.full(x.shape, 0).data
    dropped = x.wrap(x.p.uniform(x.shape, seed)) < prob
    return (x.widened() / (1 - prob)).fill(dropped, 0).cast(x.dtype).data
