"""An adapter, its memory and its arrays."""
