"""Packed sequences and states in a pool, in terms of plain batches."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...backend_api.calls import CausalConvCall, DeltaCall, HostInts, StateSlots
from ..expr import Expr, concat


def sequence_table(call: DeltaCall | CausalConvCall, lines: int, tokens: int) -> HostInts:
    """For kernels: each sequence's line of the batch, first token and length, and then its entries
    in the given state and in the returned one. These two may be -1, as in `StateSlots`.
    """
    bounds = call.cu_seqlens
    table = np.zeros((lines if bounds is None else len(bounds) - 1, 5), np.int64)
    numbers = np.arange(len(table))
    if bounds is None:
        table[:, 0], table[:, 2] = numbers, tokens
    else:
        table[:, 1], table[:, 2] = bounds[:-1], bounds[1:] - bounds[:-1]
    table[:, 3], table[:, 4] = call.slots or (-1 if call.state is None else numbers, numbers)
    return table


def through_slots(
    plane: Expr, slots: StateSlots, run: Callable[[Expr], tuple[Expr, Expr]]
) -> tuple[Expr, Expr]:
    """`run` takes the sequences' states, and gives the output and their new states."""
    states = plane.take(np.maximum(slots.read, 0), 0)
    if (is_new := slots.read < 0).any():
        is_new = is_new.reshape(-1, *[1] * (len(plane.shape) - 1))
        states = states.fill(plane.wrap(plane.p.from_numpy(is_new)), 0)
    out, final = run(states)
    written = np.flatnonzero(slots.write >= 0)
    if len(written) < len(slots.write):
        final = final.take(written, 0)
    return out, plane.put(slots.write[written], final.cast(plane.dtype), 0)


class Batch(NamedTuple):
    """The packed sequences that have one length."""

    sequences: HostInts  # [n]
    tokens: HostInts  # [n, length]
    axis: int  # of the tokens

    def gathered(self, x: Expr) -> Expr:
        """From `[1, ..., T, ...]` to `[n, ..., length, ...]`."""
        x = _chosen(x, self.tokens.ravel(), self.axis)
        before, after = x.shape[1 : self.axis], x.shape[self.axis + 1 :]
        return x.reshape(*before, *self.tokens.shape, *after).swap(0, self.axis - 1)

    def states(self, x: Expr) -> Expr:
        return _chosen(x, self.sequences, 0)


def _chosen(x: Expr, rising: HostInts, axis: int) -> Expr:
    start = int(rising[0]) if len(rising) else 0
    if not len(rising) or rising[-1] - start == len(rising) - 1:
        return x.slice(axis, range(start, start + len(rising)))
    return x.take(rising, axis)


def batches(cu_seqlens: HostInts, axis: int) -> Iterator[Batch]:
    """There is always one at least, though it may be empty. `axis` is 1 or 2."""
    lengths = np.diff(cu_seqlens)
    for length in np.unique(lengths) if len(lengths) else (0,):
        sequences = np.flatnonzero(lengths == length)
        yield Batch(sequences, cu_seqlens[sequences, None] + np.arange(length), axis)


def _in_order(parts: list[Expr], places: HostInts, axis: int) -> Expr:
    joined = concat(parts, axis)
    return joined if (places[1:] > places[:-1]).all() else joined.take(places.argsort(), axis)


def packed_tokens(each: Sequence[Batch], results: Sequence[Expr], tokens: int) -> Expr:
    """The inverse of `Batch.gathered`. Tokens past the last sequence get 0."""
    axis, shape = each[0].axis, results[0].shape
    before, after = shape[1:axis], shape[axis + 1 :]
    parts = [
        x.swap(0, axis - 1).reshape(1, *before, batch.tokens.size, *after)
        for batch, x in zip(each, results, strict=True)
    ]
    places = np.concatenate([batch.tokens.ravel() for batch in each])
    if unused := tokens - len(places):
        parts.append(parts[0].full((1, *before, unused, *after), 0))
    return _in_order(parts, np.append(places, np.arange(len(places), tokens)), axis)


def packed_states(each: Sequence[Batch], results: Sequence[Expr]) -> Expr:
    """The inverse of `Batch.states`."""
    return _in_order([*results], np.concatenate([batch.sequences for batch in each]), 0)
