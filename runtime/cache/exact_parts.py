"""Cuts a call on 4-bit keys into parts, so that each query reads some keys from exact copies.

Each part is an ordinary call, on the codes or on the copies, with a `key_range` for each query.
"""

from typing import Any, NamedTuple

import numpy as np

from ...backend_api.calls import AttentionCall, HostInts, Pages
from ...backend_api.checks.sparsity import clipped
from ...backend_api.codes import EXACT_TOKENS
from ...backend_api.plan import AttentionPlan
from ...backend_api.primitives import AllPrimitives
from ...fallback.attention.parts import mod_origins
from ...fallback.expr import Expr, concat
from .batch import Batch, padded
from .copies import Copies
from .sequence import Sequence

Fields = dict[str, Any]


class _Row(NamedTuple):
    """The copies that some query of one sequence reads."""

    first_query: int  # its position
    positions: HostInts
    indices: HostInts  # among the call's keys. Past any at position 0, they are consecutive
    slots: Any


def _row(plan: AttentionPlan, b: int, held: Sequence, own: Sequence, slots: Any) -> _Row:
    queries, keys, first = plan.sequences[b, :3].tolist()
    positions = own.positions
    indices = held.indices_of(positions)
    if plan.key_positions is None:
        first += held.next_position - held.length
    elif keys:  # The call may leave out the keys before its window.
        indices -= held.index_of(plan.key_positions.item(b, 0))
    is_near = (positions > first - EXACT_TOKENS) & (positions < first + queries)
    is_read = (is_near | (positions == 0)) & (indices >= 0) & (indices < keys)
    return _Row(first, positions[is_read], indices[is_read], slots[is_read])


def _ranges(plan: AttentionPlan, row: _Row, given: HostInts) -> HostInts:
    """`[4, 2, queries]`: each query's codes before and after its near copies; those copies; and any
    copy of position 0 that doesn't lie next to them. `given` has the call's own ranges.
    """
    at, positions = row.first_query + np.arange(given.shape[1]), row.positions
    zero = int(len(positions) > 0 and positions[0] == 0)
    low = np.maximum(positions.searchsorted(at - EXACT_TOKENS, "right"), zero)
    high = np.maximum(positions.searchsorted(at, "right"), low)
    shift = row.indices.item(-1) + 1 - len(positions) if len(positions) else 0
    ranges = np.empty((4, 2, len(at)), np.int64)
    (before, after, near, first), end = ranges, plan.sizes.keys
    before[0], before[1] = zero, np.where(low < high, low + shift, end)
    after[0], after[1] = np.where(low < high, high + shift, end), 0 if plan.right == 0 else end
    near[0], near[1] = np.where(low > zero, low, 0), high
    first[0], first[1] = 0, np.where(low > zero, zero, 0)

    among = row.indices.searchsorted(given)
    if plan.left is not None:
        among[0] = np.maximum(among[0], positions.searchsorted(at - plan.left))
    if plan.right is not None:
        among[1] = np.minimum(among[1], positions.searchsorted(at + plan.right, "right"))
    for some, (start, stop) in (ranges[:2], given), (ranges[2:], among):
        some[:, 0], some[:, 1] = np.maximum(some[:, 0], start), np.minimum(some[:, 1], stop)
    return ranges


