"""A call's options as the kernels take them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from ....backend_api import ArgumentError, dropout
from ....backend_api.calls import AttentionCall
from ....backend_api.codes import INT4, sides_of
from ....backend_api.plan import AttentionPlan
from ..device import STALE_IN_A_GRAPH, Device
from ..kernels.records import (
    BlockMask,
    Constants,
    Dropout,
    Layout,
    Pairs,
    Sizes,
    Terms,
    View,
    opaque,
    reciprocal,
)
from ..primitives import allows_tf32
from . import centers, mods, schedule, sequences
from .operands import (
    cdiv,
    packed_vectors,
    pairs,
    pairs_layout,
    per_head,
    sorted_lists,
    suits_tma,
    vectors,
    view,
    width_of,
)
from .schedule import PlanTables, Schedule
from .tuning import MOST_ROWS, Demand, Tiles, shrink

_READ_ANEW: dict[str, tuple[str, Callable[[Tensor], Any]]] = {
    "sinks": ("sinks", per_head),
    "slopes": ("alibi_slopes", per_head),
    "indices": ("key_indices", sorted_lists),
}
"""Fields of `Terms` that each launch makes from one of its call's arrays."""


def _block_mask(device: Device, call: AttentionCall) -> BlockMask:
    if call.block_size is None:
        return BlockMask(device.null(torch.uint8), *map(opaque, (0, 0, 0, 0, 2**29, 2**29)))
    data, *strides = view(call.block_mask.view(torch.uint8))
    return BlockMask(data, *map(opaque, (*strides, *call.block_size)))


def _dropout(device: Device, call: AttentionCall) -> Dropout | None:
    if call.seed is None:
        return None
    if device.is_capturing():
        raise ArgumentError(STALE_IN_A_GRAPH.format("dropout's seed and mask"))
    least_hash = min(dropout.threshold(call.dropout_p) << 8, 2**32 - 1)  # At p = 1 the gain is 0.
    row_counter, key_counter = map(opaque, dropout.counters(call.seed))
    return Dropout(row_counter, key_counter, opaque(least_hash), dropout.kept_scale(call.dropout_p))


