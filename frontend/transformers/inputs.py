"""Cuts the inputs of a decoder's call, by rows or by tokens."""

from typing import Any

import torch
from torch import Tensor

Inputs = dict[str, Any]
_ROW_AXES = {
    "input_ids": 0,
    "inputs_embeds": 0,
    "attention_mask": 0,
    "token_type_ids": 0,
    "position_ids": -2,
}
"""The axis of the tokens follows that of the rows."""
_RECORDED = "output_hidden_states", "output_attentions", "output_router_logits"


def by_name(args: Any, kwargs: Inputs) -> Inputs | None:
    """None if the call has no tokens that can be found."""
    given = dict(zip(["input_ids", *map(str, range(1, len(args)))], args, strict=False)) | kwargs
    return given if isinstance(_tokens(given), Tensor) else None


def _tokens(given: Inputs) -> Any:
    return given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]


def shape(given: Inputs) -> tuple[int, int]:
    """The batch size and the number of tokens."""
    return len(_tokens(given)), _tokens(given).shape[1]


def can_be_cut(decoder: torch.nn.Module, given: Inputs) -> bool:
    """Whether all that goes in has known axes, and only the last states come out."""
    if decoder.training or any(given.get(x, getattr(decoder.config, x, None)) for x in _RECORDED):
        return False
    mask = given.get("attention_mask")
    others = (x for name, x in given.items() if name not in _ROW_AXES)
    has_others = "1" in given or any(isinstance(x, Tensor | list | tuple | dict) for x in others)
    return not has_others and (mask is None or (isinstance(mask, Tensor) and mask.ndim == 2))


def _tensors(given: Inputs) -> dict[str, tuple[Tensor, int]]:
    return {x: (given[x], axis) for x, axis in _ROW_AXES.items() if given.get(x) is not None}


def distinct_rows(given: Inputs) -> tuple[Inputs, Tensor | None]:
    """Without the rows that repeat the one before, as `generate` makes for samples and beams.

    The second result has the index of each original row among the others, if any was left out.
    """
    batch = shape(given)[0]
    own = {name: x for name, x in _tensors(given).items() if x[0].ndim > 1}
    own = {name: (x, axis) for name, (x, axis) in own.items() if x.shape[axis] == batch}
    is_new = torch.arange(batch, device=_tokens(given).device) == 0
    for x, axis in own.values():
        rows = x.movedim(axis, 0).flatten(1)
        is_new[1:] |= (rows[1:] != rows[:-1]).any(1).to(is_new.device)
    if is_new.all():
        return given, None
    kept = is_new.nonzero()[:, 0]
    cut = {name: x.index_select(axis, kept.to(x.device)) for name, (x, axis) in own.items()}
    return given | cut, is_new.cumsum(0) - 1


def tokens_of(given: Inputs, start: int, stop: int) -> Inputs:
    cut, later = {}, shape(given)[1] - stop
    for name, (x, axis) in _tensors(given).items():
        # A mask also has columns for the tokens of earlier calls.
        is_mask = name == "attention_mask"
        cut[name] = (
            x[:, : x.shape[1] - later] if is_mask else x.narrow(axis + 1, start, stop - start)
        )
    return given | cut
