"""`GenericBackend`: primitives in, a whole backend out."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from operator import methodcaller
from typing import Any, ParamSpec, Self, TypeVar

from ..backend_api.calls import ATTENTION_VARIANTS
from ..backend_api.checks.values import describe
from ..backend_api.errors import ArgumentError, ArgumentTypeError
from ..backend_api.kernels import FALLBACK, Explanation, Kernel
from ..backend_api.primitives import Array, Primitives
from ..backend_api.protocols import OPS
from ..fallback.defaults import completed
from . import binders  # noqa: F401  (It enters the ops that can have kernels.)
from .compiled import Compiled
from .dispatch import Dispatcher, Explained, Explainer
from .invariance import ELEMENTWISE, EXACT
from .methods.activation import ActivationMethods
from .methods.arithmetic import ArithmeticMethods
from .methods.attention import AttentionMethods
from .methods.cache import CacheMethods
from .methods.layout import LayoutMethods
from .methods.module import ModuleMethods
from .methods.recurrent import RecurrentMethods
from .registry import get_backend, name_in_registry
from .stand_ins import peeked

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class GenericBackend(
    LayoutMethods[Array],
    ArithmeticMethods[Array],
    RecurrentMethods[Array],
    ModuleMethods[Array],
    ActivationMethods[Array],
    AttentionMethods[Array],
    CacheMethods[Array],
):
    """Implements `Backend`, whose protocols document the methods.

    To make an op faster, pass a kernel and leave the method alone: then checks and errors stay the
    same on every backend. An op's kernels are tried in the order given.

    A backend copies as itself, and pickles as the name that `get_backend` knows it by.
    """

    _made_by: tuple[Callable[[Any], Any], tuple[Any]] | None = None
    """Of a view: the call that made it, and the backend that it was made from."""

    def __init__(
        self,
        primitives: Primitives[Array],
        *,
        name: str,
        device: str = "cpu",
        kernels: Iterable[Kernel] = (),
        emulated: bool = False,
        details: Mapping[str, str] | None = None,
        invariant_primitives: bool = False,
    ) -> None:
        """Build a backend from its `primitives`.

        Args:
            name: what reports, logs and errors call the backend.
            device: a description of the device, for reports.
            kernels: the `Kernel` records of any ops.
            emulated: True for an emulator or a software GPU adapter.
            details: facts for `anyattn info` to print.
            invariant_primitives: True if an elementwise primitive's result never depends on where
                in an array an element lies. The view `invariant` may then use them.

        Raises:
            ArgumentTypeError: an entry of `kernels` isn't a `Kernel`.
            ArgumentError: two kernels of one op have the same name.
        """
        self.name, self.device, self.emulated = name, device, emulated
        self.details: Mapping[str, str] = dict(details or {})
        self._p = completed(primitives)
        self.dtypes = frozenset(self._p.dtypes)
        self._dispatcher = Dispatcher(name, self._p, _by_op(kernels))
        self._call = self._dispatcher.call
        self._invariant_ops = EXACT | ELEMENTWISE if invariant_primitives else EXACT

    def __repr__(self) -> str:
        return f"<anyattn backend {self.name} on {self.device}>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self._made_by is not None:
            return self._made_by
        return get_backend, (name_in_registry(lambda backend: backend is self),)

    def owns(self, x: object) -> bool:
        return self._p.owns(peeked(x))

    def kernels(self, op: str) -> tuple[str, ...]:
        served = "attention" if _known(op) in ATTENTION_VARIANTS else op
        return tuple(kernel.name for kernel in self._dispatcher.kernels.get(served, ()))

    def explain(self, op: str, /, *args: Any, **kwargs: Any) -> Explanation:
        own = self._dispatcher
        explainer = Explainer(self.name, self._p, own.kernels, invariant=own.invariant)
        probe = self._view(explainer, "explain")
        try:
            getattr(probe, _known(op))(*args, **kwargs)
        except Explained as stop:
            return stop.explanation
        return Explanation(FALLBACK, {})  # An op such as `shape`, which has nothing to dispatch.

    def using(self, kernel: str) -> Self:
        by_op = self._dispatcher.kernels
        names = [
            *dict.fromkeys(each.name for listed in by_op.values() for each in listed),
            FALLBACK,
        ]
        if kernel not in names:
            raise ArgumentError(f"kernel is {kernel!r}; {self.name} has {', '.join(names)}")
        only = {op: tuple(k for k in listed if k.name == kernel) for op, listed in by_op.items()}
        return self._view(replace(self._dispatcher, kernels=only, strict=True), "using", kernel)

    def as_strict(self) -> Self:
        return self._view(replace(self._dispatcher, strict=True), "as_strict")

    def invariant(self) -> Self:
        return self._view(replace(self._dispatcher, invariant=self._invariant_ops), "invariant")

    def with_kernels(self, *kernels: Kernel) -> Self:
        own = (kernel for listed in self._dispatcher.kernels.values() for kernel in listed)
        dispatcher = replace(self._dispatcher, kernels=_by_op([*kernels, *own]))
        return self._view(dispatcher, "with_kernels", *kernels)

    def compile(self, function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        if not callable(function):
            raise ArgumentTypeError(f"function is {describe(function)}; it must be callable")
        return Compiled(self, self._p, function)

    def _view(self, dispatcher: Dispatcher, method: str, *args: Any) -> Self:
        view = object.__new__(type(self))
        vars(view).update(vars(self))
        view._dispatcher, view._made_by = dispatcher, (methodcaller(method, *args), (self,))
        view._call = dispatcher.call
        return view


def _by_op(kernels: Iterable[Kernel]) -> dict[str, tuple[Kernel, ...]]:
    by_op: dict[str, tuple[Kernel, ...]] = {}
    for kernel in kernels:
        if not hasattr(kernel, "declines"):
            raise ArgumentTypeError(f"kernels has a {type(kernel).__name__}; each must be a Kernel")
        earlier = by_op.get(kernel.op, ())
        if any(other.name == kernel.name for other in earlier):
            raise ArgumentError(f"kernels has {kernel.name!r} twice for {kernel.op}; rename one")
        by_op[kernel.op] = (*earlier, kernel)
    return by_op


def _known(op: str) -> str:
    if op not in OPS:
        raise ArgumentError(f"op is {op!r}; it must be one of {', '.join(OPS)}")
    return op
