"""Traces mods that are written with torch's functions, and that close over tensors."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import mods
from ..backend_api import ArgumentTypeError
from ..backend_api.dtypes import dtype_name
from ..backend_api.mods.program import Kind
from ..backend_api.mods.values import Recording, Value

_DTYPES = {"float": torch.float32, "int": torch.int32, "bool": torch.bool}


class TorchRecording(Recording):
    """Each tensor that a mod touches becomes one of its arrays."""

    def __init__(self) -> None:
        super().__init__()
        self._known: list[tuple[Tensor, Any]] = []

    def new_value(self, index: int, kind: Kind) -> Value:
        return TorchValue(self, index, kind)

    def tensor(self, x: Tensor) -> Any:
        for known, items in self._known:
            if known is x:
                return items
        self._known.append((x, self.array(x, tuple(x.shape), dtype_name(x.dtype))))
        return self._known[-1][1]

    def foreign(self, x: Any) -> Value:
        if not isinstance(x, Tensor):
            return super().foreign(x)
        items = self.tensor(x)
        return self.lifted(items[(0,) * x.ndim] if x.ndim and x.numel() == 1 else items)


def _cast(x: Any, *where: Any, dtype: Any = None, **_: Any) -> Any:
    """Every float is at least float32 in a mod, and every integer int32."""
    for each in where:
        dtype = each if isinstance(each, torch.dtype) else getattr(each, "dtype", dtype)
    if dtype is None:
        return x
    kind = "bool" if dtype == torch.bool else "float" if dtype.is_floating_point else "int"
    return x.recording.converted(x, kind)


def _filled(like: Any, value: Any, dtype: Any = None, **_: Any) -> Any:
    return _cast(like.recording.lifted(value), dtype=like.dtype if dtype is None else dtype)


def _floor(x: Any) -> Any:
    return x.recording.apply("floor", x) if x.kind == "float" else x


def _trunc(x: Any) -> Any:
    return mods.where(x < 0, -_floor(-x), _floor(x))


def _divided(a: Any, b: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "trunc":
        size = abs(a) // abs(b)
        return mods.where((a < 0) ^ (b < 0), -size, size)
    return a // b if rounding_mode == "floor" else a / b


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return x * (1 + mods.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x * (1 + mods.erf(x * math.sqrt(0.5))) / 2


def _softplus(x: Any) -> Any:
    is_negative = x < 0
    return mods.where(is_negative, 0, x) + mods.log(1 + mods.exp(mods.where(is_negative, x, -x)))


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    return mods.clamp(x, min, max)


def _both_are_bools(a: Any, b: Any) -> bool:
    return bool(a.kind == "bool" and a.recording.lifted(b).kind == "bool")


def _table() -> dict[str, Callable[..., Any]]:
    table: dict[str, Callable[..., Any]] = {name: getattr(mods, name) for name in mods.__all__}
    operators = "add sub mul pow abs neg eq ne lt le gt ge truediv floordiv mod lshift rshift xor"
    table |= {name: getattr(operator, name) for name in operators.split()}
    table |= {"and": operator.and_, "or": operator.or_}
    for name in (
        "add", "sub", "mul", "pow", "truediv", "floordiv", "mod", "lshift", "rshift", "and", "or",
        "xor",
    ):  # fmt: skip
        table[f"r{name}"] = lambda a, b, op=table[name]: op(b, a)
    for name in "and", "or", "xor":
        table[f"bitwise_{name}"] = table[name]
        table[f"logical_{name}"] = lambda a, b, op=table[name]: op(a != 0, b != 0)
    same = {
        "absolute": "abs", "negative": "neg", "multiply": "mul", "subtract": "sub",
        "true_divide": "truediv", "rdiv": "rtruediv", "floor_divide": "floordiv",
        "remainder": "mod", "min": "minimum", "max": "maximum", "not_equal": "ne", "less": "lt",
        "less_equal": "le", "greater": "gt", "greater_equal": "ge",
        "bitwise_left_shift": "lshift", "bitwise_right_shift": "rshift",
    }  # fmt: skip
    table |= {name: table[other] for name, other in same.items()}
    for name in "float", "double", "half", "bfloat16", "int", "long", "bool":
        dtype = getattr(torch, name)
        table[name] = lambda x, dtype=dtype: _cast(x, dtype)
    return table | {
        "to": _cast, "type": _cast, "type_as": _cast,
        "div": _divided, "divide": _divided, "floor": _floor, "trunc": _trunc, "gelu": _gelu,
        "softplus": _softplus, "clamp": _clamp, "clip": _clamp,
        "clamp_min": _clamp,
        "clamp_max": lambda x, max: _clamp(x, None, max),
        "ceil": lambda x: -_floor(-x),
        "fmod": lambda a, b: a - _divided(a, b, rounding_mode="trunc") * b,
        "bitwise_not": operator.invert,
        "logical_not": lambda x: x == 0,
        "sign": lambda x: _cast((x > 0).int() - (x < 0).int(), x),
        "square": lambda x: x * x,
        "reciprocal": lambda x: 1 / x,
        "rsqrt": lambda x: 1 / mods.sqrt(x),
        "log2": lambda x: mods.log(x) / math.log(2),
        "log1p": lambda x: mods.log(1 + x),
        "relu": lambda x, inplace=False: mods.where(x <= 0, 0, x),
        "silu": lambda x, inplace=False: x * mods.sigmoid(x),
        "log_sigmoid": lambda x: -_softplus(-x),
        "masked_fill": lambda x, mask, value: mods.where(mask, value, x),
        "full_like": _filled,
        "zeros_like": lambda x, **form: _filled(x, 0, **form),
        "ones_like": lambda x, **form: _filled(x, 1, **form),
        "new_full": lambda x, size, value, **form: _filled(x, value, **form),
        "new_zeros": lambda x, size, **form: _filled(x, 0, **form),
        "new_ones": lambda x, size, **form: _filled(x, 1, **form),
    }  # fmt: skip


_FUNCTIONS = _table()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _name_of(function: Any) -> str:
    return str(function.__name__).strip("_")


def _function_named(name: str) -> Callable[..., Any]:
    if name not in _FUNCTIONS:
        raise ArgumentTypeError(
            f"a mod uses {name}, which can't be traced; write it with torch's elementwise "
            "arithmetic, comparisons and where, on single numbers"
        )
    return _FUNCTIONS[name]


class TorchValue(Value):
    __slots__ = ()
    shape, ndim, device = (), 0, torch.device("cpu")

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.kind]

    def __add__(self, other: Any) -> Value:
        return self.recording.apply("or" if _both_are_bools(self, other) else "add", self, other)

    def __mul__(self, other: Any) -> Value:
        return self.recording.apply("and" if _both_are_bools(self, other) else "mul", self, other)

    def __getattr__(self, name: str) -> Any:
        if name == "where":  # The method has its condition second.
            return lambda condition, other: mods.where(condition, self, other)
        if name not in _FUNCTIONS:
            return super().__getattr__(name)
        return lambda *args, **kwargs: _FUNCTIONS[name](self, *args, **kwargs)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = _name_of(function), kwargs or {}
        given = [*args, *kwargs.values()]
        if name == "getitem" and isinstance(args[1], tuple):
            given = [*args[1]]
        recording: Any = next(x.recording for x in given if isinstance(x, Value))
        if name == "getitem":
            return recording.tensor(args[0])[args[1]]
        if function is Tensor.where:
            args = args[1], args[0], *args[2:]
        operands = [recording.lifted(x) if isinstance(x, Tensor) else x for x in args]
        return _function_named(name)(*operands, **kwargs)


class IndexingMode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Dynamo looks for no `__torch_function__` within a tuple of indices, but it asks a mode."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_indexing = _name_of(function) == "getitem" and isinstance(args[1], tuple)
        if is_indexing and any(isinstance(x, Value) for x in args[1]):
            return TorchValue.__torch_function__(function, types, args, kwargs)
        return function(*args, **(kwargs or {}))
