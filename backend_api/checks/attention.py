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
    ARRAY_OPTIONS,
    DROPOUT,
    INTEGERS_OPTIONS,
    LAYOUTS,
    OPTIONS,
    RESULTS,
    SETTINGS,
    IntegersOption,
    ModOption,
    Setting,
    check_names,
)

Options = Mapping[str, Any]

Q_LAYOUT = ("B", "Hq", "L", "D")
_K_LAYOUT = ("B", "Hkv", "S", "D")
_V_LAYOUT = ("B", "Hkv", "S", "Dv")
_MODS_INDEX = AttentionCall._fields.index("mods")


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
    for name in options.keys() & INTEGERS_OPTIONS:
        for other in INTEGERS_OPTIONS[name].excludes:
            if options[name] is not None and options.get(other) is not None:
                raise ArgumentError(f"{other} can't be given beside {name}; leave one out")


def _to_rank(p: AllPrimitives, x: Any, rank: int) -> Callable[[Any], Any]:
    """What puts axes of size 1 in front of an array shaped like `x`."""
    shape = p.shape(x)
    padded = (1,) * (rank - len(shape)) + shape
    return lambda given: given if len(shape) == rank else p.reshape(given, padded)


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


def checked_options(
    p: AllPrimitives,
    sizes: AttentionSizes,
    dtype: str,
    options: Options,
    sequences: int | None = None,
) -> AttentionCall:
    """The record, with no q, k or v, of a call whose operands and option names have been checked.

    `sequences` is how many a cache's step has packed into q.
    """
    _refuse_combinations(options)
    by_sequence = sizes  # Whatever has an entry for each row of a batch has one for each sequence.
    if (bounds := options.get("cu_seqlens_q")) is not None:
        sequences = packing.sequence_count(p, bounds, sizes.batch)
    if sequences is not None:
        by_sequence = sizes._replace(batch=sequences)
    fields: dict[str, Any] = {"scale": (sizes.head_dim or 1) ** -0.5}
    for name, value in options.items():
        option = OPTIONS[name]
        if value is option.default:
            continue
        if isinstance(option, Setting):
            fields[name] = option.check(name, value)
        elif isinstance(option, ModOption):
            fields["mods"] = options["score_mod"].on(options["mod_arrays"])
        elif isinstance(option, IntegersOption):
            fields[name] = option.read(
                p, name, value, sizes if option.is_per_query else by_sequence
            )
        else:
            # A mask with one line for all its queries may have one for each packed sequence.
            is_a_line = "S" in option.axes and p.owns(value) and p.shape(value)[-2:-1] == (1,)
            has_queries = "L" in option.axes and not is_a_line
            option.check(p, name, value, sizes if has_queries else by_sequence)
            fields[_field_of(p, name, options)] = _to_rank(p, value, len(option.axes))(value)
    if fields.get("return_max"):
        fields["return_lse"] = True
    _settle_companions(p, fields, options.get("block_mask"), sizes)
    return AttentionCall(None, None, None, sizes, dtype, **fields)


def builder(p: AllPrimitives, call: AttentionCall, options: Options) -> Builder[AttentionCall]:
    """Makes records like `call`, from other arrays, another seed and the mods' other numbers."""
    template, converters = list(call[3:]), []
    for name, value in options.items():
        if value is not None and name in ARRAY_OPTIONS:
            convert = _to_rank(p, value, len(ARRAY_OPTIONS[name].axes))
            index = AttentionCall._fields.index(_field_of(p, name, options))
        elif value is not None and name == "seed":
            convert = partial(_seed, bool(call.dropout_p))
            index = AttentionCall._fields.index(name)
        else:
            continue
        template[index - 3] = None
        converters.append((index, name, convert))
    if has_mods := options.get("score_mod") is not None:
        template[_MODS_INDEX - 3] = None

    def build(q: Any, k: Any, v: Any, given: Options) -> AttentionCall:
        fields = [q, k, v, *template]
        for index, name, convert in converters:
            fields[index] = convert(given[name])
        if has_mods:
            fields[_MODS_INDEX] = given["score_mod"].on(given["mod_arrays"])
        return tuple.__new__(AttentionCall, fields)

    return build


def _seed(is_used: bool, value: Any) -> int | None:
    seed: int = SETTINGS["seed"].check("seed", value)
    return seed if is_used else None


def with_options(
    p: AllPrimitives, sizes: AttentionSizes, dtype: str, options: Options, k: Any = None
) -> Builder[AttentionCall]:
    call = checked_options(p, sizes, dtype, options)
    if any(options.get(name) is not None for name in LAYOUTS):
        call = packing.completed(call, p.shape(k))
    return builder(p, call, options)


