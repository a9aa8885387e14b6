"""Checked, normalised calls: what a kernel receives. Read them by field name.

A field with a default is a *feature*. A call that sets one to anything else goes only to kernels
that list it, so a kernel can't ignore an option, not even one added after it was written.

The view `invariant()` offers calls only to kernels that list the feature `invariant`, which any
kernel may. It also sets the field of that name, in the records that have one.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .codes import CodecName
from .mods.program import Mods

HostInts = NDArray[np.int64]
Pair = tuple[int, int]
Window = tuple[int | None, int | None]
Keys = range | HostInts
"""Some of a sequence's keys, by their rising indices."""


def indices_of(keys: Keys) -> HostInts:
    return np.arange(keys.start, keys.stop) if isinstance(keys, range) else keys


class AttentionSizes(NamedTuple):
    batch: int
    q_heads: int
    kv_heads: int
    queries: int
    keys: int
    head_dim: int
    value_dim: int


class Pages(NamedTuple):
    """Where a cache's tokens lie in its pool, `[Hkv, slots, D]`.

    With `t = starts[b] + j`, key j of row b is in slot `table[b, t // size] * size + t % size`.
    Slots that hold no token, and table entries past a row's last page, may hold anything.
    """

    table: NDArray[np.int32]  # [B, pages], on the host
    starts: HostInts  # [B]; above 0 where a window has dropped part of the first page
    size: int
    dtype: str  # of the cache, which need not be q's
    v_is_in_k: bool = False  # v is a view of k's first Dv columns, with k's scales, as in MLA

    def slots(self, row: int, keys: Keys) -> NDArray[np.int32]:
        """The pool slots of some of a row's keys."""
        page, within = np.divmod(indices_of(keys) + self.starts[row], self.size)
        slots: NDArray[np.int32] = (self.table[row, page] * self.size + within).astype(np.int32)
        return slots


class Codes(NamedTuple):
    """Says that a pool holds uint8 codes. An element is its code's value times its scale.

    A plane of "int4" has two codes in a byte, so its rows are `codes.code_bytes` wide. Its vectors
    were rotated, but so were q and the centers, and a kernel needs to know nothing of that.
    """

    codec: CodecName  # "fp8" (e4m3fn), "int8", "int4" or a pair; only the kernel's `codecs` come
    scales: tuple[Any, Any]  # of K and of V, each float32 [Hkv, slots, 1]


class KeyCenters(NamedTuple):
    """What a quantised cache has taken out of its keys. Each center serves a run of keys.

    Key j of a sequence is its decoded value plus the last of the sequence's centers whose first key
    is at most j. A center can be hundreds of times the rest of a key, so its product with q must be
    taken in float32.
    """

    vectors: Any  # float32 [Hkv, C, D]
    first_keys: HostInts  # [C]; within a sequence they start at 0 and rise
    bounds: HostInts  # [B + 1]; sequence b has the centers from bounds[b] up to bounds[b + 1]

    def of_keys(self, sequence: int, keys: Keys) -> NDArray[np.int32]:
        """The index into `vectors` of the center of each of these keys."""
        first, stop = self.bounds[sequence : sequence + 2]
        own = self.first_keys[first + 1 : stop].searchsorted(indices_of(keys), "right")
        chosen: NDArray[np.int32] = (first + own).astype(np.int32)
        return chosen


