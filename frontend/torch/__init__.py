"""Attention on torch tensors, with autograd, forward mode, autocast and `torch.compile`."""

from .drop_in import scaled_dot_product_attention
from .functional import attention
from .patching import patch

__all__ = ["attention", "patch", "scaled_dot_product_attention"]
