"""Where MLX's lazy graphs get computed."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import mlx.core as mx

from ...backend_api import BackendUnavailableError, OutOfMemoryError
from .transforms import refuse_transform

_forks: list[None] = []  # It has an entry in a forked child.
os.register_at_fork(after_in_child=partial(_forks.append, None))


def refuse_forked_child() -> None:
    if _forks:  # It would wait for ever on MLX's threads, which a fork leaves behind.
        raise BackendUnavailableError(
            "MLX can't compute in a process that was forked after it started; "
            "use multiprocessing's 'spawn' method"
        )


def compute(evaluate: Callable[..., None], *arguments: object) -> None:
    """Calls one of MLX's functions that start or await work, and gives its errors our classes."""
    if _forks:
        refuse_forked_child()
    try:
        evaluate(*arguments)
    except RuntimeError as error:  # MLX has no class for these.
        if not any(sign in str(error) for sign in ("malloc]", "Insufficient Memory")):
            raise
        raise OutOfMemoryError(f"MLX ran out of memory: {error}") from error


@dataclass
class _Use:
    """The latest work that was started on a plane."""

    number: int
    ended: mx.array  # It is computed after that work.
    plane: object  # A weak reference, which removes this record when the plane goes.
    is_written: bool = False  # by work that has yet to start


class _Replay(threading.local):
    """What this thread's replay has put off. `planes` is None outside one."""

    planes: dict[int, mx.array] | None = None
    readers: list[mx.array]


class Scheduler:
    """Starts the work on caches' planes, in such a way that MLX writes to them in place.

    Left lazy, a plane would belong to one thread and its graph would grow with each append. And MLX
    copies the whole plane for a write unless, as that starts, nothing else holds the memory.
    """

    def __init__(self, device: mx.Device) -> None:
        self._device = device
        self._uses: dict[int, _Use] = {}  # by the plane's id
        self._latest_use = self._latest_released_use = 0
        self._marker, self._replay = mx.array(0), _Replay()

    def is_plane(self, x: mx.array) -> bool:
        return id(x) in self._uses

    def before_write(self, planes: Sequence[mx.array]) -> None:
        put_off = self._replay.planes
        if not put_off:  # A step may have been opened outside a transform. A replay asks once.
            refuse_transform()
        elif id(planes[0]) in put_off:  # Another step of this replay has read them.
            self._start_what_was_put_off(put_off)
        for plane in planes:
            if use := self._uses.get(id(plane)):
                use.is_written = True

    def schedule(self, planes: Sequence[mx.array], readers: Sequence[mx.array]) -> None:
        replay = self._replay
        if (put_off := replay.planes) is None:
            self._start(planes, readers)
        else:
            for plane in planes:
                put_off[id(plane)] = plane
            replay.readers += readers

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """All of a replay's layers go to the device at once."""
        replay, put_off = self._replay, dict[int, mx.array]()
        if replay.planes is not None:  # A kernel has called a compiled function.
            yield
            return
        try:
            replay.planes, replay.readers = put_off, []
            yield
        finally:
            replay.planes = None
            self._start_what_was_put_off(put_off)

    def _start_what_was_put_off(self, put_off: dict[int, mx.array]) -> None:
        planes, readers, self._replay.readers = [*put_off.values()], self._replay.readers, []
        put_off.clear()
        if planes:
            self._start(planes, readers)

    def _start(self, planes: Sequence[mx.array], readers: Sequence[mx.array]) -> None:
        uses, awaited, latest_awaited = [*map(self._uses.get, map(id, planes))], [], 0
        for use in uses:
            if use and use.is_written:
                awaited.append(use.ended)
                latest_awaited = max(latest_awaited, use.number)
        if awaited:
            compute(mx.eval, *awaited)
        # Metal lets go of a kernel's inputs in a handler that runs after its results are ready.
        # Only `mx.synchronize` waits for that, and one wait serves all of a step's layers.
        if latest_awaited > self._latest_released_use:
            latest = self._latest_use
            compute(mx.synchronize, self._device)
            self._latest_released_use = latest
        arrays = [*planes, *readers]
        ended = mx.depends(self._marker, arrays)
        compute(mx.async_eval, *arrays, ended)
        number = self._latest_use = self._latest_use + 1
        for plane, use in zip(planes, uses, strict=True):
            if use:
                use.number, use.ended, use.is_written = number, ended, False
            else:
                reference = weakref.ref(plane, partial(self._uses.pop, id(plane)))
                self._uses[id(plane)] = _Use(number, ended, reference)
