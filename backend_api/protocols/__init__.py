"""What a backend does: five protocols, and `Backend`, which joins them.

No op changes its inputs, the cache ops' cache aside, and an op that raises has changed nothing.
"""

from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, Protocol, Self, TypeVar

from ..kernels import Explanation, Kernel
from ..primitives import Array
from .activation import ActivationOps
from .attention import AttentionOps
from .cache import KVCache, KVCacheOps
from .module import ModuleOps
from .tensor import TensorOps

__all__ = [
    "ActivationOps",
    "AttentionOps",
    "Backend",
    "KVCache",
    "KVCacheOps",
    "ModuleOps",
    "TensorOps",
]

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Backend(
    TensorOps[Array],
    ModuleOps[Array],
    ActivationOps[Array],
    AttentionOps[Array],
    KVCacheOps[Array],
    Protocol[Array],
):
    """All the ops on one device, with a say in which kernel runs them."""

    name: str
    device: str
    dtypes: frozenset[str]
    emulated: bool
    """True of an emulator or a software GPU adapter, which selection never picks by itself."""
    details: Mapping[str, str]
    """Facts for `anyattn info` to print."""

    def owns(self, x: object) -> bool:
        """Whether ops take `x` as it is."""

    def kernels(self, op: str) -> tuple[str, ...]:
        """The names of the kernels of `op`, in the order tried. The fallback isn't among them.

        Raises:
            ArgumentError: there is no op of that name.
        """

    def explain(self, op: str, /, *args: Any, **kwargs: Any) -> Explanation:
        """Check a call of `op` with these arguments, and say what would run it, without running it.

        The result's `kernel` is a name, and its `declined` maps each earlier kernel to its reason.
        A call that is wrong raises what the op would raise.

        Raises:
            ArgumentError: there is no op of that name.
        """

    def using(self, kernel: str) -> Self:
        """A view of this backend that has only the named `kernel`, or none for "fallback".

        On the view, a call that the kernel declines raises `KernelDeclinedError`. Ops that the
        kernel doesn't serve run on the fallback.

        Raises:
            ArgumentError: the backend has no kernel of that name.
        """

    def as_strict(self) -> Self:
        """A view that raises when all of an op's kernels decline, instead of falling back."""

    def invariant(self) -> Self:
        """A view in which a token's result depends only on its own inputs, bit for bit.

        It doesn't depend on the other rows, on whether the token came by prefill, in a chunk or by
        decode, on pages against contiguous keys, or on threads. That holds on one machine and
        build, and with a codec only for the other rows and the threads. A call for which the
        backend can't promise this raises `KernelDeclinedError`.
        """

    def with_kernels(self, *kernels: Kernel) -> Self:
        """A view of this backend that tries these `kernels` first. This backend is unchanged.

        Raises:
            ArgumentTypeError: an argument isn't a `Kernel`.
            ArgumentError: an op would have two kernels of the same name.
        """

    def compile(self, function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        """A `function` of backend ops that is traced once for each signature, and then replayed.

        It takes arrays, NumPy integer arrays, cache steps and constants, also in tuples, lists and
        dicts, and returns arrays. A replay gives the function's bits without running its Python.
        Lengths, positions and pages are data, and arrays that it closes over are read in place.

        Raises:
            ArgumentError: while tracing, the function reads an argument's data other than by an
                op, touches a cache, uses a step that isn't an argument, or gives it a mask.
            ArgumentTypeError: an argument or a result is of another kind.
        """


OPS = tuple(
    dict.fromkeys(
        name
        for protocol in (TensorOps, ModuleOps, ActivationOps, AttentionOps, KVCacheOps)
        for name in vars(protocol)
        if not name.startswith("_")
    )
)
"""The name of every op."""
