"""The paged, copy-on-write KV cache."""
