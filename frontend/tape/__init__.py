"""Reverse-mode derivatives of whole ops, on any backend."""

from .recording import Handle, Tape

__all__ = ["Handle", "Tape"]
