"""What the host hands to the kernels.

Triton compiles a kernel anew for each set of constants, so only what a loop gains from is one.
A field that is None removes its code at compile time. What is used outside the loops is data
instead: a number is `opaque`, and a tensor that the call lacks is a null pointer.

A record that holds views ends in a field that is always None. Without it, Triton 3.6 forgets the
last view's constant strides on entering a loop.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

OPAQUE_BIT = 2**62


def opaque(number: int) -> int:
    """A field of a record that must not cause a recompilation. `tiles.revealed` undoes this.

    Triton compiles anew for an integer that is 1, a multiple of 16 or of another width. This is
    always odd and 64 bits wide.
    """
    return OPAQUE_BIT + 2 * number + 1


def reciprocal(divisor: int) -> int:
    """A 32-bit factor, and above it a shift, with which `tiles.quotient` divides by `divisor`."""
    shift = (divisor - 1).bit_length()
    return shift << 32 | -(-(2 ** (31 + shift)) // divisor)


class View(NamedTuple):
    """A tensor and its strides, in elements. An axis that broadcasts has stride 0."""

    data: Any
    batch: int
    head: int
    token: int
    column: int


class PerHead(NamedTuple):
    """A number for each head of each sequence. The strides are `opaque`."""

    data: Any
    batch: int
    head: int


class Layout:
    """How a tensor shaped like the scores lies along the keys."""

    STRIDED = 0
    ADJACENT = 1
    WIDE = 2  # Its rows are aligned too, so they can be read 16 keys at a time.


class Pairs(NamedTuple):
    """A tensor shaped like the scores. The strides are `opaque`.

    Those of a mask or a bias count 16 elements at a time if `Constants.pairs` is `WIDE`.
    """

    data: Any
    batch: int
    head: int
    query: int
    key: int


class Centers(NamedTuple):
    """What is added to runs of keys. The numbers are `opaque`."""

    vectors: Any  # float32 `[Hkv, C, D]`
    head: int  # the strides of `vectors`
    center: int
    column: int
    runs: Any  # `[C, 2]`: the first key of each center, and the end of its keys
    marks: Any  # `[B, marks, 2]`: the first center of each `MARK_KEYS` keys, and the end of theirs
    marks_each: int


MARK_KEYS = 64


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


class Mods(NamedTuple):
    """What a user's mods read. `fallback/attention/mod_arrays.py` lays these out."""

    table: Any
    floats: Any
    integers: Any
    sums: Any  # None, or the gradient of the floats, in float64


class Terms(NamedTuple):
    """All that makes a score of a product, and says where each sequence lies."""

    scale: float  # still to apply; 1 if the plan defers it
    deferred: float  # the scale that waits for the exponent, else 1
    softcap: float | None
    slopes: PerHead | None
    sinks: PerHead  # Its data may be null.
    mask: Pairs | None
    bias: Pairs | None
    extra_bias: Pairs | None
    positions: View | None  # of keys, where eviction has left gaps
    centers: Centers | None
    indices: Pairs | None  # each query's `key_indices`, as sorted int32
    table: Any  # null, or a line for each sequence: `Bounds`, and then the `Column`s
    ranges: Any  # if sparse, a view with a line for each row of q: every query's start and stop
    blocks: Any  # if sparse, a `BlockMask`
    dropout: Any  # a `Dropout` or None
    mods: Any  # `Mods` or None
    tasks: Any = None  # None, null, or for packed sequences a `Task` for each program of a KV head
    end: None = None


class Sizes(NamedTuple):
    """The host makes each of these `opaque`, and a kernel begins by revealing them."""

    kv_heads: Any
    blocks: Any  # programs for each KV head of each row of the batch
    queries: Any  # These four are the bounds of every sequence, if there is no table.
    keys: Any
    low: Any
    high: Any
    line: Any  # the length of a line of the table
    group: Any  # query heads for each KV head
    query_rows: Any  # `group`, rounded up to whole tiles if each query lists its own keys
    by_group: Any  # the `reciprocal` of `query_rows`
    listed: Any  # the length of a query's list of keys
    page: Any  # the size of the caller's pages
    by_page: Any
    dim: Any  # The host gives these two in units of `Constants.grain`.
    value_dim: Any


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
    splits: Any  # 0 in a spare task
    first_part: Any  # where the sequence's parts begin


PART_TAIL = 4
"""A *part* is the result of one split of one row's keys, in float32. After its Dv values come the
row's maximum and its sum, and two spare entries that keep the next part aligned. Under a huge bias
a real lse would be too coarse to merge, which is why its two terms are kept apart.
"""


class Scales(NamedTuple):
    """What codes must be multiplied by: one number a token."""

    q: Any = None  # Each is a view or None.
    k: Any = None
    v: Any = None
    tile_codes: Any = None  # FP8's V again, with one scale for each tile of keys
    tile_scales: Any = None
    end: None = None


@dataclass(frozen=True)
class Constants:
    """The compile-time constants.

    A *row* is one query of one head. The heads that share a KV head are packed together: row r is
    query `r // group` of head `r % group`, so each tile of K and V is read once for all of them.
    """

    grain: int  # It divides both head sizes, and so says how wide a load may be.
    width: int  # the head size as a power of two
    value_width: int
    rows: int  # in a tile
    keys: int
    precision: str  # of float32 products: "ieee" or "tf32"
    defers_scale: bool  # Nothing is added to scores, so the exponent's multiply applies the scale.
    all_edges: bool  # Every tile is masked.
    bundled: bool  # ALiBi, a mask and both biases are all compiled in, and any may be null.
    tma: bool  # What the loop streams comes as tensor descriptors, not as views.
    pairs: int  # the `Layout` of the masks and biases
    overlaps: bool = False  # The softmax runs beside a product. Only for plain calls with TMA.
    sparse: bool = False  # There are key ranges, a block mask or a mask mod.
    wide_blocks: bool = False  # Each tile of keys lies within one block of the block mask.
    paged: bool = False
    pool_page: int = 0  # The size of a cache's pages. It is 0 where they are the caller's.
    int4_keys: bool = False
    int4_values: bool = False
    tail_width: int = 0  # In a latent cache, V is the first `width` columns of K, and these follow.
    fp8: bool = False
    quick_tanh: bool = False
    mods: Any = None  # `ModFunctions`
    with_max: bool = False  # Each row's largest score follows its lse.
