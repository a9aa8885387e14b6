"""Attention with mods, or with each row's largest score, as operators with derivatives.

The traced mods travel as a string and a tensor of numbers, which a compiled graph can hold.
"""

import ast
import functools
from typing import Any

import torch
from torch import Tensor

from ..backend_api import ArgumentError
from ..backend_api.checks.options import MOD_OPTIONS
from ..backend_api.dtypes import dtype_name
from ..backend_api.mods.lowering import Form
from ..backend_api.mods.tracing import TracedMods, traced
from ..runtime.modded import listed
from . import operators
from .arguments import (
    COUNT,
    DIFFERENTIABLE,
    SCHEMA,
    TENSORS,
    Arguments,
    checked_tensor,
    flattened,
    for_backend,
    refuse_constants,
    seeded,
)
from .autograd import savable
from .bridge import Bridge, Underivable, bridge_for
from .mod_values import IndexingMode, TorchRecording

_NO_SECOND_ORDER = "beside score_mod, mask_mod or return_max, attention has no second derivative"
_SCHEMA = f"{SCHEMA}, str? form, Tensor numbers, Tensor[] arrays"


def recorded(
    options: dict[str, Any], device: torch.device
) -> tuple[str | None, Tensor, list[Tensor]]:
    """The mods among `options`: their form, their numbers, and all the tensors that they read."""
    recording, given = TorchRecording(), listed("mod_arrays", options.get("mod_arrays"))
    score_mod, mask_mod = options.get("score_mod"), options.get("mask_mod")
    if score_mod is None and mask_mod is None:
        if given:
            raise ArgumentError("mod_arrays is given without score_mod or mask_mod")
        return None, torch.zeros(0, device="cpu"), []
    items = [recording.tensor(checked_tensor("an entry of mod_arrays", x, False)) for x in given]
    with IndexingMode():
        mods = traced(recording, score_mod, mask_mod, items)
    numbers = torch.tensor(mods.numbers, dtype=torch.float64, device="cpu")
    return repr(tuple(mods.form)), numbers, [x.to(device) for x in recording.arrays]


@functools.lru_cache(maxsize=256)
def _parsed(form: str) -> Form:
    return Form(*ast.literal_eval(form))


def mod_options(bridge: Bridge, form: str | None, numbers: Tensor, arrays: Any) -> dict[str, Any]:
    if form is None:
        return {}
    layouts = tuple((tuple(x.shape), dtype_name(x.dtype)) for x in arrays)
    mods = TracedMods(_parsed(form), layouts, tuple(numbers.tolist()))
    return {"score_mod": mods, "mod_arrays": [*map(bridge.array, arrays)]}


def _attention(*args: Any) -> tuple[Tensor, ...]:
    a, (*mods, return_max), bridge = (
        Arguments(*args[:COUNT]),
        args[COUNT:],
        bridge_for(args[0].device),
    )
    options = for_backend(a, bridge) | mod_options(bridge, *mods) | {"return_max": return_max}
    found = bridge.run(bridge.be.attention, *map(bridge.array, a[:3]), return_lse=True, **options)
    return *map(bridge.tensor, found), *[a.q.new_empty(0)] * (not return_max)


def _attention_shapes(*args: Any) -> tuple[Tensor, ...]:
    out, lse = operators.attention_shapes(*args[:COUNT])
    return out, lse, torch.empty_like(lse) if args[-1] else out.new_empty(0)


def _vjp(*args: Any) -> list[Tensor]:
    mods = mod_options(bridge_for(args[0].device), *args[COUNT : COUNT + 3])
    return [*operators.run_vjp(*args[:COUNT], *args[COUNT + 3 :], **mods)]


def _vjp_shapes(*args: Any) -> list[Tensor]:
    each = [
        x.new_empty(x.shape) if x.is_floating_point() else args[0].new_empty(0)
        for x in args[COUNT + 2]
    ]
    return [*operators.vjp_shapes(*args), *each]


def _jvp(*args: Any) -> Tensor:
    bridge, (*mods, tangents) = bridge_for(args[0].device), args[COUNT : COUNT + 4]
    options = mod_options(bridge, *mods) | {"dmod_arrays": [*map(bridge.array, tangents)]}
    return operators.run_jvp(*args[:COUNT], *args[COUNT + 4 :], **options)


