"""Rotary embeddings, with the names and signatures of FlashAttention 2.8."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ...backend_api import ArgumentError
from ...backend_api.checks import values
from ..conventions import laid_out, plain, writable
from ..rotation import rotated, turned

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Each pair `(a, b)` of the last axis becomes `(-b, a)`."""
    axis = -1 if interleaved else -2
    a, b = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-b, a], axis).flatten(-2)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """x `[B, L, H, D]`, turned by cos and sin `[L, rotary_dim / 2]` or `[B, L, rotary_dim / 2]`."""
    return turned(x, cos, sin, interleaved)


def _positions(x: Tensor, offsets: int | Tensor, bounds: Tensor | None = None) -> Tensor:
    """Each token's position: `[L]` or `[B, L]` for x `[B, L, ...]`, and `[T]` for packed x."""
    count = x.shape[0] if bounds is None else laid_out("cu_seqlens", bounds, "N + 1").shape[0] - 1
    if not isinstance(offsets, Tensor):
        offsets = torch.full((), values.integer("seqlen_offsets", offsets), device=x.device)
    if offsets.shape not in ((), (count,)) or offsets.is_floating_point():
        raise ArgumentError(
            f"seqlen_offsets is {offsets.dtype} of shape {tuple(offsets.shape)}; "
            f"it must be an integer, or one for each of the {count} sequences"
        )
    offsets = offsets.to(x.device)
    if bounds is None:
        return offsets[..., None] + torch.arange(x.shape[1], device=x.device)
    tokens, bounds = torch.arange(x.shape[0], device=x.device), bounds.to(x.device)
    sequences = torch.searchsorted(bounds[1:-1].contiguous(), tokens, right=True)
    positions = tokens - bounds[sequences] + offsets.expand(count)[sequences]
    return positions.where(tokens < bounds[-1], 0)  # Padding may follow the last sequence.


def _overwritten(x: Tensor, new: Tensor) -> Tensor:
    """Write `new` over x, and return a tensor that has its values and its gradient."""
    if not torch.compiler.is_compiling():
        with suppress(RuntimeError), writable(x):
            return x.copy_(new)
    # autograd refuses to change a leaf or a result of `unbind`, and FlashAttention takes both.
    x.data.copy_(new.detach())
    return new


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """x `[B, L, H, D]`, with each token turned by its position. Only x gets a gradient.

    Args:
        cos: `[positions, rotary_dim / 2]`. A head's entries past `rotary_dim` stay as they are.
        sin: like `cos`.
        interleaved: a pair is two neighbours, instead of one entry from each half.
        inplace: overwrites x too.
        seqlen_offsets: the position of each sequence's first token, or one for all.
        cu_seqlens: the N + 1 bounds of sequences that lie end to end, in x `[T, H, D]`.
        max_seqlen: has no effect, since the bounds give it.
    """
    laid_out("x", x, "B, L, H, D" if cu_seqlens is None else "T, H, D")
    new = rotated(x, _positions(x, seqlen_offsets, cu_seqlens), cos, sin, interleaved)
    return _overwritten(x, new) if inplace else new


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """`apply_rotary_emb` in place on q and k, stacked with v as `[B, L, 3, H, D]`.

    With `num_heads_q`, qkv may be `[B, L, Hq + 2 * Hkv, D]`. k turns by `cos_k` and `sin_k`, where
    they are given.
    """
    if num_heads_q is None or qkv.ndim == 5:
        q, k, v = laid_out("qkv", qkv, "B, L, 3, H, D").unbind(2)
    else:
        heads = laid_out("qkv", qkv, "B, L, Hq + 2 * Hkv, D").shape[2]
        others = heads - values.integer("num_heads_q", num_heads_q, 0, heads)
        if others % 2:
            raise ArgumentError(f"num_heads_q leaves {others} heads, which k and v can't halve")
        q, k, v = qkv.split([num_heads_q, others // 2, others // 2], 2)
    positions = _positions(qkv, seqlen_offsets)
    for_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q, k = rotated(q, positions, cos, sin, interleaved), rotated(k, positions, *for_k, interleaved)
    return _overwritten(qkv, torch.cat([q, k, v], 2).view(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """`apply_rotary_emb` in place on k, stacked with v as `[B, L, 2, H, D]`."""
    k, v = laid_out("kv", kv, "B, L, 2, H, D").unbind(2)
    k = rotated(k, _positions(kv, seqlen_offsets), cos, sin, interleaved)
    return _overwritten(kv, torch.stack([k, v], 2))


class RotaryEmbedding(torch.nn.Module):  # type: ignore[misc]
    """Turns the first `dim` entries of each head, by tables that it grows as needed.

    With `scale_base` it is xPos: q's tables are multiplied by a factor that decays with the
    position, and k's are divided by it.
    """

    # Models read and override the members that start with an underscore, so the names are fixed.

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        decays = None if scale_base is None else (self._fractions(device) + 0.4) / 1.4
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", decays, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _fractions(self, device: Any) -> Tensor:
        """How far along the turned entries each pair lies, from 0 to 1."""
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return (self.base ** self._fractions(device)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        old = self._cos_cached
        is_alike = old is not None and old.device == device and old.dtype == dtype
        if is_alike and seqlen <= self._seq_len_cached:
            return
        # Casting the model rounds the buffer, and a late position magnifies that rounding.
        is_rounded = self.inv_freq.dtype != torch.float32
        rates = self._compute_inv_freq(device) if is_rounded else self.inv_freq.to(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        waves = torch.stack([(positions * rates).cos(), (positions * rates).sin()])
        if self.scale_base is not None:
            factors = self.scale.to(device) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (waves / factors).to(dtype)
            waves = waves * factors
        self._cos_cached, self._sin_cached = waves.to(dtype)
        self._seq_len_cached = seqlen

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """Turn qkv in place, as `apply_rotary_emb_qkv_` does, and return it.

        With kv `[B, L, 2, Hkv, D]`, the first argument is q `[B, L, Hq, D]`, and the result is
        `(q, kv)`. The tables grow to `max_seqlen`, which a tensor of offsets needs the first time.
        """
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = seqlen_offset + qkv.shape[1]
        if max_seqlen is not None:
            self._update_cos_sin_cache(plain(max_seqlen), qkv.device, qkv.dtype)
        elif self._cos_cached is None:
            raise ArgumentError("seqlen_offset is a tensor, so the first call needs max_seqlen")
        for_q = self._cos_cached, self._sin_cached
        for_k = for_q if self.scale_base is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            arguments = *for_q, *for_k, self.interleaved, seqlen_offset, num_heads_q
            return apply_rotary_emb_qkv_(qkv, *arguments)
        q = apply_rotary_emb(qkv, *for_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *for_k, self.interleaved, seqlen_offset)
