"""The center that a quantised pool takes out of its keys, worked out for one head at a time."""

from typing import Any

import numpy as np

ENOUGH_KEYS = 8


def _peak(keys: Any) -> Any:
    return np.median(np.abs(keys).max(1))


def _of_head(center: Any, keys: Any) -> Any:
    """`center` `[D]`, or a far better one for `keys` `[n, D]`."""
    if keys.size < 16:
        return center
    best = np.median(keys, 0)
    typical = (len(keys) >= 4 and np.median(np.abs(keys - best))) or np.median(np.abs(keys))
    best = (best * (np.abs(best) > 6 * typical)).astype(np.float32)
    if _peak(keys) <= 4 * _peak(keys - best):
        best = 0 * best
    return best if _peak(keys - center) > 2 * _peak(keys - best) else center


def after_seeing(center: Any, seen: list[Any], keys: list[Any], positions: Any) -> Any:
    """A layer's center `[H, D]` once it is given `keys`, each `[H, D]`. `seen` gains a sample."""
    if len(seen) >= ENOUGH_KEYS:
        return center
    later = [key for key, position in zip(keys, positions, strict=True) if position > 0]
    offered = later or keys
    sample = [key.astype(np.float64) for key in offered[:: (len(offered) - 1) // 64 + 1 or 1]]
    sample = [key for key in sample if (np.abs(key) < 1e30).all()]
    if later:
        seen += sample
    if not (evidence := seen or sample):
        return center
    return np.array([*map(_of_head, center, np.stack(evidence, 1))], np.float32)
