"""Checks of attention and its derivatives. Their options come as one dictionary."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ..calls import AttentionCall, AttentionJvpCall, AttentionSizes, AttentionVjpCall
from ..dtypes import FLOATS, working_dtype
from ..errors import ArgumentError
from ..primitives import AllPrimitives, Shape
from . import Builder, arrays, packing, sparsity
from .options import (
    DROPOUT,
    INTEGERS_OPTIONS,
    LAYOUTS,
    OPTIONS,
    ArrayOption,
    IntegersOption,
    Setting,
    check_names,
)

Options = Mapping[str, Any]

Q_LAYOUT = ("B", "Hq", "L", "D")
_record = tuple.__new__  # From all the fields in order. `_make` takes three times as long.
_K_LAYOUT = ("B", "Hkv", "S", "D")
_V_LAYOUT = ("B", "Hkv", "S", "Dv")


def sizes_of(q: Shape, k: Shape, v: Shape, keys_name: str = "k") -> AttentionSizes:
    batch, q_heads, queries, head_dim = q
    k_batch, kv_heads, keys, k_dim = k
    if k_batch != batch or k_dim != head_dim:
        raise ArgumentError(
            f"q has shape {q} and {keys_name} {k}; their batch and head sizes (B and D) must agree"
        )
    if k[:3] != v[:3]:
        raise ArgumentError(
            f"k has shape {k} and v {v}; their batch, heads and length (B, Hkv and S) must agree"
        )
    if kv_heads == 0 or q_heads % kv_heads:
        raise ArgumentError(
            f"q has {q_heads} heads and {keys_name} has {kv_heads}; "
            "there must be at least one KV head, and their count must divide q's"
        )
    if 0 not in (*q[:3], v[3]):
        arrays.allocatable((*q[:3], v[3]))
    return AttentionSizes(batch, q_heads, kv_heads, queries, keys, head_dim, v[3])


def operands(p: AllPrimitives, q: Any, k: Any, v: Any) -> tuple[AttentionSizes, str]:
    q_shape, dtype = arrays.array(p, "q", q, FLOATS, Q_LAYOUT)
    k_shape = arrays.matching(p, "k", k, dtype, "q", _K_LAYOUT)
    v_shape = arrays.matching(p, "v", v, dtype, "q", _V_LAYOUT)
    return sizes_of(q_shape, k_shape, v_shape), dtype


def _paged_operands(
    p: AllPrimitives, q: Any, k: Any, v: Any, block_table: Any
) -> tuple[AttentionSizes, str]:
    q_shape, dtype = arrays.array(p, "q", q, FLOATS, Q_LAYOUT)
    pages, heads, page_size, dim = arrays.matching(p, "k", k, dtype, "q", packing.PAGES_LAYOUT)
    v_shape = arrays.matching(p, "v", v, dtype, "q", packing.PAGES_LAYOUT)
    arrays.expect_shape("v", v_shape, (pages, heads, page_size, v_shape[3]), "with the pages of k")
    if page_size == 0 or dim != q_shape[3]:
        raise ArgumentError(
            f"q has shape {q_shape} and k {p.shape(k)}; their head sizes (D) must agree, "
            "and a page must hold at least one token"
        )
    leading = q_shape[0], heads, packing.table_width(p, block_table) * page_size
    return sizes_of(q_shape, (*leading, dim), (*leading, v_shape[3])), dtype


def any_operands(
    p: AllPrimitives, q: Any, k: Any, v: Any, options: Options
) -> tuple[AttentionSizes, str]:
    table = options.get("block_table")
    return operands(p, q, k, v) if table is None else _paged_operands(p, q, k, v, table)


def _refuse_combinations(options: Options) -> None:
    for name, option in INTEGERS_OPTIONS.items():
        for other in option.excludes:
            if options.get(name) is not None and options.get(other) is not None:
                raise ArgumentError(f"{other} can't be given beside {name}; leave one out")


def _to_rank(p: AllPrimitives, x: Any, rank: int) -> Callable[[Any], Any]:
    """What puts axes of size 1 in front of an array shaped like `x`."""
    shape = p.shape(x)
    padded = (1,) * (rank - len(shape)) + shape
    return lambda given: given if len(shape) == rank else p.reshape(given, padded)


def _read(option: IntegersOption, p: AllPrimitives, sizes: AttentionSizes, value: Any) -> Any:
    return option.read(p, option.name, value, sizes)


def _field_of(p: AllPrimitives, name: str, options: Options) -> str:
    """A float mask is a bias to a kernel."""
    if name != "mask" or p.dtype_of(options["mask"]) == "bool":
        return name
    return "bias" if options.get("bias") is None else "extra_bias"


def _settle_companions(
    p: AllPrimitives, settings: dict[str, Any], block_mask: Any, sizes: AttentionSizes
) -> None:
    """`block_size` and `seed` are required beside their options, and mean nothing without them."""
    block_size, seed = settings.pop("block_size", None), settings.pop("seed", None)
    if block_mask is not None:
        settings["block_size"] = sparsity.fitted_block_size(p, block_mask, block_size, sizes)
    if settings.get("dropout_p"):
        if seed is None:
            raise ArgumentError("dropout_p is given without seed; give a new seed for each call")
        settings["seed"] = seed


def with_options(
    p: AllPrimitives,
    sizes: AttentionSizes,
    dtype: str,
    options: Options,
    sequences: int | None = None,
) -> Builder[AttentionCall]:
    """Check the options of a call whose operands and option names have been checked.

    `sequences` is how many a cache's step has packed into q.
    """
    _refuse_combinations(options)
    has_layout = any(options.get(name) is not None for name in LAYOUTS)
    by_sequence = sizes  # Whatever has an entry for each row of a batch has one for each sequence.
    if (bounds := options.get("cu_seqlens_q")) is not None:
        sequences = packing.sequence_count(p, bounds, sizes.batch)
    if sequences is not None:
        by_sequence = sizes._replace(batch=sequences)
    settings: dict[str, Any] = {"scale": (sizes.head_dim or 1) ** -0.5}
    converters: list[tuple[int, str, Callable[[Any], Any]]] = []
    for name, option in OPTIONS.items():
        value = options.get(name, option.default)
        if value is option.default:
            continue
        if isinstance(option, Setting):
            settings[name] = option.check(name, value)
            continue
        if isinstance(option, ArrayOption):
            option.check(p, name, value, by_sequence)
            convert = _to_rank(p, value, len(option.axes))
        else:
            convert = partial(_read, option, p, sizes if option.is_per_query else by_sequence)
        converters.append((AttentionCall._fields.index(_field_of(p, name, options)), name, convert))
    _settle_companions(p, settings, options.get("block_mask"), sizes)
    # Every field after q, k and v.
    template = AttentionCall(None, None, None, sizes, dtype, **settings)[3:]

    if not converters:
        return lambda q, k, v, given: _record(AttentionCall, (q, k, v) + template)  # noqa: RUF005

    def build(q: Any, k: Any, v: Any, given: Options) -> AttentionCall:
        fields = [q, k, v, *template]
        for index, name, convert in converters:
            fields[index] = convert(given[name])
        call = _record(AttentionCall, fields)
        return packing.completed(p, call) if has_layout else call

    return build


def attention(p: AllPrimitives, q: Any, k: Any, v: Any, options: Options) -> Builder[AttentionCall]:
    check_names("attention", options)
    return with_options(p, *any_operands(p, q, k, v, options), options)


def _cached_operands(
    p: AllPrimitives, q: Any, k: Any, v: Any, batch: int, keys: int
) -> tuple[AttentionSizes, str]:
    """k and v are the planes of a pool, `[Hkv, slots, D]`."""
    q_shape, dtype = arrays.array(p, "q", q, FLOATS, Q_LAYOUT)
    (heads, _, head_dim), value_dim = p.shape(k), p.shape(v)[2]
    leading = batch, heads, keys
    return sizes_of(q_shape, (*leading, head_dim), (*leading, value_dim), "cache"), dtype


def cache_attention(
    p: AllPrimitives, q: Any, k: Any, v: Any, options: Options, batch: int, keys: int
) -> Builder[AttentionCall]:
    check_names("cache_attention", options, without=LAYOUTS)
    return with_options(p, *_cached_operands(p, q, k, v, batch, keys), options)


def cache_mass(
    p: AllPrimitives, q: Any, k: Any, v: None, options: Options, batch: int, keys: int
) -> Builder[AttentionCall]:
    check_names("attention_mass of a cache", options, without=("return_lse", *LAYOUTS, *DROPOUT))
    sizes, dtype = _cached_operands(p, q, k, k, batch, keys)
    return with_options(p, sizes._replace(value_dim=0), dtype, options)


def step_attention(
    p: AllPrimitives,
    q: Any,
    k: Any,
    v: Any,
    options: Options,
    heads: int,
    head_dim: int,
    value_dim: int,
    sequences: int,
    tokens: int,
    keys: int,
) -> Builder[AttentionCall]:
    """k and v are a step's new tokens. The step puts the pool's planes in their place."""
    unpackable = INTEGERS_OPTIONS["cu_seqlens_q"].excludes
    refused = [name for name in unpackable if options.get(name, ...) is not None]
    check_names("step.attention", options, without=(*LAYOUTS, *refused))
    q_shape, dtype = arrays.array(p, "q", q, FLOATS, Q_LAYOUT)
    for name, x, count, dim in (
        ("q", q, q_shape[1], head_dim),
        ("k", k, heads, head_dim),
        ("v", v, heads, value_dim),
    ):
        shape, _ = arrays.array(p, name, x)
        why = "to fit the cache and the step's counts"
        arrays.expect_shape(name, shape, (1, count, tokens, dim), why)
    sizes = sizes_of(q_shape, (1, heads, keys, head_dim), (1, heads, keys, value_dim))
    return with_options(p, sizes, dtype, options, sequences)


def weights(p: AllPrimitives, q: Any, k: Any, v: None, options: Options) -> Builder[AttentionCall]:
    """There is no V. The record has a value size of 1, which broadcasts over the keys."""
    check_names("attention_weights", options, without=("return_lse", *LAYOUTS))
    sizes, dtype = operands(p, q, k, k)
    return with_options(p, sizes._replace(value_dim=1), dtype, options)


def mass(p: AllPrimitives, q: Any, k: Any, v: None, options: Options) -> Builder[AttentionCall]:
    """There is no V, so the record has a value size of 0."""
    check_names("attention_mass", options, without=("return_lse", *DROPOUT))
    sizes, dtype = any_operands(p, q, k, k, options)
    return with_options(p, sizes._replace(value_dim=0), dtype, options)


def vjp(
    p: AllPrimitives,
    q: Any,
    k: Any,
    v: Any,
    options: Options,
    out: Any,
    lse: Any,
    d_out: Any,
    d_lse: Any,
) -> Builder[AttentionVjpCall]:
    check_names("attention_vjp", options, without=("return_lse", "block_table"))
    sizes, dtype = operands(p, q, k, v)
    forward = with_options(p, sizes, dtype, options)
    rows, why = p.shape(q)[:3], "as attention gives it"
    for name, x in (("out", out), ("d_out", d_out)):
        shape = arrays.matching(p, name, x, dtype, "q")
        arrays.expect_shape(name, shape, (*rows, sizes.value_dim), why)
    for name, x in [("lse", lse)] if d_lse is None else [("lse", lse), ("d_lse", d_lse)]:
        shape, _ = arrays.array(p, name, x, (working_dtype(dtype),))
        arrays.expect_shape(name, shape, rows, why)
    wants_dbias = options.get("bias") is not None
    return lambda q, k, v, options, out, lse, d_out, d_lse: AttentionVjpCall(
        forward(q, k, v, options), out, lse, d_out, wants_dbias, d_lse
    )


def jvp(
    p: AllPrimitives,
    q: Any,
    k: Any,
    v: Any,
    options: Options,
    dq: Any,
    dk: Any,
    dv: Any,
    dbias: Any,
    dsinks: Any,
) -> Builder[AttentionJvpCall]:
    check_names("attention_jvp", options, without=("return_lse", "block_table"))
    sizes, dtype = operands(p, q, k, v)
    forward = with_options(p, sizes, dtype, options)
    for name, x, tangent in (("q", q, dq), ("k", k, dk), ("v", v, dv)):
        shape = arrays.matching(p, f"d{name}", tangent, dtype, name)
        arrays.expect_shape(f"d{name}", shape, p.shape(x), f"like {name}")
    for name, tangent in (("bias", dbias), ("sinks", dsinks)):
        if tangent is not None:
            if options.get(name) is None:
                raise ArgumentError(f"d{name} is given without {name}; give both or neither")
            shape, _ = arrays.array(p, f"d{name}", tangent)
            arrays.expect_shape(f"d{name}", shape, p.shape(options[name]), f"like {name}")
    like_bias = None if dbias is None else _to_rank(p, dbias, 4)
    return lambda q, k, v, options, dq, dk, dv, dbias, dsinks: AttentionJvpCall(
        forward(q, k, v, options), dq, dk, dv, like_bias and like_bias(dbias), dsinks
    )
