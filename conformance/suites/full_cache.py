"""Quantisation, eviction and saving, alone and with every other feature of the cache."""

from collections.abc import Iterator
from functools import partial
from math import inf, log, nan
from typing import Any

import numpy as np

from ..case import FLOAT_DTYPES, Case, call, require, ruled
from ..inputs import Given, Mask, Normal, Session, Uniform, float_info
from .cache import CLEAR, CLONE, SWITCH, Script, Step, both_ways, new_cache, play, ramp_tokens

SAVE = ("save", None)
ONE: list[Step] = [("append", 1), ("attend", 1)]
SLOPES = Given([0.3, 0.1, 0.02, 0], dtype="float32")
FAR_SIGHTED: list[Step] = [
    ("attend", queries, options)
    for queries in (1, 20)
    for options in ({}, {"window": (50, 0)}, {"alibi_slopes": SLOPES, "q_offset": 90})
]


def _entropy(batch: int, tokens: int) -> dict[str, Any]:
    return {"entropy": Uniform((batch, tokens), 0, 4, dtype="float32")}


def _quantized() -> Iterator[Script]:
    for codec in ("fp8", "int8"):
        op, quantize = f"quantize_cache_{codec}", ("quantize", codec)
        filled: list[Step] = [("append", 70, {"lengths": [70, 3]}), quantize]
        yield op, "then-appended", [*filled, ("attend", 70), *ONE, ("append", 60), *ONE], {}
        yield op, "from-empty", [quantize, quantize, *ONE, CLEAR, ("append", 3), *ONE], {}
        yield op, "a-clone", [("append", 9), CLONE, quantize, *ONE, CLONE, *ONE, SWITCH, *ONE], {}
        for dim in (5, 64):
            yield op, f"value-dim-{dim}", [*filled, *ONE, ("attend", 20)], {"value_dim": dim}
        everything: list[Step] = [
            ("append", 150, {"lengths": [150, 90], **_entropy(2, 150)}),
            CLONE,
            quantize,
            ("evict_by_entropy", (3, 0.5)),
            ("reorder", [1, 0, 0]),
            SAVE,
            ("append", 5),
            ("attend", 5, {"alibi_slopes": SLOPES, "softcap": 3, "sinks": SLOPES}),
            ("truncate", [92, 153, 151]),
            *ONE,
        ]
        yield op, "with-everything", everything, {"window_size": 100}


def _evicted() -> Iterator[Script]:
    scored: list[Step] = [("append", 150, {"lengths": [150, 40], **_entropy(2, 150)}), *ONE]
    rules: dict[str, Any] = {
        "defaults": ((inf, 0.25), {}),
        "threshold": ((1.5, 0), {"keep_recent": 3}),
        "own-entropy": ((9, 0.5), {"span": 1, "keep_first": 0, "keep_recent": 0}),
        "even-span": ((9, 0.3), {"span": 4}),
        "nothing": ((0, 0), {}),
    }
    for label, rule in rules.items():
        yield "evict_by_entropy", label, [*scored, ("evict_by_entropy", *rule), *ONE], {}
    level = ("append", 40, {"entropy": np.full((2, 40), 0.7)})
    yield "evict_by_entropy", "oldest-of-equals", [level, ("evict_by_entropy", (1, 0.5))], {}

    evict = ("evict", 70, {"keep_recent": 2})
    yield "evict_cache", "then-attended", [("append", 200), evict, *FAR_SIGHTED, *ONE], {}
    by_slot = ("attend", 3, {"mask": Mask((3, 70)), "bias": Normal((70,)), "kv_lengths": 60})
    yield "evict_cache", "options-go-by-slot", [("append", 200), evict, by_slot], {}
    narrow: list[Step] = [
        ("attend", queries, {"window": (left, 0), **more})
        for queries, left, more in (
            (1, 1, {}),
            (1, 1, {"alibi_slopes": SLOPES}),
            (1, 2, {"alibi_slopes": SLOPES}),
            (3, 100, {"sinks": SLOPES, "return_lse": True}),
            (2, 30, {"q_offset": [400, 100]}),
            (1, 30, {"mask": Mask((1, 200))}),
        )
    ]
    yield "evict_cache", "then-windowed", [("append", 300), ("evict", 200, evict[2]), *narrow], {}
    again: list[Step] = [evict, ("append", 30), ("evict", 9), ("truncate", [100, 20]), *ONE]
    yield "evict_cache", "twice-and-back", [*scored, *again], {"limit": 151}
    yield "evict_cache", "a-clone", [("append", 99), CLONE, evict, *ONE, SWITCH, *ONE], {}
    nothing = ("evict", 0, {"keep_first": 0})
    yield "evict_cache", "everything", [("append", 9), nothing, ("attend", 1), *ONE], {}
    slides: list[Step] = [("append", 99), ("evict", 40), *ONE, ("append", 30), ("attend", 30)]
    yield "evict_cache", "window", slides, {"window_size": 50}

    later: list[Step] = [("append", 9), ("set_entropy", (9, 1)), *ONE, ("set_entropy", (1, 10))]
    yield "set_cache_entropy", "from-logits", [*later, *ONE, *ONE, ("truncate", 5), *ONE], {}
    gaps: list[Step] = [*scored, evict, ("set_entropy", (100, [50, 0])), CLEAR, *ONE]
    yield "set_cache_entropy", "after-eviction", gaps, {}


