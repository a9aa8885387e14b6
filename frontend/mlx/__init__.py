"""Attention for MLX programs, under MLX's transforms, and a paged cache for mlx-lm."""

from .cache import PagedCache
from .drop_in import scaled_dot_product_attention
from .functional import attention

__all__ = ["PagedCache", "attention", "scaled_dot_product_attention"]
