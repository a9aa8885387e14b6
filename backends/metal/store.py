"""Stores new tokens in a cache's pool, with one upload of their slots for all the layers."""

from typing import NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from ...backend_api.calls import CacheWriteCall
from .primitives import MlxPrimitives, from_host


class _Places(NamedTuple):
    slots: NDArray[np.int32]  # as the call gave them
    along: mx.array  # [1, tokens, 1], without the padding
    taken: mx.array | None  # which of the call's tokens those are, if there is padding


class Store:
    def __init__(self, p: MlxPrimitives) -> None:
        self._p = p
        self._latest: _Places | None = None

    def __call__(self, call: CacheWriteCall) -> list[mx.array]:
        p, device, places = self._p, self._p.device, self._latest
        if places is None or places.slots is not call.slots:
            places = self._latest = _uploaded(call.slots)
        for plane, x in zip(call.planes, (call.key, call.value), strict=True):
            batch, heads, count, dim = x.shape
            by_head = x if batch == 1 else p.permute(x, (1, 0, 2, 3))
            tokens = mx.reshape(by_head, (heads, batch * count, dim), stream=device)
            if places.taken is not None:
                tokens = p.take(tokens, places.taken, 1)
            p.overwrite(plane, places.along, tokens, 1)  # This casts them too.
        return call.planes


def _uploaded(slots: NDArray[np.int32]) -> _Places:
    flat = slots.ravel()
    taken = np.flatnonzero(flat >= 0).astype(np.int32)
    along = from_host(flat[taken].reshape(1, -1, 1))
    return _Places(slots, along, None if len(taken) == len(flat) else from_host(taken))
