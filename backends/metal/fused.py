"""Hands attention calls to our kernels, whose source is in `msl/`.

Options are arguments at run time, so a kernel is compiled only for each dtype and head size.
"""

import enum
import functools
import math
import struct
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ...backend_api import Kernel
from ...backend_api.calls import AttentionCall, AttentionSizes
from ...backend_api.checks.arrays import MAX_POSITION
from ...backend_api.plan import AttentionPlan, key_splits, plan_of
from . import probes
from .primitives import MlxPrimitives
from .programs import Launch, Launcher
from .self_check import SelfCheck

FEATURES = frozenset({
    "causal", "window", "mask", "bias", "extra_bias", "alibi_slopes", "softcap", "sinks",
    "q_offset", "q_lengths", "kv_lengths", "pages", "return_lse", "codes", "key_positions",
})  # fmt: skip

_LANES = 32
_DEVICE_ELEMENTS = 8  # MLX passes a smaller input in another address space.
_MOST_SPLITS = 128
_MOST_INDICES = 2**30  # Kernels count rows, keys and columns in 32 bits, with room to spare.
_CODE_TYPES = {"fp8": mx.uint8, "int8": mx.int8}  # Kernels tell the codec by the type.
_UNBOUNDED = 8 * MAX_POSITION


class Program(NamedTuple):
    """How a file of `msl/` divides the work."""

    name: str
    rows: int  # of a threadgroup
    threads: int
    widths: tuple[int, ...]  # that it is compiled for
    most_columns: int  # of V, in a threadgroup
    holds_queries: bool  # so its width must cover D too
    most_rows: float  # of a KV head, that it is good for
    ample_threadgroups: int  # to fill a large GPU; keys are split until there are as many
    least_keys: int  # in a split

    def width(self, sizes: AttentionSizes) -> int:
        columns = min(sizes.value_dim, self.most_columns)
        needed = max(columns, sizes.head_dim if self.holds_queries else 0)
        return next((width for width in self.widths if width >= needed), self.widths[-1])


DECODE = Program(
    "decode", rows=4, threads=32, widths=(64, 128, 256), most_columns=256, holds_queries=False,
    most_rows=16, ample_threadgroups=2048, least_keys=64,
)  # fmt: skip
PREFILL = Program(
    "prefill", rows=32, threads=128, widths=(32, 64, 80, 96, 128, 192, 256), most_columns=128,
    holds_queries=True, most_rows=math.inf, ample_threadgroups=256, least_keys=128,
)  # fmt: skip


class Header(NamedTuple):
    """The PLAN_ entries of common.metal."""

    kv_heads: int
    group: int
    queries: int
    keys: int
    head_dim: int
    value_dim: int
    splits: int
    left: int
    right: int
    scale: int  # as a float's bits
    softcap: int
    page_size: int
    pages: int
    given: int


class Given(enum.IntEnum):
    """The GIVEN_ bits of common.metal, each named for an optional input."""

    mask = 1
    own_bias = 2
    wide_bias = 4
    slopes = 8
    sinks = 16
    k_scales = 32
    positions = 64


def kernels(p: MlxPrimitives, launch: Launcher, self_check: SelfCheck) -> list[Kernel]:
    fused = [FusedAttention(program, p, launch, self_check) for program in (DECODE, PREFILL)]
    return [
        Kernel(name=each.name, op=op, run=each.run, features=FEATURES, check=each.declines)
        for op in ("attention", "cache_attention")
        for each in fused
    ]


