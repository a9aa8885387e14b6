"""torch's cuDNN and flash attention, for the calls to which they give the contract's meaning.

They multiply a hidden key's V by a weight of 0, which doesn't cancel a NaN. So a causal call is
followed by a kernel of ours that mends its results, and that ends at once if they need no mending.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention, can_use_flash_attention

from ...backend_api import Kernel
from ...backend_api.calls import COARSE_LSE, AttentionCall, AttentionGradients, AttentionVjpCall
from ...backend_api.dtypes import HALVES
from ...backend_api.plan import AttentionPlan
from ...fallback.defaults import completed
from ...runtime.dispatch import Dispatcher
from .attention import forward as ours
from .attention.tuning import fitting
from .device import Device
from .guard import guarded
from .primitives import TorchPrimitives
from .tables import Tables

_FEATURES = frozenset({"causal", "q_offset", "return_lse"})
_MOST_GRID = 65_535
_LEAST_CUDNN_QUERIES = 64
_MOST_VJP_HEAD_DIM = 192
_MOST_ENTRY = 1e17
"""Below this, no product of two vectors can overflow float32."""

Attend = Callable[[AttentionCall], tuple[Tensor, Tensor | None]]


def _diagonal(call: AttentionCall) -> int | None:
    """The last key that query 0 sees, or None if every query sees every key."""
    sizes = call.sizes
    offset = sizes.keys - sizes.queries if call.q_offset is None else int(call.q_offset[0])
    return offset if call.causal and offset < sizes.keys - 1 else None


def _is_plainly_laid_out(x: Tensor) -> bool:
    *outer, inner = x.stride()
    reach = sum(stride * size for stride, size in zip(outer, x.shape, strict=False) if size > 1)
    is_aligned = x.data_ptr() % 16 == 0 and all(stride and stride % 8 == 0 for stride in outer)
    return bool(inner == 1 and is_aligned and reach < 2**31)


def _are_moderate(*arrays: Tensor) -> bool:
    """This waits for the GPU, which a graph can't do."""
    if torch.cuda.is_current_stream_capturing():
        return False
    peaks = torch.stack([torch.linalg.vector_norm(x, math.inf) for x in arrays])
    return bool(peaks.max().float() < _MOST_ENTRY)


def _neither_takes(call: AttentionCall) -> str | None:
    sizes = call.sizes
    if call.dtype not in HALVES:
        return "takes only float16 and bfloat16"
    if 0 in sizes:
        return "takes no empty array"
    if not 1e-10 <= call.scale <= 1e10:
        return "finds each row's peak before it scales, which needs an ordinary positive scale"
    if sizes.head_dim % 8 or sizes.head_dim != sizes.value_dim or sizes.head_dim > 256:
        return "needs D and Dv equal, a multiple of 8 and at most 256"
    if max(sizes.batch, sizes.q_heads) > _MOST_GRID:
        return f"takes at most {_MOST_GRID} rows or heads"
    if call.causal and call.q_offset is not None and (call.q_offset != call.q_offset[0]).any():
        return "takes one q_offset for all rows"
    if not all(map(_is_plainly_laid_out, (call.q, call.k, call.v))):
        return "needs packed vectors on 16-byte boundaries, no broadcast, and 32-bit offsets"
    return None


def _torch_refuses(can_use: Callable[[Any], bool], call: AttentionCall, causal: bool) -> str | None:
    is_grouped = call.sizes.q_heads != call.sizes.kv_heads
    if can_use(SDPAParams(call.q, call.k, call.v, None, 0.0, causal, is_grouped)):
        return None
    return "torch has it turned off, or can't use it for these sizes on this GPU"


def _flash_declines(call: AttentionCall) -> str | None:
    if reason := _neither_takes(call):
        return reason
    diagonal = _diagonal(call)
    if diagonal is not None and not 0 <= diagonal == call.sizes.keys - call.sizes.queries:
        return "is causal only with the last query on the last key, and no empty row"
    # Asked without `causal`, which torch would take to mean top-left.
    return _torch_refuses(can_use_flash_attention, call, False)


def _flash(call: AttentionCall) -> tuple[Tensor, Tensor | None]:
    out, lse, *_ = torch.ops.aten._scaled_dot_product_flash_attention(
        call.q, call.k, call.v, 0.0, _diagonal(call) is not None, False, scale=call.scale
    )
    if not call.return_lse:
        return out, None
    # No row is empty here, and for one that holds NaN it writes an infinite lse.
    return out, lse.nan_to_num(math.nan, math.nan, math.nan)


