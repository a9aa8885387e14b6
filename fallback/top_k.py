"""argmax and topk, from maxima alone."""

import math
from typing import Any

import numpy as np

from ..backend_api.calls import AxisCall, TopkCall
from ..backend_api.dtypes import FLOATS
from .context import Context
from .expr import Expr, concat


def _places(x: Expr, axis: int) -> Expr:
    """Each entry's index along `axis`, in a shape that broadcasts with `x`."""
    shape = [size if i == axis else 1 for i, size in enumerate(x.shape)]
    return x.arange(x.shape[axis]).reshape(*shape)


def _first_highest(x: Expr, highest: Expr, places: Expr, axis: int) -> Expr:
    """The least of `places` at which `x` is `highest` or NaN."""
    nowhere = x.shape[axis]
    return -(-places.where(x.equals(highest), nowhere).where(x.equals(x), places)).max(axis)


def argmax(context: Context, call: AxisCall) -> Any:
    """Keeps the axis."""
    x = Expr(context.primitives, call.x)
    return _first_highest(x, x.max(call.axis), _places(x, call.axis), call.axis).data


def topk(context: Context, call: TopkCall) -> tuple[Any, Any]:
    """Takes the largest entry k times."""
    x, axis = Expr(context.primitives, call.x), call.axis
    values = [x.slice(axis, range(0))]
    indices = [values[0].cast("int32")]
    places, lowest = _places(x, axis), -math.inf if x.dtype in FLOATS else np.iinfo(x.dtype).min
    for _ in range(call.k):
        values.append(x.max(axis))
        indices.append(_first_highest(x, values[-1], places, axis))
        taken = places.equals(indices[-1])
        # A taken entry loses its place too, or it would tie with a real one that low.
        x, places = x.fill(taken, lowest), places.fill(taken, x.shape[axis])
    return concat(values, axis).data, concat(indices, axis).data
