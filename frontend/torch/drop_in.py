"""torch's `scaled_dot_product_attention`: its ranks, broadcasts and layouts, on our attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.attention.bias import CausalBias, CausalVariant

from ..backend_api import ArgumentError
from ..backend_api.checks import values
from ..backend_api.dtypes import FLOAT32_MAX
from . import direct, eager
from .arguments import checked_tensor
from .bridge import CPU, bridge_for
from .functional import attend, autocast
from .layouts import Layout
from .memory import check_storage

# Users may put our function in the place of the one in `torch.nn.functional`.
_torchs_own = torch._C._nn.scaled_dot_product_attention
# The last two stand for plain tensors while a graph is made.
_CLASSES = Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, whose `is_causal` is aligned top-left.

    torch's own function runs on other devices than cpu and cuda, on nested tensors and tensor
    subclasses, and under `sdpa_kernel(SDPBackend.MATH)`.
    """
    out = served(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if out is None:
        return _torchs_own(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    return out


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _allows_fused_kernels() -> bool:
    """`sdpa_kernel` turns them off for second derivatives, or for the plainest arithmetic."""
    return bool(
        torch._C._get_flash_sdp_enabled()
        or torch._C._get_mem_efficient_sdp_enabled()
        or torch._C._get_cudnn_sdp_enabled()
    )


def _is_foreign(x: Any) -> bool:
    if type(x) in _CLASSES:
        return bool(x.is_nested or not (x.is_cpu or x.is_cuda))
    return hasattr(x, "__torch_function__") and not isinstance(x, CausalBias)


def _number(name: str, x: Any) -> float:
    return values.number(name, x.item() if isinstance(x, Tensor) and not x.requires_grad else x)


def served(
    q: Any, k: Any, v: Any, mask: Any, dropout_p: Any, causal: Any, scale: Any, enable_gqa: Any
) -> Tensor | None:
    """The drop-in's result, or None if the call is one for torch."""
    if not _allows_fused_kernels():
        return None
    if (
        type(dropout_p) is float
        and not dropout_p
        and (scale is None or (type(scale) is float and abs(scale) <= FLOAT32_MAX))
        and type(causal) is type(enable_gqa) is bool
        and eager.is_simple_inference(q, k, v, mask)
    ):
        settings = causal, scale, enable_gqa
        if mask is None and q.is_cpu:
            out = direct.attention(CPU.be, _simple_call, settings, q, k, v)
            if out is not None:
                return out
        if asked := _simple_call(q, k, v, *settings, mask):
            bridge, (options, layout) = bridge_for(q.device), asked
            if mask is not None:
                options["mask"] = bridge.array(mask)
            return bridge.attention(q, k, v, options, layout)

    if any(_is_foreign(x) for x in (q, k, v, mask)):
        return None
    for name, x in (("query", q), ("key", k), ("value", v)):
        checked_tensor(name, x, False)
        if eager.is_unwatched():  # A cast or a broadcast would read it before the bridge looks.
            check_storage(x)
    scale = None if scale is None else _number("scale", scale)
    if scale is not None and not abs(scale) <= FLOAT32_MAX:
        return None
    top_left = causal = values.flag("is_causal", causal)
    if isinstance(mask, CausalBias):  # It stands for a mask, and holds none.
        top_left, causal = top_left or mask.variant == CausalVariant.UPPER_LEFT, True
        mask = None
    run = _fitted_when_run if torch.jit.is_tracing() else _fitted
    given = _number("dropout_p", dropout_p), scale, causal, top_left, bool(enable_gqa)
    return run(autocast(q), autocast(k), autocast(v), checked_tensor("attn_mask", mask), *given)


def _simple_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float | None,
    enable_gqa: bool,
    mask: Tensor | None = None,
) -> tuple[dict[str, Any], Layout] | None:
    """The options, but for the mask, and the layout of a call with no dropout, if it `_fits`."""
    if not _fits(q, k, v, enable_gqa):
        return None
    options: dict[str, Any] = {} if scale is None else {"scale": scale}
    if causal:
        options |= {"causal": True, "q_offset": None if q.shape[2] == k.shape[2] else 0}
    return options, None if q.is_contiguous() else _layout(q, k, v, mask, 0.0)


def _fits(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> bool:
    """Whether our attention takes them as they are, with nothing to broadcast."""
    of_q, of_k, of_v = q.shape, k.shape, v.shape
    return bool(
        len(of_q) == len(of_k) == len(of_v) == 4
        and of_q[0] == of_k[0] == of_v[0]
        and of_k[1] == of_v[1] != 0
        and (of_q[1] == of_k[1] or (enable_gqa and of_q[1] != 0 and of_q[1] % of_k[1] == 0))
    )


def _layout(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float) -> Layout:
    """Of a call that `_fits`. torch's fused kernels follow q, and its math path is contiguous."""
    if q.shape[3] != v.shape[3] or not q.stride(3) == k.stride(3) == v.stride(3) == 1:
        return None
    if q.is_cpu and (dropout_p or (mask is not None and (mask.requires_grad or mask.ndim == 3))):
        return None
    return "like_q"


def _as_rank_4(x: Tensor, leading: Sequence[int]) -> Tensor:
    """`[..., H, M, N]` as `[B, H, M, N]`, where B is all of `leading` together."""
    x = x.reshape((1,) * (len(leading) + 3 - x.ndim) + tuple(x.shape))
    return x.expand(*leading, *x.shape[-3:]).flatten(0, -4)


def _with_heads(x: Tensor, heads: int) -> Tensor:
    if x.shape[1] in (1, heads):
        return x.expand(-1, heads, -1, -1)
    return x.repeat_interleave(heads // x.shape[1], 1)


def _broadcast(
    operands: dict[str, Tensor], enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor, Sequence[int]]:
    """q, k and v as our attention takes them, and the axes that became its batch."""
    for name, x in operands.items():
        if x.ndim < 2:
            raise ArgumentError(f"{name} has shape {tuple(x.shape)}; it needs at least 2 axes")
    try:
        leading = torch.broadcast_shapes((1,), *(x.shape[:-3] for x in operands.values()))
    except RuntimeError as error:
        raise ArgumentError(f"the batch axes of query, key and value differ: {error}") from None
    q, k, v = (_as_rank_4(x, leading) for x in operands.values())

    counts = q.shape[1], k.shape[1], v.shape[1]
    heads = counts[0] if enable_gqa or counts[0] != 1 else max(counts)
    for count in counts[1:]:
        if not (count in (1, heads) or (enable_gqa and count and heads % count == 0)):
            raise ArgumentError(
                f"query, key and value have {counts} heads; they must be equal or 1, "
                "or with enable_gqa divide query's"
            )
    if not heads:  # Our attention needs a KV head even then.
        k, v = k.sum(1, keepdim=True), v.sum(1, keepdim=True)
    elif counts[1] != counts[2]:
        k, v = _with_heads(k, heads), _with_heads(v, heads)
    return _with_heads(q, heads), k, v, leading


def _fitted(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    scale: float | None,
    causal: bool,
    top_left: bool,
    enable_gqa: bool,
) -> Tensor:
    """Attention on torch's ranks and broadcasts. All that depends on a size is decided here."""
    fits, rank = _fits(q, k, v, enable_gqa), max(q.ndim, k.ndim, v.ndim)
    if not fits:
        q, k, v, leading = _broadcast({"query": q, "key": k, "value": v}, enable_gqa)
        if mask is not None and mask.ndim > 3 and len(leading) > 1:
            mask = _as_rank_4(mask, leading)
    options = {"mask": mask, "scale": scale, "causal": causal, "dropout_p": dropout_p}
    # A plain comparison would tie an exported graph to equal lengths, or to unequal ones.
    if top_left and not statically_known_true(q.shape[2] == k.shape[2]):
        options["q_offset"] = 0
    layout = _layout(q, k, v, mask, dropout_p) if fits else None
    out = attend(q, k, v, options, layout)
    if layout is None and out.requires_grad:
        # torch's math path doesn't save its output, so callers may change that in place.
        out = out.clone()
    return out if fits else out.reshape((*leading, *out.shape[1:])[-rank:])


# torch.jit.trace keeps the side of a branch that it saw, with no guard. It records an operator
# whole, so this one's branches are taken anew each time that the graph runs.
torch.library.define(
    "anyattn::fitted_attention",
    "(Tensor q, Tensor k, Tensor v, Tensor? mask, float dropout_p, float? scale, bool causal, "
    "bool top_left, bool enable_gqa) -> Tensor",
)
torch.library.impl("anyattn::fitted_attention", "CompositeImplicitAutograd", _fitted)
_fitted_when_run = torch.ops.anyattn.fitted_attention.default
