"""The tables that say where each sequence lies, as arrays on the host.

Their widths are rounded up, so that a growing cache seldom needs a wider buffer, and so that a new
length never causes a recompilation.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....backend_api.plan import AttentionPlan
from ..kernels.records import Column
from .operands import cdiv, width_of

_LEAST_PAGES = 64


def page_columns(plan: AttentionPlan, page_size: int) -> int:
    if plan.page_table is None:
        return 0
    pages = plan.page_table.shape[1]
    if plan.pages is None:  # A caller's table is often far wider than its longest sequence.
        return min(pages, cdiv(int(plan.keys.max(initial=0)), page_size))
    return width_of(pages, _LEAST_PAGES)


def diagonals(plan: AttentionPlan) -> Any:
    highest = plan.sizes.keys
    if plan.key_positions is not None:
        highest = int(plan.key_positions.max(initial=0)) + 1
    return plan.diagonals(-plan.sizes.queries, highest)


def lines(page_columns: int, plan: AttentionPlan) -> NDArray[np.int32]:
    """`Terms.table`."""
    pages = plan.page_table
    table = np.zeros((len(plan.keys), Column.PAGES + page_columns), np.int32)
    table[:, :2] = plan.sequences[:, :2]
    table[:, 2], table[:, 3] = diagonals(plan)
    table.view(np.float32)[:, 4] = plan.offsets
    table[:, Column.FIRST_QUERY] = plan.query_starts
    table[:, Column.FIRST_KEY] = plan.key_starts if pages is None else plan.first_slots
    if pages is not None:
        pages = pages[:, :page_columns]
        table[:, Column.PAGES : Column.PAGES + pages.shape[1]] = pages
    return table


def position_columns(plan: AttentionPlan) -> int:
    return 0 if plan.key_positions is None else width_of(plan.key_positions.shape[1])


def positions(plan: AttentionPlan) -> NDArray[np.int32]:
    assert plan.key_positions is not None
    return _widened(plan.key_positions, position_columns(plan))


def ranges(plan: AttentionPlan) -> NDArray[np.int32]:
    assert plan.key_range is not None
    _, batch, queries = plan.key_range.shape
    pairs = plan.key_range.transpose(1, 2, 0).reshape(batch, 2 * queries)
    return _widened(pairs, cdiv(2 * queries + 1, 16) * 16)


def _widened(table: NDArray[Any], columns: int) -> NDArray[np.int32]:
    wide = np.zeros((len(table), columns), np.int32)
    wide[:, : table.shape[1]] = table
    return wide
