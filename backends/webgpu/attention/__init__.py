"""Attention, and the writing of a cache."""
