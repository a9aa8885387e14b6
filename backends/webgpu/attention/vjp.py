"""Attention's vjp. One pass sums dq over the keys, and another dk and dv over the rows.

The work is cut into blocks of rows and keys that one dispatch can take. Both passes add each
block's share to float32 sums, in a fixed order.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....backend_api.calls import AttentionGradients, AttentionVjpCall
from ....backend_api.plan import AttentionPlan
from ..device.array import Array, layout_of
from ..dispatch.layout import Layout, packed
from ..dispatch.pieces import MAX_ITERATIONS, MEMORY_WORK, Budget, Operands, Piece, ceil_div, pieces
from ..dispatch.programs import THREADS, Dispatch, dispatch, program_of
from ..layers.elementwise import copy, with_rows_in_reach
from ..primitives import WebGpuPrimitives
from . import forward, mods
from .builder import Pass, by_queries
from .problem import FLASH_HEAD_DIM, WHOLE_AXES, Problem, operands_of, row_quads, scratch_room
from .sequences import sequences_of

FEATURES = (
    *(x for x in forward.FEATURES if x not in ("pages", "codes", "key_positions", "key_centers")),
    "d_lse",
)

_OWNED = 64  # rows or keys, by a workgroup
_EXTRA_QUADS = 3  # `D_OUT_QUADS` in attention_vjp_rows.wgsl


def spans_of(plan: AttentionPlan) -> NDArray[np.int32]:
    """`[B, 1, L, 6]`. For each token: the start and stop of the keys in its sight, its sequence,
    its query there, where that sequence's keys start, and 1; or zeros, if it is padding.
    """
    sizes, counts = plan.sizes, plan.queries
    owners = np.arange(len(counts)).repeat(counts)
    queries = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
    where = owners * (not plan.is_packed), queries + plan.query_starts[owners]
    low, high = plan.diagonals(-(2**30), 2**30)
    starts, stops = queries + low[owners], queries + high[owners] + 1
    if plan.key_range is not None:
        starts = np.maximum(starts, plan.key_range[0][where])
        stops = np.minimum(stops, plan.key_range[1][where])
    origins = plan.key_starts[owners]
    ends = np.clip([starts, stops], 0, plan.keys[owners]) + origins
    table = np.zeros((sizes.batch, sizes.queries, 6), np.int32)
    table[where] = np.stack([*ends, owners, queries, origins, np.ones_like(owners)], 1)
    return table[:, None]


def declines(call: AttentionVjpCall) -> str | None:
    return forward.declines(call.forward) or mods.declines(call.forward, 9)


def bind(call: AttentionVjpCall) -> "_Vjp | str":
    like, plan = call.forward, AttentionPlan(call.forward)
    device, sizes, key_blocks = like.q.device, like.sizes, forward.key_blocks(like)
    if sizes.value_dim > FLASH_HEAD_DIM:
        return f"takes head sizes up to {FLASH_HEAD_DIM}, not {sizes.value_dim}"
    quads = row_quads(sizes.head_dim, key_blocks) + _EXTRA_QUADS + ceil_div(sizes.value_dim, 4)
    if _OWNED * quads > scratch_room(device.limits):
        return "a tile of rows doesn't fit one binding"
    if not device.limits.binds(4 * len(plan.keys) * max(sizes.q_heads, 8)):
        return "the sequences' lengths and slopes don't fit one binding"
    return forward.refusal(device, plan, FLASH_HEAD_DIM, key_blocks) or _Vjp(call, plan)


class _Vjp:
    """A bound kernel. It has the plan's tables, and the program for the latest layouts."""

    def __init__(self, call: AttentionVjpCall, plan: AttentionPlan) -> None:
        self._device = device = call.forward.q.device
        self._p, self._spans = WebGpuPrimitives(device), spans_of(plan)
        self._ranges = device.upload(self._spans, "int32")
        self._sequences = sequences_of(device, plan)
        self._mod_lines = mods.lines_of(plan) if call.forward.mods else np.zeros(0, np.int32)
        self._latest: tuple[object, Pass | None] = None, None

    def __call__(self, call: AttentionVjpCall) -> AttentionGradients:
        p, device, like = self._p, self._device, call.forward
        given = {name: getattr(like, field) for name, field in forward.fields_of(like).items()}
        given |= {"out": call.out, "d_out": call.d_out, "lse": call.lse, "d_lse": call.d_lse}
        operands = {name: x for name, x in given.items() if x is not None}
        operands |= {x: with_rows_in_reach(operands[x]) for x in ("q", "k", "v", "out", "d_out")}
        sums = {f"d{x}": self._zeros(operands[x].shape) for x in "qkv"}
        if like.sinks is not None:
            sums["d_sinks"] = self._zeros(call.lse.shape)
        operands |= sums

        layouts, (known, built) = tuple(map(layout_of, operands.values())), self._latest
        if built is None or layouts != known:
            built = self._program(call, operands)
            self._latest = layouts, built
        operands |= {"sequences": self._sequences.table, "ranges": self._ranges}
        if like.seed is not None:
            operands["counters"] = forward.counters_table(device, like.seed)
        if like.mods:
            operands["mod_words"] = mods.words_of(device, like.mods, self._mod_lines)
        device.run(built.program, operands | {"scratch": device.scratch(built.scratch)})

        dsinks = None
        if like.sinks is not None:
            dsinks = self._zeros(like.sinks.shape)
            if call.lse.layout.size:
                dsinks = p.reshape(p.sum(p.sum(sums["d_sinks"], 2), 0), like.sinks.shape)
            dsinks = p.cast(dsinks, like.sinks.dtype)
        dq, dk, dv = (p.cast(sums[name], like.dtype) for name in ("dq", "dk", "dv"))
        return AttentionGradients(dq, dk, dv, None, dsinks)

    def _zeros(self, shape: tuple[int, ...]) -> Array:
        """A buffer of its own, which the shaders may add to."""
        return copy(self._p.full((), 0, "float32"), shape)

    def _program(self, call: AttentionVjpCall, operands: dict[str, Array]) -> Pass:
        like = call.forward
        if 0 in like.q.shape[:3]:
            return Pass((), 0)
        # The spans stand for the key ranges, and need none of the shaders' slower options.
        problem = forward.problem_of(like, False, self._sequences._replace(ranges=None), operands)
        layouts = *problem.layouts, ("ranges", self._ranges.layout)
        problem = problem._replace(sizes=like.sizes, is_packed=False, layouts=layouts)
        return _Builder(problem, self._spans).built()


