"""Tiled attention with an online softmax: memory is linear in length."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...backend_api import dropout
from ...backend_api.calls import AttentionCall, Keys, MaskedSoftmaxCall, MergeCall, indices_of
from ...backend_api.dtypes import working_dtype
from ...backend_api.plan import AttentionPlan
from ...backend_api.primitives import AllPrimitives
from ..context import Context
from ..expr import Expr, concat
from ..pages import key_centers, pool_tokens
from . import chosen, packed
from .mods import HostMods, ModdedTile
from .tiling import Block, BlockMask, blocks

TILE_ELEMENTS = 2**19


class Partial(NamedTuple):
    """A softmax over some of the keys, with sums relative to `row_max`.

    It carries (row_max, row_sum) and not their lse, which a huge bias would make too coarse.
    """

    weighted: Expr  # [..., Dv]
    row_max: Expr  # [..., 1]; -inf while no key is visible
    row_sum: Expr  # [..., 1]

    def merged(self, other: "Partial") -> "Partial":
        row_max = self.row_max.maximum(other.row_max)
        base = safe_max(row_max)
        mine, theirs = (self.row_max - base).exp(), (other.row_max - base).exp()
        weighted = self.weighted * mine + other.weighted * theirs
        return Partial(weighted, row_max, self.row_sum * mine + other.row_sum * theirs)

    def result(self) -> tuple[Expr, Expr]:
        """The output and lse, `[..., Dv]` and `[..., 1]`."""
        out = (self.weighted / self.row_sum).fill(self.row_sum.equals(0), 0)
        return out, self.row_max + self.row_sum.log()


class Scored(NamedTuple):
    scores: Expr  # [rows, q_heads, queries, keys], with -inf for each hidden key
    tanh: Expr | None  # softcap's
    modded: ModdedTile | None


def safe_max(row_max: Expr) -> Expr:
    """What to subtract before exp. In an empty row, -inf less -inf would be NaN."""
    return row_max.fill(row_max.equals(-math.inf), 0)


def unnormalised(scores: Expr) -> Partial:
    row_max = scores.max(-1)
    weights = (scores - safe_max(row_max)).exp()
    return Partial(weights, row_max, weights.sum(-1))


def hidden_as_zero(weights: Expr, scores: Expr) -> Expr:
    """A hidden key has no weight, even in a row that a NaN has spoilt."""
    return weights.fill(scores.equals(-math.inf), 0)


def defused(x: Expr) -> tuple[Expr, Expr]:
    """`x` with zeros for each vector that isn't finite, and `[..., 1]` marks: NaN for those, or 0.

    A matmul would multiply such a vector by a hidden pair's weight of 0, and give NaN. The marks
    are added to something that masking replaces, so they spoil only the pairs that are visible.
    """
    width = x.shape[-1]
    shares = x.full((1,) * (len(x.shape) - 2) + (width, 1), 0.5 / (width or 1))  # No sum overflows.
    marks = (x @ shares) * 0
    return x.where(marks.equals(0), 0), marks


def _biased(scores: Expr, bias: Expr) -> Expr:
    """A bias of -inf hides its key even where the score is NaN."""
    return (scores + bias).fill(bias.equals(-math.inf), -math.inf)


def part(x: Expr, *spans: Keys) -> Expr:
    """Slice the leading axes, except those of size 1, which broadcast."""
    for axis, span in enumerate(spans):
        if x.shape[axis] != 1:
            x = x.slice(axis, span) if isinstance(span, range) else x.take(span, axis)
    return x


def _chosen_on_host(p: AllPrimitives, call: AttentionCall) -> Any:
    return None if call.key_indices is None else p.to_numpy(call.key_indices)


def blocks_of(
    p: AllPrimitives, call: AttentionCall, mods: HostMods | None = None
) -> Iterator[Block]:
    """`key_indices` or a block mask is read back from the device, as it decides on the tiles."""
    if call.key_indices is not None:
        found = chosen.blocks(AttentionPlan(call), TILE_ELEMENTS, _chosen_on_host(p, call))
    else:
        mask = call.block_size and BlockMask(p.to_numpy(call.block_mask), call.block_size)
        found = blocks(AttentionPlan(call), TILE_ELEMENTS, mask)
    return map(mods.shown_tiles, found) if (mods := mods or mods_of(p, call)) else found


def mods_of(p: AllPrimitives, call: AttentionCall) -> HostMods | None:
    return None if call.mods is None else HostMods(p, call)


class BlockAttention:
    """Attention for one block, shaped `[rows, q_heads, queries, ...]`."""

    def __init__(self, p: AllPrimitives, call: AttentionCall, block: Block) -> None:
        self.p, self.call, self.block = p, call, block
        stored = p.dtype_of(call.k) if call.pages else call.dtype
        self.dtype = working_dtype(call.dtype, stored)
        self.shape = len(block.sequences), len(block.q_heads), len(block.queries)
        self.q = self.stacked(self.rows_of(call.q) * call.scale)

    def attend(self) -> tuple[Expr, Expr]:
        state = self.sink()
        state = state._replace(weighted=self.q.full((*self.shape, self.call.sizes.value_dim), 0))
        largest = state.row_max.full(state.row_max.shape, -math.inf)
        for keys in self.block.key_tiles:
            v, marks = self.guarded(self.read(1, keys), keys)
            tile = unnormalised(self.scores(self.read(0, keys), keys, marks)[0])
            weighted = self.unstacked(self.stacked(self.dropped(tile.weighted, keys)) @ v)
            state = state.merged(tile._replace(weighted=weighted))
            largest = largest.maximum(tile.row_max) if self.call.return_max else largest
        out, lse = state.result()
        return out, concat([lse, largest], 3) if self.call.return_max else lse

    def normaliser(self) -> Partial:
        """Each row's maximum and sum, with no values."""
        state = self.sink()
        for keys in self.block.key_tiles:
            tile = unnormalised(self.scores(self.read(0, keys), keys)[0])
            state = state.merged(tile._replace(weighted=state.weighted))
        return state

    def weights(self, keys: Keys) -> Expr:
        scores = self.scores(self.read(0, keys), keys).scores
        weights = self.sink().merged(unnormalised(scores)).result()[0]
        return self.dropped(hidden_as_zero(weights, scores), keys)

    def dropped(self, weights: Expr, keys: Keys) -> Expr:
        factors = self.dropout_factors(keys)
        return weights if factors is None else weights * factors

    def dropout_factors(self, keys: Keys) -> Expr | None:
        """What dropout multiplies each weight of a tile by, if the call has dropout."""
        call, block, p = self.call, self.block, self.p
        if call.seed is None:
            return None
        rows = dropout.row_words(call.seed, block.sequences, block.q_heads, block.queries)
        words = (p.from_numpy(x.view(np.int32)) for x in (rows, dropout.key_words(call.seed, keys)))
        stays = p.dropout_mask(next(words), next(words), dropout.threshold(call.dropout_p))
        return self.q.full((), dropout.kept_scale(call.dropout_p)).where(Expr(p, stays), 0)

    def sink(self) -> Partial:
        """No keys yet. A sink is one that has a score and no value."""
        zeros = self.q.full((*self.shape, 1), 0)
        if self.call.sinks is None:
            return Partial(zeros, zeros - math.inf, zeros)
        row_max = zeros + self.per_head(self.call.sinks)
        return Partial(zeros, row_max, (row_max - safe_max(row_max)).exp())

    def stacked(self, x: Expr) -> Expr:
        """A group's query heads as extra rows of one matmul, so K and V aren't repeated."""
        rows, q_heads, queries, width = x.shape
        heads = len(self.block.kv_heads)
        return x.reshape(rows, heads, q_heads // heads * queries, width)

    def unstacked(self, x: Expr) -> Expr:
        return x.reshape(*self.shape, x.shape[3])

    def rows_of(self, x: Any) -> Expr:
        """The block's part of an array `[B, Hq, L, ...]`."""
        block = self.block
        return part(Expr(self.p, x), block.sequences, block.q_heads, block.queries).cast(self.dtype)

    def per_head(self, x: Any) -> Expr:
        """The block's part of an array `[Hq]`, as `[q_heads, 1, 1]`."""
        some = part(Expr(self.p, x), self.block.q_heads).saturated(self.dtype)
        return some.reshape(self.shape[1], 1, 1)

    def per_score(self, x: Any, keys: Keys) -> Expr:
        """A tile of a float array that broadcasts to `[B, Hq, L, S]`."""
        block = self.block
        tile = part(Expr(self.p, x), block.sequences, block.q_heads, block.queries, keys)
        return tile.saturated(self.dtype)

    def read(self, side: int, keys: Keys) -> Expr:
        """A tile of K (side 0) or V (side 1), `[rows, kv_heads, keys, D]`."""
        call, block, pages = self.call, self.block, self.call.pages
        x = Expr(self.p, call.v if side else call.k)
        if pages is None:
            return part(x, block.sequences, block.kv_heads, keys).cast(self.dtype)
        slots = np.concatenate([pages.slots(row, keys) for row in block.sequences])
        heads, dim = len(block.kv_heads), call.sizes.value_dim if side else call.sizes.head_dim
        tile = pool_tokens(x, call.codes, side, dim, slots, block.kv_heads)
        if side == 0 and call.key_centers is not None:
            centers = key_centers(self.p, call.key_centers, block.sequences, keys, block.kv_heads)
            tile = tile + centers  # In float32, as `get_cache` gives them.
        return tile.cast(self.dtype).reshape(heads, len(block.sequences), len(keys), dim).swap(0, 1)

    def guarded(self, v: Expr, keys: Keys) -> tuple[Expr, Expr | None]:
        """A tile of V, which is `defused` if some row may not see some key; and then its marks."""
        return defused(v) if self.may_hide(keys) else (v, None)

    def products(self, q: Expr, k: Expr, marks: Expr | None) -> Expr:
        """`q @ k.T`, with NaN for each marked key. The marks are added to the smaller array."""
        if marks is None:
            return q @ k.swap()
        return q @ k.swap() + marks.swap() if q.shape[2] < k.shape[3] else q @ (k + marks).swap()

    def may_hide(self, keys: Keys) -> bool:
        """False only if every row of the block sees all of `keys`."""
        call = self.call
        hiders = call.bias, call.mask, call.block_size, call.key_indices, call.mods
        if any(x is not None for x in hiders):
            return True
        sides = *self._range_bounds(keys), *self._band_bounds(keys)
        return any(side is not None for side in sides)

    def scores(self, k: Expr, keys: Keys, marks: Expr | None = None) -> Scored:
        if self.block.mods is None:
            return Scored(*self._unmodded(k, keys, marks), None)
        tile, (scores, ratios) = (
            ModdedTile(self.block.mods, self.block, keys),
            self._unmodded(k, keys),
        )
        scores = tile.scores(scores)
        if marks is not None:  # A mod could have made a number of their NaN.
            marked = self.unstacked(self.stacked(scores) + marks.swap())
            scores = scores.where(scores.equals(-math.inf), marked)
        return Scored(scores, ratios, tile)

    def _unmodded(self, k: Expr, keys: Keys, marks: Expr | None = None) -> tuple[Expr, Expr | None]:
        call, block = self.call, self.block
        spans = block.sequences, block.q_heads, block.queries, keys
        scores, ratios = self.unstacked(self.products(self.q, k, marks)), None
        if call.softcap is not None:
            ratios = (scores / call.softcap).tanh()
            scores = ratios * call.softcap
        if call.alibi_slopes is not None:
            slopes = part(scores.wrap(call.alibi_slopes), *spans[:2]).saturated(self.dtype)
            distance = self._steps(keys).cast(self.dtype) + block.corner(keys)
            scores = scores - slopes.reshape(*slopes.shape, 1, 1) * abs(distance)
        if call.bias is not None:
            bias = self.per_score(call.bias, keys)
            if call.extra_bias is not None:
                bias = bias + self.per_score(call.extra_bias, keys)
            scores = _biased(scores, bias)
        if call.mask is not None:
            scores = scores.where(part(scores.wrap(call.mask), *spans), -math.inf)
        if call.block_size is not None:
            scores = scores.where(self._block_mask(keys, call.block_size), -math.inf)
        if block.chosen is not None:
            listed = chosen.is_listed(block.chosen, keys)
            if listed.shape[1] > 1:
                listed = listed.repeat(len(block.q_heads) // len(block.kv_heads), 1)
            scores = scores.where(scores.wrap(self.p.from_numpy(listed)), -math.inf)
        return self._banded(self._within_ranges(scores, keys), keys), ratios

    def _block_mask(self, keys: Keys, size: tuple[int, int]) -> Expr:
        """The block mask, with an entry for each score of a tile."""
        block = self.block
        spans = block.queries, keys
        indices = [indices_of(x) // each for x, each in zip(spans, size, strict=True)]
        touched = (range(int(x[0]), int(x[-1]) + 1) for x in indices)
        mask = part(self.q.wrap(self.call.block_mask), block.sequences, block.q_heads, *touched)
        for axis, index in enumerate(indices, 2):
            if mask.shape[axis] != 1:
                mask = mask.take(index - index[0], axis)
        return mask

    def _range_bounds(self, keys: Keys) -> tuple[Any, Any]:
        """The rows' starts and stops within a tile. A side that hides nothing there is None."""
        if self.call.key_range is None:
            return None, None
        ranges = self.block.plan.ranges_of(self.block.sequences, self.block.queries)
        starts, stops = indices_of(keys).searchsorted(ranges).astype(np.int32)
        return starts if starts.any() else None, stops if (stops < len(keys)).any() else None

    def _within_ranges(self, scores: Expr, keys: Keys) -> Expr:
        starts, stops = self._range_bounds(keys)
        if starts is not None:
            first = scores.wrap(self.p.from_numpy(starts[:, None, :, None]))
            scores = scores.fill(scores.arange(len(keys)) < first, -math.inf)
        if stops is not None:
            stop = scores.wrap(self.p.from_numpy(stops[:, None, :, None]))
            scores = scores.where(scores.arange(len(keys)) < stop, -math.inf)
        return scores

    def _steps(self, keys: Keys) -> Expr:
        """`[queries, keys]`: j - p less its value in the tile's corner, so it fits int32."""
        queries, positions = len(self.block.queries), self.block.key_positions
        if positions is None and isinstance(keys, range):
            along = self.q.arange(len(keys))
        else:
            own = indices_of(keys) if positions is None else positions[indices_of(keys)]
            offsets = own - own[0]
            along = self.q.wrap(self.p.from_numpy(offsets.astype(np.int32)))
        return along - self.q.arange(queries).reshape(queries, 1)

    def _band_bounds(self, keys: Keys) -> tuple[int | None, int | None]:
        """The least and greatest visible `_steps`. A side that hides nothing there is None."""
        left, right = self.block.plan.left, self.block.plan.right
        distances, corner = self.block.distances(keys), self.block.corner(keys)
        least = greatest = None
        if left is not None and distances[0] < -left:
            least = min(-left, distances.stop) - corner
        if right is not None and distances[-1] > right:
            greatest = max(right, distances.start - 1) - corner
        return least, greatest

    def _banded(self, scores: Expr, keys: Keys) -> Expr:
        least, greatest = self._band_bounds(keys)
        if least is not None:
            scores = scores.fill(self._steps(keys) < least, -math.inf)
        if greatest is not None:
            scores = scores.fill(self._steps(keys) > greatest, -math.inf)
        return scores


def attention(context: Context, call: AttentionCall) -> tuple[Any, Any]:
    if packed.has_layout(call):
        return packed.attention(context, call)
    return tiled(context.primitives, call, BlockAttention)


def tiled(p: AllPrimitives, call: AttentionCall, kind: type[BlockAttention]) -> tuple[Any, Any]:
    sizes = call.sizes
    shape = sizes.batch, sizes.q_heads, sizes.queries
    count, lse_dtype = math.prod(shape), working_dtype(call.dtype)
    # Blocks are put into place, since joining them at the end would hold the output twice.
    out = Expr(p, p.full((count, sizes.value_dim), 0, call.dtype))
    lse = Expr(p, p.full((count, 1 + call.return_max), -math.inf, lse_dtype))
    for block in blocks_of(p, call):
        block_out, block_lse = kind(p, call, block).attend()
        places = np.ravel_multi_index(
            np.ix_(block.sequences, block.q_heads, block.queries), shape
        ).ravel()
        out = out.put(places, block_out.reshape(places.size, sizes.value_dim).cast(call.dtype), 0)
        lse = lse.put(
            places, block_lse.reshape(places.size, 1 + call.return_max).cast(lse_dtype), 0
        )
    return out.reshape(*shape, sizes.value_dim).data, lse.reshape(*call.lse_shape).data


def in_dtype(p: AllPrimitives, result: tuple[Any, Any], call: AttentionCall) -> tuple[Any, Any]:
    """The result of attention in another dtype, as `call` should give it."""
    out, lse = result
    if call.return_lse:
        lse = Expr(p, lse).cast(working_dtype(call.dtype)).data
    return Expr(p, out).cast(call.dtype).data, lse


def attention_weights(p: AllPrimitives, call: AttentionCall) -> Any:
    """`call` has a value size of 1, which broadcasts over the keys."""
    q, sizes = Expr(p, call.q), call.sizes
    parts = [q.full((0, sizes.q_heads, sizes.queries, sizes.keys), 0)]
    plan, listed, mods = AttentionPlan(call), _chosen_on_host(p, call), mods_of(p, call)
    for sequences, queries, keys, offset in plan.runs:
        shape = len(sequences), sizes.q_heads
        if queries and keys and sizes.q_heads:
            heads = range(sizes.kv_heads), range(sizes.q_heads)
            own = (
                None
                if listed is None
                else chosen.part_of(listed, sequences, heads[0], range(queries))
            )
            block = Block(plan, sequences, *heads, range(queries), offset, [], None, own, mods)
            weights = BlockAttention(p, call, block).weights(range(keys)).cast(call.dtype)
        else:
            weights = q.full((*shape, queries, keys), 0)
        weights = concat([weights, q.full((*shape, queries, sizes.keys - keys), 0)], 3)
        parts.append(concat([weights, q.full((*shape, sizes.queries - queries, sizes.keys), 0)], 2))
    return concat(parts, 0).data


def softmax_scaled_masked(context: Context, call: MaskedSoftmaxCall) -> Any:
    given = Expr(context.primitives, call.scores)
    if 0 in given.shape:
        return given.data
    scores = given.widened() * call.scale
    if call.bias is not None:
        scores = _biased(scores, given.wrap(call.bias).saturated(scores.dtype))
    if call.mask is not None:
        scores = scores.where(given.wrap(call.mask), -math.inf)
    return hidden_as_zero(unnormalised(scores).result()[0], scores).cast(given.dtype).data


def merge_attention(context: Context, call: MergeCall) -> tuple[Any, Any]:
    out_a, lse_a, out_b, lse_b = (Expr(context.primitives, x) for x in call)

    def partial(out: Expr, lse: Expr) -> Partial:
        row_max = lse.reshape(*lse.shape, 1)
        return Partial(
            out.widened().fill(row_max.equals(-math.inf), 0), row_max, row_max.full((), 1)
        )

    out, lse = partial(out_a, lse_a).merged(partial(out_b, lse_b)).result()
    return out.cast(out_a.dtype).data, lse.reshape(*lse_a.shape).data


def refuse_faults(p: AllPrimitives, call: AttentionCall) -> None:
    """For a kernel that gave NaN: raises if the cause was a fault of the mods."""
    for own in (x.call for x in packed.parts(p, call)) if packed.has_layout(call) else [call]:
        for block in blocks_of(p, own):
            BlockAttention(p, own, block).normaliser()
