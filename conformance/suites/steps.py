"""`cache_step`: prefill chunks beside decodes, on requests that share a pool and a prompt."""

import contextlib
from collections.abc import Iterator
from functools import partial
from math import nan
from typing import Any

import numpy as np

from ..case import Case
from ..inputs import Given, NearCodes, Normal, Session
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
    yield _case("abandoned", _abandoned, "cache_step")
    yield _case("no-tokens", _no_tokens)
    yield _case("many-rows", _many_rows)


def cases() -> Iterator[Case]:
    for case in (*_behaviour(), *_model_sizes()):
        yield case.but(rule=_RULE, added="cache_step")