def _saved() -> Iterator[Script]:
    yield "save_cache", "empty", [SAVE, *ONE], {"value_dim": 5}
    yield "save_cache", "no-rows", [("append", 3), SAVE], {"batch": 0}
    ragged: list[Step] = [("append", 70, {"lengths": [70, 3]}), SAVE, ("attend", 70), *ONE]
    yield "load_cache", "ragged", ragged, {}
    pending: list[Step] = [("append", 99), *ONE, ("set_entropy", (3, 98)), SAVE, *ONE]
    yield "load_cache", "window-and-entropy", pending, {"window_size": 9}


def _position_after_eviction(s: Session) -> Any:
    cache = s.be.create_cache(1, 1, 99, 1, dtype=s.dtype)
    ramp_tokens(s, cache, *range(1, 9))
    evicted = s.be.evict_cache(cache, [[9, 9, 0, 0, 0, 0, 9, 9]], 4, keep_first=0)
    ramp_tokens(s, cache, 9)
    q = s(Given(np.zeros((1, 1, 1, 1))))
    outputs = (s.be.cache_attention(q, cache, window=(left, 0)) for left in (None, 4))
    return evicted, cache.positions, *outputs


def _unlike_keys(s: Session) -> Any:
    cache = s.be.create_cache(1, 1, 99, 2, dtype=s.dtype)
    keys = s(Given([[[[1, 0], [1, 0], [0, 1], [0, -1], [0, 0], [2, 0]]]]))
    s.be.update_cache(cache, keys, keys)
    scores = cache.entropy
    s.be.evict_by_entropy(cache, 0.5, 0, keep_first=0, keep_recent=0)
    return scores, cache.positions


def _rounding(codec: str, s: Session) -> None:
    """On any data, and not only on the safe grid that the scripts use."""
    be, cache = s.be, new_cache(s, batch=1)
    given = s(Normal((1, 2, 128, 16), 3))
    be.update_cache(cache, given, given)
    getattr(be, f"quantize_cache_{codec}")(cache)
    require(cache.nbytes == cache.reserved_bytes == 2 * 128 * 2 * (16 + 4), "not a byte an element")
    x, back = (be.to_numpy(each).astype(np.float64) for each in (given, be.get_cache(cache)[0]))
    peak = np.abs(x).max(-1, keepdims=True)
    half_step = peak / 254 if codec == "int8" else np.maximum(np.abs(x) / 16, peak / 448 / 1024)
    slack = peak * max(float(float_info(s.dtype).eps), 2**-21)
    require((np.abs(back - x) <= half_step + slack).all(), "an element moved by over half a step")


def _special_tokens(codec: str, s: Session) -> Any:
    cache = s.be.create_cache(1, 1, 9, 4, dtype=s.dtype)
    getattr(s.be, f"quantize_cache_{codec}")(cache)
    tokens = s(Given([[[[0, 0, 0, 0], [1, nan, 0, 0], [1, -inf, 0, 0], [-448, 0, 0, 448]]]]))
    s.be.update_cache(cache, tokens, tokens)
    return s.be.get_cache(cache)[0]


@ruled(
    "Quantising moves an element by at most half a step, eviction drops the tokens that its "
    "scores pick and keeps the others' positions, and a saved cache loads as it was."
)
def cases() -> Iterator[Case]:
    for group in (_quantized, _evicted, _saved):
        for op, label, steps, options in group():
            # Scores and files are float32 whatever the cache is, so the other dtypes can wait.
            for case in both_ways(op, label, steps, {"head_dim": 32, **options}):
                yield case.but(dtypes=("float32",))
                yield case.but(label=f"{case.label}-in-all-dtypes", tier="full")
    for codec in ("fp8", "int8"):
        op = f"quantize_cache_{codec}"
        yield Case(op, "rounding", partial(_rounding, codec), asserts=True)
        specials = Case(
            op, "special-tokens", partial(_special_tokens, codec), dtypes=FLOAT_DTYPES[:3]
        )
        yield specials.gives([[0] * 4, [nan] * 4, [nan] * 4, [-448, 0, 0, 448]])
        steps = [("append", 70), ("quantize", codec), *ONE, ("attend", 20)]
        yield play("cache_attention", f"{codec}-in-each-dtype", *steps, head_dim=64).but(
            dtypes=FLOAT_DTYPES[1:3]
        )
    yield Case("cache_attention", "position-after-eviction", _position_after_eviction).gives(
        4, [[0, 1, 6, 7, 8]], 27 / 5, 8
    )
    yield Case("evict_by_entropy", "unlike-keys", _unlike_keys, dtypes=("float32",)).gives(
        [[0, 0, log(2), log(2), log(2), 0]], [[2, 3, 4]]
    )
    yield from _entropies()


@ruled("token_entropy is the entropy of the softmax of the logits, in nats.")
def _entropies() -> Iterator[Case]:
    yield call("token_entropy", "random", Normal((2, 9, 5003), 3))
    special = Given([[0, 0, -inf], [-1, 1, -1], [0, nan, 0]], of_max=True)
    yield call("token_entropy", "special", special).gives([log(2), 0, nan])
