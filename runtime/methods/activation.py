"""`ActivationOps`. `tanh` is among the tensor ops."""

from ...backend_api.calls import AxisCall, ElementwiseCall, GeluCall, ParametricCall
from ...backend_api.checks import arrays, values
from ...backend_api.errors import ArgumentError
from ...backend_api.primitives import Array
from .base import Ops


class ActivationMethods(Ops[Array]):
    def relu(self, x: Array) -> Array:
        return self._elementwise("relu", x)

    def leaky_relu(self, x: Array, negative_slope: float = 0.01) -> Array:
        return self._parametric("leaky_relu", x, values.finite("negative_slope", negative_slope))

    def sigmoid(self, x: Array) -> Array:
        return self._elementwise("sigmoid", x)

    def gelu(self, x: Array, approximate: str = "none") -> Array:
        arrays.array(self._p, "x", x)
        if not isinstance(approximate, str) or approximate not in ("none", "tanh"):
            raise ArgumentError(
                f"approximate is {values.describe(approximate)}; use 'none' or 'tanh'"
            )
        return self._run("gelu", GeluCall(x, approximate == "tanh"))

    def silu(self, x: Array) -> Array:
        return self._elementwise("silu", x)

    def mish(self, x: Array) -> Array:
        return self._elementwise("mish", x)

    def softplus(self, x: Array, beta: float = 1.0) -> Array:
        beta = values.finite("beta", beta)
        if beta == 0:
            raise ArgumentError("beta is 0; softplus divides by it, so it must not be")
        return self._parametric("softplus", x, beta)

    def elu(self, x: Array, alpha: float = 1.0) -> Array:
        return self._parametric("elu", x, values.finite("alpha", alpha))

    def softmax(self, x: Array, axis: int = -1) -> Array:
        return self._along("softmax", x, axis)

    def log_softmax(self, x: Array, axis: int = -1) -> Array:
        return self._along("log_softmax", x, axis)

    def _elementwise(self, op: str, x: Array) -> Array:
        arrays.array(self._p, "x", x)
        return self._run(op, ElementwiseCall(x))

    def _parametric(self, op: str, x: Array, parameter: float) -> Array:
        arrays.array(self._p, "x", x)
        return self._run(op, ParametricCall(x, parameter))

    def _along(self, op: str, x: Array, axis: int) -> Array:
        shape, _ = arrays.array(self._p, "x", x)
        return self._run(op, AxisCall(x, values.axis("axis", axis, len(shape))))
