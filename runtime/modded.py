"""The way in and out for an attention call that has mods, or asks for each row's largest score."""

from typing import Any

from ..backend_api.checks import arrays, values
from ..backend_api.checks.options import MOD_OPTIONS
from ..backend_api.errors import ArgumentError, ArgumentTypeError
from ..backend_api.mods.tracing import TracedMods, traced
from ..backend_api.mods.values import Recording
from ..backend_api.primitives import AllPrimitives
from .binders import Work, generic
from .dispatch import Dispatcher
from .stand_ins import peeked


def listed(name: str, given: Any) -> tuple[Any, ...]:
    if not isinstance(given, tuple | list | None):
        raise ArgumentTypeError(f"{name} is {values.describe(given)}; give a tuple of arrays")
    return tuple(given or ())


def with_traced_mods(p: AllPrimitives, options: dict[str, Any]) -> dict[str, Any]:
    """Mods are traced on every call, since only that shows the numbers that they close over."""
    options = options.copy()
    mods, mask_mod = options.pop("score_mod", None), options.pop("mask_mod", None)
    given = listed("mod_arrays", options.pop("mod_arrays", None))
    if mods is None and mask_mod is None:
        if given:
            raise ArgumentError("mod_arrays is given without score_mod or mask_mod")
        return options
    layouts = [
        arrays.array(p, f"mod_arrays[{index}]", peeked(x), p.dtypes)
        for index, x in enumerate(given)
    ]
    if not isinstance(mods, TracedMods):  # A bridge traces them itself.
        recording = Recording()
        items = [recording.array(None, *layout) for layout in layouts]
        mods = traced(recording, mods, mask_mod, items)
    return options | {"score_mod": mods, "mod_arrays": given}


def frozen(be: Any, options: dict[str, Any]) -> dict[str, Any]:
    """For a call that is differentiated later, when the mods' numbers may have changed."""
    return options if MOD_OPTIONS.isdisjoint(options) else with_traced_mods(be._p, options)


@generic("split_lse")
def _split_lse(p: AllPrimitives, both: Any) -> Work:
    shape = p.shape(both)[:3]
    return lambda both: tuple(
        p.contiguous(p.reshape(p.slice(both, 3, side, side + 1, 1), shape)) for side in (0, 1)
    )


def attend(dispatcher: Dispatcher, op: str, *operands: Any) -> Any:
    """For an op whose last operand is its options, and whose kernels give an output and an lse."""
    options = with_traced_mods(dispatcher.primitives, operands[-1])
    out, lse = dispatcher.call(op, (*operands[:-1], options))
    if not options.get("return_max"):
        return (out, lse) if options.get("return_lse") else out
    lse, largest = dispatcher.call("split_lse", (lse,))
    return (out, lse, largest) if options.get("return_lse") else (out, largest)
