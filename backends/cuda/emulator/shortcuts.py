"""Speeds Triton's interpreter up, which spends most of its time working out the same types again.

An op goes through Triton the first time that it meets some types. If plain NumPy gives the same
result, then from there on NumPy computes it, and the type is remembered.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

_ALIKE_IN_NUMPY = frozenset({"fp32", "int32", "int64", "int1"})
_UNSEEN = object()
_templates: dict[tuple[Any, ...], Any] = {}
_fields: dict[Any, dict[str, Any]] = {}


def _truncated_quotient(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, b)) // b


_OPERATORS: dict[str, Callable[..., Any]] = {
    "__add__": np.add,
    "__radd__": np.add,
    "__sub__": np.subtract,
    "__mul__": np.multiply,
    "__truediv__": np.divide,
    "__floordiv__": _truncated_quotient,
    "__mod__": np.fmod,
    "__and__": np.bitwise_and,
    "__or__": np.bitwise_or,
    "__lt__": np.less,
    "__le__": np.less_equal,
    "__gt__": np.greater,
    "__ge__": np.greater_equal,
    "__eq__": np.equal,
    "__ne__": np.not_equal,
    "__getitem__": lambda x, axes: x[axes],
    "to": lambda x, dtype: x.astype(np.int64 if dtype.is_int64() else x.dtype, copy=False),
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "where": np.where,
    "minimum": np.fmin,
    "maximum": np.fmax,
    "exp2": np.exp2,
    "arange": lambda start, stop: np.arange(start, stop, dtype=np.int32),
}


def _kind(x: Any) -> Any:
    """All of an argument that the result's type can depend on."""
    if isinstance(x, tuple):
        return tuple(axis is None for axis in x)
    return x.name if isinstance(x, tl.dtype) else type(x)


def _template(name: str, args: Any, result: Any, shortcut: Callable[[], Any]) -> Any:
    """`result`'s fields, if NumPy may be trusted with such arguments."""
    for x in args:
        if type(x) is tl.tensor and x.dtype.name not in _ALIKE_IN_NUMPY:
            moves_pointers = (
                x.dtype.is_ptr() and x is args[0] and name in ("__add__", "__getitem__")
            )
            if not moves_pointers:
                return None
    theirs, ours = result.handle.data, shortcut()
    is_same = ours.dtype == theirs.dtype and np.array_equal(ours, theirs, equal_nan=True)
    return {**vars(result), "handle": None} if is_same else None


def _shortened(name: str, original: Any, compute: Callable[..., Any]) -> Callable[..., Any]:
    def op(*args: Any, **options: Any) -> Any:
        if options:
            return original(*args, **options)
        kinds, values = [name], []
        for x in args:
            if type(x) is tl.tensor:
                kinds.append(x.type.name)
                values.append(x.handle.data)
            else:
                x = x.value if type(x) is tl.constexpr else x
                kinds.append(x if name == "arange" else _kind(x))
                values.append(x)
        if name == "__add__" and values[0].dtype == np.uint64:  # A pointer moves by elements.
            size = args[0].dtype.element_ty.primitive_bitwidth // 8
            values[1] = np.multiply(values[1], size, dtype=np.int64).view(np.uint64)

        template: Any = _templates.get(key := tuple(kinds), _UNSEEN)
        if template is None or template is _UNSEEN:
            result = original(*args)
            if template is _UNSEEN:
                _templates[key] = _template(name, args, result, lambda: compute(*values))
            return result
        result, handle = object.__new__(tl.tensor), object.__new__(TensorHandle)
        handle.data, handle.dtype, handle.attr = compute(*values), template["dtype"], {}
        vars(result).update(template, handle=handle)
        return result

    return op


def install(patches: Any) -> None:
    """On top of the interpreter's own `patches`, with which they are taken off again."""
    for owner, table in ((tl.tensor, _OPERATORS), (tl, _FUNCTIONS)):
        for name, compute in table.items():
            patches.set_attr(owner, name, _shortened(name, getattr(owner, name), compute))
    make_tensor, make_block_type = tl.tensor.__init__, tl.block_type.__init__

    def tensor(self: Any, handle: Any, type: Any) -> None:
        if type.name not in _fields:
            make_tensor(self, None, type)
            _fields[type.name] = dict(vars(self))
        vars(self).update(_fields[type.name], handle=handle)

    def block_type(self: Any, element: Any, shape: Any) -> None:
        if (key := (element.name, *map(int, shape))) not in _fields:
            make_block_type(self, element, shape)
            _fields[key] = dict(vars(self))
        vars(self).update(_fields[key])

    patches.set_attr(tl.tensor, "__init__", tensor)
    patches.set_attr(tl.block_type, "__init__", block_type)
