"""The ops of a step. Each takes the step, its arrays, and last a dict that has `layer`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...backend_api.checks import arrays, recurrent
from ...backend_api.checks import cache as cache_checks
from ...backend_api.checks.attention import step_queries
from ...backend_api.checks.options import LAYOUTS, MOD_OPTIONS, check_names
from ...backend_api.errors import ArgumentError
from ...backend_api.layers import ConvLayer, DeltaLayer, Layer
from .. import modded
from ..dispatch import BINDERS, Arguments, Bound, Dispatcher
from .by_layer import ByLayer, Kinds
from .form import head_sizes
from .ledger import LET_GO_AFTER, let_go
from .reader import ATTENDED, HOLDING_TOKENS, Reader
from .states import Round

Work = Callable[..., Any]
"""Takes the step, the layer and the op's other operands."""


class StepMethods:
    """A step has these, and so has its stand-in."""

    __slots__ = ()
    dispatcher: Dispatcher

    def attention(
        self,
        q: Any,
        k: Any = None,
        v: Any = None,
        *,
        layer: int = 0,
        causal: bool = True,
        **options: Any,
    ) -> Any:
        options["causal"], options["layer"] = causal, layer
        if not MOD_OPTIONS.isdisjoint(options):
            return modded.attend(self.dispatcher, "step.attention", self, q, k, v, options)
        result = self.dispatcher.call("step.attention", (self, q, k, v, options))
        return (result[0], result[1]) if options.get("return_lse") else result[0]

    def store(self, k: Any, v: Any = None, *, layer: int = 0) -> None:
        self.dispatcher.call("step.store", (self, k, v, {"layer": layer}))

    def gated_delta_rule(
        self,
        q: Any,
        k: Any,
        v: Any,
        g: Any,
        beta: Any,
        *,
        layer: int,
        scale: float | None = None,
        normalize: bool = False,
    ) -> Any:
        operands = self, q, k, v, g, beta, {"layer": layer}
        return self.dispatcher.call("step.gated_delta_rule", operands, (scale, normalize))

    def causal_conv1d(
        self, x: Any, weight: Any, bias: Any = None, *, layer: int, activation: str | None = None
    ) -> Any:
        operands = self, x, weight, bias, {"layer": layer}
        return self.dispatcher.call("step.causal_conv1d", operands, (activation,))


def _bound(op: str, step: Any, kinds: Kinds, check: Callable[..., Work]) -> Bound:
    by_layer = ByLayer(op, step.pool.form.layers, kinds, check)

    def run(step: Any, *operands: Any) -> Any:
        layer, work = by_layer.of(operands[-1]["layer"], *operands)
        try:
            result = work(step, layer, *operands)
        except LET_GO_AFTER as error:
            let_go(error)
            raise
        step.stored.add(layer)
        return result

    return Bound(run)


def _attend(reader: Reader, step: Any, layer: int, q: Any, k: Any, v: Any, options: Any) -> Any:
    pool = step.pool
    if "window" in options and step.queries.window_size is not None:
        step.refuse_mixed_windows(options["window"])
    with pool.lock:
        part, own = step.part_for(layer, k is not None)
        planes, centers = part.store(step.dispatcher, reader, own, k, v)
        copies = pool.copies and step.copied(reader, layer, k, v)
        arguments = part.batch, own, step.queries, q, planes, centers, copies, options
        if not pool.is_in_host_memory:
            return pool.scheduled(planes, reader, *arguments)
    return reader(*arguments)


def _bind_attention(dispatcher: Dispatcher, op: str, operands: Arguments, _: Arguments) -> Bound:
    p, tokens, given = dispatcher.primitives, operands[0].tokens, operands[-1]
    options = {name: x for name, x in given.items() if name != "layer"}
    refused = [name for name in ("block_mask", "q_lengths") if options.get(name) is not None]
    check_names(op, options, without=(*LAYOUTS, *refused))

    def check(record: Layer, q: Any, k: Any, v: Any, options: dict[str, Any]) -> Work:
        heads, dims = head_sizes(record)
        sizes, dtype = step_queries(p, q, heads, tokens, dims)
        if k is not None or v is not None:
            cache_checks.step_tokens(p, record, k, v, heads, tokens, dims)
        return partial(
            _attend, Reader(dispatcher, "cache_attention", record, sizes, dtype, options)
        )

    return _bound(op, operands[0], ATTENDED, check)


def _store(signature: object, step: Any, layer: int, k: Any, v: Any, _: Any) -> None:
    with step.pool.lock:
        part, own = step.part_for(layer, True)
        step.pool.p.schedule(part.store(step.dispatcher, signature, own, k, v)[0], ())
        step.copied(signature, layer, k, v)


