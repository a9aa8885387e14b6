"""The three dispatches of attention: `pack` lays out q and each row's options, `attend` leaves a
partial softmax for each split of the keys, and `finish` merges those.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from ....backend_api import KernelDeclinedError
from ..dispatch.layout import Layout, packed
from ..dispatch.pieces import MEMORY_WORK, Piece, ceil_div
from ..dispatch.programs import THREADS, Dispatch, Program, dispatch, program_of
from . import centers, mods
from .problem import DECODE_HEAD_DIM, Problem, Tiling


class Tasks(NamedTuple):
    """The workgroups of a dispatch, as `attention_rows.wgsl` takes them."""

    shape: tuple[int, int, int, int]  # sequences or lines, KV heads, splits, and tiles
    lines: Layout | None = None  # of a packed call's schedule


class Pass(NamedTuple):
    """What one of the attending shaders does for a call."""

    program: Program
    scratch: int  # floats


def by_queries(problem: Problem, all_pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    """Groups of pieces that have the same rows, and between them all of those rows' keys."""
    for _, same in groupby(all_pieces, lambda piece: [piece.starts[axis] for axis in "bhgi"]):
        parts = list(same)
        if problem.is_invariant and len(parts) > 1:
            raise KernelDeclinedError(
                "webgpu can't promise the same bits for this attention call (one head's keys don't "
                "fit one binding); outside invariant() it would still run"
            )
        yield parts


class ProgramBuilder:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._dispatches: list[Dispatch] = []
        self._partial_quads = self._quads = self._most_quads = 0

    def built(self) -> Pass:
        return Pass(program_of(self._problem.limits, self._dispatches), 4 * self._most_quads)

    def start(self, tiling: Tiling, piece: Piece, tiles: Tasks, partials: int) -> None:
        """Begins tiles that share the scratch array, and leave this many partial rows there."""
        problem, (sequences, heads, _, tiles_each) = self._problem, tiles.shape
        rows = sequences * heads * tiles_each * tiling.rows
        count = rows * tiling.row_quads
        self._partial_quads = partials * tiling.partial_quads
        self._quads = self._partial_quads + count
        self._most_quads = max(self._most_quads, self._quads)
        if not count:
            return
        group = problem.sizes.q_heads // problem.sizes.kv_heads
        self._add(
            "pack",
            tiling,
            piece,
            tiles,
            ceil_div(count, THREADS),
            (4 * count + rows * problem.key_blocks) * MEMORY_WORK,
            {"ROWS": tiling.rows},
            count=count,
            has_ranges="ranges" in piece.operands,
            has_owners=False,
            block_queries=problem.block_size[0],
            first_sequence=piece.starts["b"],
            first_head=piece.starts["h"] * group + piece.starts["g"],
            whole_group=group,
        )

    def attend(
        self, tiling: Tiling, piece: Piece, tasks: Tasks, keys: range, work: int, resumes: bool
    ) -> None:
        """In a packed call, `keys` count from each task's first."""
        problem = self._problem
        constants = {
            "THREADS": tiling.threads,
            "ROWS": tiling.rows,
            "WIDTH": tiling.width,
            "QUADS_EACH": 2 * tiling.width,
            "MAX_HEAD_DIM": DECODE_HEAD_DIM,
            **problem.constants(),
        }
        sequences, heads, splits, tiles = tasks.shape
        self._add(
            tiling.shader,
            tiling,
            piece,
            tasks,
            sequences * heads * splits * tiles,
            work,
            constants,
            **problem.key_params(piece, keys),
            alignment=tiling.threads if problem.is_invariant else 1,
            resumes=resumes,
        )

    def finish(self, tiling: Tiling, piece: Piece, tiles: Tasks, rows_at_once: int) -> None:
        """A padded call has each row as a tile of its own here."""
        sequences, heads, _, tiles_each = tiles.shape
        count = sequences * heads * tiles_each * rows_at_once * max(tiling.partial_quads - 1, 1)
        groups, work = ceil_div(count, THREADS), 4 * self._partial_quads * MEMORY_WORK
        constants = {"ROWS": 1, "LSE": "lse" in piece.operands}
        params = {"count": count, "rows_at_once": rows_at_once, "with_max": self._problem.with_max}
        self._add("finish", tiling, piece, tiles, groups, work, constants, **params)

    def _add(
        self,
        name: str,
        tiling: Tiling,
        piece: Piece,
        tasks: Tasks,
        groups: int,
        work: int,
        constants: dict[str, Any],
        **params: Any,
    ) -> None:
        operands = piece.operands | {"scratch": packed((4 * self._quads,), "float32")}
        if tasks.lines is not None:
            operands["lines_or_mask"] = tasks.lines
        if self._problem.dropout_p:
            operands["counters"] = packed((2,), "int32")
        if self._problem.mod_source:
            operands |= mods.LAYOUTS
        if self._problem.has_centers:
            operands |= centers.LAYOUTS
        params |= self._problem.row_params(piece) | {
            "tasks": tasks.shape,
            "is_packed": tasks.lines is not None,
            "value_dim": len(tiling.values),
            "first_packed": self._partial_quads,
            "row_quads": tiling.row_quads,
        }
        limits = self._problem.limits
        self._dispatches.append(
            dispatch(limits, f"attention_{name}", operands, groups, work, constants, **params)
        )
