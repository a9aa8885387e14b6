"""`KVCacheOps`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

from ...backend_api.calls import HostInts
from ...backend_api.checks import arrays, values
from ...backend_api.checks import cache as cache_checks
from ...backend_api.checks.arrays import MAX_POSITION
from ...backend_api.checks.options import MOD_OPTIONS
from ...backend_api.codes import CodecName
from ...backend_api.dtypes import FLOATS
from ...backend_api.errors import ArgumentError
from ...backend_api.layers import KVLayer, Layer
from ...backend_api.primitives import AllPrimitives, Array
from ...backend_api.protocols import KVCache, KVCacheOps
from ...backend_api.protocols.cache import CacheStep
from ...fallback.expr import Expr
from .. import modded
from ..binders import Work, generic
from ..cache import edits, eviction, lone_ops, pickling
from ..cache import scores as policy
from ..cache.form import Form
from ..cache.ledger import LET_GO_AFTER, let_go
from ..cache.pool import Pool
from ..cache.quantization import quantize
from ..cache.state import Cache, nothing_held, own_cache
from ..cache.step import Step
from ..dispatch import Result
from ..stand_ins import refuse_while_tracing
from .base import Methods

pickling.register()


@generic("token_entropy")
def _token_entropy(p: AllPrimitives, logits: Any) -> Work:
    shape, _ = arrays.array(p, "logits", logits)
    if not shape or shape[-1] == 0:
        raise ArgumentError(f"logits has shape {shape}; its last axis must not be empty")
    return lambda logits: policy.token_entropy(Expr(p, logits))


class CacheMethods(Methods[Array], KVCacheOps[Array]):
    def create_cache(
        self,
        batch_size: int,
        num_heads: int,
        max_seq_len: int,
        head_dim: int,
        *,
        dtype: object = "float32",
        value_dim: int | None = None,
        window_size: int | None = None,
        num_layers: int = 1,
        codec: CodecName | None = None,
        max_bytes: int | None = None,
    ) -> KVCache:
        layer = cache_checks.layer_record(KVLayer(num_heads, head_dim, value_dim, window_size))
        count = values.integer("num_layers", num_layers, 1, cache_checks.MAX_LAYERS)
        assert isinstance(layer, KVLayer)
        layers = (replace(layer, window_size=None),) * count
        cache = self._new_cache(layers, max_seq_len, batch_size, dtype, codec, max_bytes)
        cache.window_size = layer.window_size
        return cache

    def create_model_cache(
        self,
        layers: Sequence[Layer],
        max_seq_len: int,
        *,
        batch_size: int = 1,
        dtype: object = "float32",
        codec: CodecName | None = None,
        max_bytes: int | None = None,
        rollback: int = 0,
    ) -> KVCache:
        records = cache_checks.layers(layers)
        rollback = values.integer("rollback", rollback, 0, cache_checks.MAX_ROLLBACK)
        cache = self._new_cache(records, max_seq_len, batch_size, dtype, codec, max_bytes)
        cache.rollback = rollback
        return cache

    def _new_cache(
        self, layers: tuple[Layer, ...], limit: Any, rows: Any, dtype: Any, codec: Any, bound: Any
    ) -> Cache:
        refuse_while_tracing("a cache")
        rows = values.integer("batch_size", rows, 0, 2**24)
        limit = values.integer("max_seq_len", limit, 0)
        form = Form(layers, arrays.supported_dtype(self._p, dtype, FLOATS), None)
        form = form.with_codec(cache_checks.codec(codec))
        bound = None if bound is None else values.integer("max_bytes", bound, 0)
        pool = self._dispatcher.execute("create_cache", Pool, self._p, form, bound)
        return Cache(pool, nothing_held(pool, rows), limit)

    def update_cache(
        self,
        cache: KVCache,
        key: Array,
        value: Array,
        position: Any = None,
        *,
        lengths: Any = None,
        entropy: Any = None,
    ) -> None:
        try:
            self._call("update_cache", (self._own(cache), key, value, (position, lengths, entropy)))
        except LET_GO_AFTER as error:
            let_go(error)
            raise

    def cache_step(self, caches: KVCache | Sequence[KVCache], counts: Any) -> CacheStep[Array]:
        try:
            return self._dispatcher.execute("cache_step", self._new_step, caches, counts)
        except LET_GO_AFTER as error:
            del caches
            let_go(error)
            raise

    def _new_step(self, given: Any, counts: Any) -> Step:
        if isinstance(given, list | tuple):
            caches = [own_cache(self._p, cache, "an entry of caches") for cache in given]
        else:
            caches = [own_cache(self._p, given, "caches")]
        rows = sum([len(cache.held[0]) for cache in caches])
        counts = arrays.per_sequence(self._p, "counts", counts, rows, 0, MAX_POSITION)
        return Step(self._dispatcher, caches, counts)

    def get_cache(self, cache: KVCache, *, layer: int = 0) -> tuple[Array, Array]:
        own = self._own(cache)
        layer = values.integer("layer", layer, 0, len(own.pool.places) - 1)
        return self._run_holding_pages("get_cache", lone_ops.contents, own, layer)

    def cache_length(self, cache: KVCache) -> int:
        return self._own(cache).longest

    def clear_cache(self, cache: KVCache) -> None:
        self._run_holding_pages("clear_cache", self._own(cache).edit, edits.clear)

    def clone_cache(self, cache: KVCache) -> KVCache:
        return self._run_holding_pages("clone_cache", self._own(cache).clone)

    def truncate_cache(self, cache: KVCache, position: Any) -> None:
        own = self._own(cache)
        positions = self._positions(own, position)
        self._run_holding_pages("truncate_cache", own.edit, edits.truncate, positions)

    def reorder_cache(self, cache: KVCache, rows: Any) -> None:
        own = self._own(cache)
        order = arrays.indices(self._p, "rows", rows, len(own.sequences))
        if order.ndim != 1:
            raise ArgumentError(f"rows has shape {order.shape}; it must be a flat list of rows")
        self._run_holding_pages("reorder_cache", own.edit, edits.reorder, order)

    def cache_attention(
        self, q: Array, cache: KVCache, *, layer: int = 0, causal: bool = True, **options: Any
    ) -> Any:
        options["causal"], options["layer"] = causal, layer
        operands = q, own_cache(self._p, cache), options
        if not MOD_OPTIONS.isdisjoint(options):
            return modded.attend(self._dispatcher, "cache_attention", *operands)
        out, lse = self._dispatcher.call("cache_attention", operands)
        return (out, lse) if options.get("return_lse") else out

    def quantize_cache(self, cache: KVCache, codec: CodecName) -> None:
        own, checked = self._own(cache), cache_checks.codec(codec)
        if checked is None:
            raise ArgumentError("codec is None; a cache can't be converted back to floats")
        self._run_holding_pages("quantize_cache", quantize, own, checked)

    def quantize_cache_fp8(self, cache: KVCache) -> None:
        self.quantize_cache(cache, "fp8")

    def quantize_cache_int8(self, cache: KVCache) -> None:
        self.quantize_cache(cache, "int8")

    def evict_by_entropy(
        self,
        cache: KVCache,
        entropy_threshold: float,
        min_retention: float,
        *,
        keep_first: int = policy.KEEP_FIRST,
        keep_recent: int | None = None,
        span: int = policy.SPAN,
    ) -> int:
        own = self._own(cache)
        eviction.refuse_recurrent(own)
        threshold = values.number("entropy_threshold", entropy_threshold)
        if math.isnan(threshold):
            raise ArgumentError("entropy_threshold is nan; give a number, or inf for no threshold")
        rule = (
            threshold,
            values.finite("min_retention", min_retention, 0, 1),
            values.integer("keep_first", keep_first, 0),
            None if keep_recent is None else values.integer("keep_recent", keep_recent, 0),
            values.integer("span", span, 1),
        )

        def evict() -> int:
            sequences = zip(own.entropy, own.lengths, strict=True)
            return eviction.evict(own, [policy.kept_by_entropy(x[:n], *rule) for x, n in sequences])

        return self._run_holding_pages("evict_by_entropy", evict)

    def evict_cache(
        self,
        cache: KVCache,
        scores: Any,
        budget: int,
        *,
        keep_first: int = policy.KEEP_FIRST,
        keep_recent: int = 0,
    ) -> int:
        own = self._own(cache)
        eviction.refuse_recurrent(own)
        rule = cache_checks.budget(budget, keep_first, keep_recent, own.longest)
        kept = [
            policy.kept_by_score(x, *rule)
            for x in cache_checks.scores(self._p, scores, own.lengths)
        ]
        return self._run_holding_pages("evict_cache", eviction.evict, own, kept)

    def set_cache_entropy(self, cache: KVCache, entropy: Any, position: Any) -> None:
        own = self._own(cache)
        given = cache_checks.entropy(self._p, entropy, len(own.sequences))
        positions = self._positions(own, position)
        self._run_holding_pages("set_cache_entropy", own.edit, edits.set_entropy, given, positions)

    def token_entropy(self, logits: Array) -> Array:
        return self._call("token_entropy", (logits,))

    def save_cache(
        self,
        cache: KVCache,
        path: str | PathLike[str],
        *,
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        from ..cache import saving  # Its imports would slow down every `import anyattn`.

        arguments = self._own(cache), cache_checks.path(path), cache_checks.metadata(metadata)
        self._run_holding_pages("save_cache", saving.save, *arguments)

    def load_cache(self, path: str | PathLike[str], *, pool_of: KVCache | None = None) -> KVCache:
        from ..cache import loading

        refuse_while_tracing("a cache")
        other = None if pool_of is None else own_cache(self._p, pool_of, "pool_of")
        return self._run_holding_pages(
            "load_cache", loading.load, self._p, cache_checks.path(path), other
        )

    def _run_holding_pages(self, op: str, work: Callable[..., Result], *args: Any) -> Result:
        try:
            return self._dispatcher.execute(op, work, *args)
        except LET_GO_AFTER as error:
            let_go(error)
            raise

    def _own(self, cache: KVCache) -> Cache:
        return own_cache(self._p, cache)

    def _positions(self, cache: Cache, position: Any) -> HostInts:
        return arrays.per_sequence(
            self._p, "position", position, len(cache.sequences), 0, MAX_POSITION
        )
