"""The options of attention, each described once.

The checks, the public signatures, both rings and the framework bridges read `OPTIONS`. To add an
option, give it an entry and a type here and a field of the same name in `AttentionCall`, and then
apply it in the fallback. Every kernel declines it until the kernel lists it as a feature.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Generic, Literal, NamedTuple, TypedDict, TypeVar

from ..calls import AttentionSizes, HostInts, Window
from ..dropout import MAX_SEED
from ..dtypes import FLOAT32_MAX
from ..errors import ArgumentError, ArgumentTypeError
from ..primitives import AllPrimitives, Array
from . import arrays, packing, sparsity, values
from .arrays import MAX_POSITION

Function = TypeVar("Function", bound=Callable[..., Any])
Axis = Literal["B", "Hq", "Hkv", "L", "S", "K", "query blocks", "key blocks"]
SCORE_AXES: tuple[Axis, ...] = ("B", "Hq", "L", "S")


class ScoreOptions(TypedDict, Generic[Array], total=False):
    """Options that mean the same on any part of the queries and keys, given its `q_offset`."""

    alibi_slopes: Array | None
    softcap: float | None
    sinks: Array | None


class IndexedOptions(TypedDict, total=False):
    """Options that depend on the index of each query and key, and take linear memory."""

    key_range: Sequence[Any] | None
    dropout_p: float
    seed: int | None


class SharedOptions(ScoreOptions[Array], IndexedOptions, total=False):
    """The options that every attention op of a backend takes by keyword alone."""

    bias: Array | None
    q_offset: Any
    q_lengths: Any
    kv_lengths: Any
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    block_table: Any
    block_mask: Array | None
    block_size: int | Sequence[int] | None
    key_indices: Array | None
    score_mod: Callable[..., Any] | None
    mask_mod: Callable[..., Any] | None
    mod_arrays: Sequence[Array] | None


class RingOptions(ScoreOptions[Array], IndexedOptions, total=False):
    """For the ring across processes, which takes no others."""

    scale: float | None
    causal: bool
    window: Sequence[int | None] | None


class VariantOptions(SharedOptions[Array], total=False):
    """For the ops that name `mask`, `scale` and `causal` themselves."""

    window: Sequence[int | None] | None
    return_lse: bool
    return_max: bool


class WindowedOptions(SharedOptions[Array], total=False):
    """For `sliding_window_attention`."""

    mask: Array | None
    causal: bool
    return_lse: bool
    return_max: bool


class CacheOptions(SharedOptions[Array], total=False):
    """For `cache_attention`, which has a default of its own for `causal`."""

    scale: float | None
    window: Sequence[int | None] | None
    mask: Array | None


class AttentionOptions(CacheOptions[Array], total=False):
    """All but `return_lse` and `return_max`, which change the type of the result."""

    causal: bool


class VjpOptions(AttentionOptions[Array], total=False):
    d_lse: Array | None


class Setting(NamedTuple):
    """An option that is a Python value. `check(name, value)` gives it in plain form."""

    name: str
    check: Callable[[str, Any], Any]
    kind: Literal["float", "int", "bool", "window", "pair", "seed"]
    default: Any = None
    uses_positions: bool = False
    """Whether it depends on how far a key is from its query, so that `q_offset` matters."""


class ArrayOption(NamedTuple):
    """An option that is an array of the backend. In the record it has exactly the `axes` named."""

    name: str
    check: Callable[[AllPrimitives, str, Any, AttentionSizes], object]
    axes: tuple[Axis, ...]
    has_gradient: bool = False
    uses_positions: bool = False
    default: None = None


class IntegersOption(NamedTuple):
    """An option made of a few integers. The record has a checked copy of them on the host."""

    name: str
    read: Callable[[AllPrimitives, str, Any, AttentionSizes], HostInts]
    excludes: tuple[str, ...] = ()
    """The options that are refused beside it."""
    is_per_query: bool = False
    """Whether it has q's batch axis, and not an entry for each packed sequence."""
    uses_positions: bool = False
    default: None = None


class ModOption(NamedTuple):
    """A mod, or their arrays. They are traced before a call is checked, and share a field."""

    name: str
    uses_positions: bool = True
    default: None = None


Option = Setting | ArrayOption | IntegersOption | ModOption


def _window(name: str, window: Any) -> Window | None:
    if not values.is_sequence(window) or len(window) != 2:
        kind = ArgumentError if values.is_sequence(window) else ArgumentTypeError
        raise kind(
            f"{name} is {values.describe(window)}; it must be (left, right), each a count or None"
        )
    left, right = (
        # No two positions are further apart than the bound, so clamping hides nothing.
        None if side is None else min(values.integer("a side of window", side, 0), 4 * MAX_POSITION)
        for side in window
    )
    return None if left is None and right is None else (left, right)


def _per_sequence(
    limits: Callable[[AttentionSizes], tuple[int, int]],
) -> Callable[[AllPrimitives, str, Any, AttentionSizes], HostInts]:
    return lambda p, name, x, sizes: arrays.per_sequence(p, name, x, sizes.batch, *limits(sizes))


def _scores_shape(sizes: AttentionSizes) -> tuple[int, ...]:
    return sizes.batch, sizes.q_heads, sizes.queries, sizes.keys


def _mask(p: AllPrimitives, name: str, mask: Any, sizes: AttentionSizes) -> None:
    arrays.mask_dtype(p, mask, _scores_shape(sizes))


