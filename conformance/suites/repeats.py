"""Calls that are made twice, with only the contents of one argument changed in between.

The argument is edited in place where it can be, as an optimiser's and a server's arrays are. So
nothing but its contents tells a backend that what it kept from the first call is stale.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..case import Case
from ..inputs import Input, Mask, Normal, Session, Uniform
from .attention import Sizes
from .indexed import Options
from .reuse import FRESH, editable, edited, finished
from .typical_calls import Typical, filled_cache, layer_calls

_PREFILL, _DECODE = Sizes(20, 40, 2, 1), Sizes(1, 40, 2, 1)


def _inputs(sizes: Sizes) -> Options:
    return {name: Normal(x.shape) for name, x in zip("qkv", sizes.inputs(), strict=True)}


class _Change(NamedTuple):
    """An argument's two values. An `Input` is drawn twice, so it needs no second."""

    first: Any
    second: Any = None
    beside: Options | None = None
    """The other options, without which this one has no effect."""


def _twice(run: Callable[..., Any], given: Options, name: str, second: Any, s: Session) -> Any:
    arguments = {key: editable(s, x) if isinstance(x, Input) else x for key, x in given.items()}
    if isinstance(given[name], np.ndarray):
        arguments[name] = given[name].copy()
    first = finished(s, run(s.be, **arguments))
    if isinstance(given[name], Input):
        arguments[name] = edited(s, arguments[name], given[name])
    elif isinstance(given[name], np.ndarray):
        arguments[name][...] = second
    else:
        arguments[name] = second
    return first, run(s.be, **arguments)


def _option_changes(sizes: Sizes) -> dict[str, _Change]:
    starts = np.arange(2 * sizes.queries).reshape(2, -1) % 7
    return {
        "scale": _Change(0.3, 0.2),
        "causal": _Change(False, True, {"q_offset": 9}),
        "window": _Change((9, 0), (14, 0)),
        "mask": _Change(Mask(sizes.scores)),
        "bias": _Change(Normal(sizes.scores)),
        "alibi_slopes": _Change(Uniform((2,), 0, 0.2, dtype="float32")),
        "softcap": _Change(1.5, 2.5),
        "sinks": _Change(Normal((2,), 1, 3)),
        "q_offset": _Change(np.array([9, 4]), [4, 9], {"causal": True}),
        "q_lengths": _Change(np.array([sizes.queries, 0]), [0, sizes.queries]),
        "kv_lengths": _Change(np.array([40, 25]), [25, 40]),
        "key_range": _Change(np.stack([starts, starts + 20]), [starts + 5, starts + 25]),
        "block_mask": _Change(Mask((2, 2, 1, 5), 0.6), None, {"block_size": 8}),
        "block_size": _Change(8, 9, {"block_mask": Mask((2, 2, 1, 5), 0.6)}),
        "dropout_p": _Change(0.25, 0.5, {"seed": 1}),
        "seed": _Change(1, 2, {"dropout_p": 0.25}),
    }


def _one_at_a_time(
    op: str, label: str, run: Callable[..., Any], given: Options, changes: dict[str, _Change]
) -> Iterator[Case]:
    """Each call has as few options as it can, so that it reaches as many kernels as it can."""
    for name, change in changes.items():
        arguments = given | (change.beside or {}) | {name: change.first}
        program = partial(_twice, run, arguments, name, change.second)
        yield Case(op, f"again-{label}-new-{name}", program, dtypes=("float32",), rule=FRESH)


def _redrawn(arrays: Options) -> dict[str, _Change]:
    return {name: _Change(x) for name, x in arrays.items()}


def _attend(be: Any, q: Any, k: Any, v: Any, **options: Any) -> Any:
    return be.attention(q, k, v, **options)


def _mass(be: Any, q: Any, k: Any, **options: Any) -> Any:
    return be.attention_mass(q, k, **options)


def _vjp(be: Any, q: Any, k: Any, v: Any, d_out: Any, d_lse: Any = None, **options: Any) -> Any:
    out, lse = be.attention(q, k, v, return_lse=True, **options)
    if "sinks" in options:  # Or the few long sums of dsinks would cancel.
        d_out = be.add(d_out, be.mul(out, 8))
    return be.attention_vjp(q, k, v, out, lse, d_out, d_lse=d_lse, **options)


def _vjp_of_a_part(be: Any, q: Any, k: Any, v: Any, out: Any, lse: Any, d_out: Any) -> Any:
    """These keys may be only some of those that gave `out` and `lse`, so those can be anything."""
    return be.attention_vjp(q, k, v, out, lse, d_out)


def _jvp(be: Any, q: Any, k: Any, v: Any, dq: Any, dk: Any, dv: Any, **options: Any) -> Any:
    return be.attention_jvp(q, k, v, dq, dk, dv, **options)


