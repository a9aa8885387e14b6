"""Between torch tensors and the backend of their device, with no copy."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any, Literal, NoReturn

import numpy as np
import torch
from torch import Tensor

from ..backend_api import ArgumentError, ArgumentTypeError, Backend
from ..runtime import prepared
from ..runtime.backend import GenericBackend
from ..runtime.outputs import output_allocator
from ..runtime.registry import backend_instance, get_backend
from ..runtime.threads import framework_threads
from .memory import check_storage, on_host

PLAIN_SETTINGS = frozenset({bool, int, float, type(None)})
_MOST_SIGNATURES = 256
_UNPREPARED = None, False
# `os.environ.get` takes over a microsecond to find that a variable isn't set.
_ENVIRONMENT, _VARIABLE = vars(os.environ)["_data"], os.environ.encodekey("ANYATTN_BACKEND")

Layout = Literal["like_q", "by_token"] | None
"""How an output `[B, H, L, Dv]` lies in memory: as q does, as `[B, L, H, Dv]`, or contiguously."""


def new_output(q: Tensor, v: Tensor, layout: Layout) -> Tensor:
    if layout == "like_q":
        return torch.empty_like(q)
    if layout is None or q.ndim != 4:
        return q.new_empty((*q.shape[:3], v.shape[-1]))
    (batch, heads, queries, width), dim = q.shape, v.shape[-1]
    strides = queries * heads * dim, dim, heads * dim, 1
    if type(q) is Tensor and width == dim and q.stride() == strides and q.numel():
        return torch.empty_like(q)  # It is quicker.
    return q.new_empty_strided((batch, heads, queries, dim), strides)


def _signature(be: object, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> object:
    """Of a call that the kernel may be handed directly, since NumPy's views take microseconds."""
    if type(be) is not GenericBackend or q.is_neg() or k.is_neg() or v.is_neg():
        return None
    operands = be, q.shape, k.shape, v.shape, q.dtype, k.dtype, v.dtype
    if not options:
        return operands
    kinds = (*map(type, options.values()),)
    return (operands, kinds, *options.items()) if PLAIN_SETTINGS.issuperset(kinds) else None


def _is_built_in(setting: str) -> bool:
    """Each of these is a device's own backend or takes no tensor, so none need be started."""
    name = setting.strip().lower().partition(":")[0].removesuffix("-emulated")
    return name in ("", "cpu", "cuda", "metal", "webgpu")


class Bridge:
    def __init__(self, device: torch.device) -> None:
        if device.type not in ("cpu", "cuda"):
            raise ArgumentTypeError(f"the tensors are on {device}; they must be on cpu or cuda")
        self.device, self._is_cpu = device, device.type == "cpu"
        self._name = (
            device.type,
            None if self._is_cpu or device.index is None else str(device.index),
        )
        self._prepared: dict[object, tuple[prepared.Attend | None, bool]] = {}
        """By signature: the kernel's function, and whether q and v have one head size."""

    def __reduce__(self) -> tuple[Any, ...]:
        return bridge_for, (self.device,)

    @property
    def be(self) -> Backend[Any]:
        """The plug-in that `ANYATTN_BACKEND` names, if it takes our arrays, or the device's own.

        It is looked up each time, since users may set the variable or register a backend anew.
        """
        if (setting := _ENVIRONMENT.get(_VARIABLE)) and not _is_built_in(os.fsdecode(setting)):
            named = get_backend()
            if named.owns(self.array(torch.empty(0, device=self.device))):
                return named
        return backend_instance(*self._name)

    def array(self, x: Tensor | None) -> Any:
        if x is None:
            return None
        if self._is_cpu and x.is_cpu:
            return on_host(x)
        if x.device != self.device:
            raise ArgumentError(f"one tensor is on {self.device} and one on {x.device}; move one")
        check_storage(x)
        return x.detach()

    def integers(self, x: Any) -> Any:
        """Lengths, offsets and ranges, which may be on the host whatever the device."""
        if isinstance(x, Tensor):
            return on_host(x) if x.is_cpu else self.array(x)
        return [self.integers(each) for each in x] if type(x) in (tuple, list) else x

    def tensor(self, x: Any) -> Tensor:
        if not self._is_cpu:
            return x.contiguous()
        if not x.flags.carray:
            x = np.array(x, order="C")
        if x.dtype.kind == "V":
            return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(x)

    def run(self, op: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Call a method of the backend, on as many threads as torch uses."""
        token = framework_threads.set(torch.get_num_threads())
        try:
            return op(*args, **options)
        finally:
            framework_threads.reset(token)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], layout: Layout
    ) -> Any:
        """The output, or `(out, lse)`. The options are already the backend's."""
        be = self.be
        signature = _signature(be, q, k, v, options) if self._is_cpu else None
        token = framework_threads.set(torch.get_num_threads())
        try:
            attend, has_one_width = self._prepared.get(signature, _UNPREPARED)
            if attend:
                for x in (q, k, v):
                    check_storage(x)
                # This takes half the time of any call that is given a shape.
                is_like_q = has_one_width and layout is None and q.is_contiguous()
                out = torch.empty_like(q) if is_like_q else new_output(q, v, layout)
                try:
                    return attend(q, k, v, out)
                except ValueError:  # As for a tensor on another device. The checks will say so.
                    pass
            operands = self.array(q), self.array(k), self.array(v)
            # An output that NumPy allocated could never be resized.
            if (layout is not None or self._is_cpu) and q.ndim == v.ndim == 4:
                result = self._into(new_output(q, v, layout), operands, options)
            elif type(result := be.attention(*operands, **options)) is tuple:
                result = tuple(map(self.tensor, result))
            else:
                result = self.tensor(result)
        finally:
            framework_threads.reset(token)
        if signature is not None and signature not in self._prepared:
            if len(self._prepared) >= _MOST_SIGNATURES:
                self._prepared.clear()
            attend = prepared.for_tensors(be, *operands, options)
            self._prepared[signature] = attend, q.shape[3] == v.shape[3]
        return result

    def _into(self, out: Tensor, operands: tuple[Any, ...], options: dict[str, Any]) -> Any:
        target = self.array(out)
        unused = [target] if self._is_cpu and out.stride(-1) == 1 else []

        def allocate(shape: tuple[int, ...], dtype: Any) -> Any:
            """The fallback may make several calls, on parts of the whole."""
            return unused.pop() if unused and shape == target.shape else np.empty(shape, dtype)

        token = output_allocator.set(allocate)
        try:
            result = self.be.attention(*operands, **options)
        finally:
            output_allocator.reset(token)
        found, lse = result if type(result) is tuple else (result, None)
        if not self._is_cpu and found.stride() == out.stride():
            out = found
        elif found is not target:
            target[...] = found
        return out if lse is None else (out, self.tensor(lse))


@cache
def bridge_for(device: torch.device) -> Bridge:
    return Bridge(device)


class Underivable(torch.autograd.Function):  # type: ignore[misc]
    """`apply(why, work, *args)` is `work(*args)`, but differentiating it raises `why`.

    Left to itself, autograd would take the result for a constant.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(why: str, work: Callable[..., Any], *args: Any) -> Any:
        return work(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.why = inputs[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise ArgumentError(ctx.why)

    jvp = backward
