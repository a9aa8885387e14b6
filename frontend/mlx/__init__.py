"""Attention for MLX programs, with our derivatives, so that `mx.grad` and `mx.jvp` work."""

from .functional import attention

__all__ = ["attention"]
