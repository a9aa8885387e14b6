"""What is needed to attend to keys in parts, and to choose which keys to keep."""

from typing import Any

import torch
from torch import Tensor

from ..backend_api import ArgumentError
from ..backend_api.checks.options import DROPOUT, MOD_OPTIONS, RESULTS, check_names
from . import modded
from .arguments import checked_tensor, flattened, for_backend
from .bridge import bridge_for


@torch.compiler.disable  # type: ignore[untyped-decorator]
@torch.no_grad()  # type: ignore[untyped-decorator]
def attention_mass(q: Tensor, k: Tensor, **options: Any) -> Tensor:
    """`Backend.attention_mass` on tensors: the weight that each key gets, `[B, Hkv, S]`.

    The shapes, options and errors are those of that op. The result has no gradient.
    """
    check_names("attention_mass", options, without=(*RESULTS, *DROPOUT))
    bridge = bridge_for(checked_tensor("q", q, False).device)
    plain = {name: x for name, x in options.items() if name not in MOD_OPTIONS}
    given = for_backend(
        (*flattened(q, checked_tensor("k", k, False), k, plain), None, False), bridge
    )
    given = {name: x for name, x in given.items() if name not in DROPOUT}
    given |= modded.mod_options(bridge, *modded.recorded(options, q.device))
    return bridge.tensor(bridge.run(bridge.be.attention_mass, *map(bridge.array, (q, k)), **given))


def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    """The output and lse over two sets of keys, from those over each. It is differentiable.

    The outputs are `[..., Dv]` and the lses `[...]`. A part whose lse is -inf adds nothing.

    Raises:
        ArgumentError: the shapes disagree.
    """
    for name, x in ("out_a", out_a), ("lse_a", lse_a), ("out_b", out_b), ("lse_b", lse_b):
        checked_tensor(name, x, False)
    if out_a.shape != out_b.shape or not lse_a.shape == lse_b.shape == out_a.shape[:-1]:
        shapes = [tuple(x.shape) for x in (out_a, lse_a, out_b, lse_b)]
        raise ArgumentError(
            f"the shapes are {shapes}; each lse must lack only the outputs' last axis"
        )
    lses, outs = torch.stack([lse_a, lse_b]), torch.stack([out_a, out_b])
    is_empty = lses == -torch.inf
    has_no_keys = is_empty.all(0)
    lses = lses.masked_fill(has_no_keys, 0)  # Or the gradients of such a row would be NaN.
    out = (lses.softmax(0)[..., None] * outs.masked_fill(is_empty[..., None], 0)).sum(0)
    return out.to(out_a.dtype), lses.logsumexp(0).masked_fill(has_no_keys, -torch.inf)
