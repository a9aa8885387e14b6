"""Holds the op under test to one kernel, so that a decline hides as little as it can."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from ..backend_api import Backend, KernelDeclinedError
from ..backend_api.calls import ATTENTION_VARIANTS
from ..backend_api.kernels import FALLBACK
from ..backend_api.ops import KERNEL_OPS

_HAS_KERNELS = {*KERNEL_OPS, *ATTENTION_VARIANTS}
_SCRIPTED = "update_cache", "cache_attention"
"""Their cases mix prefill and decode, of which a kernel may take only the later steps."""
_TAKES_QKV = "attention", "flash_attention_fp8", "attention_vjp", "attention_jvp"


class CallSizes(NamedTuple):
    """Of an attention call that a kernel ran. `group` is the query heads for each KV head."""

    head_dim: int
    value_dim: int
    group: int
    queries: int
    keys: int


class Pinned:
    """Stands for a backend during one run, and notes what the kernel took and declined.

    Other ops run as under `using(kernel)`, but fall back where that would raise. Only the `Backend`
    protocol is used, so a backend need not be a `GenericBackend`.
    """

    def __init__(self, be: Backend[Any], op: str, kernel: str, may_fall_back: bool = True) -> None:
        self._be, self._view, self._op = be, be.using(kernel), op
        self._is_scripted = may_fall_back and op in _SCRIPTED
        self._cache_heads = 0
        self.taken = False
        """Whether the kernel answered a call of the op under test."""
        self.raised = False
        """Whether such a call raised anything but a decline."""
        self.taken_without_lse = False
        self.decline: str | None = None
        self.sizes: set[CallSizes] = set()

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._view, name)
        if name in _HAS_KERNELS:
            member = partial(self._tested if name == self._op else self._other, name)
        elif name == "cache_step":
            member = partial(_PinnedStep, self)
        setattr(self, name, member)
        return member

    def _on_fallback(self, op: str, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._be.using(FALLBACK), op)(*args, **kwargs)

    def _other(self, op: str, /, *args: Any, **kwargs: Any) -> Any:
        try:
            result = getattr(self._view, op)(*args, **kwargs)
        except KernelDeclinedError:
            result = self._on_fallback(op, *args, **kwargs)
        if op == "update_cache":  # A cache doesn't say how many heads it has.
            self._cache_heads = self._view.shape(_argument(args, kwargs, 1, "key"))[1]
        return result

    def _tested(self, op: str, /, *args: Any, **kwargs: Any) -> Any:
        on_kernel = partial(getattr(self._view, op), *args, **kwargs)
        on_fallback = partial(self._on_fallback, op, *args, **kwargs)
        try:
            result = (
                self._with_lse(on_kernel, on_fallback) if kwargs.get("return_lse") else on_kernel()
            )
        except KernelDeclinedError as error:
            self.decline = self.decline or str(error)
            if not self.taken and not self._is_scripted:
                raise
            return on_fallback()
        except BaseException:
            self.raised = True
            raise
        self.taken = True
        self._note_sizes(partial(_argument, args, kwargs), result)
        return result

    def _with_lse(self, on_kernel: Callable[..., Any], on_fallback: Callable[[], Any]) -> Any:
        with suppress(KernelDeclinedError):
            return on_kernel()
        out = on_kernel(return_lse=False)
        self.taken_without_lse = True
        return out, on_fallback()[1]

    def _note_sizes(self, argument: Callable[[int, str], Any], result: Any) -> None:
        shape = self._view.shape
        if self._op in _TAKES_QKV:
            _, kv_heads, keys, value_dim = shape(argument(2, "v"))
        elif self._op == "cache_attention":
            kv_heads, keys = self._cache_heads, self._view.cache_length(argument(1, "cache"))
            value_dim = shape(result[0] if isinstance(result, tuple) else result)[-1]
        else:
            return
        _, q_heads, queries, head_dim = shape(argument(0, "q"))
        if kv_heads:
            self.sizes.add(CallSizes(head_dim, value_dim, q_heads // kv_heads, queries, keys))


class _PinnedStep:
    """A step on the kernel. If that declines a layer, the step starts again on the fallback."""

    def __init__(self, pinned: Pinned, caches: Any, counts: Any) -> None:
        self._pinned, self._arguments = pinned, (caches, counts)
        self._step = pinned._view.cache_step(caches, counts)
        self._on_kernel = True
        self._calls: list[tuple[str, tuple[Any, ...], dict[str, Any]]] = []
        self.positions, self.cu_seqlens = self._step.positions, self._step.cu_seqlens

    def __enter__(self) -> "_PinnedStep":
        self._step.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._step.__exit__(*error)

    def __getattr__(self, name: str) -> Any:
        return partial(self._call, name)

    def _call(self, name: str, /, *operands: Any, **options: Any) -> Any:
        pinned = self._pinned
        is_tested = pinned._op in (_SCRIPTED if name == "attention" else (name,))
        try:
            result = getattr(self._step, name)(*operands, **options)
        except KernelDeclinedError as error:
            if is_tested:
                pinned.decline = pinned.decline or str(error)
            self._restart(error)
            return getattr(self._step, name)(*operands, **options)
        except BaseException:
            pinned.raised |= self._on_kernel
            raise
        self._calls.append((name, operands, options))
        pinned.taken |= self._on_kernel and is_tested
        return result

    def _restart(self, error: KernelDeclinedError) -> None:
        pinned = self._pinned
        self._step.__exit__(type(error), error, None)
        self._step = pinned._be.using(FALLBACK).cache_step(*self._arguments).__enter__()
        self._on_kernel = False
        for name, operands, options in self._calls:
            getattr(self._step, name)(*operands, **options)


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any], index: int, name: str) -> Any:
    return args[index] if index < len(args) else kwargs[name]
