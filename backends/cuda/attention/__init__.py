"""Our Triton attention, as kernels of the backend."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ....backend_api import Kernel
from ....backend_api.calls import AttentionCall
from ....backend_api.codes import EVERY_CODEC
from ..device import Device
from ..guard import guarded
from ..tables import Recent
from . import binding, derivatives, fp8, self_check, tuning

_OPTIONS = frozenset({
    "causal", "window", "mask", "bias", "extra_bias", "alibi_slopes", "softcap", "sinks",
    "q_offset", "q_lengths", "kv_lengths", "return_lse",
    "key_range", "block_mask", "block_size", "dropout_p", "seed", "mods", "mod_origins",
})  # fmt: skip
_PACKING = "cu_seqlens_q", "cu_seqlens_k"
MOST_HEAD_DIM = 256
_MOST_LATENT_VALUES = 512
_MOST_TOKENS = 2**29
"""Indices within a head are int32, and sums of three of them must be too."""
_MOST_ALIBI_TOKENS = 2**23
"""Distances are taken in float32."""


def _declines(call: AttentionCall) -> str | None:
    sizes = call.sizes
    if call.dtype == "float64" or call.k.dtype == torch.float64:
        return "computes in float32, so float64 would lose precision"
    if call.pages and call.pages.v_is_in_k:
        if (
            sizes.value_dim > _MOST_LATENT_VALUES
            or sizes.head_dim - sizes.value_dim > MOST_HEAD_DIM
        ):
            return f"takes latents of up to {_MOST_LATENT_VALUES} values and {MOST_HEAD_DIM} more"
    elif max(sizes.head_dim, sizes.value_dim) > MOST_HEAD_DIM:
        return f"takes head sizes up to {MOST_HEAD_DIM}"
    if call.key_indices is not None:
        if call.key_range is not None or call.block_size or call.key_centers:
            return "takes key_indices with no key_range, block_mask or key centers"
        if sizes.queries * (sizes.q_heads // sizes.kv_heads + tuning.MOST_ROWS) > _MOST_TOKENS:
            return "takes fewer queries with key_indices"
    if call.return_max and call.sinks is not None:
        return "does not handle return_max beside sinks"
    if sizes.q_heads == 0:
        return "needs a query head"
    reach = max(sizes.keys, sizes.queries)
    if call.key_positions is not None:
        reach = max(reach, int(call.key_positions.max(initial=0)))
    if max(reach, sizes.queries * sizes.q_heads // sizes.kv_heads) > _MOST_TOKENS:
        return f"takes up to {_MOST_TOKENS} tokens"
    if call.alibi_slopes is not None and reach > _MOST_ALIBI_TOKENS:
        return f"takes up to {_MOST_ALIBI_TOKENS} tokens with ALiBi"
    return None


def has_fp8(device: Device) -> bool:
    return device.card.capability >= 89


def kernels(device: Device) -> list[Kernel]:
    """The first is that of `attention`."""
    is_trusted = device.emulated or device.card.capability in self_check.PROVEN
    failure = self_check.SelfCheck(device).failure

    def kernel(
        op: Any, bound: Callable[[Any], binding.Run], declines: Callable[..., Any], *more: str
    ) -> Kernel:
        def bind(call: Any) -> Any:
            if reason := declines(call):
                return reason
            run = guarded(bound(call))
            return run if is_trusted else failure(op, run, call) or run

        features = _OPTIONS | {*more}
        return Kernel(
            name="triton",
            op=op,
            bind=guarded(bind),
            features=features,
            codecs=EVERY_CODEC,
            trusted=True,
        )

    def fp8_declines(call: AttentionCall) -> str | None:
        if not has_fp8(device):
            return "needs FP8 tensor cores, which came with sm_89"
        if call.mods is not None:
            return "does not handle mods"
        return "takes no empty array" if 0 in call.sizes else _declines(call)

    def derivative_declines(call: Any) -> str | None:
        has_dbias = getattr(call, "wants_dbias", False) or getattr(call, "dbias", None) is not None
        if has_dbias and call.forward.mods is not None:
            return "does not handle a bias's derivative beside mods"
        return _declines(call.forward)

    attend = partial(binding.with_launches, device, Recent())
    attend_fp8, vjp, jvp = (
        partial(binding.with_tables, device, work)
        for work in (fp8.attend, derivatives.vjp, derivatives.jvp)
    )
    of_caches = "pages", "codes", "key_centers", "key_positions", "cu_seqlens_q"
    forward_only = "key_indices", "return_max", "invariant"
    of_vjp = "wants_dbias", "d_lse", "wants_dmod_arrays"
    return [
        kernel("attention", attend, _declines, *_PACKING, "block_table", *forward_only),
        kernel("cache_attention", attend, _declines, *of_caches, *forward_only),
        kernel("flash_attention_fp8", attend_fp8, fp8_declines),
        kernel("attention_vjp", vjp, derivative_declines, *_PACKING, *of_vjp),
        kernel("attention_jvp", jvp, derivative_declines, *_PACKING, "dbias", "dsinks"),
    ]
