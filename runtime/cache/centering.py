"""Chooses a sequence's key centers as its tokens arrive.

RoPE slowly turns the keys' shared part, so the center is reviewed at *checkpoints*: positions 0, 1,
4, 16 and 64, and every 64th from there. A review reads a few keys up to the checkpoint, and none
after it, so a truncated clone keeps no trace of the tokens that it dropped.

The shared part may also change at once. So a key that its center would make twice as coarse gets
a review of its own, and so does the key after any change, in case one key was just odd.

The error of 4-bit keys follows their whole length, and not their largest entry. So their center
also becomes the mean of a larger sample, whenever that shortens them by more than chance would.

Reading keys makes the host wait for a device. So a layer that has no center is reviewed only at
positions 0, 1, 4, 16, 64, 256 and 1024, and every 1024th from there.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backend_api.calls import HostInts
from .centers import Centers

Floats = NDArray[Any]
ReadKeys = Callable[[HostInts], Floats]
"""Gives a sequence's keys at some rising indices, `[H, n, D]`, on the host."""

PERIOD, PERIOD_WITHOUT_CENTERS = 64, 1024
_LAST_EARLY_CHECKPOINT = 256
_EARLY_CHECKPOINTS = np.array([0, 1, 4, 16, 64, _LAST_EARLY_CHECKPOINT])
_SAMPLED_KEYS, _SAMPLED_FOR_A_MEAN = 8, 32
_KEYS_FOR_A_SPREAD, _ENTRIES_FOR_A_TYPICAL_ONE = 4, 16
_OUTLIER = 6
"""How many times the typical entry a channel's median must be, to count as shared."""
_LEAST_GAIN = 4
"""A center goes stale, so one that gains less than two bits would do harm later."""
_GAIN_TO_REVISE, _GAIN_TO_REVISE_FOR_ONE = 1.25, 2
_GAIN_OF_A_MEAN = 1.15
"""In the keys' sum of squares."""
_KEYS_AT_ONCE = 2**11
_LARGEST_ENTRY = 1e30
"""Subtracting a center below this can't make a float32 overflow."""


def _checkpoints_before(positions: Any, period: int) -> Any:
    """Some are counted twice, which doesn't change where the count rises."""
    return _EARLY_CHECKPOINTS.searchsorted(positions) + (positions - 1) // period


def has_first_checkpoint(start: int, stop: int) -> bool:
    """Whether a layer with no center is reviewed at a position from `start` up to `stop`."""
    period = PERIOD_WITHOUT_CENTERS
    if start > _LAST_EARLY_CHECKPOINT:
        return (start - 1) // period < (stop - 1) // period
    return bool(_checkpoints_before(start, period) < _checkpoints_before(stop, period))


