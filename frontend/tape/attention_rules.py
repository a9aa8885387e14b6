"""Rules for attention, fused and unfused, and its helpers."""

import functools
import math
from typing import Any

from ..backend_api import ArgumentError
from ..backend_api.checks.options import DROPOUT, OPTIONS, RESULTS
from ..runtime.modded import frozen
from .rule import (
    Be,
    Gradients,
    Step,
    one_less_square,
    rule,
    summed_to,
    through_softmax,
    where_weighted,
)

_FUSED = (
    "attention flash_attention grouped_query_attention multi_query_attention "
    "sliding_window_attention"
)


def _with_lse(be: Be, op: str, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    for name in filter(arguments.get, RESULTS):
        raise ArgumentError(f"{name} is set, but the tape has no rule for that; leave it out")
    arguments = frozen(be, arguments)
    out, lse = getattr(be, op)(**arguments | {"return_lse": True})
    return out, {"lse": lse, "score_mod": arguments.get("score_mod"), "mask_mod": None}


def _without_score_mod(be: Be, op: str, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if arguments.get("score_mod") is not None:
        raise ArgumentError(f"the tape has no rule for {op} with score_mod; use attention")
    arguments = frozen(be, arguments)
    return getattr(be, op)(**arguments), {"score_mod": arguments.get("score_mod"), "mask_mod": None}


@rule(_FUSED, "q k v bias sinks mod_arrays", forward=_with_lse, widens=False)
def _fused(be: Be, s: Step) -> Gradients:
    """Only the output and lse were saved."""
    options = {name: x for name, x in vars(s).items() if name in OPTIONS and name not in RESULTS}
    if s.op == "sliding_window_attention":
        options |= {"causal": True, "window": (s.window_size - 1, 0)}
    if "bias" not in s.watched and options.get("mask") is None:
        options["mask"] = options.pop("bias", None)  # The same, but its gradient isn't computed.
    gradients = be.attention_vjp(s.q, s.k, s.v, s.y, s.lse, s.g, **options)
    each = {f"mod_arrays[{n}]": x for n, x in enumerate(gradients.dmod_arrays)}
    each |= {name[1:]: x for name, x in gradients._asdict().items()}
    return {name: functools.partial(each.get, name) for name in s.watched}


@rule("attention_weights", "q k bias sinks", forward=_without_score_mod)
def _weights(be: Be, s: Step) -> Gradients:
    """The probabilities are computed again, in at least float32.

    With rounded ones a row's gradients wouldn't sum to 0, and a shared bias would collect that.
    """
    (batch, heads, queries, dim), kv_heads = be.shape(s.q), be.shape(s.k)[1]
    scale, softcap = getattr(s, "scale", None), getattr(s, "softcap", None)
    scale = (dim or 1) ** -0.5 if scale is None else scale

    def stacked(x: Any) -> Any:
        return be.reshape(x, (batch, kv_heads, heads // kv_heads * queries, be.shape(x)[3]))

    def finite(x: Any) -> Any:
        """A visible NaN has reached the weights already, and a hidden one must reach nothing."""
        return be.where(be.less(be.maximum(x, be.mul(x, -1)), math.inf), x, 0)

    q, k = stacked(finite(s.q)), finite(s.k)
    options = {name: x for name, x in vars(s).items() if name in OPTIONS}
    whole = kept = be.attention_weights(s.q, s.k, **options)
    if getattr(s, "dropout_p", 0):  # The weights that it dropped still took part in the softmax.
        whole = be.attention_weights(s.q, s.k, **{x: options[x] for x in options.keys() - DROPOUT})
    pulled = where_weighted(be, kept, be.mul(kept, s.g))
    total = be.sum(pulled, 3, keepdims=True)
    d_scores = where_weighted(be, whole, be.sub(pulled, be.mul(whole, total)))
    d_products = be.mul(stacked(d_scores), scale)
    if softcap is not None:
        ratios = be.tanh(be.mul(be.matmul(q, be.transpose(k)), scale / softcap))
        slopes = where_weighted(be, stacked(whole), one_less_square(be, ratios))
        d_products = be.mul(d_products, slopes)
    return {
        "q": lambda: be.reshape(be.matmul(d_products, k), be.shape(s.q)),
        "k": lambda: be.matmul(be.transpose(d_products), q),
        "bias": lambda: summed_to(be, d_scores, s.bias),
        # Moving all of a row's logits alike changes nothing, so their gradients sum to 0.
        "sinks": lambda: be.mul(be.sum(d_scores, (0, 2, 3)), -1),
    }


@rule("softmax_scaled_masked", "scores mask")
def _masked_softmax(be: Be, s: Step) -> Gradients:
    weights = be.softmax_scaled_masked(s.scores, s.scale, s.mask)  # Unrounded, as in `_weights`.
    d_logits = through_softmax(be, weights, where_weighted(be, weights, s.g))
    d_logits = where_weighted(be, weights, d_logits)
    return {
        "scores": lambda: be.mul(d_logits, s.scale),
        "mask": lambda: summed_to(be, d_logits, s.mask),
    }


@rule("split_heads", "x", widens=False)
def _split_heads(be: Be, s: Step) -> Gradients:
    return {"x": lambda: be.merge_heads(s.g)}


@rule("merge_heads", "x", widens=False)
def _merge_heads(be: Be, s: Step) -> Gradients:
    return {"x": lambda: be.split_heads(s.g, be.shape(s.x)[1])}
