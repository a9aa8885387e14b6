"""The ring: blocks of K and V pass from rank to rank while each attends to the one it has."""

import functools
from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from ..backend_api import dropout
from ..backend_api.calls import COARSE_LSE, Window
from ..backend_api.checks.options import RingOptions, spells_out, uses_positions
from ..backend_api.checks.sparsity import clipped
from ..torch.bridge import bridge_for
from .arguments import RING_OPTIONS, checked_arguments
from .shards import Piece, checked_layout, pieces_of
from .team import TIMEOUT_SECONDS, Facts, Team, collective

_GRADIENT_TAG = 2


def _sees(queries: Piece, keys: Piece, band: Window) -> bool:
    (left, right), own, theirs = band, queries.positions, keys.positions
    return (left is None or theirs[-1] >= own[0] - left) and (
        right is None or theirs[0] <= own[-1] + right
    )


@functools.lru_cache(maxsize=16)  # Every layer asks the same, and it takes ranks squared.
def _plan(
    query_counts: tuple[int, ...], key_counts: tuple[int, ...], layout: str, band: Window, rank: int
) -> dict[int, list[tuple[Piece, Piece]]]:
    """The hops that any rank needs, and at each, this one's queries with the keys that they see."""
    keys, queries = pieces_of(key_counts, layout), pieces_of(query_counts, layout, sum(key_counts))

    def pairs(rank: int, hop: int) -> list[tuple[Piece, Piece]]:
        return [pair for pair in product(queries[rank], keys[rank - hop]) if _sees(*pair, band)]

    ranks = range(len(keys))
    return {t: pairs(rank, t) for t in ranks if t == 0 or any(pairs(r, t) for r in ranks)}


class _Ring:
    """One call, as one rank sees it. At hop t a rank holds the block of the rank t behind it.

    Past a hop that no rank needs, the blocks go straight on to the next that one does.
    """

    def __init__(
        self, team: Team, lengths: list[list[int]], layout: str, options: dict[str, Any]
    ) -> None:
        self.team, self._options = team, options
        query_counts, self._key_counts = zip(*lengths, strict=True)
        left, right = options["window"] or (None, None)
        band = left, 0 if options["causal"] else right
        self._pairs = _plan(query_counts, self._key_counts, layout, band, team.rank)
        self.hops = list(self._pairs)
        self._first_position = sum(self._key_counts) - sum(query_counts)

    def parts(self, hop: int) -> Iterator[tuple[slice, slice, Facts]]:
        """This rank's calls at a hop: which of its queries, which of the block's keys, options."""
        for queries, keys in self._pairs[hop]:
            offset = queries.positions.start - keys.positions.start
            options = self._options | {"q_offset": offset}
            # The plainest call that means the same suits the most kernels.
            options["causal"] &= offset < len(keys.positions) - 1
            is_default = offset == len(keys.positions) - len(queries.positions)
            if is_default or not uses_positions(options):
                del options["q_offset"]
            key_range: Any = options["key_range"]
            if key_range is not None:
                count = len(keys.positions)
                ranges = key_range[:, :, queries.local] - keys.positions.start
                starts, stops = ranges = clipped(ranges, count)
                if not stops.any():  # Another document's block, most often.
                    continue
                options["key_range"] = ranges if starts.any() or np.any(stops < count) else None
            if options["dropout_p"]:
                first_query = queries.positions.start - self._first_position
                options["seed"] = dropout.shifted(
                    options["seed"], queries=first_query, keys=keys.positions.start
                )
            yield queries.local, keys.local, options

    def passed_on(self, block: Sequence[Tensor], hop: int, to: int, tag: int = 0) -> Any:
        """Start moving a block from one hop to another. Calling the result gives the new one."""
        count = self._key_counts[self.team.rank - to]
        room = [x.new_empty(*x.shape[:2], count, x.shape[3]) for x in block]
        return self.team.shift([x.contiguous() for x in block], room, to - hop, tag)

    def blocks(self, *block: Tensor) -> Iterator[tuple[int, Sequence[Tensor]]]:
        """Each hop and its K and V. The next is on its way while the caller works."""
        held: Sequence[Tensor] = block
        for hop, following in pairwise(self.hops):
            arriving = self.passed_on(held, hop, following)
            yield hop, held
            held = arriving()
        yield self.hops[-1], held


