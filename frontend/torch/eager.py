"""Calls that nothing records, which skip torch's dispatcher. It costs more than a small call."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ..backend_api.checks.options import ARRAY_OPTIONS, SETTINGS
from .arguments import checked_tensor, seed_of
from .bridge import bridge_for
from .layouts import Layout

_PLAIN = Tensor, torch.nn.Parameter


def is_unwatched() -> bool:
    """Whether no compiler, tracer, mode or transform needs to see the call as an operator."""
    return not (
        torch.compiler.is_compiling()
        or is_in_torch_dispatch_mode()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def is_simple_inference(q: Any, k: Any, v: Any, mask: Any) -> bool:
    """Written out, since a small call can afford only a few microseconds here."""
    return (
        is_unwatched()
        and type(q) is type(k) is type(v) is Tensor
        and (q.is_cpu or q.is_cuda)
        and not (q.is_nested or torch._C._is_any_autocast_enabled())
        and (mask is None or (type(mask) is Tensor and not mask.requires_grad))
        and not (
            (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled()
        )
    )


def are_plain(values: Iterable[Any]) -> bool:
    """Whether the tensors among them are of torch's own classes."""
    return all(type(x) in _PLAIN or not isinstance(x, Tensor) for x in values)


def are_constants(values: Iterable[Any]) -> bool:
    """Whether the tensors among them are plain, and need no gradient."""
    is_recording = torch.is_grad_enabled()
    for x in values:
        if type(x) in _PLAIN:
            if is_recording and x.requires_grad:
                return False
        elif isinstance(x, Tensor):
            return False
    return True


def attention(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], layout: Layout) -> Any:
    """With no autograd and no copy, and with an lse only if it is asked for."""
    bridge, given = bridge_for(q.device), {}
    for name, x in options.items():
        if x is None:
            continue
        if name in ARRAY_OPTIONS:
            x = bridge.array(checked_tensor(name, x))
        elif name not in SETTINGS:
            x = bridge.integers(x)
        given[name] = x
    if given.get("dropout_p") or "seed" in given:
        given["seed"] = seed_of(given, q.device)
    return bridge.attention(q, k, v, given, layout)
