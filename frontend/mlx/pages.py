"""One cache for all of a model's paged layers, with one step for each call of the model.

mlx-lm tells a cache nothing of a call but each layer's K and V. So a step begins with the first
layer's, and ends when the next call begins or anything else uses the cache.
"""

import copy
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from ..backend_api import ArgumentError, Backend, KVCache
from ..backend_api.codes import CodecName
from ..backend_api.layers import KVLayer

Pair = tuple[mx.array, mx.array]

_MOST_TOKENS = 2**30
_roots = weakref.WeakValueDictionary[Any, Any]()
"""An empty cache for each form, so that a model's requests share a pool, as a step needs."""


class Form(NamedTuple):
    layers: tuple[int, ...]  # the paged layers that the model uses
    records: tuple[KVLayer, ...]
    dtype: str


def form_of(tokens: dict[int, Pair]) -> Form:
    layers = tuple(sorted(tokens))
    records = (
        KVLayer(k.shape[1], k.shape[3], v.shape[3]) for k, v in map(tokens.__getitem__, layers)
    )
    dtype = mx.result_type(*(x for pair in tokens.values() for x in pair))
    return Form(layers, tuple(records), str(dtype).removeprefix("mlx.core."))


def _packed(x: mx.array) -> mx.array:
    """`[B, H, L, D]` as a step takes it, `[1, H, B * L, D]`."""
    return x if x.shape[0] == 1 else x.swapaxes(0, 1).flatten(1, 2)[None]


def _left_padded(rows: list[mx.array]) -> mx.array:
    longest = max(x.shape[2] for x in rows)
    return mx.concatenate(
        [mx.pad(x, [(0, 0), (0, 0), (longest - x.shape[2], 0), (0, 0)]) for x in rows]
    )