def _bias(p: AllPrimitives, name: str, bias: Any, sizes: AttentionSizes) -> None:
    arrays.expect_broadcast(name, arrays.array(p, name, bias)[0], _scores_shape(sizes))


def _slopes(p: AllPrimitives, name: str, slopes: Any, sizes: AttentionSizes) -> None:
    shape, heads = arrays.array(p, name, slopes)[0], sizes.q_heads
    if shape not in ((heads,), (1, heads)):
        why = f"or {(heads,)}: one slope a query head"
        arrays.expect_shape(name, shape, (sizes.batch, heads), why)


def _sinks(p: AllPrimitives, name: str, sinks: Any, sizes: AttentionSizes) -> None:
    shape, _ = arrays.array(p, name, sinks)
    arrays.expect_shape(name, shape, (sizes.q_heads,), "one logit a query head")


_OPTIONS: tuple[Option, ...] = (
    Setting("scale", partial(values.finite, low=-FLOAT32_MAX, high=FLOAT32_MAX), "float"),
    Setting("causal", values.flag, "bool", default=False, uses_positions=True),
    Setting("window", _window, "window", uses_positions=True),
    ArrayOption("mask", _mask, SCORE_AXES),
    ArrayOption("bias", _bias, SCORE_AXES, has_gradient=True),
    ArrayOption("alibi_slopes", _slopes, ("B", "Hq"), uses_positions=True),
    # Both the cap and its reciprocal must be ordinary float32 numbers.
    Setting("softcap", partial(values.finite, low=1e-30, high=1e30), "float"),
    ArrayOption("sinks", _sinks, ("Hq",), has_gradient=True),
    IntegersOption("q_offset", _per_sequence(lambda sizes: (-MAX_POSITION, MAX_POSITION))),
    IntegersOption("q_lengths", _per_sequence(lambda sizes: (0, sizes.queries))),
    IntegersOption("kv_lengths", _per_sequence(lambda sizes: (0, sizes.keys))),
    Setting("return_lse", values.flag, "bool", default=False),
    IntegersOption(
        "cu_seqlens_q",
        packing.query_bounds,
        excludes=("mask", "bias", "block_mask", "q_lengths"),
    ),
    IntegersOption("cu_seqlens_k", packing.key_bounds),
    IntegersOption("block_table", packing.table, excludes=("cu_seqlens_k",)),
    IntegersOption("key_range", sparsity.key_range, is_per_query=True),
    ArrayOption("block_mask", sparsity.block_mask, ("B", "Hq", "query blocks", "key blocks")),
    Setting("block_size", partial(values.pair, low=1), "pair"),
    ArrayOption("key_indices", sparsity.key_indices, ("B", "Hkv", "L", "K")),
    Setting("dropout_p", partial(values.finite, low=0, high=1), "float", default=0.0),
    Setting("seed", partial(values.integer, low=0, high=MAX_SEED), "seed"),
    *map(ModOption, ("score_mod", "mask_mod", "mod_arrays")),
    Setting("return_max", values.flag, "bool", default=False),
)
OPTIONS = {option.name: option for option in _OPTIONS}

SETTINGS = {name: x for name, x in OPTIONS.items() if isinstance(x, Setting)}
FIXED_SETTINGS = frozenset(SETTINGS) - {"seed"}
"""Those that are part of a call's signature. A seed is new in every call, so it is data."""
ARRAY_OPTIONS = {name: x for name, x in OPTIONS.items() if isinstance(x, ArrayOption)}
INTEGERS_OPTIONS = {name: x for name, x in OPTIONS.items() if isinstance(x, IntegersOption)}

LAYOUTS = "cu_seqlens_q", "cu_seqlens_k", "block_table"
"""The options that say where sequences lie in q, k and v."""

DROPOUT = "dropout_p", "seed"
RESULTS = "return_lse", "return_max"
MOD_OPTIONS = frozenset({"score_mod", "mask_mod", "mod_arrays", "return_max"})
"""A call that names one of these takes a longer way in and out."""

FIELD_AXES = {name: x.axes for name, x in ARRAY_OPTIONS.items()} | {"extra_bias": SCORE_AXES}
"""The axes of each optional array in an `AttentionCall`."""


def uses_positions(options: Mapping[str, Any]) -> bool:
    """Whether a call with these checked options depends on where its queries stand."""
    return any(
        option.uses_positions and options.get(name, option.default) is not option.default
        for name, option in OPTIONS.items()
    )


def check_names(op: str, given: Mapping[str, Any], without: Collection[str] = ()) -> None:
    for name, value in given.items():
        # None is as good as leaving out an option that the op has no use for.
        if name not in OPTIONS or (name in without and not (name in LAYOUTS and value is None)):
            usable = ", ".join(option for option in OPTIONS if option not in without)
            raise ArgumentTypeError(f"{op} has no option {name!r}; it takes {usable}")


def spells_out(names: Collection[str] = OPTIONS) -> Callable[[Function], Function]:
    """Make `help` and `inspect.signature` show each option in place of `**options`."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        own = [x for x in signature.parameters.values() if x.kind != x.VAR_KEYWORD]
        keyword = inspect.Parameter.KEYWORD_ONLY
        options = [
            inspect.Parameter(name, keyword, default=OPTIONS[name].default) for name in names
        ]
        # Sorting is stable, so the function's own keywords follow the options.
        parameters = sorted([*options, *own], key=lambda parameter: parameter.kind)
        vars(function)["__signature__"] = signature.replace(parameters=parameters)
        return function

    return decorate
