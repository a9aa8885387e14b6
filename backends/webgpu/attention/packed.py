"""Runs packed sequences, whose workgroups look their tasks up in a schedule."""

from functools import lru_cache
from typing import Any

import numpy as np

from ....backend_api.calls import HostInts
from ....backend_api.dtypes import numpy_dtype
from ....backend_api.plan import AttentionPlan
from ..device.array import Array, Owner
from ..dispatch.layout import Layout
from ..dispatch.steps import Budget, Piece, Sizes, pieces
from ..layers.elementwise import copy_into
from .problem import DECODE_HEAD_DIM, DECODE_ROWS, Problem, Tiling, operands_of, tilings
from .schedule import COLUMNS, KEY_TILE, Block, Rounds, most_quads, schedule_of
from .steps import Program, ProgramBuilder, Tasks, by_queries


def by_shader(plan: AttentionPlan) -> dict[bool, HostInts]:
    """The sequences for the decode shader, under True, and for the flash shader, if it has any."""
    few, many = plan.by_rows(DECODE_ROWS if plan.sizes.head_dim <= DECODE_HEAD_DIM else 0)
    return {is_decode: each for is_decode, each in ((True, few), (False, many)) if each.size}


def _budgets(problem: Problem, tiling: Tiling) -> list[Budget]:
    group = problem.sizes.q_heads // problem.sizes.kv_heads
    tile_quads = max(tiling.packed_quads, tiling.rows * tiling.partial_quads)

    def one_tile_fits(sizes: Sizes) -> bool:
        has_room = sizes["h"] * tile_quads <= most_quads(problem.limits, tiling)
        return has_room and sizes["h"] * KEY_TILE * tiling.work_per_key <= problem.limits.work

    return [("g", lambda sizes: sizes["g"] == group), ("h", one_tile_fits)]


@lru_cache(maxsize=256)
def _blocks(problem: Problem) -> tuple[tuple[Block, ...], tuple[list[Piece], ...]]:
    """The blocks, and for each the parts of K and V that fit a binding."""
    blocks, all_parts = [], []
    for tiling in tilings(problem):
        operands = operands_of(problem, tiling)
        for parts in by_queries(pieces(problem.limits, operands, "d", _budgets(problem, tiling))):
            sizes, starts, _ = parts[0]
            sequences, tokens = (range(starts[axis], starts[axis] + sizes[axis]) for axis in "bi")
            blocks.append(Block(tiling, sequences, tokens, sizes["h"], sizes["g"]))
            all_parts.append(parts)
    return tuple(blocks), tuple(all_parts)


def _tasks(block: Block, lines: range) -> Tasks:
    layout = Layout((len(lines), COLUMNS), (COLUMNS, 1), lines.start * COLUMNS, "int32")
    return Tasks((len(lines), block.heads, 1, 1), layout)


@lru_cache(maxsize=256)
def _program(problem: Problem, rounds_by_block: tuple[Rounds, ...]) -> Program:
    builder = ProgramBuilder(problem)
    for block, parts, rounds in zip(*_blocks(problem), rounds_by_block, strict=True):
        tiling, first = block.tiling, parts[0]
        for tiles, partials, dispatches in rounds:
            builder.start(tiling, first, _tasks(block, tiles), partials)
            for part in parts:
                for lines, keys, work in dispatches:
                    resumes = part is not first or keys.start > 0
                    builder.attend(tiling, part, _tasks(block, lines), keys, work, resumes)
            builder.finish(tiling, first, _tasks(block, tiles), min(tiling.rows, DECODE_ROWS))
    return builder.program()


def _fill_from(y: Array, token: int, value: float) -> None:
    constant = y.device.constant(np.array(value, numpy_dtype(y.dtype)).tobytes(), y.dtype)
    copy_into(y, y.layout.sliced(2, range(token, y.shape[2])), constant)


def _run_shader(
    device: Owner, plan: AttentionPlan, problem: Problem, sequences: HostInts, operands: Any
) -> None:
    blocks, _ = _blocks(problem)

    def uploaded(plan: AttentionPlan) -> tuple[Array, tuple[Rounds, ...]]:
        table, rounds = schedule_of(problem.limits, plan, sequences, blocks)
        return device.upload(table, "int32"), rounds

    # Blocks don't depend on where arrays start, so a model's layers all find the same schedule.
    schedule, rounds = plan.derived((device, problem.limits, blocks), uploaded)
    _program(problem, rounds).run(device, operands, schedule)


def run(device: Owner, plan: AttentionPlan, problem: Problem, operands: dict[str, Any]) -> None:
    for is_decode, sequences in plan.derived(by_shader, by_shader).items():
        _run_shader(device, plan, problem._replace(is_decode=is_decode), sequences, operands)
    owned = int(plan.query_starts[-1] + plan.queries[-1]) if problem.sizes.batch else 0
    if owned < problem.sizes.queries:
        _fill_from(operands["out"], owned, 0)
        if operands["lse"] is not None:
            _fill_from(operands["lse"], owned, -np.inf)
