"""Runs packed sequences, whose workgroups look their tasks up in a schedule."""

from collections.abc import Hashable
from functools import lru_cache

import numpy as np

from ....backend_api.calls import HostInts
from ....backend_api.dtypes import numpy_dtype
from ....backend_api.plan import AttentionPlan
from ..device.array import Array, Owner
from ..dispatch.layout import Layout
from ..dispatch.pieces import Budget, Piece, Sizes, pieces
from ..layers.elementwise import copy_into
from .builder import Pass, ProgramBuilder, Tasks, by_queries
from .problem import DECODE_ROWS, WHOLE_AXES, Problem, Tiling, decode_rows, operands_of, tilings
from .schedule import COLUMNS, KEY_TILE, Region, Rounds, most_quads, outline, schedule_of

_MOST_SCHEDULES = 16
_schedules: dict[Hashable, tuple[Array, tuple[Rounds, ...]]] = {}


def _by_shader(plan: AttentionPlan, problem: Problem) -> list[tuple[Problem, HostInts]]:
    """The sequences for the decode shader, and those for the flash shader."""
    if problem.is_decode:
        return [(problem, plan.queries.nonzero()[0])]
    few, many = plan.by_rows(decode_rows(plan.sizes.head_dim))
    return [(problem._replace(is_decode=True), few), (problem, many)]


def _budgets(problem: Problem, tiling: Tiling) -> list[Budget]:
    group = problem.sizes.q_heads // problem.sizes.kv_heads
    tile_quads = max(tiling.packed_quads, tiling.rows * tiling.partial_quads)

    def one_tile_fits(sizes: Sizes) -> bool:
        has_room = sizes["h"] * tile_quads <= most_quads(problem.limits, tiling)
        return has_room and sizes["h"] * KEY_TILE * tiling.work_per_key <= problem.limits.work

    return [("g", lambda sizes: sizes["g"] == group), ("h", one_tile_fits)]


@lru_cache(maxsize=256)
def _regions(problem: Problem) -> tuple[tuple[Region, ...], tuple[list[Piece], ...]]:
    """The regions, and for each the parts of K and V that fit a binding."""
    regions, all_parts = [], []
    for tiling in tilings(problem):
        operands = operands_of(problem, tiling.values)
        for parts in by_queries(
            problem, pieces(problem.limits, operands, WHOLE_AXES, _budgets(problem, tiling))
        ):
            sizes, starts, _ = parts[0]
            sequences, tokens = (range(starts[axis], starts[axis] + sizes[axis]) for axis in "bi")
            regions.append(Region(tiling, sequences, tokens, sizes["h"], sizes["g"]))
            all_parts.append(parts)
    return tuple(regions), tuple(all_parts)


def _tasks(region: Region, lines: range) -> Tasks:
    layout = Layout((len(lines), COLUMNS), (COLUMNS, 1), lines.start * COLUMNS, "int32")
    return Tasks((len(lines), region.heads, 1, 1), layout)


@lru_cache(maxsize=256)
def _pass(problem: Problem, rounds_by_region: tuple[Rounds, ...]) -> Pass:
    builder = ProgramBuilder(problem)
    for region, parts, rounds in zip(*_regions(problem), rounds_by_region, strict=True):
        tiling, first = region.tiling, parts[0]
        for tiles, partials, portions in rounds:
            builder.start(tiling, first, _tasks(region, tiles), partials)
            for part in parts:
                for lines, keys, work in portions:
                    resumes = part is not first or keys.start > 0
                    builder.attend(tiling, part, _tasks(region, lines), keys, work, resumes)
            builder.finish(tiling, first, _tasks(region, tiles), min(tiling.rows, DECODE_ROWS))
    return builder.built()


def _pass_and_lines(
    device: Owner, plan: AttentionPlan, problem: Problem, sequences: HostInts
) -> tuple[Pass, Array]:
    # Regions don't depend on where arrays start, so a model's layers all find the same schedule.
    regions, _ = _regions(problem)
    grows = problem.is_decode and plan.page_table is not None and not problem.is_listed
    grows &= not problem.is_invariant
    key = device, problem.limits, regions, outline(plan, grows, problem.is_listed)
    if (found := _schedules.get(key)) is None:
        if len(_schedules) >= _MOST_SCHEDULES:
            _schedules.clear()
        table, rounds = schedule_of(problem.limits, plan, sequences, regions, grows)
        found = _schedules[key] = device.upload(table, "int32"), rounds
    return _pass(problem, found[1]), found[0]


def passes(device: Owner, plan: AttentionPlan, problem: Problem) -> list[tuple[Pass, Array]]:
    """One for each shader that has sequences, with the lines of its schedule."""
    return [
        _pass_and_lines(device, plan, each, sequences)
        for each, sequences in _by_shader(plan, problem)
        if sequences.size
    ]


def fill_from(y: Array, token: int, value: float) -> None:
    """For the tokens past the last sequence."""
    constant = y.device.constant(np.array(value, numpy_dtype(y.dtype)).tobytes(), y.dtype)
    copy_into(y, y.layout.sliced(2, range(token, y.shape[2])), constant)
