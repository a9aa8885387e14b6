"""Draws dropout's seed from torch's generator, once for both passes of a call."""

import torch
from torch import Tensor
from torch._functorch import config as partitioning
from torch.fx import traceback
from torch.utils.checkpoint import CheckpointPolicy

from ..backend_api import AnyAttnError


def drawn_seed(device: torch.device) -> Tensor:
    """From the generator that torch's own dropout would use, so checkpointing repeats it."""
    return torch.randint(-(2**63), 2**63 - 1, (), dtype=torch.int64, device=device)


def saved_seed(device: torch.device) -> Tensor:
    """`drawn_seed` for a call that has a backward pass, and that a compiler may be tracing.

    To meet a memory budget, the compiler would repeat the draw in the backward pass, with the
    generator moved on. It leaves alone a node that is marked as checkpointing marks those it saves.
    """
    if not (torch.compiler.is_compiling() and traceback.has_preserved_node_meta()):
        return drawn_seed(device)
    if partitioning.activation_memory_budget == 0:
        # This is no ArgumentError, which `patch` would answer with torch's own wrong gradient.
        raise AnyAttnError(
            "activation_memory_budget is 0, so the graph can't keep dropout's seed for the "
            "backward pass; give a budget above 0"
        )
    marks = traceback.get_current_meta()
    before = marks.copy()
    marks["recompute"] = CheckpointPolicy.MUST_SAVE
    try:
        return drawn_seed(device)
    finally:
        marks.clear()
        marks.update(before)