def _median(x: Floats, axis: int) -> Floats:
    """The upper of two middle entries, so that a center is made of the keys' own values."""
    return np.sort(x, axis).take([x.shape[axis] // 2], axis)


def _peak(keys: Floats) -> Floats:
    """`[H, 1, 1]`: the largest entry of a typical key, which sets its quantisation step."""
    return _median(np.abs(keys).max(2, keepdims=True), 1)


def _revised(center: Floats, keys: Floats, gain: float = _GAIN_TO_REVISE) -> Floats:
    """`center` `[H, 1, D]`, but for the heads where another suits `keys` `[H, n, D]` better."""
    keys = keys[:, (np.abs(keys) < _LARGEST_ENTRY).all((0, 2))].astype(np.float32)
    if not keys.size:
        return center
    median = _median(keys, 1)
    size, spread = (_median(np.abs(x).reshape(len(x), 1, -1), 2) for x in (keys, keys - median))
    # A few keys, or copies of one, can't show how much keys vary.
    typical = np.where((spread > 0) & (keys.shape[1] >= _KEYS_FOR_A_SPREAD), spread, size)
    is_shared = (np.abs(median) > _OUTLIER * typical) & (keys[0].size >= _ENTRIES_FOR_A_TYPICAL_ONE)
    shared = np.where(is_shared, median, 0)
    if not (shared.any() or center.any()):
        return center
    best = np.where(_peak(keys) > _LEAST_GAIN * _peak(keys - shared), shared, 0)
    is_better = _peak(keys - center) > gain * _peak(keys - best)
    return np.where(is_better, best, center)


def _reviewed(center: Floats, keys: Floats, is_int4: bool) -> Floats:
    """`_revised`, at a checkpoint."""
    center = _revised(center, keys)
    keys = keys[:, (np.abs(keys) < _LARGEST_ENTRY).all((0, 2))].astype(np.float64)
    if not is_int4 or (count := keys.shape[1]) < _KEYS_FOR_A_SPREAD:
        return center
    mean = keys.mean(1, keepdims=True)
    old, new = (np.square(keys - x).sum((1, 2), keepdims=True) for x in (center, mean))
    by_chance = (count + 1) / (count - 1)  # A mean suits its own sample better than later keys.
    return np.where(old > _GAIN_OF_A_MEAN * by_chance * new, mean.astype(np.float32), center)


def _is_harmed(center: Floats, keys: Floats) -> NDArray[np.bool_]:
    """`[n]`: which of `keys` `[H, n, D]` would be far better off with no center, in some head."""
    with_it, without = np.abs([keys - center, keys]).max(3)
    harmed: NDArray[np.bool_] = (with_it / _GAIN_TO_REVISE_FOR_ONE > without).any(0)
    return harmed


def _reviews(
    positions: HostInts, first: int, period: int, read: ReadKeys, is_int4: bool
) -> Iterator[tuple[int, Floats]]:
    """For each token from index `first` on that reaches a checkpoint: its index, and a sample."""
    ends = np.concatenate([positions[first - 1 : first] if first else [-1], positions[first:]]) + 1
    passed = _checkpoints_before(ends, period)
    indices = ((passed[1:] > passed[:-1]).nonzero()[0] + first).tolist()
    samples, count = [], _SAMPLED_FOR_A_MEAN if is_int4 else _SAMPLED_KEYS
    for index in indices:
        stride = min(max(positions.item(index), count), PERIOD) // count
        sample = np.arange(index, -1, -stride)[:count]
        # The key at position 0 is often an attention sink, unlike all others.
        samples.append(sample[(positions[sample] > 0) | (sample == index)])
    if samples:
        wanted = np.unique(np.concatenate(samples))
        keys = read(wanted)
        for index, sample in zip(indices, samples, strict=True):
            yield index, keys[:, wanted.searchsorted(sample)]


@np.errstate(all="ignore")
def extended(
    centers: Centers | None, positions: HostInts, first: int, read: ReadKeys, is_int4: bool
) -> Centers | None:
    """`centers`, with any new ones for the tokens from index `first` of `positions` on.

    Of the earlier tokens, only the last `PERIOD` need be given.
    """
    if centers is None:
        for index, keys in _reviews(positions, first, PERIOD_WITHOUT_CENTERS, read, is_int4):
            zeros = np.zeros((len(keys), 1, keys.shape[2]), np.float32)
            center = _reviewed(zeros, keys, is_int4)
            if _is_harmed(center, keys[:, :1]):  # A sample begins with its checkpoint's key.
                center = _revised(center, keys[:, :1], _GAIN_TO_REVISE_FOR_ONE)
            if center.any():
                starts, vectors = [positions[0], positions[index]], [zeros, center]
                own = slice(0 if index else 1, None)
                centers = Centers(np.array(starts[own]), np.concatenate(vectors[own], 1))
                return extended(centers, positions, index + 1, read, is_int4)
        return None
    if not (changes := [*_changes(centers, positions, first, read, is_int4)]):
        return centers
    indices, added = zip(*changes, strict=True)
    return Centers(
        np.concatenate([centers.positions, positions[[*indices]]]),
        np.concatenate([centers.vectors, *added], 1),
    )


def _changes(
    centers: Centers, positions: HostInts, first: int, read: ReadKeys, is_int4: bool
) -> Iterator[tuple[int, Floats]]:
    """The index of each token that begins a run, and its center."""
    samples, center = (
        dict(_reviews(positions, first, PERIOD, read, is_int4)),
        centers.vectors[:, -1:],
    )
    follows_change = first < 2 or centers.positions[-1] > positions[first - 2]
    for start in range(first, len(positions), _KEYS_AT_ONCE):
        indices = np.arange(start, min(start + _KEYS_AT_ONCE, len(positions)))
        keys, index = read(indices), start
        while (ahead := keys[:, index - start :][:, :PERIOD]).size:
            if not (follows_change or index in samples):
                is_due = _is_harmed(center, ahead).tolist()
                due = (n for n, x in enumerate(is_due) if x or index + n in samples)
                if skipped := next(due, len(is_due)):
                    index += skipped
                    continue
            revised = _reviewed(center, samples[index], is_int4) if index in samples else center
            if follows_change or _is_harmed(revised, ahead[:, :1]):
                revised = _revised(revised, ahead[:, :1], _GAIN_TO_REVISE_FOR_ONE)
            if follows_change := not np.array_equal(revised, center):
                yield index, (center := revised)
            index += 1
