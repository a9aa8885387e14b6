"""What the dispatches of an attention call depend on, and how each shader tiles its work.

A row is one query of one head. The axes are b (sequence), h (KV head), g (head within its group),
i (query), j (key), p (page of a pool), s (slot of a page, or token of packed keys), d, and y and z
(a block mask's blocks of queries and of keys).
"""

from typing import Any, NamedTuple

from ....backend_api import dropout
from ....backend_api.calls import AttentionSizes, Pair
from ....backend_api.codes import CodecName, code_bytes, sides_of
from ..dispatch.layout import Layout
from ..dispatch.pieces import MAX_ITERATIONS, MEMORY_WORK, Limits, Operands, Piece, ceil_div

DECODE_ROWS, DECODE_HEAD_DIM = 16, 256
"""The most rows that a sequence may have for each KV head, and the widest head, in that shader."""
WIDE_ROWS, WIDE_HEAD_DIM = 512, 1024
"""The same for the shader that decodes on wider heads."""
FLASH_HEAD_DIM = 4096
MOST_SPLITS = 128
INVARIANT_KEYS = 8192
"""In an invariant call, one workgroup sums a row's keys in runs of this many, one after another."""
WHOLE_AXES = "dyz"
"""No piece of a call cuts these."""

_SCRATCH_BYTES = 2**26
_BY_QUERY = "q", "out", "lse", "dq", "d_out", "d_lse", "d_sinks"
_FLASH_ROWS = 64
_MOST_VALUES, _MOST_WIDE_VALUES = 128, 512
_OPTION_QUADS, _BLOCKS_A_QUAD = 2, 128  # As in `attention_rows.wgsl`.


class Problem(NamedTuple):
    limits: Limits
    is_decode: bool
    has_teams: bool
    is_packed: bool
    sizes: AttentionSizes  # whose batch counts sequences, packed or not
    layouts: tuple[tuple[str, Layout], ...]
    codec: CodecName | None
    has_centers: bool
    scale: float
    softcap: float
    page_size: int  # or 0
    positions: int  # the column of the table at which key positions start, or 0
    block_size: Pair  # or zeros
    key_blocks: int
    is_listed: bool  # whether `sizes.keys` counts the entries of each query's list of keys
    dropout_p: float
    is_aligned: bool  # whether K and V can be read four elements at a time
    has_options: bool  # whether it takes the shaders' slower form, which has every option
    is_invariant: bool
    has_one_run: bool  # whether a window bounds the keys of an invariant call's rows
    mod_source: str  # or empty
    has_mask_mod: bool
    with_max: bool

    def constants(self) -> dict[str, bool | str]:
        """Those of `attention_keys.wgsl` and `attention_scores.wgsl`."""
        return {
            "SUBGROUPS": self.has_teams,
            "ALIGNED": self.is_aligned,
            "CODED": self.codec is not None,
            "CENTERED": self.has_centers,
            "LISTED": self.is_listed,
            "OPTIONS": self.has_options,
            "MODDED": bool(self.mod_source),
            "MOD_FUNCTIONS": self.mod_source,
        }

    def row_params(self, piece: Piece) -> dict[str, Any]:
        """Those of `attention_rows.wgsl` that no tiling changes."""
        return {
            "group_heads": piece.sizes["g"],
            "queries": piece.sizes["i"],
            "run_rows": piece.count("g" if self.is_listed else "gi"),
            "first_query": piece.starts["i"],
            "head_dim": self.sizes.head_dim,
            "key_blocks": self.key_blocks,
        }

    def key_params(self, piece: Piece, keys: range) -> dict[str, Any]:
        """Those of `attention_keys.wgsl` and `attention_scores.wgsl` that no tiling changes."""
        slot_axis = "s" if "s" in piece.sizes else "j"
        has_holes = self.has_mask_mod or not {"ranges", "block_mask"}.isdisjoint(piece.operands)
        return {
            "scale": self.scale,
            "softcap": self.softcap,
            "keys": len(keys),
            "first_key": keys.start,
            "first_column": piece.starts["j"],
            "page_count": piece.sizes["p"],
            "first_page": piece.starts["p"],
            "slot_count": piece.sizes[slot_axis],
            "first_slot": piece.starts[slot_axis],
            "first_sequence": piece.starts["b"],
            "first_kv_head": piece.starts["h"],
            "page_size": self.page_size,
            "positions": self.positions,
            "is_sparse": has_holes and not self.is_listed,
            "block_keys": self.block_size[1],
            "drop_threshold": dropout.threshold(self.dropout_p),
            "kept_scale": dropout.kept_scale(self.dropout_p),
        }


