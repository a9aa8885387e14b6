"""`cache_step`: prefill chunks beside decodes, on requests that share a pool and a prompt."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from math import nan
from typing import Any

import numpy as np

from ..case import Case, call, require
from ..inputs import Given, Mask, NearCodes, Normal, Session
from ..oracle import Oracle
from .model_sizes import GROUPS, MASKINGS, Problem, crossed, tiered

_RULE = "In a step, each row's new queries attend to its own held and new tokens, layer by layer."
_SMALL = Problem((32, 32), 2, (0, 0), kv_heads=2)

Options = dict[str, Any]


class Requests:
    """Clones of one cache, in a pool whose unused slots hold NaN."""

    def __init__(self, s: Session, problem: Problem, pages: int = 16, **settings: Any) -> None:
        self.s, self.problem, self.layers = s, problem, settings.get("num_layers", 1)
        (head_dim, value_dim), heads = problem.head, problem.kv_heads
        itemsize = {"float64": 8, "float32": 4}.get(s.dtype, 2)
        token = head_dim + value_dim + 8 if problem.codec else (head_dim + value_dim) * itemsize
        settings.setdefault("max_bytes", pages * 64 * self.layers * heads * token)
        settings.update(dtype=s.dtype, value_dim=value_dim, codec=problem.codec)
        self.root = s.be.create_cache(1, heads, 2**20, head_dim, **settings)
        if not isinstance(s.be, Oracle) and settings["max_bytes"] and self.layers == 1:
            shapes = ((1, heads, self.root.free_tokens, dim) for dim in problem.head)
            s.be.update_cache(self.root, *(s.be.full(x, nan, s.dtype) for x in shapes))
            s.be.clear_cache(self.root)

    def clones(self, count: int) -> list[Any]:
        return [self.s.be.clone_cache(self.root) for _ in range(count)]

    def tokens(self, count: int) -> list[Any]:
        """k and v, laid out as a model's projections leave them."""
        codec = self.problem.codec
        shapes = [(1, self.problem.kv_heads, count, dim) for dim in self.problem.head]
        kind = partial(NearCodes, codec=codec) if codec else Normal
        return [self.s(kind(shape, layout="swapped")) for shape in shapes]

    def queries(self, count: int) -> Any:
        heads = self.problem.kv_heads * self.problem.group
        return self.s(Normal((1, heads, count, self.problem.head[0]), 2, layout="swapped"))

    def append(self, cache: Any, count: int) -> None:
        """To a cache of one layer, without the cost of attending."""
        self.s.be.update_cache(cache, *self.tokens(count))

    def evict(self, cache: Any, budget: int) -> None:
        scores = self.s.rng.random(cache.positions.shape)
        self.s.be.evict_cache(cache, scores, budget, keep_recent=1)

    def step(self, caches: Any, counts: Any, *by_layer: Options) -> list[Any]:
        with self.s.be.cache_step(caches, counts) as step:
            results, total = [step.positions, step.cu_seqlens], len(step.positions)
            for layer in range(self.layers):
                given = by_layer[layer % len(by_layer)] if by_layer else {}
                options = {name: self.s(x) for name, x in given.items()}
                q, (k, v) = self.queries(total), self.tokens(total)
                results.append(step.attention(q, k, v, layer=layer, **options))
        return results


def _case(label: str, program: Any, op: str = "cache_attention") -> Case:
    return Case(op, f"step-{label}", program, dtypes=("float32",))


