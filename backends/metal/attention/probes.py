"""Tiny calls on which a kernel checks itself, shaped to need the same build of it as a real one."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from .... import mods
from ....backend_api.calls import (
    AttentionCall,
    AttentionSizes,
    AttentionVjpCall,
    Codes,
    HostInts,
    KeyCenters,
    Pages,
)
from ....backend_api.codes import LARGEST, code_bytes, sides_of
from ....backend_api.dtypes import numpy_dtype
from ....backend_api.mods.tracing import traced
from ....backend_api.mods.values import Recording
from ..primitives import from_host

_WIDEST = 320  # Wider heads only take more turns of the same loops.
_PAGE_SIZE = 64
_CALLERS_PAGE_SIZE = 7


def _array(x: NDArray[Any], dtype: str) -> mx.array:
    return from_host(x.astype(numpy_dtype(dtype)))


def _dims(like: AttentionCall) -> tuple[int, int]:
    return min(like.sizes.head_dim, _WIDEST), min(like.sizes.value_dim, _WIDEST)


def _dense(like: AttentionCall, queries: int, keys: int) -> AttentionCall:
    """The last K and V are NaN. Under `causal` the last query must show that, and no other."""
    dims = _dims(like)
    shapes = (1, 2, queries, dims[0]), (1, 1, keys, dims[0]), (1, 1, keys, dims[1])
    drawn = list(map(np.random.default_rng(0).standard_normal, shapes))
    drawn[1][:, :, -1] = drawn[2][:, :, -1] = np.nan
    q, k, v = (_array(x, like.dtype) for x in drawn)
    sizes = AttentionSizes(1, 2, 1, queries, keys, *dims)
    # Scores so far apart that a row's maximum keeps rising.
    return AttentionCall(q, k, v, sizes, like.dtype, 4 * (dims[0] or 1) ** -0.5, causal=True)


def _stored_like(like: AttentionCall, call: AttentionCall, sequences: int = 1) -> AttentionCall:
    """`call` on a shuffled pool of the kind that `like` reads, if it reads one."""
    if like.pages is None:
        return call
    rng, count = np.random.default_rng(1), sequences * (call.sizes.keys // _PAGE_SIZE + 2)
    table = rng.permutation(count).astype(np.int32).reshape(sequences, -1)
    pages = Pages(table, 5 + np.arange(sequences), _PAGE_SIZE, like.pages.dtype)
    shapes = [(1, count * _PAGE_SIZE, dim) for dim in call.sizes[-2:]]
    if like.codes is None:
        k, v = (_array(rng.standard_normal(shape), pages.dtype) for shape in shapes)
        return call._replace(k=k, v=v, pages=pages)
    codec, sides = like.codes.codec, sides_of(like.codes.codec)
    shapes = [(*x[:2], code_bytes(own, x[2])) for x, own in zip(shapes, sides, strict=True)]
    k, v = (_array(rng.integers(0, 128, shape) * 2, "uint8") for shape in shapes)  # None is NaN.
    scales = [rng.uniform(1, 2, (*shapes[0][:2], 1)) / LARGEST[own] for own in sides]
    codes = Codes(codec, (_array(scales[0], "float32"), _array(scales[1], "float32")))
    return call._replace(k=k, v=v, pages=pages, codes=codes)


def for_sdpa(like: AttentionCall) -> Iterator[AttentionCall]:
    call = _dense(like, 3 if like.sizes.queries <= 8 else 19, 70)
    yield call
    yield call._replace(causal=False, window=(1, 1))


def _probing_score(score: Any, b: Any, h: Any, i: Any, j: Any, table: Any) -> Any:
    rough = mods.erf(table[h, (i - j) // -3 % 5]) * mods.sqrt(abs(i - j) ** 2 + (j << 1 >> 2))
    return mods.tanh(score) + mods.log(mods.sigmoid(rough / 9)) + rough // 100


def for_mods(like: AttentionCall) -> Iterator[AttentionCall]:
    """The user's own mods might have a fault, so this has most kinds of step in their place."""
    recording, table = Recording(), _array(np.arange(10).reshape(2, 5) / 4 - 1, "float32")
    items = [recording.array(table, table.shape, "float32")]
    probing = traced(recording, _probing_score, lambda b, h, i, j, _: (j + h) % 4 != 1, items)
    yield _dense(like, 3, 70)._replace(mods=probing.on([table]), return_lse=True, return_max=True)


