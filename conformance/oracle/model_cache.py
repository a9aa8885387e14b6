"""A cache of layers that differ, as a plain cache for each layer and every state so far."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from ...backend_api.dtypes import numpy_dtype
from ...backend_api.layers import KVLayer, LatentLayer, Layer, TokenLayer
from . import cache as plain
from .cache import ListCache
from .step import ListStep


@dataclass
class ListModelCache:
    records: list[Layer]
    dtype: Any
    rollback: int
    layers: dict[int, ListCache]
    """Those that hold tokens. One that stores no V holds its K twice. -1 just counts tokens."""
    states: list[dict[tuple[int, int], Any]]
    """For each row, by layer and by the number of tokens that led to them."""
    metadata: dict[str, str] = field(default_factory=dict)

    def window(self, layer: int) -> float:
        record = self.records[layer] if layer >= 0 else None
        return getattr(record, "window_size", None) or np.inf

    @property
    def widest(self) -> list[ListCache]:
        most = max(map(self.window, self.layers))
        return [own for layer, own in self.layers.items() if self.window(layer) == most]

    @property
    def entropy(self) -> Any:
        tokens = [id(self.layers[n]) for n, x in enumerate(self.records) if type(x) is TokenLayer]
        return np.mean([own.entropy for own in self.widest if id(own) not in tokens], 0)

    def __getattr__(self, name: str) -> Any:
        if name not in ("lengths", "positions", "next_positions", "rows"):
            raise AttributeError(name)
        return getattr(self.widest[0], name)


def create_model_cache(
    layers: list[Layer],
    max_seq_len: int,
    batch_size: int = 1,
    dtype: str = "float32",
    codec: Any = None,
    max_bytes: int | None = None,
    rollback: int = 0,
) -> ListModelCache:
    def new(heads: int, dim: int, value_dim: int | None, codec: Any) -> ListCache:
        own = plain.create_cache(batch_size, heads, 0, dim, dtype, value_dim, codec=codec)
        return replace(own, rollback=rollback)

    held = {}
    for number, x in enumerate(layers):
        if isinstance(x, KVLayer):
            held[number] = new(x.num_heads, x.head_dim, x.value_dim, codec)
        elif isinstance(x, LatentLayer):
            held[number] = replace(
                new(1, x.head_dim, None, codec), has_centers=False, split=x.value_dim
            )
        elif isinstance(x, TokenLayer):
            held[number] = new(1, x.width, None, None)
    states: list[dict[tuple[int, int], Any]] = [{} for _ in range(batch_size)]
    held = held or {-1: new(1, 1, 1, None)}
    return ListModelCache([*layers], numpy_dtype(dtype), rollback, held, states)


def _values(record: Layer, x: Any) -> Any:
    """The part of a V, or of an output, that a layer has."""
    if isinstance(record, KVLayer):
        return x
    return x[..., : record.value_dim if isinstance(record, LatentLayer) else 0]


def _with_window(cache: ListModelCache, layer: int, options: dict[str, Any]) -> dict[str, Any]:
    if options.get("window") is None and (size := cache.window(layer)) < np.inf:
        return {**options, "window": (int(size) - 1, None)}
    return options


def _attended(record: Layer, result: Any) -> Any:
    is_pair = isinstance(result, tuple)
    return (_values(record, result[0]), result[1]) if is_pair else _values(record, result)


def cache_attention(q: Any, cache: ListModelCache, layer: int = 0, **options: Any) -> Any:
    result = plain.cache_attention(q, cache.layers[layer], **_with_window(cache, layer, options))
    return _attended(cache.records[layer], result)


def cache_mass(q: Any, cache: ListModelCache, layer: int = 0, **options: Any) -> Any:
    return plain.cache_mass(q, cache.layers[layer], **_with_window(cache, layer, options))


def get_cache(cache: ListModelCache, layer: int = 0) -> tuple[Any, Any]:
    k, v = plain.get_cache(cache.layers[layer])
    return k, _values(cache.records[layer], v)


def cache_length(cache: ListModelCache) -> int:
    return plain.cache_length(cache.widest[0])


def clone_cache(cache: ListModelCache) -> ListModelCache:
    layers = {number: plain.clone_cache(own) for number, own in cache.layers.items()}
    return replace(cache, layers=layers, states=[dict(own) for own in cache.states])


def _in_each_layer(op: Callable[..., None]) -> Callable[..., None]:
    def apply(cache: ListModelCache, *args: Any, **kwargs: Any) -> None:
        for own in cache.layers.values():
            op(own, *args, **kwargs)

    return apply


truncate_cache = _in_each_layer(plain.truncate_cache)
clear_cache = _in_each_layer(plain.clear_cache)
set_cache_entropy = _in_each_layer(plain.set_cache_entropy)


def reorder_cache(cache: ListModelCache, rows: Any) -> None:
    _in_each_layer(plain.reorder_cache)(cache, rows)
    cache.states = [dict(cache.states[b]) for b in rows]


def quantize_cache(cache: ListModelCache, codec: Any) -> None:
    for number, record in enumerate(cache.records):
        if isinstance(record, KVLayer | LatentLayer):
            plain.quantize_cache(cache.layers[number], codec)


quantize_cache_int8 = partial(quantize_cache, codec="int8")
quantize_cache_fp8 = partial(quantize_cache, codec="fp8")


def evict_cache(cache: ListModelCache, *args: Any, **kwargs: Any) -> int:
    return [plain.evict_cache(own, *args, **kwargs) for own in cache.widest].pop()


def evict_by_entropy(cache: ListModelCache, *args: Any, **kwargs: Any) -> int:
    judge = plain.clone_cache(cache.widest[0])
    for row, scores in zip(judge.rows, cache.entropy.tolist(), strict=True):
        row[:] = [token._replace(entropy=x) for token, x in zip(row, scores, strict=False)]
    judge.has_entropy = True
    count = plain.evict_by_entropy(judge, *args, **kwargs)
    for own in cache.widest:
        for row, kept in zip(own.rows, judge.positions.tolist(), strict=True):
            row[:] = [token for token in row if token.position in kept]
    return count


def save_cache(cache: ListModelCache, path: Any, metadata: dict[str, str] | None = None) -> None:
    notes = cache.metadata if metadata is None else metadata
    plain.SAVED[str(path)] = replace(clone_cache(cache), metadata=dict(notes))


class ListModelStep:
    def __init__(self, oracle: Any, caches: list[ListModelCache], counts: Any) -> None:
        self._oracle, self._caches, self._records = oracle, caches, caches[0].records
        self._steps = {
            number: ListStep(oracle.cache_attention, [x.layers[number] for x in caches], counts)
            for number in caches[0].layers
        }
        first = next(iter(self._steps.values()))
        self.positions, self.cu_seqlens = first.positions, first.cu_seqlens
        self._states = [own for cache in caches for own in cache.states]
        self._new_states: list[dict[tuple[int, int], Any]] = [{} for _ in self._states]
        if -1 in self._steps:
            blank = np.zeros((1, 1, len(self.positions), 1))
            first.store(blank, blank)

    def __enter__(self) -> Self:
        return self

    def store(self, k: Any, v: Any = None, layer: int = 0) -> None:
        self._steps[layer].store(k, k if v is None else v)

    def read(self, layer: int = 0) -> tuple[Any, Any]:
        k, v = self._steps[layer].read()
        return k, _values(self._records[layer], v)

    def attention(
        self, q: Any, k: Any = None, v: Any = None, layer: int = 0, **options: Any
    ) -> Any:
        if k is not None:
            self.store(k, v, layer)
        result = self._steps[layer].attention(q, **_with_window(self._caches[0], layer, options))
        return _attended(self._records[layer], result)

    def _token_by_token(self, layer: int, axis: int, advance: Callable[[slice, Any], Any]) -> Any:
        """`advance(token, state)` gives that token's output and state."""
        outs = [advance(slice(0), None)[0]]
        for n, (old, new) in enumerate(zip(self._states, self._new_states, strict=True)):
            for t in range(*self.cu_seqlens[n : n + 2]):
                before = layer, int(self.positions[t])
                state = new.get(before, old.get(before)) if before[1] else None
                out, new[layer, before[1] + 1] = advance(slice(t, t + 1), state)
                outs.append(out)
        return np.concatenate(outs, axis)

    def gated_delta_rule(self, *operands: Any, layer: int, **options: Any) -> Any:
        def advance(token: slice, state: Any) -> Any:
            own = (x[:, :, token] for x in operands)
            return self._oracle.gated_delta_rule(*own, state=state, **options)

        return self._token_by_token(layer, 2, advance)

    def causal_conv1d(self, x: Any, *weights: Any, layer: int, **options: Any) -> Any:
        def advance(token: slice, state: Any) -> Any:
            return self._oracle.causal_conv1d(x[:, token], *weights, state=state, **options)

        out = self._token_by_token(layer, 1, advance)
        for states in self._new_states:  # Within a step, inputs aren't rounded.
            states.update(
                {at: y.astype(self._caches[0].dtype) for at, y in states.items() if at[0] == layer}
            )
        return out

    def __exit__(self, kind: Any, *rest: Any) -> None:
        if kind is not None:
            return
        for old, new in zip(self._states, self._new_states, strict=True):
            old.update(new)
        for number, step in self._steps.items():
            step.__exit__(None)
            for cache in self._caches:
                own, kept = cache.layers[number], cache.window(number) - 1 + cache.rollback
                for row, end in zip(own.rows, own.next_positions, strict=True):
                    row[:] = [token for token in row if token.position >= end - kept]
