"""Between a padded batch and sequences that lie end to end, as FlashAttention 2.8 names it."""

import torch
from torch import Tensor

from ..backend_api import ArgumentError
from ..torch.arguments import checked_tensor
from .conventions import laid_out

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The entries of `input` `[N, ...]` at `indices` `[T]`, as `[T, ...]`."""
    return input.index_select(0, laid_out("indices", indices, "T"))


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """`index_first_axis`, and `input` itself."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Zeros `[first_axis_dim, ...]`, with `values` `[T, ...]` at `indices` `[T]`."""
    zeros = values.new_zeros((first_axis_dim, *values.shape[1:]))
    return zeros.index_copy_(0, laid_out("indices", indices, "T").long(), values)


def _packed(
    hidden_states: Tensor, is_kept: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    if checked_tensor("hidden_states", hidden_states, False).shape[:2] != is_kept.shape:
        raise ArgumentError(
            f"hidden_states has shape {tuple(hidden_states.shape)} and the mask "
            f"{tuple(is_kept.shape)}; their first two axes must agree"
        )
    indices = is_kept.flatten().nonzero()[:, 0]
    lengths = torch.cat([lengths.new_zeros(1), lengths])
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, lengths.cumsum(0, dtype=torch.int32), int(lengths.max())


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Drop the tokens of `hidden_states` `[B, L, ...]` that are 0 in both masks, each `[B, L]`.

    Returns:
        The tokens `[T, ...]`, their indices among all `B * L`, the B + 1 bounds of the sequences,
        the longest one's length, and how many tokens of each are in `attention_mask`.
    """
    is_kept = is_used = laid_out("attention_mask", attention_mask, "B, L") != 0
    if unused_mask is not None:
        is_kept = is_used | (laid_out("unused_mask", unused_mask, "B, L") != 0)
    return *_packed(hidden_states, is_kept, is_kept.sum(1)), is_used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The first four results of `unpad_input`, where a line of the batch holds several sequences.

    A line of `attention_mask_in_length` `[B, L]` lists their lengths, and then has zeros.
    """
    lengths = laid_out("attention_mask_in_length", attention_mask_in_length, "B, L")
    is_kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _packed(hidden_states, is_kept, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undo `unpad_input`: tokens `[T, ...]` become `[batch, seqlen, ...]`, padded with zeros."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(
        0, (batch, seqlen)
    )
