"""Rules for the module ops and the activations."""

import math
import secrets
from collections.abc import Callable
from typing import Any

import numpy as np

from .rule import Be, Gradients, Step, one_less_square, rule, summed_to, through_softmax
from .tensor_rules import scattered


@rule("linear", "x weight bias", widens=False)
def _linear(be: Be, s: Step) -> Gradients:
    def rows(x: Any) -> Any:
        *leading, width = be.shape(x)
        return be.reshape(x, (math.prod(leading), width))

    return {
        "x": lambda: be.linear(s.g, be.transpose(s.weight)),
        "weight": lambda: be.matmul(be.transpose(rows(s.g)), rows(s.x)),
        "bias": lambda: summed_to(be, s.g, s.bias),
    }


@rule("embedding", "weight")
def _embedding(be: Be, s: Step) -> Gradients:
    return {"weight": lambda: scattered(be, s.g, s.indices, be.shape(s.weight), 0)}


def _root_mean_square(be: Be, x: Any, eps: float) -> Any:
    """`sqrt(mean(x * x) + eps)` of each row, scaled so that no square overflows or vanishes."""
    if be.numel(x) == 0:
        return 1
    least = max(math.sqrt(eps), float(np.finfo(be.dtype_of(x)).tiny))
    largest = be.maximum(be.max(be.maximum(x, be.mul(x, -1)), -1, keepdims=True), least)
    x, root_eps = be.div(x, largest), be.div(math.sqrt(eps), largest)
    mean_square = be.mean(be.mul(x, x), -1, keepdims=True)
    return be.mul(be.sqrt(be.add(mean_square, be.mul(root_eps, root_eps))), largest)


def _norm(be: Be, s: Step, centred: Callable[[Any], Any]) -> Gradients:
    halves = centred(be.mul(s.x, 0.5))  # Whole entries' differences could overflow.
    half_size = _root_mean_square(be, halves, s.eps / 4)
    unit = be.div(halves, half_size)

    def of_x() -> Any:
        g = s.g if s.weight is None else be.mul(s.g, s.weight)
        along = be.mul(unit, be.mean(be.mul(g, unit), -1, keepdims=True))
        return be.div(be.mul(centred(be.sub(g, along)), 0.5), half_size)

    return {
        "x": of_x,
        "weight": lambda: summed_to(be, be.mul(s.g, unit), s.weight),
        "bias": lambda: summed_to(be, s.g, s.bias),
    }


@rule("rms_norm", "x weight")
def _rms_norm(be: Be, s: Step) -> Gradients:
    return _norm(be, s, lambda x: x)


@rule("layer_norm", "x weight bias")
def _layer_norm(be: Be, s: Step) -> Gradients:
    def centred(x: Any) -> Any:
        """The first entry is taken out first, so a large mean's rounding doesn't remain."""
        shifted = be.sub(x, be.slice(x, -1, 0, 1))
        return be.sub(shifted, be.sum(be.div(shifted, be.shape(x)[-1]), -1, keepdims=True))

    return _norm(be, s, centred)


@rule("rope", "x", widens=False)
def _rope(be: Be, s: Step) -> Gradients:
    """Turning back is turning between two mirrorings, which flip each pair's second member."""
    dim = be.shape(s.x)[3]
    rotated = dim if s.rotary_dim is None else s.rotary_dim
    signs = np.ones(dim)
    signs[slice(1, rotated, 2) if s.interleaved else slice(rotated // 2, rotated)] = -1
    mirror = be.asarray(signs, be.dtype_of(s.g))
    options = {name: getattr(s, name) for name in ("base", "interleaved", "rotary_dim", "inv_freq")}
    return {"x": lambda: be.mul(be.rope(be.mul(s.g, mirror), s.positions, **options), mirror)}


def _seeded_dropout(be: Be, op: str, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    seeded: dict[str, Any] = {
        "seed": secrets.randbits(64) if arguments["seed"] is None else arguments["seed"]
    }
    return be.dropout(**arguments | seeded), seeded


@rule("dropout", "x", forward=_seeded_dropout, widens=False)
def _dropout(be: Be, s: Step) -> Gradients:
    return {"x": lambda: be.dropout(s.g, s.prob, s.training, seed=s.seed)}


@rule("softmax", "x")
def _softmax(be: Be, s: Step) -> Gradients:
    return {"x": lambda: through_softmax(be, s.y, s.g, s.axis)}


@rule("log_softmax", "x")
def _log_softmax(be: Be, s: Step) -> Gradients:
    return {"x": lambda: be.sub(s.g, be.mul(be.exp(s.y), be.sum(s.g, s.axis, keepdims=True)))}


def _logistic_slope(be: Be, x: Any) -> Any:
    return be.mul(be.sigmoid(x), be.sigmoid(be.mul(x, -1)))


def _gelu_slope(be: Be, s: Step) -> Any:
    x = be.clamp(s.x, -40, 40)  # The slope is flat by there, and the powers below can't overflow.
    square = be.mul(x, x)
    if s.approximate == "tanh":
        rate = math.sqrt(8 / math.pi)
        u = be.mul(x, be.add(be.mul(square, 0.044715 * rate), rate))
        du = be.add(be.mul(square, 3 * 0.044715 * rate), rate)
        return be.add(be.sigmoid(u), be.mul(be.mul(x, du), _logistic_slope(be, u)))
    density = be.div(be.exp(be.mul(square, -0.5)), math.sqrt(2 * math.pi))
    return be.add(be.mul(be.erfc(be.mul(x, -math.sqrt(0.5))), 0.5), be.mul(x, density))


def _mish_slope(be: Be, s: Step) -> Any:
    gate = be.tanh(be.softplus(s.x))
    return be.add(gate, be.mul(be.mul(s.x, one_less_square(be, gate)), be.sigmoid(s.x)))


def _one_if_positive(be: Be, x: Any, otherwise: Any) -> Any:
    return be.where(be.less(0, x), be.full((), 1, be.dtype_of(x)), otherwise)


_SLOPES: dict[str, Callable[[Be, Step], Any]] = {
    "relu": lambda be, s: _one_if_positive(be, s.x, 0),
    "leaky_relu": lambda be, s: _one_if_positive(be, s.x, s.negative_slope),
    "elu": lambda be, s: _one_if_positive(be, s.x, be.mul(be.exp(s.x), s.alpha)),
    "sigmoid": lambda be, s: _logistic_slope(be, s.x),
    "tanh": lambda be, s: be.mul(_logistic_slope(be, be.mul(s.x, 2)), 4),
    "silu": lambda be, s: be.add(be.sigmoid(s.x), be.mul(s.x, _logistic_slope(be, s.x))),
    "softplus": lambda be, s: be.sigmoid(be.mul(s.x, s.beta)),
    "gelu": _gelu_slope,
    "mish": _mish_slope,
}


@rule(" ".join(_SLOPES), "x")
def _activation(be: Be, s: Step) -> Gradients:
    return {"x": lambda: be.mul(s.g, _SLOPES[s.op](be, s))}
