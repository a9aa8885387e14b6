"""A quantised cache's key centers, as the kernel takes them."""

import numpy as np

from ....backend_api.calls import KeyCenters
from ..device import Device
from ..kernels.records import MARK_KEYS, Centers, opaque
from .operands import cdiv


def on_device(device: Device, centers: KeyCenters, keys: int) -> Centers:
    """Sequences have up to `keys` keys. They are laid end to end, so one search serves all."""
    vectors, first_keys, bounds = centers
    marks_each = cdiv(keys, MARK_KEYS)
    reach = marks_each * MARK_KEYS
    starts = np.minimum(first_keys, reach)
    stops = np.roll(starts, -1)
    stops[bounds[1:] - 1] = reach
    origins = np.arange(len(bounds) - 1) * (reach + 1)
    places = starts + origins.repeat(np.diff(bounds))
    lefts = (origins[:, None] + np.arange(0, reach, MARK_KEYS)).ravel()
    marks = places.searchsorted(lefts, "right") - 1, places.searchsorted(lefts + MARK_KEYS)
    # Triton would compile anew for a table that isn't aligned, so each has an upload of its own.
    runs, marks = (device.upload(np.stack(x, 1).astype(np.int32)) for x in ((starts, stops), marks))
    head, center, column = map(opaque, vectors.stride())
    return Centers(vectors, head, center, column, runs, marks, opaque(marks_each))
