"""Attention's vjp and jvp: against float64, against each other, and on the hard rows."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise, product
from math import inf, nan
from typing import Any

import numpy as np

from ...backend_api.dtypes import working_dtype
from ..case import Case, require, ruled
from ..inputs import Given, Input, Normal, Session, float_info
from ..judge import MULTIPLE
from .attention import DECODE, PREFILL, Sizes, around, option_values
from .hard_attention import column, ramp

_OPS = "attention_vjp", "attention_jvp"


def _tangent(x: Any) -> Input:
    shape = np.shape(x.data) if isinstance(x, Given) else x.shape
    return Normal(shape, layout=x.layout, dtype=x.dtype)


def leaning_on_out(s: Session, d_out: Any, qkv: Any, options: dict[str, Any]) -> Any:
    """dsinks is a few long sums of out . d_out. If their terms cancelled, so few elements would say
    little of a plain computation's error. The output is found in float32 at least, so that a
    kernel's own rounding of its weights doesn't change the case's input.
    """
    be = s.be
    out = be.attention(*(be.cast(x, working_dtype(s.dtype)) for x in qkv), **options)
    return be.add(d_out, be.mul(be.cast(out, be.dtype_of(d_out)), 8))


def vjp_program(
    inputs: Any, options: dict[str, Any], s: Session, d_out: Input | None = None
) -> Any:
    q, k, v = map(s, inputs)
    options = {name: s(x) for name, x in options.items()}
    out, lse = s.be.attention(q, k, v, return_lse=True, **options)
    seed = s(d_out or Normal(s.be.shape(out), layout=inputs[0].layout))
    if "sinks" in options and d_out is None:
        seed = leaning_on_out(s, seed, (q, k, v), options)
    return s.be.attention_vjp(q, k, v, out, lse, seed, **options)


def jvp_program(inputs: Any, options: dict[str, Any], s: Session) -> Any:
    arrays = map(s, (*inputs, *map(_tangent, inputs)))
    return s.be.attention_jvp(*arrays, **{name: s(x) for name, x in options.items()})


def _both(label: str, inputs: Any, tier: str = "quick", **options: Any) -> Iterator[Case]:
    options.pop("return_lse", None)
    for op, program in zip(_OPS, (vjp_program, jvp_program), strict=True):
        yield Case(op, label, partial(program, inputs, options), tier=tier)


@ruled("The vjp and jvp are the derivatives of attention with the same options.")
def _options() -> Iterator[Case]:
    yield from _both("prefill", PREFILL.inputs())
    yield from _both("decode", DECODE.inputs())
    values = option_values(PREFILL)
    del values["return_lse"]
    for name, choices in values.items():
        options = {"causal": name == "q_offset", name: choices[0]}
        for case in _both(f"{name}-0", PREFILL.inputs(), **options):
            yield case.but(dtypes=("float32", "float64"))
    for name in ("bias", "sinks"):
        for index, value in enumerate(values[name]):
            options = {name: value, f"d{name}": _tangent(value), "softcap": 3}
            program = partial(jvp_program, PREFILL.inputs(), options)
            yield Case("attention_jvp", f"d{name}-{index}", program, dtypes=("float32",))
    sizes = Sizes(7, 70)
    for index, kept in enumerate(product((True, False), repeat=4)):
        shape = tuple(n if keep else 1 for n, keep in zip(sizes.scores, kept, strict=True))
        # With a sink, even a bias that is the same for every key has a gradient.
        options = {"bias": Normal(shape), "sinks": Normal((4,), 1, 3), "window": (30, 0)}
        label, tier = f"dbias-{'x'.join(map(str, shape))}", "full" if index % 3 else "quick"
        yield Case("attention_vjp", label, partial(vjp_program, sizes.inputs(), options), tier=tier)
    low_rank = {"bias": Normal((70,), dtype="float32"), "mask": Normal((7, 1))}
    yield Case("attention_vjp", "dbias-of-rank-1", partial(vjp_program, sizes.inputs(), low_rank))


@ruled("The vjp and jvp are right at every length, head size and group, and any size may be 0.")
def _sizes() -> Iterator[Case]:
    def sized(label: str, sizes: Sizes, quick: bool, **options: Any) -> Iterator[Case]:
        inputs = sizes._replace(batch=1).inputs()
        return _both(label, inputs, "quick" if quick else "full", **options)

    for n in (3, *around(16, 32, 48, 64, 128, 256, 512)):
        yield from sized(f"causal-{n}", Sizes(n, n, 1, 1), n in (3, 129), causal=True)
    for dims in ((1, 1), (7, 33), (300, 4)):
        yield from sized(f"head-{dims[0]}-{dims[1]}", Sizes(19, 67, 2, 1, *dims), False)
    yield from sized("group-13", Sizes(9, 70, 13, 1), True)
    yield from sized("long-window", Sizes(1100, 2300, 2, 1), False, window=(700, 300))
    yield from sized("many-keys", Sizes(20, 9001, 2, 1), False, causal=True, softcap=3)
    empties = {"keys": Sizes(3, 0), "queries": Sizes(0, 5), "rows": Sizes(3, 5, batch=0)}
    empties["values"] = Sizes(3, 5, value_dim=0)
    for what, sizes in empties.items():
        yield from _both(f"no-{what}", sizes.inputs(), causal=True)


@ruled(
    "Hidden keys and empty or padded rows get and give no gradient, and a huge score or bias "
    "doesn't spoil a row's weights."
)
def _hard_rows() -> Iterator[Case]:
    rows = np.array([[True], [False], [True], [True]])
    small = Sizes(4, 4, 1, 1, batch=1).inputs()
    yield from _both("empty-row", small, mask=Given(rows, dtype="bool"))
    yield from _both("empty-row-by-bias", small, bias=Given(np.where(rows, [0, 1, 2, 3], -inf)))
    yield from _both("empty-row-with-sink", small, mask=Given(rows, dtype="bool"), sinks=Given([1]))

    # With d_out 1 on a single row, dv holds that row's weights.
    one_row = Given([[1 - rows]])
    for label, bias in (("finfo-min", Given(rows - 1, of_max=True, dtype="float32")),
                        ("1e9", Given((rows - 1) * 1e9, dtype="float32"))):  # fmt: skip
        for keys in (4, 2500):
            program = partial(_dv, ramp(4, keys), {"mask": bias}, one_row)
            yield Case("attention_vjp", f"bias-of-{label}-on-{keys}", program).gives(1 / keys)
    sunk = {"mask": Given([-1e9], dtype="float32"), "sinks": Given([-1e9], dtype="float32")}
    program = partial(_dv, ramp(4, 4), sunk, one_row)
    yield Case("attention_vjp", "bias-and-sink-of-1e9", program).gives(0.2)
    big = (*(Given(np.full((1, 1, 4, 64), 100)) for _ in range(2)), ramp(4, 4)[2])
    yield Case("attention_vjp", "huge-scores", partial(_dv, big, {}, one_row)).gives(0.25)

    draws = np.random.default_rng(0).normal(size=(3, 1, 1, 4, 8))
    last_nan = column(0, 0, 0, nan)
    hiders: dict[str, dict[str, Any]] = {
        "mask": {"mask": Given([True, True, True, False], dtype="bool"), "softcap": 5},
        "bias": {"bias": Given([0, 0, 0, -inf])},
        "causal": {"causal": True, "q_offset": -1},
    }
    for how, options in hiders.items():
        inputs = Given(draws[0]), Given(draws[1] + last_nan), Given(draws[2])
        yield from _both(f"nan-key-hidden-by-{how}", inputs, **options)
    padded = tuple(Given(x + last_nan) for x in draws)
    lengths = {"q_lengths": 3, "kv_lengths": 3}
    yield Case(
        "attention_vjp", "nan-past-lengths", partial(vjp_program, padded, lengths, d_out=padded[0])
    )
    yield Case("attention_jvp", "nan-past-lengths", partial(jvp_program, padded, lengths))


def _through_lse(inputs: Any, options: dict[str, Any], hidden: Input | None, s: Session) -> Any:
    q, k, v = map(s, inputs)
    options = {name: s(x) for name, x in options.items()}
    out, lse = s.be.attention(q, k, v, return_lse=True, **options)
    # Of one sign and larger than out . d_out, so that the terms of dsinks don't cancel.
    d_lse = s(Normal(s.be.shape(lse), 1, 8, dtype=working_dtype(s.dtype), layout="stepped"))
    if hidden is not None:
        d_lse = s.be.mask_fill(d_lse, s(hidden), nan)
    return s.be.attention_vjp(q, k, v, out, lse, s(Normal(s.be.shape(out))), d_lse=d_lse, **options)


@ruled("d_lse adds weight * d_lse to each score's gradient, and nothing in a row with no key.")
def _lse_gradients() -> Iterator[Case]:
    def case(label: str, sizes: Sizes, hidden: Input | None = None, **options: Any) -> Case:
        program = partial(_through_lse, sizes.inputs(), options, hidden)
        return Case("attention_vjp", f"d_lse-{label}", program)

    yield case("prefill", PREFILL, causal=True, softcap=5)
    yield case("sinks", PREFILL, sinks=Normal((4,), 1, 3), window=(30, 0))
    yield case("bias", DECODE, bias=Normal(DECODE.scores))
    yield case("llama-3", Sizes(70, 200, 4, 1, 128, 128, batch=1), causal=True)
    rows, small = np.array([True, False, True, True]), Sizes(4, 4, 1, 1, batch=1)
    mask = Given(rows[:, None], dtype="bool")
    yield case("empty-row", small, Given(~rows, dtype="bool"), mask=mask)
    yield case("coarse-lse", small, mask=Given((rows[:, None] - 1) * 300.0, dtype="float32"))


def _dv(inputs: Any, options: dict[str, Any], d_out: Input, s: Session) -> Any:
    return vjp_program(inputs, options, s, d_out)[2]


def _by_parts(cuts: tuple[int, ...], s: Session) -> Any:
    """The ring's way: each part of the keys is given the whole's output and lse."""
    be, (q, k, v) = s.be, map(s, PREFILL.inputs())
    out, lse = be.attention(q, k, v, causal=True, return_lse=True)
    d_out, offset = s(Normal(be.shape(out))), PREFILL.keys - PREFILL.queries
    parts = []
    for start, stop in pairwise(cuts):
        some = (be.slice(x, 2, start, stop) for x in (k, v))
        parts.append(
            be.attention_vjp(q, *some, out, lse, d_out, causal=True, q_offset=offset - start)
        )
    return [be.concat([each[side] for each in parts], 2) for side in (1, 2)]


def _adjoint(sizes: Sizes, names: tuple[str, ...], s: Session) -> None:
    """<vjp(u), t> = <u, jvp(t)>, to within rounding of the terms' total size."""
    be, values = s.be, option_values(sizes)
    specs = [*sizes.inputs(), *(values[name][0] for name in names if name in ("bias", "sinks"))]
    tangents = [s(_tangent(x)) for x in specs]
    q, k, v = map(s, sizes.inputs())
    options = {name: s(values[name][0]) for name in names}
    more = dict(zip(("dbias", "dsinks"), tangents[3:], strict=False))
    out, lse = be.attention(q, k, v, return_lse=True, **options)
    u = s(Normal(be.shape(out)))
    gradients = be.attention_vjp(q, k, v, out, lse, u, **options)
    pairs = [*zip(gradients, tangents, strict=False)]
    pairs.append((be.attention_jvp(q, k, v, *tangents[:3], **more, **options)[1], u))
    *backward, forward = (
        (be.to_numpy(a).astype(np.float64) * be.to_numpy(b).astype(np.float64)).ravel()
        for a, b in pairs
    )
    terms = np.concatenate([*backward, -forward])
    # Roundings are independent, so they add up as the terms' Euclidean norm does.
    allowed = 2 * MULTIPLE[s.dtype] * float(float_info(s.dtype).eps) * np.linalg.norm(terms)
    gap = abs(terms.sum())
    require(gap <= allowed, f"<vjp(u), t> and <u, jvp(t)> differ by {gap:.3g}, over {allowed:.3g}")


@ruled(
    "The vjp is the transpose of the jvp, and on part of the keys, given the whole's out and "
    "lse, it gives that part's gradients."
)
def cases() -> Iterator[Case]:
    yield from _hard_rows()
    yield from _options()
    yield from _sizes()
    yield from _lse_gradients()
    whole = partial(_by_parts, (0, 70))
    yield Case(
        "attention_vjp", "parts-equal-whole", partial(_by_parts, (0, 23, 70)), reference=whole
    )
    for names in (("causal", "softcap", "alibi_slopes"), ("bias", "sinks", "window", "q_lengths")):
        program = partial(_adjoint, PREFILL, names)
        yield Case("attention_vjp", f"adjoint-{'-'.join(names)}", program, asserts=True)
