"""`KVCacheOps`."""

import math
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any

from ...backend_api.calls import HostInts
from ...backend_api.checks import arrays, values
from ...backend_api.checks import cache as cache_checks
from ...backend_api.checks.arrays import MAX_POSITION
from ...backend_api.dtypes import FLOATS
from ...backend_api.errors import ArgumentError
from ...backend_api.primitives import AllPrimitives, Array
from ...backend_api.protocols import KVCache, KVCacheOps
from ...backend_api.protocols.cache import CacheStep
from ...fallback.expr import Expr
from ..binders import Work, generic
from ..cache import edits, eviction, lone_ops, pickling
from ..cache import scores as policy
from ..cache.ledger import LET_GO_AFTER, let_go
from ..cache.pool import MAX_LAYERS, Form, Pool
from ..cache.quantization import quantize
from ..cache.sequence import empty_sequences
from ..cache.state import Cache, own_cache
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
        codec: str | None = None,
        max_bytes: int | None = None,
    ) -> KVCache:
        refuse_while_tracing("a cache")
        batch = values.integer("batch_size", batch_size, 0, 2**24)
        heads = values.integer("num_heads", num_heads, 1)
        limit = values.integer("max_seq_len", max_seq_len, 0)
        key_dim = values.integer("head_dim", head_dim, 1)
        dims = key_dim, key_dim if value_dim is None else values.integer("value_dim", value_dim, 1)
        if window_size is not None:
            window_size = values.integer("window_size", window_size, 1, MAX_POSITION)
        form = (
            heads,
            dims,
            arrays.supported_dtype(self._p, dtype, FLOATS),
            cache_checks.codec(codec),
        )
        layers = values.integer("num_layers", num_layers, 1, MAX_LAYERS)
        if max_bytes is not None:
            max_bytes = values.integer("max_bytes", max_bytes, 0)
        pool = self._dispatcher.execute(
            "create_cache", Pool, self._p, Form(*form, layers), max_bytes
        )
        return Cache(pool, empty_sequences(pool, batch), limit, window_size)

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

    def _new_step(self, given: Any, counts: Any) -> Step[Array]:
        if isinstance(given, list | tuple):
            caches = [own_cache(self._p, cache, "an entry of caches") for cache in given]
        else:
            caches = [own_cache(self._p, given, "caches")]
        rows = sum([len(cache.sequences) for cache in caches])
        counts = arrays.per_sequence(self._p, "counts", counts, rows, 0, MAX_POSITION)
        return Step(self._dispatcher, caches, counts)

    def get_cache(self, cache: KVCache, *, layer: int = 0) -> tuple[Array, Array]:
        own = self._own(cache)
        layer = cache_checks.layer(layer, own.pool.num_layers)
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
        out, lse = self._dispatcher.call("cache_attention", (q, own_cache(self._p, cache), options))
        return (out, lse) if options.get("return_lse") else out

    def quantize_cache_fp8(self, cache: KVCache) -> None:
        self._run_holding_pages("quantize_cache_fp8", quantize, self._own(cache), "fp8")

    def quantize_cache_int8(self, cache: KVCache) -> None:
        self._run_holding_pages("quantize_cache_int8", quantize, self._own(cache), "int8")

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
        from ..cache import files  # Its imports would slow down every `import anyattn`.

        arguments = self._own(cache), cache_checks.path(path), cache_checks.metadata(metadata)
        self._run_holding_pages("save_cache", files.save, *arguments)

    def load_cache(self, path: str | PathLike[str], *, pool_of: KVCache | None = None) -> KVCache:
        from ..cache import files

        refuse_while_tracing("a cache")
        pool = None if pool_of is None else own_cache(self._p, pool_of, "pool_of").pool
        return self._run_holding_pages(
            "load_cache", files.load, self._p, cache_checks.path(path), pool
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
