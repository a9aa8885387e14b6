"""A call's options as the kernels take them."""

from typing import Any

import numpy as np
import torch

from ....backend_api.calls import AttentionCall
from ....backend_api.plan import AttentionPlan, plan_of
from ..device import Device
from ..kernels.records import Bounds, Constants, Terms, View
from ..primitives import allows_tf32
from .operands import cdiv, head_view, optional_view, suits_tma, view, width_of
from .tuning import Demand, Tiles


class Problem:
    """`dtype` is that of the tensor cores' operands."""

    def __init__(self, device: Device, call: AttentionCall, dtype: torch.dtype) -> None:
        self.device, self.call, self.dtype = device, call, dtype
        self.plan, sizes = plan_of(call), call.sizes
        self.group = sizes.q_heads // sizes.kv_heads
        self.rows, self.pairs = sizes.queries * self.group, sizes.batch * sizes.kv_heads
        least = 32 if dtype == torch.float8_e4m3fn else 16
        self.width = width_of(sizes.head_dim, least)
        self.value_width = width_of(sizes.value_dim, least)

        dense = [x for x in (call.mask, call.bias, call.extra_bias) if x is not None]
        self._dense_bytes = sum(x.itemsize for x in dense)
        adds = call.bias is not None or call.alibi_slopes is not None
        self._defers_scale = not adds and call.softcap is None and 1e-10 <= call.scale <= 1e10
        # An upload is ordered only on its own stream, so each stream gets a copy.
        table, positions, self.uniform = self.plan.derived((device, device.stream()), self._tables)
        self.terms = Terms(
            scale=1.0 if self._defers_scale else call.scale,
            deferred=call.scale if self._defers_scale else 1.0,
            softcap=call.softcap,
            slopes=optional_view(call.alibi_slopes),
            sinks=head_view(call.sinks),
            mask=None if call.mask is None else view(call.mask.view(torch.uint8)),
            bias=optional_view(call.bias),
            extra_bias=optional_view(call.extra_bias),
            positions=positions,
            table=table,
        )

    def demand(self, tma: bool = False, more_dense_bytes: int = 0) -> Demand:
        call = self.call
        return Demand(
            card=self.device.card,
            itemsize=self.dtype.itemsize,
            width=self.width,
            value_width=self.value_width,
            rows=min(width_of(self.rows), 128),
            dense_bytes=self._dense_bytes + more_dense_bytes,
            is_lean=tma and call.softcap is None and call.alibi_slopes is None,
            converts=call.pages is not None and call.k.dtype != self.dtype,
        )

    def can_stream(self, *operands: View) -> bool:
        """Whether TMA may load these."""
        return (
            self.device.card.capability >= 90
            and self.dtype != torch.float32
            and min(self.width, self.value_width) >= 64
            and all(map(suits_tma, operands))
        )

    def constants(self, tiles: Tiles, tma: bool = False, quick_tanh: bool = False) -> Constants:
        call, is_float32 = self.call, self.dtype == torch.float32
        is_fp8 = self.dtype == torch.float8_e4m3fn
        return Constants(
            group=self.group,
            dim=self.width if is_fp8 else call.sizes.head_dim,
            value_dim=call.sizes.value_dim,
            width=self.width,
            value_width=self.value_width,
            rows=tiles.rows,
            keys=tiles.keys,
            precision="tf32" if is_float32 and allows_tf32() else "ieee",
            defers_scale=self._defers_scale,
            # Beside float32 products a mask costs nothing, and one loop compiles in half the time.
            all_edges=is_float32 or self._dense_bytes > 0 or call.key_positions is not None,
            tma=tma,
            even_keys=self._dense_bytes > 0 and call.sizes.keys % 16 == 0,
            page_size=call.pages.size if call.pages else 0,
            fp8=is_fp8,
            quick_tanh=quick_tanh and call.softcap is not None,
        )

    def arguments(self, blocks: int) -> tuple[Any, ...]:
        """What every attention kernel takes just before its constants."""
        return self.terms, self.call.sizes.kv_heads, blocks, *self.uniform

    def _tables(self, plan: AttentionPlan) -> tuple[View | None, View | None, Bounds]:
        """Each sequence's bounds and pages, and the keys' positions, if the kernels need them.

        Last come the bounds that serve when there is no table.
        """
        queries, keys, pages = plan.sizes.queries, plan.sizes.keys, plan.pages
        lowest, highest, positions = -queries, keys, None
        if plan.key_positions is not None:
            highest = int(plan.key_positions.max(initial=0)) + 1
            positions = self._uploaded(plan.key_positions)
        low, high = plan.diagonals(lowest, highest)
        if plan.is_uniform and pages is None and plan.sizes.batch:
            return (
                None,
                positions,
                Bounds(queries, keys, int(low[0]), int(high[0]), float(keys - queries)),
            )

        table = np.empty((plan.sizes.batch, 6 + (pages.table.shape[1] if pages else 0)), np.int32)
        table[:, 0], table[:, 1], table[:, 2], table[:, 3] = plan.queries, plan.keys, low, high
        table.view(np.float32)[:, 4] = plan.offsets
        if pages:
            table[:, 5], table[:, 6:] = plan.first_slots, pages.table
        return self._uploaded(table), positions, Bounds(queries, keys, lowest, highest, 0.0)

    def _uploaded(self, table: Any) -> View:
        """As int32, and padded, so that a new length never causes a recompilation."""
        rows, columns = table.shape
        padded = np.zeros((rows, cdiv(columns + 1, 16) * 16), np.int32)
        padded[:, :columns] = table
        return view(self.device.upload(padded))
