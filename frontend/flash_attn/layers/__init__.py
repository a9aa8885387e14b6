"""The layers of FlashAttention 2 that models import beside its attention."""
