"""Benchmarks of a backend beside its peers. `anyattn bench` runs them."""
