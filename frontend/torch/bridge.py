"""Between torch tensors and the backend of their device, with no copy."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from ..backend_api import ArgumentError, ArgumentTypeError, Backend
from ..runtime.outputs import output_allocator
from ..runtime.registry import backend_instance, get_backend
from ..runtime.threads import framework_threads
from . import direct
from .layouts import Layout, new_output
from .memory import check_storage, on_host

# `os.environ.get` takes over a microsecond to find that a variable isn't set.
_ENVIRONMENT, _VARIABLE = vars(os.environ)["_data"], os.environ.encodekey("ANYATTN_BACKEND")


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
        if self._is_cpu and (out := direct.with_options(be, q, k, v, options, layout)) is not None:
            return out
        operands = self.array(q), self.array(k), self.array(v)
        # An output that NumPy allocated could never be resized.
        if (layout is not None or self._is_cpu) and q.ndim == v.ndim == 4:
            return self._into(new_output(q, v, layout), be, operands, options)
        result = self.run(be.attention, *operands, **options)
        return tuple(map(self.tensor, result)) if type(result) is tuple else self.tensor(result)

    def _into(
        self, out: Tensor, be: Any, operands: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        target = self.array(out)
        unused = [target] if self._is_cpu and out.stride(-1) == 1 else []

        def allocate(shape: tuple[int, ...], dtype: Any) -> Any:
            """The fallback may make several calls, on parts of the whole."""
            return unused.pop() if unused and shape == target.shape else np.empty(shape, dtype)

        token = output_allocator.set(allocate)
        try:
            result = self.run(be.attention, *operands, **options)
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


CPU = bridge_for(torch.device("cpu"))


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