_forward = operators.operator(
    "modded_attention",
    f"({_SCHEMA}, bool return_max) -> (Tensor, Tensor, Tensor)",
    _attention,
    _attention_shapes,
)
_backward = operators.operator(
    "modded_attention_vjp", f"({_SCHEMA}, {operators.OF_VJP}) -> Tensor[]", _vjp, _vjp_shapes
)
_tangent = operators.operator(
    "modded_attention_jvp",
    f"({_SCHEMA}, Tensor?[] darrays, {operators.OF_JVP}) -> Tensor",
    _jvp,
    operators.jvp_shapes,
)


class ModdedAttention(torch.autograd.Function):  # type: ignore[misc]
    """It takes the `Arguments`, the form, the numbers, `return_max`, and then each array."""

    @staticmethod
    def forward(*args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return _forward(*args[: COUNT + 2], [*args[COUNT + 3 :]], args[COUNT + 2])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(output[2])
        given, (ctx.form, numbers, _, *arrays) = Arguments(*inputs[:COUNT]), inputs[COUNT:]
        tensors = [*map(savable, (*(getattr(given, name) for name in TENSORS), numbers, *arrays))]
        ctx.save_for_backward(*tensors, *output[:2])
        ctx.save_for_forward(*tensors, *output[:2])
        ctx.scalars = given._replace(**dict.fromkeys(TENSORS))

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: Any) -> tuple[Any, ...]:
        a, numbers, arrays, out, lse = _saved(ctx)
        wanted = Arguments(*ctx.needs_input_grad[:COUNT])
        refuse_constants(wanted)
        d_out = torch.zeros_like(out) if d_out is None else d_out
        rest = out, lse, d_out, wanted.bias, d_lse

        def work(*given: Any) -> tuple[Tensor, ...]:
            arrays, rest = [*given[COUNT + 1 : -5]], given[-5:]
            return (*_backward(*given[:COUNT], ctx.form, given[COUNT], arrays, *rest),)

        found = Underivable.apply(_NO_SECOND_ORDER, work, *a, numbers, *arrays, *rest)
        count = len(DIFFERENTIABLE)
        found = *found[:count], *[None] * (COUNT + 3 - count), *found[count:]
        return tuple(
            x if wants else None for x, wants in zip(found, ctx.needs_input_grad, strict=True)
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor, Tensor, None]:
        (a, numbers, arrays, _, lse), t = _saved(ctx), Arguments(*tangents[:COUNT])
        refuse_constants(Arguments(*[x is not None for x in t]))
        if a.lse_is_used:
            raise ArgumentError(
                "return_lse is set, but lse has no forward derivative; use backward"
            )
        moves = (
            torch.zeros_like(x) if dx is None else dx for x, dx in zip(a[:3], t[:3], strict=True)
        )

        def work(*given: Any) -> Tensor:
            both, count = given[COUNT + 1 : -5], len(arrays)
            lists = [*both[:count]], [*both[count:]]
            return _tangent(*given[:COUNT], ctx.form, given[COUNT], *lists, *given[-5:])

        rest = *arrays, *tangents[COUNT + 3 :], *moves, t.bias, t.sinks
        return (
            Underivable.apply(_NO_SECOND_ORDER, work, *a, numbers, *rest),
            torch.zeros_like(lse),
            None,
        )


def _saved(ctx: Any) -> tuple[Any, Tensor, list[Tensor], Tensor, Tensor]:
    saved = ctx.saved_tensors
    numbers, *arrays, out, lse = saved[len(TENSORS) :]
    return (
        ctx.scalars._replace(**dict(zip(TENSORS, saved, strict=False))),
        numbers,
        arrays,
        out,
        lse,
    )


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _as_operator(*args: Any) -> Any:
    return ModdedAttention.apply(*seeded(Arguments(*args[:COUNT])), *args[COUNT:])


def attend(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Any:
    form, numbers, arrays = recorded(options, q.device)
    return_max = bool(options.get("return_max"))
    plain = {name: x for name, x in options.items() if name not in MOD_OPTIONS}
    args = *flattened(q, k, v, plain), None, False, form, numbers, return_max, *arrays
    out, lse, largest = _as_operator(*args)
    wanted = [lse] * bool(options.get("return_lse")) + [largest] * return_max
    return (out, *wanted) if wanted else out


def _differentiably(*args: Any) -> Any:
    return ModdedAttention.apply(*args[: COUNT + 2], args[-1], *args[-2])


# An exported graph calls the operator itself.
torch.library.impl("anyattn::modded_attention", "Autograd", _differentiably)
