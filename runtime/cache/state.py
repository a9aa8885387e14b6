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
from .copies import Copies
from .form import PAGE_SIZE
from .ledger import Change
from .pool import Pool
from .scores import key_dissimilarity
from .section import Section
from .sequence import Entropies, Sequence

Result = TypeVar("Result")
Held = tuple[tuple[Sequence, ...], ...]
"""For each section of a pool, a sequence for each row."""


class Update(NamedTuple):
    """The shape of a cache's last update, which tells a ragged batch's queries from padding."""

    tokens: int
    lengths: HostInts


def nothing_held(pool: Pool, rows: int) -> Held:
    # A lease of no pages can be shared: nothing is ever written through it.
    return tuple((Sequence(x.lease(np.zeros(0, np.int32))),) * rows for x in pool.sections)


@dataclass(eq=False, repr=False)
class Cache(Stateful):
    """Implements `KVCache`.

    An op builds new sequences on the side, writes only to slots that no sequence holds, and then
    calls `commit`, so one that fails or is interrupted has changed nothing.
    """

    pool: Pool
    held: Held
    max_seq_len: int
    window_size: int | None = None
    """That of `create_cache`, which drops tokens only when the next ones come."""
    rollback: int | None = None
    """That of `create_model_cache`, and None for any other cache."""
    ragged_update: Update | None = None
    was_given_entropy: bool = False
    """It stays set when those tokens go, so that a threshold never changes scale unasked."""
    metadata: dict[str, str] = field(default_factory=dict)
    step_exit: Callable[[], Any] | None = field(init=False, default=None)
    """A weak reference to the `Exit` of the step that the cache is in."""
    _batches: dict[int, Batch] = field(init=False, default_factory=dict)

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

    def change(self, held: Held, ragged_update: Update | None = None, **others: Any) -> Change:
        """What `commit` would assign, for an op that must change something else with it."""
        others.update(held=held, ragged_update=ragged_update, _batches={})
        return self, others

    def commit(self, held: Held, ragged_update: Update | None = None, **others: Any) -> None:
        vars(self).update(others, held=held, ragged_update=ragged_update, _batches={})

    def batch(self, number: int) -> Batch:
        """Of one section. Call this with the pool locked."""
        batch, section = self._batches.get(number), self.pool.sections[number]
        if batch is None or batch.generation != section.generation:
            batch = self._batches[number] = Batch(section, self.held[number])
        return batch

    def copies(self, layer: int) -> Copies | None:
        """Call this with the pool locked."""
        number, own = self.pool.copies, self.pool.places_of_copies.get(layer)
        return None if number is None or own is None else self.batch(number).copies(own)

    def window_in(self, section: Section) -> int | None:
        return section.window_size or self.window_size

    @property
    def signature(self) -> Hashable:  # type: ignore[override]
        return self.pool.signature, len(self.held[0])

    @property
    def sequences(self) -> tuple[Sequence, ...]:
        """Those of the layers with no window, or else of those with the widest."""
        refuse_while_tracing("a cache")
        return self.held[0]

    @property
    def longest(self) -> int:
        return max((sequence.length for sequence in self.sequences), default=0)

    @property
    def lengths(self) -> HostInts:
        return np.array([sequence.length for sequence in self.sequences], np.int64)

    @property
    def next_positions(self) -> HostInts:
        return np.array([sequence.next_position for sequence in self.sequences], np.int64)

    @property
    def positions(self) -> HostInts:
        return padded([sequence.positions for sequence in self.sequences], np.int64(-1))

    @property
    def entropy(self) -> Entropies:
        if self.was_given_entropy:
            scores = [sequence.entropy for sequence in self.sequences]
        else:
            with self.pool.lock:
                scores = [key_dissimilarity(sequence) for sequence in self.sequences]
        return padded(scores, np.float32(np.nan))

    def _bytes(self, only_own: bool) -> int:
        refuse_while_tracing("a cache")
        total = 0
        with self.pool.lock:
            for section, sequences in zip(self.pool.sections, self.held, strict=True):
                ids = [np.zeros(0, np.int32), *(x.pages.ids for x in sequences)]
                pages, holders = np.unique(np.concatenate(ids), return_counts=True)
                if only_own:
                    pages = pages[section.references[pages] == holders]
                total += len(pages) * section.page_bytes
        return total

    @property
    def nbytes(self) -> int:
        return self._bytes(only_own=False)

    @property
    def own_bytes(self) -> int:
        with self.pool.lock:
            self.pool.tidy()
            return self._bytes(only_own=True)

    @property
    def reserved_bytes(self) -> int:
        refuse_while_tracing("a cache")
        return self.pool.reserved_bytes

    @property
    def free_bytes(self) -> int | None:
        refuse_while_tracing("a cache")
        with self.pool.lock:
            return None if self.pool.max_bytes is None else self.pool.free_bytes()

    @property
    def free_tokens(self) -> int | None:
        """A step holds all its tokens in every layer, and its new states beside the old ones."""
        if (free := self.free_bytes) is None:
            return None
        sections, states = self.pool.sections, 2 * (1 + (self.rollback or 0))
        free -= states * sum(x.page_bytes for x in sections if x.holds_states)
        of_tokens = [x for x in sections if not x.holds_states]
        page_bytes = sum(x.page_bytes * x.pages_for(PAGE_SIZE) for x in of_tokens)
        if free < 0 or not page_bytes:
            return 0 if free < 0 else self.max_seq_len
        tokens = free // page_bytes * PAGE_SIZE
        return tokens if self.rollback is None else min(tokens, self.max_seq_len)

    def clone(self) -> "Cache":
        refuse_while_tracing("a cache")
        with self.pool.lock:
            held = tuple(tuple(sequence.shared() for sequence in own) for own in self.held)
            return replace(self, held=held, metadata=dict(self.metadata))

    __copy__ = clone  # A plain copy would have two caches append into one page.

    def __deepcopy__(self, memo: Any) -> "Cache":
        return self.clone()

    def __repr__(self) -> str:
        layers, dtype, codec = self.pool.form
        count = f"{len(layers)} layer" + "s" * (len(layers) > 1)
        return f"<KVCache {codec or dtype}, {count}, lengths {[x.length for x in self.held[0]]}>"


def own_cache(p: AllPrimitives, cache: object, name: str = "cache") -> Cache:
    """Check an argument that must be a cache of this backend."""
    refuse_while_tracing("a cache")
    if not isinstance(cache, Cache):
        raise ArgumentTypeError(f"{name} is {describe(cache)}; make one with create_cache")
    pool = cache.pool
    if pool.p is not p and not p.owns(pool.sections[pool.places[0][0]].layers[0][0]):
        raise ArgumentTypeError(f"{name} belongs to another backend; use the one that created it")
    return cache