def _call(op: str, *tensors: Tensor, **options: Any) -> list[Any]:
    bridge = bridge_for(tensors[0].device)
    options = {name: bridge.array(x) if isinstance(x, Tensor) else x for name, x in options.items()}
    results = bridge.run(getattr(bridge.be, op), *map(bridge.array, tensors), **options)
    return [None if x is None else bridge.tensor(x) for x in results]


def _wide_zeros(like: Tensor, *shape: int) -> Tensor:
    return like.new_zeros(shape, dtype=torch.promote_types(like.dtype, torch.float32))


def _is_coarse(lse: Tensor) -> Tensor:
    return (lse.abs() >= COARSE_LSE) & lse.isfinite()


def _attend(*operands: Tensor, **options: Any) -> tuple[Tensor, Tensor, Tensor]:
    """A part's output and lse, and a float64 lse that holds the sum even of a coarse row."""
    out, lse = _call("attention", *operands, return_lse=True, **options)
    if not (is_coarse := _is_coarse(lse)).any():
        return out, lse, lse.double()
    # With a coarse lse taken off the scores, what its rounding lost is all that remains.
    base = lse.where(is_coarse, 0)
    rest = _call("attention", *operands, return_lse=True, mask=-base.unsqueeze(3), **options)[1]
    return out, lse, base.double() + rest


def _merge_into(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> None:
    """`merge_attention` in place. Its temporaries would take a tenth of a rank's time on a CPU."""
    lead = (part_lse - lse).masked_fill(part_lse.isneginf(), -torch.inf).unsqueeze(3)
    out.mul_((-lead).sigmoid().to(out.dtype)).addcmul_(part, lead.sigmoid().to(out.dtype))
    torch.logaddexp(lse, part_lse, out=lse)


def _forward(ring: _Ring, learns_sinks: bool, *inputs: Any) -> Any:
    """The output, the output for the backward to read, and the float64 lse.

    The gradient of sinks would collect the rounding of every row's output, so where it is wanted,
    the parts are computed in at least float32 and their sum is kept unrounded.
    """
    q, k, v, sinks = inputs
    dtype = torch.promote_types(q.dtype, torch.float32) if learns_sinks else q.dtype

    def start() -> tuple[Tensor, Tensor]:
        lse = q.new_zeros(q.shape[:3], dtype=torch.float64)
        lse += -torch.inf if sinks is None else sinks[:, None]
        return _wide_zeros(q, *q.shape[:3], v.shape[3]), lse

    totals = ring.team.attempt(start)

    def attend(hop: int, block: Sequence[Tensor]) -> None:
        out, lse = totals
        for rows, keys, options in ring.parts(hop):
            operands = q[:, :, rows], *(x[:, :, keys] for x in block)
            part, _, part_lse = _attend(*(x.to(dtype) for x in operands), **options)
            _merge_into(out[:, :, rows], lse[:, :, rows], part, part_lse)

    def finish() -> tuple[Tensor, Tensor, Tensor]:
        out = totals[0].to(q.dtype)
        return out, totals[0] if learns_sinks else out, totals[1]

    for hop, block in ring.blocks(k, v):
        ring.team.attempt(attend, hop, block)
    results = ring.team.attempt(finish)
    ring.team.conclude()
    return results


def _sink_gradient(sinks: Tensor, out: Tensor, lse: Tensor, d_out: Tensor) -> Tensor:
    """A sink is a key whose value is 0. A row that sees nothing, not even a sink, adds nothing."""
    terms = (sinks[:, None] - lse).exp() * (d_out * out).sum(3)
    return -terms.masked_fill(lse.isneginf(), 0).sum((0, 2)).to(sinks.dtype)


def _backward(ring: _Ring, ctx: Any, d_out: Tensor) -> Any:
    """A block's dk and dv follow it round the ring, one hop behind, and then go home."""

    def start() -> tuple[Any, ...]:
        q, k, v, sinks, out, fine_lse = ctx.saved_tensors  # Raises if one was edited in place.
        dsinks = _sink_gradient(sinks, out, fine_lse, d_out) if ctx.learns_sinks else None
        dq = _wide_zeros(q, *q.shape)
        lse = fine_lse.to(dq.dtype)
        return q, k, v, out.to(q.dtype), lse, fine_lse, dq, dsinks, bool(_is_coarse(lse).any())

    # Before `begin`, since under checkpointing the saved tensors come from a call of their own.
    started = ring.team.attempt(start)
    ring.team.begin()
    ring.team.agree({"call": f"the backward of call {ring.team.call_number}"})
    q, k, v, out, lse, fine_lse, dq, dsinks, has_coarse_rows = started

    def differentiate(hop: int, block: Sequence[Tensor], sums: Sequence[Tensor]) -> None:
        for rows, keys, options in ring.parts(hop):
            operands = q[:, :, rows], *(x[:, :, keys] for x in block)
            part_lse, seed = lse[:, :, rows], d_out[:, :, rows]
            if has_coarse_rows:
                # The vjp would normalise those over this part alone. So every row is, and its
                # d_out is weighed by the part's share.
                _, part_lse, fine = _attend(*(x.to(ctx.dtype) for x in operands), **options)
                share = (fine - fine_lse[:, :, rows]).exp().masked_fill(fine.isneginf(), 0)
                seed = (seed * share.unsqueeze(3)).to(seed.dtype)
            parts = _call("attention_vjp", *operands, out[:, :, rows], part_lse, seed, **options)
            dq[:, :, rows] += parts[0]
            for total, part in zip(sums, parts[1:3], strict=True):
                total[:, :, keys] += part

    arriving = None
    for (hop, block), following in zip(ring.blocks(k, v), [*ring.hops[1:], 0], strict=True):
        sums = [_wide_zeros(x, *x.shape) for x in block]
        ring.team.attempt(differentiate, hop, block, sums)
        if arriving is not None:
            for total, earlier in zip(sums, arriving(), strict=True):
                total += earlier
        if hop != following:
            arriving = ring.passed_on(sums, hop, following, _GRADIENT_TAG)
    dk, dv = sums if arriving is None else arriving()
    gradients = ring.team.attempt(lambda: (dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), dsinks))
    ring.team.conclude()
    return gradients