class Pages:
    """Each row is a clone of `root`. Until the model's first call has shown the form, there is no
    root, and that call's K and V wait in `first`.
    """

    def __init__(self, be: Backend[mx.array], codec: CodecName | None) -> None:
        self.be, self.codec = be, codec
        self.form: Form | None = None
        self.root: Any = None
        self.rows: list[KVCache] = []
        self.lengths: list[int] = []
        """Of the rows, without an open step's tokens. They are counted before there is a root."""
        self.first: dict[int, Pair] = {}
        self._forget_step()

    def _forget_step(self) -> None:
        self._step: Any = None
        self._block, self._count = ExitStack(), 0
        self._added: set[int] = set()
        self._unstored: dict[int, Pair] = {}

    def lengths_in(self, layer: int) -> list[int]:
        new = self.first[layer][0].shape[2] if layer in self.first else 0
        new += self._count if layer in self._added else 0
        return [length + new for length in self.lengths]

    def add(self, layer: int, k: mx.array, v: mx.array) -> None:
        """The tokens are stored when the layer attends, or when they are next needed."""
        if (layer in self.first or layer in self._added) and not self.end_call():
            raise ArgumentError(
                "the model's previous call ended before it reached every layer, and the cache has "
                "now dropped that call's tokens; give them again"
            )
        if self.form is None:
            # Left lazy, they would belong to this thread or transform.
            mx.async_eval(k, v)  # type: ignore[no-untyped-call]
            self.first[layer], self.lengths = (copy.copy(k), copy.copy(v)), [0] * k.shape[0]
            return
        self._index(layer)
        if self._step is None:
            self._step = self._block.enter_context(self.be.cache_step(self.rows, k.shape[2]))
            self._count = k.shape[2]
        self._unstored[layer] = _packed(k), _packed(v)
        self._added.add(layer)

    def attention(self, layer: int, q: mx.array, options: dict[str, Any]) -> Any:
        """A mask or a bias is over the keys that `gathered` gives."""
        (batch, _, queries, _), lengths = q.shape, self.lengths_in(layer)
        masks, is_ragged = options.keys() & {"mask", "bias"}, min(lengths) < max(lengths)
        if layer not in self._added or queries != self._count or (masks and is_ragged):
            if is_ragged and not masks:
                held = mx.array(lengths)[:, None, None, None]
                options["mask"] = mx.arange(max(lengths)) >= max(lengths) - held
            k, v = (x.astype(q.dtype) for x in self.gathered(layer))
            return self.be.attention(q, k, v, **options)
        for name in masks:
            x = options[name]
            shape = batch, x.shape[-3] if x.ndim > 2 else 1, queries, lengths[0]
            options[name] = _packed(mx.broadcast_to(x, shape))
        new = self._unstored.get(layer, ())
        out = self._step.attention(_packed(q), *new, layer=self._index(layer), **options)
        self._unstored.pop(layer, None)
        return out if batch == 1 else mx.unflatten(out[0], 1, (batch, queries)).swapaxes(0, 1)

    def gathered(self, layer: int) -> Pair:
        """Shorter rows are padded on the left, as in mlx-lm's batches."""
        if layer in self.first:
            return self.first[layer]
        index, lengths = self._index(layer), self.lengths_in(layer)
        if layer in self._added:
            self._store(layer)
            k, v = self._step.read(layer=index)
            if min(lengths) == max(lengths):
                return k, v
            rows = [(k[b : b + 1, :, :n], v[b : b + 1, :, :n]) for b, n in enumerate(lengths)]
        else:
            rows = [self.be.get_cache(row, layer=index) for row in self.rows]
        return _left_padded([k for k, _ in rows]), _left_padded([v for _, v in rows])

    def end_call(self) -> bool:
        """Ends any open step. False if a layer took no part in it, so that it had to be dropped."""
        if first := self.first:
            form, batch = form_of(first), len(self.lengths)
            root = self.root_for(form, self.codec)
            rows = [self.be.clone_cache(root) for _ in range(batch)]
            self._fill(rows, form, first.__getitem__)
            self.first = {}
            self.hold(form, root, rows)
        if self._step is None or self.form is None:
            return True
        is_whole = len(self._added) == len(self.form.layers)
        try:
            if is_whole:
                for layer in [*self._unstored]:
                    self._store(layer)
                self._block.close()
        finally:
            self._block.__exit__(ArgumentError, ArgumentError("the step is dropped"), None)
            self._forget_step()
            self.hold(self.form, self.root, self.rows)
        return is_whole

    def hold(self, form: Form, root: KVCache, rows: list[KVCache]) -> None:
        lengths = [self.be.cache_length(row) for row in rows]
        self.form, self.root, self.rows, self.lengths = form, root, rows, lengths

    def root_for(self, form: Form, codec: CodecName | None) -> Any:
        root = _roots.get((self.be, form, codec))
        if root is None:
            root = _roots[self.be, form, codec] = self.be.create_model_cache(
                form.records, _MOST_TOKENS, dtype=form.dtype, codec=codec
            )
        return root

    def copied_into(self, root: KVCache, form: Form, read: Callable[[int], Pair]) -> KVCache:
        """A new row, in `root`'s pool, with the tokens that `read` gives for each layer."""
        row = self.be.clone_cache(root)
        self._fill([row], form, read)
        return row

    def read_row(self, row: int, layer: int) -> Pair:
        return self.be.get_cache(self.rows[row], layer=self._index(layer))

    def with_rows(self, chosen: list[int]) -> "Pages":
        self.end_call()
        other = Pages(self.be, self.codec)
        other.lengths = [self.lengths[row] for row in chosen]
        if self.form:
            other.hold(self.form, self.root, [self.be.clone_cache(self.rows[x]) for x in chosen])
        return other

    def drop_latest(self, counts: list[int]) -> None:
        self.end_call()
        for index, (row, count) in enumerate(zip(self.rows, counts, strict=False)):
            length = max(self.lengths[index] - count, 0)
            self.be.truncate_cache(row, length)
            self.lengths[index] = length

    def quantize(self, codec: str) -> None:
        if self.codec is None:
            self.end_call()
            if form := self.form:
                root = self.root_for(form, codec)
                reads = (partial(self.read_row, row) for row in range(len(self.rows)))
                self.hold(form, root, [self.copied_into(root, form, read) for read in reads])
            self.codec = codec

    def _fill(self, rows: list[KVCache], form: Form, read: Callable[[int], Pair]) -> None:
        with self.be.cache_step(rows, read(form.layers[0])[0].shape[2]) as step:
            for index, layer in enumerate(form.layers):
                k, v = read(layer)
                step.store(_packed(k), _packed(v), layer=index)

    def _store(self, layer: int) -> None:
        if layer in self._unstored:
            self._step.store(*self._unstored[layer], layer=self._index(layer))
            del self._unstored[layer]

    def _index(self, layer: int) -> int:
        if self.form is None:
            raise ArgumentError("the cache holds no keys yet; call update_and_fetch first")
        if layer not in self.form.layers:
            raise ArgumentError(
                f"paged layer {layer} took no part in the model's first call, so the cache has no "
                "room for it; make a new PagedCache, or use mlx-lm's own cache"
            )
        return self.form.layers.index(layer)

    def __getstate__(self) -> dict[str, Any]:
        self.end_call()
        return {name: x for name, x in vars(self).items() if not name.startswith("_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget_step()
