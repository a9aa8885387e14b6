"""The public methods, one class a protocol. Each checks its arguments, then dispatches.

They inherit their docstrings from the protocols.
"""
