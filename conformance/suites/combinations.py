"""Generated cases, among which every two levels of attention's factors meet, or every three."""

import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from ...backend_api.dtypes import working_dtype
from ..case import Case
from ..covering import Row, Space, covering
from ..inputs import Input, NearCodes, Normal, Session, Uniform
from ..narrowing import Family
from .attention import Sizes
from .block_tables import Paged, PagePool
from .derivatives import leaning_on_out
from .factors import FACTORS, options_of, ragged, sizes_of, space
from .packed import NanFrom

_RULE = "{} gives the float64 result for any combination of options, sizes, dtypes and layouts."
_SPARE = 3
"""Tokens of NaN after the last packed sequence."""
_EVICTED = 30
_BOTH = False, True
_DEMANDS: dict[str, Sequence[Any]] = {
    "packed": _BOTH,
    "page_size": (None, 16),
    "head": ((64, 64), (128, 128), (576, 512)),
    "queries": (1, 64),
    "dtype": FACTORS["dtype"],
}


def _inputs(row: Row, sizes: Sizes) -> list[Input]:
    """Scores are of size 1, so that every key has some weight, and one that leaks shows."""
    pairs = zip(sizes.inputs(), row["strides"], strict=True)
    return [Normal(x.shape, layout=layout) for x, layout in pairs]


def _call(row: Row, s: Session) -> tuple[list[Input], dict[str, Any]]:
    """What q, k and v are to be, and the options, with their arrays made."""
    sizes, (q_layout, *kv_layouts) = sizes_of(row), row["strides"]
    count, dims = sizes.batch, [*zip(row["head"], kv_layouts, strict=True)]
    arrays = _inputs(row, sizes)
    keys = ragged(sizes.keys, count) if row["kv_lengths"] else [sizes.keys] * count
    layout: dict[str, Any] = {"kv_lengths": keys} if row["kv_lengths"] else {}
    tokens = sizes.queries

    if row["packed"]:
        # A server packs decodes beside a chunk of a prompt.
        queries = [tokens, 1, 0, (tokens + 1) // 2, 1][:count]
        tokens = sum(queries) + _SPARE
        shape = 1, sizes.q_heads, tokens, sizes.head_dim
        arrays[0] = NanFrom(shape, sum(queries), layout=q_layout)
        layout["cu_seqlens_q"] = [0, *accumulate(queries)]
    if row.get("page_size"):
        paged = Paged(keys, row["page_size"], kv_heads=sizes.kv_heads)
        arrays[1:] = (PagePool(paged, dim, layout=how) for dim, how in dims)
        layout |= {"block_table": paged.table(), "kv_lengths": keys}
        sizes = sizes._replace(keys=paged.table().shape[1] * paged.page_size)
    elif row["packed"]:
        spans = [sizes.keys + 5 * n for n in range(count)]
        shape_kv = 1, sizes.kv_heads, sum(spans) + _SPARE
        arrays[1:] = (NanFrom((*shape_kv, dim), sum(spans), layout=how) for dim, how in dims)
        layout["cu_seqlens_k"] = [0, *accumulate(spans)]
    return arrays, _made(s, options_of(row, sizes, keys, tokens)) | layout


def _made(s: Session, options: dict[str, Any]) -> dict[str, Any]:
    return {name: s(x) for name, x in options.items()}


def _forward(row: Row, s: Session) -> Any:
    arrays, options = _call(row, s)
    return s.be.attention(*map(s, arrays), **options)


def _mass(row: Row, s: Session) -> Any:
    arrays, options = _call(row, s)
    return s.be.attention_mass(*map(s, arrays[:2]), **options)


def _vjp(row: Row, s: Session) -> Any:
    be, (specs, options) = s.be, _call(row, s)
    q, k, v = map(s, specs)
    out, lse = be.attention(q, k, v, return_lse=True, **options)
    d_out = s(Normal(be.shape(out), layout=specs[0].layout))
    if row["sinks"]:
        d_out = leaning_on_out(s, d_out, (q, k, v), options)
    if row["d_lse"]:  # Its sign is the one with which its terms of dsinks add to those.
        options["d_lse"] = s(Normal(be.shape(lse), 1, -4, dtype=working_dtype(s.dtype)))
    return be.attention_vjp(q, k, v, out, lse, d_out, **options)


def _jvp(row: Row, s: Session) -> Any:
    learned = [name for name in ("bias", "sinks") if row[name] == "learned"]
    specs, options = _call(row | {name: FACTORS[name][1] for name in learned}, s)
    for name in learned:
        options[f"d{name}"] = s(Normal(s.be.shape(options[name])))
    return s.be.attention_jvp(*map(s, (*specs, *specs)), **options)


def _filled_cache(row: Row, sizes: Sizes, s: Session) -> Any:
    be, codec, batch = s.be, row["codec"], sizes.batch
    appended = sizes.keys + _EVICTED * row["evicted"]
    cache = be.create_cache(
        batch, sizes.kv_heads, appended, sizes.head_dim, dtype=s.dtype, value_dim=sizes.value_dim
    )
    if codec:
        getattr(be, f"quantize_cache_{codec}")(cache)
    shapes = ((batch, sizes.kv_heads, appended, dim) for dim in row["head"])
    specs = (NearCodes(shape, codec) if codec else Normal(shape) for shape in shapes)
    lengths = ragged(appended, batch) if row["ragged"] else None
    be.update_cache(cache, *map(s, specs), lengths=lengths)
    if row["evicted"]:
        scores = Uniform((batch, be.cache_length(cache)), 0, 1, dtype="float32")
        be.evict_cache(cache, s(scores), be.cache_length(cache) - _EVICTED * 2 // 3)
    return cache


def _on_a_cache(row: Row, s: Session) -> Any:
    cache = _filled_cache(row, sizes_of(row), s)
    sizes = sizes_of(row)._replace(keys=s.be.cache_length(cache))
    options = options_of(row, sizes, [*map(int, cache.lengths)], sizes.queries)
    q = s(_inputs(row, sizes)[0])
    return s.be.cache_attention(q, cache, **{"causal": False} | _made(s, options))


def _family(run: Any, own: Space) -> Family:
    return Family(own, run, {name: x for name, x in _DEMANDS.items() if name in own.factors})


FAMILIES = {
    "attention": _family(_forward, space()),
    "attention_vjp": _family(_vjp, space("page_size", "return_lse", d_lse=_BOTH)),
    "attention_jvp": _family(
        _jvp,
        space(
            "page_size",
            "return_lse",
            bias=(*FACTORS["bias"], "learned"),
            sinks=(*FACTORS["sinks"], "learned"),
        ),
    ),
    "attention_mass": _family(_mass, space("dropout_p", "return_lse")),
    "cache_attention": _family(
        _on_a_cache,
        space(
            "packed",
            "page_size",
            "kv_lengths",
            codec=(None, "int8", "fp8"),
            ragged=_BOTH,
            evicted=_BOTH,
        ),
    ),
}


def _generated(strength: int, label: str, tier: str) -> Iterator[Case]:
    for op, family in FAMILIES.items():
        for index, row in enumerate(covering(family.space, strength, zlib.crc32(op.encode()))):
            yield Case(
                op,
                f"{label}-{index}",
                partial(family.run, row),
                tier=tier,
                dtypes=(row["dtype"],),
                rule=_RULE.format(op),
                origin=(family, row),
            )


def cases() -> Iterator[Case]:
    return _generated(2, "pairs", "quick")


def triples() -> Iterator[Case]:
    """These take seconds to generate, so the catalogue asks for them only for the full tier."""
    return _generated(3, "triples", "full")
