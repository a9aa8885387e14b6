"""Sends torch's own `scaled_dot_product_attention` to our kernels."""

import threading
from typing import Any, Self

import torch
from torch import Tensor

from ..backend_api import ArgumentError, ArgumentTypeError
from .drop_in import served

_OPERATOR = torch.ops.aten.scaled_dot_product_attention.default
# The second of each pair is reached when autograd is skipped, as under `inference_mode`.
_KEYS = "AutogradCPU", "CPU", "AutogradCUDA", "CUDA"


def _kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    # From inside a kernel, an autograd Function can't reach the transforms of `torch.func`.
    if torch.compiler.is_compiling() or torch._C._functorch.peek_interpreter_stack() is None:
        try:
            if (out := served(*arguments, scale, enable_gqa)) is not None:
                return out
        except (ArgumentError, ArgumentTypeError):
            pass  # Code that nobody edited expects torch's own errors.
    return _OPERATOR.decompose(*arguments, scale=scale, enable_gqa=enable_gqa)


class Patch:
    """One call of `patch`. The kernel stays registered while any is in force."""

    _lock = threading.Lock()
    _in_force = 0
    _library: Any = None

    def __init__(self) -> None:
        with Patch._lock:
            if not Patch._in_force:
                Patch._library = torch.library.Library("aten", "IMPL")
                for key in _KEYS:
                    Patch._library.impl(_OPERATOR, _kernel, key)
            Patch._in_force += 1
        self._is_undone = False

    def undo(self) -> None:
        """End this patch. A second call does nothing."""
        with Patch._lock:
            if not self._is_undone:
                self._is_undone = True
                Patch._in_force -= 1
                if not Patch._in_force:
                    Patch._library._destroy()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()


def patch() -> Patch:
    """Make torch's `scaled_dot_product_attention` act as our drop-in, in the whole process.

    It acts at once, however the function was imported, and reaches `nn.MultiheadAttention`. It is
    undone at the end of a `with` block, or by the result's `undo()`. Patches nest. Don't start or
    end one while another thread is in the function.
    """
    return Patch()
