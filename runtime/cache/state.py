"""The cache object."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...backend_api.calls import HostInts
from ...backend_api.checks.values import describe
from ...backend_api.errors import ArgumentError, ArgumentTypeError
from ...backend_api.primitives import AllPrimitives
from ..stand_ins import Stateful, refuse_while_tracing
from .batch import Batch, padded
from .ledger import Change
from .pool import PAGE_SIZE, Pool
from .scores import key_dissimilarity
from .sequence import Entropies, Sequence

Result = TypeVar("Result")


class Update(NamedTuple):
    """The shape of a cache's last update, which tells a ragged batch's queries from padding."""

    tokens: int
    lengths: HostInts


@dataclass(eq=False, repr=False)
class Cache(Stateful):
    """Implements `KVCache`.

    An op builds new sequences on the side, writes only to slots that no sequence holds, and then
    calls `commit`, so one that fails or is interrupted has changed nothing.
    """

    pool: Pool
    sequences: tuple[Sequence, ...]
    max_seq_len: int
    window_size: int | None
    ragged_update: Update | None = None
    was_given_entropy: bool = False
    """It stays set when those tokens go, so that a threshold never changes scale unasked."""
    metadata: dict[str, str] = field(default_factory=dict)
    step_exit: Callable[[], Any] | None = field(init=False, default=None)
    """A weak reference to the `Exit` of the step that the cache is in."""
    _batch: Batch | None = field(init=False, default=None)

    def begin_edit(self) -> None:
        """Call this with the pool locked, before anything that changes the cache."""
        if self.step_exit and getattr(self.step_exit(), "draft", None):
            raise ArgumentError("cache is in an open cache_step; change it after that block ends")
        if self.pool.readers:
            self.pool.wait_for_readers(self)

    def edit(self, work: Callable[..., Result], *args: Any) -> Result:
        """`work(self, *args)`, with the pool locked, and tidied before and after."""
        pool = self.pool
        with pool.lock:
            pool.tidy()
            self.begin_edit()
            result = work(self, *args)
            pool.tidy()
        return result

    def change(
        self, sequences: tuple[Sequence, ...], ragged_update: Update | None = None, **others: Any
    ) -> Change:
        """What `commit` would assign, for an op that must change something else with it."""
        others.update(sequences=sequences, ragged_update=ragged_update, _batch=None)
        return self, others

    def commit(
        self, sequences: tuple[Sequence, ...], ragged_update: Update | None = None, **others: Any
    ) -> None:
        vars(self).update(others, sequences=sequences, ragged_update=ragged_update, _batch=None)

    def batch(self) -> Batch:
        """Call this with the pool locked."""
        batch = self._batch
        if batch is None or batch.generation != self.pool.generation:
            batch = self._batch = Batch(self.pool, self.sequences)
        return batch

    @property
    def signature(self) -> Hashable:  # type: ignore[override]
        return self.pool.form, len(self.sequences)

    @property
    def _now(self) -> tuple[Sequence, ...]:
        """The sequences, for the attributes that users read."""
        refuse_while_tracing("a cache")
        return self.sequences

    @property
    def longest(self) -> int:
        return max((sequence.length for sequence in self._now), default=0)

    @property
    def lengths(self) -> HostInts:
        return np.array([sequence.length for sequence in self._now], np.int64)

    @property
    def next_positions(self) -> HostInts:
        return np.array([sequence.next_position for sequence in self._now], np.int64)

    @property
    def positions(self) -> HostInts:
        return padded([sequence.positions for sequence in self._now], np.int64(-1))

    @property
    def entropy(self) -> Entropies:
        if self.was_given_entropy:
            scores = [sequence.entropy for sequence in self._now]
        else:
            with self.pool.lock:
                scores = [key_dissimilarity(self.pool, sequence) for sequence in self._now]
        return padded(scores, np.float32(np.nan))

    @property
    def nbytes(self) -> int:
        with self.pool.lock:
            pages = {page for sequence in self._now for page in sequence.pages.ids.tolist()}
        return len(pages) * self.pool.page_bytes

    @property
    def reserved_bytes(self) -> int:
        refuse_while_tracing("a cache")
        return self.pool.capacity * self.pool.page_bytes

    @property
    def free_tokens(self) -> int | None:
        refuse_while_tracing("a cache")
        if self.pool.max_bytes is None:
            return None
        with self.pool.lock:
            return self.pool.count_free() * PAGE_SIZE

    def clone(self) -> "Cache":
        with self.pool.lock:
            sequences = tuple(sequence.shared(self.pool) for sequence in self._now)
            return replace(self, sequences=sequences, metadata=dict(self.metadata))

    __copy__ = clone  # A plain copy would have two caches append into one page.

    def __deepcopy__(self, memo: Any) -> "Cache":
        return self.clone()

    def __repr__(self) -> str:
        pool = self.pool
        layers = f"{pool.num_layers} layers of " if pool.num_layers > 1 else ""
        form = f"{pool.codec or pool.dtype}, {layers}{pool.heads} heads"
        return f"<KVCache {form}, lengths {np.array([x.length for x in self.sequences])}>"


def own_cache(p: AllPrimitives, cache: object, name: str = "cache") -> Cache:
    """Check an argument that must be a cache of this backend."""
    refuse_while_tracing("a cache")
    if not isinstance(cache, Cache):
        raise ArgumentTypeError(f"{name} is {describe(cache)}; make one with create_cache")
    if cache.pool.p is not p and not p.owns(cache.pool.layers[0][0]):
        raise ArgumentTypeError(f"{name} belongs to another backend; use the one that created it")
    return cache
