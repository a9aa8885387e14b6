"""Decoding over a cache that the caller owns, which is updated in place."""

from typing import Any

import torch
from torch import Tensor

from ..backend_api import ArgumentError, ArgumentTypeError, OutOfRangeError
from ..backend_api.checks import values
from .conventions import WindowSize, by_token, laid_out, score_options


def _integers(name: str, x: Any, axes: str, batch: int) -> Tensor:
    """As int64 on the host, where it is checked. Its first axis is the batch."""
    if laid_out(name, x, axes).dtype not in (torch.int32, torch.int64):
        raise ArgumentTypeError(f"{name} is {x.dtype}; it must be int32 or int64")
    if len(x) != batch:
        raise ArgumentError(f"{name} has {len(x)} rows, and q has a batch of {batch}")
    return x.to("cpu", torch.int64)


def _within(name: str, x: Tensor, most: int) -> Tensor:
    outside = x[(x < 0) | (x > most)]
    if len(outside):
        raise OutOfRangeError(f"{name} holds {int(outside[0])}; it must be from 0 to {most}")
    return x


def _pages(k_cache: Tensor, batch: int, cache_batch_idx: Any, block_table: Any) -> Tensor:
    """`[B, pages a row]`. A cache without a table has one page for each row."""
    if block_table is not None:
        return _integers("block_table", block_table, "B, pages a row", batch)
    if cache_batch_idx is not None:
        rows = _integers("cache_batch_idx", cache_batch_idx, "B", batch)
        return _within("cache_batch_idx", rows, len(k_cache) - 1)[:, None]
    if len(k_cache) < batch:
        raise ArgumentError(f"k_cache has {len(k_cache)} rows, and q has a batch of {batch}")
    return torch.arange(batch, device="cpu")[:, None]


def _held(cache_seqlens: Any, batch: int) -> Tensor:
    if isinstance(cache_seqlens, Tensor) and cache_seqlens.ndim:
        return _integers("cache_seqlens", cache_seqlens, "B", batch)
    count = cache_seqlens.item() if isinstance(cache_seqlens, Tensor) else cache_seqlens
    return torch.full((batch,), values.integer("cache_seqlens", count), device="cpu")


def _rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """x `[B, L, H, D]`, turned by the tables' rows at `positions`, `[B, L]` or `[B, 1]`."""
    pairs, wide = cos.shape[1], torch.promote_types(x.dtype, torch.float32)
    if cos.shape != sin.shape or 2 * pairs > x.shape[3]:
        raise ArgumentError(
            f"rotary_cos and rotary_sin have shapes {tuple(cos.shape)} and {tuple(sin.shape)}; "
            f"they must be alike, with at most {x.shape[3] // 2} columns"
        )
    _within("a position in rotary_cos", positions, len(cos) - 1)
    cos, sin = (table[positions].unsqueeze(2).to(wide) for table in (cos, sin))
    if interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    turned = x.clone()
    turned[..., first] = x[..., first] * cos - x[..., second] * sin
    turned[..., second] = x[..., second] * cos + x[..., first] * sin
    return turned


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


@torch.no_grad()  # type: ignore[untyped-decorator]
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Store k and v in the caches, and then attend with q `[B, L, Hq, D]`. It has no gradients.

    `softmax_scale`, `causal`, `window_size`, `softcap` and `alibi_slopes` are as in
    `flash_attn_func`. If the call fails, the caches are as they were.

    Args:
        k_cache: `[rows, S, Hkv, D]`, or with a table `[pages, page_size, Hkv, D]`.
        v_cache: like `k_cache`.
        k: `[B, new tokens, Hkv, D]`, stored from slot `cache_seqlens` on.
        v: like k.
        rotary_cos: `[positions, rotary_dim / 2]`. New keys turn by their slots. Query i turns by
            `cache_seqlens + i` if the call is causal or has a window, and else by `cache_seqlens`.
        rotary_sin: like `rotary_cos`.
        cache_seqlens: where each row's held tokens end, before the new ones. The default is S.
        cache_batch_idx: `[B]`, the row of the caches for each row of q.
        cache_leftpad: `[B]`, the slot where each row's tokens start.
        block_table: `[B, pages a row]`. It is refused beside the two before it.
        rotary_interleaved: a pair is two neighbours, instead of one entry from each half.
        num_splits: has no effect.
        return_softmax_lse: makes the result `(out, lse)`, with lse `[B, Hq, L]`.
    """
    batch, queries = laid_out("q", q, "B, L, Hq, D").shape[:2]
    caches = k_cache, v_cache
    for name, x in zip(("k_cache", "v_cache"), caches, strict=True):
        laid_out(name, x, "rows or pages, slots, Hkv, D")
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
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)

    pages, page_size = _pages(k_cache, batch, cache_batch_idx, block_table), k_cache.shape[1]
    room = pages.shape[1] * page_size
    held = _within(
        "cache_seqlens", _held(room if cache_seqlens is None else cache_seqlens, batch), room
    )
    count = laid_out("k", k, "B, new tokens, Hkv, D").shape[1] if stores else 0
    ends = _within("cache_seqlens plus the new tokens", held + count, room)
    if cache_leftpad is not None:
        starts = _within(
            "cache_leftpad", _integers("cache_leftpad", cache_leftpad, "B", batch), room
        )
        _within("cache_seqlens minus cache_leftpad", held - starts, room)

    def attended(q: Tensor) -> Any:
        if cache_leftpad is not None and batch:
            spans = map(slice, starts.tolist(), ends.tolist())
            rows = list(zip(pages[:, 0].tolist(), spans, strict=True))
            out, lse = _past_the_padding(q, caches, rows, options)
        else:
            layout = {"block_table": pages, "kv_lengths": ends}
            out, lse = by_token(q, caches[0], caches[1], return_softmax_lse, **layout, **options)
        return (out, lse) if return_softmax_lse else out

    if not stores:
        return attended(q)
    _check_new("k", k, k_cache, batch, count)
    _check_new("v", v, v_cache, batch, count)
    positions = held[:, None] + torch.arange(count, device="cpu")
    if rotates:
        cos = laid_out("rotary_cos", rotary_cos, "positions, rotary_dim / 2")
        sin = laid_out("rotary_sin", rotary_sin, "positions, rotary_dim / 2")
        steps = queries if options["causal"] or options["window"] else 1
        query_positions = held[:, None] + torch.arange(steps, device="cpu")
        q = _rotated(q, query_positions, cos, sin, rotary_interleaved)
        k = _rotated(k, positions, cos, sin, rotary_interleaved)

    written = _within("block_table", pages.gather(1, positions // page_size), len(k_cache) - 1)
    slots = written, positions % page_size
    before = k_cache[slots], v_cache[slots]
    try:
        k_cache[slots], v_cache[slots] = k, v
        return attended(q)
    except BaseException:
        k_cache[slots], v_cache[slots] = before
        raise