class ExactParts:
    """For the calls of one launch, which are placed already."""

    def __init__(self, p: AllPrimitives, batch: Batch, call: AttentionCall, copies: Copies) -> None:
        plan, sizes = AttentionPlan(call), call.sizes
        each = enumerate(zip(batch.sequences, copies.sequences, copies.ids, strict=True))
        self._p, self._rows = p, [_row(plan, b, *own) for b, own in each]
        ranges = np.zeros((4, 2, sizes.batch, sizes.queries), np.int64)
        self._owners = np.zeros((sizes.batch, sizes.queries), np.intp)
        sees_all = True
        for b, row in enumerate(self._rows):
            start, count = plan.query_starts.item(b), plan.queries.item(b)
            place = 0 if plan.is_packed else b, slice(start, start + count)
            given = (
                np.repeat([[0], [sizes.keys]], count, 1)
                if call.key_range is None
                else call.key_range[:, *place]
            )
            ranges[:, :, *place], self._owners[place] = (own := _ranges(plan, row, given)), b
            sees_all &= bool((own[2, 1] - own[2, 0] == len(row.slots)).all())

        is_used = [bool((starts < stops).any()) for starts, stops in ranges]
        self.of_codes: list[Fields] = [{"key_range": clipped(ranges[0], sizes.keys)}]
        """What each part changes in the call. The first has the sinks."""
        if is_used[1]:
            self.of_codes.append({"key_range": clipped(ranges[1], sizes.keys), "sinks": None})
        shared = self._on_copies(call) if any(is_used[2:]) else {}
        self.of_copies: list[Fields] = [
            shared | {"key_range": None if sees_all else clipped(own, shared["sizes"].keys)}
            for own, used in zip(ranges[2:], is_used[2:], strict=True)
            if used
        ]

    def _on_copies(self, call: AttentionCall) -> Fields:
        assert call.pages is not None
        rows, fields = self._rows, dict.fromkeys(_NOT_FOR_COPIES, None)
        table, starts = padded([x.slots for x in rows], np.int32(0)), np.zeros(len(rows), np.int64)
        own: Fields = {
            "sizes": call.sizes._replace(keys=table.shape[1]),
            "causal": False,
            "kv_lengths": np.array([len(x.slots) for x in rows], np.int64),
            "pages": Pages(table, starts, 1, call.pages.dtype, call.pages.v_is_in_k),
        }
        if call.alibi_slopes is not None or call.mods is not None:
            own["q_offset"] = np.array([x.first_query for x in rows], np.int64)
            own["key_positions"] = padded([x.positions for x in rows], np.int64(-1))
        if call.mods is not None:
            own["mod_origins"] = mod_origins(call) * np.array([1, 0])
        return fields | own

    def by_copy(self, call: AttentionCall) -> Fields:
        """The call's arrays that have an entry for each key, with one for each copy instead."""
        fields: Fields = {}
        for name in "mask", "bias", "extra_bias":
            if (x := getattr(call, name)) is not None:
                fields[name] = self._columns(Expr(self._p, x)).data
        if call.block_size is not None:
            blocks = self._columns(Expr(self._p, call.block_mask), call.block_size[1])
            if blocks.shape[2] > 1:
                blocks = blocks.take(np.arange(call.sizes.queries) // call.block_size[0], 2)
            fields["mask"] = (
                blocks if call.mask is None else blocks.where(blocks.wrap(fields["mask"]), False)
            ).data
        if call.key_indices is not None:
            fields["key_indices"] = self._listed(Expr(self._p, call.key_indices)).data
        return fields

    def _columns(self, x: Expr, keys_each: int = 1) -> Expr:
        if x.shape[3] == 1:
            return x
        table = padded([row.indices for row in self._rows], np.int64(0)) // keys_each
        lines = (x.slice(0, range(b, b + 1)) if x.shape[0] > 1 else x for b in range(len(table)))
        return concat([line.take(own, 3) for line, own in zip(lines, table, strict=True)], 0)

    def _listed(self, listed: Expr) -> Expr:
        """An entry that is no copy comes out negative, or past its sequence's copies."""
        facts = []
        for row in self._rows:
            zero = int(len(row.positions) > 0 and row.positions[0] == 0)
            first = row.indices.item(zero) if len(row.indices) > zero else 1
            facts.append((first, first - zero, zero - 1))
        by_query = np.array(facts, listed.dtype).T[:, self._owners[:, None, :, None]]
        start, shift, of_zero = (listed.wrap(self._p.from_numpy(x.copy())) for x in by_query)
        return (listed - shift).fill(listed < start, of_zero.where(listed.equals(0), -1))


_NOT_FOR_COPIES = (
    "window", "sinks", "q_offset", "codes", "key_positions", "key_centers", "block_mask",
    "block_size", "mod_origins",
)  # fmt: skip