def _flash_vjp_declines(call: AttentionVjpCall) -> str | None:
    if reason := _flash_declines(call.forward):
        return reason
    if call.forward.sizes.head_dim > _MOST_VJP_HEAD_DIM:
        return f"has a vjp for head sizes up to {_MOST_VJP_HEAD_DIM} on every card"
    # This waits for the GPU, which a graph can't do.
    if torch.cuda.is_current_stream_capturing() or not call.lse.abs().max() < COARSE_LSE:
        return f"trusts every lse, so each must be known to be under {COARSE_LSE:.0f} in size"
    hides_keys = _diagonal(call.forward) is not None
    if hides_keys and not _are_moderate(*call.forward[:3], call.d_out):
        return "lets hidden keys into its gradients unless every entry is finite and moderate"
    return None


def _flash_vjp(call: AttentionVjpCall) -> AttentionGradients:
    forward, sizes = call.forward, call.forward.sizes
    d_out, out = (
        x if _is_plainly_laid_out(x) else x.clone(memory_format=torch.contiguous_format)
        for x in (call.d_out, call.out)
    )
    no_seed = out.new_empty(2, dtype=torch.uint64)
    dq, dk, dv = torch.ops.aten._scaled_dot_product_flash_attention_backward(
        d_out, forward.q, forward.k, forward.v, out, call.lse.contiguous(), None, None,
        sizes.queries, sizes.keys, 0.0, _diagonal(forward) is not None, no_seed, no_seed[0],
        scale=forward.scale,
    )  # fmt: skip
    return AttentionGradients(dq, dk, dv, None, None)


def _cudnn_declines(call: AttentionCall) -> str | None:
    if reason := _neither_takes(call):
        return reason
    if call.sizes.queries < _LEAST_CUDNN_QUERIES:
        return "builds a plan for each new length, which a decode step can't afford"
    if _diagonal(call) not in (None, 0):
        return "is causal only with the first query on the first key"
    return _torch_refuses(can_use_cudnn_attention, call, _diagonal(call) is not None)


def _cudnn(call: AttentionCall) -> tuple[Tensor, Tensor | None]:
    out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        call.q, call.k, call.v, None, call.return_lse, 0.0, _diagonal(call) is not None, False,
        scale=call.scale,
    )  # fmt: skip
    return out, lse.reshape(out.shape[:3]) if call.return_lse else None


def _seen_keys(call: AttentionCall, diagonal: int) -> AttentionCall:
    """Without the keys that no query sees, so that the last query sees them all."""
    keys = diagonal + call.sizes.queries
    if keys >= call.sizes.keys:
        return call
    k, v = call.k[:, :, :keys], call.v[:, :, :keys]
    return call._replace(k=k, v=v, sizes=call.sizes._replace(keys=keys))


def _mended(device: Device, attend: Attend, diagonal: int, call: AttentionCall) -> Attend:
    # All sequences are alike, so the tables are empty and serve any stream.
    tables = Tables(device, AttentionPlan(_seen_keys(call, diagonal)))
    latest: tuple[object, Any] = None, None

    @fitting
    def first_call(call: AttentionCall, out: Tensor, lse: Tensor | None) -> Any:
        mend = ours.mender(tables, call)
        mend(call, out, lse)
        return mend

    def run(call: AttentionCall) -> tuple[Tensor, Tensor | None]:
        nonlocal latest
        call = _seen_keys(call, diagonal)
        out, lse = attend(call)
        lse = None if lse is None else lse.contiguous()
        layout, (known, mend) = [x.stride() for x in (*call[:3], out)], latest
        if layout == known:
            mend(call, out, lse)
        else:
            latest = layout, first_call(call, out, lse)
        return out, lse

    return run


def kernels(device: Device, triton: Kernel) -> list[Kernel]:
    """In the order in which torch itself would try them. `triton` is our kernel of `attention`."""
    fallback = Dispatcher("torch's kernels", completed(TorchPrimitives(device)), {})

    def bind(attend: Attend, call: AttentionCall) -> Attend:
        if (diagonal := _diagonal(call)) is None:
            return guarded(attend)
        if triton.declines(call) is None:
            return guarded(_mended(device, attend, diagonal, call))

        def unmended(call: AttentionCall) -> Any:
            is_safe = _are_moderate(call.k, call.v)
            return attend(call) if is_safe else fallback.run("attention", call)

        return guarded(unmended)

    kernel = partial(Kernel, op="attention", features=_FEATURES, trusted=True)
    cudnn, flash = (
        kernel(name=name, bind=guarded(partial(bind, attend)), check=guarded(declines))
        for name, attend, declines in (
            ("cudnn", _cudnn, _cudnn_declines),
            ("flash", _flash, _flash_declines),
        )
    )
    vjp = kernel(
        name="flash",
        op="attention_vjp",
        run=guarded(_flash_vjp),
        check=guarded(_flash_vjp_declines),
    )
    return [cudnn, flash, vjp] if 90 <= device.card.capability < 120 else [flash, cudnn, vjp]