def _at_size(problem: Problem, counts: list[int], has_gaps: bool, s: Session) -> Any:
    """A shared prompt, then as many tokens of its own for each row as make the rows ragged."""
    keys = problem.lengths[1]
    requests = Requests(s, problem, pages=(keys // 64 + 4) * len(counts))
    requests.append(requests.root, keys // 2)
    caches = requests.clones(len(counts))
    for index, cache in enumerate(caches):
        requests.append(cache, keys // 2 * index // (len(counts) - 1))
        if has_gaps and index % 2:
            requests.evict(cache, keys // 3)
    return requests.step(caches, counts, {**problem.options, "return_lse": problem.lse})


def _sized(kind: str, counts: list[int], problem: Problem, has_gaps: bool = False) -> Case:
    counts = [problem.lengths[0], *counts]
    return _case(f"{kind}-{problem}", partial(_at_size, problem, counts, has_gaps))


def _model_sizes() -> Iterator[Case]:
    mixed = [
        Problem((64, 64), 3, (70, 150), kv_heads=3),
        Problem((64, 64), 7, (19, 150), "window", codec="int8"),
        Problem((80, 80), 1, (40, 150), "full", "float16", lse=True),
        Problem((128, 128), 4, (33, 199), dtype="bfloat16", codec="fp8"),
        Problem((192, 128), 2, (20, 150), "window", "bfloat16", lse=True),
    ]
    yield from tiered(mixed, "quick", partial(_sized, "mixed", [1, 0, 3, 1]))
    decodes = [
        Problem((128, 128), 4, (1, 256), dtype="bfloat16", kv_heads=2),
        Problem((96, 96), 5, (1, 150), "window", "float16", codec="int8", lse=True),
        Problem((64, 64), 4, (1, 1100)),
    ]
    yield from tiered(decodes, "quick", partial(_sized, "decodes", [1, 1]))
    gaps = [
        Problem((64, 64), 4, (24, 199), "window", lse=True),
        Problem((128, 128), 2, (17, 150), "window", "bfloat16", codec="int8"),
        Problem((256, 256), 1, (9, 150), dtype="float16"),
    ]
    yield from tiered(gaps, "quick", partial(_sized, "evicted", [1, 1, 20], has_gaps=True))
    factors: dict[str, Any] = {
        "group": GROUPS[::3],
        "lengths": [(1, 1301), (130, 333)],
        "codec": (None, "int8", "fp8"),
        "masking": MASKINGS[:2],
        "lse": (False, True),
    }
    long = partial(_sized, "long", [1, 2, 0, 45], has_gaps=True)
    yield from tiered(crossed(factors), "full", long)


def _state(requests: Requests, caches: list[Any]) -> list[Any]:
    be, layers = requests.s.be, range(requests.layers)
    return [[x.positions, *(be.get_cache(x, layer=layer) for layer in layers)] for x in caches]


def _layers(codec: str | None, settings: Options, s: Session) -> Any:
    requests = Requests(s, _SMALL._replace(codec=codec), num_layers=2, **settings)
    by_layer: list[Options] = [{}, {"window": (9, 0), "softcap": 5}]
    results = requests.step(requests.root, 70, *by_layer)
    a, b, c = requests.clones(3)
    s.be.reorder_cache(b, [0, 0])
    results += requests.step([a, b, c], [20, 1, 0, 2], *by_layer)
    results += requests.step([c, a], 1, *by_layer)
    results.append(s.be.cache_attention(requests.queries(1), a, layer=1))
    return results, _state(requests, [requests.root, a, b, c])


def _with_options(options: Options, s: Session) -> Any:
    requests = Requests(s, _SMALL)
    caches = requests.clones(3)
    for cache, count in zip(caches, (70, 90, 0), strict=True):
        requests.append(cache, count)
    requests.evict(caches[1], 40)
    return requests.step(caches, [18, 1, 3], options)


def _equal_counts_with_a_mask(s: Session) -> Any:
    requests = Requests(s, _SMALL)
    caches = requests.clones(3)
    for cache, count in zip(caches, (70, 9, 30), strict=True):
        requests.append(cache, count)
    options = {"mask": Mask((1, 1, 6, 72)), "key_range": (np.arange(6)[None], None)}
    return requests.step(caches, 2, {**options, "return_lse": True})


def _no_tokens(s: Session) -> Any:
    requests = Requests(s, _SMALL, max_bytes=None)
    caches = requests.clones(2)
    return [requests.step(caches, counts, {"return_lse": True}) for counts in (0, [3, 0], 0)]


def _many_rows(s: Session) -> Any:
    requests = Requests(s, _SMALL._replace(kv_heads=1), pages=48)
    requests.append(requests.root, 5)
    return requests.step(requests.clones(40), np.arange(40) % 3)


def _abandoned(s: Session) -> Any:
    requests = Requests(s, _SMALL, num_layers=2)
    requests.step(requests.root, 5)
    caches = requests.clones(2)
    with contextlib.suppress(InterruptedError), s.be.cache_step(caches, [70, 1]) as step:
        for layer in range(2):
            step.attention(requests.queries(71), *requests.tokens(71), layer=layer)
        raise InterruptedError
    return _state(requests, caches), requests.step(caches, [1, 2])


def _behaviour() -> Iterator[Case]:
    for label, codec, settings in (
        ("layers", None, {}),
        ("layers-growing", "int8", {"max_bytes": None}),
        ("layers-windowed", None, {"window_size": 30}),
    ):
        yield _case(label, partial(_layers, codec, settings))
    yield _case("layers", partial(_layers, "fp8", {}), "update_cache")
    slopes = np.array([[0.3, 0.1, 0.02, 0]]) * [[1], [2], [0.5]]
    options: dict[str, Options] = {
        "alibi": {"alibi_slopes": Given(slopes, dtype="float32")},
        "sinks": {"sinks": Normal((4,)), "scale": 0.3, "return_lse": True},
        "two-sided": {"causal": False, "window": (30, 2)},
        "offsets": {"q_offset": [60, 50, 1], "kv_lengths": [80, 30, 2]},
    }
    for label, given in options.items():
        yield _case(label, partial(_with_options, given))
    starts = np.arange(22)[None] * 3 % 37  # By query. They count held keys, and not positions.
    by_index: dict[str, Options] = {
        "key_range": {"key_range": (starts, starts + 50), "return_lse": True},
        "key_range-window": {"key_range": (starts, None), "window": (45, 0)},
        "dropout": {"dropout_p": 0.3, "seed": 7, "return_lse": True},
        "dropout-window": {"dropout_p": 0.5, "seed": 2**40, "window": (20, 0)},
    }
    for label, given in by_index.items():
        yield _case(label, partial(_with_options, given))
    by_key: dict[str, Options] = {
        "mask": {"mask": Mask((1, 4, 22, 88)), "return_lse": True},
        "mask-by-row": {"mask": Mask((3, 1, 1, 88)), "window": (45, 0)},
        "bias": {"bias": Normal((22, 88)), "mask": Normal((88,), holes=0.2), **by_index["dropout"]},
    }
    for label, given in by_key.items():
        yield _case(label, partial(_with_options, given))
    yield _case("mask-equal-counts", _equal_counts_with_a_mask)
    yield _case("abandoned", _abandoned, "cache_step")
    yield _case("no-tokens", _no_tokens)
    yield _case("many-rows", _many_rows)


def _mass(problem: Problem, queries: int, options: Options, s: Session) -> Any:
    requests = Requests(s, problem, num_layers=2)
    cache = requests.root
    s.be.reorder_cache(cache, [0, 0])
    requests.step(cache, [90, 9])
    requests.evict(cache, 70)
    q = s.normal(2, problem.kv_heads * problem.group, queries, problem.head[0])
    return s.be.attention_mass(q, cache, layer=1, **options)


def _full_pool(s: Session) -> Any:
    requests = Requests(s, _SMALL, pages=3, num_layers=2)
    requests.step(requests.root, 192, {"window": (3, 0)})
    requests.evict(requests.root, 150)
    return requests.step(requests.root, 42), _state(requests, [requests.root])


def _loaded(s: Session) -> Any:
    requests = Requests(s, _SMALL._replace(codec="int8"), num_layers=2)
    requests.step(requests.root, 70)
    (beams,) = requests.clones(1)
    s.be.reorder_cache(beams, [0, 0])
    requests.step(beams, [2, 1])
    with tempfile.TemporaryDirectory() as folder:
        s.be.save_cache(beams, f"{folder}/cache", metadata={"model": "small"})
        loaded = s.be.load_cache(f"{folder}/cache", pool_of=requests.root)
    require(loaded.metadata == {"model": "small"}, f"metadata came back as {loaded.metadata}")
    return requests.step([requests.root, loaded], 1), _state(requests, [loaded])


def _other_ops() -> Iterator[Case]:
    rule = "A cache of several layers is scored, evicted and saved as a whole, inside its pool."
    for label, program, op in (
        ("then-scored", partial(_mass, _SMALL, 8, {}), "attention_mass"),
        (
            "then-scored-int8-window",
            partial(_mass, Problem((64, 64), 3, (0, 0), codec="int8"), 1, {"window": (40, 0)}),
            "attention_mass",
        ),
        ("then-evicted-in-a-full-pool", _full_pool, "evict_cache"),
        ("then-loaded-into-the-pool", _loaded, "load_cache"),
    ):
        yield _case(label, program, op).but(rule=rule)


def _attempt(attempt: Callable[[Requests, Any], object], s: Session) -> None:
    """On a cache of two layers that has 60 tokens, in a pool of two pages."""
    requests = Requests(s, _SMALL._replace(head=(4, 4)), pages=2, num_layers=2)
    cache = requests.root
    requests.step(cache, 60)
    try:
        attempt(requests, cache)
    finally:
        require(cache.lengths == 60 and cache.free_tokens == 64, "the cache was changed")


def _layers_taken(layers: list[int], tokens: int = 9, **options: Any) -> Any:
    def attempt(requests: Requests, cache: Any) -> None:
        with requests.s.be.cache_step(cache, 9) as step:
            for layer in layers:
                operands = requests.queries(9), *requests.tokens(tokens)
                step.attention(*operands, layer=layer, **options)

    return attempt


def _refusals() -> Iterator[Case]:
    def stranger(requests: Requests, cache: Any) -> object:
        return requests.step([cache, requests.s.be.create_cache(1, 2, 9, 4, num_layers=2)], 1)

    attempts: list[tuple[str, Callable[[Requests, Any], object], type[Exception], str]] = [
        ("too-many-tokens", lambda r, c: r.step(c, 69), MemoryError, "max_bytes"),
        ("negative-count", lambda r, c: r.step(c, -1), ValueError, "counts"),
        ("count-for-no-row", lambda r, c: r.step(c, [1, 1]), ValueError, "counts"),
        ("same-cache-twice", lambda r, c: r.step([c, c], 1), ValueError, "twice"),
        ("no-caches", lambda r, c: r.step([], 1), ValueError, "caches"),
        ("another-pool", stranger, ValueError, "pool"),
        ("missed-layer", _layers_taken([1]), ValueError, "layer 0"),
        ("repeated-layer", _layers_taken([0, 1, 1]), ValueError, "layer 1"),
        ("no-such-layer", _layers_taken([0, 2]), ValueError, "layer"),
        ("too-few-keys", _layers_taken([0, 1], 8), ValueError, "counts"),
        ("q-lengths", _layers_taken([0, 1], q_lengths=1), TypeError, "q_lengths"),
        ("update-of-layers", lambda r, c: r.append(c, 1), ValueError, "cache_step"),
        ("quantised-later", lambda r, c: r.s.be.quantize_cache_fp8(c), ValueError, "codec"),
        ("read-of-no-layer", lambda r, c: r.s.be.get_cache(c, layer=-1), ValueError, "layer"),
    ]
    for label, attempt, error, word in attempts:
        yield _case(label, partial(_attempt, attempt), "cache_step").refused(error, word)
    for name, value in (("num_layers", 0), ("codec", "int3"), ("max_bytes", 100)):
        yield call("create_cache", name, 1, 1, 8, 8, **{name: value}).refused(ValueError, name)


def cases() -> Iterator[Case]:
    attended = (case.but(rule=_RULE) for case in (*_behaviour(), *_model_sizes()))
    yield from (*attended, *_other_ops(), *_refusals())
