"""Linear layers, norms and dropout."""

import functools
import math
from collections.abc import Callable
from typing import Any

from ..backend_api.calls import BatchNormCall, LinearCall, NormCall
from .context import Context
from .expr import Expr

_LARGEST_DIVISOR = {"float32": 2.0**120, "float64": 2.0**1000}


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


def _over(reduce: Callable[[Expr, int], Expr], x: Expr, axes: tuple[int, ...]) -> Expr:
    return functools.reduce(reduce, axes, x)


def _centred(x: Expr, axes: tuple[int, ...]) -> tuple[Expr, Expr]:
    """Half of each entry's distance from the mean, which can't overflow, and the mean.

    The mean is taken of the distances from the first entry. So equal entries give exactly 0, and
    the rounding follows the entries' spread and not their size.
    """
    half = x * 0.5
    first = _over(lambda y, axis: y.slice(axis, range(1)), half, axes)
    shifted = half - first
    offset = _over(Expr.sum, shifted / math.prod(x.shape[axis] for axis in axes), axes)
    return shifted - offset, (first + offset) * 2


def _unit_rms(x: Expr, axes: tuple[int, ...], eps: float) -> tuple[Expr, Expr]:
    """`x / sqrt(mean(x * x) + eps)`, and the root of that mean.

    Entries are divided by the largest first, so that no square overflows or vanishes. That divisor
    is bounded, since a device may divide by a reciprocal, and flush a tiny one to 0.
    """
    bound = _LARGEST_DIVISOR[x.dtype]
    largest = _over(Expr.max, x, axes).maximum(_over(Expr.max, -x, axes))
    unit = largest.maximum(max(math.sqrt(eps), 1 / bound))
    unit = unit.fill(unit > bound, bound)
    scaled, root_eps = x / unit, unit.full((), math.sqrt(eps)) / unit
    mean_square = _over(Expr.mean, scaled * scaled, axes)
    return scaled / (mean_square + root_eps * root_eps).sqrt(), mean_square.sqrt() * unit


def rms_norm(context: Context, call: NormCall) -> Any:
    x = Expr(context.primitives, call.x)
    if 0 in x.shape:
        return x.data
    y, _ = _unit_rms(x.widened(), (-1,), call.eps)
    return _affine(y, call.weight, call.bias, x.shape[-1]).cast(x.dtype).data


def layer_norm(context: Context, call: NormCall) -> Any:
    x = Expr(context.primitives, call.x)
    if 0 in x.shape:
        return x.data
    y, _ = _unit_rms(_centred(x.widened(), (-1,))[0], (-1,), call.eps / 4)
    return _affine(y, call.weight, call.bias, x.shape[-1]).cast(x.dtype).data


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
        halves, mean = _centred(wide, (2, 0))
        y, half_rms = _unit_rms(halves, (2, 0), call.eps / 4)
        if call.running_mean is not None:  # The running variance is the unbiased one.
            var = half_rms * half_rms * (4 * count / (count - 1))
            running = blend(running[0], mean), blend(running[1], var)
    else:
        y = (wide - per_channel(running[0])) / (per_channel(running[1]) + call.eps).sqrt()
    y = _affine(y, call.weight, call.bias, channels, 1)
    return y.reshape(*x.shape).cast(x.dtype).data, *running


def dropout(x: Expr, prob: float, seed: int | None) -> Any:
    if prob == 1:
        return x.full(x.shape, 0).data
    dropped = x.wrap(x.p.uniform(x.shape, seed)) < prob
    return (x.widened() / (1 - prob)).fill(dropped, 0).cast(x.dtype).data