def for_msl(like: AttentionCall) -> Iterator[AttentionCall]:
    """One with a single split of the keys, and one with several and every option."""
    yield _stored_like(like, _dense(like, 19, 70))._replace(return_lse=True)
    rng, queries, keys = np.random.default_rng(2), 5, 260
    mask = rng.random((1, 2, queries, keys)) < 0.8
    mask[0, 0, 1] = False
    blocks = rng.random((1, 2, 3, 7)) < 0.8
    blocks[..., 2] = False  # So a whole tile is hidden.
    ranges = np.arange(queries) * 3 + np.array([[[61]], [[240]]])
    vectors = _array(rng.standard_normal((1, 4, _dims(like)[0])), "float32")
    centers = KeyCenters(vectors, np.array([0, 130, 131, 200]), np.array([0, 4]))
    yield _stored_like(like, _dense(like, queries, keys))._replace(
        window=(380, None),
        mask=_array(mask, "bool"),
        bias=_array(rng.standard_normal((1, 1, queries, keys)), like.dtype),
        extra_bias=_array(rng.standard_normal((1, 2, 1, keys)), "float32"),
        alibi_slopes=mx.array([[0.02, 0.01]]),
        softcap=5.0,
        sinks=mx.array([-np.inf, 3.0]),
        q_offset=np.array([2 * keys - 20]),
        q_lengths=np.array([queries - 1]),
        kv_lengths=np.array([keys - 1]),
        key_positions=2 * np.arange(keys)[None] + 3,
        key_range=ranges,
        block_mask=_array(blocks, "bool"),
        block_size=(2, 40),
        dropout_p=0.25,
        seed=2**63 + 5,
        key_centers=centers if like.codes else None,
        return_lse=True,
    )


def for_vjp(call: AttentionVjpCall) -> Iterator[AttentionVjpCall]:
    """The forward probes, with the last key hidden, since its NaN would reach every gradient."""
    like, rng = call.forward, np.random.default_rng(4)
    if like.cu_seqlens_q is None:
        plain, rich = for_msl(like)
        bias = _array(np.full((1, 1, 1, 1), 1000), "float32")  # It makes the lse coarse.
        probes = [
            plain._replace(kv_lengths=np.array([plain.sizes.keys - 1]), bias=bias),
            rich._replace(key_positions=None, q_offset=np.array([rich.sizes.keys - 20])),
        ]
    else:
        probes = [x._replace(kv_lengths=None) for x in for_layout(like)]
    for forward in probes:
        d_out = rng.standard_normal((*forward.q.shape[:3], forward.sizes.value_dim))
        d_lse = _array(d_out[..., 0], "float32")
        yield AttentionVjpCall(forward, None, None, _array(d_out, like.dtype), False, d_lse)


def for_layout(like: AttentionCall) -> Iterator[AttentionCall]:
    """Decodes beside a chunk, laid out as in `like`: with the chunk's keys whole, and split."""
    for chunk_keys in (40, 260):
        yield _ragged(like, np.array([1, 0, 10, 2]), np.array([130, 3, chunk_keys, 9]))


def _ragged(like: AttentionCall, queries: HostInts, keys: HostInts) -> AttentionCall:
    """The second sequence has no query, so its keys and values, which are NaN, are never read."""
    rng, count, longest = np.random.default_rng(3), len(keys), int(keys.max())
    dims = _dims(like)
    layout: dict[str, Any] = {"kv_lengths": keys}
    if like.cu_seqlens_q is None:
        batch, tokens = count, int(queries.max())
        layout["q_lengths"] = queries
    else:
        batch, tokens = 1, int(queries.sum()) + 2
        layout["cu_seqlens_q"] = np.cumsum([0, *queries])

    if like.key_indices is not None:  # Some are repeats, and some mean no key.
        layout["key_indices"] = _array(rng.integers(-9, longest, (batch, 1, tokens, 150)), "int32")

    unread: Any
    if like.block_table is not None:
        width = -(-longest // _CALLERS_PAGE_SIZE)
        table = rng.permutation(count * width).astype(np.int32).reshape(count, width)
        layout["block_table"] = table
        lines, slots, longest = table.size, _CALLERS_PAGE_SIZE, width * _CALLERS_PAGE_SIZE
        unread = table[1]
    elif like.cu_seqlens_k is not None:
        bounds = layout["cu_seqlens_k"] = np.cumsum([0, *keys])
        lines, slots, longest = 1, bounds[-1], int(bounds[-1])
        unread = np.s_[:, :, bounds[1] : bounds[2]]
    else:
        lines, slots, unread = count, longest, 1
    k, v = (rng.standard_normal((lines, 1, slots, dim)) for dim in dims)
    k[unread] = v[unread] = np.nan

    q = rng.standard_normal((batch, 2, tokens, dims[0]))
    call = AttentionCall(
        _array(q, like.dtype),
        _array(k, like.dtype),
        _array(v, like.dtype),
        AttentionSizes(batch, 2, 1, tokens, longest, *dims),
        like.dtype,
        scale=(dims[0] or 1) ** -0.5,
        causal=True,
        alibi_slopes=_array(rng.uniform(0, 0.02, (count, 2)), "float32"),
        return_lse=True,
        **layout,
    )
    return _stored_like(like, call, count)
