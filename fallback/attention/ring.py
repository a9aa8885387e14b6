"""Attention over K and V a chunk at a time, so that they can stay on the host or on disk."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...backend_api.calls import COARSE_LSE, AttentionCall, Keys
from ...backend_api.checks.options import uses_positions
from ...backend_api.dtypes import working_dtype
from ...backend_api.plan import AttentionPlan
from ...backend_api.primitives import AllPrimitives
from ..context import Context
from ..expr import Expr
from ..host import upload
from .forward import BlockAttention, Partial, tiled
from .parts import options_within
from .tiling import pieces

CHUNK_ELEMENTS = 2**24
"""Of K and V together, by default."""

Progress = Callable[[int, int], object]


def _fetched(p: AllPrimitives, x: Any, *spans: range) -> Expr:
    """Part of K or V, on the device."""
    if not p.owns(x):
        return Expr(p, upload(p, x[tuple(slice(span.start, span.stop) for span in spans)], None))
    tile = Expr(p, x)
    for axis, span in enumerate(spans):
        tile = tile.slice(axis, span)
    return tile


class _FetchingBlock(BlockAttention):
    def read(self, side: int, keys: Keys) -> Expr:
        assert isinstance(keys, range)
        x, block = self.call.v if side else self.call.k, self.block
        return _fetched(self.p, x, block.sequences, block.kv_heads, keys).cast(self.dtype)


def _seen_keys(plan: AttentionPlan) -> range:
    """From the first key that any query can see to the last."""
    spans = [plan.visible_keys(run, range(run.queries)) for run in plan.runs if run.queries]
    seen = [span for span in spans if span]
    return range(min(x.start for x in seen), max(x.stop for x in seen)) if seen else range(0)


def _chunk_call(p: AllPrimitives, call: AttentionCall, keys: range) -> AttentionCall:
    sizes = call.sizes
    leading = range(sizes.batch), range(sizes.kv_heads)
    changes: dict[str, Any] = {
        "k": _fetched(p, call.k, *leading, keys).data,
        "v": _fetched(p, call.v, *leading, keys).data,
        "sizes": sizes._replace(keys=len(keys)),
        "q_offset": None,
        "return_lse": True,
    }
    if call.mods is not None or uses_positions(call._asdict()):
        changes["q_offset"] = AttentionPlan(call).offsets - keys.start
    if call.kv_lengths is not None:
        changes["kv_lengths"] = np.clip(call.kv_lengths - keys.start, 0, len(keys))
    return call._replace(**changes, **options_within(p, call, keys))


def _chunks(keys: range, size: int, block_keys: int) -> list[range]:
    """Each starts at the edge of a block of the block mask, or lies within one block."""
    whole_blocks = max(1, size // block_keys) * block_keys
    spans = pieces(range(keys.start - keys.start % block_keys, keys.stop), whole_blocks)
    return [chunk for span in spans for chunk in pieces(span, size)] or [keys]


def ring_attention(
    context: Context, call: AttentionCall, chunk_size: int | None, progress: Progress | None
) -> tuple[Any, Any]:
    """`call.k` and `call.v` may be NumPy arrays, whatever the backend."""
    p, sizes, seen = context.primitives, call.sizes, _seen_keys(AttentionPlan(call))
    if chunk_size is None:
        per_key = sizes.batch * sizes.kv_heads * (sizes.head_dim + sizes.value_dim)
        chunk_size = max(1, CHUNK_ELEMENTS // max(1, per_key))

    def attend(keys: range, sinks: Any) -> Partial:
        out, lse = context.run("attention", _chunk_call(p, call._replace(sinks=sinks), keys))
        row_max = Expr(p, lse).reshape(*p.shape(lse), 1)
        return Partial(Expr(p, out).widened(), row_max, row_max.full((), 1))

    state = None
    chunks = _chunks(seen, chunk_size, call.block_size[1] if call.block_size else 1)
    for keys in chunks:
        state = attend(keys, call.sinks) if state is None else state.merged(attend(keys, None))
        p.synchronize(state.weighted.data)  # Or a lazy device would hold every chunk at once.
        if progress is not None:
            progress(keys.stop - chunks[0].start, seen.stop - chunks[0].start)
    assert state is not None
    out, lse = state.result()

    size = np.abs(p.to_numpy(lse.data))
    if len(chunks) > 1 and ((size >= COARSE_LSE) & (size < math.inf)).any():
        # Kernels give only an lse, which can't weigh such a row's chunks. The fallback can.
        return tiled(p, call, _FetchingBlock)
    lse = lse.reshape(*lse.shape[:3]).cast(working_dtype(call.dtype))
    return out.cast(call.dtype).data, lse.data
