"""Turns the function that describes a transformers mask into a range of keys for each query."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils as theirs

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""From the indices of a sequence, a head, a query and a key to whether the query sees the key."""

# transformers makes its mask functions as closures, which are told apart by their code.
_ANY: Any = None
_AND, _OR = theirs.and_masks().__code__, theirs.or_masks().__code__
_DOCUMENTS = theirs.packed_sequence_mask_function(_ANY).__code__
_BLOCKS = theirs.blockwise_overlay(_ANY).__code__
_BY_POSITION = theirs.remap_positions_for_packed_sequence(_ANY, _ANY).__code__
_BY_DISTANCE = {
    theirs.causal_mask_function.__code__,
    theirs.bidirectional_mask_function.__code__,
    theirs.sliding_window_overlay(_ANY).__code__,
    theirs.sliding_window_bidirectional_overlay(_ANY).__code__,
    theirs.chunked_overlay(_ANY, _ANY).__code__,
}


class Ranges(NamedTuple):
    """Query i of sequence b sees the real keys from `starts[b, i]` up to `stops[b, i]`.

    Those two are on the host, where a backend needs them, so that no layer waits for the device.
    """

    starts: Tensor
    stops: Tensor
    keys: int
    is_real: Tensor | None
    """`[B, 1, 1, S]`, only if some padding lies between a sequence's tokens."""
    device: torch.device

    def dense(self, first_query: int = 0) -> Tensor:
        """As a bool mask `[B, 1, L, S]`, from that query on."""
        sides = self.starts, self.stops
        starts, stops = (x[:, None, first_query:, None].to(self.device) for x in sides)
        keys = torch.arange(self.keys, device=self.device)
        mask = (starts <= keys) & (keys < stops)
        return mask if self.is_real is None else mask & self.is_real


def find_ranges(
    function: MaskFunction, is_real: Tensor, queries: int, q_offset: int, kv_offset: int
) -> Ranges | None:
    """None unless the ranges are certain to be the mask. `is_real` is `[B, S]`."""
    if not _shows_one_run(function):
        return None
    (batch, keys), device = is_real.shape, is_real.device
    sequences = torch.arange(batch, device=device)[:, None]
    positions = torch.arange(queries, device=device)[None] + q_offset

    def sees(key: Tensor) -> Tensor:
        return function(sequences, sequences.new_zeros(()), positions, key + kv_offset)

    own = (positions - kv_offset).clamp(0, keys - 1).expand(batch, -1)
    if not sees(own).all():
        return None
    starts, stops = furthest(sees, own, 0, -1), furthest(sees, own, keys - 1, 1) + 1
    first = is_real.byte().argmax(1, keepdim=True)
    count = is_real.sum(1, keepdim=True)
    stop = torch.where(count > 0, keys - is_real.flip(1).byte().argmax(1, keepdim=True), 0)
    has_holes = not torch.equal(count, stop - first)
    holes = is_real[:, None, None].clone() if has_holes else None
    return Ranges(starts.maximum(first).cpu(), stops.minimum(stop).cpu(), keys, holes, device)


def furthest(sees: Callable[[Tensor], Tensor], own: Tensor, end: int, step: int) -> Tensor:
    """Bisects for the last key that each query sees, going from its own key towards `end`."""
    last = torch.full_like(own, end)
    seen = torch.where(sees(last), last, own)
    # Most masks stop at once or never on each side, and those need no search.
    beside = torch.where(own == end, own, own + step)
    hidden = torch.where(sees(beside), last, beside)
    while ((hidden - seen).abs() > 1).any():
        middle = (seen + hidden) // 2
        is_seen = sees(middle)
        seen, hidden = torch.where(is_seen, middle, seen), torch.where(is_seen, hidden, middle)
    return seen


def _shows_one_run(function: Any) -> bool:
    """Whether each query sees either nothing, or one unbroken run of keys around its own.

    Intersections and unions of such runs are such runs. An unknown function may show anything.
    """
    code = getattr(function, "__code__", None)
    if code in _BY_DISTANCE:
        return True
    if code in (_DOCUMENTS, _BLOCKS):
        (ids,) = _captured(function).values()
        return _are_unbroken(ids, -1 if code is _BLOCKS else None)
    if code not in (_AND, _OR):
        return False
    parts = _captured(function)["mask_functions"]
    if code is _AND and [getattr(x, "__code__", None) for x in parts] == [_BY_POSITION, _DOCUMENTS]:
        # Positions keep the order of the keys as long as they count up within each document.
        remapped, (ids,) = _captured(parts[0]), _captured(parts[1]).values()
        if not ((remapped["position_ids"].diff() == 1) | (ids.diff() != 0)).all():
            return False
        parts = remapped["mask_function"], parts[1]
    return all(map(_shows_one_run, parts))


def without_empty_blocks(function: Any) -> Any:
    """A multimodal model lays blocks for its images over its mask, even where there are none."""
    if getattr(function, "__code__", None) is _OR:
        first, *others = _captured(function)["mask_functions"]
        if len(others) == 1 and getattr(others[0], "__code__", None) is _BLOCKS:
            (ids,) = _captured(others[0]).values()
            return first if (ids < 0).all() else function
    return function


def follows_distance(function: Any) -> bool:
    """Whether each query sees one run of keys, which depends only on its position."""
    code = getattr(function, "__code__", None)
    if code in (_AND, _OR):
        return all(map(follows_distance, _captured(function)["mask_functions"]))
    return code in _BY_DISTANCE


def _captured(closure: Any) -> dict[str, Any]:
    cells = (cell.cell_contents for cell in closure.__closure__)
    return dict(zip(closure.__code__.co_freevars, cells, strict=True))


def _are_unbroken(ids: Tensor, no_group: int | None) -> bool:
    """Whether, in each line of `[B, T]`, the tokens of each id but `no_group` lie together."""
    runs = (line.unique_consecutive().tolist() for line in ids)
    groups = ([x for x in line if x != no_group] for line in runs)
    return all(len(set(line)) == len(line) for line in groups)