class AttentionCall(NamedTuple):
    """A kernel returns `(out, lse)`; lse may be None unless `return_lse` is set. A kernel of
    `attention_mass` gets no v, and returns the mass.

    `mask` and the biases have rank 4, each axis full or of size 1.

    With `cu_seqlens_q`, N sequences are packed along the token axes of arrays whose batch is 1, and
    every `[B]` below is `[N]`. Queries past the last sequence give 0 and an lse of -inf.

    With `block_table`, k and v are the caller's pages, `[pages, Hkv, page_size, D]`, with any
    strides. `kv_lengths` is then set, and `sizes.keys` is the table's width times the page size.

    With `key_range`, query i of row b sees only the keys from `key_range[0, b, i]` up to
    `key_range[1, b, i]`, which lie between 0 and S. An empty range is always `(S, 0)`, so it leaves
    a tile's least start and greatest stop as they are. Its axes are q's, also when q is packed.
    Here, in `block_mask`, `key_indices` and dropout, a key is known by its index j within its
    sequence, and never by its entry in `key_positions`.

    With `key_indices`, a query sees only the keys that it lists. The entries are unchecked and in
    any order: one outside the sequence's keys means none, and a repeated key counts once. Its B and
    L are q's, also when q is packed.

    A quantised cache may store its keys less some centers. A sequence's only center moves all of a
    query's scores alike, so it is left out unless `softcap`, `sinks`, `mods` or `return_lse` can
    tell.

    `AttentionPlan.mod_lines` gives the b, i and j that `mods` are to see. With `return_max`,
    `return_lse` is set too, and the lse is `[B, Hq, L, 2]`: each row's lse, and its largest score.
    """

    q: Any  # [B, Hq, L, D]
    k: Any  # [B, Hkv, S, D], or the pool when `pages` is set
    v: Any  # [B, Hkv, S, Dv], or the pool
    sizes: AttentionSizes
    dtype: str  # of q and the output
    scale: float
    causal: bool = False
    window: Window | None = None
    mask: Any = None  # bool; True attends
    bias: Any = None  # any float dtype; the caller's bias, or else their float mask
    extra_bias: Any = None  # the float mask of a caller who gave a bias too
    alibi_slopes: Any = None  # [1 or B, Hq]
    softcap: float | None = None
    sinks: Any = None  # [Hq]
    q_offset: HostInts | None = None  # [B]; None aligns the last query with the last key
    q_lengths: HostInts | None = None  # [B]
    kv_lengths: HostInts | None = None  # [B]
    pages: Pages | None = None
    return_lse: bool = False
    codes: Codes | None = None  # only with `pages`
    key_positions: HostInts | None = None  # [B, S], rising; these replace j, and q_offset is set
    cu_seqlens_q: HostInts | None = None  # [N + 1]
    cu_seqlens_k: HostInts | None = None  # [N + 1]; set beside `cu_seqlens_q` unless K is in pages
    block_table: NDArray[np.int32] | None = None  # [B, pages]; 0 past a sequence's last page
    key_range: HostInts | None = None  # [2, B, L]
    block_mask: Any = None  # bool [B, Hq, query blocks, key blocks], each axis full or of size 1
    block_size: Pair | None = None  # of queries and of keys; set exactly when `block_mask` is
    key_indices: Any = None  # int32 or int64 [B, Hkv, L, K]; the first three axes may have size 1
    dropout_p: float = 0.0
    seed: int | None = None  # set exactly when `dropout_p` is; see `backend_api/dropout.py`
    key_centers: KeyCenters | None = None  # only with `codes`
    mods: Mods | None = None
    mod_origins: HostInts | None = None  # [B, 2]: what mods get as b, and add to every position
    return_max: bool = False
    invariant: bool = False  # a row's sums must then not follow the other rows, or `keys`

    @property
    def lse_shape(self) -> tuple[int, ...]:
        return self.sizes.batch, self.sizes.q_heads, self.sizes.queries, *[2] * self.return_max


COARSE_LSE = 256.0
"""From this size on, either way, an lse is rounded too coarsely to hold its row's sum."""


class AttentionVjpCall(NamedTuple):
    """A kernel returns `AttentionGradients`. Its features are this record's and `forward`'s.

    A key's weight is `exp(score - lse)`. A row whose lse is finite and at least `COARSE_LSE` in
    size must be normalised afresh, from its scores and sink. Any other row must not be: these keys
    may be only some of those that its `out` and `lse` came from. A row whose lse is -inf, or that
    lies past `q_lengths`, gets and gives no gradient, whatever its q and `d_out` hold.
    """

    forward: AttentionCall  # never paged
    out: Any  # [B, Hq, L, Dv]
    lse: Any  # [B, Hq, L]
    d_out: Any  # like out
    wants_dbias: bool = False
    d_lse: Any = None  # like lse; it adds `weight * d_lse` to each score's gradient
    wants_dmod_arrays: bool = False  # the kernel then returns `ModGradients`


class AttentionGradients(NamedTuple):
    """Each has the shape and dtype of what it belongs to."""

    dq: Any
    dk: Any
    dv: Any
    dbias: Any = None
    dsinks: Any = None

    @property
    def dmod_arrays(self) -> tuple[Any, ...]:
        """A call that has `mod_arrays` gives `ModGradients` instead."""
        return ()


