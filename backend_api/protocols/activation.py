from typing import Protocol, runtime_checkable

from ..primitives import Array


@runtime_checkable
class ActivationOps(Protocol[Array]):
    """Activation functions. Each gives a new array with the shape and dtype of its input.

    A result is finite wherever its true value is, and keeps its relative accuracy in the tails.
    """

    def relu(self, x: Array) -> Array:
        """`max(x, 0)` for each entry of x, which may have any shape.

        Raises:
            ArgumentTypeError: x isn't a float array.
        """

    def leaky_relu(self, x: Array, negative_slope: float = 0.01) -> Array:
        """x where it is positive and `negative_slope * x` elsewhere, for x of any shape.

        Raises:
            ArgumentTypeError: x isn't a float array.
            ArgumentError: `negative_slope` isn't finite.
        """

    def sigmoid(self, x: Array) -> Array:
        """`1 / (1 + exp(-x))` for each entry of x, which may have any shape.

        Raises:
            ArgumentTypeError: x isn't a float array.
        """

    def tanh(self, x: Array) -> Array:
        """The hyperbolic tangent for each entry of x, which may have any shape.

        Raises:
            ArgumentTypeError: x isn't a float array.
        """

    def gelu(self, x: Array, approximate: str = "none") -> Array:
        """x times the normal distribution function at x, for x of any shape.

        With `approximate="tanh"` it is the usual approximation by tanh.

        Raises:
            ArgumentTypeError: x isn't a float array.
            ArgumentError: `approximate` is neither "none" nor "tanh".
        """

    def silu(self, x: Array) -> Array:
        """`x * sigmoid(x)` for each entry of x, which may have any shape.

        Raises:
            ArgumentTypeError: x isn't a float array.
        """

    def mish(self, x: Array) -> Array:
        """`x * tanh(softplus(x))` for each entry of x, which may have any shape.

        Raises:
            ArgumentTypeError: x isn't a float array.
        """

    def softplus(self, x: Array, beta: float = 1.0) -> Array:
        """`log(1 + exp(beta * x)) / beta`, for x of any shape.

        Raises:
            ArgumentTypeError: x isn't a float array.
            ArgumentError: `beta` is 0 or isn't finite.
        """

    def elu(self, x: Array, alpha: float = 1.0) -> Array:
        """x where it is positive and `alpha * (exp(x) - 1)` elsewhere, for x of any shape.

        Raises:
            ArgumentTypeError: x isn't a float array.
            ArgumentError: `alpha` isn't finite.
        """

    def softmax(self, x: Array, axis: int = -1) -> Array:
        """`exp(x)` divided by its sum along `axis`. The result has the shape of x.

        Raises:
            ArgumentTypeError: x isn't a float array.
            ArgumentError: x has no such axis.
        """

    def log_softmax(self, x: Array, axis: int = -1) -> Array:
        """The log of `softmax(x, axis)`, computed without underflow. It has the shape of x.

        Raises:
            ArgumentTypeError: x isn't a float array.
            ArgumentError: x has no such axis.
        """
