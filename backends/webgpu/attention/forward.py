"""Attention: the `decode` kernel for a few rows, and `flash` for any number.

A row is one query of one head. Both kernels leave a partial softmax for each split of the keys,
which a last dispatch merges. Work that one dispatch can't take is cut into pieces of rows, and a
piece's keys into dispatches that each resume the one before.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....backend_api.calls import AttentionCall, AttentionSizes
from ....backend_api.plan import AttentionPlan, key_splits, plan_of
from ..device.array import Array
from ..dispatch.layout import Layout, packed
from ..dispatch.steps import (
    MAX_ITERATIONS,
    MEMORY_WORK,
    THREADS,
    Budget,
    Limits,
    Operands,
    Piece,
    Sizes,
    Step,
    Steps,
    blocks_of,
    pieces,
    step,
)
from ..layers.elementwise import with_rows_in_reach

FEATURES = (
    "causal", "window", "mask", "bias", "extra_bias", "alibi_slopes", "softcap", "sinks",
    "q_offset", "q_lengths", "kv_lengths", "pages", "return_lse", "codes", "key_positions",
)  # fmt: skip

DECODE_ROWS = 16
DECODE_HEAD_DIM = 256
FLASH_HEAD_DIM = 4096
LONGEST = 2**28
"""Of queries, keys and the span of their positions, so that differences fit int32."""

_FAR = 2**30
_HEADER = 7  # The columns of `_sequences` before the pages.
_MOST_SPLITS = 128
_OPERANDS = 12
_SCRATCH_BYTES = 2**26
_OPTIONS = ("mask", "bias", "extra_bias", "slopes")


class _Problem(NamedTuple):
    """All that the steps depend on."""

    limits: Limits
    is_decode: bool
    has_teams: bool
    sizes: AttentionSizes
    layouts: tuple[tuple[str, Layout], ...]
    codec: str | None
    scale: float
    softcap: float
    page_size: int
    positions: int  # the column of the table at which key positions start, or 0


def declines(call: AttentionCall, is_decode: bool) -> str | None:
    sizes, device = call.sizes, call.q.device
    rows = sizes.q_heads // sizes.kv_heads * sizes.queries
    if is_decode and rows > DECODE_ROWS:
        return f"takes up to {DECODE_ROWS} queries for each KV head, not {rows}"
    widest = DECODE_HEAD_DIM if is_decode else min(FLASH_HEAD_DIM, device.limits.binding // 512)
    if sizes.head_dim > widest:
        return f"takes head sizes up to {widest}, not {sizes.head_dim}"
    positions = call.key_positions
    span = 0 if positions is None or not positions.size else np.ptp(positions)
    if max(sizes.queries, sizes.keys, span) > LONGEST:
        return f"takes up to {LONGEST} queries, keys and positions"
    if not device.limits.binds(4 * _table_width(call)):
        return "a row's page table and positions don't fit one binding"
    if device.max_operands < _OPERANDS:
        return f"needs {_OPERANDS} storage buffers, and the device has {device.max_operands}"
    return None


def _table_width(call: AttentionCall | AttentionPlan) -> int:
    pages = 0 if call.pages is None else call.pages.table.shape[1]
    return _HEADER + pages + (0 if call.key_positions is None else call.key_positions.shape[1])


def _sequences(plan: AttentionPlan) -> NDArray[np.int32]:
    """For each sequence: a header whose columns `attention_rows.wgsl` names, pages, positions.

    Offsets have up to 48 bits and a shader has 32, so ALiBi gets the offset's excess as a float.
    """
    pages, positions, origin = plan.pages, plan.key_positions, 0
    table = np.zeros((plan.sizes.batch, _table_width(plan)), np.int32)
    if positions is not None and positions.size:
        origin = int(positions.min())
        table[:, -positions.shape[1] :] = positions - origin
    table[:, 0], table[:, 1] = plan.queries, plan.keys
    table[:, 2], table[:, 3] = plan.diagonals(-_FAR, _FAR, origin)
    table[:, 4] = np.clip(plan.offsets - origin, -_FAR, _FAR)
    table.view(np.float32)[:, 5] = plan.offsets - origin - table[:, 4]
    if pages is not None:
        table[:, 6] = plan.first_slots
        table[:, _HEADER : _HEADER + pages.table.shape[1]] = pages.table
    return table


class _StepBuilder:
    """Plans the output's dimensions `values`, which are as many as a workgroup has registers for.

    Axes: b, h (KV head), g (head within its group), i (query), j (key), s (slot of a pool), d, v.
    """

    def __init__(self, problem: _Problem, values: range) -> None:
        self.problem, self.values = problem, values
        self.limits, self.head_dim = problem.limits, problem.sizes.head_dim
        self.width = 1 if len(values) <= 64 else 2
        self.head_quads, self.value_quads = blocks_of(self.head_dim, 4), blocks_of(len(values), 4)
        self.room = min(self.limits.binding // 2, _SCRATCH_BYTES) // 16  # In quads.
        if problem.is_decode:
            self.rows, self.threads, self.least_keys, self.most_keys = 4, 64, 128, 4096
        else:
            iterations = 64 + 15 * blocks_of(self.head_dim, 32)  # For each tile of keys.
            self.rows, self.threads, self.least_keys = 64, 64 * self.width, 256
            self.most_keys = min(4096, (MAX_ITERATIONS // iterations - 1) * 32)
        self.scratch = {"packed": 0, "partials": 0}  # The most quads that a piece needs.

    def _operands(self) -> Operands:
        batch, q_heads, heads, queries, keys, _, _ = self.problem.sizes
        group, slot = q_heads // heads, "s" if self.problem.page_size else "j"
        operands = {}
        for name, x in self.problem.layouts:
            if name in ("out", "v"):
                x = x.sliced(len(x.shape) - 1, self.values)
            if name in ("q", "out", "lse"):
                operands[name] = x.divided(1, heads), "bhgid"[: len(x.shape) + 1]
            elif name in ("k", "v", "k_scales", "v_scales"):
                x = x._replace(dtype=self.problem.codec or x.dtype) if name in ("k", "v") else x
                x = x.expanded((batch, *x.shape[-3:])).inserted(2, group)
                operands[name] = x, f"bhg{slot}d"
            elif name in ("slopes", "sinks"):
                operands[name] = x.expanded((batch, q_heads)).divided(1, heads), "bhg"
            elif name == "sequences":
                operands[name] = x, "bd"
            else:
                x = x.expanded((batch, q_heads, queries, keys))
                operands[name] = x.divided(1, heads), "bhgij"
        # This one only sets the order of the axes, so that a piece's keys come one after another.
        everything = Layout((batch, heads, group, queries, keys), (0,) * 5, 0, "int32")
        return {"everything": (everything, "bhgij"), **operands}

    def _tasks(self, sizes: Sizes) -> int:
        return sizes["b"] * sizes["h"] * blocks_of(sizes["g"] * sizes["i"], self.rows)

    def _packed_quads(self, sizes: Sizes) -> int:
        return self._tasks(sizes) * self.rows * self.head_quads * (not self.problem.is_decode)

    def _partial_quads(self, sizes: Sizes) -> int:
        """Of one split."""
        return sizes["b"] * sizes["h"] * sizes["g"] * sizes["i"] * (self.value_quads + 1)

    def _splits(self, sizes: Sizes) -> int:
        most = min(_MOST_SPLITS, self.room // self._partial_quads(sizes))
        wanted = self.limits.workgroups
        return key_splits(sizes["j"], self._tasks(sizes), wanted, self.least_keys, most)

    def _work(self, sizes: Sizes) -> int:
        each = MEMORY_WORK if self.problem.is_decode else self.rows
        return self._tasks(sizes) * each * sizes["j"] * (self.head_dim + 64 * self.width)

    def _budgets(self) -> list[Budget]:
        def is_light(sizes: Sizes) -> bool:
            return self._work(sizes) <= self.limits.work

        return [
            ("bhig", lambda n: max(self._packed_quads(n), self._partial_quads(n)) <= self.room),
            ("j", lambda n: is_light(n) or n["j"] <= self.most_keys),
            ("bhig", is_light),
            ("j", lambda n: n["j"] <= self._splits(n) * self.most_keys),
        ]

    def steps(self) -> list[Step]:
        problem, steps, splits = self.problem, [], 1
        operands = self._operands()
        ends = {"j": problem.sizes.keys}
        if problem.page_size:
            ends["s"] = dict(problem.layouts)["k"].shape[1]
        for piece in pieces(self.limits, operands, "d", self._budgets()):
            is_first = not any(piece.starts[axis] for axis in ends)
            if is_first:
                splits = self._splits(piece.sizes)
                if quads := self._packed_quads(piece.sizes):
                    steps.append(self._step("pack", piece, splits, quads))
            steps.append(self._attending_step(piece, splits, resumes=not is_first))
            if all(piece.starts[axis] + piece.sizes[axis] == end for axis, end in ends.items()):
                count = piece.count("bhgi") * max(self.value_quads, 1)
                steps.append(self._step("finish", piece, splits, count))
        return steps

    def _shared(self, piece: Piece, splits: int) -> tuple[dict[str, Layout], dict[str, object]]:
        """The operands and parameters of `attention_rows.wgsl`."""
        sizes = piece.sizes
        quads = {
            "packed": self._packed_quads(sizes),
            "partials": self._partial_quads(sizes) * splits,
        }
        self.scratch = {name: max(n, quads[name]) for name, n in self.scratch.items()}
        return {**piece.operands, **{x: packed((4 * n,), "float32") for x, n in quads.items()}}, {
            "tasks": (*piece.of("bh"), splits, blocks_of(piece.count("gi"), self.rows)),
            "group_heads": sizes["g"],
            "queries": sizes["i"],
            "first_query": piece.starts["i"],
            "head_dim": self.head_dim,
            "value_dim": len(self.values),
        }

    def _step(self, name: str, piece: Piece, splits: int, count: int) -> Step:
        operands, params = self._shared(piece, splits)
        groups, work = blocks_of(count, THREADS), 4 * count * splits * MEMORY_WORK
        constants = {"ROWS": self.rows} if name == "pack" else {"ROWS": 1, "LSE": "lse" in operands}
        return step(
            self.limits,
            f"attention_{name}",
            operands,
            groups,
            work,
            constants,
            count=count,
            **params,
        )

    def _attending_step(self, piece: Piece, splits: int, resumes: bool) -> Step:
        problem = self.problem
        operands, params = self._shared(piece, splits)
        has_arrays = any(name in operands for name in _OPTIONS)
        is_aligned = operands["k"].has_aligned_quads and operands["v"].has_aligned_quads
        constants = {
            "THREADS": self.threads,
            "ROWS": self.rows,
            "WIDTH": self.width,
            "QUADS_EACH": 2 * self.width,
            "MAX_HEAD_DIM": DECODE_HEAD_DIM,
            "SUBGROUPS": problem.has_teams,
            "ALIGNED": is_aligned,
            "CODED": problem.codec is not None,
            # Odd layouts are slow anyway, so they share one shader.
            "OPTIONS": bool(has_arrays or problem.softcap or problem.positions or not is_aligned),
        }
        return step(
            self.limits,
            "attention_decode" if problem.is_decode else "attention_flash",
            operands,
            self._tasks(piece.sizes) * splits,
            self._work(piece.sizes),
            constants,
            scale=problem.scale,
            softcap=problem.softcap,
            keys=piece.sizes["j"],
            first_key=piece.starts["j"],
            slot_count=piece.sizes.get("s", 0),
            first_slot=piece.starts.get("s", 0),
            page_size=problem.page_size,
            positions=problem.positions,
            resumes=resumes,
            **params,
        )


@lru_cache(maxsize=1024)
def _steps(problem: _Problem) -> tuple[Steps, dict[str, int]]:
    """The dispatches, and the floats in each scratch array."""
    value_dim = problem.sizes.value_dim
    # Two columns of `flash` need 27 KiB of workgroup memory, and WebGPU promises only 16.
    each = 128 if problem.is_decode or problem.limits.workgroup_bytes >= 2**15 else 64
    builders = [
        _StepBuilder(problem, range(start, min(start + each, value_dim)))
        for start in range(0, value_dim or 1, each)
    ]
    steps = tuple(each for builder in builders for each in builder.steps())
    names = ["partials"] if problem.is_decode else ["partials", "packed"]
    return steps, {name: 4 * max(x.scratch[name] for x in builders) for name in names}


def attention(call: AttentionCall, is_decode: bool) -> tuple[Array, Array | None]:
    device, sizes, codes = call.q.device, call.sizes, call.codes
    rows = sizes.batch, sizes.q_heads, sizes.queries
    out = device.empty((*rows, sizes.value_dim), call.dtype)
    lse = device.empty(rows, "float32") if call.return_lse else None
    if 0 in rows:
        return out, lse
    q, k, v = map(with_rows_in_reach, (call.q, call.k, call.v))
    k_scales, v_scales = codes.scales if codes else (None, None)
    arrays = {
        "out": out, "lse": lse, "q": q, "k": k, "v": v, "k_scales": k_scales, "v_scales": v_scales,
        "mask": call.mask, "bias": call.bias, "extra_bias": call.extra_bias,
        "slopes": call.alibi_slopes, "sinks": call.sinks,
    }  # fmt: skip
    table, positions = plan_of(call).derived("webgpu", _sequences), call.key_positions
    layouts = [(name, x.layout) for name, x in arrays.items() if x is not None]
    steps, scratch = _steps(
        _Problem(
            device.limits,
            is_decode,
            device.has_teams,
            sizes,
            (*layouts, ("sequences", packed(table.shape, "int32"))),
            codes.codec if codes else None,
            float(call.scale),
            float(call.softcap or 0),
            call.pages.size if call.pages else 0,
            0 if positions is None else table.shape[1] - positions.shape[1],
        )
    )
    for name, size in scratch.items():
        arrays[name] = device.scratch(name, size)
    device.run(steps, sequences=table, **arrays)
    return out, lse
