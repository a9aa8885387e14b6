"""`ModuleOps`."""

from typing import Any

from ...backend_api.checks import arrays, values
from ...backend_api.dtypes import FLOATS
from ...backend_api.primitives import AllPrimitives, Array
from ...backend_api.protocols import ModuleOps
from ...backend_api.protocols.module import IntOrPair
from ...fallback import layers
from ...fallback.expr import Expr
from ..binders import Work, generic
from .base import Methods
from .layout import take


@generic("dropout")
def _dropout(p: AllPrimitives, x: Any, seed: tuple[Any], prob: Any, training: Any) -> Work:
    """The seed comes in a tuple, which keeps it out of the signature."""
    arrays.array(p, "x", x)
    prob = values.finite("prob", prob, 0, 1)
    drops = values.flag("training", training) and prob > 0

    def work(x: Any, seed: tuple[Any]) -> Any:
        own = None if seed[0] is None else values.integer("seed", seed[0], 0, 2**64 - 1)
        return layers.dropout(Expr(p, x), prob, own) if drops else x

    return work


@generic("embedding")
def _embedding(p: AllPrimitives, indices: Any, weight: Any) -> Work:
    arrays.array(p, "weight", weight, FLOATS, ("V", "E"))
    return take(p, indices, weight, 0)


class ModuleMethods(Methods[Array], ModuleOps[Array]):
    def conv2d(
        self,
        x: Array,
        weight: Array,
        bias: Array | None = None,
        stride: IntOrPair = 1,
        padding: IntOrPair = 0,
        dilation: IntOrPair = 1,
        groups: int = 1,
    ) -> Array:
        return self._call("conv2d", (x, weight, bias), (stride, padding, dilation, groups))

    def max_pool2d(
        self,
        x: Array,
        kernel_size: IntOrPair,
        stride: IntOrPair | None = None,
        padding: IntOrPair = 0,
    ) -> Array:
        return self._call("max_pool2d", (x,), (kernel_size, stride, padding, True))

    def avg_pool2d(
        self,
        x: Array,
        kernel_size: IntOrPair,
        stride: IntOrPair | None = None,
        padding: IntOrPair = 0,
        *,
        count_include_pad: bool = True,
    ) -> Array:
        return self._call("avg_pool2d", (x,), (kernel_size, stride, padding, count_include_pad))

    def batch_norm(
        self,
        x: Array,
        running_mean: Array | None,
        running_var: Array | None,
        weight: Array | None = None,
        bias: Array | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
        *,
        return_stats: bool = False,
    ) -> Any:
        wanted = values.flag("return_stats", return_stats)
        operands = x, running_mean, running_var, weight, bias
        result = self._dispatcher.call("batch_norm", operands, (training, momentum, eps, wanted))
        return result if wanted else result[0]

    def dropout(self, x: Array, prob: float, training: bool, *, seed: int | None = None) -> Array:
        return self._call("dropout", (x, (seed,)), (prob, training))

    def linear(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        return self._call("linear", (x, weight, bias))

    def embedding(self, indices: Any, weight: Array) -> Array:
        return self._call("embedding", ((indices,), weight))

    def layer_norm(
        self, x: Array, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
    ) -> Array:
        return self._call("layer_norm", (x, weight, bias), (eps,))

    def rms_norm(self, x: Array, weight: Array | None = None, eps: float = 1e-6) -> Array:
        return self._call("rms_norm", (x, weight, None), (eps,))

    def rope(
        self,
        x: Array,
        positions: Any,
        *,
        base: float = 10000.0,
        interleaved: bool = False,
        rotary_dim: int | None = None,
        inv_freq: Array | None = None,
    ) -> Array:
        return self._call("rope", (x, positions, inv_freq), (base, interleaved, rotary_dim))