class FusedAttention:
    def __init__(
        self, program: Program, p: MlxPrimitives, launch: Launcher, self_check: SelfCheck
    ) -> None:
        self.name = f"msl-{program.name}"
        self._program, self._p, self._launch, self._self_check = program, p, launch, self_check

    def declines(self, call: AttentionCall) -> str | None:
        sizes, most_rows = call.sizes, self._program.most_rows
        if _rows(sizes) > most_rows:
            return f"is for at most {most_rows} queries of each KV head's group"
        if max(math.prod(call.q.shape[:3]), *sizes) > _MOST_INDICES:
            return "counts in 32 bits, so takes no more than 2**30 rows, keys or columns"
        variant = call.dtype, _storage(call), self._program.width(sizes)
        return self._self_check.failure(self.name, variant, self.run, probes.for_msl, call)

    def run(self, call: AttentionCall) -> tuple[mx.array, mx.array]:
        program, sizes, dtype = self._program, call.sizes, call.q.dtype
        rows = sizes.batch, sizes.q_heads, sizes.queries
        out_shape = *rows, sizes.value_dim
        self._p.expect_room(out_shape, dtype)
        if 0 in rows:
            return self._p.full(out_shape, 0, call.dtype), self._p.full(rows, 0, "float32")

        width = program.width(sizes)
        blocks = sizes.batch * sizes.kv_heads * _pieces(_rows(sizes), program.rows)
        slices = _pieces(sizes.value_dim, min(width, program.most_columns))
        plan = plan_of(call)
        keys, wanted = plan.keys_in_sight(program.rows), program.ample_threadgroups
        splits = key_splits(keys, blocks * slices, wanted, program.least_keys, _MOST_SPLITS)
        inputs = self._inputs(call, plan, splits)
        # Metal binds no empty buffer, and a kernel has all three outputs whichever it writes.
        final = {"out": ((*rows, sizes.value_dim or 1), dtype), "lse": (rows, mx.float32)}
        outputs = {**final, "partials": ((1,), mx.float32)}
        if splits > 1:
            outputs = {name: ((1,), kind) for name, (_, kind) in final.items()}
            outputs["partials"] = (*rows, splits, sizes.value_dim + 2), mx.float32

        template = ("T", dtype), ("KV", inputs["k"].dtype), ("WIDTH", width)
        grid = 1, blocks, splits * slices
        out, lse, partials = self._launch(
            Launch(program.name, template, inputs, outputs, grid, program.threads)
        )
        if splits > 1:
            parts = {"partials": self._in_device_space(partials)}
            grid = _pieces(sizes.value_dim, _LANES), math.prod(rows), 1
            out, lse = self._launch(Launch("merge", template[:1], parts, final, grid, _LANES))
        return out if sizes.value_dim else self._p.full(out_shape, 0, call.dtype), lse

    def _inputs(self, call: AttentionCall, plan: AttentionPlan, splits: int) -> dict[str, mx.array]:
        """The members of `Arrays` in common.metal, and the plan."""
        p, sizes, dtype = self._p, call.sizes, call.q.dtype
        scores = sizes.batch, sizes.q_heads, sizes.queries, sizes.keys
        k, v = call.k, call.v
        if call.codes and (code_type := _CODE_TYPES[call.codes.codec]) != k.dtype:
            k, v = (mx.view(x, code_type, stream=p.device) for x in (k, v))
        k_scales, v_scales = call.codes.scales if call.codes else (None, None)
        own_bias, wide_bias = self._biases(call)

        def by_row(x: mx.array | None) -> mx.array | None:
            return p.expand(x, (sizes.batch, *x.shape)) if x is not None and call.pages else x

        def by_score(x: mx.array | None) -> mx.array | None:
            return None if x is None else p.expand(x, scores)

        def by_head(x: mx.array | None) -> mx.array | None:
            if x is None:
                return None
            return p.expand(p.reshape(p.cast(x, "float32"), (*x.shape, 1, 1)), (*scores[:2], 1, 1))

        table, positions = plan.derived("metal tables", _tables)
        inputs = {
            "q": (call.q, dtype),
            "k": (by_row(k), k.dtype),
            "v": (by_row(v), k.dtype),
            "mask": (by_score(call.mask), mx.bool_),
            "own_bias": (by_score(own_bias), dtype),
            "wide_bias": (by_score(wide_bias), mx.float32),
            "slopes": (by_head(call.alibi_slopes), mx.float32),
            "sinks": (by_head(call.sinks), mx.float32),
            "k_scales": (by_row(k_scales), mx.float32),
            "v_scales": (by_row(v_scales), mx.float32),
            "table": (table, mx.int32),
            "positions": (positions, mx.int32),
        }
        given = sum(bit for bit in Given if inputs[bit.name][0] is not None)
        arrays = {
            name: _unread(kind) if x is None or x.size == 0 else self._in_device_space(x)
            for name, (x, kind) in inputs.items()
        }
        scale, softcap = struct.unpack("2i", struct.pack("2f", call.scale, call.softcap or 0))
        settings = splits, scale, softcap, given
        on_device = plan.derived(("metal", settings), lambda plan: _on_device(plan, *settings))
        return {**arrays, "plan": on_device}

    def _biases(self, call: AttentionCall) -> tuple[mx.array | None, mx.array | None]:
        """One in q's dtype and one in float32, so that the usual ones are read as they are."""
        own = wide = None
        for bias in (x for x in (call.bias, call.extra_bias) if x is not None):
            if own is None and bias.dtype == call.q.dtype:
                own = bias
            else:
                widened = self._p.cast(bias, "float32")
                wide = widened if wide is None else self._p.add(wide, widened)
        return own, wide

    def _in_device_space(self, x: mx.array) -> mx.array:
        """A small array of rank 4 or more has an axis of size 1, along which it can seem larger."""
        if x.size >= _DEVICE_ELEMENTS:
            return x
        axis = x.shape.index(1)
        return self._p.expand(x, (*x.shape[:axis], _DEVICE_ELEMENTS, *x.shape[axis + 1 :]))


