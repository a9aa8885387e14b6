"""Multi-head latent attention in its absorbed form, which reads the stored latents in place.

transformers expands every held latent into each head's K and V, for each new token. The expansion
is linear, so its matrices can be applied to the queries and the output instead.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .held import Held, StandIn, untouched
from .keys import PagedKeys


def expand_lazily(theirs: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def expand_kv(module: Any, kv_nope: Any, k_rot: Any) -> Any:
        latents, up = untouched(kv_nope, k_rot), module.kv_b_proj
        # A quantised or adapted projection isn't just its weight, and a hook may load that.
        is_plain = type(up) is torch.nn.Linear and up.bias is None and "forward" not in vars(up)
        if isinstance(latents, PagedKeys) and latents.is_latent and is_plain:
            return _Expanded(latents, module, functools.partial(theirs, module)).stand_ins()
        return theirs(module, kv_nope, k_rot)

    return expand_kv


class _Expanded(Held):
    """Each head's K and V, as `expand` would make them of the latents."""

    def __init__(self, latents: PagedKeys, module: Any, expand: Callable[..., Any]) -> None:
        self._latents, self._expand, self.is_packed = latents, expand, latents.is_packed
        self._plain_dim, self._value_dim = module.qk_nope_head_dim, module.v_head_dim
        self._up = module.kv_b_proj.weight.unflatten(0, (-1, self._plain_dim + self._value_dim))

    def copied(self) -> tuple[Tensor, Tensor]:
        k, v = self._expand(*map(StandIn.tensor, self._latents.stand_ins()))
        return k, v

    def shape(self, side: int) -> torch.Size:
        batch, _, keys, turned_dim = self._latents.shape(1)
        dim = self._value_dim if side else self._plain_dim + turned_dim
        return torch.Size((batch, len(self._up), keys, dim))

    def attend(self, query: Tensor, options: dict[str, Any]) -> Tensor | None:
        heads, expanded_dim, rank = self._up.shape
        # For each key and head, expanding takes `rank * expanded_dim` products once, and the
        # absorbed form takes this many more than the expanded one for each query.
        extra = query.shape[2] * (2 * rank - expanded_dim)
        is_dearer = extra > rank * expanded_dim and "key_indices" not in options
        if (is_dearer and not self.is_packed) or query.shape[1] != heads:
            return None
        up_k, up_v = self._up.to(query.dtype).split([self._plain_dim, self._value_dim], 1)
        plain, turned = query[..., : self._plain_dim], query[..., self._plain_dim :]
        absorbed = torch.cat([torch.einsum("bhld,hdr->bhlr", plain, up_k), turned], 3)
        if options["scale"] is None:
            options["scale"] = query.shape[3] ** -0.5
        out = self._latents.attend_in_place(absorbed, options)
        return None if out is None else torch.einsum("bhlr,hdr->bhld", out, up_v)
