"""Rules for arithmetic, reductions, layout and matmuls."""

import math
from typing import Any

import numpy as np

from .rule import Be, Gradients, Step, rule, summed_to

_SCATTER_ROWS = 1024


@rule("add", "a b")
def _add(be: Be, s: Step) -> Gradients:
    return {"a": lambda: summed_to(be, s.g, s.a), "b": lambda: summed_to(be, s.g, s.b)}


@rule("sub", "a b")
def _sub(be: Be, s: Step) -> Gradients:
    return {"a": lambda: summed_to(be, s.g, s.a), "b": lambda: summed_to(be, be.mul(s.g, -1), s.b)}


@rule("mul", "a b")
def _mul(be: Be, s: Step) -> Gradients:
    return {
        "a": lambda: summed_to(be, be.mul(s.g, s.b), s.a),
        "b": lambda: summed_to(be, be.mul(s.g, s.a), s.b),
    }


@rule("div", "a b")
def _div(be: Be, s: Step) -> Gradients:
    return {
        "a": lambda: summed_to(be, be.div(s.g, s.b), s.a),
        "b": lambda: summed_to(be, be.mul(be.div(s.g, s.b), be.mul(s.y, -1)), s.b),
    }


@rule("exp", "x")
def _exp(be: Be, s: Step) -> Gradients:
    return {"x": lambda: be.mul(s.g, s.y)}


@rule("log", "x")
def _log(be: Be, s: Step) -> Gradients:
    return {"x": lambda: be.div(s.g, s.x)}


@rule("sqrt", "x")
def _sqrt(be: Be, s: Step) -> Gradients:
    return {"x": lambda: be.div(s.g, be.mul(s.y, 2))}


def _spread(be: Be, s: Step) -> Any:
    """A reduction's gradient, repeated along the reduced axes."""
    shape = be.shape(s.x)
    axes = range(len(shape)) if s.axis is None else np.ravel(s.axis) % max(1, len(shape))
    kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
    return be.expand(be.reshape(s.g, kept), shape)


@rule("sum", "x", widens=False)
def _sum(be: Be, s: Step) -> Gradients:
    return {"x": lambda: _spread(be, s)}


@rule("mean", "x")
def _mean(be: Be, s: Step) -> Gradients:
    return {"x": lambda: be.mul(_spread(be, s), be.numel(s.y) / max(1, be.numel(s.x)))}


@rule("reshape cast contiguous", "x", widens=False)
def _relabel(be: Be, s: Step) -> Gradients:
    return {"x": lambda: be.reshape(s.g, be.shape(s.x))}


@rule("permute", "x", widens=False)
def _permute(be: Be, s: Step) -> Gradients:
    return {"x": lambda: be.permute(s.g, np.argsort(np.array(s.axes) % len(s.axes)).tolist())}


@rule("transpose", "x", widens=False)
def _transpose(be: Be, s: Step) -> Gradients:
    return {"x": lambda: be.transpose(s.g, s.axis0, s.axis1)}


@rule("expand", "x")
def _expand(be: Be, s: Step) -> Gradients:
    return {"x": lambda: summed_to(be, s.g, s.x)}


def _placed(be: Be, g: Any, places: Any, size: int, axis: int) -> Any:
    """Zeros of `size` along the axis, with `g` at `places`, which are all different."""
    shape = list(be.shape(g))
    sources = np.full(size, shape[axis])
    sources[places], shape[axis] = np.arange(shape[axis]), 1
    return be.take(be.concat([g, be.full(shape, 0, be.dtype_of(g))], axis), sources, axis)


@rule("slice", "x", widens=False)
def _slice(be: Be, s: Step) -> Gradients:
    places = slice(s.start, s.stop, s.step)
    return {"x": lambda: _placed(be, s.g, places, be.shape(s.x)[s.axis], s.axis)}


def scattered(be: Be, g: Any, indices: Any, shape: tuple[int, ...], axis: int) -> Any:
    """The gradient of `take` from an array of `shape`. Repeats are summed by a matmul."""
    flat = np.ravel(be.to_numpy(indices) if be.owns(indices) else indices).astype(np.int64)
    axis %= len(shape)
    before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    g = be.reshape(g, (before, flat.size, after))
    places = np.unique(flat)
    if places.size < flat.size:
        sums = be.full((before, places.size, after), 0, be.dtype_of(g))
        for start in range(0, flat.size, _SCATTER_ROWS):
            stop = start + _SCATTER_ROWS
            picks = be.asarray(places[:, None] == flat[start:stop], be.dtype_of(g))
            sums = be.add(sums, be.matmul(picks, be.slice(g, 1, start, stop)))
        g, flat = sums, places
    return be.reshape(_placed(be, g, flat, shape[axis], 1), shape)


@rule("take", "x")
def _take(be: Be, s: Step) -> Gradients:
    return {"x": lambda: scattered(be, s.g, s.indices, be.shape(s.x), s.axis)}


@rule("matmul bmm", "a b", widens=False)
def _matmul(be: Be, s: Step) -> Gradients:
    # A vector counts as a matrix of one row on the left, and of one column on the right.
    a = s.a if len(be.shape(s.a)) > 1 else be.reshape(s.a, (1, be.numel(s.a)))
    b = s.b if len(be.shape(s.b)) > 1 else be.reshape(s.b, (be.numel(s.b), 1))
    batch = np.broadcast_shapes(be.shape(a)[:-2], be.shape(b)[:-2])
    g = be.reshape(s.g, (*batch, be.shape(a)[-2], be.shape(b)[-1]))
    return {
        "a": lambda: be.reshape(summed_to(be, be.matmul(g, be.transpose(b)), a), be.shape(s.a)),
        "b": lambda: be.reshape(summed_to(be, be.matmul(be.transpose(a), g), b), be.shape(s.b)),
    }


@rule("bmm_nt", "a b", widens=False)
def _bmm_nt(be: Be, s: Step) -> Gradients:
    return {"a": lambda: be.bmm(s.g, s.b), "b": lambda: be.bmm_tn(s.g, s.a)}


@rule("bmm_tn", "a b", widens=False)
def _bmm_tn(be: Be, s: Step) -> Gradients:
    return {"a": lambda: be.bmm_nt(s.b, s.g), "b": lambda: be.bmm(s.a, s.g)}
