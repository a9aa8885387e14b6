"""Sizes at which an index outgrows 8 or 16 bits, or a bitmap one word.

Each call is large along one axis alone, and its right result depends on that axis's far end.
An emulator runs a program for each sequence and KV head, so 65,536 of those are in the full tier.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ..case import Case, call
from ..inputs import Given, Mask, Normal, Session, Uniform
from .attention import Sizes
from .block_tables import Paged
from .indexed import Options, with_derivatives
from .packed import Batch, packed_case

_RULE = "Attention is right where an index outgrows 8 or 16 bits, or a bitmap one word."
_PAST_8_BITS, _PAST_16_BITS = 2**8 + 9, 2**16 + 90


def _narrow(queries: int, keys: int, **more: int) -> Sizes:
    return Sizes(queries, keys, 1, 1, batch=1)._replace(**more)


def _in_each_op(label: str, sizes: Sizes, quick: int, **options: Any) -> Iterator[Case]:
    """The forward pass, the vjp and the jvp, of which the first `quick` are in the quick tier."""
    for index, case in enumerate(with_derivatives(label, sizes.inputs(), options)):
        yield case.but(tier="quick" if index < quick else "full")


def _tokens() -> Iterator[Case]:
    yield from _in_each_op("queries-past-1024", _narrow(1030, 1030), 3, window=(90, 0), causal=True)
    yield from _in_each_op("causal-past-1024", _narrow(1030, 1030), 1, causal=True)
    last_ones = {"causal": True, "q_offset": 9 - _PAST_16_BITS, "q_lengths": _PAST_16_BITS - 5}
    yield from _in_each_op("queries-past-16-bits", _narrow(_PAST_16_BITS, 9), 1, **last_ones)
    yield from _in_each_op("decode-past-16-bits", _narrow(1, _PAST_16_BITS), 1, return_lse=True)

    slopes = Given([0.01], dtype="float32")
    far_ends: dict[str, Options] = {
        "window": {"window": (150, 0), "kv_lengths": _PAST_16_BITS - 7, "alibi_slopes": slopes},
        "key_range": {"key_range": (2**16 - 30 + 3 * np.arange(20), 2**16 + 60)},
        "dropout": {"window": (150, 0), "dropout_p": 0.25, "seed": 1},
        "mask": {"window": (150, 0), "mask": Mask((20, _PAST_16_BITS))},
    }
    for name, options in far_ends.items():
        yield from _in_each_op(f"{name}-past-16-bits", _narrow(20, _PAST_16_BITS), 1, **options)
    wide = {"window": (_PAST_16_BITS, 0), "q_offset": _PAST_16_BITS + 20}
    yield from _in_each_op("window-wider-than-16-bits", _narrow(20, 70), 3, **wide)


def _heads_and_sequences() -> Iterator[Case]:
    for bits, count, tier in ((8, _PAST_8_BITS, "quick"), (16, _PAST_16_BITS, "full")):
        by_head = {"alibi_slopes": Uniform((count,), 0, 1), "sinks": Normal((count,), 1, 3)}
        lengths = 1 + np.arange(count) % 5
        calls: dict[str, tuple[Sizes, Options]] = {
            "group": (_narrow(2, 5, q_heads=count), by_head),
            "heads": (_narrow(1, 5, q_heads=count, kv_heads=count), by_head),
            "batch": (_narrow(1, 5, batch=count), {"kv_lengths": lengths}),
        }
        for name, (sizes, options) in calls.items():
            forward, *derivatives = _in_each_op(f"{name}-past-{bits}-bits", sizes, 0, **options)
            yield forward.but(tier=tier)
            yield from derivatives if bits == 8 else ()
    keys = [1 + n % 5 for n in range(_PAST_8_BITS)]
    packed = Batch((1,) * _PAST_8_BITS, keys, 1, 1)
    yield packed_case("attention", "count-past-8-bits", packed)
    yield packed_case("attention_vjp", "count-past-8-bits", packed).but(tier="full")
    yield Paged(keys, 2, 1, 1, 1).case("lines-past-8-bits")
    far_keys = Batch((0, 20, 1), (_PAST_16_BITS, 70, 9), 1, 1)
    yield packed_case("attention", "keys-past-16-bits", far_keys)
    for op in ("attention", "attention_vjp"):
        far_queries = Batch((_PAST_16_BITS, 20), (1, 70), 1, 1)
        yield packed_case(op, "queries-past-16-bits", far_queries).but(tier="full")


def _bitmaps() -> Iterator[Case]:
    """A word has 32 or 64 bits, and a kernel may have one for each block or for each tile."""
    for size, queries, keys, quick in (
        ((4, 1), 20, _PAST_8_BITS, 1),
        ((16, 16), 20, 16 * 67, 3),
        ((128, 128), 20, 128 * 67, 1),
        ((16, 16), 16 * 67, 40, 2),
    ):
        shape = -(-queries // size[0]), -(-keys // size[1])
        options = {"block_mask": Mask(shape, 0.4), "block_size": size}
        label = "block_mask-{}x{}-of-{}x{}".format(*shape, *size)
        yield from _in_each_op(label, _narrow(queries, keys), quick, **options)


def _long_cache(tokens: int, dim: int, s: Session) -> Any:
    cache = s.be.create_cache(1, 1, tokens, dim, dtype=s.dtype)
    s.be.update_cache(cache, *(s.normal(1, 1, tokens, dim) for _ in "kv"))
    return s.be.cache_attention(s.normal(1, 4, 8, dim), cache, window=(150, 0))


def _pages() -> Iterator[Case]:
    pool = Normal((_PAST_16_BITS, 1, 1, 16))
    table = np.arange(_PAST_16_BITS)[None]
    for queries in (1, 20):
        # The last keys have both the highest places in the table and the highest pages.
        options = {"block_table": table, "kv_lengths": _PAST_16_BITS, "window": (150, 0)}
        q = Normal((1, 2, queries, 16), 2)
        yield call("attention", f"table-past-16-bits-for-{queries}", q, pool, pool, **options)
    yield Case("cache_attention", "slots-past-16-bits", partial(_long_cache, _PAST_16_BITS, 16))
    program = partial(_long_cache, 64 * _PAST_16_BITS, 1)
    yield Case("cache_attention", "pages-past-16-bits", program, tier="full")


def cases() -> Iterator[Case]:
    for group in (_tokens, _heads_and_sequences, _bitmaps, _pages):
        yield from (case.but(dtypes=("float32",), rule=_RULE) for case in group())
