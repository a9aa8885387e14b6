"""Keeps a cache's full-attention layers to a number of tokens, by evicting the predictable ones."""

import contextlib
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..backend_api import ArgumentError, OutOfMemoryError
from ..runtime.cache.scores import KEEP_FIRST, SPAN, kept_by_entropy
from .pages import Pages, Row
from .rotation import Rotation

LEAST_TOKENS = 16


class Budget:
    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        self.reset()

    def reset(self) -> None:
        self._expects_drafts = self._waits_for_crop = False

    def expect_drafts(self) -> None:
        self._expects_drafts = self._waits_for_crop = True

    def after_call(self, pages: Pages, entropy: Tensor, may_have_drafts: bool = True) -> None:
        """`entropy` is `[B, T]`: of the distribution that each new token predicts."""
        for row, own in zip(pages.rows or (), entropy.cpu().numpy(), strict=True):
            _describe_new_tokens(row, own)
        # Drafts must not push out real tokens, so eviction waits for the crop that judges them.
        # Nothing tells a cache that drafting is over, so it waits for one call only.
        if may_have_drafts and self._waits_for_crop:
            self._waits_for_crop = False
        else:
            evict(pages, self.tokens)

    def after_step(self, pages: Pages, entropy: Tensor) -> None:
        """The same for `forward`, which can't fail any more once its step has ended."""
        # Evicting from shared pages takes free ones. Without them it waits for the next call.
        with contextlib.suppress(OutOfMemoryError):
            self.after_call(pages, entropy)

    def after_crop(self, pages: Pages) -> None:
        self._waits_for_crop = self._expects_drafts
        evict(pages, self.tokens)


def _describe_new_tokens(row: Row, next_entropy: NDArray[np.float32]) -> None:
    old, new = row[: -len(next_entropy)], row[-len(next_entropy) :]
    entropy, place = (old["next_entropy"][-1], old["place"][-1]) if len(old) else (np.nan, 0)
    new["entropy"], new["next_entropy"] = np.append(entropy, next_entropy[:-1]), next_entropy
    new["place"] = place + new["is_real"].cumsum()


def evict(pages: Pages, budget: int) -> None:
    """Once a row is over the budget, all padding goes, and each row is cut as it would be alone."""
    rows = pages.rows or []
    if max(map(len, rows), default=0) <= budget:
        return
    kept = [np.flatnonzero(row["is_real"]) for row in rows]
    long_rows = [index for index, slots in enumerate(kept) if len(slots) > budget]
    for index in long_rows:
        slots = kept[index]
        # Eviction moves most of a row, so it makes room for many tokens.
        entropy, share = rows[index]["entropy"][slots], (budget - budget // 8) / len(slots)
        kept[index] = slots[kept_by_entropy(entropy, np.inf, share, KEEP_FIRST, None, SPAN)]
    pages.keep(kept)
    if long_rows:
        pages.evicted_at = pages.end


def keep_within_reach(
    pages: Pages, tokens: int, reach: int, find_rotations: Callable[[], list[Rotation | None]]
) -> None:
    """Before a call of so many tokens: keep every key within `reach` positions of its last query.

    A model talks nonsense once its first tokens are further away than any that it was trained on,
    and dropping them nearly doubles its perplexity. So the keys move up into the gaps.
    """
    if max(map(_span, pages.rows or ()), default=0) + tokens <= reach:
        return
    found, layout, rotations = dict(enumerate(find_rotations())), pages.layout, {}
    for (layer, _), index in layout.indices.items():
        if getattr(layout.records[index], "window_size", None) is not None:
            continue
        if (rotation := found.get(layer)) is None or pages.has_bias:
            raise ArgumentError(
                f"this call would put the cache's first tokens more than {reach} positions back, "
                "which is further than the model was trained on, and its kind of position doesn't "
                "let a budget move them closer; start a new cache with the latest part of the text"
            )
        rotations[index] = rotation
    evict(pages, reach - min(tokens, reach // 2))
    rows = [row.copy() for row in pages.rows or ()]
    distances = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for row, own in zip(rows, distances, strict=True):
        if len(row):
            counts = row["is_real"].cumsum()
            own[: len(row)] = (row["place"][-1] - row["place"]) - (counts[-1] - counts)
            row["place"] += own[: len(row)]
    if distances.any():
        _move_keys(pages, rotations, torch.from_numpy(distances))
        pages.rows, pages.evicted_at = rows, pages.end


def _span(row: Row) -> int:
    return int(row["place"][-1] - row["place"][0]) + 1 if len(row) else 0


def _move_keys(pages: Pages, rotations: dict[int, Rotation], distances: Tensor) -> None:
    """The first tokens move every time, and each move would round them again, by 3% under FP8.

    So their float32 keys are kept from one move to the next, for as long as the row holds them.
    """
    bridge, firsts = pages.bridge, [dict[int, Tensor]() for _ in distances]

    def moved(index: int) -> list[Tensor]:
        keys, values = map(bridge.tensor, bridge.be.get_cache(pages.cache, layer=index))
        if index in rotations:
            keys = keys.float()
            for row, exact in zip(keys, pages.first_keys, strict=True):
                if exact is not None:
                    row[:, :KEEP_FIRST] = exact[index]
            keys = rotations[index].moved(keys, distances)
            for row, own in zip(keys, firsts, strict=True):
                own[index] = row[:, :KEEP_FIRST].clone()
        return [keys, values]

    pages.refill(moved, pages.cache.lengths)
    each = zip(firsts, distances[:, 0].tolist(), pages.first_keys, strict=True)
    pages.first_keys = [own if distance else old for own, distance, old in each]
