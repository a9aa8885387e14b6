"""`compile`: a replay gives the function's bits, whatever has happened to the caches since."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ..case import Case, require, ruled
from ..inputs import Normal, Session

_HEADS, _KV_HEADS, _DIM, _WORDS = 4, 2, 64, 50
_WIDTH = _HEADS * _DIM


class _Twins:
    """A small decoder, run eagerly on one set of caches and compiled on another."""

    def __init__(self, s: Session, **settings: Any) -> None:
        self.s, self.be, self.traces = s, s.be, 0
        self._table, self._gain = s.normal(_WORDS, _WIDTH), s.normal(_WIDTH)
        self._weight = s(Normal(((_HEADS + 2 * _KV_HEADS) * _DIM, _WIDTH), _WIDTH**-0.5))
        self._compiled = s.be.compile(self._traced)
        form = 1, _KV_HEADS, 2**20, _DIM
        self.root = [
            s.be.create_cache(*form, dtype=s.dtype, num_layers=2, **settings) for _ in "ec"
        ]

    def _forward(self, tokens: Any, step: Any) -> Any:
        be, turned = self.be, _HEADS + _KV_HEADS
        x = be.embedding(tokens, self._table)
        for layer in range(2):
            heads = be.linear(be.rms_norm(x, self._gain), self._weight)
            heads = be.split_heads(heads, turned + _KV_HEADS)
            qk = be.rope(be.slice(heads, 1, 0, turned), step.positions)
            operands = (
                be.slice(qk, 1, 0, _HEADS),
                be.slice(qk, 1, _HEADS),
                be.slice(heads, 1, turned),
            )
            x = be.add(x, be.silu(be.merge_heads(step.attention(*operands, layer=layer))))
        return x

    def _traced(self, tokens: Any, step: Any) -> Any:
        self.traces += 1
        return self._forward(tokens, step)

    def request(self) -> list[Any]:
        return [self.be.clone_cache(root) for root in self.root]

    def step(self, after: str, requests: list[Any], counts: list[int]) -> None:
        tokens, results = self.s.rng.integers(0, _WORDS, (1, sum(counts))), []
        for side, forward in enumerate((self._forward, self._compiled)):
            with self.be.cache_step([each[side] for each in requests], counts) as step:
                results.append(self.be.to_numpy(forward(tokens, step)))
        require(np.isfinite(results[0].astype(float)).all(), f"after {after}, eager isn't finite")
        require(results[0].tobytes() == results[1].tobytes(), f"after {after}, a replay differs")


def _replays(settings: dict[str, Any], s: Session) -> None:
    twins, be = _Twins(s, **settings), s.be
    twins.step("a prompt", [twins.root], [60])
    a, b = twins.request(), twins.request()
    twins.step("cloning", [a, b], [3, 3])
    twins.step("a page boundary", [a, b], [3, 3])
    twins.step("other counts", [a, b], [1, 5])
    twins.step("a change of requests", [b, c := twins.request()], [6, 0])
    for cache in b:
        be.truncate_cache(cache, 73)
    twins.step("a truncation", [c, b], [5, 1])
    if "window_size" in settings:
        twins.step("a window's first dropped page", [a, b], [3, 3])
    scores = s.rng.random(a[0].positions.shape)
    for cache in a:
        be.evict_cache(cache, scores, 6, keep_recent=1)
    twins.step("an eviction", [a, b], [3, 3])
    held = [be.cache_step(cache, 3000) for cache in twins.request()]  # Each reserves its pages.
    twins.step("a pool's growing", [a, b], [3, 3])
    del held
    twins.step("a pool's shrinking", [a, b], [3, 3])
    require(twins.traces == 2, f"two signatures took {twins.traces} traces")


def _without_a_cache(s: Session) -> None:
    be, weight = s.be, s.normal(24, 32)

    def function(x: Any, lengths: Any) -> Any:
        out, lse = be.attention(x, x, x, causal=True, kv_lengths=lengths, return_lse=True)
        y = be.where(be.less(out, 0), be.gelu(out), be.full((), 2, s.dtype))
        return be.linear(be.layer_norm(y), weight), be.topk(lse, 2), be.sum(be.concat([x, y]), 1)

    def flat(result: Any) -> list[bytes]:
        return [be.to_numpy(x).tobytes() for x in (result[0], *result[1], result[2])]

    compiled = be.compile(function)
    calls = [
        (s(Normal((2, 2, 5, 32), layout=layout)), np.array(lengths))
        for layout, lengths in (("packed", [5, 5]), ("packed", [3, 5]), ("swapped", [5, 5]))
    ]
    results = [compiled(*arguments) for arguments in calls]
    for arguments, result in zip(calls, results, strict=True):
        require(flat(result) == flat(function(*arguments)), "a replay differs from the function")


@ruled("A compiled function's replay gives the bits that the function would, with no new trace.")
def cases() -> Iterator[Case]:
    case = partial(Case, "compile", dtypes=("float32",), asserts=True)
    yield case("without-a-cache", _without_a_cache)
    yield case("steps", partial(_replays, {}))
    yield case("steps-windowed-int8", partial(_replays, {"window_size": 9, "codec": "int8"}))
    yield case("steps-in-half", partial(_replays, {})).but(tier="full", dtypes=("bfloat16",))