class Tiling(NamedTuple):
    """A shader's sizes, for as many of the output's dimensions as it has registers for."""

    shader: str
    values: range  # those dimensions
    width: int  # columns of 64 value dimensions
    threads: int
    rows: int  # in a tile
    least_keys: int  # that are worth a split of their own
    most_keys: int  # that one workgroup may visit, within the limit on loop iterations
    work_per_key: int  # of a tile
    row_quads: int  # of scratch for a row's packed copy of q and its options
    partial_quads: int  # of scratch for one split of one row
    listed: int  # entries in each query's list of keys, or 0
    room: int  # quads of scratch for the packed rows, and as many for the partial results
    is_invariant: bool

    @property
    def packed_quads(self) -> int:
        return self.rows * self.row_quads

    def tiles(self, heads: int, queries: int) -> int:
        """For one KV head of one sequence. Queries that list their own keys share no tile."""
        if self.listed:
            return queries * ceil_div(heads, self.rows)
        return ceil_div(heads * queries, self.rows)


def decode_rows(head_dim: int) -> int:
    """The most rows that a sequence may have for each KV head, to be decoded."""
    if head_dim <= DECODE_HEAD_DIM:
        return DECODE_ROWS
    return WIDE_ROWS if head_dim <= WIDE_HEAD_DIM else 0


def _shader(problem: Problem) -> str:
    if not problem.is_decode:
        return "flash"
    return "decode" if problem.sizes.head_dim <= DECODE_HEAD_DIM else "wide"


