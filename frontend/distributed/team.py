"""Talking to the other ranks, so that a fault on one is an error on all, and nothing hangs."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..backend_api import AnyAttnError, ArgumentError
from ..backend_api.checks import values

TIMEOUT_SECONDS = 600.0
_MESSAGE_BYTES = 4096
_ERROR_CHARACTERS = 300

Facts = dict[str, Any]


class RankError(AnyAttnError, RuntimeError):
    """Another rank failed, died, or didn't answer in time."""


def place_in(group: Any) -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    if not dist.is_initialized():
        raise ArgumentError("there is no process group; call torch.distributed.init_process_group")
    if dist.get_rank(group) < 0:
        raise ArgumentError("group doesn't include this process; call only on its members")
    return dist.get_rank(group), dist.get_world_size(group)


class Team:
    def __init__(self, group: Any, timeout: float) -> None:
        self.rank, self.size = place_in(group)
        self._group, self._seconds = group, values.finite("timeout", timeout, 0.001, 1e7)
        on_gpu = dist.get_backend(group) == "nccl"
        self._device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else "cpu"
        self._fault: Exception | None = None

    def attempt(self, work: Callable[..., Any], *args: Any) -> Any:
        """Run local work. After a fault nothing more runs, and `agree` raises it.

        Until then the rank goes on passing blocks, or its neighbours would wait out the timeout.
        """
        if self._fault is None:
            try:
                return work(*args)
            except Exception as error:
                self._fault = error
        return None

    def agree(self, shared: Facts | None = None, own: Any = None) -> list[Any]:
        """Each rank's `own`, once all have the same `shared` facts and none has had a fault."""
        fault, self._fault = self._fault, None
        error = None if fault is None else f"{type(fault).__name__}: {fault}"[:_ERROR_CHARACTERS]
        text = json.dumps([error, shared or {}, own]).encode().ljust(_MESSAGE_BYTES)
        message = torch.frombuffer(bytearray(text[:_MESSAGE_BYTES]), dtype=torch.uint8)
        gathered = self.all_gather(message.to(self._device))
        if fault is not None:
            raise fault
        errors, facts, owns = zip(
            *(json.loads(each.cpu().numpy().tobytes()) for each in gathered), strict=True
        )
        for rank, error in enumerate(errors):
            if error is not None:
                raise RankError(f"rank {rank} failed with {error}")
        for rank, theirs in enumerate(facts):
            for name in {**facts[0], **theirs}:
                if theirs.get(name) != facts[0].get(name):
                    raise ArgumentError(
                        f"ranks disagree on {name}: rank 0 has {facts[0].get(name)}, "
                        f"and rank {rank} has {theirs.get(name)}"
                    )
        return list(owns)

    def all_gather(self, x: Tensor) -> list[Tensor]:
        """`x` has one shape on every rank.

        It goes round the ring, because after torch's own all_gather has timed out, gloo still
        waits in it, and the process can't exit.
        """
        gathered = [x] * self.size
        for hop in range(1, self.size):
            (x,) = self.shift([x], [torch.empty_like(x)], 1)()
            gathered[self.rank - hop] = x
        return gathered

    def shift(
        self, sent: Sequence[Tensor], received: Sequence[Tensor], distance: int, tag: int = 0
    ) -> Callable[[], Sequence[Tensor]]:
        """Start sending `distance` ranks ahead. Calling the result waits, and gives `received`."""
        sides = (dist.isend, sent, distance), (dist.irecv, received, -distance)
        transfers = [
            dist.P2POp(op, x, None, self._group, tag + i, (self.rank + step) % self.size)
            for op, tensors, step in sides
            for i, x in enumerate(tensors)
            if x.numel()
        ]
        with self._watching():
            works = dist.batch_isend_irecv(transfers) if transfers else []

        def finish() -> Sequence[Tensor]:
            with self._watching():
                while works:
                    works.pop().wait(timedelta(seconds=self._seconds))
            transfers.clear()  # They kept what was sent alive.
            return received

        return finish

    @contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RankError(
                f"a rank died, or didn't answer rank {self.rank} within {self._seconds:g} s; "
                f"the group can't be used again ({error})"
            ) from error
