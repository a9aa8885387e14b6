"""The tape: it records calls, walks them backward, and draws them."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, NoReturn

import numpy as np

from ..backend_api import AnyAttnError, ArgumentError, ArgumentTypeError, Backend
from ..backend_api.checks.values import describe
from ..backend_api.dtypes import FLOATS, HALVES
from ..backend_api.primitives import Array

# These fill RULES.
from . import attention_rules, layer_rules, recurrent_rules, tensor_rules  # noqa: F401
from .copies import copied_array, copied_option
from .rule import RULES, Step


class _NoRuleError(AnyAttnError, AttributeError):
    pass


class Handle:
    """Stands for an array on a tape. It has no operators, so no work on it can go unrecorded."""

    __slots__ = ("_index", "_tape")
    __array_ufunc__ = None

    def __init__(self, tape: "Tape[Any]", index: int) -> None:
        self._tape, self._index = tape, index

    def __repr__(self) -> str:
        return f"<tape handle {self._index}: {self._tape._nodes[self._index].title}>"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ArgumentTypeError(f"{self!r} is no array; use the tape's ops, or its value()")

    __array__ = __bool__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __truediv__ = __rtruediv__ = __matmul__ = __rmatmul__ = __neg__ = __pow__ = _refuse


class _Node(NamedTuple):
    title: str  # the op, or a watched array's name
    value: Any
    inputs: dict[str, int]  # the arguments that were handles, and their nodes; none if watched
    arguments: dict[str, Any]  # all of them, with arrays for handles
    options: tuple[str, ...]  # the other arguments that the caller gave


class Tape(Generic[Array]):
    """Has the backend's differentiable ops as methods, which take handles and return handles.

    A plain array or number in place of a handle is a constant. An op copies the caller's arrays as
    they are when it is called, so they may be overwritten before `gradient`.
    """

    def __init__(self, be: Backend[Array]) -> None:
        if not hasattr(be, "attention_vjp"):
            raise ArgumentTypeError(f"be is {describe(be)}; it must come from get_backend")
        self._be = be
        self._nodes: list[_Node] = []

    def watch(self, array: Array, name: str = "input") -> Handle:
        """A handle for a float `array` of any shape. `name` labels it in `to_dot`.

        Raises:
            ArgumentTypeError: it isn't a float array of the tape's backend.
        """
        if not self._be.owns(array) or self._be.dtype_of(array) not in FLOATS:
            raise ArgumentTypeError(
                f"array is {describe(array)}; it must be a float array of {self._be.name}"
            )
        return self._added(_Node(str(name), array, {}, {}, ()))

    def value(self, handle: Handle) -> Array:
        """The watched array behind a `handle`, or else a copy of its op's result.

        What is done with that array isn't recorded.

        Raises:
            ArgumentTypeError: it isn't a handle.
            ArgumentError: the handle belongs to another tape.
        """
        node = self._nodes[self._index("handle", handle)]
        value: Array = copied_array(self._be, node.value) if node.inputs else node.value
        return value

    def gradient(self, loss: Handle, handles: Iterable[Handle]) -> list[Array]:
        """The gradient of `loss` for each of the `handles`, in the shape and dtype of its array.

        Raises:
            ArgumentTypeError: `loss` isn't a handle, or `handles` isn't a list of them.
            ArgumentError: `loss` hasn't exactly one element, it doesn't depend on one of the
                handles, or a handle belongs to another tape.
        """
        be, last = self._be, self._index("loss", loss)
        if isinstance(handles, Handle):
            raise ArgumentTypeError("handles is one handle; put it in a list")
        wanted = [self._index("an entry of handles", handle) for handle in handles]
        top = self._nodes[last].value
        if be.numel(top) != 1:
            raise ArgumentError(f"loss has shape {be.shape(top)}; reduce it with sum or mean")

        needed = set(wanted)  # Those through which a gradient reaches a wanted one.
        for index, node in enumerate(self._nodes[: last + 1]):
            if not needed.isdisjoint(node.inputs.values()):
                needed.add(index)
        sums, kept = {last: be.full(be.shape(top), 1, be.dtype_of(top))}, set(wanted)
        for index in range(last, -1, -1):
            if index in sums:
                g = sums[index] if index in kept else sums.pop(index)
                for source, part in self._backward(self._nodes[index], g, needed):
                    sums[source] = be.add(sums[source], part) if source in sums else part
        for index in wanted:
            if index not in sums:
                raise ArgumentError(
                    f"loss doesn't depend on {Handle(self, index)!r}; leave that one out of handles"
                )
        # Rules pass one array on to several inputs, and a caller may scale a gradient in place.
        return [be.contiguous(copied_array(be, sums[index])) for index in wanted]

    def to_dot(self) -> str:
        """The graph in Graphviz's language, each node with its op, options and result."""
        lines = ["digraph tape {", "  node [shape=box];"]
        for index, node in enumerate(self._nodes):
            options = (f"{name}={self._shown(node.arguments[name])}" for name in node.options)
            label = "\\n".join(map(_escaped, (node.title, *options, self._shown(node.value))))
            lines.append(f'  n{index} [label="{label}"{"" if node.inputs else ", shape=ellipse"}];')
            lines += [f'  n{i} -> n{index} [label="{name}"];' for name, i in node.inputs.items()]
        return "\n".join([*lines, "}", ""])

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if op not in RULES:
            raise _NoRuleError(f"the tape has no rule for {op}; it has {', '.join(sorted(RULES))}")
        return functools.partial(self._record, op)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *RULES]

    def _record(self, op: str, /, *args: Any, **kwargs: Any) -> Handle | tuple[Handle, ...]:
        be, rule = self._be, RULES[op]
        try:
            bound = inspect.signature(getattr(be, op)).bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentTypeError(f"{op}: {error}") from None
        given = _spread(_by_name(bound))
        inputs = {name: self._index(name, x) for name, x in given.items() if isinstance(x, Handle)}
        if others := [name for name in inputs if name.partition("[")[0] not in rule.inputs]:
            raise ArgumentTypeError(
                f"{others[0]} is a handle, but {op} has gradients only for {', '.join(rule.inputs)}"
            )
        if not inputs:
            raise ArgumentTypeError(f"{op} was given no handle; watch an array, or use the backend")
        bound.apply_defaults()
        arguments = _spread(_by_name(bound))
        arguments |= {name: self._nodes[index].value for name, index in inputs.items()}
        # The op is given the copies of arrays, since its result may be a view of one.
        results = {name for name, index in inputs.items() if self._nodes[index].inputs}
        arrays = {name for name, x in arguments.items() if be.owns(x)}
        arguments |= {name: copied_array(be, arguments[name]) for name in arrays - results}
        saved: dict[str, Any] = {}
        arguments, arrays = _gathered(arguments), arrays | {"mod_arrays"}
        if rule.forward is None:
            value = getattr(be, op)(**arguments)
        else:
            value, saved = rule.forward(be, op, arguments)
        if not isinstance(value, tuple) and be.dtype_of(value) not in FLOATS:
            raise ArgumentTypeError(f"{op} gives {be.dtype_of(value)}, which has no gradient")
        arguments |= {n: copied_option(be, x) for n, x in arguments.items() if n not in arrays}
        options = tuple(name for name in given if name not in inputs and name in arguments)
        if not isinstance(value, tuple):
            return self._added(_Node(op, value, inputs, arguments | saved, options))
        return tuple(
            self._added(
                _Node(op, x, inputs, arguments | {"result": i, "arguments": arguments}, options)
            )
            for i, x in enumerate(value)
        )

    def _backward(self, node: _Node, g: Array, needed: set[int]) -> Iterable[tuple[int, Array]]:
        be = self._be
        watched = {name: index for name, index in node.inputs.items() if index in needed}
        if not watched:
            return
        rule, known = RULES[node.title], {**node.arguments, "y": node.value, "g": g}
        if rule.widens:
            known = {name: self._widened(x) for name, x in known.items()}
        gradients = rule.backward(be, Step(op=node.title, watched=watched, **known))
        for name, index in watched.items():
            yield index, be.cast(gradients[name](), be.dtype_of(self._nodes[index].value))

    def _widened(self, x: Any) -> Any:
        is_half = self._be.owns(x) and self._be.dtype_of(x) in HALVES
        return self._be.cast(x, "float32") if is_half else x

    def _added(self, node: _Node) -> Handle:
        self._nodes.append(node)
        return Handle(self, len(self._nodes) - 1)

    def _index(self, name: str, handle: Handle) -> int:
        if not isinstance(handle, Handle):
            raise ArgumentTypeError(f"{name} is {describe(handle)}; it must be a tape's handle")
        if handle._tape is not self:
            raise ArgumentError(f"{name} is a handle of another tape; watch its value on this one")
        return handle._index

    def _shown(self, x: Any) -> str:
        if self._be.owns(x):
            return f"{self._be.dtype_of(x)}{list(self._be.shape(x))}"
        text = str(x.tolist() if isinstance(x, np.ndarray) else x)
        return text if len(text) <= 40 else f"{text[:37]}..."


def _by_name(bound: inspect.BoundArguments) -> dict[str, Any]:
    arguments = dict(bound.arguments)
    more: dict[str, Any] = arguments.pop("options", {})
    return arguments | more


def _spread(arguments: dict[str, Any]) -> dict[str, Any]:
    """With each of `mod_arrays` as an argument of its own, since any may be a handle."""
    if not isinstance(arrays := arguments.get("mod_arrays"), tuple | list):
        return arguments
    others = {name: x for name, x in arguments.items() if name != "mod_arrays"}
    return others | {f"mod_arrays[{index}]": x for index, x in enumerate(arrays)}


def _gathered(arguments: dict[str, Any]) -> dict[str, Any]:
    others = {name: x for name, x in arguments.items() if not name.startswith("mod_arrays[")}
    arrays = tuple(x for name, x in arguments.items() if name not in others)
    return others | {"mod_arrays": arrays} if arrays else others


def _escaped(text: str) -> str:
    """Graphviz reads backslashes and HTML entities inside quotes too."""
    text = text.replace("&", "&amp;").replace("\\", "\\\\").replace('"', '\\"')
    return "".join(c if c.isprintable() else "\\n" if c == "\n" else "\ufffd" for c in text)
