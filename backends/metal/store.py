"""Stores new tokens in a cache's pool."""

from collections.abc import Callable

import mlx.core as mx
import numpy as np

from ...backend_api.calls import CacheWriteCall
from .primitives import MlxPrimitives, from_host


def bind(p: MlxPrimitives, like: CacheWriteCall) -> Callable[[CacheWriteCall], list[mx.array]]:
    (batch, heads, count, _), slots = like.key.shape, like.slots.ravel()
    places = np.flatnonzero(slots >= 0).astype(np.int32)
    along = from_host(slots[places].reshape(1, -1, 1))
    unpadded = None if len(places) == len(slots) else from_host(places)
    shapes = [(heads, batch * count, x.shape[3]) for x in (like.key, like.value)]
    device, before_write = p.device, p.scheduler.before_write

    def store(call: CacheWriteCall) -> list[mx.array]:
        before_write(call.planes)
        for plane, x, shape in zip(call.planes, (call.key, call.value), shapes, strict=True):
            by_head = x if batch == 1 else p.permute(x, (1, 0, 2, 3))
            tokens = mx.reshape(by_head, shape, stream=device)
            if unpadded is not None:
                tokens = p.take(tokens, unpadded, 1)
            # This casts them too. `plane` takes the result's place, or it would hold the memory.
            plane[...] = mx.put_along_axis(plane, along, tokens, 1, stream=device)
        return call.planes

    return store
