"""Attention and its derivatives as torch operators."""

from typing import Any

import torch
from torch import Tensor

from .arguments import COUNT, DIFFERENTIABLE, SCHEMA, Arguments, for_backend
from .bridge import bridge_for
from .layouts import new_output

OF_VJP = "Tensor out, Tensor lse, Tensor d_out, bool wants_dbias, Tensor? d_lse"
OF_JVP = "Tensor dq, Tensor dk, Tensor dv, Tensor? dbias, Tensor? dsinks"


def run_attention(*args: Any) -> Any:
    a, bridge = Arguments(*args), bridge_for(args[0].device)
    return bridge.attention(a.q, a.k, a.v, for_backend(a, bridge) | {"return_lse": True}, a.layout)


def attention_shapes(*args: Any) -> tuple[Tensor, Tensor]:
    a = Arguments(*args)
    lse = a.q.new_empty(a.q.shape[:3], dtype=torch.promote_types(a.q.dtype, torch.float32))
    return new_output(a.q, a.v, a.layout), lse


def run_vjp(*args: Any, **mods: Any) -> tuple[Tensor, ...]:
    a, (*results, wants_dbias, d_lse) = Arguments(*args[:COUNT]), args[COUNT:]
    if a.bias is not None and not wants_dbias:  # As a mask it gets no gradient, which is faster.
        hidden = a.bias if a.mask is None else torch.where(a.mask, a.bias, -torch.inf)
        a = a._replace(mask=hidden, bias=None)
    bridge = bridge_for(a.q.device)
    be, arrays = bridge.be, [*map(bridge.array, (*a[:3], *results))]
    options = for_backend(a, bridge) | mods | {"d_lse": bridge.array(d_lse)}
    # torch's flash backward, which `cuda` tries first, adds into dq in no fixed order.
    if a.deterministic and be.explain("attention_vjp", *arrays, **options).kernel == "flash":
        be = be.using("triton")
    gradients = bridge.run(be.attention_vjp, *arrays, **options)
    found = *gradients[:5], *gradients.dmod_arrays
    return tuple(a.q.new_empty(0) if x is None else bridge.tensor(x) for x in found)


def vjp_shapes(*args: Any) -> tuple[Tensor, ...]:
    q, k, v, bias, sinks = args[: len(DIFFERENTIABLE)]
    likes = q, k, v, bias if args[-2] else None, sinks
    return tuple(q.new_empty(0) if x is None else x.new_empty(x.shape) for x in likes)


def run_jvp(*args: Any, **mods: Any) -> Tensor:
    bridge = bridge_for(args[0].device)
    options = for_backend(args[:COUNT], bridge) | mods
    *arrays, dbias, dsinks = map(bridge.array, (*args[:3], *args[COUNT:]))
    _, d_out = bridge.run(bridge.be.attention_jvp, *arrays, dbias=dbias, dsinks=dsinks, **options)
    return bridge.tensor(d_out)


def jvp_shapes(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Tensor:
    return new_output(q, v, None)


def _weights(q: Tensor, k: Tensor, *others: Any) -> Tensor:
    bridge = bridge_for(q.device)
    options = for_backend((q, k, *others), bridge)
    arrays = bridge.array(q), bridge.array(k)
    return bridge.tensor(bridge.run(bridge.be.attention_weights, *arrays, **options))


def _weights_shape(q: Tensor, k: Tensor, *others: Any) -> Tensor:
    return q.new_empty((*q.shape[:3], k.shape[2]))


def operator(name: str, schema: str, run: Any, shapes: Any) -> Any:
    # Lengths and seeds are read on the host, so a captured CUDA graph would freeze them.
    torch.library.define(f"anyattn::{name}", schema, tags=torch.Tag.cudagraph_unsafe)
    torch.library.impl(f"anyattn::{name}", "default", run)
    torch.library.register_fake(f"anyattn::{name}", shapes)
    return getattr(torch.ops.anyattn, name).default


attention = operator(
    "attention", f"({SCHEMA}) -> (Tensor, Tensor)", run_attention, attention_shapes
)
attention_vjp = operator(
    "attention_vjp",
    f"({SCHEMA}, {OF_VJP}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    run_vjp,
    vjp_shapes,
)
attention_jvp = operator(
    "attention_jvp",
    f"({SCHEMA}, {OF_JVP}) -> Tensor",
    run_jvp,
    jvp_shapes,
)
attention_weights = operator("attention_weights", f"({SCHEMA}) -> Tensor", _weights, _weights_shape)
