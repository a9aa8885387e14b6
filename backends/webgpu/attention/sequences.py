"""The table that tells the shaders each sequence's lengths, offsets, pages and key positions."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....backend_api.calls import AttentionCall, AttentionSizes
from ....backend_api.plan import AttentionPlan
from ..device.array import Array, Owner
from ..dispatch.layout import Layout, packed
from ..dispatch.steps import blocks_of

_FAR = 2**30
_HEADER = 7  # The columns before the pages. `attention_rows.wgsl` names them.


class Sequences(NamedTuple):
    table: Array | NDArray[np.int32]
    layout: Layout
    positions: int  # the column at which key positions start, or 0
    sizes: AttentionSizes  # with a batch of all the sequences, and only the keys in use


def widest_line(call: AttentionCall) -> int:
    table = call.block_table if call.pages is None else call.pages.table
    pages = 0 if table is None else table.shape[1]
    return _HEADER + pages + (0 if call.key_positions is None else call.key_positions.shape[1])


def sequences_of(device: Owner, plan: AttentionPlan) -> Sequences:
    sizes, pages = plan.sizes._replace(batch=len(plan.keys)), plan.page_table
    if pages is None or not pages.size:
        pages = np.zeros((sizes.batch, 0), np.int32)
    elif plan.pages is None:  # A caller's table is often far wider than its longest sequence.
        page_size = sizes.keys // pages.shape[1]
        pages = pages[:, : blocks_of(int(plan.keys.max()), page_size)]
        sizes = sizes._replace(keys=pages.shape[1] * page_size)
    table = _table(plan, pages)
    positions = 0 if plan.key_positions is None else _HEADER + pages.shape[1]
    return Sequences(device.table(table), packed(table.shape, "int32"), positions, sizes)


def _table(plan: AttentionPlan, pages: NDArray[np.int32]) -> NDArray[np.int32]:
    """Offsets have up to 48 bits and a shader has 32, so ALiBi gets their excess as a float."""
    positions, origin = plan.key_positions, 0
    pages_end = _HEADER + pages.shape[1]
    width = pages_end + (0 if positions is None else positions.shape[1])
    table = np.zeros((len(pages), width), np.int32)
    if positions is not None and positions.size:
        origin = int(positions.min())
        table[:, pages_end:] = positions - origin
    table[:, 0], table[:, 1] = plan.queries, plan.keys
    table[:, 2], table[:, 3] = plan.diagonals(-_FAR, _FAR, origin)
    table[:, 4] = np.clip(plan.offsets - origin, -_FAR, _FAR)
    table.view(np.float32)[:, 5] = plan.offsets - origin - table[:, 4]
    table[:, 6] = plan.key_starts if plan.page_table is None else plan.first_slots
    table[:, _HEADER:pages_end] = pages
    return table
