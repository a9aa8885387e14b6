"""One cache for many of a model's layers, with one step for each call of the model.

mlx-lm tells a cache nothing of a call but each layer's K and V. So a step begins with the first
layer's, and ends when the last layer's are stored.
"""

from contextlib import ExitStack
from typing import Any

import mlx.core as mx

from ..backend_api import ArgumentError, Backend, KVCache

Pair = tuple[mx.array, mx.array]
Form = tuple[int, int, int, int, str]
"""The batch, the KV heads, D, Dv and the dtype."""

_MOST_TOKENS = 2**30


def form_of(k: mx.array, v: mx.array) -> Form:
    batch, heads, _, dim = k.shape
    return batch, heads, dim, v.shape[3], str(mx.result_type(k, v)).removeprefix("mlx.core.")


def new_cache(be: Backend[mx.array], form: Form, layers: int, codec: str | None) -> KVCache:
    batch, heads, dim, value_dim, dtype = form
    return be.create_cache(
        batch, heads, _MOST_TOKENS, dim, dtype=dtype, value_dim=value_dim, num_layers=layers,
        codec=codec,
    )  # fmt: skip


def _packed(x: mx.array) -> mx.array:
    """`[B, H, L, D]` as a step takes it, `[1, H, B * L, D]`."""
    return x if x.shape[0] == 1 else x.swapaxes(0, 1).flatten(1, 2)[None]


class Pages:
    """A cache, and the step that is open on it. `layer` is an index into this cache's layers."""

    def __init__(self, be: Backend[mx.array], cache: KVCache, form: Form, layers: int) -> None:
        self._be, self.cache, self.form = be, cache, form
        self.dtype: mx.Dtype = getattr(mx, form[4])
        self._length = be.cache_length(cache)
        self.offsets = [self._length] * layers
        """How many tokens each layer has, as mlx-lm sees it. They differ only during a call."""
        self._new: dict[int, Pair] = {}
        self._unstored: set[int] = set()
        self._step: Any = None
        self._block = ExitStack()

    def add(self, layer: int, k: mx.array, v: mx.array) -> None:
        """The tokens are stored when the layer attends, or when they are next needed."""
        if layer in self._new and not self.end_call():
            raise ArgumentError(
                "the model's previous call ended before it reached every layer, and the cache has "
                "now dropped that call's tokens; give them again"
            )
        if self._step is None:
            self._expect_equal_offsets()
            self._step = self._block.enter_context(self._be.cache_step(self.cache, k.shape[2]))
        self._new[layer] = k.astype(self.dtype), v.astype(self.dtype)
        self._unstored.add(layer)
        self.offsets[layer] += k.shape[2]

    def attention(self, layer: int, q: mx.array, options: dict[str, Any]) -> Any:
        if layer in self._unstored:
            return self._store_and_attend(layer, q, options)
        if layer in self._new:  # A step attends once in each layer.
            k, v = (x.astype(q.dtype) for x in self.gathered(layer))
            return self._be.attention(q, k, v, **options)
        self._expect_equal_offsets()
        return self._be.cache_attention(q, self.cache, layer=layer, **options)

    def gathered(self, layer: int) -> Pair:
        if layer in self._unstored:
            self._store(layer)
        if self._step is None:
            self._expect_equal_offsets()
        k, v = self._be.get_cache(self.cache, layer=layer)
        if new := self._new.get(layer):  # Until the step ends, the cache reads as it was.
            k, v = mx.concatenate([k, new[0]], 2), mx.concatenate([v, new[1]], 2)
        return k, v

    def trim(self, layer: int, count: int) -> None:
        """mlx-lm trims one layer after another, and the cache follows when all have been."""
        self.offsets[layer] -= count
        if min(self.offsets) == max(self.offsets):
            self._be.truncate_cache(self.cache, self.offsets[0])
            self._length = self.offsets[0]

    def end_call(self) -> bool:
        """Ends any open step. False if a layer took no part in it, so that it had to be dropped."""
        if self._step is not None and len(self._new) < len(self.offsets):
            self._drop_step()
            return False
        for layer in sorted(self._unstored):
            self._store(layer)
        return True

    def _store(self, layer: int) -> None:
        """A step can't store without attending, and a window of one key costs next to nothing."""
        self._store_and_attend(layer, self._new[layer][0], {"window": (0, 0)})

    def _store_and_attend(self, layer: int, q: mx.array, options: dict[str, Any]) -> mx.array:
        (k, v), (batch, _, queries, _) = self._new[layer], q.shape
        try:
            for name in options.keys() & {"mask", "bias"}:
                x = options[name]
                shape = batch, x.shape[-3] if x.ndim > 2 else 1, queries, self.offsets[layer]
                options[name] = _packed(mx.broadcast_to(x, shape))
            out: mx.array = self._step.attention(*map(_packed, (q, k, v)), layer=layer, **options)
            self._unstored.remove(layer)
            if not self._unstored and len(self._new) == len(self.offsets):
                self._block.close()
                self._length, self._step, self._new = self.offsets[0], None, {}
        except BaseException:
            self._drop_step()
            raise
        return out if batch == 1 else mx.unflatten(out[0], 1, (batch, queries)).swapaxes(0, 1)

    def _drop_step(self) -> None:
        self._block.__exit__(ArgumentError, ArgumentError("the step is dropped"), None)
        self._length = self._be.cache_length(self.cache)
        self.offsets = [self._length] * len(self.offsets)
        self._step, self._new, self._unstored = None, {}, set()

    def _expect_equal_offsets(self) -> None:
        if self.offsets.count(self._length) < len(self.offsets):
            raise ArgumentError(
                f"the cache's layers have {self.offsets} tokens; they share pages, so trim all of "
                "them alike, as trim_prompt_cache does"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        self.end_call()
        self._expect_equal_offsets()
        return Pages, (self._be, self.cache, self.form, len(self.offsets))
