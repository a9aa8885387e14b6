"""The six calls that have gradients. Their signatures are FlashAttention 2.8's, in its order."""

from typing import Any

from torch import Tensor

from ..backend_api import ArgumentError
from .conventions import WindowSize, by_token, laid_out, plain, score_options


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention of q `[B, L, Hq, D]` over k and v `[B, S, Hkv, D]`. The output is like q.

    Args:
        dropout_p: the chance that a weight is zeroed. The mask comes from torch's generator.
        softmax_scale: what multiplies the scores. The default is `1 / sqrt(D)`.
        causal: hides later keys, with the last query aligned to the last key.
        window_size: how many keys a query sees to its left and right. -1 is no bound.
        softcap: scores become `softcap * tanh(score / softcap)`, unless it is 0.
        alibi_slopes: `[Hq]` or `[B, Hq]`. They get no gradient.
        deterministic: gives the gradients the same bits in every run, as the CPU always does.
        return_attn_probs: makes the result `(out, lse, None)`, with lse `[B, Hq, L]`.
    """
    out, lse = by_token(
        laid_out("q", q, "B, L, Hq, D"),
        laid_out("k", k, "B, S, Hkv, D"),
        laid_out("v", v, "B, S, Hkv, D"),
        return_attn_probs,
        deterministic,
        dropout_p=plain(dropout_p),
        **score_options(softmax_scale, causal, window_size, softcap, alibi_slopes),
    )
    return (out, lse, None) if return_attn_probs else out


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with k and v stacked as kv `[B, S, 2, Hkv, D]`."""
    k, v = laid_out("kv", kv, "B, S, 2, Hkv, D").unbind(2)
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, dropout_p, *scores, deterministic, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with q, k and v stacked as qkv `[B, L, 3, H, D]`."""
    q, k, v = laid_out("qkv", qkv, "B, L, 3, H, D").unbind(2)
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, dropout_p, *scores, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on N sequences that lie end to end: q `[Tq, Hq, D]`, k, v `[Tk, Hkv, D]`.

    The lse is `[Hq, Tq]`, and two-dimensional `alibi_slopes` are `[N, Hq]`.

    Args:
        cu_seqlens_q: the N + 1 bounds of the sequences' queries.
        cu_seqlens_k: those of their keys.
        max_seqlen_q: has no effect, since the bounds give it.
        max_seqlen_k: has no effect either.
        block_table: `[N, pages a row]`. With it, k and v are `[pages, page_size, Hkv, D]`, and
            there are no gradients.
    """
    bounds = laid_out("cu_seqlens_k", cu_seqlens_k, "N + 1")
    if laid_out("cu_seqlens_q", cu_seqlens_q, "N + 1").shape != bounds.shape:
        counts = f"{len(cu_seqlens_q)} and {len(bounds)}"
        raise ArgumentError(f"cu_seqlens_q and cu_seqlens_k have {counts} entries; they must agree")
    if block_table is None:
        k, v = laid_out("k", k, "Tk, Hkv, D")[None], laid_out("v", v, "Tk, Hkv, D")[None]
        layout = {"cu_seqlens_k": bounds}
    else:
        for name, x in (("k", k), ("v", v)):
            laid_out(name, x, "pages, page_size, Hkv, D")
        layout = {"block_table": block_table, "kv_lengths": bounds.diff()}
    out, lse = by_token(
        laid_out("q", q, "Tq, Hq, D")[None],
        k,
        v,
        return_attn_probs,
        deterministic,
        cu_seqlens_q=cu_seqlens_q,
        dropout_p=plain(dropout_p),
        **layout,
        **score_options(softmax_scale, causal, window_size, softcap, alibi_slopes),
    )
    return (out.squeeze(0), lse.squeeze(0), None) if return_attn_probs else out.squeeze(0)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with k and v stacked as kv `[Tk, 2, Hkv, D]`."""
    k, v = laid_out("kv", kv, "Tk, 2, Hkv, D").unbind(1)
    layout = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    arguments = *layout, dropout_p, *scores, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, *arguments)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with q, k and v stacked as qkv `[T, 3, H, D]`."""
    q, k, v = laid_out("qkv", qkv, "T, 3, H, D").unbind(1)
    layout = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    arguments = *layout, dropout_p, *scores, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, *arguments)
