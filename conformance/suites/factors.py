"""The factors of attention's generated cases, and the options that their levels stand for.

Each factor's first level is its plainest. An option hides only a part of the keys, and spares those
near the query, so that a call with many options still has something to get wrong.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..covering import Row, Space
from ..inputs import Given, Mask, Normal, Uniform
from .attention import Sizes
from .model_sizes import KERNEL_DTYPES

HEADS = (64, 64), (7, 24), (80, 80), (96, 96), (128, 128), (192, 128), (256, 256), (576, 512)
"""The sizes of a key and of a value."""

STRIDES = (
    ("packed", "packed", "packed"),
    ("swapped", "swapped", "swapped"),
    ("transposed", "stepped", "reversed"),
    ("stepped", "reversed", "broadcast"),
    ("reversed", "broadcast", "transposed"),
    ("broadcast", "transposed", "stepped"),
)
"""The layouts of q, k and v. Each of the three has each layout once."""

FACTORS: dict[str, Sequence[Any]] = {
    "dtype": KERNEL_DTYPES,
    "packed": (False, True),
    "page_size": (None, 1, 5, 16, 256),
    "head": HEADS,
    "queries": (1, 2, 17, 64, 141),
    "group": (1, 2, 3, 4, 7, 8, 16),
    "keys": (128, 23, 199, 1100),
    "kv_heads": (1, 2),
    "sequences": (1, 2, 5),
    "strides": STRIDES,
    "scale": (None, "larger", "negative"),
    "causal": (False, True),
    "window": (None, "left", "both sides", "right"),
    "mask": (None, "whole", "by key", "float"),
    "bias": (None, "whole", "by head and key"),
    "alibi_slopes": (None, "by head", "by sequence"),
    "softcap": (None, 1.5),
    "sinks": (None, "by head"),
    "q_offset": (None, "one", "by sequence"),
    "q_lengths": (False, True),
    "kv_lengths": (False, True),
    "key_range": (False, True),
    "block_mask": (None, (12, 10), (64, 64)),
    "dropout_p": (None, 0.25),
    "return_lse": (False, True),
}

_COSTS = {
    "head": lambda head: sum(head) + 128,
    "queries": lambda queries: queries + 8,
    "group": lambda group: group + 1,
    "keys": lambda keys: keys + 64,
    "kv_heads": float,
    "sequences": float,
}
"""The constants stand for the padding of a tile, which is most of the work of a small call."""
_BUDGET = 4e7
"""Emulators run every case too."""

_SHARES = 0.9, 1, 0.4, 0, 0.7
"""Of the longest length, what each sequence has where lengths differ."""


def space(*without: str, **own: Sequence[Any]) -> Space:
    """`FACTORS` without those that an op lacks, and with its own."""
    factors = {name: x for name, x in (FACTORS | own).items() if name not in without}
    return Space(factors, _clashes, lambda row: set(_idle(row)), _COSTS, _BUDGET)


def _clashes(row: Row) -> bool:
    if row.get("packed") and any(map(row.get, ("mask", "bias", "block_mask", "q_lengths"))):
        return True
    if row.get("causal") and row.get("window") == "right":  # Such a window would hide nothing.
        return True
    # Pages that were all one page would have no slot to spare for NaN.
    return bool(row.get("page_size")) and "broadcast" in row.get("strides", ())[1:]


def _idle(row: Row) -> Iterator[str]:
    if row["q_offset"] and not (row["causal"] or row["window"] or row["alibi_slopes"]):
        yield "q_offset"
    sees_every_key = row["queries"] == 1 and not row["q_offset"]
    if row["causal"] and sees_every_key:
        yield "causal"
    if row["window"] == "right" and sees_every_key:
        yield "window"
    if row["q_lengths"] and row["queries"] == 1 and row["sequences"] < 4:
        yield "q_lengths"


def sizes_of(row: Row) -> Sizes:
    heads = row["group"] * row["kv_heads"], row["kv_heads"]
    head_dim, value_dim = row["head"]
    return Sizes(row["queries"], row["keys"], *heads, head_dim, value_dim, row["sequences"])


def ragged(longest: int, sequences: int, turn: int = 0) -> list[int]:
    """Lengths that differ. With another `turn`, another sequence is the empty one."""
    shares = _SHARES[:2] + _SHARES[2 + turn :] + _SHARES[2 : 2 + turn]
    return [int(share * longest + 0.5) or int(share > 0) for share in shares[:sequences]]


def options_of(row: Row, sizes: Sizes, keys: Sequence[int], tokens: int) -> dict[str, Any]:
    """`keys` is each sequence's count. `tokens` is the length of q's token axis."""
    batch, heads, queries, width = sizes.scores
    longest = row["keys"]
    shifted = [length - queries - longest // 6 - 2 * n - 1 for n, length in enumerate(keys)]
    choices: dict[str, dict[Any, Any]] = {
        "scale": {"larger": 1.3 / sizes.head_dim**0.5, "negative": -0.7 / sizes.head_dim**0.5},
        "window": {
            "left": (longest * 3 // 5, None),
            "both sides": (longest // 2, 2),
            "right": (None, 0 if queries < 3 else 1),
        },
        "mask": {
            "whole": Mask(sizes.scores, 0.8),
            "by key": Mask((batch, 1, 1, width), 0.8),
            "float": Normal((queries, width), holes=0.1),
        },
        "bias": {
            "whole": Normal(sizes.scores, holes=0.1, layout="transposed"),
            "by head and key": Normal((heads, 1, width), dtype="float32"),
        },
        "alibi_slopes": {
            "by head": Uniform((heads,), 0, 8 / longest, dtype="float32"),
            "by sequence": Uniform((batch, heads), 0, 8 / longest),
        },
        "sinks": {"by head": Uniform((heads,), 2.5, 3.5)},
        "q_offset": {
            "one": max(shifted[0], longest // 6),
            "by sequence": np.maximum(shifted, np.arange(batch) + 3),
        },
    }
    options = {name: x[row[name]] for name, x in choices.items() if row.get(name)}
    options |= {name: row[name] for name in ("causal", "softcap", "return_lse") if row.get(name)}
    if row["q_lengths"]:
        options["q_lengths"] = ragged(queries - (batch == 1 < queries), batch, turn=1)
    if row["key_range"]:
        options["key_range"] = _key_range(1 if row.get("packed") else batch, tokens, longest)
    if row["block_mask"]:
        options |= _block_mask(sizes, row["block_mask"], longest)
    if row.get("dropout_p"):
        options |= {"dropout_p": row["dropout_p"], "seed": 2**40 + queries}
    return options


def _key_range(lines: int, tokens: int, keys: int) -> tuple[Any, Any]:
    """Each query loses up to a fifth of the keys at either end, and its neighbours others."""
    b, i = np.ogrid[:lines, :tokens]
    start, cut = ((i * step + b * 11 + keys // 7) % (keys // 5) for step in (37, 13))
    return start + 1, keys * 9 // 10 - cut - 1


def _block_mask(sizes: Sizes, size: tuple[int, int], keys: int) -> dict[str, Any]:
    """A third of the blocks are hidden, and the first query of the first head loses one."""
    shape = sizes.batch, sizes.q_heads, -(-sizes.queries // size[0]), -(-sizes.keys // size[1])
    b, h, i, j = np.ix_(*map(np.arange, shape))
    last = (keys - 1) // size[1]
    hidden = (b + h + 2 * i + j) % 3 == ((last - 1) % 3 if last else 1)
    return {"block_mask": Given(~hidden, dtype="bool"), "block_size": size}
