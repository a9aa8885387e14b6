"""The public methods, one class a protocol. Each checks its arguments, then dispatches."""
