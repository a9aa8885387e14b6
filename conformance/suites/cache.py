"""The KV cache: each case plays a list of steps on it and on a plain list of tokens."""

import tempfile
from collections.abc import Iterator
from math import nan
from typing import Any

import numpy as np

from ..case import Case, ruled
from ..inputs import Given, NearCodes, Normal, Session, Uniform
from .hard_attention import column

Step = tuple[Any, ...]
Script = tuple[str, str, list[Step], dict[str, Any]]
"""An op, a label, the steps, and the options of the cache."""
HEADS, DIM = 2, 16


def new_cache(
    s: Session, batch: int = 2, limit: int = 10_000, head_dim: int = DIM, **options: Any
) -> Any:
    return s.be.create_cache(batch, HEADS, limit, head_dim, **{"dtype": s.dtype, **options})


def append(
    s: Session,
    cache: Any,
    tokens: int,
    dims: tuple[int, int] = (DIM, DIM),
    codec: str | None = None,
    **options: Any,
) -> None:
    shapes = [(len(cache.lengths), HEADS, tokens, dim) for dim in dims]
    specs = (NearCodes(x, codec) if codec else Normal(x, layout="swapped") for x in shapes)
    s.be.update_cache(cache, *map(s, specs), **options)


def state(s: Session, cache: Any) -> list[Any]:
    counts = s.be.cache_length(cache), cache.lengths, cache.next_positions, cache.positions
    return [*counts, *s.be.get_cache(cache)]


class _Player:
    """One method a verb. They act on the first of `caches`, and may give a result."""

    def __init__(self, s: Session, codec: str | None, **options: Any) -> None:
        self.s, self.be, self.codec = s, s.be, codec
        self.caches = [new_cache(s, **options)]
        head_dim = options.get("head_dim", DIM)
        self.dims = head_dim, options.get("value_dim", head_dim)

    def append(self, cache: Any, tokens: int, **options: Any) -> None:
        append(self.s, cache, tokens, self.dims, self.codec, **options)

    def attend(self, cache: Any, queries: int, **options: Any) -> Any:
        q = self.s(Normal((len(cache.lengths), 2 * HEADS, queries, self.dims[0]), 2))
        return self.be.cache_attention(q, cache, **options)

    def clone(self, cache: Any, _: None) -> None:
        self.caches.append(self.be.clone_cache(cache))

    def switch(self, cache: Any, _: None) -> None:
        self.caches.reverse()

    def clear(self, cache: Any, _: None) -> None:
        self.be.clear_cache(cache)

    def truncate(self, cache: Any, position: Any) -> None:
        self.be.truncate_cache(cache, position)

    def reorder(self, cache: Any, rows: Any) -> None:
        self.be.reorder_cache(cache, rows)

    def quantize(self, cache: Any, codec: str) -> None:
        getattr(self.be, f"quantize_cache_{codec}")(cache)

    def evict(self, cache: Any, budget: int, **options: Any) -> Any:
        return self.be.evict_cache(
            cache, self._scores(cache, self.be.cache_length(cache)), budget, **options
        )

    def evict_by_entropy(self, cache: Any, bounds: tuple[float, float], **options: Any) -> Any:
        return self.be.evict_by_entropy(cache, *bounds, **options)

    def set_entropy(self, cache: Any, where: tuple[int, Any]) -> Any:
        self.be.set_cache_entropy(cache, self._scores(cache, where[0]), where[1])

    def save(self, cache: Any, _: None) -> None:
        with tempfile.TemporaryDirectory() as folder:
            self.be.save_cache(cache, f"{folder}/cache.safetensors")
            self.caches[0] = self.be.load_cache(f"{folder}/cache.safetensors")

    def _scores(self, cache: Any, count: int) -> Any:
        return self.s(Uniform((len(cache.lengths), count), 0, 4, dtype="float32"))


