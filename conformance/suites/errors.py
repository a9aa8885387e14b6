"""Bad input raises the right kind of error, names its cause, and changes nothing."""

from collections.abc import Callable, Iterator
from math import inf, nan
from typing import Any

import numpy as np

from ..case import Case, call, require
from ..inputs import Given, Mask, Normal, Session
from .cache import DIM, HEADS, append, new_cache, state

Refusal = tuple[Case, type[Exception], str]
"""A call, the built-in that it must raise, and a word that the message must have."""


def _ints(*shape: int) -> Given:
    return Given(np.ones(shape), dtype="int32")


def _attention() -> Iterator[Refusal]:
    q, k = Normal((2, 4, 3, 8)), Normal((2, 2, 4, 8))
    operands: dict[str, tuple[Any, Any, Any, type[Exception], str]] = {
        "rank": (Normal((4, 3, 8)), k, k, ValueError, "q has"),
        "lengths-differ": (q, k, Normal((2, 2, 6, 8)), ValueError, "v (2, 2, 6, 8)"),
        "batches-differ": (Normal((1, 4, 3, 8)), k, k, ValueError, "batch"),
        "head-sizes-differ": (Normal((2, 4, 3, 7)), k, k, ValueError, "head size"),
        "heads-dont-divide": (Normal((2, 3, 3, 8)), k, k, ValueError, "heads"),
        "no-kv-heads": (q, Normal((2, 0, 4, 8)), Normal((2, 0, 4, 8)), ValueError, "heads"),
        "integers": (_ints(2, 4, 3, 8), k, k, TypeError, "int32"),
        "dtypes-differ": (q, k, _ints(2, 2, 4, 8), TypeError, "v has"),
        "foreign-array": (q, object(), k, TypeError, "asarray"),
    }
    for label, (*inputs, error, word) in operands.items():
        yield call("attention", label, *inputs), error, word
    bad_values: dict[str, list[Any]] = {
        "scale": [nan, inf],
        "window": [(-1, 0), (1, 2, 3)],
        "mask": [Mask((3, 5)), Mask((1, 2, 4, 3, 4))],
        "bias": [Normal((2, 3, 4))],
        "alibi_slopes": [Normal((2,))],
        "softcap": [0, -1, nan],
        "sinks": [Normal((2,))],
        "q_offset": [[0, 0, 0], 2**70],
        "q_lengths": [[3, 4], -1],
        "kv_lengths": [[5, 0], [4], Given([2, -1], dtype="int32")],
    }
    bad_types: dict[str, list[Any]] = {
        "scale": ["big"],
        "causal": ["yes"],
        "window": [3, (1.5, 0)],
        "mask": [_ints(3, 4), [[True]]],
        "bias": [Mask((3, 4))],
        "q_offset": [0.5],
        "kv_lengths": [[True, True]],
    }
    for error, options in ((ValueError, bad_values), (TypeError, bad_types)):
        for name, choices in options.items():
            for index, value in enumerate(choices):
                label = f"{name}-{error.__name__}-{index}"
                yield call("attention", label, q, k, k, **{name: value}), error, name
    yield call("flash_attention", "unknown-option", q, k, k, dropout=0.1), TypeError, "dropout"
    yield (
        call("grouped_query_attention", "groups", q, k, k, num_kv_groups=4),
        ValueError,
        "num_kv_groups",
    )
    yield call("ring_attention", "chunk", q, k, k, chunk_size=0), ValueError, "chunk_size"
    yield call("ring_attention", "progress", q, k, k, progress=True), TypeError, "progress"
    for label, host, error in (
        ("host-dtype", np.zeros((2, 2, 4, 8)), TypeError),
        ("host-rank", np.zeros((2, 4, 8), np.float32), ValueError),
    ):
        yield call("ring_attention", label, q, k, host), error, "v has"
    lse = Normal((2, 4, 3))
    derivatives: dict[str, tuple[Case, type[Exception]]] = {
        "out has": (call("attention_vjp", "out", q, k, k, k, lse, q), ValueError),
        "lse has": (call("attention_vjp", "lse", q, k, k, q, q, q), ValueError),
        "d_out has": (
            call("attention_vjp", "d_out", q, k, k, q, lse, _ints(2, 4, 3, 8)),
            TypeError,
        ),
        "return_lse": (
            call("attention_vjp", "option", q, k, k, q, lse, q, return_lse=True),
            TypeError,
        ),
        "dk has": (call("attention_jvp", "dk", q, k, k, q, q, k), ValueError),
        "without bias": (call("attention_jvp", "dbias", q, k, k, q, k, k, dbias=lse), ValueError),
    }
    for word, (case, error) in derivatives.items():
        yield case, error, word
    yield call("multi_query_attention", "heads", q, k, k), ValueError, "heads"
    yield call("sliding_window_attention", "zero", q, k, k, 0), ValueError, "window_size"
    yield (
        call("sliding_window_attention", "two-windows", q, k, k, 2, window=(1, 0)),
        TypeError,
        "window",
    )
    yield call("attention_weights", "lse", q, k, return_lse=True), TypeError, "return_lse"
    yield (
        call("merge_attention", "lse-shape", q, Normal((2, 4, 3)), q, Normal((3,))),
        ValueError,
        "lse_b",
    )
    yield call("softmax_scaled_masked", "integer-mask", q, 1, _ints(8)), TypeError, "mask"
    yield call("split_heads", "no-divisor", Normal((2, 3, 8)), 3), ValueError, "num_heads"
    yield call("merge_heads", "rank", Normal((2, 3, 8))), ValueError, "x has"
    past = Normal((2, 5, 4))
    yield (
        call("attention_reshape", "key-layout", Normal((1, 24)), past, past),
        ValueError,
        "past_key",
    )


