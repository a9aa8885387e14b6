"""Attention on torch tensors, with autograd, forward mode, autocast and `torch.compile`."""

from .drop_in import scaled_dot_product_attention
from .functional import attention
from .patching import patch
from .recurrent import causal_conv1d, gated_delta_rule

__all__ = [
    "attention",
    "causal_conv1d",
    "gated_delta_rule",
    "patch",
    "scaled_dot_product_attention",
]
