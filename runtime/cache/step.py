"""A step: new tokens for several sequences, with one batch for all the layers."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, Self

import numpy as np

from ...backend_api.calls import HostInts
from ...backend_api.checks import values
from ...backend_api.errors import ArgumentError
from ..dispatch import Dispatcher
from ..stand_ins import Stateful, refuse_while_tracing
from .by_layer import expect_kind
from .copies import Copies
from .draft import Draft
from .exits import Exit, NewExitEachTime, no_exit
from .ledger import assign_at_once
from .reader import HOLDING_TOKENS, Queries
from .state import Cache, Update
from .step_ops import StepMethods


def _refuse_strangers(caches: list[Cache]) -> None:
    if not caches:
        raise ArgumentError("caches is empty; a step needs at least one cache")
    if len(set(caches)) < len(caches):
        raise ArgumentError("caches has the same cache twice; give a clone for each request")
    first = caches[0]
    for index, cache in enumerate(caches):
        if cache.pool is not first.pool:
            raise ArgumentError(
                f"caches[{index}] has another pool than caches[0]; make them with clone_cache, "
                "or with load_cache and pool_of"
            )
        if cache.window_size != first.window_size:
            raise ArgumentError(
                f"caches[{index}] has window_size {cache.window_size}, but caches[0] has "
                f"{first.window_size}; give each a step of its own"
            )


def _commit(draft: Draft) -> None:
    first, changes = 0, []
    for cache, held in zip(draft.caches, draft.held(), strict=True):
        own, first = draft.counts[first : first + len(held[0])], first + len(held[0])
        if any(own):
            is_ragged = own.count(own[0]) < len(own)
            last = Update(max(own), np.array(own, np.int64)) if is_ragged else None
            changes.append(cache.change(held, last))
    assign_at_once(*changes)


class Step(Stateful, StepMethods):
    """Implements `CacheStep`."""

    def __init__(self, dispatcher: Dispatcher, caches: list[Cache], counts: HostInts) -> None:
        _refuse_strangers(caches)
        self.dispatcher, self.pool = dispatcher, caches[0].pool
        with self.pool.lock:
            self.pool.tidy()
            draft = Draft(caches, counts.tolist())
            self.pool.tidy()
        self._unopened: Draft | None = draft
        self._exit: Callable[[], Exit | None] = no_exit
        self.latest_exit: Callable[[], Exit | None] = no_exit
        self._own_exit = Exit(no_exit)
        """For a step that is entered by hand, or by an `ExitStack`."""
        self.stored: set[int] = set()
        self._windows_are_none: set[bool] = set()

        bounds = np.zeros(len(counts) + 1, np.int64)
        counts.cumsum(out=bounds[1:])
        self.tokens, self.queries = bounds.item(-1), Queries(caches[0].window_size, bounds)
        self.signature = self.pool.signature, len(counts), self.tokens
        self._cu_seqlens = bounds.copy()
        shifts = draft.parts[0].batch.next_positions - bounds[1:]
        self._positions: HostInts = np.arange(self.tokens) + shifts.repeat(counts)

    @property
    def positions(self) -> HostInts:
        refuse_while_tracing("a step that isn't its argument")
        return self._positions

    @property
    def cu_seqlens(self) -> HostInts:
        refuse_while_tracing("a step that isn't its argument")
        return self._cu_seqlens

    def __enter__(self) -> Self:
        refuse_while_tracing("a step that isn't its argument")
        if (draft := self._unopened) is None:
            raise ArgumentError("this step has been entered before; call cache_step again")
        with self.pool.lock:
            for cache, before in zip(draft.caches, draft.before, strict=True):
                cache.begin_edit()
                if cache.held is not before:
                    raise ArgumentError(
                        "a cache has changed since cache_step was called; "
                        "call it in the with statement"
                    )
            # A with statement has looked up `__exit__` by now. If a variable held that `Exit`, a
            # traceback could keep it alive.
            self._exit = self.latest_exit if self.latest_exit() else weakref.ref(self._own_exit)
            for cache in draft.caches:
                cache.step_exit = self._exit
            del draft
            self._exit().draft, self._unopened = self._unopened, None  # type: ignore[union-attr]
        return self

    def _close(self, commits: bool) -> None:
        """The step often outlives its `with`, and must then keep no cache or page alive."""
        draft, self._unopened = getattr(self._exit(), "draft", None), None
        if draft is not None:
            self._exit().draft = None  # type: ignore[union-attr]
            if commits:
                _commit(draft)

    @NewExitEachTime
    def __exit__(self, kind: type[BaseException] | None, /, *rest: Any) -> None:
        missing = sorted({*range(len(self.pool.places))} - self.stored)
        with self.pool.lock:
            self._close(commits=kind is None and not missing)
            self.pool.tidy()
        if kind is None and missing:
            raise ArgumentError(
                f"the step ended without layer {', '.join(map(str, missing))}, so the caches are "
                "unchanged; store each layer once"
            )

    def read(self, *, layer: int = 0) -> tuple[Any, Any]:
        refuse_while_tracing("a step that isn't its argument")
        layer = values.integer("layer", layer, 0, len(self.pool.places) - 1)
        expect_kind("step.read", layer, self.pool.form.layers[layer], HOLDING_TOKENS)
        return self.dispatcher.execute("step.read", self._gathered, layer)

    def _gathered(self, layer: int) -> tuple[Any, Any]:
        with self.pool.lock:
            part, own = self.part_for(layer, stores=False)
            _, centers = part.store(self.dispatcher, None, own, None, None)
            copies = self.copied(None, layer, None, None)
            keys_and_values: tuple[Any, Any] = part.batch.gathered(own, centers, copies)
            return keys_and_values

    def part_for(self, layer: int, stores: bool) -> tuple[Any, int]:
        """The part of the draft that has this layer, and its index there. Lock the pool first."""
        if not getattr(self._exit(), "draft", None):
            raise ArgumentError("the step is not open; call its ops inside its with block")
        if stores and layer in self.stored:
            raise ArgumentError(f"layer {layer} is stored already; a step takes each layer once")
        if not stores and layer not in self.stored:
            raise ArgumentError(f"layer {layer} isn't stored yet in this step; give its keys first")
        number, own = self.pool.places[layer]
        return self._exit().draft.parts[number], own  # type: ignore[union-attr]

    def copied(self, signature: Hashable, layer: int, key: Any, value: Any) -> Copies | None:
        """`Draft.copied`, after `part_for`."""
        draft: Draft = self._exit().draft  # type: ignore[union-attr]
        return draft.copied(self.dispatcher, signature, layer, key, value)

    def refuse_mixed_windows(self, window: Any) -> None:
        """Beside another layer's window, None can only be meant as no window."""
        if len(self._windows_are_none | {window is None}) > 1:
            raise ArgumentError(
                "one layer gives a window and another window=None, but the cache's window_size "
                "drops old tokens from every layer; use create_model_cache for layers that differ"
            )
        self._windows_are_none.add(window is None)
