"""`ActivationOps`. `tanh` is among the tensor ops."""

from ...backend_api.primitives import Array
from ...backend_api.protocols import ActivationOps
from .base import Methods


class ActivationMethods(Methods[Array], ActivationOps[Array]):
    def relu(self, x: Array) -> Array:
        return self._call("relu", (x,))

    def leaky_relu(self, x: Array, negative_slope: float = 0.01) -> Array:
        return self._call("leaky_relu", (x,), ("negative_slope", negative_slope))

    def sigmoid(self, x: Array) -> Array:
        return self._call("sigmoid", (x,))

    def gelu(self, x: Array, approximate: str = "none") -> Array:
        return self._call("gelu", (x,), (approximate,))

    def silu(self, x: Array) -> Array:
        return self._call("silu", (x,))

    def mish(self, x: Array) -> Array:
        return self._call("mish", (x,))

    def softplus(self, x: Array, beta: float = 1.0) -> Array:
        return self._call("softplus", (x,), (beta,))

    def elu(self, x: Array, alpha: float = 1.0) -> Array:
        return self._call("elu", (x,), ("alpha", alpha))

    def softmax(self, x: Array, axis: int = -1) -> Array:
        return self._call("softmax", (x,), (axis,))

    def log_softmax(self, x: Array, axis: int = -1) -> Array:
        return self._call("log_softmax", (x,), (axis,))
