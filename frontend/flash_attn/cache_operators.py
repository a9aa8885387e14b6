"""Stores tokens in a cache that the caller owns, and attends over it, as two torch operators.

The work reads lengths and tables on the host, so a compiler must take it whole.
"""

from typing import Any

import torch
from torch import Tensor

from ..backend_api import ArgumentError, ArgumentTypeError
from ..torch.memory import check_storage
from ..torch.operators import operator
from .conventions import by_token, laid_out, within, writable
from .rotation import rotated


def _integers(name: str, x: Any, axes: str, batch: int) -> Tensor:
    """As int64 on the host, where it is checked. Its first axis is the batch."""
    if laid_out(name, x, axes).dtype not in (torch.int32, torch.int64):
        raise ArgumentTypeError(f"{name} is {x.dtype}; it must be int32 or int64")
    if len(x) != batch:
        raise ArgumentError(f"{name} has {len(x)} rows, and q has a batch of {batch}")
    return x.to("cpu", torch.int64)


def _pages(k_cache: Tensor, batch: int, cache_batch_idx: Any, block_table: Any) -> Tensor:
    """`[B, pages a row]`. A cache without a table has one page for each row."""
    if block_table is not None:
        return _integers("block_table", block_table, "B, pages a row", batch)
    if cache_batch_idx is not None:
        rows = _integers("cache_batch_idx", cache_batch_idx, "B", batch)
        return within("cache_batch_idx", rows, len(k_cache) - 1)[:, None]
    if len(k_cache) < batch:
        raise ArgumentError(f"k_cache has {len(k_cache)} rows, and q has a batch of {batch}")
    return torch.arange(batch, device="cpu")[:, None]


def _held(cache_seqlens: Tensor | None, batch: int, room: int) -> Tensor:
    if cache_seqlens is None:
        return torch.full((batch,), room, device="cpu")
    each = cache_seqlens if cache_seqlens.ndim else cache_seqlens.expand(batch)
    return within("cache_seqlens", _integers("cache_seqlens", each, "B", batch), room)


def _check_new(name: str, x: Any, cache: Tensor, batch: int, count: int) -> None:
    shape = batch, count, *cache.shape[2:]
    if laid_out(name, x, "B, new tokens, Hkv, D").shape != shape:
        raise ArgumentError(f"{name} has shape {tuple(x.shape)}; it must be {shape}")
    if (x.dtype, x.device) != (cache.dtype, cache.device):
        raise ArgumentTypeError(
            f"{name} is {x.dtype} on {x.device}, and its cache is {cache.dtype} on {cache.device}"
        )


def _past_the_padding(
    q: Tensor,
    caches: tuple[Tensor, Tensor],
    spans: list[tuple[int, slice]],
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """A row at a time. A mask would still read the padding, which may hold NaN."""
    slopes, parts = options["alibi_slopes"], []
    by_row = slopes is not None and slopes.ndim == 2
    if by_row and len(slopes) != len(q):
        raise ArgumentError(f"alibi_slopes has {len(slopes)} rows, and q has a batch of {len(q)}")
    for b, (row, span) in enumerate(spans):
        own = options | {"alibi_slopes": slopes[b] if by_row else slopes}
        k, v = (x[row, None, span] for x in caches)
        parts.append(by_token(q[b, None], k, v, True, **own))
    outs, lses = zip(*parts, strict=True)
    return torch.cat(outs), torch.cat(lses)


def _run(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    cache_seqlens: Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
    alibi_slopes: Tensor | None,
    scale: float | None,
    softcap: float | None,
    causal: bool,
    left: int | None,
    right: int | None,
    rotary_interleaved: bool,
    wants_lse: bool,
) -> tuple[Tensor, Tensor]:
    """The output, and the lse or an empty tensor."""
    (batch, queries), caches = q.shape[:2], (k_cache, v_cache)
    for x in caches:
        check_storage(x)
    if k_cache.shape[:3] != v_cache.shape[:3]:
        shapes = f"{tuple(k_cache.shape)} and {tuple(v_cache.shape)}"
        raise ArgumentError(f"k_cache and v_cache have shapes {shapes}; they must be alike")
    if block_table is not None and not (cache_batch_idx is None and cache_leftpad is None):
        raise ArgumentError("block_table can't be used with cache_batch_idx or cache_leftpad")
    stores, rotates = k is not None or v is not None, not (rotary_cos is None is rotary_sin)
    if stores and cache_seqlens is None:
        raise ArgumentError("k and v need cache_seqlens, which says where to store them")
    if rotates and not stores:
        raise ArgumentError("rotary_cos and rotary_sin need k and v, which they turn")
    window = None if left is None and right is None else (left, right)
    options: dict[str, Any] = {"scale": scale, "causal": causal, "window": window}
    options |= {"softcap": softcap, "alibi_slopes": alibi_slopes}

    pages, page_size = _pages(k_cache, batch, cache_batch_idx, block_table), k_cache.shape[1]
    room = pages.shape[1] * page_size
    held = _held(cache_seqlens, batch, room)
    count = laid_out("k", k, "B, new tokens, Hkv, D").shape[1] if stores else 0
    ends = within("cache_seqlens plus the new tokens", held + count, room)
    if cache_leftpad is not None:
        starts = within(
            "cache_leftpad", _integers("cache_leftpad", cache_leftpad, "B", batch), room
        )
        within("cache_seqlens minus cache_leftpad", held - starts, room)

    def attended(q: Tensor) -> tuple[Tensor, Tensor]:
        if cache_leftpad is not None and batch:
            spans = map(slice, starts.tolist(), ends.tolist())
            rows = list(zip(pages[:, 0].tolist(), spans, strict=True))
            out, lse = _past_the_padding(q, caches, rows, options)
        else:
            layout = {"block_table": pages, "kv_lengths": ends}
            out, lse = by_token(q, caches[0], caches[1], wants_lse, **layout, **options)
        return out, lse if wants_lse else q.new_empty(0)

    if not stores:
        return attended(q)
    _check_new("k", k, k_cache, batch, count)
    _check_new("v", v, v_cache, batch, count)
    positions = held[:, None] + torch.arange(count, device="cpu")
    if rotates:
        steps = queries if causal or window else 1
        query_positions = held[:, None] + torch.arange(steps, device="cpu")
        q = rotated(q, query_positions, rotary_cos, rotary_sin, rotary_interleaved, "rotary_")
        k = rotated(k, positions, rotary_cos, rotary_sin, rotary_interleaved, "rotary_")

    written = within("block_table", pages.gather(1, positions // page_size), len(k_cache) - 1)
    slots = written, positions % page_size
    before = k_cache[slots], v_cache[slots]
    try:
        with writable(*caches):
            k_cache[slots], v_cache[slots] = k, v
        return attended(q)
    except BaseException:
        with writable(*caches):
            k_cache[slots], v_cache[slots] = before
        raise


def _shapes(q: Tensor, k_cache: Tensor, v_cache: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    (batch, queries, heads, _), wants_lse = q.shape, others[-1]
    out = q.new_empty((batch, queries, heads, v_cache.shape[-1]))
    wide = torch.promote_types(q.dtype, torch.float32)
    return out, q.new_empty((batch, heads, queries), dtype=wide) if wants_lse else q.new_empty(0)


def _operator(name: str, *written: str) -> Any:
    schema = torch.library.infer_schema(_run, mutates_args=written)
    return operator(name, schema, _run, _shapes)


read = _operator("read_kvcache")
write_and_read = _operator("update_kvcache", "k_cache", "v_cache")