class ModGradients(NamedTuple):
    """`AttentionGradients`, and one for each of `mod_arrays`, or None if that holds no floats."""

    dq: Any
    dk: Any
    dv: Any
    dbias: Any
    dsinks: Any
    dmod_arrays: tuple[Any, ...]


class AttentionJvpCall(NamedTuple):
    """A kernel returns `(out, d_out)`. Its features are this record's and `forward`'s."""

    forward: AttentionCall  # never paged
    dq: Any  # like q
    dk: Any
    dv: Any
    dbias: Any = None  # with the shape of `forward.bias`, in any float dtype
    dsinks: Any = None  # [Hq]
    dmod_arrays: tuple[Any, ...] | None = None  # like the mods' arrays; None for some stands for 0


class CacheWriteCall(NamedTuple):
    """A kernel stores the tokens and returns the planes to use from then on, as `put` would.

    Tokens are cast to `dtype` first. With a codec, each vector of D values then becomes a float32
    scale, `max(abs(x)) / codes.LARGEST[codec]`, and the codes of `x / scale`, rounded to even. A
    vector of zeros has scale 0, and one that isn't all finite scale NaN; their codes are 0.

    With "int4", x has been rotated already. Its codes are `floor(x / step) + 8` within 0 to 15, and
    with their values c its scale is `x.c / c.c`. The step is its RMS times whichever of
    `codes.INT4_STEPS` leaves the least error. Zeros, and what isn't finite, have codes of 8.
    """

    planes: list[Any]  # K and V, `[H, slots, D]`; with a codec, then their scales `[H, slots, 1]`
    key: Any  # [B, H, T, D], in any float dtype
    value: Any  # [B, H, T, Dv]
    dtype: str  # of the cache
    slots: NDArray[np.int32]  # [B, T], on the host; -1 for padding. `explain` gives none
    codec: CodecName | None = None


class StateSlots(NamedTuple):
    """Says that a call's `state` is a plane of a cache's pool, with a state in each slot.

    Sequence n starts from slot `read[n]`, or from zeros if that is -1. Its last state goes to slot
    `write[n]`, which no sequence reads. That is -1 for a sequence with no tokens, and nothing is
    then written. The kernel consumes the plane as `put` does, and returns `(out, plane)`.
    """

    read: NDArray[np.int32]  # [sequences], on the host
    write: NDArray[np.int32]


class DeltaSizes(NamedTuple):
    sequences: int  # B, or the number of packed sequences
    key_heads: int
    value_heads: int
    tokens: int
    key_dim: int
    value_dim: int

    @property
    def state_shape(self) -> tuple[int, int, int, int]:
        return self.sequences, self.value_heads, self.key_dim, self.value_dim


class DeltaCall(NamedTuple):
    """A kernel returns `(out, state)`. That state is float32, or float64 if q is.

    With `cu_seqlens`, B is 1, and tokens past the last sequence give 0.
    """

    q: Any  # [B, Hk, T, Dk]
    k: Any
    v: Any  # [B, Hv, T, Dv]
    g: Any  # [B, Hv, T], in q's dtype or float32, as beta is; it may hold -inf
    beta: Any  # [B, Hv, T]
    state: Any  # [sequences, Hv, Dk, Dv] in float32, or in float64 beside such a q; None is zeros
    sizes: DeltaSizes
    dtype: str  # of q, k, v and the output
    scale: float
    normalize: bool = False
    per_channel: bool = False  # g is [B, Hv, T, Dk]
    cu_seqlens: HostInts | None = None  # [sequences + 1]
    slots: StateSlots | None = None  # `state` is then float32 [slots, Hv, Dk, Dv]
    invariant: bool = False


class DeltaVjpCall(NamedTuple):
    """A kernel returns `DeltaGradients`. Its features are this record's and `forward`'s."""

    forward: DeltaCall  # never with `slots`
    d_out: Any  # like v
    d_state: Any = None  # like a state


class DeltaGradients(NamedTuple):
    """Each has the shape and dtype of what it belongs to. `dstate` is like the op's last state."""

    dq: Any
    dk: Any
    dv: Any
    dg: Any
    dbeta: Any
    dstate: Any


