"""A batch: the lengths, positions and pages of some sequences, which every layer is given."""

import math
from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backend_api.calls import AttentionCall, HostInts, KeyCenters, Pages
from ...backend_api.errors import ArgumentError
from ...backend_api.lazy import cached_property
from ...fallback.attention.parts import mod_origins
from ...fallback.pages import gathered
from .centers import Centers, Turn, joined
from .copies import Copies, overlaid
from .form import PAGE_SIZE
from .ledger import PageIds
from .section import Section
from .sequence import Sequence


def padded(lines: list[NDArray[Any]], padding: np.generic) -> NDArray[Any]:
    table = np.full((len(lines), max(map(len, lines), default=0)), padding)
    for index, line in enumerate(lines):
        table[index, : len(line)] = line
    return table


def _counts_held_keys(call: AttentionCall) -> bool:
    """Whether the call refers to keys by their index among those held, as a mask does."""
    by_key: tuple[Any, ...] = (
        call.mask,
        call.bias,
        call.kv_lengths,
        call.key_range,
        call.block_mask,
        call.seed,
    )
    by_key += (call.key_indices,)
    return call.v is None or any(x is not None for x in by_key)  # A mass has no v.


def _query_counts(call: AttentionCall) -> HostInts | int:
    if (bounds := call.cu_seqlens_q) is not None:
        return bounds[1:] - bounds[:-1]
    return call.sizes.queries if call.q_lengths is None else call.q_lengths


def _moved(call: AttentionCall, origins: HostInts) -> dict[str, Any]:
    """Where a kernel counts each sequence's positions from its origin, mods must add that back."""
    if call.mods is None:
        return {}
    return {"mod_origins": np.stack([mod_origins(call)[:, 0], origins], 1)}


