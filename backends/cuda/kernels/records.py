"""What the host hands to the kernels. A field that is None removes its code at compile time.

A record that holds views ends in a field that is always None. Without it, Triton 3.6 forgets the
last view's constant strides on entering a loop.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

SIZES = ("kv_heads", "blocks", "queries", "keys", "low", "high")
"""Arguments whose values must not cause a recompilation. Triton would specialise a tuple's."""

OPAQUE_BIT = 2**62


def opaque(number: int) -> int:
    """A field of a record that must not cause a recompilation. `tiles.revealed` undoes this.

    Triton compiles anew for an integer that is 1, a multiple of 16 or of another width. This is
    always odd and 64 bits wide.
    """
    return OPAQUE_BIT | number << 1 | 1


class View(NamedTuple):
    """A tensor and its strides, in elements. An axis that broadcasts has stride 0."""

    data: Any
    batch: int
    head: int
    token: int
    column: int


class BlockMask(NamedTuple):
    """Its bytes, its strides and the sizes of a block. The numbers are `opaque`."""

    data: Any
    batch: int
    head: int
    down: int
    across: int
    queries: int
    keys: int


class Dropout(NamedTuple):
    """The integers are `opaque`."""

    row_counter: int
    key_counter: int
    least_hash: int  # of a weight that stays
    gain: float  # of the weights that stay


class Terms(NamedTuple):
    """All that makes a score of a product, and says where each sequence lies."""

    scale: float  # still to apply; 1 if the plan defers it
    deferred: float  # the scale that waits for the exponent, else 1
    softcap: float | None
    slopes: View | None
    sinks: View | None
    mask: View | None
    bias: View | None
    extra_bias: View | None
    positions: View | None  # of keys, where eviction has left gaps
    table: Any  # a view or None, with a line a sequence: `Bounds`, and then the `Column`s
    ranges: Any  # a view or None, with a line for each row of q: every query's start and stop
    blocks: Any  # a `BlockMask` or None
    dropout: Any  # a `Dropout` or None
    tasks: Any = None  # of packed sequences: a `Task` for each program of a KV head
    end: None = None


class Bounds(NamedTuple):
    """Of one sequence. Query i sees the key at position j where `low <= j - i <= high`."""

    queries: Any
    keys: Any
    low: Any
    high: Any
    origin: Any  # the position of query 0, as a float


class Column:
    """Of `Terms.table`, after the bounds."""

    FIRST_QUERY = 5  # along the token axis
    FIRST_KEY = 6  # along the token axis, or among the slots of the sequence's pages
    PAGES = 7


class Task(NamedTuple):
    """The work of one program, for one KV head."""

    sequence: Any
    tile: Any  # of the sequence's rows, or of its keys in the vjp's second pass
    split: Any  # Only the forward kernel reads the rest.
    splits: Any
    first_part: Any  # where the sequence's parts begin


PART_TAIL = 4
"""A *part* is the result of one split of one row's keys, in float32. After its Dv values come the
row's maximum and its sum, and two spare entries that keep the next part aligned. Under a huge bias
a real lse would be too coarse to merge, which is why its two terms are kept apart.
"""


class Scales(NamedTuple):
    """What codes must be multiplied by: one number a token, or for FP8's V one a channel."""

    q: Any = None  # Each is a view or None.
    k: Any = None
    v: Any = None
    center: Any = None  # float32 `[Hkv, D]`, packed, which is added to every key
    end: None = None


@dataclass(frozen=True)
class Constants:
    """The compile-time constants.

    A *row* is one query of one head. The heads that share a KV head are packed together: row r is
    query `r // group` of head `r % group`, so each tile of K and V is read once for all of them.
    """

    group: int
    dim: int
    value_dim: int
    width: int  # `dim` as a power of two
    value_width: int
    rows: int  # in a tile
    keys: int
    precision: str  # of float32 products: "ieee" or "tf32"
    defers_scale: bool  # Nothing is added to scores, so the exponent's multiply applies the scale.
    all_edges: bool  # Every tile is masked.
    tma: bool  # What the loop streams comes as tensor descriptors, not as views.
    even_keys: bool  # A mask's or bias's rows may be read on to the next multiple of 16 keys.
    overlaps: bool = False  # The softmax runs beside a product. Only for plain calls with TMA.
    sparse: bool = False  # There are key ranges or a block mask.
    wide_blocks: bool = False  # Each tile of keys lies within one block of the block mask.
    page_size: int = 0
    strided_pages: bool = False  # They are the caller's, and not the planes of a cache.
    fp8: bool = False
    quick_tanh: bool = False
