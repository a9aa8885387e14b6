"""Ordinary calls of attention and of the layers, for the suites that judge behaviour."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..inputs import Input, Mask, Normal, Uniform
from .attention import Sizes

_PREFILL, _DECODE = Sizes(32, 70, 2, 1, 64, 64, batch=1), Sizes(1, 70, 4, 1, 64, 64, batch=1)


class Typical(NamedTuple):
    op: str
    label: str
    inputs: tuple[Input, ...]
    run: Callable[..., Any]
    """Takes a backend, and the inputs as its arrays."""


def typical(op: str, label: str, *inputs: Input, **options: Any) -> Typical:
    return Typical(op, label, inputs, lambda be, *arrays: getattr(be, op)(*arrays, **options))


def _with_arrays(be: Any, q: Any, k: Any, v: Any, *options: Any) -> Any:
    names = "mask", "bias", "alibi_slopes", "sinks"
    return be.attention(q, k, v, return_lse=True, **dict(zip(names, options, strict=True)))


def _vjp(be: Any, q: Any, k: Any, v: Any, d_out: Any) -> Any:
    return be.attention_vjp(q, k, v, *be.attention(q, k, v, return_lse=True), d_out)


def filled_cache(be: Any, k: Any, v: Any) -> Any:
    batch, heads, _, dim = be.shape(k)
    cache = be.create_cache(batch, heads, 1000, dim, dtype=be.dtype_of(k))
    be.update_cache(cache, k, v)
    return cache


def call_with_array_options() -> Typical:
    heads = (_DECODE.q_heads,)
    arrays = Mask(_DECODE.scores), Normal(_DECODE.scores), Uniform(heads, 0, 0.1), Normal(heads)
    return Typical("attention", "options", (*_DECODE.inputs(), *arrays), _with_arrays)


def attention_calls(decode: Sizes = _DECODE) -> list[Typical]:
    inputs = _PREFILL.inputs()
    return [
        typical("attention", "prefill", *inputs, causal=True),
        typical("attention", "decode", *decode.inputs()),
        Typical("attention_vjp", "prefill", (*inputs, Normal(inputs[0].shape)), _vjp),
        typical("attention_jvp", "prefill", *inputs, *inputs),
        Typical(
            "cache_attention",
            "decode",
            decode.inputs(),
            lambda be, q, k, v: be.cache_attention(q, filled_cache(be, k, v)),
        ),
    ]


def layer_calls() -> list[Typical]:
    x, row, images = Normal((32, 128)), Normal((128,)), Normal((2, 8, 16, 16))
    activations = "relu", "leaky_relu", "sigmoid", "gelu", "silu", "mish", "softplus", "elu"
    return [
        typical("linear", "many-rows", x, Normal((128, 128)), row),
        typical("linear", "few-rows", Normal((4, 32)), Normal((1024, 32))),
        typical("matmul", "plain", x, Normal((128, 128))),
        typical("conv2d", "plain", images, Normal((8, 8, 3, 3)), padding=1),
        typical("rms_norm", "plain", x, row),
        typical("layer_norm", "plain", x, row, row),
        typical("rope", "plain", Normal((1, 2, 32, 64)), positions=np.arange(32)),
        typical("softmax_scaled_masked", "plain", x, scale=0.3),
        *(typical(op, "plain", x) for op in (*activations, "softmax", "log_softmax")),
        *(
            typical(op, "plain", images, kernel_size=3, stride=1)
            for op in ("max_pool2d", "avg_pool2d")
        ),
    ]
