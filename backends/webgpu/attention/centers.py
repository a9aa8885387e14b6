"""What the shaders are told of a quantised cache's key centers.

Each layer has centers of its own, so their number and strides go in a table, and not in a program.
"""

import numpy as np

from ....backend_api.calls import KeyCenters
from ..device.array import Array, Table
from ..dispatch.layout import Layout, packed
from ..layers.elementwise import copy

STORAGE_BUFFERS = 10
LAYOUTS = {
    "centers": Layout((1, 1, 1, 1, 4), (0, 0, 0, 0, 1), 0, "float32"),
    "center_runs": packed((1,), "int32"),
}
"""Both are bound from their buffers' starts."""


def declines(centers: KeyCenters) -> str | None:
    device, layout = centers.vectors.device, centers.vectors.layout
    if device.storage_buffers < STORAGE_BUFFERS:
        return f"key centers need {STORAGE_BUFFERS} storage buffers, not {device.storage_buffers}"
    table_bytes = 4 * (len(centers.bounds) + len(centers.first_keys))
    if not device.limits.binds(max(layout.nbytes, table_bytes)):
        return "the key centers don't fit one binding"
    return None


def operands_of(centers: KeyCenters) -> dict[str, Array | Table]:
    """The table's entries are named in `attention_keys.wgsl`."""
    vectors = centers.vectors
    device, layout = vectors.device, vectors.layout
    is_readable = layout.has_aligned_quads or (layout.is_packed and layout.shape[2] % 4)
    if not (is_readable and device.limits.binds(4 * layout.offset + layout.reach)):
        vectors = copy(vectors)
    header: tuple[int, ...] = vectors.layout.offset, *vectors.strides[:2]
    header += (len(header) + 1 + len(centers.bounds),)
    entries = np.concatenate([header, centers.bounds, centers.first_keys], dtype=np.int32)
    return {"centers": vectors, "center_runs": device.table(entries)}
