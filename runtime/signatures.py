"""What identifies a call: its arrays' shapes and dtypes, and its settings. That is its *signature*.

Each table here gives, by an argument's type, the function that makes its part of a signature. The
usual ones are written in C, because every op calls them for every argument.
"""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

import numpy as np

from ..backend_api.checks.options import FIXED_SETTINGS
from ..backend_api.mods.tracing import TracedMods
from ..backend_api.primitives import AllPrimitives
from .stand_ins import StandIn, Stateful, real

Signer = Callable[[Any], object]
_MAX_ENTRIES = 64


class UnsignedError(Exception):
    """A setting has no signature. It is wrong, or it could change unseen, as a 0-d array can."""


class _ByType(dict[type, Signer]):
    def __init__(self, known: Mapping[type, Signer], choose: Callable[[type], Signer]) -> None:
        super().__init__(known)
        self._choose = choose

    def __missing__(self, kind: type) -> Signer:
        signer = self[kind] = real if issubclass(kind, StandIn) else self._choose(kind)
        return signer


def _of_entries(values: Any) -> object:
    if len(values) > _MAX_ENTRIES or not {tuple, list}.isdisjoint(map(type, values)):
        raise UnsignedError
    signature: tuple[object, ...] = ()
    for value in values:
        signature += (OF_SETTING[type(value)](value),)
    return signature


def _of_other_setting(value: Any) -> object:
    if isinstance(value, np.number | np.bool_):
        return type(value), value.tobytes()
    if isinstance(value, np.dtype | type):
        return type(value), value
    if isinstance(value, tuple):
        return _of_entries(value)
    raise UnsignedError


_OF_NUMBER: dict[type, Signer] = {int: int, float: float.hex, bool: repr}
OF_SETTING = _ByType(
    {**_OF_NUMBER, str: repr, type(None): type, tuple: _of_entries, list: _of_entries},
    lambda kind: _of_other_setting,
)
"""Equal only for values that no check can tell apart, which 1, 1.0 and True are not."""


def of_operands(p: AllPrimitives) -> Mapping[type, Signer]:
    """For arrays, numbers that stand for arrays, dicts of options, caches and steps.

    Anything else is host data, such as a list of indices, and is checked by every call.
    """

    def of_other(x: Any) -> object:
        return (type(x), p.shape(x), p.dtype_of(x)) if p.owns(x) else type(x)

    def choose(kind: type) -> Signer:
        if issubclass(kind, Stateful):
            return attrgetter("signature")
        return OF_SETTING[kind] if issubclass(kind, int | float | np.generic) else of_other

    def of_options(options: dict[str, Any]) -> object:
        signature: tuple[object, ...] = (*options,)
        for name, x in options.items():
            signature += ((OF_SETTING if name in FIXED_SETTINGS else of_data)[type(x)](x),)
        return signature

    known: dict[type, Signer] = dict.fromkeys((type(None), tuple, list), type)
    known[p.array_type] = p.array_signature
    of_data = _ByType(
        {**known, int: type, TracedMods: attrgetter("signature")}, lambda kind: of_other
    )
    return _ByType({**known, dict: of_options}, choose)
