"""The options of a call on only some of another call's sequences or keys."""

from typing import Any

from ...backend_api import dropout
from ...backend_api.calls import AttentionCall
from ...backend_api.checks.options import FIELD_AXES
from ...backend_api.checks.sparsity import clipped
from ...backend_api.primitives import AllPrimitives
from ..expr import Expr


def options_within(
    p: AllPrimitives, call: AttentionCall, keys: range, sequences: range | None = None
) -> dict[str, Any]:
    """The arrays, blocks, ranges and seed of a call on `keys` alone, and on `sequences` if given.

    With a block mask, `keys` must start at the edge of a block, or lie within one. With
    `key_indices`, they must start at 0.
    """
    spans, changes = {"S": keys}, dict[str, Any]()
    if sequences is not None:
        spans["B"] = sequences
        if (bounds := call.cu_seqlens_q) is not None:
            spans["L"] = range(bounds[sequences.start], bounds[sequences.stop])
    if call.block_size is not None:
        queries_each, keys_each = call.block_size
        spans["key blocks"] = range(keys.start // keys_each, -(-keys.stop // keys_each))
        changes["block_size"] = queries_each, min(keys_each, len(keys) or 1)
    for name, axes in FIELD_AXES.items():
        if getattr(call, name) is not None:
            x = Expr(p, getattr(call, name))
            for axis, axis_name in enumerate(axes):
                if axis_name in spans and x.shape[axis] != 1:
                    x = x.slice(axis, spans[axis_name])
            changes[name] = x.data
    if (ranges := call.key_range) is not None:
        if "L" in spans:
            ranges = ranges[:, :, spans["L"].start : spans["L"].stop]
        elif sequences is not None:
            ranges = ranges[:, sequences.start : sequences.stop]
        changes["key_range"] = clipped(ranges - keys.start, len(keys))
    if call.seed is not None:
        first = sequences.start if sequences else 0
        changes["seed"] = dropout.shifted(call.seed, sequences=first, keys=keys.start)
    return changes
