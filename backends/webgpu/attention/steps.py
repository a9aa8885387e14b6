"""The three dispatches of attention: `pack` lays q out, `attend` leaves a partial softmax for each
split of the keys, and `finish` merges those.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from ..device.array import Array, Owner
from ..dispatch.layout import Layout, packed
from ..dispatch.steps import MEMORY_WORK, THREADS, Piece, Step, Steps, blocks_of, step
from .problem import DECODE_HEAD_DIM, Problem, Tiling

_OPTIONS = ("mask", "bias", "extra_bias", "slopes")


class Tasks(NamedTuple):
    """The workgroups of a dispatch, as `attention_rows.wgsl` takes them."""

    shape: tuple[int, int, int, int]  # sequences or lines, KV heads, splits, and tiles
    lines: Layout | None = None  # of a packed call's schedule


class Program(NamedTuple):
    steps: Steps
    scratch: tuple[tuple[str, int], ...]  # the floats in each array

    def run(self, device: Owner, operands: dict[str, Any], schedule: Array | None = None) -> None:
        for name, size in self.scratch:
            operands[name] = device.scratch(name, size)
        device.run(self.steps, schedule=schedule, **operands)


def by_queries(all_pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    """Groups of pieces that have the same rows, and between them all of those rows' keys."""
    for _, same in groupby(all_pieces, lambda piece: [piece.starts[axis] for axis in "bhgi"]):
        yield list(same)


class ProgramBuilder:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._steps: list[Step] = []
        self._quads: Counter[str] = Counter()
        self._most_quads: Counter[str] = Counter()

    def program(self) -> Program:
        scratch = tuple((name, 4 * quads) for name, quads in self._most_quads.items())
        return Program(tuple(self._steps), scratch)

    def start(self, tiling: Tiling, piece: Piece, tiles: Tasks, partials: int) -> None:
        """Begins tiles that share the scratch arrays, and leave this many partial rows there."""
        sequences, heads, _, tiles_each = tiles.shape
        count = sequences * heads * tiles_each * tiling.packed_quads
        self._quads["partials"] = partials * tiling.partial_quads
        if not self._problem.is_decode:
            self._quads["packed"] = max(count, 1)
        self._most_quads |= self._quads
        if count:
            groups, work = blocks_of(count, THREADS), 4 * count * MEMORY_WORK
            self._add(
                "pack", tiling, piece, tiles, groups, work, {"ROWS": tiling.rows}, count=count
            )

    def attend(
        self, tiling: Tiling, piece: Piece, tasks: Tasks, keys: range, work: int, resumes: bool
    ) -> None:
        """In a packed call, `keys` count from each task's first."""
        problem, operands = self._problem, piece.operands
        has_arrays = any(name in operands for name in _OPTIONS)
        is_aligned = operands["k"].has_aligned_quads and operands["v"].has_aligned_quads
        constants = {
            "THREADS": tiling.threads,
            "ROWS": tiling.rows,
            "WIDTH": tiling.width,
            "QUADS_EACH": 2 * tiling.width,
            "MAX_HEAD_DIM": DECODE_HEAD_DIM,
            "SUBGROUPS": problem.has_teams,
            "ALIGNED": is_aligned,
            "CODED": problem.codec is not None,
            # Odd layouts are slow anyway, so they share one shader.
            "OPTIONS": bool(has_arrays or problem.softcap or problem.positions or not is_aligned),
        }
        slot_axis = "s" if "s" in piece.sizes else "j"
        sequences, heads, splits, tiles = tasks.shape
        self._add(
            "decode" if problem.is_decode else "flash",
            tiling,
            piece,
            tasks,
            sequences * heads * splits * tiles,
            work,
            constants,
            scale=problem.scale,
            softcap=problem.softcap,
            keys=len(keys),
            first_key=keys.start,
            page_count=piece.sizes["p"],
            first_page=piece.starts["p"],
            slot_count=piece.sizes[slot_axis],
            first_slot=piece.starts[slot_axis],
            page_size=problem.page_size,
            positions=problem.positions,
            resumes=resumes,
        )

    def finish(self, tiling: Tiling, piece: Piece, tiles: Tasks, rows_at_once: int) -> None:
        """A padded call has each row as a tile of its own here."""
        sequences, heads, _, tiles_each = tiles.shape
        count = sequences * heads * tiles_each * rows_at_once * max(tiling.partial_quads - 1, 1)
        groups, work = blocks_of(count, THREADS), 4 * self._quads["partials"] * MEMORY_WORK
        constants = {"ROWS": 1, "LSE": "lse" in piece.operands}
        params = {"count": count, "rows_at_once": rows_at_once}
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
        operands = piece.operands | {x: packed((4 * n,), "float32") for x, n in self._quads.items()}
        if tasks.lines is not None:
            operands["schedule"] = tasks.lines
        params |= {
            "tasks": tasks.shape,
            "is_packed": tasks.lines is not None,
            "group_heads": piece.sizes["g"],
            "queries": piece.sizes["i"],
            "first_query": piece.starts["i"],
            "head_dim": self._problem.sizes.head_dim,
            "value_dim": len(tiling.values),
        }
        limits = self._problem.limits
        self._steps.append(
            step(limits, f"attention_{name}", operands, groups, work, constants, **params)
        )
