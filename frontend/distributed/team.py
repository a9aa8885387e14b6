"""Talking to the other ranks, so that a fault on one is an error on all, and nothing hangs."""

import functools
import inspect
import json
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..backend_api import AnyAttnError, ArgumentError, ArgumentTypeError
from ..backend_api.checks import values

TIMEOUT_SECONDS = 600.0
_MESSAGE_BYTES = 4096
_ERROR_CHARACTERS = 300
_NOT_A_MEMBER = dist.GroupMember.NON_GROUP_MEMBER

Facts = dict[str, Any]
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class RankError(AnyAttnError, RuntimeError):
    """Another rank failed, died, or didn't answer in time, or the ranks are out of step."""


@dataclass
class _Record:
    """What a rank remembers of a group from one call to the next."""

    calls: int = 0
    """Backwards aren't counted, so that a rank which misses one shows up as ahead."""
    is_midway: bool = False
    """Set until a call ends in a way that every rank knows of."""
    unusable: str | None = None


_records: "weakref.WeakKeyDictionary[Any, _Record]" = weakref.WeakKeyDictionary()


def place_in(group: Any) -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    if not dist.is_initialized():
        raise ArgumentError("there is no process group; call torch.distributed.init_process_group")
    if not isinstance(group, dist.ProcessGroup | None) and group is not _NOT_A_MEMBER:
        raise ArgumentTypeError(f"group is {values.describe(group)}; it must be a process group")
    if dist.get_rank(group) < 0:
        raise ArgumentError("group doesn't include this process; call only on its members")
    return dist.get_rank(group), dist.get_world_size(group)


def collective(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Tells the other ranks of a call that Python would refuse before `function` began."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            groups = (x for x in (*args, *kwargs.values()) if isinstance(x, dist.ProcessGroup))
            group = kwargs.get("group", next(groups, None))
            team = Team(group, kwargs.get("timeout", TIMEOUT_SECONDS))
            team.attempt(functools.partial(signature.bind, *args, **kwargs))
            team.agree()
        return function(*args, **kwargs)

    return call


def _refusal(errors: Sequence[str | None], facts: Sequence[Facts]) -> Exception | None:
    for rank, error in enumerate(errors):
        if error is not None:
            return RankError(f"rank {rank} failed with {error}")
    for rank, theirs in enumerate(facts):
        for name in {**facts[0], **theirs}:
            if theirs.get(name) != facts[0].get(name):
                return ArgumentError(
                    f"ranks disagree on {name}: rank 0 has {facts[0].get(name)}, "
                    f"and rank {rank} has {theirs.get(name)}"
                )
    return None


def _is_on_nccl(x: Tensor) -> bool:
    return bool(x.is_cuda)


class Team:
    """One call and its backward. Each begins, and ends in `conclude` or in an error from `agree`.

    A rank that leaves in any other way has left messages under way, which a later call would take
    for its own. So it refuses the group from then on, and the others time out.
    """

    def __init__(self, group: Any, timeout: Any) -> None:
        try:
            self.rank, self.size = place_in(group)
        except Exception:
            # Nobody can be told, and any group may be waiting, so it counts as a call on each.
            for each in dist.distributed_c10d._world.pg_map:
                _records.setdefault(each, _Record()).calls += 1
            raise
        self._group = dist.group.WORLD if group is None else group
        self._record = _records.setdefault(self._group, _Record())
        self._record.calls += 1
        self.call_number = self._record.calls
        self.begin()
        # `get_backend` says "undefined" of a group that was made without naming one.
        on_gpu = "cpu:" not in dist.get_backend_config(group)
        self._device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else "cpu"
        self._fault: Exception | None = None
        seconds = self.attempt(values.finite, "timeout", timeout, 0.001, 1e7)
        self._seconds = seconds or TIMEOUT_SECONDS

    def begin(self) -> None:
        if self._record.is_midway or self._record.unusable:
            raise self._give_up(self._record.unusable or f"rank {self.rank} left a call midway")
        self._record.is_midway = True

    def conclude(self) -> None:
        self.agree()
        self._record.is_midway = False

    def _give_up(self, why: str) -> RankError:
        self._record.unusable = why
        return RankError(f"{why}; the group can't be used again")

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
        text = json.dumps([self._record.calls, error, shared or {}, own]).encode()
        padded = bytearray(text.ljust(_MESSAGE_BYTES)[:_MESSAGE_BYTES])
        gathered = self.all_gather(torch.frombuffer(padded, dtype=torch.uint8).to(self._device))
        counts, errors, facts, owns = zip(
            *(json.loads(each.cpu().numpy().tobytes()) for each in gathered), strict=True
        )
        if len(set(counts)) > 1:
            raise self._give_up(
                f"the ranks are out of step, at their calls {list(counts)}: "
                "one missed a backward, or made a call with a bad group"
            ) from fault
        refusal = _refusal(errors, facts) if fault is None else fault
        if refusal is not None:
            self._record.is_midway = False
            raise refusal
        return list(owns)

    def all_gather(self, x: Tensor) -> list[Tensor]:
        """`x` has one shape on every rank.

        On the CPU it goes round the ring, because after torch's own all_gather has timed out, gloo
        still waits in it, and the process can't exit.
        """
        if _is_on_nccl(x):
            gathered = [torch.empty_like(x) for _ in range(self.size)]
            with self._watching():
                work = dist.all_gather(gathered, x, self._group, async_op=True)
                work.wait(timedelta(seconds=self._seconds))
            return gathered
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

        # With a time limit, NCCL's wait blocks the host and polls. Without one it only orders the
        # streams, and the limit of the all_gather that ends the call catches a rank that is lost.
        limit = [] if _is_on_nccl(sent[0]) else [timedelta(seconds=self._seconds)]

        def finish() -> Sequence[Tensor]:
            with self._watching():
                while works:
                    works.pop().wait(*limit)
            transfers.clear()  # They kept what was sent alive.
            return received

        return finish

    @contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise self._give_up(
                f"a rank died, or didn't answer rank {self.rank} within {self._seconds:g} s "
                f"({error})"
            ) from error
