"""`cache_step`, as an update and an attention call for each row on its own."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np

from .attention import chosen_results, options_of_sequence
from .cache import ListCache, append, cache_length, clone_cache, get_cache, reorder_cache


class ListStep:
    def __init__(self, cache_attention: Callable[..., Any], caches: Any, counts: Any) -> None:
        self._attend = cache_attention
        self._caches: list[ListCache] = [caches] if isinstance(caches, ListCache) else list(caches)
        self._rows = [(cache, b) for cache in self._caches for b in range(len(cache.rows))]
        self._counts = np.broadcast_to(counts, len(self._rows)).astype(np.int64)
        self._tokens: dict[int, tuple[Any, Any]] = {}
        self.cu_seqlens = np.cumulative_sum(self._counts, include_initial=True)
        starts = [cache.next_positions[b] for cache, b in self._rows]
        runs = zip(starts, self._counts, strict=True)
        self.positions = np.array([p + t for p, count in runs for t in range(count)], np.int64)

    def __enter__(self) -> Self:
        return self

    def store(self, k: Any, v: Any, layer: int = 0) -> None:
        self._tokens[layer] = k, v

    def _alone(self, n: int, layer: int) -> ListCache:
        """Row n with its new tokens. Those of this layer stand in for those of the others."""
        (cache, b), own = self._rows[n], np.s_[:, :, slice(*self.cu_seqlens[n : n + 2])]
        alone = clone_cache(cache)
        reorder_cache(alone, [b])
        key, value = (np.tile(x[own], (1, cache.num_layers, 1, 1)) for x in self._tokens[layer])
        append(alone, key, value, self._counts[n : n + 1])
        return alone

    def read(self, layer: int = 0) -> tuple[Any, Any]:
        rows = [self._alone(n, layer).rows[0] for n in range(len(self._rows))]
        ends = np.array([cache.next_positions[b] for cache, b in self._rows]) + self._counts
        return get_cache(replace(self._caches[0], rows=rows, next_positions=ends), layer)

    def attention(
        self,
        q: Any,
        k: Any = None,
        v: Any = None,
        layer: int = 0,
        return_lse: bool = False,
        return_max: bool = False,
        **options: Any,
    ) -> Any:
        if k is not None:
            self.store(k, v, layer)
        results, given = [], {name: x for name, x in options.items() if x is not None}
        for n in range(len(self._rows)):
            alone, own = self._alone(n, layer), np.s_[:, :, slice(*self.cu_seqlens[n : n + 2])]
            chosen = options_of_sequence(given, n, self.cu_seqlens)
            for name in chosen.keys() & {"mask", "bias"}:
                chosen[name] = self._of_row(chosen[name], n, cache_length(alone))
            chosen |= {"return_lse": True, "return_max": True}
            results.append(self._attend(q[own], alone, layer=layer, **chosen))
        joined = [np.concatenate(parts, 2) for parts in zip(*results, strict=True)]
        return chosen_results(joined, return_lse, return_max)

    def _of_row(self, x: Any, n: int, keys: int) -> Any:
        """Row n's part of a mask or a bias, `[1 or N, Hq, 1 or T, S]`."""
        x = x[(None,) * (4 - x.ndim)]
        x = x[n : n + 1] if len(x) > 1 else x
        x = x[:, :, slice(*self.cu_seqlens[n : n + 2])] if x.shape[2] > 1 else x
        return x[..., :keys]

    @np.errstate(all="ignore")
    def __exit__(self, kind: Any, *rest: Any) -> None:
        if kind is not None:
            return
        layers = [self._tokens[layer] for layer in range(self._caches[0].num_layers)]
        stacked = [np.concatenate(side, 1)[0] for side in zip(*layers, strict=True)]
        first = 0
        for cache in self._caches:
            counts = self._counts[first : first + len(cache.rows)]
            if counts.any():
                starts = self.cu_seqlens[first : first + len(counts), None]
                taken = np.minimum(starts + np.arange(counts.max()), len(self.positions) - 1)
                key, value = (x[:, taken].swapaxes(0, 1) for x in stacked)
                append(cache, key, value, counts)
                cache.drop_old_copies()
            first += len(counts)
