"""Decoding over a cache that the caller owns, which is updated in place."""

from typing import Any

import torch
from torch import Tensor

from ..backend_api.checks import values
from ..torch.arguments import checked_tensor
from . import cache_operators
from .conventions import WindowSize, laid_out, score_options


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
    laid_out("q", q, "B, L, Hq, D")
    for name, x in (("k_cache", k_cache), ("v_cache", v_cache)):
        laid_out(name, x, "rows or pages, slots, Hkv, D")
    if not (cache_seqlens is None or isinstance(cache_seqlens, Tensor)):
        cache_seqlens = torch.full((), values.integer("cache_seqlens", cache_seqlens), device="cpu")
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    tensors = {
        "k": k,
        "v": v,
        "rotary_cos": rotary_cos,
        "rotary_sin": rotary_sin,
        "cache_seqlens": cache_seqlens,
        "cache_batch_idx": cache_batch_idx,
        "cache_leftpad": cache_leftpad,
        "block_table": block_table,
        "alibi_slopes": options["alibi_slopes"],
    }
    numbers = {"softmax_scale": options["scale"], "softcap": options["softcap"]}
    run = cache_operators.read if k is None else cache_operators.write_and_read
    out, lse = run(
        q,
        k_cache,
        v_cache,
        *(checked_tensor(name, x) for name, x in tensors.items()),
        *(None if x is None else values.number(name, x) for name, x in numbers.items()),
        options["causal"],
        *(options["window"] or (None, None)),
        bool(rotary_interleaved),
        bool(return_softmax_lse),
    )
    return (out, lse) if return_softmax_lse else out