def _forward() -> Iterator[Case]:
    for label, sizes in (("prefill", _PREFILL), ("decode", _DECODE)):
        arrays = _inputs(sizes)
        yield from _one_at_a_time("attention", label, _attend, arrays, _option_changes(sizes))
        for case in _one_at_a_time("attention", label, _attend, arrays, _redrawn(arrays)):
            yield case.but(dtypes=("float32", "bfloat16"))
        table = np.array([[3, 0, 5], [1, 4, 2]])
        pools = arrays | {"k": Normal((6, 1, 16, 16)), "v": Normal((6, 1, 16, 16))}
        paged = {
            "block_table": _Change(table, table[::-1], {"kv_lengths": [40, 25]}),
            "kv_lengths": _Change(np.array([40, 25]), [25, 40], {"block_table": table}),
        }
        yield from _one_at_a_time("attention", f"{label}-table", _attend, pools, paged)

    arrays = _inputs(_PREFILL._replace(batch=1))
    bounds = {
        "cu_seqlens_q": _Change(np.array([0, 1, 20]), [0, 12, 20], {"cu_seqlens_k": [0, 15, 40]}),
        "cu_seqlens_k": _Change(np.array([0, 15, 40]), [0, 30, 40], {"cu_seqlens_q": [0, 1, 20]}),
    }
    yield from _one_at_a_time("attention", "packed", _attend, arrays, bounds)
    arrays["d_out"] = Normal(arrays["q"].shape)
    yield from _one_at_a_time("attention_vjp", "packed", _vjp, arrays, bounds)


def _on_one_cache(name: str, change: _Change, s: Session) -> Any:
    q, k, v = _inputs(_DECODE).values()
    cache = filled_cache(s.be, s(k), s(v))
    arguments = {"q": q, **(change.beside or {}), name: change.first}

    def attend(be: Any, q: Any, **options: Any) -> Any:
        return be.cache_attention(q, cache, **options)

    return _twice(attend, arguments, name, change.second, s)


def _other_attention_ops() -> Iterator[Case]:
    qkv, options = _inputs(_PREFILL), _option_changes(_PREFILL)
    like_out, like_lse = qkv["q"], Normal(_PREFILL.scores[:3], 1, 6, dtype="float32")
    results = qkv | {"out": like_out, "lse": like_lse, "d_out": like_out}
    yield from _one_at_a_time("attention_vjp", "part", _vjp_of_a_part, results, _redrawn(results))
    changes = options | {"d_lse": _Change(like_lse)}
    yield from _one_at_a_time("attention_vjp", "prefill", _vjp, qkv | {"d_out": like_out}, changes)

    arrays = qkv | {f"d{name}": x for name, x in qkv.items()}
    changes = _redrawn(arrays) | options
    for name in ("bias", "sinks"):
        changes[f"d{name}"] = _Change(options[name].first, None, {name: options[name].first})
    yield from _one_at_a_time("attention_jvp", "prefill", _jvp, arrays, changes)

    arrays = {name: qkv[name] for name in "qk"}
    changes = _redrawn(arrays) | {x: options[x] for x in options if x not in ("dropout_p", "seed")}
    yield from _one_at_a_time("attention_mass", "prefill", _mass, arrays, changes)

    for name, change in (_redrawn({"q": _inputs(_DECODE)["q"]}) | _option_changes(_DECODE)).items():
        program = partial(_on_one_cache, name, change)
        yield Case("cache_attention", f"again-new-{name}", program, dtypes=("float32",), rule=FRESH)


def _positionally(call: Typical, be: Any, **arrays: Any) -> Any:
    return call.run(be, *arrays.values())


def _rope(be: Any, x: Any, **options: Any) -> Any:
    return be.rope(x, **options)


def _layers() -> Iterator[Case]:
    for call in layer_calls():
        arrays = {f"input-{index}": x for index, x in enumerate(call.inputs)}
        run = partial(_positionally, call)
        for case in _one_at_a_time(call.op, call.label, run, arrays, _redrawn(arrays)):
            yield case.but(dtypes=("float32", "bfloat16"))
    positions = np.arange(5)
    changes = {
        "positions": _Change(positions, positions[::-1] + 3),
        "base": _Change(10000.0, 500.0),
        "inv_freq": _Change(Uniform((8,), 0, 1, dtype="float32")),
    }
    given = {"x": Normal((1, 2, 5, 16)), "positions": positions}
    yield from _one_at_a_time("rope", "short", _rope, given, changes)


def cases() -> Iterator[Case]:
    for group in (_forward, _other_attention_ops, _layers):
        yield from group()
