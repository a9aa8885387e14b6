"""Every op, written once on the primitives."""

from .backend import GenericBackend

__all__ = ["GenericBackend"]