class _Builder:
    def __init__(self, problem: Problem, spans: NDArray[np.int32]) -> None:
        self._problem, self._spans, sizes = problem, spans, problem.sizes
        widest, dims = max(sizes.head_dim, sizes.value_dim), sizes.head_dim + sizes.value_dim
        # Two columns need 27 KiB of workgroup memory, and WebGPU promises only 16.
        self._width = 2 if widest > 64 and problem.limits.workgroup_bytes >= 2**15 else 1
        self._packed_quads = row_quads(sizes.head_dim, problem.key_blocks)
        self._quads = self._packed_quads + _EXTRA_QUADS + ceil_div(sizes.value_dim, 4)
        self._work_per_pair = dims + 128 * self._width
        iterations = 128 + 15 * ceil_div(dims, 32)  # For each tile of others.
        self._most_others = min(8192, (MAX_ITERATIONS // iterations - 1) * 32)
        self._most_rows = 0

    def built(self) -> Pass:
        problem, dispatches = self._problem, list[Dispatch]()
        blocks = pieces(problem.limits, self._operands(), f"{WHOLE_AXES}n", self._budgets())
        for parts in by_queries(problem, blocks):
            dispatches += self._of_rows(parts)
        return Pass(program_of(problem.limits, dispatches), 4 * self._most_rows * self._quads)

    def _operands(self) -> Operands:
        """A packed call is a batch of one here, so what each sequence has lies along an axis n."""
        problem, by_sequence = self._problem, {"slopes", "sequences"}
        layouts, sizes = dict(problem.layouts), problem.sizes
        others = tuple(x for x in problem.layouts if x[0] not in by_sequence)
        operands = {**operands_of(problem._replace(layouts=others), range(sizes.value_dim))}
        operands["sequences"] = layouts["sequences"], "nd"
        if "slopes" in layouts:
            shape = layouts["sequences"].shape[0], sizes.q_heads
            operands["slopes"] = layouts["slopes"].expanded(shape).divided(1, sizes.kv_heads), "nhg"
        return operands

    def _rows(self, sizes: Any) -> int:
        rows: int = sizes["b"] * sizes["h"] * ceil_div(sizes["g"] * sizes["i"], _OWNED) * _OWNED
        return rows

    def _work(self, sizes: Any) -> int:
        return self._rows(sizes) * ceil_div(sizes["j"], _OWNED) * _OWNED * self._work_per_pair

    def _budgets(self) -> list[Budget]:
        limits, most = self._problem.limits, self._most_others
        return [
            ("ig", lambda sizes: sizes["g"] * sizes["i"] <= most),
            ("j", lambda sizes: sizes["j"] <= most),
            ("bhig", lambda sizes: self._rows(sizes) * self._quads <= scratch_room(limits)),
            ("bhigj", lambda sizes: self._work(sizes) <= limits.work),
        ]

    def _is_in_sight(self, block: Piece) -> bool:
        b, i, j = (slice(block.starts[x], block.starts[x] + block.sizes[x]) for x in "bij")
        starts, stops = np.moveaxis(self._spans[b, 0, i, :2], -1, 0)
        return bool((np.maximum(starts, j.start) < np.minimum(stops, j.stop)).any())

    def _of_rows(self, parts: list[Piece]) -> Iterator[Dispatch]:
        """For blocks that have the same rows, and between them all the keys."""
        problem, first, rows = self._problem, parts[0], self._rows(parts[0].sizes)
        self._most_rows = max(self._most_rows, rows)
        group = problem.sizes.q_heads // problem.sizes.kv_heads
        work = 4 * rows * self._quads * MEMORY_WORK
        by_thread: Callable[..., Dispatch] = partial(self._by_thread, first, work)
        yield by_thread(
            "pack",
            rows * self._packed_quads,
            has_ranges=False,
            has_owners=True,
            block_queries=problem.block_size[0],
            first_sequence=0,
            first_head=first.starts["h"] * group + first.starts["g"],
            whole_group=group,
        )
        yield by_thread("vjp_start", rows)
        blocks = [block for block in parts if self._is_in_sight(block)]
        yield from (self._pass(block, False, 0, normalises=True) for block in blocks)
        if "d_sinks" in first.operands:
            yield by_thread("vjp_sinks", rows)
        head_dim, value_dim = problem.sizes[-2:]
        for block in blocks:
            for by_keys, columns in (False, head_dim), (True, max(head_dim, value_dim)):
                starts = range(0, columns, 64 * self._width)
                yield from (self._pass(block, by_keys, start) for start in starts)

    def _by_thread(self, piece: Piece, work: int, name: str, count: int, **params: Any) -> Dispatch:
        return self._dispatch(
            name, piece, ceil_div(count, THREADS), work, {}, count=count, **params
        )

    def _pass(self, block: Piece, by_keys: bool, column: int, normalises: bool = False) -> Dispatch:
        problem = self._problem
        tiles = ceil_div(block.count("j" if by_keys else "gi"), _OWNED)
        constants = {
            **problem.constants(),
            "THREADS": _OWNED * self._width,
            "WIDTH": self._width,
            "BY_KEYS": by_keys,
        }
        keys = range(block.starts["j"], block.starts["j"] + block.sizes["j"])
        return self._dispatch(
            "vjp",
            block,
            block.count("bh") * tiles,
            self._work(block.sizes),
            constants,
            **problem.key_params(block, keys),
            alignment=1,
            resumes=False,
            owner_tiles=tiles,
            first_quad=column // 4,
            normalises=normalises,
        )

    def _dispatch(
        self, name: str, piece: Piece, groups: int, work: int, constants: Any, **params: Any
    ) -> Dispatch:
        problem, rows = self._problem, self._rows(piece.sizes)
        operands: dict[str, Layout] = {"scratch": packed((4 * rows * self._quads,), "float32")}
        if problem.dropout_p:
            operands["counters"] = packed((2,), "int32")
        if problem.mod_source:
            operands |= mods.LAYOUTS
        params |= problem.row_params(piece) | {
            "tasks": (*piece.of("bh"), 1, ceil_div(piece.count("gi"), _OWNED)),
            "is_packed": False,
            "value_dim": problem.sizes.value_dim,
            "first_packed": 0,
            "row_quads": self._packed_quads,
            "first_extra": rows * self._packed_quads,
        }
        shader, constants = f"attention_{name}", constants | {"ROWS": _OWNED}
        operands |= piece.operands
        return dispatch(problem.limits, shader, operands, groups, work, constants, **params)
