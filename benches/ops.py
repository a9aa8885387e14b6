"""The layers, activations and arithmetic on a few million elements, beside torch's eager ops."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..backend_api.dtypes import numpy_dtype
from ..backend_api.primitives import Shape
from .timing import Measurement, Setup, race


class Positive(NamedTuple):
    shape: Shape


class Indices(NamedTuple):
    shape: Shape
    stop: int


class OpWork(NamedTuple):
    op: str
    detail: str
    inputs: tuple[Any, ...]
    """Shapes of normal noise, or one of the two classes above."""
    settings: tuple[Any, ...] = ()
    dtype: str = "float32"

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.op, self.detail, self.dtype)))


_X, _ROW, _LOGITS = (2048, 2048), (2048,), (64, 49152)
_IMAGES, _SMALL_IMAGES = (8, 64, 112, 112), (32, 2048, 7, 7)
_STATISTICS = (64,), Positive((64,)), (64,), (64,)
_ACTIVATIONS = "relu", "leaky_relu", "sigmoid", "gelu", "silu", "mish", "softplus", "elu", "tanh"
_FLOAT32 = (
    *(OpWork(op, "", (_X,)) for op in (*_ACTIVATIONS, "exp")),
    OpWork("gelu", "tanh", (_X,), ("tanh",)),
    *(OpWork(op, "", (Positive(_X),)) for op in ("log", "sqrt")),
    *(OpWork(op, "", (_X, _X)) for op in ("add", "sub", "mul", "div", "maximum")),
    OpWork("add", "a row", (_X, _ROW)),
    OpWork("mul", "a number", (_X,), (0.1,)),
    OpWork("softmax", "rows of 2048", (_X,), (-1,)),
    OpWork("softmax", "rows of 197", ((96, 197, 197),), (-1,)),
    OpWork("softmax", "21 channels", ((4, 21, 224, 224),), (1,)),
    OpWork("log_softmax", "rows of 49152", (_LOGITS,), (-1,)),
    OpWork("argmax", "rows of 49152", (_LOGITS,), (-1,)),
    OpWork("topk", "50 of 49152", (_LOGITS,), (50,)),
    OpWork("topk", "8 of 128", ((16384, 128),), (8,)),
    OpWork("layer_norm", "", (_X, _ROW, _ROW)),
    OpWork("rms_norm", "", (_X, _ROW)),
    OpWork("rope", "", ((1, 32, 1024, 128),), (np.arange(1024),)),
    OpWork("batch_norm", "", (_IMAGES, *_STATISTICS)),
    OpWork("batch_norm", "training", (_IMAGES, *_STATISTICS), (True,)),
    OpWork("dropout", "", (_X,), (0.1, True)),
    OpWork("embedding", "", (Indices((2048,), 8192), (8192, 2048))),
    OpWork("max_pool2d", "3x3 by 2", (_IMAGES,), (3, 2, 1)),
    OpWork("avg_pool2d", "2x2", (_IMAGES,), (2,)),
    OpWork("avg_pool2d", "all of 7x7", (_SMALL_IMAGES,), (7,)),
    OpWork("avg_pool2d", "all of 112x112", (_IMAGES,), (112,)),
    OpWork("conv2d", "depthwise 3x3", ((8, 144, 56, 56), (144, 1, 3, 3), (144,)), (1, 1, 1, 144)),
    OpWork("conv2d", "depthwise 7x7", ((8, 384, 14, 14), (384, 1, 7, 7), (384,)), (1, 3, 1, 384)),
    OpWork("conv2d", "7x7 by 2 on 224x224", ((4, 3, 224, 224), (64, 3, 7, 7), (64,)), (2, 3)),
    OpWork("conv2d", "3x3 on 56x56", ((4, 64, 56, 56), (64, 64, 3, 3), (64,)), (1, 1)),
    OpWork("conv2d", "3x3 on 7x7", ((4, 512, 7, 7), (512, 512, 3, 3), (512,)), (1, 1)),
    OpWork("conv2d", "1x1 on 14x14", ((4, 1024, 14, 14), (256, 1024, 1, 1), (256,))),
    OpWork("linear", "1 row", ((1, 2048), (8192, 2048))),
    OpWork("linear", "512 rows", ((512, 1024), (1024, 1024), (1024,))),
)
WORKLOADS = (*_FLOAT32, *(work._replace(dtype="bfloat16") for work in _FLOAT32))


def _host_input(spec: Any, dtype: str, rng: np.random.Generator) -> Any:
    if isinstance(spec, Indices):
        return rng.integers(spec.stop, size=spec.shape)
    if isinstance(spec, Positive):
        return (rng.random(spec.shape, np.float32) + 0.5).astype(numpy_dtype(dtype))
    return rng.standard_normal(spec, np.float32).astype(numpy_dtype(dtype))


def _torchs(work: OpWork, host: list[Any], dtype: str) -> Callable[[], Any]:
    import torch
    from torch.nn import functional

    x, *rest = (
        torch.tensor(each)
        if each.dtype == np.int64
        else torch.tensor(each.astype(np.float32), dtype=getattr(torch, dtype))
        for each in host
    )
    if work.op == "rope":  # As transformers writes it, with the cosines and sines at hand.
        dim = x.shape[3]
        angles = np.tile(work.settings[0][:, None] * 1e4 ** -(np.arange(0, dim, 2) / dim), 2)
        cos, sin = (torch.tensor(f(angles), dtype=x.dtype) for f in (np.cos, np.sin))
        return lambda: x * cos + torch.cat((-x[..., dim // 2 :], x[..., : dim // 2]), -1) * sin
    if work.op == "gelu" and work.settings:
        return partial(functional.gelu, x, approximate="tanh")
    function = getattr(functional, work.op, None) or getattr(torch, work.op)
    sizes = [x.shape[-1:]] if work.op in ("layer_norm", "rms_norm") else []
    return partial(function, x, *sizes, *rest, *work.settings)


def _check(work: OpWork, host: list[Any], ours: Any) -> None:
    """Against torch in float32, on the same rounded inputs."""
    right = _torchs(work, host, "float32")()
    right = (right[0] if isinstance(right, tuple) else right).numpy()
    if work.op == "dropout":  # The two drop different elements.
        right = np.where(ours == 0, 0, host[0].astype(np.float32) / (1 - work.settings[0]))
        if abs((ours == 0).mean() - work.settings[0]) > 0.02:
            raise AssertionError(f"anyattn dropped {(ours == 0).mean():.0%} in {work}")
    share = 0 if right.dtype == np.int64 else 1e-4 if work.dtype == "float32" else 1e-2
    error = np.abs(ours.astype(right.dtype) - right).max()
    if not error <= share * np.abs(right).max():
        raise AssertionError(f"anyattn and torch differ by {error:.3g} in {work}")


def contenders(be: Any, work: OpWork) -> dict[str, Callable[[], Any]]:
    """Our call, once its result is checked, and torch's."""
    rng = np.random.default_rng(0)
    host = [_host_input(spec, work.dtype, rng) for spec in work.inputs]
    call = partial(getattr(be, work.op), *map(be.asarray, host), *work.settings)

    def ours() -> Any:
        result = call()
        result = result[0] if isinstance(result, tuple) else result
        be.synchronize(result)
        return result

    _check(work, host, be.to_numpy(ours()))
    return {"anyattn": ours, "torch": _torchs(work, host, work.dtype)}


def beside_torch(setup: Setup, work: OpWork) -> Measurement:
    import torch

    torch.set_num_threads(setup.threads)
    seconds = race(contenders(setup.backend, work), setup.rounds)
    return Measurement(seconds, {"speed": seconds["torch"] / seconds["anyattn"]})
