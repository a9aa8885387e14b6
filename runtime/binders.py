"""How ops are bound. Those that can have kernels are entered here, the rest by their methods."""

from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ..backend_api.checks.arrays import on_host
from ..backend_api.checks.options import INTEGERS_OPTIONS
from ..backend_api.errors import AnyAttnError
from ..backend_api.ops import KERNEL_OPS
from ..backend_api.primitives import AllPrimitives
from ..fallback.attention import row_sums
from .dispatch import BINDERS, Arguments, Binder, Bound, Dispatcher

Work = Callable[..., Any]
"""A function of an op's arrays, which gives its result."""
Check = TypeVar("Check", bound=Callable[..., Work])

MAX_TABLES = 16
_MAX_TABLE_BYTES = 2**21
"""Larger lengths, positions and page tables would be slow to compare, and big to keep."""
_TABLE_OPERANDS = {
    "rope": 1,
    "gated_delta_rule": -1,
    "gated_delta_rule_vjp": -1,
    "causal_conv1d": -1,
    "causal_conv1d_vjp": -1,
}
"""Where these ops have their one table among their arrays. Attention's are among its options."""


def generic(*ops: str) -> Callable[[Check], Check]:
    """Enters `check(primitives, *arrays, *settings)` for ops that can't have kernels."""

    def enter(check: Check) -> Check:
        def bind(dispatcher: Dispatcher, op: str, arrays: Arguments, settings: Arguments) -> Bound:
            return Bound(dispatcher.logged(op, check(dispatcher.primitives, *arrays, *settings)))

        BINDERS.update(dict.fromkeys(ops, bind))
        return check

    return enter


def table_names(options: Mapping[str, Any]) -> list[str]:
    """The options given that hold lengths, offsets or pages, which no signature covers."""
    return [name for name, x in options.items() if name in INTEGERS_OPTIONS and x is not None]


def contents(p: AllPrimitives, tables: Mapping[Any, Any], names: Collection[Any]) -> Hashable:
    """Equal for equal integers in `tables` under these `names`, or None if that can't be told."""
    key: tuple[Hashable, ...] = ()
    for name in names:
        value = tables[name]
        is_pair = name == "key_range" and type(value) in (tuple, list)
        for x in value if is_pair else (value,):
            if x is None or type(x) is int:
                key += (x,)
                continue
            try:
                x = x if type(x) is np.ndarray else on_host(p, "", x)
            except AnyAttnError:  # The op's check will say what is wrong.
                return None
            if x.dtype.hasobject or x.nbytes > _MAX_TABLE_BYTES:
                return None
            key += x.dtype, x.shape, x.tobytes()
        key += (is_pair,)
    return key


def _bind_kernel(dispatcher: Dispatcher, op: str, arrays: Arguments, settings: Arguments) -> Bound:
    check: Any = KERNEL_OPS[op].check
    build = check(dispatcher.primitives, *arrays, *settings)
    call = build(*arrays)
    if op == "attention_vjp" and row_sums.needs_exact_sums(call):
        vjp = dispatcher.route(op, row_sums.with_d_lse(dispatcher, call))
        return Bound(
            build, lambda x: row_sums.exact_vjp(vjp, row_sums.with_d_lse(dispatcher, x), dispatcher)
        )
    return Bound(build, dispatcher.route(op, call))


def _bind_by_tables(
    dispatcher: Dispatcher, op: str, arrays: Arguments, settings: Arguments
) -> Bound:
    """For ops that take lengths or positions. A model gives all its layers the same ones."""
    p, kept, at = dispatcher.primitives, dispatcher.bound_to_tables, _TABLE_OPERANDS.get(op)
    names: list[Any] = table_names(arrays[3]) if at is None else [at] * (arrays[at] is not None)
    if not names:
        return _bind_kernel(dispatcher, op, arrays, settings)
    signature, bind = object(), partial(_bind_kernel, dispatcher, op)

    def work(*arrays: Any) -> Any:
        tables = contents(p, arrays[3] if at is None else arrays, names)  # type: ignore[arg-type]
        if (bound := kept.get((signature, tables))) is None:
            bound = bind(arrays, settings)
            if tables is not None:
                if len(kept) >= MAX_TABLES:
                    kept.clear()
                kept[signature, tables] = bound
        return bound.run(bound.build(*arrays))  # type: ignore[misc]

    return Bound(work)


def _binder_of(op: str) -> Binder:
    fields = KERNEL_OPS[op].record._fields
    has_tables = op in _TABLE_OPERANDS or {"q_offset", "forward"} & {*fields}
    return _bind_by_tables if has_tables else _bind_kernel


BINDERS.update({op: _binder_of(op) for op in KERNEL_OPS if KERNEL_OPS[op].check})