def scratch_room(limits: Limits) -> int:
    return min(limits.binding // 2, _SCRATCH_BYTES) // 16


def row_quads(head_dim: int, key_blocks: int) -> int:
    return ceil_div(head_dim, 4) + _OPTION_QUADS + ceil_div(key_blocks, _BLOCKS_A_QUAD)


def has_room_for_a_tile(limits: Limits, sizes: AttentionSizes, key_blocks: int) -> bool:
    partial_quads = ceil_div(min(sizes.value_dim, _MOST_VALUES), 4) + 1
    return _FLASH_ROWS * max(row_quads(sizes.head_dim, key_blocks), partial_quads) <= scratch_room(
        limits
    )


def tilings(problem: Problem) -> list[Tiling]:
    value_dim = problem.sizes.value_dim
    # Two columns of `flash` need 27 KiB of workgroup memory, and WebGPU promises only 16.
    each = _MOST_VALUES if problem.is_decode or problem.limits.workgroup_bytes >= 2**15 else 64
    each = _MOST_WIDE_VALUES if _shader(problem) == "wide" else each
    starts = range(0, value_dim or 1, each)
    return [_tiling(problem, range(start, min(start + each, value_dim))) for start in starts]


def _tiling(problem: Problem, values: range) -> Tiling:
    head_dim, width = problem.sizes.head_dim, 1 if len(values) <= 64 else 2
    if (shader := _shader(problem)) == "decode":
        threads, rows, least_keys, most_keys = 64, 4, 128, 4096
        most_keys = INVARIANT_KEYS if problem.is_invariant else most_keys
    elif shader == "wide":  # It sums all its keys in registers, where rounding would pile up.
        threads, rows, least_keys, most_keys, width = 128, 16, 128, 512, _MOST_WIDE_VALUES // 64
    else:
        iterations = 64 + 15 * ceil_div(head_dim, 32)  # For each tile of keys.
        threads, rows, least_keys = 64 * width, _FLASH_ROWS, 256
        most_keys = min(4096, (MAX_ITERATIONS // iterations - 1) * 32)
    query_quads = 0 if shader == "decode" else ceil_div(head_dim, 4)
    return Tiling(
        shader,
        values,
        width,
        threads,
        rows,
        least_keys,
        most_keys,
        work_per_key=(MEMORY_WORK if problem.is_decode else rows) * (head_dim + 64 * width),
        row_quads=row_quads(head_dim, problem.key_blocks) if problem.has_options else query_quads,
        partial_quads=ceil_div(len(values), 4) + 1,
        listed=problem.sizes.keys if problem.is_listed else 0,
        room=scratch_room(problem.limits),
        is_invariant=problem.is_invariant,
    )


def _keys_operand(problem: Problem, x: Layout) -> tuple[Layout, str]:
    """K, V or their scales, as the shaders see them: `[B, Hkv, pages, slots, D]`."""
    batch, page_size = problem.sizes.batch, problem.page_size
    if not page_size:
        x = x.expanded((batch, *x.shape[1:])).inserted(2, 1)
        return x, "bhpsd" if problem.is_packed or problem.is_listed else "bhpjd"
    if len(x.shape) == 4:  # The caller's pages.
        return x.permuted((1, 0, 2, 3)).inserted(0, batch), "bhpsd"
    (heads, slots, dim), (head_stride, slot_stride, last_stride) = x.shape, x.strides
    shape = batch, heads, ceil_div(slots, page_size), page_size, dim
    strides = 0, head_stride, page_size * slot_stride, slot_stride, last_stride
    return Layout(shape, strides, x.offset, x.dtype), "bhpsd"


def operands_of(problem: Problem, values: range) -> Operands:
    """With these columns of V. Packed arrays are broadcast along b, and their i is the token."""
    batch, q_heads, heads, queries, keys, _, _ = problem.sizes
    # This one only sets the order of the axes, so that a piece's keys come one after another.
    everything = Layout((batch, heads, q_heads // heads, queries, keys), (0,) * 5, 0, "int32")
    operands = {"everything": (everything, "bhgij")}
    for name, x in problem.layouts:
        if name in ("k", "v") and problem.codec:
            x = x._replace(dtype=sides_of(problem.codec)[name == "v"])
        if name in ("out", "v"):
            ends = (code_bytes(x.dtype, end) for end in (values.start, values.stop))
            x = x.sliced(len(x.shape) - 1, range(*ends))
        if name in _BY_QUERY:
            x = x.expanded((batch, *x.shape[1:])).divided(1, heads)
            operands[name] = x, "bhgid"[: len(x.shape)]
        elif name in ("k", "v", "dk", "dv", "k_scales", "v_scales"):
            operands[name] = _keys_operand(problem, x)
        elif name in ("slopes", "sinks"):
            operands[name] = x.expanded((batch, q_heads)).divided(1, heads), "bhg"
        elif name == "ranges":
            operands[name] = (
                x.expanded((batch, q_heads, queries, x.shape[3])).divided(1, heads),
                "bhgid",
            )
        elif name == "listed":
            by_head = x.expanded((batch, heads, queries, keys)).inserted(2, q_heads // heads)
            operands[name] = by_head, "bhgid"
        elif name == "block_mask":
            operands[name] = x.expanded((batch, q_heads, *x.shape[2:])).divided(1, heads), "bhgyz"
        elif name == "sequences":
            operands[name] = x, "bd"
        else:
            operands[name] = x.expanded((batch, q_heads, queries, keys)).divided(1, heads), "bhgij"
    return operands
