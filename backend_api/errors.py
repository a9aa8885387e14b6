"""The library's errors. Each is also the built-in that a caller would catch."""

import numbers
import reprlib

_BRIEF = reprlib.Repr()
_BRIEF.maxlevel = 1


class AnyAttnError(Exception):
    """Base of every error that anyattn raises."""


class ArgumentError(AnyAttnError, ValueError):
    """An argument has the wrong rank, size or value."""


class ArgumentTypeError(AnyAttnError, TypeError):
    """An argument has the wrong type or dtype, or belongs to another backend."""


class OutOfRangeError(AnyAttnError, IndexError):
    """An index lies outside what it indexes."""


class AxisError(ArgumentError, OutOfRangeError):
    """An array has no such axis."""


class OutOfMemoryError(AnyAttnError, MemoryError):
    """An allocation failed."""


class BackendUnavailableError(AnyAttnError, RuntimeError):
    """A backend can't be used here. `install` is the command that would mend that, if one would."""

    def __init__(self, reason: str, install: str | None = None) -> None:
        super().__init__(reason if install is None else f"{reason}; to install: {install}")
        self.reason = reason
        self.install = install


class KernelResultError(AnyAttnError, RuntimeError):
    """A kernel returned something other than its op's result."""


class KernelDeclinedError(AnyAttnError, RuntimeError):
    """No kernel took a call on a backend that may not fall back."""


def describe(value: object) -> str:
    """A short account of a wrong argument."""
    if value is None or isinstance(value, str | numbers.Number | tuple | list):
        return _BRIEF.repr(value)
    kind = type(value)
    return f"a {kind.__module__}.{kind.__qualname__}".replace("builtins.", "")
