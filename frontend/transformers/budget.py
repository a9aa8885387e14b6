"""Keeps a cache's full-attention layers to a number of tokens, by evicting the predictable ones."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..backend_api import ArgumentError
from ..runtime.cache.scores import KEEP_FIRST, SPAN, kept_by_entropy
from .group import LayerGroup, Row
from .rotation import Rotation

LEAST_TOKENS = 16


class Budget:
    """Its methods take the groups of full-attention layers."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        self.is_watched = False
        """Whether the model is in a call, at whose end it will call `after_call`."""
        self.reset()

    def reset(self) -> None:
        self._expects_drafts = self._waits_for_crop = False

    def expect_drafts(self) -> None:
        self._expects_drafts = self._waits_for_crop = True

    def after_call(self, groups: list[LayerGroup], entropy: Tensor) -> None:
        """`entropy` is `[B, T]`: of the distribution that each new token predicts."""
        self.is_watched, on_host = False, entropy.cpu().numpy()
        for group in groups:
            for row, own in zip(group.rows, on_host, strict=True):
                _describe_new_tokens(row, own)
        # Drafts must not push out real tokens, so eviction waits for the crop that judges them.
        # Nothing tells a cache that drafting is over, so it waits for one call only.
        if self._waits_for_crop:
            self._waits_for_crop = False
        else:
            self._evict(groups)

    def after_crop(self, groups: list[LayerGroup]) -> None:
        self._waits_for_crop = self._expects_drafts
        self._evict(groups)

    def _evict(self, groups: list[LayerGroup]) -> None:
        for group in groups:
            evict(group, self.tokens)


def _describe_new_tokens(row: Row, next_entropy: NDArray[np.float32]) -> None:
    old, new = row[: -len(next_entropy)], row[-len(next_entropy) :]
    entropy, place = (old["next_entropy"][-1], old["place"][-1]) if len(old) else (np.nan, 0)
    new["entropy"], new["next_entropy"] = np.append(entropy, next_entropy[:-1]), next_entropy
    new["place"] = place + new["is_real"].cumsum()


def evict(group: LayerGroup, budget: int) -> None:
    """Once a row is over the budget, all padding goes, and each row is cut as it would be alone."""
    if max(map(len, group.rows)) <= budget:
        return
    kept = [np.flatnonzero(row["is_real"]) for row in group.rows]
    long_rows = [index for index, slots in enumerate(kept) if len(slots) > budget]
    for index in long_rows:
        slots = kept[index]
        # Eviction moves most of a row, so it makes room for many tokens.
        entropy, share = group.rows[index]["entropy"][slots], (budget - budget // 8) / len(slots)
        kept[index] = slots[kept_by_entropy(entropy, np.inf, share, KEEP_FIRST, None, SPAN)]
    group.keep(kept)
    if long_rows:
        group.evicted_at = group.end


def keep_within_reach(
    group: LayerGroup, tokens: int, reach: int, find_rotations: Callable[[], list[Rotation | None]]
) -> None:
    """Before a call of so many tokens: keep every key within `reach` positions of its last query.

    A model talks nonsense once its first tokens are further away than any that it was trained on,
    and dropping them nearly doubles its perplexity. So the keys move up into the gaps.
    """
    if max(map(_span, group.rows)) + tokens <= reach:
        return
    rotations = [x for x in find_rotations() if x is not None]
    if len(rotations) < len(group.seen) or group.has_bias:
        raise ArgumentError(
            f"this call would put the cache's first tokens more than {reach} positions back, which "
            "is further than the model was trained on, and its kind of position doesn't let a "
            "budget move them closer; start a new cache with the latest part of the text"
        )
    evict(group, reach - min(tokens, reach // 2))
    distances = np.zeros((len(group.rows), max(map(len, group.rows))), np.int64)
    rows = [row.copy() for row in group.rows]
    for row, own in zip(rows, distances, strict=True):
        if len(row):
            counts = row["is_real"].cumsum()
            own[: len(row)] = (row["place"][-1] - row["place"]) - (counts[-1] - counts)
            row["place"] += own[: len(row)]
    if distances.any():
        _move_keys(group, rotations, torch.from_numpy(distances))
        group.rows = rows


def _span(row: Row) -> int:
    return int(row["place"][-1] - row["place"][0]) + 1 if len(row) else 0


def _move_keys(group: LayerGroup, rotations: list[Rotation], distances: Tensor) -> None:
    """The first tokens move every time, and each move would round them again, by 3% under FP8.

    So their float32 keys are kept from one move to the next, for as long as the row holds them.
    """
    firsts: list[Any] = [[] for _ in group.rows]

    def moved(layer: int, keys: Tensor) -> Tensor:
        keys = keys.float()
        for row, exact in zip(keys, group.first_keys, strict=True):
            if exact is not None:
                row[:, :KEEP_FIRST] = exact[layer]
        keys = rotations[layer].moved(keys, distances)
        for row, own in zip(keys, firsts, strict=True):
            own.append(row[:, :KEEP_FIRST].clone())
        return keys

    group.rewrite_keys(moved)
    has_moved = distances[:, 0].tolist()
    group.first_keys = [
        own if distance else old
        for own, distance, old in zip(firsts, has_moved, group.first_keys, strict=True)
    ]