class _RingAttention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, ring: _Ring, learns_sinks: bool, *inputs: Any) -> Tensor:
        out, kept, lse = _forward(ring, learns_sinks, *inputs)
        ctx.ring, ctx.learns_sinks, ctx.dtype = ring, learns_sinks, kept.dtype
        ctx.save_for_backward(*inputs, kept, lse)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, d_out: Tensor) -> Any:
        return None, None, *_backward(ctx.ring, ctx, d_out)


@collective
@spells_out(RING_OPTIONS)
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    layout: str = "zigzag",
    group: Any = None,
    timeout: float = TIMEOUT_SECONDS,
    **options: Unpack[RingOptions[Tensor]],
) -> Tensor:
    """This rank's shard of `attention` over a sequence of which each rank holds a shard.

    q `[B, Hq, L, D]`, k `[B, Hkv, S, D]` and v `[B, Hkv, S, Dv]` give `[B, Hq, L, Dv]`, where L and
    S are this rank's own and may be any lengths. The options in the signature are those of
    `attention`. Every rank of the group must call this, and then its backward. The gradient of
    `sinks` is this rank's part, to be summed over the ranks like any parameter's.

    `key_range` has an entry for each of this rank's queries, and counts the keys of the whole
    sequence. Dropout gives the mask of one call on the whole sequence. Without a `seed`, every rank
    draws one from torch's generator, and all use rank 0's.

    Args:
        layout: "zigzag" or "contiguous", as given to `shard`.
        group: the process group, or None for the default one.
        timeout: the longest wait for another rank, in seconds.

    Raises:
        ArgumentError: an argument is wrong, or the ranks disagree on shapes, dtype or options.
        RankError: another rank failed, died or didn't answer in time, or the ranks are out of step.
    """
    team = Team(group, timeout)
    checked: Facts = {}

    def describe() -> tuple[Facts, list[Any]]:
        facts, plain = checked_arguments({"q": q, "k": k, "v": v}, dict(options))
        checked.update(plain)
        return facts | {"layout": checked_layout(layout)}, [q.shape[2], k.shape[2], plain["seed"]]

    owns = team.agree(*(team.attempt(describe) or ()))
    lengths, checked["seed"] = [own[:2] for own in owns], owns[0][2]
    sinks = checked.pop("sinks")
    learns_sinks = sinks is not None and sinks.requires_grad and torch.is_grad_enabled()
    return _RingAttention.apply(_Ring(team, lengths, layout, checked), learns_sinks, q, k, v, sinks)