class Problem:
    """`dtype` is that of the tensor cores' operands. `has_sums` asks for the mods' gradients."""

    def __init__(
        self, tables: PlanTables, call: AttentionCall, dtype: torch.dtype, has_sums: bool = False
    ) -> None:
        self.tables, self.plan, self.call, self.dtype = tables, tables.source, call, dtype
        self.device, sizes = tables.device, call.sizes
        device = self.device
        self.group = sizes.q_heads // sizes.kv_heads
        self.rows, self.pairs = sizes.queries * self.group, sizes.batch * sizes.kv_heads
        self.vectors = packed_vectors if self.plan.is_packed else vectors
        self.page_size = call.pages.size if call.pages else 0
        if call.block_table is not None:
            self.page_size = call.k.shape[2]
        least = 32 if dtype == torch.float8_e4m3fn else 16
        self.width = width_of(sizes.head_dim, least)
        self.value_width = width_of(sizes.value_dim, least)
        self.tail_width = 0
        if call.pages and call.pages.v_is_in_k:
            self.width, self.tail_width = (
                self.value_width,
                width_of(sizes.head_dim - sizes.value_dim),
            )
        self.listed = None if call.key_indices is None else call.key_indices.shape[3]
        self.dim = self.width if dtype == torch.float8_e4m3fn else sizes.head_dim
        # The narrowest tiles are too small for wide loads to matter.
        is_narrow = max(self.width, self.value_width) == 16
        self.grain = 1 if is_narrow else math.gcd(16, self.dim, sizes.value_dim)
        self._is_tf32 = dtype == torch.float32 and allows_tf32()

        dense = [x for x in (call.mask, call.bias, call.extra_bias) if x is not None]
        self._dense_bytes = sum(x.itemsize for x in dense)
        # Beside float32 products a few masked loads cost little, so these options share a kernel.
        self._is_bundled = dtype == torch.float32 and not self._is_tf32
        self._is_bundled &= bool(dense) or call.alibi_slopes is not None
        self._pairs = Layout.STRIDED if self._is_bundled else pairs_layout(dense)
        if dense and self.listed is not None:
            self._pairs = Layout.STRIDED
        wide = self._pairs == Layout.WIDE
        self._is_sparse = call.key_range is not None or call.block_size is not None
        self._mods = call.mods and mods.functions_of(call.mods.program)
        self._is_sparse |= bool(self._mods and self._mods.has_mask and self.listed is None)
        adds = call.bias is not None or call.alibi_slopes is not None or call.mods is not None
        self._defers_scale = not adds and call.softcap is None and 1e-10 <= call.scale <= 1e10
        table, self._bounds = self._table()
        positions = None
        if call.key_positions is not None:
            positions = view(tables.on_device("positions", sequences.positions))
        slopes = self._optional(call.alibi_slopes, torch.float32)
        self.terms = Terms(
            scale=1.0 if self._defers_scale else call.scale,
            deferred=call.scale if self._defers_scale else 1.0,
            softcap=call.softcap,
            slopes=None if slopes is None else per_head(slopes),
            sinks=per_head(device.null(call.q.dtype) if call.sinks is None else call.sinks),
            mask=self.pairs_of(call.mask, wide, torch.uint8),
            bias=self.pairs_of(call.bias, wide),
            extra_bias=self.pairs_of(call.extra_bias, wide),
            positions=positions,
            centers=call.key_centers and centers.on_device(device, call.key_centers, sizes.keys),
            indices=None,
            table=table,
            ranges=self._ranges() if self._is_sparse else None,
            blocks=_block_mask(device, call) if self._is_sparse else None,
            dropout=_dropout(device, call),
            mods=call.mods and mods.on_device(device, call, self.plan, has_sums),
        )

    def _optional(self, x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
        return self.device.null(dtype) if x is None and self._is_bundled else x

    def pairs_of(
        self, x: Tensor | None, wide: bool = False, dtype: torch.dtype = torch.float32
    ) -> Pairs | None:
        """`dtype` is what a bundled kernel expects where there is no `x`."""
        x = self._optional(x, dtype)
        return None if x is None else pairs(x, wide)

    def query_rows(self, tile_rows: int) -> int:
        """The rows that a query takes up. With a list of its own keys, it shares no tile."""
        return self.group if self.listed is None else cdiv(self.group, tile_rows) * tile_rows

    def keys_in_sight(self, tile_rows: int) -> Callable[[AttentionPlan], int]:
        """Gives the most keys that a tile of rows can have to visit."""
        listed, queries = self.listed, cdiv(tile_rows, self.group)
        return lambda plan: plan.keys_in_sight(queries) if listed is None else listed

    def row_schedule(self, tile_rows: int) -> Schedule:
        if not self.plan.is_packed:
            rows = self.call.sizes.queries * self.query_rows(tile_rows)
            return Schedule(cdiv(rows, tile_rows), self.device.null(torch.int32))
        tasks = self.tables.on_device(("rows", tile_rows), partial(schedule.of_rows, tile_rows))
        return Schedule(len(tasks), tasks)

    def key_schedule(self, tile_keys: int) -> Schedule:
        if not self.plan.is_packed:
            return Schedule(cdiv(self.call.sizes.keys, tile_keys))
        tasks = self.tables.on_device(("keys", tile_keys), partial(schedule.of_keys, tile_keys))
        return Schedule(len(tasks), tasks)

    def seen_by(self, tile_keys: int) -> Tensor:
        if self.plan.key_range is None:
            return self.device.null(torch.int32)
        return self.tables.on_device(("seen by", tile_keys), partial(schedule.seen_by, tile_keys))

    def per_query(
        self, dtype: torch.dtype, *vector: int, filler: float = 0
    ) -> Callable[[], Tensor]:
        """Makes room for a result, `[B, Hq, L, *vector]`. Queries of no sequence get `filler`."""
        shape, bounds = (*self.call.q.shape[:3], *vector), self.call.cu_seqlens_q
        empty = self.device.allocator(shape, dtype)
        if bounds is None or (owned := int(bounds[-1])) == shape[2]:
            return empty

        def padded() -> Tensor:
            result = empty()
            result[:, :, owned:] = filler
            return result

        return padded

    def demand(self, tma: bool = False, more_dense_bytes: int = 0) -> Demand:
        call = self.call
        is_indexed = self._is_sparse or self.terms.dropout is not None or call.mods is not None
        adds_work = is_indexed or call.softcap is not None or call.alibi_slopes is not None
        return Demand(
            card=self.device.card,
            itemsize=self.dtype.itemsize,
            width=self.width,
            value_width=self.value_width,
            rows=min(width_of(self.rows if self.listed is None else self.group), MOST_ROWS),
            dense_bytes=self._dense_bytes + more_dense_bytes,
            is_lean=tma and not adds_work,
            stored_itemsize=call.k.itemsize,
            is_packed=self.plan.is_packed,
            is_indexed=is_indexed,
            is_latent=self.tail_width > 0,
            has_mods=call.mods is not None,
        )

    def can_stream(self, *operands: View) -> bool:
        """Whether TMA may load these."""
        return (
            self.device.card.capability >= 90
            and self.dtype != torch.float32
            and min(self.width, self.value_width) >= 64
            and all(map(suits_tma, operands))
        )

    def can_stream_keys(self, k: View, v: View) -> bool:
        """TMA can't stop at a sequence's length, and what lies beyond that may be NaN."""
        is_whole = self.call.kv_lengths is None and not self.plan.is_packed and self.listed is None
        return is_whole and self.can_stream(k, v)

    def constants(self, tiles: Tiles, tma: bool = False, quick_tanh: bool = False) -> Constants:
        call, is_float32 = self.call, self.dtype == torch.float32
        is_fp8 = self.dtype == torch.float8_e4m3fn
        block_keys = call.block_size[1] if call.block_size else 0
        # Beside float32 products a mask costs nothing, and one loop compiles in half the time.
        # Centers make scores too large for the inner tiles' fused exponents.
        all_edges = is_float32 or self._dense_bytes > 0 or call.key_centers is not None
        all_edges |= not (call.key_positions is self.listed is call.mods is None)
        codecs = sides_of(call.codes.codec if call.codes else "")
        all_edges |= call.invariant  # Which tiles are inner ones follows the other rows.
        wide_blocks = block_keys % tiles.keys == 0 or block_keys >= call.sizes.keys
        return Constants(
            grain=self.grain,
            width=self.width,
            value_width=self.value_width,
            rows=tiles.rows,
            keys=tiles.keys,
            precision="tf32" if self._is_tf32 else "ieee",
            defers_scale=self._defers_scale and not self._is_bundled,
            bundled=self._is_bundled,
            all_edges=all_edges,
            tma=tma,
            pairs=self._pairs,
            overlaps=tiles.overlaps and self._defers_scale,
            sparse=self._is_sparse,
            wide_blocks=wide_blocks and not is_float32,
            paged=self.page_size > 0,
            int4_keys=codecs[0] == INT4,
            int4_values=codecs[1] == INT4,
            pool_page=call.pages.size if call.pages else 0,
            tail_width=self.tail_width,
            fp8=is_fp8,
            quick_tanh=quick_tanh and call.softcap is not None,
            mods=self._mods,
            with_max=call.return_max,
        )

    def launcher(
        self, kernel: Any, work: Schedule, tiles: Tiles, constants: Constants, splits: int = 1
    ) -> Callable[..., None]:
        """A function of a call and the kernel's operands, after which all kernels take the same.

        It holds the masks and biases of this problem's call, but reads its other arrays anew.
        """
        programs = work.blocks * self.pairs
        launch = self.device.launcher(kernel, tiles.launch(programs, splits))
        given = {name: x for name, x in _READ_ANEW.items() if getattr(self.call, x[0]) is not None}
        blank: dict[str, Any] = dict.fromkeys(given)
        terms = self.terms._replace(tasks=work.tasks, **blank)
        page, value_dim = self.page_size or 1, self.call.sizes.value_dim
        query_rows = self.query_rows(tiles.rows)
        sizes = (
            self.call.sizes.kv_heads, work.blocks, *self._bounds,
            self.group, query_rows, reciprocal(query_rows), self.listed or 0,
            page, reciprocal(page), self.dim // self.grain, value_dim // self.grain,
        )  # fmt: skip
        opaque_sizes = Sizes._make(map(opaque, sizes))

        def run(call: AttentionCall, *operands: Any) -> None:
            own = terms
            if given:
                arrays = {name: read(getattr(call, x)) for name, (x, read) in given.items()}
                own = terms._replace(**arrays)
            try:
                if programs:
                    launch(*operands, own, opaque_sizes, constants)
            except OutOfResources as error:
                shrink(tiles, error)

        return run

    def run(
        self, kernel: Any, work: Schedule, tiles: Tiles, constants: Constants, *operands: Any
    ) -> None:
        self.launcher(kernel, work, tiles, constants)(self.call, *operands)

    def _table(self) -> tuple[Tensor, tuple[int, ...]]:
        """`Terms.table`, and the fields of `Sizes` from `queries` to `line`."""
        call, plan = self.call, self.plan
        queries, keys, offsets = call.sizes.queries, call.sizes.keys, call.q_offset
        fills_rows = call.q_lengths is call.kv_lengths is call.cu_seqlens_q is None
        is_alike = offsets is None or (call.alibi_slopes is None and len({*offsets.tolist()}) == 1)
        if fills_rows and is_alike and not self.page_size and call.sizes.batch:
            low, high = (int(x[0]) for x in sequences.diagonals(plan))
            return self.device.null(torch.int32), (queries, keys, low, high, 0)
        lines = partial(sequences.lines, sequences.page_columns(plan, self.page_size))
        table = self.tables.on_device("sequences", lines)
        # Only the derivatives read the count of keys beside a table, and they take no pages.
        return table, (queries, 0 if self.page_size else keys, 0, 0, table.shape[1])

    def _ranges(self) -> View:
        if self.plan.key_range is None:
            return View(self.device.null(torch.int32), 0, 1, 0, 0)
        return view(self.tables.on_device("ranges", sequences.ranges))
