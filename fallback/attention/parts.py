"""The options of a call on only some of another call's sequences or keys."""

from typing import Any

import numpy as np

from ...backend_api import dropout
from ...backend_api.calls import AttentionCall, HostInts
from ...backend_api.checks.options import FIELD_AXES
from ...backend_api.checks.sparsity import clipped
from ...backend_api.primitives import AllPrimitives
from ..expr import Expr


def mod_origins(call: AttentionCall) -> HostInts:
    """The call's, or their default."""
    if call.mod_origins is not None:
        return call.mod_origins
    count = call.sizes.batch if call.cu_seqlens_q is None else len(call.cu_seqlens_q) - 1
    return np.outer(np.arange(count), [1, 0])


def options_within(
    p: AllPrimitives, call: AttentionCall, keys: range, sequences: range | None = None
) -> dict[str, Any]:
    """The options of a call on `keys` alone, and on `sequences` if given.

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
    if call.mods is not None:
        origins = mod_origins(call) + np.array([0, keys.start])
        changes["mod_origins"] = origins if sequences is None else origins[sequences]
    return changes
