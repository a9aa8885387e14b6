"""The gated delta rule and the causal convolution, as transformers' layers call them."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN

from ..torch import causal_conv1d, gated_delta_rule

DELTA_RULES = {
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
    "chunk_kimi_delta_attention",
    "recurrent_kimi_delta_attention",
}


class PagedState:
    """What a cache gives a layer in place of a state, which a step reads and writes in place."""

    def causal_conv1d(self, x: Tensor, *weights: Any, activation: str | None) -> Tensor:
        """x is `[B, T, C]`, and so is the result."""
        raise NotImplementedError

    def gated_delta_rule(self, *operands: Tensor, normalize: bool) -> Tensor:
        """q, k, v, g and beta each begin with `[B, H, T]`, and so does the result."""
        raise NotImplementedError


@functools.cache
def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def delta_rule(
    theirs: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    g: Tensor,
    beta: Tensor,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """The tensors and the output begin with `[B, T, H]`."""
    state, normalize = options.get("initial_state"), options.get("use_qk_l2norm_in_kernel", False)
    is_paged = isinstance(state, PagedState)
    # flash-linear-attention has tuned kernels for long sequences, where ours has the fallback.
    if not is_paged and query.is_cuda and query.shape[1] > 1 and _is_installed("fla"):
        result: tuple[Tensor, Tensor | None] = theirs(query, key, value, g=g, beta=beta, **options)
        return result
    gates = (x if x.dtype == value.dtype else x.float() for x in (g, beta))
    operands = [x.transpose(1, 2) for x in (query.to(value), key.to(value), value, *gates)]
    if isinstance(state, PagedState):
        return state.gated_delta_rule(*operands, normalize=normalize).transpose(1, 2), None
    out, state = gated_delta_rule(
        *operands,
        state=None if state is None else state.float(),
        normalize=normalize,
        cu_seqlens=options.get("cu_seqlens", options.get("cu_seq_lens_q")),
    )
    return out.transpose(1, 2), state if options.get("output_final_state") else None


def convolve(
    theirs: Callable[..., Tensor],
    conv1d: torch.nn.Conv1d,
    hidden_states: Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **others: Any,
) -> Tensor:
    """A layer's convolution of `[B, C, T]`, with its state in the cache."""
    x, tokens, weights = hidden_states, hidden_states.shape[2], (conv1d.weight[:, 0], conv1d.bias)
    state = hasattr(cache, "paged_state") and cache.paged_state(layer_idx, f"conv{state_idx}")
    if state:
        return _convolved(state.causal_conv1d, x, weights, activation)
    if others.get("dilation", 1) != 1 or (x.is_cuda and _is_installed("causal_conv1d")):
        return theirs(conv1d, x, cache, layer_idx, activation, state_idx, **others)
    if cache is not None:  # It puts the inputs that it has kept in front.
        x = cache.update_conv_state(x, layer_idx, state_idx, conv_kernel_size=conv1d.kernel_size[0])
    bounds = others.get("cu_seq_lens_q")
    if bounds is None and (documents := others.get("seq_idx")) is not None:
        counts = documents.flatten().unique_consecutive(return_counts=True)[1]
        bounds = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
    if bounds is not None:
        bounds = torch.cat([bounds[:1], bounds[1:] + (x.shape[2] - tokens)])

    def op(*operands: Any, activation: str | None) -> Tensor:
        return causal_conv1d(*operands, activation=activation, cu_seqlens=bounds)[0]

    return _convolved(op, x, weights, activation)[:, :, -tokens:]


def _convolved(
    op: Callable[..., Tensor], x: Tensor, weights: tuple[Any, ...], activation: str | None
) -> Tensor:
    is_silu = activation in ("silu", "swish")
    weights = tuple(w if w is None or w.dtype == x.dtype else w.float() for w in weights)
    out = op(x.transpose(1, 2), *weights, activation="silu" if is_silu else None).transpose(1, 2)
    return out if is_silu or activation is None else ACT2FN[activation](out)
