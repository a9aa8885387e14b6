"""What the shaders are told of a plan: lengths, offsets, pages, key positions and key ranges."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....backend_api.calls import AttentionSizes
from ....backend_api.plan import AttentionPlan
from ..device.array import Array, Owner, Table
from ..dispatch.layout import Layout
from ..dispatch.pieces import ceil_div

_FAR = 2**30
_UNBOUNDED = 2**60
_HEADER = 7  # The columns before the pages. `attention_rows.wgsl` names them.


class Sequences(NamedTuple):
    table: Table
    layout: Layout
    positions: int  # the column at which key positions start, or 0
    sizes: AttentionSizes  # with a batch of all the sequences, and only the keys in use
    ranges: Array | None  # [B, 1, L, 2]


def widest_line(plan: AttentionPlan) -> int:
    pages = 0 if plan.page_table is None else plan.page_table.shape[1]
    return _HEADER + pages + (0 if plan.key_positions is None else plan.key_positions.shape[1])


def sequences_of(device: Owner, plan: AttentionPlan) -> Sequences:
    sizes, pages = plan.sizes._replace(batch=len(plan.keys)), plan.page_table
    if pages is None or not pages.size:
        pages = np.zeros((sizes.batch, 0), np.int32)
    elif plan.pages is None:  # A caller's table is often far wider than its longest sequence.
        page_size = sizes.keys // pages.shape[1]
        pages = pages[:, : ceil_div(int(plan.keys.max()), page_size)]
        sizes = sizes._replace(keys=pages.shape[1] * page_size)
    # Where all sequences are alike they share one line, so a bound kernel keeps little.
    is_shared = plan.is_uniform and not pages.size and plan.key_positions is None
    table = _table(plan, pages)[: 1 if is_shared else None]
    width = table.shape[1]
    layout = Layout((sizes.batch, width), (0 if is_shared else width, 1), 0, "int32")
    positions = 0 if plan.key_positions is None else _HEADER + pages.shape[1]
    ranges = None
    if plan.key_range is not None:
        ranges = device.upload(plan.key_range.transpose(1, 2, 0)[:, None].astype(np.int32), "int32")
    return Sequences(device.table(table), layout, positions, sizes, ranges)


def _table(plan: AttentionPlan, pages: NDArray[np.int32]) -> NDArray[np.int32]:
    """Offsets have up to 48 bits and a shader has 32, so ALiBi gets their excess as a float."""
    positions, origin = plan.key_positions, 0
    pages_end = _HEADER + pages.shape[1]
    width = pages_end + (0 if positions is None else positions.shape[1])
    table = np.zeros((len(pages), width), np.int32)
    if positions is not None and positions.size:
        origin = int(positions.min())
        table[:, pages_end:] = positions - origin
    left, right = (_UNBOUNDED if side is None else side for side in (plan.left, plan.right))
    distances = plan.offsets[:, None] + (-left - origin, right - origin, -origin)
    table[:, :2] = plan.sequences[:, :2]
    table[:, 2:5] = np.minimum(np.maximum(distances, -_FAR), _FAR)
    table.view(np.float32)[:, 5] = distances[:, 2] - table[:, 4]
    table[:, 6] = plan.key_starts if plan.page_table is None else plan.first_slots
    table[:, _HEADER:pages_end] = pages
    return table