def _tensors() -> Iterator[Refusal]:
    x = Normal((3, 4))
    yield call("asarray", "text", ["a"]), TypeError, "dtype"
    yield (
        call("asarray", "value-would-change", np.array([2**31]), "int32"),
        ValueError,
        "2147483648",
    )
    yield call("cast", "unknown-dtype", x, "float8"), TypeError, "float8"
    yield call("to_numpy", "foreign-array", object()), TypeError, "asarray"
    yield call("full", "negative-size", (2, -1), 0), ValueError, "shape"
    yield call("full", "impossible", (2**40, 2**40), 0), MemoryError, "shape"
    yield call("arange", "zero-step", 0, 5, 0), ValueError, "step"
    yield call("reshape", "count", x, (5, -1)), ValueError, "shape"
    yield call("permute", "repeated", x, (0, 0)), ValueError, "axes"
    yield call("expand", "shrinks", x, (3, 2)), ValueError, "broadcast"
    yield call("slice", "backward", x, 0, None, None, -1), ValueError, "step"
    yield call("concat", "sizes", [x, Normal((3, 5))], 0), ValueError, "arrays[1]"
    yield call("take", "past-the-end", x, [3]), IndexError, "indices"
    yield call("add", "shapes", x, Normal((3,))), ValueError, "broadcast"
    yield call("add", "dtypes", x, _ints(3, 4)), TypeError, "int32"
    yield call("mul", "fraction-of-integers", _ints(3), 0.5), TypeError, "int32"
    yield call("where", "float-condition", x, x, x), TypeError, "condition"
    yield call("mask_fill", "mask-too-big", x, Mask((2, 3, 4)), 0), ValueError, "mask"
    yield call("sum", "axis", x, 2), ValueError, "axis"
    yield call("max", "empty", Normal((3, 0)), 1), ValueError, "x has"
    yield call("topk", "too-many", x, 5), ValueError, "k is"
    yield call("matmul", "inner-sizes", x, x), ValueError, "(3, 4)"
    yield call("bmm_nt", "layout", Normal((2, 3, 4)), Normal((2, 4, 5))), ValueError, "[N, P, K]"
    yield call("relu", "integers", _ints(3)), TypeError, "int32"
    yield call("gelu", "approximation", x, "fast"), ValueError, "approximate"
    yield call("softplus", "zero-beta", x, 0), ValueError, "beta"
    yield call("softmax", "axis", x, -3), IndexError, "axis"


def _modules() -> Iterator[Refusal]:
    x, image, four = Normal((3, 4)), Normal((1, 4, 5, 5)), Normal((4,))
    yield call("conv2d", "channels", image, Normal((2, 3, 1, 1))), ValueError, "weight"
    yield (
        call("conv2d", "kernel-too-big", image, Normal((2, 4, 3, 3)), dilation=3),
        ValueError,
        "kernel",
    )
    yield call("conv2d", "zero-stride", image, Normal((2, 4, 1, 1)), stride=0), ValueError, "stride"
    yield call("max_pool2d", "all-padding", image, 2, 1, 2), ValueError, "padding"
    yield call("avg_pool2d", "triple", image, (2, 2, 2)), ValueError, "kernel_size"
    yield (
        call("batch_norm", "one-value", Normal((1, 4)), four, four, training=True),
        ValueError,
        "training",
    )
    yield call("batch_norm", "no-stats", x, None, None), ValueError, "running_mean"
    yield call("dropout", "prob", x, 1.5, True), ValueError, "prob"
    yield call("linear", "transposed-weight", x, Normal((4, 5))), ValueError, "weight"
    yield call("layer_norm", "weight", x, Normal((3,))), ValueError, "weight"
    yield call("rms_norm", "eps", x, eps=-1), ValueError, "eps"
    for index in (3, -1, 2**32, 2**64):
        yield call("embedding", f"index-{index}", [0, index], x), IndexError, str(index)
    yield call("embedding", "device-index", Given([3], dtype="int32"), x), IndexError, "indices"
    yield call("embedding", "float-index", [1.0], x), TypeError, "indices"
    yield call("rope", "odd", image, range(5)), ValueError, "rotary_dim"
    yield call("rope", "positions", image, range(4), rotary_dim=4), ValueError, "positions"