def attention(p: AllPrimitives, q: Any, k: Any, v: Any, options: Options) -> Builder[AttentionCall]:
    check_names("attention", options)
    return with_options(p, *any_operands(p, q, k, v, options), options, k)


def cached_operands(
    p: AllPrimitives, q: Any, batch: int, heads: int, keys: int, dims: tuple[int, int]
) -> tuple[AttentionSizes, str]:
    q_shape, dtype = arrays.array(p, "q", q, FLOATS, Q_LAYOUT)
    k_shape, v_shape = ((batch, heads, keys, dim) for dim in dims)
    return sizes_of(q_shape, k_shape, v_shape, "cache"), dtype


def step_queries(
    p: AllPrimitives, q: Any, heads: int, tokens: int, dims: tuple[int, int]
) -> tuple[AttentionSizes, str]:
    shape, dtype = arrays.array(p, "q", q, FLOATS, Q_LAYOUT)
    why = "to fit the cache and the step's counts"
    arrays.expect_shape("q", shape, (1, shape[1], tokens, dims[0]), why)
    k_shape, v_shape = ((1, heads, tokens, dim) for dim in dims)
    return sizes_of(shape, k_shape, v_shape), dtype


def weights(p: AllPrimitives, q: Any, k: Any, options: Options) -> AttentionCall:
    """There is no V. The record has a value size of 1, which broadcasts over the keys."""
    check_names("attention_weights", options, without=(*RESULTS, *LAYOUTS))
    sizes, dtype = operands(p, q, k, k)
    return checked_options(p, sizes._replace(value_dim=1), dtype, options)._replace(q=q, k=k)


def mass(p: AllPrimitives, q: Any, k: Any, v: None, options: Options) -> Builder[AttentionCall]:
    """There is no V, so the record has a value size of 0."""
    check_names("attention_mass", options, without=(*RESULTS, *DROPOUT))
    sizes, dtype = any_operands(p, q, k, k, options)
    return with_options(p, sizes._replace(value_dim=0), dtype, options, k)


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
    check_names("attention_vjp", options, without=(*RESULTS, "block_table"))
    sizes, dtype = operands(p, q, k, v)
    forward = with_options(p, sizes, dtype, options, k)
    rows, why = p.shape(q)[:3], "as attention gives it"
    for name, x in (("out", out), ("d_out", d_out)):
        shape = arrays.matching(p, name, x, dtype, "q")
        arrays.expect_shape(name, shape, (*rows, sizes.value_dim), why)
    for name, x in [("lse", lse)] if d_lse is None else [("lse", lse), ("d_lse", d_lse)]:
        shape, _ = arrays.array(p, name, x, (working_dtype(dtype),))
        arrays.expect_shape(name, shape, rows, why)
    wants_dbias = options.get("bias") is not None
    mods = forward(q, k, v, options).mods
    wants_dmod_arrays = mods is not None and bool(mods.program.partials)
    return lambda q, k, v, options, out, lse, d_out, d_lse: AttentionVjpCall(
        forward(q, k, v, options), out, lse, d_out, wants_dbias, d_lse, wants_dmod_arrays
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
    *dmod_arrays: Any,
) -> Builder[AttentionJvpCall]:
    check_names("attention_jvp", options, without=(*RESULTS, "block_table"))
    sizes, dtype = operands(p, q, k, v)
    forward = with_options(p, sizes, dtype, options, k)
    for name, x, tangent in (("q", q, dq), ("k", k, dk), ("v", v, dv)):
        shape = arrays.matching(p, f"d{name}", tangent, dtype, name)
        arrays.expect_shape(f"d{name}", shape, p.shape(x), f"like {name}")
    for name, tangent in (("bias", dbias), ("sinks", dsinks)):
        if tangent is not None:
            if options.get(name) is None:
                raise ArgumentError(f"d{name} is given without {name}; give both or neither")
            shape, _ = arrays.array(p, f"d{name}", tangent)
            arrays.expect_shape(f"d{name}", shape, p.shape(options[name]), f"like {name}")
    for index, tangent in enumerate(dmod_arrays):
        if tangent is not None:
            name, like = f"mod_arrays[{index}]", options["mod_arrays"][index]
            shape, _ = arrays.array(p, f"d{name}", tangent)
            arrays.expect_shape(f"d{name}", shape, arrays.array(p, name, like)[0], f"like {name}")
    like_bias = None if dbias is None else _to_rank(p, dbias, 4)
    return lambda q, k, v, options, dq, dk, dv, dbias, dsinks, *dmod_arrays: AttentionJvpCall(
        forward(q, k, v, options),
        *(dq, dk, dv, like_bias and like_bias(dbias), dsinks, dmod_arrays or None),
    )
