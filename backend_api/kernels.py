"""The kernel record: a fast way to run some of one op's calls."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from .calls import RECORDS, AttentionCall
from .errors import ArgumentError

FALLBACK = "fallback"


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """`run` and `check` take the op's record from `anyattn.backend_api.calls`.

    `features` names the record's optional fields that `run` honours; calls that use any other are
    declined for it. `check` sees the rest, and returns None to accept or a reason to decline.
    Kernels of different ops may share a name.
    """

    name: str
    op: str
    run: Callable[[Any], Any]
    features: Collection[str] = ()
    check: Callable[[Any], str | None] | None = None
    _unhandled: tuple[tuple[str, Callable[[Any], Any], object], ...] = field(
        init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        if self.name == FALLBACK:
            raise ArgumentError(f"name is {FALLBACK!r}, which is the generic code's; pick another")
        if self.op not in RECORDS:
            raise ArgumentError(f"op is {self.op!r}; kernels can serve {', '.join(RECORDS)}")
        record = RECORDS[self.op]
        inner = AttentionCall._field_defaults if "forward" in record._fields else {}
        defaults = {**inner, **record._field_defaults}
        if unknown := sorted(set(self.features) - set(defaults)):
            raise ArgumentError(f"features has {unknown}; those of {self.op} are {list(defaults)}")
        unhandled = tuple(
            (name, attrgetter(f"forward.{name}" if name in inner else name), default)
            for name, default in defaults.items()
            if name not in self.features
        )
        object.__setattr__(self, "_unhandled", unhandled)

    def declines(self, call: Any) -> str | None:
        """Why this kernel won't run `call`, or None if it will."""
        for feature, read, default in self._unhandled:
            value = read(call)
            if value is not None and (default is None or value != default):
                return f"does not handle {feature}"
        return None if self.check is None else self.check(call)


class Explanation(NamedTuple):
    """What would run a call, and why each kernel ahead of it declined."""

    kernel: str
    declined: Mapping[str, str]
