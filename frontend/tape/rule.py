"""What the tape must know of an op, and helpers for saying it."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

from ..backend_api import Backend

Be: TypeAlias = Backend[Any]


class Step(SimpleNamespace):
    """A recorded call: its arguments by name, `op`, the result `y`, and y's gradient `g`.

    `watched` names the arguments whose gradients are wanted. If the op gives several results, `y`
    is number `result` of them, and `arguments` has all the arguments, even one called `g`.
    """


Gradients = dict[str, Callable[[], Any]]
"""For each input, how to compute its gradient. Only those of watched inputs are called."""
Backward = Callable[[Be, Step], Gradients]
Forward = Callable[[Be, str, dict[str, Any]], tuple[Any, dict[str, Any]]]
"""Runs an op on its arguments, and gives the result and what else `Step` should hold."""


class Rule(NamedTuple):
    inputs: tuple[str, ...]
    """The arguments that may be handles."""
    backward: Backward
    forward: Forward | None
    widens: bool
    """Whether `backward` is given half precision as float32."""


RULES: dict[str, Rule] = {}


def rule(
    ops: str, inputs: str, *, forward: Forward | None = None, widens: bool = True
) -> Callable[[Backward], Backward]:
    def register(backward: Backward) -> Backward:
        for op in ops.split():
            RULES[op] = Rule(tuple(inputs.split()), backward, forward, widens)
        return backward

    return register


def summed_to(be: Be, g: Any, like: Any) -> Any:
    """Undo broadcasting: sum `g` down to the shape of `like`."""
    shape, whole = be.shape(like), be.shape(g)
    padded = (1,) * (len(whole) - len(shape)) + shape
    axes = [axis for axis, size in enumerate(padded) if size != whole[axis]]
    return be.reshape(be.sum(g, axes, keepdims=True) if axes else g, shape)


def through_softmax(be: Be, weights: Any, g: Any, axis: int = -1) -> Any:
    return be.mul(weights, be.sub(g, be.sum(be.mul(weights, g), axis, keepdims=True)))


def where_weighted(be: Be, weights: Any, x: Any) -> Any:
    """`x`, with 0 for each hidden key, which must get nothing even from a row that holds NaN."""
    return be.where(be.equal(weights, 0), 0, x)


def one_less_square(be: Be, x: Any) -> Any:
    return be.sub(1, be.mul(x, x))
