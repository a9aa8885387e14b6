"""The backend's kernels, and the backend itself."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ...backend_api import Backend, Kernel
from ...backend_api.calls import AxisCall, GeluCall, MaskedSoftmaxCall, NormCall
from ...runtime.backend import GenericBackend
from .attention import cache_write, forward
from .device.array import Array
from .device.device import Device
from .layers import images, products, rope, rows
from .layers.elementwise import apply
from .primitives import WebGpuPrimitives


def _activation(function: str, call: Any) -> Array:
    return apply(function, call.x.dtype, call.x, parameter=float(getattr(call, "parameter", 0)))


def _gelu(call: GeluCall) -> Array:
    return _activation("gelu_tanh_of" if call.approximate else "gelu_of", call)


def _long_axis(call: AxisCall) -> str | None:
    return rows.too_long(call.x, call.x.shape[call.axis])


def _long_rows(call: NormCall | MaskedSoftmaxCall) -> str | None:
    return rows.too_long(call[0], call[0].shape[-1])


def _fused(
    op: Any,
    run: Callable[[Any], Any],
    features: str = "",
    check: Callable[[Any], str | None] | None = None,
) -> Kernel:
    return Kernel(name="fused", op=op, run=run, features=features.split(), check=check)


KERNELS = (
    *(
        Kernel(
            name=name,
            op=op,
            run=partial(forward.attention, name == "decode"),
            features=forward.FEATURES,
            check=partial(forward.declines, name == "decode"),
        )
        for op in ("attention", "cache_attention")
        for name in ("decode", "flash")
    ),
    *(
        _fused(op, partial(_activation, f"{op}_of"))
        for op in ("relu", "leaky_relu", "sigmoid", "silu", "mish", "softplus", "elu")
    ),
    _fused("gelu", _gelu, "approximate"),
    _fused("softmax", partial(rows.softmax, is_log=False), check=_long_axis),
    _fused("log_softmax", partial(rows.softmax, is_log=True), check=_long_axis),
    _fused("softmax_scaled_masked", rows.softmax_scaled_masked, "mask bias", _long_rows),
    _fused("layer_norm", partial(rows.norm, is_centred=True), "weight bias", _long_rows),
    _fused("rms_norm", partial(rows.norm, is_centred=False), "weight bias", _long_rows),
    _fused("batch_norm", images.batch_norm, "weight bias training", images.batch_norm_declines),
    _fused("rope", rope.rope, "interleaved rotary_dim inv_freq"),
    _fused("linear", products.linear, "bias weight_dtype"),
    _fused("conv2d", images.conv2d, "bias stride padding dilation groups", images.conv_declines),
    *(
        _fused(
            op,
            partial(images.pool2d, is_maximum=op == "max_pool2d"),
            "padding count_include_pad",
            images.pool_declines,
        )
        for op in ("max_pool2d", "avg_pool2d")
    ),
    _fused("update_cache", cache_write.update_cache, "codec", cache_write.declines),
)


def backend_on(device: Device) -> Backend[Array]:
    return GenericBackend(
        WebGpuPrimitives(device),
        name="webgpu",
        device=device.name,
        kernels=KERNELS,
        emulated=device.is_software,
        details={
            "driver": device.adapter.info["description"],
            "subgroups": "yes" if device.features else "no",
            "largest binding": f"{device.limits.binding / 2**20:.0f} MiB",
            "largest array": f"{device.limits.buffer / 2**20:.0f} MiB",
        },
    )
