"""Which tokens each rank holds, and the helpers that deal them out and collect them."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backend_api import ArgumentError, ArgumentTypeError
from ..backend_api.checks import values
from ..torch.bridge import Underivable
from .team import TIMEOUT_SECONDS, Facts, Team, collective, place_in


class Piece(NamedTuple):
    """Consecutive tokens of a shard."""

    local: slice
    positions: range


def checked_layout(layout: object) -> str:
    if not isinstance(layout, str) or layout not in ("zigzag", "contiguous"):
        raise ArgumentError(f"layout is {values.describe(layout)}; use 'zigzag' or 'contiguous'")
    return layout


def pieces_of(lengths: Sequence[int], layout: str, end: int | None = None) -> list[list[Piece]]:
    """Each rank's pieces, none of them empty. The last token is at `end - 1`.

    Zigzag shards take their first halves in rank order from the front of the sequence, and their
    second halves from its back. So under a causal mask every rank has the same work.
    """
    end = sum(lengths) if end is None else end
    fronts = [n - n // 2 if layout == "zigzag" else n for n in lengths]
    backs = [n - front for n, front in zip(lengths, fronts, strict=True)]
    starts = accumulate(fronts, initial=end - sum(lengths))
    stops = accumulate((-n for n in backs), initial=end)
    both = (
        (
            Piece(slice(0, front), range(start, start + front)),
            Piece(slice(front, front + back), range(stop - back, stop)),
        )
        for front, back, start, stop in zip(fronts, backs, starts, stops, strict=False)
    )
    return [[piece for piece in pair if piece.positions] for pair in both]


def _token_axis(x: Tensor, dim: int) -> int:
    if not isinstance(x, Tensor):
        raise ArgumentTypeError(f"x is {values.describe(x)}; it must be a torch tensor")
    return values.axis("dim", dim, x.ndim)


def shard(x: Tensor, dim: int = 2, *, layout: str = "zigzag", group: Any = None) -> Tensor:
    """This rank's share of a whole tensor x, whose tokens lie along `dim`.

    The shares of the ranks of `group` differ by one token at most. With the `layout` "contiguous"
    they follow each other. With "zigzag" each has a part from the front and one from the back.

    Raises:
        ArgumentTypeError: x isn't a tensor.
        ArgumentError: x has no such axis, the layout is unknown, or there is no process group.
    """
    dim, (rank, size) = _token_axis(x, dim), place_in(group)
    each, extra = divmod(x.shape[dim], size)
    own = pieces_of([each + (r < extra) for r in range(size)], checked_layout(layout))[rank]
    parts = [x.narrow(dim, piece.positions.start, len(piece.positions)) for piece in own]
    return torch.cat([x.narrow(dim, 0, 0), *parts], dim)


@collective
def gather(
    x: Tensor,
    dim: int = 2,
    *,
    layout: str = "zigzag",
    group: Any = None,
    timeout: float = TIMEOUT_SECONDS,
) -> Tensor:
    """The whole tensor, on every rank, from each one's shard x. It has no gradient.

    `dim`, `layout` and `group` are as in `shard`. Every rank must call this, and `timeout` is the
    longest wait for another, in seconds.

    Raises:
        ArgumentError: an argument is wrong, or the ranks disagree on anything but their lengths.
        RankError: another rank failed, died or didn't answer in time, or the ranks are out of step.
    """
    team = Team(group, timeout)

    def describe() -> tuple[Facts, int]:
        axis = _token_axis(x, dim)
        shape = [None if i == axis else size for i, size in enumerate(x.shape)]
        facts = {"call": "gather", "shape": shape, "dtype": str(x.dtype), "device": x.device.type}
        return facts | {"layout": checked_layout(layout)}, x.shape[dim]

    lengths = team.agree(*(team.attempt(describe) or ()))

    def padded(own: Tensor) -> Tensor:
        own = own.movedim(dim, 0)
        room = own.new_zeros(max(lengths), *own.shape[1:])
        room[: len(own)] = own
        return room

    def joined(shards: Sequence[Tensor]) -> Tensor:
        whole = shards[0].new_empty(sum(lengths), *shards[0].shape[1:])
        for theirs, pieces in zip(shards, pieces_of(lengths, layout), strict=True):
            for local, positions in pieces:
                whole[positions.start : positions.stop] = theirs[local]
        return whole.movedim(0, dim).contiguous()

    def collect(own: Tensor) -> Tensor:
        sent = team.attempt(padded, own)
        team.agree()
        whole = team.attempt(joined, team.all_gather(sent))
        team.conclude()
        return whole

    return Underivable.apply("gather has no gradient; compute a loss on each shard", collect, x)
