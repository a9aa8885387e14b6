"""Remembers checks, so that a model's layers and steps don't repeat them.

What a check decides depends only on its arrays' shapes and dtypes and on its settings. Together
those are the call's *signature*, and the first call with a signature is the only one checked.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..backend_api.checks.options import LAYOUTS, SETTINGS
from ..backend_api.primitives import AllPrimitives

Checked = Callable[..., Any]

MAX_SIGNATURES = 4096
"""A growing cache brings a new signature at every step, so the oldest must go at some point."""
_MAX_ENTRIES = 64


class _NoSignatureError(Exception):
    """A setting could change without our seeing it, as a 0-d array can."""


def _setting_signature(value: Any, is_entry: bool = False) -> object:
    """Equal only for values that no check can tell apart, which 1, 1.0 and True are not."""
    kind = type(value)
    if kind is int or kind is str or value is None:
        return value
    if kind is bool:
        return kind, value
    if kind is float:
        return kind, value or repr(value)  # -0.0 is equal to 0.0, but may give another result.
    if (kind is tuple or kind is list) and len(value) <= _MAX_ENTRIES and not is_entry:
        return kind, *[_setting_signature(entry, True) for entry in value]
    if isinstance(value, np.number | np.bool_):
        return kind, value.tobytes()
    raise _NoSignatureError


class CheckCache:
    """`backend_api.checks` says what a check must promise for this to be safe."""

    def __init__(self, p: AllPrimitives) -> None:
        self._p = p
        self._results: dict[object, Checked] = {}
        self._signature_of: dict[type, Callable[[Any], object]] = defaultdict(
            lambda: self._other_signature,
            {type(None): type, dict: self._options_signature, p.array_type: p.array_signature},
        )

    def checked(
        self, check: Callable[..., Checked], arrays: tuple[Any, ...], settings: tuple[Any, ...] = ()
    ) -> Checked:
        """`check(primitives, *arrays, *settings)`, or what that gave for an earlier such call."""
        signature: tuple[object, ...] = (check,)
        try:
            for x in arrays:
                signature += (self._signature_of[type(x)](x),)
            for value in settings:
                signature += (_setting_signature(value),)
            return self._results[signature]
        except KeyError:
            pass
        except _NoSignatureError:
            signature = ()
        result = check(self._p, *arrays, *settings)
        if len(self._results) >= MAX_SIGNATURES:
            self._results.clear()
        if signature:
            self._results[signature] = result
        return result

    def _other_signature(self, x: Any) -> object:
        """Of a number, a subclass of the array type, or host data, which every call checks."""
        p = self._p
        if isinstance(x, int | float | np.generic):
            return _setting_signature(x)
        return (type(x), p.shape(x), p.dtype_of(x)) if p.owns(x) else type(x)

    def _layout_signature(self, x: Any) -> object:
        """Its shape sets the sizes of the call, so that counts for host data too."""
        if isinstance(x, np.ndarray):
            return type(x), x.shape
        if x is not None and not self._p.owns(x):
            raise _NoSignatureError
        return self._signature_of[type(x)](x)

    def _options_signature(self, options: Mapping[str, Any]) -> object:
        if not options:
            return ()
        parts: list[object] = [*options]
        for name, x in options.items():
            if name in SETTINGS:
                parts.append(_setting_signature(x))
            elif name in LAYOUTS:
                parts.append(self._layout_signature(x))
            else:
                parts.append(self._signature_of[type(x)](x))
        return tuple(parts)
