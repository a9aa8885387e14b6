"""Which ops an invariant view may run on generic code. It refuses any other that no kernel takes.

Generic code that sums does so through the backend's `sum` or `matmul`, whose order we don't know.
"""

EXACT = frozenset({
    "asarray", "to_numpy", "full", "arange", "cast", "contiguous", "synchronize",
    "reshape", "permute", "transpose", "slice", "expand", "concat", "take", "embedding",
    "split_heads", "merge_heads", "attention_reshape", "split_lse",
    "less", "equal", "where", "mask_fill", "clamp", "maximum", "max", "argmax", "topk", "relu",
    "create_cache", "cache_step", "step.read", "update_cache", "get_cache", "cache_length",
    "clear_cache", "clone_cache", "truncate_cache", "reorder_cache", "save_cache", "load_cache",
    "quantize_cache", "evict_by_entropy", "evict_cache", "set_cache_entropy", "unpickling",
})  # fmt: skip
"""These move or compare numbers, or round each one in the only right way."""

ELEMENTWISE = frozenset({
    "add", "sub", "mul", "div", "exp", "expm1", "log", "log1p", "sqrt", "tanh", "sin", "cos",
    "erfc", "leaky_relu", "sigmoid", "silu", "mish", "softplus", "elu", "gelu", "rope",
    "merge_attention", "causal_conv1d",
})  # fmt: skip
"""These are invariant if the backend's elementwise primitives are."""
