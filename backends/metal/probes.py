"""Tiny calls on which a kernel checks itself, shaped to need the same build of it as a real one."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ...backend_api.calls import AttentionCall, AttentionSizes, Codes, Pages
from ...backend_api.codes import LARGEST
from ...backend_api.dtypes import numpy_dtype

_WIDEST = 320  # Wider heads only take more turns of the same loops.
_PAGE_SIZE = 64


def _array(x: NDArray[Any], dtype: str) -> mx.array:
    return mx.array(x.astype(numpy_dtype(dtype)))


def _dense(like: AttentionCall, queries: int, keys: int) -> AttentionCall:
    """The last key is NaN. Under `causal` the last query must show that, and no other."""
    dims = min(like.sizes.head_dim, _WIDEST), min(like.sizes.value_dim, _WIDEST)
    shapes = (1, 2, queries, dims[0]), (1, 1, keys, dims[0]), (1, 1, keys, dims[1])
    drawn = list(map(np.random.default_rng(0).standard_normal, shapes))
    drawn[1][:, :, -1] = np.nan
    q, k, v = (_array(x, like.dtype) for x in drawn)
    sizes = AttentionSizes(1, 2, 1, queries, keys, *dims)
    # Scores so far apart that a row's maximum keeps rising.
    return AttentionCall(q, k, v, sizes, like.dtype, 4 * (dims[0] or 1) ** -0.5, causal=True)


def _stored_like(like: AttentionCall, call: AttentionCall) -> AttentionCall:
    """`call` on a shuffled pool of the kind that `like` reads, if it reads one."""
    if like.pages is None:
        return call
    rng, count = np.random.default_rng(1), call.sizes.keys // _PAGE_SIZE + 2
    table = rng.permutation(count).astype(np.int32)[None]
    pages = Pages(table, np.array([5]), _PAGE_SIZE, like.pages.dtype)
    shapes = [(1, count * _PAGE_SIZE, dim) for dim in call.sizes[-2:]]
    if like.codes is None:
        k, v = (_array(rng.standard_normal(shape), pages.dtype) for shape in shapes)
        return call._replace(k=k, v=v, pages=pages)
    codec = like.codes.codec
    k, v = (_array(rng.integers(0, 128, shape) * 2, "uint8") for shape in shapes)  # None is NaN.
    scales = rng.uniform(1, 2, (2, *shapes[0][:2], 1)) / LARGEST[codec]
    codes = Codes(codec, (_array(scales[0], "float32"), _array(scales[1], "float32")))
    return call._replace(k=k, v=v, pages=pages, codes=codes)


def for_sdpa(like: AttentionCall) -> Iterator[AttentionCall]:
    call = _dense(like, 3 if like.sizes.queries <= 8 else 19, 70)
    yield call
    yield call._replace(causal=False, window=(1, 1))


def for_msl(like: AttentionCall) -> Iterator[AttentionCall]:
    """One with a single split of the keys, and one with several and every option."""
    yield _stored_like(like, _dense(like, 19, 70))._replace(return_lse=True)
    rng, queries, keys = np.random.default_rng(2), 5, 260
    mask = rng.random((1, 2, queries, keys)) < 0.8
    mask[0, 0, 1] = False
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
        return_lse=True,
    )