class Batch:
    """Made while the pool is locked. It is right while its section's `generation` lasts."""

    def __init__(
        self, section: Section, sequences: tuple[Sequence, ...], ids: list[PageIds] | None = None
    ) -> None:
        self.section, self.sequences, self.generation = section, sequences, section.generation
        self._ids = ids or [sequence.pages.ids for sequence in sequences]
        self._lengths = [sequence.length for sequence in sequences]
        self._ends = [sequence.next_position for sequence in sequences]
        self.longest = max(self._lengths, default=0)
        self.launches: dict[Hashable, Any] = {}
        """What each signature has bound to this batch. None of that may refer back to it."""

    def part(self, sequences: range) -> "Batch":
        some = slice(sequences.start, sequences.stop)
        return Batch(self.section, self.sequences[some], self._ids[some])

    @cached_property
    def pages(self) -> Pages:
        starts = np.array([sequence.start for sequence in self.sequences], np.int64)
        return Pages(padded(self._ids, np.int32(0)), starts, PAGE_SIZE, self.section.dtype)

    @cached_property
    def lengths(self) -> HostInts:
        return np.array(self._lengths, np.int64)

    @cached_property
    def next_positions(self) -> HostInts:
        return np.array(self._ends, np.int64)

    @cached_property
    def _gaps(self) -> list[tuple[int, int]]:
        """For each sequence that has gaps: its index, and the position where the last one ends."""
        return [
            (index, sequence.next_position - sequence.length + len(sequence.scattered))
            for index, sequence in enumerate(self.sequences)
            if len(sequence.scattered)
        ]

    def table_widths(self) -> list[int]:
        """The entries that each sequence may need in the widest of a call's tables."""
        return self._lengths if self._gaps else [*map(len, self._ids)]

    def centers_in(self, layer: int) -> list[Centers | None]:
        return [sequence.centers_in(layer) for sequence in self.sequences]

    def key_centers(
        self,
        each: list[Centers | None],
        call: AttentionCall | None = None,
        turn: Turn | None = None,
    ) -> KeyCenters | None:
        """Of one layer, whose centers are `each`, as a placed `call` needs them."""
        if not any(each):
            return None
        cancels = call and call.softcap is call.sinks is call.mods is None and not call.return_lse
        skipped = [0] * len(each)
        if call and call.kv_lengths is not None and call.pages is not vars(self).get("pages"):
            skipped = (self.lengths - call.kv_lengths).tolist()  # `_within_window` made its pages.
        runs = [
            None
            if centers is None or (cancels and len(centers.positions) == 1)
            else (centers, sequence.first_keys(centers) - count)
            for sequence, centers, count in zip(self.sequences, each, skipped, strict=True)
        ]
        return joined(self.section.p, runs, turn)

    def copies(self, layer: int) -> Copies:
        """Where this batch is of the section of copies. Call this with the pool locked."""
        planes = self.section.layer(layer).copy()
        return Copies(self.section, layer, planes, self.sequences, self._ids, self.generation)

    def gathered(
        self, layer: int, centers: list[Centers | None], copies: Copies | None
    ) -> tuple[Any, Any]:
        """A layer's K and V as new arrays, `[B, H, longest, D]`. Call this with the pool locked."""
        section, layout = self.section, (self.pages, self.lengths, self.longest)
        read = partial(section.tokens, layer)
        k, v = (
            x.cast(section.dtype)
            for x in gathered(section.p, read, *layout, self.key_centers(centers))
        )
        section.p.schedule(section.layer(layer), (k.data, v.data))
        if copies:
            k, v = overlaid(k, 0, self.sequences, copies), overlaid(v, 1, self.sequences, copies)
        return k.data, v.data

    def placement(self, call: AttentionCall) -> dict[str, Any]:
        """The fields that tell a kernel where queries and keys stand, with as few features as will
        do. By default each sequence's queries are its latest tokens.
        """
        lengths, q_offset, key_positions = self._lengths, call.q_offset, None
        is_uniform = lengths == self._ends and lengths.count(self.longest) == len(lengths)
        if is_uniform and call.kv_lengths is None and call.cu_seqlens_q is None:
            return {"pages": self.pages}
        held, is_default = self.lengths, q_offset is None and call.kv_lengths is None
        if self._gaps or not is_default:
            offsets, left = self._offsets(call), call.window and call.window[0]
            # A gap behind all the queries matters only to ALiBi, mods, or a window that reaches it.
            reach = (
                (0 if call.alibi_slopes is call.mods is None else math.inf)
                if left is None
                else left
            )
            if any(offsets.item(index) - reach < end for index, end in self._gaps):
                if left is not None and not _counts_held_keys(call):
                    return self._within_window(call, offsets, left)
                q_offset = offsets
                key_positions = padded([x.positions for x in self.sequences], np.int64(-1))
            elif not is_default:
                q_offset = offsets - (self.next_positions - held)
        return {
            **(_moved(call, self.next_positions - held) if key_positions is None else {}),
            "q_offset": q_offset,
            "kv_lengths": held if call.kv_lengths is None else np.minimum(held, call.kv_lengths),
            "pages": self.pages,
            "key_positions": key_positions,
        }

    def from_page_starts(
        self, call: AttentionCall, placed: dict[str, Any]
    ) -> dict[str, Any] | None:
        """`placement`, with the slots that a window has dropped from each first page as keys again.

        The window hides them. A key's place in its tile then follows its position, and not how
        the tokens came. It is None if the call or a gap would tell the difference.
        """
        dropped = np.array([x.start if x.window_floor else 0 for x in self.sequences], np.int64)
        if not dropped.any():
            return placed
        if _counts_held_keys(call) or placed.get("key_positions") is not None:
            return None
        q_offset = placed.get("q_offset")
        return {
            **_moved(call, self.next_positions - self.lengths - dropped),
            "sizes": call.sizes._replace(keys=int((self.lengths + dropped).max())),
            "q_offset": None if q_offset is None else q_offset + dropped,
            "kv_lengths": self.lengths + dropped,
            "pages": self.pages._replace(starts=self.pages.starts - dropped),
        }

    def _offsets(self, call: AttentionCall) -> HostInts:
        """The position of each sequence's first query."""
        return self.next_positions - _query_counts(call) if call.q_offset is None else call.q_offset

    def _within_window(self, call: AttentionCall, offsets: HostInts, left: int) -> dict[str, Any]:
        """Without the keys before the window, so that the cost doesn't follow those held."""
        ids, starts, positions = [], [], []
        for sequence, own, offset in zip(self.sequences, self._ids, offsets.tolist(), strict=True):
            first = sequence.index_of(min(offset - left, sequence.next_position))
            # The keys that are seen must fall into the same tiles as they would among all the keys.
            first = max(first // PAGE_SIZE - 1, 0) * PAGE_SIZE
            page, start = divmod(sequence.start + first, PAGE_SIZE)
            ids.append(own[page:])
            starts.append(start)
            positions.append(sequence.positions_from(first))
        table, lengths = padded(ids, np.int32(0)), [*map(len, positions)]
        return {
            "sizes": call.sizes._replace(keys=max(lengths)),
            "q_offset": offsets,
            "kv_lengths": np.array(lengths, np.int64),
            "pages": Pages(table, np.array(starts, np.int64), PAGE_SIZE, self.section.dtype),
            "key_positions": padded(positions, np.int64(-1)),
        }

    def refuse_dropped(self, call: AttentionCall, window_size: int) -> None:
        left = call.window and call.window[0]
        counts = np.broadcast_to(_query_counts(call), len(self.sequences)).tolist()
        for index, offset in enumerate(self._offsets(call).tolist()):
            floor = self.sequences[index].window_floor
            oldest_needed = 0 if left is None else max(0, offset - left)
            if counts[index] and oldest_needed < floor:
                raise ArgumentError(
                    f"q needs tokens before position {floor}, which row {index} has "
                    f"dropped; with window_size {window_size}, attend with no more queries than "
                    "the last update had, and no wider a window"
                )