def play(op: str, label: str, *steps: Step, **cache_options: Any) -> Case:
    """Steps are `(verb, argument[, options])`. Every cache's state counts after every change."""
    codec = next((step[1] for step in steps if step[0] == "quantize"), None)
    has_entropy = any("entropy" in step[0] for step in steps)

    def program(s: Session) -> list[Any]:
        player, results = _Player(s, codec, **cache_options), []
        for verb, argument, *rest in steps:
            options = {name: s(x) for name, x in (rest[0] if rest else {}).items()}
            if verb == "attend" and op != "cache_attention":
                continue
            results.append(getattr(player, verb)(player.caches[0], argument, **options))
            if op != "cache_attention":
                results += [state(s, each) for each in player.caches]
        # Scores computed from keys have a case of their own. Given ones must be kept exactly.
        if has_entropy and CLEAR not in steps:
            results.append(player.caches[0].entropy)
        return results

    return Case(op, label, program)


def both_ways(op: str, label: str, steps: list[Step], options: dict[str, Any]) -> Iterator[Case]:
    """One case judges what the cache holds, and one each attention kernel's view of it."""
    yield play(op, label, *steps, **options)
    if any(step[0] == "attend" for step in steps):
        yield play("cache_attention", f"{op}-{label}", *steps, **options)


CLONE, SWITCH, CLEAR = ("clone", None), ("switch", None), ("clear", None)


def _scripts() -> Iterator[Script]:
    """Pages hold 64 tokens, so sizes lie around that."""
    one: list[Step] = [("append", 1), ("attend", 1)]
    yield "create_cache", "empty", [("attend", 1), ("append", 0), ("attend", 2)], {}
    yield "create_cache", "no-rows", [("append", 3), ("attend", 3)], {"batch": 0}
    yield "create_cache", "value-dim", [("append", 70), ("attend", 70), *one], {"value_dim": 5}
    yield "cache_length", "filled-to-the-limit", [("append", 4), *one], {"limit": 5}
    yield (
        "get_cache",
        "across-pages",
        [("append", 63), *one, *one, ("append", 130), ("attend", 130)],
        {},
    )
    ragged: list[Step] = [("append", 70, {"lengths": [70, 3]}), ("attend", 70)]
    yield (
        "update_cache",
        "ragged",
        [*ragged, *one, ("append", 2, {"lengths": [0, 1]}), ("attend", 2)],
        {},
    )
    for position in (0, 10, 64, [69, 2]):
        back = ("append", 5, {"position": position})
        yield (
            "update_cache",
            f"back-to-{np.ravel(position)[0]}",
            [("append", 70), back, ("attend", 5)],
            {},
        )
    for size in (1, 4, 64, 70):
        steps: list[Step] = [
            ("append", 100),
            ("attend", 100),
            *one,
            ("append", 66),
            ("attend", 66),
            *one,
        ]
        yield "update_cache", f"window-{size}", steps, {"window_size": size, "limit": 140}
    yield "update_cache", "ragged-window", [*ragged, *one, *ragged, *one], {"window_size": 9}
    for position in (0, 63, 64, 65, [130, 1]):
        cut = ("truncate", position)
        yield (
            "truncate_cache",
            f"to-{np.ravel(position)[0]}",
            [("append", 130), cut, ("attend", 1), *one],
            {},
        )
    yield "truncate_cache", "window", [("append", 6), ("truncate", 4), *one], {"window_size": 4}
    later: list[Step] = [
        ("append", 70),
        ("append", 5),
        ("truncate", 72),
        *one,
        ("truncate", 0),
        *one,
    ]
    yield "truncate_cache", "window-after-drops", later, {"window_size": 4}
    for n in (2, 64, 65):
        yield (
            "clone_cache",
            f"both-append-after-{n}",
            [("append", n), CLONE, *one, SWITCH, *one, SWITCH, *one],
            {},
        )
    yield "clone_cache", "rollback", [("append", 9), CLONE, ("truncate", 4), *one, SWITCH, *one], {}
    overwrite = ("append", 2, {"position": 3})
    yield "clone_cache", "overwrite", [("append", 9), CLONE, overwrite, SWITCH, *one], {}
    yield "clone_cache", "outlives-original", [("append", 70), CLONE, CLEAR, *one, SWITCH, *one], {}
    yield (
        "clone_cache",
        "window",
        [("append", 9), *one, CLONE, ("append", 200), *one, SWITCH, *one],
        {"window_size": 5},
    )
    yield (
        "clear_cache",
        "as-fresh",
        [*ragged, *one, CLEAR, ("attend", 1), ("append", 3), ("attend", 3)],
        {"window_size": 4},
    )
    beams: list[Step] = [
        *ragged,
        ("reorder", [1, 0, 0]),
        ("attend", 70),
        *one,
        ("reorder", np.array([2, 2])),
        *one,
    ]
    yield "reorder_cache", "beams", beams, {}
    yield "update_cache", "casts", [("append", 70), ("attend", 70), *one], {"dtype": "float32"}


