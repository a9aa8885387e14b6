"""Attention on the primitives: forward, derivatives, pages, FP8 and the ring."""
