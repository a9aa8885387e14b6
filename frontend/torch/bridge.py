"""Between torch tensors and the backend of their device, with no copy."""

from collections.abc import Callable
from functools import cache
from typing import Any, Literal, NoReturn

import numpy as np
import torch
from torch import Tensor

from ..backend_api import ArgumentError, ArgumentTypeError, Backend
from ..backend_api.dtypes import numpy_dtype
from ..runtime.outputs import output_allocator
from ..runtime.registry import backend_instance
from ..runtime.threads import framework_threads

_BFLOAT16 = numpy_dtype("bfloat16")

Layout = Literal["like_q", "by_token"] | None
"""How an output `[B, H, L, Dv]` lies in memory: as q does, as `[B, L, H, Dv]`, or contiguously."""


def new_output(q: Tensor, v: Tensor, layout: Layout) -> Tensor:
    if layout == "like_q":
        return torch.empty_like(q)
    if layout is None or q.ndim != 4:
        return q.new_empty((*q.shape[:3], v.shape[-1]))
    (batch, heads, queries, _), dim = q.shape, v.shape[-1]
    strides = queries * heads * dim, dim, heads * dim, 1
    return q.new_empty_strided((batch, heads, queries, dim), strides)


class Bridge:
    def __init__(self, device: torch.device) -> None:
        if device.type not in ("cpu", "cuda"):
            raise ArgumentTypeError(f"the tensors are on {device}; they must be on cpu or cuda")
        self.device, self._is_cpu = device, device.type == "cpu"
        self._name = (
            device.type,
            None if self._is_cpu or device.index is None else str(device.index),
        )

    @property
    def be(self) -> Backend[Any]:
        """Looked up each time, since users may register another backend under its name."""
        return backend_instance(*self._name)

    def array(self, x: Tensor | None) -> Any:
        if x is None:
            return None
        if self._is_cpu and x.is_cpu:
            return on_host(x)
        if x.device != self.device:
            raise ArgumentError(f"one tensor is on {self.device} and one on {x.device}; move one")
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
        try:  # The usual case, written out: small calls feel each Python frame.
            is_usual = self._is_cpu and q.dtype is not torch.bfloat16
            operands = (q.numpy(), k.numpy(), v.numpy()) if is_usual else None
        except (TypeError, RuntimeError):
            operands = None
        operands = operands or (self.array(q), self.array(k), self.array(v))
        token = framework_threads.set(torch.get_num_threads())
        try:
            if layout is not None:
                return self._into(new_output(q, v, layout), operands, options)
            result = backend_instance(*self._name).attention(*operands, **options)
        finally:
            framework_threads.reset(token)
        return tuple(map(self.tensor, result)) if type(result) is tuple else self.tensor(result)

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


bridge_for = cache(Bridge)


def on_host(x: Tensor) -> Any:
    if x.requires_grad or x.is_neg():
        x = x.detach().resolve_neg()
    if x.dtype is torch.bfloat16:
        return x.view(torch.int16).numpy().view(_BFLOAT16)
    return x.numpy()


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