def ramp_tokens(s: Session, cache: Any, *values: float, batch: int = 1, **options: Any) -> None:
    """Append to a ramp. A NaN has a NaN key too."""
    v = np.broadcast_to(column(*values), (batch, 1, len(values), 1))
    s.be.update_cache(cache, s(Given(v * 0)), s(Given(v)), **options)


def _unused_slots(s: Session) -> Any:
    cache = s.be.create_cache(2, 1, 99, 1, dtype=s.dtype)
    ramp_tokens(s, cache, *range(1, 14), *[nan] * 60, batch=2)
    s.be.truncate_cache(cache, [13, 5])
    return [s.be.cache_attention(s(Given(np.zeros((2, n, 1, 1)))), cache) for n in (1, 32)]


def _ragged_prefill(s: Session) -> Any:
    cache = s.be.create_cache(2, 1, 99, 1, dtype=s.dtype)
    ramp_tokens(s, cache, 1, 2, 3, 4, 5, batch=2, lengths=[5, 3])
    return s.be.cache_attention(s(Given(np.zeros((2, 1, 5, 1)))), cache)


def _clones_part_ways(s: Session) -> Any:
    cache = s.be.create_cache(1, 1, 99, 1, dtype=s.dtype)
    ramp_tokens(s, cache, 1, 2)
    clone = s.be.clone_cache(cache)
    ramp_tokens(s, cache, 3)
    ramp_tokens(s, clone, 4)
    return s.be.get_cache(cache)[1], s.be.get_cache(clone)[1]


@ruled(
    "A cache holds just what a plain list of its tokens would, clones don't affect each other, "
    "and cache_attention is attention over the held tokens."
)
def cases() -> Iterator[Case]:
    for script in _scripts():
        yield from both_ways(*script)
    yield Case("clone_cache", "no-aliasing", _clones_part_ways).gives(
        column(1, 2, 3), column(1, 2, 4)
    )
    means = np.array([7, 3]).reshape(2, 1, 1, 1)
    yield Case("cache_attention", "nan-in-unused-slots", _unused_slots).gives(means, means)
    ragged = [[column(1, 1.5, 2, 2.5, 3)], [column(1, 1.5, 2, 0, 0)]]
    yield Case("cache_attention", "ragged-prefill", _ragged_prefill).gives(ragged)

    for queries in (1, 20):
        filled = ("append", 150, {"lengths": [150, 140]})
        yield play("cache_attention", f"plain-for-{queries}", filled, ("attend", queries))
        attend = ("attend", queries, {"kv_lengths": np.array([140, 75])})
        yield play("cache_attention", f"kv_lengths-for-{queries}", filled, attend)
    after_drops: dict[str, dict[str, Any]] = {
        "narrower": {"window": (2, 0)},
        "offset": {"q_offset": 102},
        "alibi": {"alibi_slopes": Given([0.5, 0.2, 0.1, 0]), "q_offset": 101, "causal": False},
    }
    for label, options in after_drops.items():
        steps = [("append", 100), ("append", 5), ("attend", 2, options)]
        yield play("cache_attention", f"after-drops-{label}", *steps, window_size=9)
    yield play("cache_attention", "long", ("append", 5000, {"lengths": [5000, 700]}), ("attend", 1))
