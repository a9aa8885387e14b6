"""The centers that a quantised row takes out of its keys, found a token and a head at a time."""

from typing import Any

import numpy as np


def _middle(x: Any, axis: int | None = None) -> Any:
    return np.quantile(x, 0.5, axis, method="higher")


def _peak(keys: Any) -> Any:
    return _middle(np.abs(keys).max(1))


def _of_head(center: Any, keys: Any, gain: float) -> Any:
    """`center` `[D]`, or a better one for `keys` `[n, D]`."""
    best = _middle(keys, 0)
    typical = (len(keys) >= 4 and _middle(np.abs(keys - best))) or _middle(np.abs(keys))
    best = best * (np.abs(best) > 6 * typical) * (keys.size >= 16)
    if _peak(keys) <= 4 * _peak(keys - best):
        best = 0 * best
    return best if _peak(keys - center) > gain * _peak(keys - best) else center


def _reviewed(center: Any, sample: list[Any], gain: float) -> Any:
    if not (sample := [key.astype(np.float32) for key in sample if (np.abs(key) < 1e30).all()]):
        return center
    each = zip(center, np.stack(sample, 1), strict=True)
    return np.array([_of_head(*head, gain) for head in each], np.float32)


def _or_the_mean(center: Any, sample: list[Any]) -> Any:
    keys = np.array([key for key in sample if (np.abs(key) < 1e30).all()], np.float64)
    if (n := len(keys)) < 4:
        return center
    old, new = (((keys - x) ** 2).sum((0, 2))[:, None] for x in (center, keys.mean(0)))
    return np.where(old * (n - 1) > 1.15 * new * (n + 1), keys.mean(0), center).astype(np.float32)


def centers_of_new_keys(
    known: list[Any], keys: list[Any], positions: list[int], is_int4: bool
) -> Any:
    """A row's keys are each `[H, D]`. Its first ones have `known` centers, and the rest are new."""
    centers, has_any = list(known), any(center.any() for center in known)
    for index in range(len(known), len(keys)):
        center = centers[-1] if index else np.zeros(keys[0].shape, np.float32)
        position, period = positions[index], 64 if has_any else 1024
        passed = range(positions[index - 1] + 1 if index else 0, position + 1)
        if position - position % period in passed or any(4**n in passed for n in range(5)):
            n = 32 if is_int4 else 8
            chosen = range(index, -1, -min(max(position // n, 1), 64 // n))[:n]
            sample = [keys[j] for j in chosen if positions[j] or j == index]
            center = _reviewed(center, sample, 1.25)
            center = _or_the_mean(center, sample) if is_int4 else center
        key = keys[index].astype(np.float32)
        follows_change = has_any and (index < 2 or (centers[-1] != centers[-2]).any())
        if follows_change or (np.abs(key - center).max(1) / 2 > np.abs(key).max(1)).any():
            center = _reviewed(center, [key], 2)
        has_any |= bool(center.any())
        centers.append(center)
    return np.array(centers[len(known) :])