def _bind_store(dispatcher: Dispatcher, op: str, operands: Arguments, _: Arguments) -> Bound:
    tokens = operands[0].tokens

    def check(record: Layer, k: Any, v: Any, _: Any) -> Work:
        heads, dims = head_sizes(record)
        cache_checks.step_tokens(dispatcher.primitives, record, k, v, heads, tokens, dims)
        return partial(_store, object())

    return _bound(op, operands[0], HOLDING_TOKENS, check)


class _Recurrence:
    """One signature of the delta rule or the convolution, on a step's states.

    The record begins with the op's arrays and then its state. The first `by_token` of those arrays
    have the tokens along `axis`, as the output has.
    """

    def __init__(
        self, dispatcher: Dispatcher, op: str, call: Any, by_token: int, axis: int
    ) -> None:
        self._dispatcher, self._op, self._by_token, self._axis = dispatcher, op, by_token, axis
        self._template = call._replace(**dict.fromkeys(call._fields[: call._fields.index("state")]))

    def __call__(self, step: Any, layer: int, *operands: Any) -> Any:
        p, pool, outs = self._dispatcher.primitives, step.pool, []
        with pool.lock:  # The kernel writes in place, so the planes must not move meanwhile.
            part, own = step.part_for(layer, True)
            rounds, order = part.bound(self, self._laid_out)
            planes = pool.sections[-1].layers[own]
            try:
                for each in rounds:
                    outs.append(self._run(each, planes, operands[:-1]))
            finally:
                p.schedule(planes, outs)
        return outs[0] if order is None else p.take(p.concat(outs, self._axis), order, self._axis)

    def _laid_out(self, rounds: list[Round]) -> tuple[list[list[Any]], Any]:
        """For each round: its tokens on the device, its record's last fields, and its kernel."""
        p, each = self._dispatcher.primitives, []
        for tokens, bounds, slots in rounds:
            call = self._template._replace(cu_seqlens=bounds, slots=slots)
            if hasattr(call, "sizes"):
                sizes = call.sizes._replace(sequences=len(bounds) - 1, tokens=bounds.item(-1))
                call = call._replace(sizes=sizes)
            chosen = None if tokens is None else p.from_numpy(tokens.astype(np.int32))
            each.append([chosen, call[call._fields.index("state") + 1 :], None])
        if len(rounds) == 1:
            return each, None
        tokens = np.concatenate([x.tokens for x in rounds if x.tokens is not None])
        order = tokens.argsort().astype(np.int32)
        return each, p.from_numpy(order)

    def _run(self, laid_out: list[Any], planes: list[Any], operands: tuple[Any, ...]) -> Any:
        chosen, rest, run = laid_out
        if chosen is not None:
            take, count = self._dispatcher.primitives.take, self._by_token
            operands = *(take(x, chosen, self._axis) for x in operands[:count]), *operands[count:]
        call = tuple.__new__(type(self._template), (*operands, planes[0], *rest))
        if run is None:
            run = laid_out[2] = self._dispatcher.route(self._op, call)
        out, planes[0] = run(call)
        return out


def _bound_recurrence(op: str, step: Any, found: Layer, work: _Recurrence) -> Bound:
    def check(record: Layer, *operands: Any) -> Work:
        if record != found:
            raise ArgumentError(f"the arrays are those of a {found}, but the layer is a {record}")
        return work

    return _bound(op, step, (type(found),), check)


def _bind_delta(dispatcher: Dispatcher, op: str, operands: Arguments, settings: Arguments) -> Bound:
    p, step, given = dispatcher.primitives, operands[0], (*operands[1:-1], None, None)
    call = recurrent.delta(p, *given, *settings)(*given)
    _, heads, _, dim = shape = p.shape(call.q)
    arrays.expect_shape("q", shape, (1, heads, step.tokens, dim), "to fit the step's counts")
    work = _Recurrence(dispatcher, "gated_delta_rule", call, by_token=5, axis=2)
    return _bound_recurrence(op, step, DeltaLayer(*call.sizes.state_shape[1:]), work)


def _bind_conv(dispatcher: Dispatcher, op: str, operands: Arguments, settings: Arguments) -> Bound:
    p, step, given = dispatcher.primitives, operands[0], (*operands[1:-1], None, None)
    call = recurrent.causal_conv(p, *given, *settings)(*given)
    shape = p.shape(call.x)
    arrays.expect_shape("x", shape, (1, step.tokens, shape[2]), "to fit the step's counts")
    kept = step.pool.form.dtype
    if dispatcher.invariant is not None and kept not in (p.dtype_of(call.x), "float32", "float64"):
        dispatcher.refuse_as_variant(op, f"the cache would round the inputs it keeps to {kept}")
    work = _Recurrence(dispatcher, "causal_conv1d", call, by_token=1, axis=1)
    return _bound_recurrence(op, step, ConvLayer(*p.shape(call.weight)), work)


BINDERS.update(
    {
        "step.attention": _bind_attention,
        "step.store": _bind_store,
        "step.gated_delta_rule": _bind_delta,
        "step.causal_conv1d": _bind_conv,
    }
)
