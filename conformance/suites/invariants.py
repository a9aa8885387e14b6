"""Two ways to one result. The backend takes one, and the oracle the other."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from ..case import Case, require
from ..inputs import Given, Normal, Session, Uniform
from .attention import Sizes
from .cache import DIM, HEADS, new_cache, state

_SIZES = Sizes(70, 70, 2 * HEADS, HEADS, DIM, DIM)


def _inputs(s: Session) -> tuple[Any, Any, Any, dict[str, Any]]:
    q, k, v, slopes = map(s, (*_SIZES.inputs(), Uniform((2 * HEADS,), 0, 0.1, dtype="float32")))
    return q, k, v, {"causal": True, "window": (40, 0), "alibi_slopes": slopes, "softcap": 5}


def _whole(s: Session, **more: Any) -> Any:
    q, k, v, options = _inputs(s)
    return s.be.attention(q, k, v, **options, **more)


def _row_by_row(s: Session) -> Any:
    *inputs, options = _inputs(s)
    rows = ([s.be.slice(x, 0, b, b + 1) for x in inputs] for b in range(_SIZES.batch))
    return s.be.concat([s.be.attention(*row, **options) for row in rows], 0)


def _decoded(s: Session) -> Any:
    *inputs, options = _inputs(s)
    cache, outputs = new_cache(s, window_size=41), []
    for span in ((0, 60), *((i, i + 1) for i in range(60, 66)), (66, 70)):
        q, k, v = (s.be.slice(x, 2, *span) for x in inputs)
        s.be.update_cache(cache, k, v)
        outputs.append(s.be.cache_attention(q, cache, **options))
    return s.be.concat(outputs, 2)


def _split_and_merged(s: Session) -> Any:
    q, k, v, options = _inputs(s)
    parts: list[Any] = []
    for start, stop in ((0, 23), (23, 70)):
        keys, values = (s.be.slice(x, 2, start, stop) for x in (k, v))
        parts += s.be.attention(q, keys, values, q_offset=-start, return_lse=True, **options)
    return s.be.merge_attention(*parts)


def _hidden_keys_edited(s: Session) -> None:
    visible = s.rng.random(70) < 0.7
    mask = s(Given(visible, dtype="bool"))
    k, v = s.rng.normal(size=(2, 2, HEADS, 70, DIM))
    for queries in (1, 70):
        q = s.normal(2, 2 * HEADS, queries, DIM)
        before, after = (
            s.be.attention(q, s(Given(k + edit)), s(Given(v + edit)), mask=mask)
            for edit in (0, 1000 * ~visible[:, None])
        )
        same = np.array_equal(s.be.to_numpy(before), s.be.to_numpy(after))
        require(same, "editing hidden keys and values changed the result")


def _on_another_thread(s: Session) -> Any:
    q, k, v, options = _inputs(s)
    q = s.be.mul(q, 1)
    s.be.synchronize(q)

    def attend() -> Any:
        out = s.be.attention(q, k, v, **options)
        s.be.synchronize(out)
        return out

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(attend).result()


def _clones_on_threads(s: Session) -> Any:
    be, cache = s.be, new_cache(s)
    be.update_cache(cache, *[s.normal(2, HEADS, 50, DIM)] * 2)
    feeds = [s(Normal((2, HEADS, 30, DIM))) for _ in range(4)]
    for feed in feeds:
        be.synchronize(feed)

    def extend(clone: Any, feed: Any) -> Any:
        for _ in range(5):
            be.update_cache(clone, feed, feed)
            out = be.cache_attention(feed, clone)
        results = [out, *be.get_cache(clone)]
        for result in results:
            be.synchronize(result)
        return results

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(extend, [be.clone_cache(cache) for _ in feeds], feeds))
    return results, state(s, cache)


def cases() -> Iterator[Case]:
    yield Case(
        "attention",
        "batch-row-equals-row-alone",
        _row_by_row,
        reference=_whole,
        rule="A row's result doesn't depend on the other rows of its batch.",
    )
    yield Case(
        "cache_attention",
        "decode-equals-prefill",
        _decoded,
        reference=_whole,
        rule="Decoding from a cache, step by step, equals attention over the whole sequence.",
    )
    with_lse = partial(_whole, return_lse=True)
    yield Case(
        "attention",
        "split-and-merge-equals-whole",
        _split_and_merged,
        reference=with_lse,
        rule=(
            "Attention over parts of the keys, merged by lse, equals attention over all of them."
        ),
    )
    yield Case(
        "attention",
        "editing-hidden-keys",
        _hidden_keys_edited,
        asserts=True,
        rule="Hidden keys and their finite values have no effect at all on the result.",
    )
    yield Case(
        "synchronize",
        "hand-to-another-thread",
        _on_another_thread,
        reference=_whole,
        rule="After synchronize, an array may be used on another thread.",
    )
    yield Case(
        "cache_attention",
        "clones-on-threads",
        _clones_on_threads,
        dtypes=("float32",),
        rule="Clones of one cache may be used from several threads at once.",
    )
