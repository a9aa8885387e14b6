"""Every op's algorithm, written once on the primitives."""
