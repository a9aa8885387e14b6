"""Attention on torch tensors, with autograd, forward mode, autocast and `torch.compile`."""

from .functional import attention, scaled_dot_product_attention

__all__ = ["attention", "scaled_dot_product_attention"]
