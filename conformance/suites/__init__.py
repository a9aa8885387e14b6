"""The cases. Each module has a generator, `cases`, and `SUITES` puts a root cause first."""

from . import (
    activations,
    attention,
    attention_helpers,
    cache,
    derivatives,
    errors,
    fp8_attention,
    full_cache,
    hard_attention,
    invariants,
    limits,
    modules,
    primitives,
    ring,
    signatures,
    tensors,
)

SUITES = (
    signatures,
    primitives,
    tensors,
    activations,
    modules,
    hard_attention,
    attention,
    attention_helpers,
    fp8_attention,
    ring,
    derivatives,
    cache,
    full_cache,
    invariants,
    limits,
    errors,
)
