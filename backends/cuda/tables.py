"""Lengths, pages and slots on the device.

Steps that have the same shape use the same buffers, and only refill them. So a step's launches
have the same grids and arguments as those of the step before it, and are prepared only once.
"""

import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from numpy.typing import NDArray
from torch import Tensor

from .device import Device

Source = TypeVar("Source")
Kept = TypeVar("Kept")

MOST_SHAPES = 32


class Tables(Generic[Source]):
    """Tables that follow from one `source`. They serve only the stream on which they were made."""

    def __init__(self, device: Device, source: Source) -> None:
        self.device, self.source = device, source
        self.lock = threading.Lock()
        """Whoever shares the tables holds this from `refill` until its launches are queued."""
        self._buffers: dict[Hashable, tuple[Tensor, Callable[[Source], Any]]] = {}
        self._held: dict[Hashable, NDArray[Any]] = {}
        self._is_whole = True

    def on_device(self, name: Hashable, make: Callable[[Source], NDArray[Any]]) -> Tensor:
        """`make` gives an array of one shape for every source that these tables will hold.

        It gives a new one, or else the same one as last time, which need not be uploaded again.
        """
        if name not in self._buffers:
            self._held[name] = host = make(self.source)
            self._buffers[name] = self.device.upload(host.copy()), make
        return self._buffers[name][0]

    def refill(self, source: Source) -> None:
        if source is not self.source or not self._is_whole:
            self._is_whole, self.source = False, source
            for name, (buffer, make) in self._buffers.items():
                if (host := make(source)) is not self._held.pop(name, None):
                    self.device.upload(host, buffer)
                self._held[name] = host
            self._is_whole = True


class Recent(Generic[Kept]):
    """What was prepared for the latest few shapes of step."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, Kept] = {}
        self._lock = threading.Lock()

    def get(self, shape: Hashable) -> Kept | None:
        return self._kept.get(shape)

    def keep(self, shape: Hashable, kept: Kept) -> None:
        with self._lock:
            self._kept.pop(shape, None)
            self._kept[shape] = kept
            if len(self._kept) > MOST_SHAPES:
                del self._kept[next(iter(self._kept))]
