"""What a mod is given in place of numbers and arrays, so that its operations are recorded."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from ..dtypes import FLOATS
from ..errors import ArgumentError, ArgumentTypeError, describe
from ..primitives import Shape
from .program import Kind

MAX_OPERATIONS = 512
MAX_ARRAYS = 32
_MOST_PRODUCTS = 8
"""A whole exponent up to this becomes products, which are exact and quick."""

_ORDER: tuple[Kind, ...] = "bool", "int", "float"
_ON_FLOATS = {"div", "floor", "exp", "exp2", "log", "sqrt", "tanh", "sigmoid", "erf"}
_ON_BITS = {"and", "or", "xor", "invert"}


class Recording:
    """An entry is an op's name and its operands' entries. A `number` has a slot in `numbers`
    instead, a `flag` its bool, and an `item` first has its array's index.
    """

    def __init__(self) -> None:
        self.entries: list[tuple[Any, ...]] = []
        self.numbers: list[float] = []
        self.number_kinds: list[Kind] = []
        self.arrays: list[Any] = []
        self.layouts: list[tuple[Shape, str]] = []

    def new_value(self, index: int, kind: Kind) -> "Value":
        return Value(self, index, kind)

    def enter(self, kind: Kind, *entry: Any) -> "Value":
        if len(self.entries) >= MAX_OPERATIONS:
            raise ArgumentError(
                f"the mods have over {MAX_OPERATIONS} operations and numbers; "
                "compute a table beforehand, and pass it in mod_arrays"
            )
        self.entries.append(entry)
        return self.new_value(len(self.entries) - 1, kind)

    def array(self, x: Any, shape: Shape, dtype: str) -> "Value | Items":
        if len(self.arrays) >= MAX_ARRAYS:
            raise ArgumentError(f"the mods have over {MAX_ARRAYS} arrays; stack some of them")
        self.arrays.append(x)
        self.layouts.append((shape, dtype))
        return Items(self, len(self.arrays) - 1, ())[()]

    def foreign(self, x: Any) -> "Value":
        """For whatever is neither a number nor a recorded value."""
        if isinstance(x, Items):
            raise ArgumentTypeError(
                f"a mod uses a whole array of shape {x.shape}; give it an index for each axis"
            )
        raise ArgumentTypeError(
            f"a mod uses {describe(x)}; use Python numbers, and pass arrays in mod_arrays"
        )

    def lifted(self, x: Any, beside_floats: bool = False) -> "Value":
        if isinstance(x, Value):
            if x.recording is not self:
                raise ArgumentError("a mod uses a value from an earlier call; keep none of them")
            return x
        if isinstance(x, bool | np.bool_):
            return self.enter("bool", "flag", bool(x))
        if not isinstance(x, int | float | np.integer | np.floating):
            return self.foreign(x)
        kind: Kind = "float" if beside_floats or isinstance(x, float | np.floating) else "int"
        if kind == "int" and not -(2**31) <= x < 2**31:
            raise ArgumentError(f"a mod uses the integer {x}, which int32 can't hold")
        self.numbers.append(float(x))
        self.number_kinds.append(kind)
        return self.enter(kind, "number", len(self.numbers) - 1)

    def converted(self, x: Any, kind: Kind) -> "Value":
        value = self.lifted(x, kind == "float")
        return value if value.kind == kind else self.enter(kind, f"to_{kind}", value.index)

    def _alike(self, operands: tuple[Any, ...], least: Kind) -> list["Value"]:
        has_floats = least == "float" or any(
            isinstance(x, Value) and x.kind == "float" for x in operands
        )
        values = [self.lifted(x, has_floats) for x in operands]
        kind = max(least, *(x.kind for x in values), key=_ORDER.index)
        return [self.converted(x, kind) for x in values]

    def apply(self, op: str, *operands: Any) -> "Value":
        """`op` is one that `lowering.py` knows, or `clamp`."""
        if op == "where":
            condition, values = (
                self.converted(operands[0], "bool"),
                self._alike(operands[1:], "bool"),
            )
            return self.enter(values[0].kind, op, condition.index, *(x.index for x in values))
        if op == "clamp":
            x, low, high = operands
            x = self.lifted(x) if low is None else self.apply("at_least", x, low)
            return x if high is None else self.apply("at_most", x, high)
        if op == "pow" and _is_small_whole(operands[1]):
            return self._product(*operands)
        least: Kind = "float" if op in _ON_FLOATS else "bool" if op in _ON_BITS else "int"
        values = self._alike(operands, least)
        if values[0].kind == "float" and op in (*_ON_BITS, "shl", "shr"):
            raise ArgumentTypeError(
                "a mod uses & | ^ ~ << or >> on a float; put each comparison in brackets"
            )
        kind = "bool" if op in ("lt", "le", "eq") else values[0].kind
        return self.enter(kind, op, *(x.index for x in values))

    def _product(self, x: Any, count: Any) -> "Value":
        result = base = self._alike((x,), "float" if isinstance(count, float) else "int")[0]
        for _ in range(int(count) - 1):
            result = self.apply("mul", result, base)
        return result


def _is_small_whole(x: Any) -> bool:
    return type(x) in (int, float) and x in range(1, _MOST_PRODUCTS + 1)


def _operator(op: str, is_reflected: bool = False) -> Callable[..., "Value"]:
    def method(*operands: Any) -> "Value":
        recording: Recording = operands[0].recording
        return recording.apply(op, *(operands[::-1] if is_reflected else operands))

    return method


def _refusal(message: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise ArgumentTypeError(f"a mod {message}")

    return refuse


class _UnknownAttributeError(ArgumentTypeError, AttributeError):
    """`hasattr` must be able to catch it."""


class _Traced:
    __slots__ = ()
    __array_ufunc__ = None  # A NumPy scalar then leaves its operators to us.
    __bool__ = _refusal(
        "asks whether a traced value is true, as if, and, or, not, min and max do; "
        "write where(condition, a, b), minimum and maximum from anyattn.mods, or & | ~"
    )
    __array__ = __array_function__ = __float__ = __int__ = _refusal(
        "needs a traced value as a number; use the functions of anyattn.mods in place of math's "
        "and NumPy's, and pass whatever it indexes in mod_arrays"
    )

    def __getattr__(self, name: str) -> Any:
        raise _UnknownAttributeError(
            f"a mod uses .{name}, which can't be traced; write it for single numbers, with "
            "operators and anyattn.mods"
        )


class Value(_Traced):
    """One number, which may differ for each pair of a query and a key."""

    __slots__ = ("index", "kind", "recording")

    def __init__(self, recording: Recording, index: int, kind: Kind) -> None:
        self.recording, self.index, self.kind = recording, index, kind

    def __mod_function__(self, op: str, *operands: Any) -> "Value":
        """What the functions of `anyattn.mods` call."""
        return self.recording.apply(op, *operands)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = __rxor__ = _operator("xor")
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("invert")

    def __eq__(self, other: object) -> "Value":  # type: ignore[override]
        return self.recording.apply("eq", self, other)

    def __ne__(self, other: object) -> "Value":  # type: ignore[override]
        return self.recording.apply("invert", self == other)

    def __pos__(self) -> "Value":
        return self

    def __repr__(self) -> str:
        return f"<a traced {self.kind} of a mod>"


class Items(_Traced):
    """An array, of which the first axes may have been indexed already."""

    __slots__ = ("_array", "_indices", "recording")

    def __init__(self, recording: Recording, array: int, indices: tuple[int, ...]) -> None:
        self.recording, self._array, self._indices = recording, array, indices

    @property
    def shape(self) -> Shape:
        return self.recording.layouts[self._array][0][len(self._indices) :]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> "Value | Items":
        recording, given = self.recording, index if type(index) is tuple else (index,)
        if len(given) > self.ndim:
            raise ArgumentError(f"a mod gives {len(given)} indices to an array of {self.shape}")
        if any(x is None or x is ... or isinstance(x, slice) for x in given):
            raise ArgumentTypeError("a mod slices an array; index it with integers alone")
        values = [recording.lifted(x) for x in given]
        if kinds := [x.kind for x in values if x.kind != "int"]:
            raise ArgumentTypeError(f"a mod indexes an array with a {kinds[0]}; use integers")
        indices = *self._indices, *(x.index for x in values)
        if len(given) < self.ndim:
            return Items(recording, self._array, indices)
        dtype = recording.layouts[self._array][1]
        kind: Kind = "float" if dtype in FLOATS else "bool" if dtype == "bool" else "int"
        return recording.enter(kind, "item", self._array, *indices)

    def _as_operand(self, *_: Any) -> Any:
        return self.recording.foreign(self)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _as_operand
    __truediv__ = __rtruediv__ = __floordiv__ = __mod__ = __and__ = __or__ = _as_operand
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _as_operand
    __iter__ = _refusal("loops over an array; index it with integers")
