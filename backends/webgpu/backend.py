"""The backend's kernels, and the backend itself."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ...backend_api import Backend, Kernel
from ...backend_api.calls import AxisCall, MaskedSoftmaxCall, NormCall
from ...backend_api.codes import EVERY_CODEC
from ...runtime.backend import GenericBackend
from .attention import cache_write, forward, vjp
from .device.array import Array
from .device.device import Device
from .layers import images, products, recurrent, rope, rows
from .layers.elementwise import apply
from .primitives import WebGpuPrimitives

Run = Callable[[Any], Any]
Check = Callable[[Any], str | None]


def _activation(op: str, call: Any) -> Run:
    function = "gelu_tanh_of" if getattr(call, "approximate", False) else f"{op}_of"
    dtype, parameter = call.x.dtype, float(getattr(call, "parameter", 0))
    return lambda call: apply(function, dtype, call.x, parameter=parameter)


def _long_axis(call: AxisCall) -> str | None:
    return rows.too_long(call.x, call.x.shape[call.axis])


def _long_rows(call: NormCall | MaskedSoftmaxCall) -> str | None:
    return rows.too_long(call[0], call[0].shape[-1])


def _unless(declines: Check, run: Run) -> Callable[[Any], Run | str]:
    """The `bind` of a kernel that has nothing to prepare, and declines by shape alone."""
    return lambda call: declines(call) or run


def _fused(op: Any, features: str = "", **how: Any) -> Kernel:
    return Kernel(name="fused", op=op, features=features.split(), trusted=True, **how)


KERNELS = (
    *(
        Kernel(
            name=name,
            op=op,
            bind=partial(forward.bind, name == "decode"),
            features=forward.DECODE_FEATURES if name == "decode" else forward.FEATURES,
            check=forward.declines,
            codecs=EVERY_CODEC,
            trusted=True,
        )
        for op in ("attention", "cache_attention")
        for name in ("decode", "flash")
    ),
    Kernel(
        name="flash",
        op="attention_vjp",
        bind=vjp.bind,
        features=vjp.FEATURES,
        check=vjp.declines,
        trusted=True,
    ),
    *(
        _fused(op, "invariant", bind=partial(_activation, op))
        for op in ("relu", "leaky_relu", "sigmoid", "silu", "mish", "softplus", "elu")
    ),
    _fused("gelu", "approximate invariant", bind=partial(_activation, "gelu")),
    _fused("softmax", "invariant", bind=_unless(_long_axis, partial(rows.softmax, False))),
    _fused("log_softmax", "invariant", bind=_unless(_long_axis, partial(rows.softmax, True))),
    _fused(
        "softmax_scaled_masked", "mask bias", bind=_unless(_long_rows, rows.softmax_scaled_masked)
    ),
    _fused(
        "layer_norm", "weight bias invariant", bind=_unless(_long_rows, partial(rows.norm, True))
    ),
    _fused(
        "rms_norm", "weight bias invariant", bind=_unless(_long_rows, partial(rows.norm, False))
    ),
    _fused(
        "batch_norm",
        "weight bias training",
        bind=_unless(images.batch_norm_declines, images.batch_norm),
    ),
    _fused("rope", "interleaved rotary_dim inv_freq invariant", bind=rope.bind),
    _fused("linear", "bias weight_dtype invariant", bind=products.bind_linear),
    _fused(
        "conv2d",
        "bias stride padding dilation groups",
        run=images.conv2d,
        check=images.conv_declines,
    ),
    *(
        _fused(
            op,
            "padding count_include_pad",
            run=partial(images.pool2d, is_maximum=op == "max_pool2d"),
            check=images.pool_declines,
        )
        for op in ("max_pool2d", "avg_pool2d")
    ),
    *recurrent.KERNELS,
    _fused("update_cache", "codec invariant", bind=cache_write.bind),
)


def backend_on(device: Device) -> Backend[Array]:
    return GenericBackend(
        WebGpuPrimitives(device),
        name="webgpu",
        device=device.name,
        kernels=KERNELS,
        invariant_primitives=True,
        emulated=device.is_software,
        details={
            "driver": device.adapter.info["description"],
            "subgroups": "yes" if device.features else "no",
            "largest binding": f"{device.limits.binding / 2**20:.0f} MiB",
            "largest array": f"{device.limits.buffer / 2**20:.0f} MiB",
        },
    )