def _on_cache(
    op: str,
    label: str,
    attempt: Callable[[Session, Any], Any],
    budget: int | None = None,
    **options: Any,
) -> Case:
    """The cache has had 6 tokens and then 1, of which `budget` stay. It must not change."""

    def snapshot(s: Session, cache: Any) -> list[Any]:
        parts = [*state(s, cache), cache.nbytes, cache.reserved_bytes]
        return [np.array(s.be.to_numpy(x) if s.be.owns(x) else x).tolist() for x in parts]

    def program(s: Session) -> None:
        cache = new_cache(s, **{"limit": 10, **options})
        append(s, cache, 6)
        append(s, cache, 1)
        if budget is not None:
            s.be.evict_cache(cache, np.zeros((2, 7)), budget)
        before = snapshot(s, cache)
        try:
            attempt(s, cache)
        finally:
            require(snapshot(s, cache) == before, "the cache was changed")

    return Case(op, label, program)


def _back_after_eviction(s: Session, cache: Any) -> None:
    append(s, cache, 1, position=s.be.cache_length(cache))


def _cache() -> Iterator[Refusal]:
    def update(label: str, tokens: int, window_size: int | None = None, **options: Any) -> Case:
        def attempt(s: Session, cache: Any) -> None:
            append(s, cache, tokens, **options)

        return _on_cache("update_cache", label, attempt, window_size=window_size)

    def other(op: str, label: str, *args: Any, window_size: int | None = None) -> Case:
        def attempt(s: Session, cache: Any) -> None:
            getattr(s.be, op)(cache, *args)

        return _on_cache(op, label, attempt, window_size=window_size)

    def attend(label: str, shape: tuple[int, ...], **options: Any) -> Case:
        def attempt(s: Session, cache: Any) -> None:
            s.be.cache_attention(s.normal(*shape), cache, **options)

        return _on_cache("cache_attention", label, attempt, window_size=4)

    yield call("create_cache", "no-heads", 1, 0, 8, 8), ValueError, "num_heads"
    yield call("create_cache", "integer-dtype", 1, 1, 8, 8, dtype="int32"), TypeError, "dtype"
    yield call("create_cache", "zero-window", 1, 1, 8, 8, window_size=0), ValueError, "window_size"
    yield call("get_cache", "no-cache", object()), TypeError, "create_cache"
    yield update("too-long", 4), ValueError, "max_seq_len"
    yield update("too-long-in-one-row", 9, position=[0, 2]), ValueError, "max_seq_len"
    yield update("later-position", 1, position=[2, 8]), ValueError, "position"
    yield update("negative-position", 1, position=-1), ValueError, "position"
    yield update("lengths", 2, lengths=[1, 3]), ValueError, "lengths"
    yield update("value-size", 1, dims=(DIM, 3)), ValueError, "value"
    yield update("back-after-drops", 1, 4, position=4), ValueError, "truncate_cache"
    yield other("truncate_cache", "later-position", [3, 8]), ValueError, "position"
    yield (
        other("truncate_cache", "needs-dropped-token", [7, 5], window_size=4),
        ValueError,
        "dropped",
    )
    yield other("reorder_cache", "no-such-row", [0, 2]), IndexError, "rows"
    yield update("entropy-shape", 2, entropy=[[1.0], [1.0]]), ValueError, "entropy"
    yield update("infinite-entropy", 1, entropy=[[1.0], [inf]]), ValueError, "entropy"
    level = np.zeros((2, 7))
    yield other("evict_cache", "scores-shape", level[:, :6], 5), ValueError, "scores"
    yield other("evict_cache", "nan-scores", level + nan, 5), ValueError, "scores"
    yield other("evict_cache", "budget-below-protected", level, 3), ValueError, "keep_first"
    yield other("evict_by_entropy", "retention", 1, 25), ValueError, "min_retention"
    yield other("evict_by_entropy", "nan-threshold", nan, 0.5), ValueError, "entropy_threshold"
    yield other("set_cache_entropy", "past-the-end", level, 2), ValueError, "entropy"
    yield other("save_cache", "no-path", 3), TypeError, "path"
    yield call("load_cache", "foreign-file", __file__), ValueError, "safetensors"
    yield call("token_entropy", "no-logits", Normal((3, 0))), ValueError, "logits"
    yield (
        _on_cache("update_cache", "back-after-eviction", _back_after_eviction, budget=5),
        ValueError,
        "truncate_cache",
    )
    yield attend("head-size", (2, HEADS, 1, 3)), ValueError, "head size"
    yield attend("too-many-queries", (2, HEADS, 2, DIM)), ValueError, "dropped"
    yield attend("too-wide-a-window", (2, HEADS, 1, DIM), window=(4, 0)), ValueError, "dropped"
    yield attend("unknown-option", (2, HEADS, 1, DIM), window_size=2), TypeError, "window_size"


def cases() -> Iterator[Case]:
    for group in (_tensors, _modules, _attention, _cache):
        for case, error, word in group():
            yield case.refused(error, word)
