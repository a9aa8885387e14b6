"""Argument checks, shared by every backend so that errors are the same everywhere."""