def _rows(sizes: AttentionSizes) -> int:
    return sizes.q_heads // sizes.kv_heads * sizes.queries


def _pieces(count: int, size: int) -> int:
    return max(1, -(-count // size))


def _storage(call: AttentionCall) -> str:
    return call.codes.codec if call.codes else call.pages.dtype if call.pages else call.dtype


@functools.cache
def _unread(dtype: mx.Dtype) -> mx.array:
    """Stands for an input that is absent or empty. Not lazy, so any thread may use it."""
    return mx.array([[[[0] * _DEVICE_ELEMENTS]]], dtype)


def _uploaded(table: NDArray[Any]) -> mx.array:
    flat = np.zeros(max(table.size, _DEVICE_ELEMENTS), np.int32)
    flat[: table.size] = table.ravel()
    return mx.array(flat)


def _tables(plan: AttentionPlan) -> tuple[mx.array | None, mx.array | None]:
    """The page table, and the keys' positions counted from each sequence's first."""
    pages, positions = plan.pages, plan.key_positions
    return (
        None if pages is None else _uploaded(pages.table),
        None if positions is None else _uploaded(positions - positions[:, :1]),
    )


def _on_device(plan: AttentionPlan, splits: int, scale: int, softcap: int, given: int) -> mx.array:
    """The header, and then the BATCH_ entries of each sequence."""
    sizes, pages = plan.sizes, plan.pages
    left, right = (_UNBOUNDED if side is None else side for side in (plan.left, plan.right))
    page_size, page_count = (pages.size, pages.table.shape[1]) if pages else (0, 0)
    header = Header(
        sizes.kv_heads, sizes.q_heads // sizes.kv_heads, sizes.queries, sizes.keys, sizes.head_dim,
        sizes.value_dim, splits, left, right, scale, softcap, page_size, page_count, given,
    )  # fmt: skip
    offsets = plan.offsets
    if plan.key_positions is not None and sizes.keys:
        offsets = offsets - plan.key_positions[:, 0]
    by_sequence = np.stack([plan.queries, plan.keys, offsets, plan.first_slots], 1)
    return mx.array(np.concatenate([header, by_sequence.ravel()], dtype=np.int64))
