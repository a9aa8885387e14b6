"""What the dispatches of an attention call depend on, and how each shader tiles its work.

A row is one query of one head. The axes are b (sequence), h (KV head), g (head within its group),
i (query), j (key), p (page of a pool), s (slot of a page, or token of packed keys) and d.
"""

from typing import NamedTuple

from ....backend_api.calls import AttentionSizes
from ..dispatch.layout import Layout
from ..dispatch.steps import MAX_ITERATIONS, MEMORY_WORK, Limits, Operands, blocks_of

DECODE_ROWS = 16
"""The most rows that a sequence may have for each KV head, to go to the decode shader."""
DECODE_HEAD_DIM = 256
FLASH_HEAD_DIM = 4096
MOST_SPLITS = 128

_SCRATCH_BYTES = 2**26


class Problem(NamedTuple):
    limits: Limits
    is_decode: bool
    has_teams: bool
    is_packed: bool
    sizes: AttentionSizes  # whose batch counts sequences, packed or not
    layouts: tuple[tuple[str, Layout], ...]
    codec: str | None
    scale: float
    softcap: float
    page_size: int  # or 0
    positions: int  # the column of the table at which key positions start, or 0


class Tiling(NamedTuple):
    """A shader's sizes, for as many of the output's dimensions as it has registers for."""

    values: range  # those dimensions
    width: int  # columns of 64 value dimensions
    threads: int
    rows: int  # in a tile
    least_keys: int  # that are worth a split of their own
    most_keys: int  # that one workgroup may visit, within the limit on loop iterations
    work_per_key: int  # of a tile
    packed_quads: int  # of scratch for a tile's copy of q
    partial_quads: int  # of scratch for one split of one row
    room: int  # quads in one scratch array


def tilings(problem: Problem) -> list[Tiling]:
    value_dim = problem.sizes.value_dim
    # Two columns of `flash` need 27 KiB of workgroup memory, and WebGPU promises only 16.
    each = 128 if problem.is_decode or problem.limits.workgroup_bytes >= 2**15 else 64
    starts = range(0, value_dim or 1, each)
    return [_tiling(problem, range(start, min(start + each, value_dim))) for start in starts]


def _tiling(problem: Problem, values: range) -> Tiling:
    head_dim, width = problem.sizes.head_dim, 1 if len(values) <= 64 else 2
    if problem.is_decode:
        threads, rows, least_keys, most_keys = 64, 4, 128, 4096
    else:
        iterations = 64 + 15 * blocks_of(head_dim, 32)  # For each tile of keys.
        threads, rows, least_keys = 64 * width, 64, 256
        most_keys = min(4096, (MAX_ITERATIONS // iterations - 1) * 32)
    return Tiling(
        values,
        width,
        threads,
        rows,
        least_keys,
        most_keys,
        work_per_key=(MEMORY_WORK if problem.is_decode else rows) * (head_dim + 64 * width),
        packed_quads=0 if problem.is_decode else rows * blocks_of(head_dim, 4),
        partial_quads=blocks_of(len(values), 4) + 1,
        room=min(problem.limits.binding // 2, _SCRATCH_BYTES) // 16,
    )


def _keys_operand(problem: Problem, x: Layout) -> tuple[Layout, str]:
    """K, V or their scales, as the shaders see them: `[B, Hkv, pages, slots, D]`."""
    batch, page_size = problem.sizes.batch, problem.page_size
    if not page_size:
        x = x.expanded((batch, *x.shape[1:])).inserted(2, 1)
        return x, "bhpsd" if problem.is_packed else "bhpjd"
    if len(x.shape) == 4:  # The caller's pages.
        return x.permuted((1, 0, 2, 3)).inserted(0, batch), "bhpsd"
    (heads, slots, dim), (head_stride, slot_stride, step) = x.shape, x.strides
    shape = batch, heads, blocks_of(slots, page_size), page_size, dim
    strides = 0, head_stride, page_size * slot_stride, slot_stride, step
    return Layout(shape, strides, x.offset, x.dtype), "bhpsd"


def operands_of(problem: Problem, tiling: Tiling) -> Operands:
    """Packed arrays are broadcast along b, and their axis i is the token."""
    batch, q_heads, heads, queries, keys, _, _ = problem.sizes
    # This one only sets the order of the axes, so that a piece's keys come one after another.
    everything = Layout((batch, heads, q_heads // heads, queries, keys), (0,) * 5, 0, "int32")
    operands = {"everything": (everything, "bhgij")}
    for name, x in problem.layouts:
        if name in ("out", "v"):
            x = x.sliced(len(x.shape) - 1, tiling.values)
        if name in ("q", "out", "lse"):
            x = x.expanded((batch, *x.shape[1:])).divided(1, heads)
            operands[name] = x, "bhgid"[: len(x.shape)]
        elif name in ("k", "v"):
            operands[name] = _keys_operand(problem, x._replace(dtype=problem.codec or x.dtype))
        elif name in ("k_scales", "v_scales"):
            operands[name] = _keys_operand(problem, x)
        elif name in ("slopes", "sinks"):
            operands[name] = x.expanded((batch, q_heads)).divided(1, heads), "bhg"
        elif name == "sequences":
            operands[name] = x, "bd"
        else:
            operands[name] = x.expanded((batch, q_heads, queries, keys)).divided(1, heads), "bhgij"
    return operands
