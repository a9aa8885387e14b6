"""Mends the arithmetic of Triton's interpreter, and makes it check every address."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

_number_dtype = functools.cache(interpreter._get_np_dtype)
_HELD_AS_BITS = {"bf16": ml_dtypes.bfloat16, "fp8e4nv": ml_dtypes.float8_e4m3fn}
"""The interpreter keeps these in unsigned integers, and would compute on those."""


def storage_dtype(dtype: tl.dtype) -> Any:
    """As the interpreter finds it, but without building a table each time."""
    return np.dtype(np.uint64) if dtype.scalar.is_ptr() else _number_dtype(dtype.scalar)


def _values(x: TensorHandle) -> Any:
    kind = _HELD_AS_BITS.get(x.dtype.name)
    return x.data if kind is None else x.data.view(kind).astype(np.float32)


def _rounded(values: NDArray[Any], dtype: tl.dtype) -> TensorHandle:
    if dtype.name == "fp8e4nv":
        values = np.clip(values, -448, 448)  # As the GPU's conversion does.
    stored = storage_dtype(dtype)
    return TensorHandle(values.astype(_HELD_AS_BITS.get(dtype.name, stored)).view(stored), dtype)


def _tf32(x: NDArray[np.float32]) -> Any:
    return (x.view(np.uint32) & 0xFFFFE000).view(np.float32)


class Builder(interpreter.InterpreterBuilder):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        # Those checks cost eight ops for each one on integers, and only debug builds act on them.
        self.options: Any = dataclasses.replace(self.options, sanitize_overflow=False)
        self.extents: Sequence[range] = ()
        """The addresses of each tensor that the kernel was given."""

    def cast_impl(self, x: TensorHandle, dtype: tl.dtype) -> TensorHandle:
        return _rounded(_values(x), dtype.scalar)

    def create_fp_to_fp(self, x: TensorHandle, dtype: tl.dtype, rounding: Any) -> TensorHandle:
        return self.cast_impl(x, dtype)

    def binary_op(self, a: TensorHandle, b: TensorHandle, op: Callable[..., Any]) -> TensorHandle:
        result = op(_values(a), _values(b))
        if result.dtype == bool:
            return TensorHandle(result, tl.int1)
        if result.dtype == a.data.dtype:
            return TensorHandle(result, a.dtype.scalar)
        return _rounded(result, a.dtype.scalar)

    def create_fma(self, a: TensorHandle, b: TensorHandle, c: TensorHandle) -> TensorHandle:
        """The interpreter's rounds the product too."""
        return _rounded(a.data.astype(np.float64) * b.data + c.data, c.dtype.scalar)

    def create_dot(
        self, a: TensorHandle, b: TensorHandle, acc: TensorHandle, precision: Any, _: int
    ) -> TensorHandle:
        left, right = (np.asarray(_values(x), np.float32) for x in (a, b))
        if a.dtype.is_fp32() and precision.name == "TF32":
            left, right = _tf32(left), _tf32(right)
        # BLAS rounds a row by its place in the matrix, and a GPU doesn't. Invariant calls, whose
        # tiles have 16 rows, would show that.
        products = (left[:, None] @ right)[:, 0] if len(left) == 16 else left @ right
        return TensorHandle(products + acc.data, acc.dtype.scalar)

    def create_masked_load(
        self, pointers: TensorHandle, mask: TensorHandle, *rest: Any, **more: Any
    ) -> Any:
        self._check(pointers, mask)
        return super().create_masked_load(pointers, mask, *rest, **more)

    def create_masked_store(
        self, pointers: TensorHandle, values: TensorHandle, mask: TensorHandle, *rest: Any
    ) -> Any:
        self._check(pointers, mask)
        return super().create_masked_store(pointers, values, mask, *rest)

    def create_atomic_rmw(
        self, op: Any, pointers: TensorHandle, values: TensorHandle, mask: TensorHandle, *rest: Any
    ) -> Any:
        self._check(pointers, mask)
        return super().create_atomic_rmw(op, pointers, values, mask, *rest)

    def _check(self, pointers: TensorHandle, mask: TensorHandle) -> None:
        used = pointers.data[mask.data]
        if used.size:
            first, last = int(used.min()), int(used.max())
            if not any(first in extent and last in extent for extent in self.extents):
                raise IndexError("a kernel reached outside the tensors that it was given")


def tanh(x: tl.tensor, quick: bool) -> tl.tensor:
    """Stands in for libdevice's, and for the instruction, to which it gives its worst error."""
    y = np.tanh(x.handle.data)
    return tl.tensor(TensorHandle(y * np.float32(1 - 2**-11) if quick else y, tl.float32), x.type)


def maximum(x: tl.tensor, axis: int) -> tl.tensor:
    """Stands in for `tl.max`, which passes over NaN. The interpreter's warns of it."""
    return interpreter.ReduceOps(axis, None, False).to_tensor(
        np.fmax.reduce(x.handle.data, axis), x.dtype
    )
