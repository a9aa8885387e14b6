"""The ops that can have kernels, each described once."""

from collections.abc import Callable
from typing import Any, NamedTuple

from . import calls
from .checks import Builder, activations, attention, attention_helpers, modules, recurrent, tensors


class Op(NamedTuple):
    name: str
    record: Any
    """The class of what its kernels receive."""
    check: Callable[..., Builder[Any]] | None
    """None for the ops of a cache, which makes their records itself."""
    fallback: str
    """The module of `anyattn.fallback` that has a function of the op's name."""


_ROWS: tuple[tuple[str, Any, Callable[..., Builder[Any]] | None, str], ...] = (
    ("attention", calls.AttentionCall, attention.attention, "attention.forward"),
    ("cache_attention", calls.AttentionCall, None, "attention.paged"),
    ("flash_attention_fp8", calls.AttentionCall, attention.attention, "attention.fp8"),
    ("attention_mass", calls.AttentionCall, attention.mass, "attention.mass"),
    ("attention_vjp", calls.AttentionVjpCall, attention.vjp, "attention.derivatives"),
    ("attention_jvp", calls.AttentionJvpCall, attention.jvp, "attention.derivatives"),
    ("update_cache", calls.CacheWriteCall, None, "pages"),
    (
        "softmax_scaled_masked",
        calls.MaskedSoftmaxCall,
        attention_helpers.masked_softmax,
        "attention.forward",
    ),
    ("merge_attention", calls.MergeCall, attention_helpers.merge, "attention.forward"),
    ("attention_reshape", calls.AttentionReshapeCall, attention_helpers.reshape, "attention.heads"),
    ("gated_delta_rule", calls.DeltaCall, recurrent.delta, "recurrent.delta"),
    ("gated_delta_rule_vjp", calls.DeltaVjpCall, recurrent.delta_vjp, "recurrent.delta"),
    ("causal_conv1d", calls.CausalConvCall, recurrent.causal_conv, "recurrent.convolution"),
    (
        "causal_conv1d_vjp",
        calls.CausalConvVjpCall,
        recurrent.causal_conv_vjp,
        "recurrent.convolution",
    ),
    ("argmax", calls.AxisCall, tensors.argmax, "top_k"),
    ("topk", calls.TopkCall, tensors.topk, "top_k"),
    ("linear", calls.LinearCall, modules.linear, "layers"),
    ("conv2d", calls.ConvCall, modules.conv2d, "images"),
    ("max_pool2d", calls.PoolCall, modules.pool2d, "pooling"),
    ("avg_pool2d", calls.PoolCall, modules.pool2d, "pooling"),
    ("batch_norm", calls.BatchNormCall, modules.batch_norm, "layers"),
    ("layer_norm", calls.NormCall, modules.norm, "layers"),
    ("rms_norm", calls.NormCall, modules.norm, "layers"),
    ("rope", calls.RopeCall, modules.rope, "rope"),
    ("relu", calls.ElementwiseCall, activations.elementwise, "activations"),
    ("sigmoid", calls.ElementwiseCall, activations.elementwise, "activations"),
    ("silu", calls.ElementwiseCall, activations.elementwise, "activations"),
    ("mish", calls.ElementwiseCall, activations.elementwise, "activations"),
    ("leaky_relu", calls.ParametricCall, activations.parametric, "activations"),
    ("softplus", calls.ParametricCall, activations.softplus, "activations"),
    ("elu", calls.ParametricCall, activations.parametric, "activations"),
    ("gelu", calls.GeluCall, activations.gelu, "activations"),
    ("softmax", calls.AxisCall, activations.along_axis, "activations"),
    ("log_softmax", calls.AxisCall, activations.along_axis, "activations"),
)

KERNEL_OPS = {row[0]: Op(*row) for row in _ROWS}
