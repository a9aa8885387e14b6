"""Attention's options as the flat list of tensors and scalars that a torch operator takes."""

from collections import namedtuple
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor

from ..backend_api import ArgumentError, ArgumentTypeError
from ..backend_api.checks import values
from ..backend_api.checks.options import ARRAY_OPTIONS, MOD_OPTIONS, OPTIONS, SETTINGS
from .bridge import Bridge
from .seeds import drawn_seed, saved_seed

DIFFERENTIABLE = "q", "k", "v", "bias", "sinks"
"""They come first among the arguments, in the order of `AttentionGradients`."""

_ORDER = [*DIFFERENTIABLE[3:], *(x for x in OPTIONS if x not in (*DIFFERENTIABLE, *MOD_OPTIONS))]

_SIDES = {
    "window": ("left", "right"),
    "block_size": ("block_queries", "block_keys"),
    "key_range": ("key_start", "key_stop"),
}
"""The options that are pairs, each of which travels as two arguments."""


def _parameters(name: str) -> list[str]:
    if name in _SIDES:
        return [f"{'SymInt' if name in SETTINGS else 'Tensor'}? {side}" for side in _SIDES[name]]
    if name not in SETTINGS:
        return [f"Tensor? {name}"]
    if name == "return_lse":  # The operator always gives an lse, which the backward pass needs.
        return ["bool lse_is_used"]
    return {
        "float": [f"float? {name}"],
        "int": [f"SymInt? {name}"],
        "bool": [f"bool {name}"],
        "seed": [f"Tensor? {name}"],  # A tensor, so that a compiled graph can draw it.
    }[SETTINGS[name].kind]


_PARAMETERS = [f"Tensor {name}" for name in "qkv"]
_PARAMETERS += [each for name in _ORDER for each in _parameters(name)]
_PARAMETERS += ["str? layout", "bool deterministic"]
_NAMES = [each.split()[1] for each in _PARAMETERS]

Arguments: Any = cast(Any, namedtuple)("Arguments", _NAMES)
"""The first arguments of every operator. A float mask has been added to `bias`."""

SCHEMA = ", ".join(_PARAMETERS)
COUNT = len(_NAMES)
TENSORS = [each.split()[1] for each in _PARAMETERS if each.startswith("Tensor")]


def refuse_constants(differentiated: Any) -> None:
    """`differentiated` is an `Arguments` of flags."""
    for name, option in ARRAY_OPTIONS.items():
        if not option.has_gradient and getattr(differentiated, name):
            raise ArgumentError(
                f"{name} has no derivative; detach it, or give learned ones as bias"
            )


def checked_tensor(name: str, x: Any, optional: bool = True) -> Any:
    if not isinstance(x, Tensor) and not (optional and x is None):
        raise ArgumentTypeError(f"{name} is {values.describe(x)}; convert it with torch.as_tensor")
    return x


def integer_tensor(name: str, x: Any) -> Tensor | None:
    if x is None or isinstance(x, Tensor):
        return x
    try:
        if torch.jit.is_tracing() and isinstance(x, list | tuple) and x:
            # The tracer's sizes are tensors, which torch.tensor would freeze.
            return torch.stack([integer_tensor(name, item) for item in x])
        if type(x) is int:
            return torch.full((), x, dtype=torch.int64, device="cpu")
        return torch.tensor(x, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentTypeError(f"{name} is {values.describe(x)}; it must hold integers") from error


def _seed(value: Any) -> Tensor | None:
    """Its 64 bits, as int64."""
    if value is None or isinstance(value, Tensor):
        return value
    return integer_tensor("seed", (SETTINGS["seed"].check("seed", value) + 2**63) % 2**64 - 2**63)


def seed_of(options: Mapping[str, Any], device: torch.device) -> Any:
    """As the backend takes it."""
    seed = options.get("seed")
    if seed is None and _scalars("dropout_p", options.get("dropout_p"))[0]:
        seed = drawn_seed(device)
    return seed.item() % 2**64 if isinstance(seed, Tensor) else seed


def seeded(a: Any) -> Any:
    """The `Arguments`, with a seed if their dropout lacks one."""
    if not a.dropout_p or a.seed is not None:
        return a
    inputs = a[: len(DIFFERENTIABLE)]
    trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
    return a._replace(seed=(saved_seed if trains else drawn_seed)(a.q.device))


def _sides(name: str, value: Any) -> list[Tensor | None]:
    if value is not None and not (values.is_sequence(value) and len(value) == 2):
        raise ArgumentTypeError(f"{name} is {values.describe(value)}; it must be (start, stop)")
    return [None, None] if value is None else [integer_tensor(name, side) for side in value]


def _scalars(name: str, value: Any) -> tuple[Any, ...]:
    """Only its type is checked, since a compiler may know no more. The backend checks its range."""
    kind = SETTINGS[name].kind
    if kind == "seed":
        return (_seed(value),)
    if name in _SIDES:
        return (None if value is None else SETTINGS[name].check(name, value)) or (None, None)
    if kind == "bool":
        return (values.flag(name, value),)
    if value is None:
        return (None,)
    return (values.number(name, value) if kind == "float" else values.integer(name, value),)


def flattened(q: Tensor, k: Tensor, v: Tensor, options: Mapping[str, Any]) -> list[Any]:
    """The fields of `Arguments`, in order, but for the last two. No seed is drawn."""
    arrays = {name: checked_tensor(name, options.get(name)) for name in ARRAY_OPTIONS}
    mask, bias = arrays["mask"], arrays["bias"]
    if mask is not None and mask.is_floating_point():
        # The sum is at least float32, where two half-precision values of finfo.min stay finite.
        wide = torch.promote_types(mask.dtype, torch.float32)
        arrays["bias"], arrays["mask"] = mask if bias is None else bias + mask.to(wide), None
    fields = [q, k, v]
    for name in _ORDER:
        if name in SETTINGS:
            fields += _scalars(name, options.get(name, SETTINGS[name].default))
        elif name in _SIDES:
            fields += _sides(name, options.get(name))
        else:
            fields.append(
                arrays[name] if name in arrays else integer_tensor(name, options.get(name))
            )
    return fields


def for_backend(arguments: Any, bridge: Bridge) -> dict[str, Any]:
    """The backend's options."""
    options = {name: x for name, x in zip(_NAMES, arguments, strict=True) if x is not None}
    for name in ("q", "k", "v", "lse_is_used", "layout", "deterministic"):
        options.pop(name, None)
    if "seed" in options:
        options["seed"] = seed_of(options, bridge.device)
    for name, x in options.items():
        if isinstance(x, Tensor):
            options[name] = bridge.array(x) if name in ARRAY_OPTIONS else bridge.integers(x)
    for name, sides in _SIDES.items():
        if options.keys() & sides:
            options[name] = tuple(options.pop(side, None) for side in sides)
    return options
