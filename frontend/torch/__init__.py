"""Attention on torch tensors, with autograd, forward mode, autocast and `torch.compile`."""

from .drop_in import scaled_dot_product_attention
from .flex import create_block_mask, flex_attention
from .functional import attention
from .parts import attention_mass, merge_attention
from .patching import patch
from .recurrent import causal_conv1d, gated_delta_rule

__all__ = [
    "attention",
    "attention_mass",
    "causal_conv1d",
    "create_block_mask",
    "flex_attention",
    "gated_delta_rule",
    "merge_attention",
    "patch",
    "scaled_dot_product_attention",
]