class CausalConvCall(NamedTuple):
    """A kernel returns `(out, state)`, in the dtype of x.

    With `cu_seqlens`, B is 1, and tokens past the last sequence give 0. With `slots`, `state` is
    `[slots, W - 1, C]` in any float dtype, and what is read from it is cast to that of x.
    """

    x: Any  # [B, T, C]
    weight: Any  # [C, W], in the dtype of x or float32
    bias: Any = None  # [C], in the weight's dtype
    state: Any = None  # [sequences, W - 1, C], oldest token first; None is zeros
    activation: str | None = None  # "silu"
    cu_seqlens: HostInts | None = None  # [sequences + 1]
    slots: StateSlots | None = None

    def state_shape(self, x: tuple[int, ...], weight: tuple[int, ...]) -> tuple[int, int, int]:
        """From the shapes of `x` and `weight`."""
        count = x[0] if self.cu_seqlens is None else len(self.cu_seqlens) - 1
        return count, weight[1] - 1, weight[0]


class CausalConvVjpCall(NamedTuple):
    """A kernel returns `CausalConvGradients`. Its features are this record's and `forward`'s."""

    forward: CausalConvCall  # never with `slots`
    d_out: Any  # like x
    d_state: Any = None  # like a state


class CausalConvGradients(NamedTuple):
    """Each has the shape and dtype of what it belongs to. `dbias` is None if there is no bias."""

    dx: Any
    dweight: Any
    dbias: Any
    dstate: Any


class ElementwiseCall(NamedTuple):
    x: Any


class ParametricCall(NamedTuple):
    """`parameter` is leaky_relu's slope, softplus's beta or elu's alpha."""

    x: Any
    parameter: float


class GeluCall(NamedTuple):
    x: Any
    approximate: bool = False


class AxisCall(NamedTuple):
    x: Any
    axis: int
    invariant: bool = False


class TopkCall(NamedTuple):
    x: Any
    k: int
    axis: int


class LinearCall(NamedTuple):
    x: Any  # [..., in]
    weight: Any  # [out, in]
    bias: Any = None  # [out], in the dtype of x or of the weight
    weight_dtype: str | None = None  # "float16" or "bfloat16", where x and the result are float32
    invariant: bool = False


class ConvCall(NamedTuple):
    x: Any  # [N, C, H, W]
    weight: Any  # [O, C / groups, kH, kW]
    out_size: Pair
    bias: Any = None
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1


class PoolCall(NamedTuple):
    x: Any  # [N, C, H, W]
    kernel_size: Pair
    stride: Pair
    out_size: Pair
    padding: Pair = (0, 0)
    count_include_pad: bool = True


class BatchNormCall(NamedTuple):
    """A kernel returns `(y, mean, var)`: the running statistics after the call."""

    x: Any  # [N, C, ...]
    running_mean: Any  # [C]; None only in training
    running_var: Any
    momentum: float
    eps: float
    weight: Any = None
    bias: Any = None
    training: bool = False


class NormCall(NamedTuple):
    x: Any
    eps: float
    weight: Any = None
    bias: Any = None
    invariant: bool = False


class RopeCall(NamedTuple):
    x: Any  # [B, H, L, D]
    positions: HostInts  # [1 or B, L]
    base: float
    interleaved: bool = False
    rotary_dim: int | None = None  # None rotates all of D
    inv_freq: Any = None  # [rotary_dim / 2]; replaces `base`


class MaskedSoftmaxCall(NamedTuple):
    scores: Any
    scale: float
    mask: Any = None  # bool, broadcastable to the scores
    bias: Any = None  # the caller's float mask


class MergeCall(NamedTuple):
    out_a: Any
    lse_a: Any
    out_b: Any
    lse_b: Any


class AttentionReshapeCall(NamedTuple):
    qkv: Any  # [S, 3 * H * D]
    past_key: Any  # [H, D, P]
    past_value: Any  # [H, P, D]


ATTENTION_VARIANTS = frozenset(
    {
        "flash_attention",
        "grouped_query_attention",
        "multi_query_attention",
        "sliding_window_attention",
        "ring_attention",
    }
)
"""Ops that run on the kernels of `attention`."""
