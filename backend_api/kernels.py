"""The kernel record: a fast way to run some of one op's calls."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NotRequired,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from . import calls
from .codes import CODECS, CodecName, sides_of
from .errors import ArgumentError
from .ops import KERNEL_OPS

FALLBACK = "fallback"
INVARIANT = "invariant"


def _codec_read(call: calls.AttentionCall) -> CodecName | None:
    return None if call.codes is None else call.codes.codec


_CODEC_OF: dict[str, Callable[[Any], CodecName | None]] = {
    "cache_attention": _codec_read,
    "attention_mass": _codec_read,
    "update_cache": attrgetter("codec"),
}


_Call = TypeVar("_Call")


class _For(TypedDict, Generic[_Call]):
    """The other arguments of a kernel whose op has the record `_Call`."""

    name: str
    run: NotRequired[Callable[[_Call], Any]]
    bind: NotRequired[Callable[[_Call], Callable[[_Call], Any] | str]]
    features: NotRequired[Collection[str]]
    check: NotRequired[Callable[[_Call], str | None] | None]
    codecs: NotRequired[Collection[CodecName]]
    trusted: NotRequired[bool]


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """`run`, `bind` and `check` take the op's record from `anyattn.backend_api.calls`.

    `features` names the record's optional fields that `run` honours; calls that use any other are
    declined for it. `check` sees the rest, and returns None to accept or a reason to decline.
    `codecs` names the formats of quantised caches that the feature `codes` or `codec` covers.
    A pair for K and V is a format of its own, and `codes.EVERY_CODEC` has them all.
    Kernels of different ops may share a name. The feature "invariant", which every op has, promises
    that a token's result depends only on its own inputs in the view of that name.

    `bind` may be given in place of `run`, to do work once for many calls. It returns a reason to
    decline, or a function like `run` for records that differ only in their arrays' contents and
    strides, their `key_centers`, their `seed` and the numbers of their `mods`. That function must
    keep no array of the record.

    The shapes and dtypes of a kernel's results are checked on every call, unless it is `trusted`.
    """

    name: str
    op: str
    run: Callable[[Any], Any] | None = None
    bind: Callable[[Any], Callable[[Any], Any] | str] | None = None
    features: Collection[str] = ()
    check: Callable[[Any], str | None] | None = None
    codecs: Collection[CodecName] = ("fp8", "int8")  # Any other must be asked for.
    trusted: bool = False
    _unhandled: tuple[tuple[str, Callable[[Any], Any], object], ...] = field(
        init=False, repr=False, compare=False
    )
    _codec_of: Callable[[Any], CodecName | None] | None = field(
        init=False, repr=False, compare=False
    )

    if TYPE_CHECKING:  # So that `run` and `check` must take their own op's record.

        @overload
        def __init__(
            self,
            *,
            op: Literal["attention", "cache_attention", "flash_attention_fp8", "attention_mass"],
            **rest: Unpack[_For[calls.AttentionCall]],
        ) -> None: ...
        @overload
        def __init__(
            self, *, op: Literal["attention_vjp"], **rest: Unpack[_For[calls.AttentionVjpCall]]
        ) -> None: ...
        @overload
        def __init__(
            self, *, op: Literal["attention_jvp"], **rest: Unpack[_For[calls.AttentionJvpCall]]
        ) -> None: ...
        @overload
        def __init__(
            self, *, op: Literal["update_cache"], **rest: Unpack[_For[calls.CacheWriteCall]]
        ) -> None: ...
        @overload
        def __init__(
            self,
            *,
            op: Literal["softmax_scaled_masked"],
            **rest: Unpack[_For[calls.MaskedSoftmaxCall]],
        ) -> None: ...
        @overload
        def __init__(
            self, *, op: Literal["merge_attention"], **rest: Unpack[_For[calls.MergeCall]]
        ) -> None: ...
        @overload
        def __init__(
            self,
            *,
            op: Literal["attention_reshape"],
            **rest: Unpack[_For[calls.AttentionReshapeCall]],
        ) -> None: ...
        @overload
        def __init__(
            self,
            *,
            op: Literal["argmax", "softmax", "log_softmax"],
            **rest: Unpack[_For[calls.AxisCall]],
        ) -> None: ...
        @overload
        def __init__(
            self, *, op: Literal["topk"], **rest: Unpack[_For[calls.TopkCall]]
        ) -> None: ...
        @overload
        def __init__(
            self, *, op: Literal["linear"], **rest: Unpack[_For[calls.LinearCall]]
        ) -> None: ...
        @overload
        def __init__(
            self, *, op: Literal["conv2d"], **rest: Unpack[_For[calls.ConvCall]]
        ) -> None: ...
        @overload
        def __init__(
            self, *, op: Literal["max_pool2d", "avg_pool2d"], **rest: Unpack[_For[calls.PoolCall]]
        ) -> None: ...
        @overload
        def __init__(
            self, *, op: Literal["batch_norm"], **rest: Unpack[_For[calls.BatchNormCall]]
        ) -> None: ...
        @overload
        def __init__(
            self, *, op: Literal["layer_norm", "rms_norm"], **rest: Unpack[_For[calls.NormCall]]
        ) -> None: ...
        @overload
        def __init__(
            self, *, op: Literal["rope"], **rest: Unpack[_For[calls.RopeCall]]
        ) -> None: ...
        @overload
        def __init__(
            self,
            *,
            op: Literal["relu", "sigmoid", "silu", "mish"],
            **rest: Unpack[_For[calls.ElementwiseCall]],
        ) -> None: ...
        @overload
        def __init__(
            self,
            *,
            op: Literal["leaky_relu", "softplus", "elu"],
            **rest: Unpack[_For[calls.ParametricCall]],
        ) -> None: ...
        @overload
        def __init__(
            self, *, op: Literal["gelu"], **rest: Unpack[_For[calls.GeluCall]]
        ) -> None: ...
        @overload
        def __init__(
            self, *, op: Literal["gated_delta_rule"], **rest: Unpack[_For[calls.DeltaCall]]
        ) -> None: ...
        @overload
        def __init__(
            self, *, op: Literal["gated_delta_rule_vjp"], **rest: Unpack[_For[calls.DeltaVjpCall]]
        ) -> None: ...
        @overload
        def __init__(
            self, *, op: Literal["causal_conv1d"], **rest: Unpack[_For[calls.CausalConvCall]]
        ) -> None: ...
        @overload
        def __init__(
            self, *, op: Literal["causal_conv1d_vjp"], **rest: Unpack[_For[calls.CausalConvVjpCall]]
        ) -> None: ...
        def __init__(self, **fields: Any) -> None: ...

    def __post_init__(self) -> None:
        if self.name == FALLBACK:
            raise ArgumentError(f"name is {FALLBACK!r}, which is the generic code's; pick another")
        if self.op not in KERNEL_OPS:
            raise ArgumentError(f"op is {self.op!r}; kernels can serve {', '.join(KERNEL_OPS)}")
        if (self.run is None) == (self.bind is None):
            raise ArgumentError("a kernel takes either run or bind; give exactly one")
        record = KERNEL_OPS[self.op].record
        forward = record.__annotations__.get("forward")
        inner = {} if forward is None else forward._field_defaults
        defaults = {**inner, **record._field_defaults}
        if unknown := sorted(set(self.features) - {*defaults, INVARIANT}):
            raise ArgumentError(f"features has {unknown}; those of {self.op} are {list(defaults)}")
        if unknown := sorted({x for own in self.codecs for x in sides_of(own)} - set(CODECS)):
            raise ArgumentError(f"codecs has {unknown}; there are only {list(CODECS)}")
        unhandled = tuple(
            (name, attrgetter(f"forward.{name}" if name in inner else name), default)
            for name, default in defaults.items()
            if name not in self.features
        )
        object.__setattr__(self, "_unhandled", unhandled)
        object.__setattr__(self, "_codec_of", _CODEC_OF.get(self.op))

    def lacks(self, call: Any) -> str | None:
        """Names a feature or a codec of `call` that this kernel doesn't list, if there is one."""
        for feature, read, default in self._unhandled:
            value = read(call)
            if value is not None and (default is None or value != default):
                return f"does not handle {feature}"
        if self._codec_of and (codec := self._codec_of(call)) and codec not in self.codecs:
            return f"does not handle the codec {codec}"
        return None

    def bound_to(self, call: Any) -> Callable[[Any], Any] | str:
        return self.run or self.bind(call)  # type: ignore[misc]

    def declines(self, call: Any) -> str | None:
        """Why this kernel won't run `call`, or None if it will."""
        reason = self.lacks(call)
        if reason is None and self.check is not None:
            reason = self.check(call)
        if reason is None and isinstance(run := self.bound_to(call), str):
            return run
        return reason


class Explanation(NamedTuple):
    """What would run a call, and why each kernel ahead of it declined."""

    kernel: str
    declined: Mapping[str, str]
