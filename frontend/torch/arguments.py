"""Attention's options as the flat list of tensors and scalars that a torch operator takes."""

from collections import namedtuple
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor

from ..backend_api import ArgumentTypeError
from ..backend_api.checks import values
from ..backend_api.checks.options import ARRAY_OPTIONS, INTEGERS_OPTIONS, SETTINGS
from .bridge import Bridge

_WITH_GRADIENT = [name for name, option in ARRAY_OPTIONS.items() if option.has_gradient]
CONSTANT_ARRAYS = [name for name in ARRAY_OPTIONS if name not in _WITH_GRADIENT]
_SCALARS = [name for name in SETTINGS if name != "return_lse"]

_SCHEMAS = {
    "float": ["float? {}"],
    "int": ["SymInt? {}"],
    "bool": ["bool {}"],
    "window": ["SymInt? left", "SymInt? right"],
}
_PARAMETERS = [
    *(f"Tensor {name}" for name in "qkv"),
    *(f"Tensor? {name}" for name in (*_WITH_GRADIENT, *CONSTANT_ARRAYS, *INTEGERS_OPTIONS)),
    *(each.format(name) for name in _SCALARS for each in _SCHEMAS[SETTINGS[name].kind]),
]
SCHEMA = ", ".join(_PARAMETERS)

Arguments: Any = cast(Any, namedtuple)("Arguments", [each.split()[1] for each in _PARAMETERS])
"""The first arguments of every operator. A float mask has been added to `bias`."""

COUNT = len(_PARAMETERS)
TENSORS = 3 + len(ARRAY_OPTIONS) + len(INTEGERS_OPTIONS)
DIFFERENTIABLE = 3 + len(_WITH_GRADIENT)
"""So many arguments come first that have a gradient, and `TENSORS` that are tensors."""


def checked_tensor(name: str, x: Any, optional: bool = True) -> Any:
    if not isinstance(x, Tensor) and not (optional and x is None):
        raise ArgumentTypeError(f"{name} is {values.describe(x)}; convert it with torch.as_tensor")
    return x


def _integers(name: str, x: Any) -> Tensor | None:
    if x is None or isinstance(x, Tensor):
        return x
    try:
        if torch.jit.is_tracing() and isinstance(x, list | tuple) and x:
            # The tracer's sizes are tensors, which torch.tensor would freeze.
            return torch.stack([_integers(name, item) for item in x])
        if type(x) is int:
            return torch.full((), x, dtype=torch.int64, device="cpu")
        return torch.tensor(x, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentTypeError(f"{name} is {values.describe(x)}; it must hold integers") from error


def _scalars(name: str, value: Any) -> tuple[Any, ...]:
    """Only its type is checked, since a compiler may know no more. The backend checks its range."""
    kind = SETTINGS[name].kind
    if kind == "window":
        return (None if value is None else SETTINGS[name].check(name, value)) or (None, None)
    if kind == "bool":
        return (values.flag(name, value),)
    if value is None:
        return (None,)
    return (values.number(name, value) if kind == "float" else values.integer(name, value),)


def flattened(q: Tensor, k: Tensor, v: Tensor, options: Mapping[str, Any]) -> list[Any]:
    """The fields of `Arguments`, in order."""
    arrays = {name: checked_tensor(name, options.get(name)) for name in ARRAY_OPTIONS}
    mask, bias = arrays["mask"], arrays["bias"]
    if mask is not None and mask.is_floating_point():
        # The sum is at least float32, where two half-precision values of finfo.min stay finite.
        wide = torch.promote_types(mask.dtype, torch.float32)
        arrays["bias"], arrays["mask"] = mask if bias is None else bias + mask.to(wide), None
    fields = [q, k, v, *[arrays[name] for name in (*_WITH_GRADIENT, *CONSTANT_ARRAYS)]]
    fields += [_integers(name, options.get(name)) for name in INTEGERS_OPTIONS]
    for name in _SCALARS:
        fields += _scalars(name, options.get(name, SETTINGS[name].default))
    return fields


def for_backend(arguments: Any, bridge: Bridge) -> tuple[list[Any], dict[str, Any]]:
    """The backend's q, k and v, and its options."""
    options = {name: x for name, x in arguments._asdict().items() if x is not None}
    operands = [bridge.array(options.pop(name)) for name in "qkv"]
    for name, x in options.items():
        if isinstance(x, Tensor):
            options[name] = bridge.array(x) if name in ARRAY_OPTIONS else bridge.integers(x)
    if "left" in options or "right" in options:
        options["window"] = options.pop("left", None), options.pop("right", None)
    return operands, options
