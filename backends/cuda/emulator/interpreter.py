"""Runs a kernel in Triton's interpreter, though `TRITON_INTERPRET` is not set.

That variable would turn every kernel in the process into an interpreted one. The interpreter works
by patching `triton.language`, so here all patches last for one launch, and launches take turns.
"""

import contextlib
import functools
import itertools
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

from ....runtime.interrupts import interrupts_deferred
from ..kernels import scores
from . import arithmetic, shortcuts

_lock = threading.Lock()
_builder = arithmetic.Builder()
_semantic = TritonSemantic(_builder)
_STAND_INS = {scores.tanh.fn: arithmetic.tanh, tl.max.fn: arithmetic.maximum}


@functools.cache
def _interpreted(function: Any) -> Callable[..., Any]:
    if function in _STAND_INS:
        return _STAND_INS[function]
    # Rewriting adds to a function's globals, so it is given a copy.
    private = types.FunctionType(function.__code__, dict(function.__globals__))
    rewritten: Callable[..., Any] = interpreter.FunctionRewriter(private).rewrite_ast()
    return rewritten


def _call(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    return _interpreted(kernel.fn)(*args, **kwargs)


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    ours = {
        "interpreter_builder": _builder,
        "interpreter_semantic": _semantic,
        "_get_np_dtype": arithmetic.storage_dtype,
    }
    with (
        _lock,
        np.errstate(all="ignore"),
        patch.dict(vars(interpreter), ours),
        patch.object(triton.JITFunction, "__call__", _call),
    ):
        # It patches the modules that a kernel can see. Triton's own functions see `core`.
        language = interpreter._patch_lang(types.SimpleNamespace(__globals__={0: tl, 1: tl.core}))
        try:
            tl.tensor.__index__ = lambda x: x.handle.data.item()  # Triton 3.6's fails on NumPy 2.4.
            shortcuts.install(language)
            yield
        finally:
            language.restore()


def _argument(x: Any, extents: list[range]) -> Any:
    """`x` as a kernel sees it. Each tensor's addresses are added to `extents`."""
    if isinstance(x, tuple):
        return x._make(_argument(field, extents) for field in x)  # type: ignore[attr-defined]
    if isinstance(x, float):
        return tl.tensor(_builder.get_fp32(x), tl.float32)
    tensor = x.base if isinstance(x, TensorDescriptor) else x
    if isinstance(tensor, torch.Tensor) and tensor.numel():
        last = sum(
            (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        extents.append(range(tensor.data_ptr(), tensor.data_ptr() + last * tensor.itemsize + 1))
    return interpreter._implicit_cvt(x)


def run(kernel: Any, grid: tuple[int, ...], args: Sequence[Any]) -> None:
    grid = (*grid, 1, 1)[:3]
    # Within a program, NumPy may turn an interrupt into a TypeError. Amid the patching, one would
    # leave Triton patched.
    with interrupts_deferred() as deliver_interrupt, _interpreting():
        extents: list[range] = []
        given = [
            x if parameter.is_constexpr else _argument(x, extents)
            for parameter, x in zip(kernel.params, args, strict=True)
        ]
        _builder.extents = extents
        _builder.set_grid_dim(*grid)
        for program in itertools.product(*map(range, grid)):
            deliver_interrupt()
            _builder.set_grid_idx(*program)
            kernel(*given)
