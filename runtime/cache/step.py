"""A step: new tokens for several sequences, with one batch for all the layers."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, Self

import numpy as np

from ...backend_api.calls import HostInts
from ...backend_api.checks import cache as cache_checks
from ...backend_api.checks.attention import step_operands
from ...backend_api.checks.options import LAYOUTS, check_names
from ...backend_api.errors import ArgumentError
from ...backend_api.primitives import Array
from ..dispatch import BINDERS, Arguments, Bound, Dispatcher
from ..stand_ins import Stateful, refuse_while_tracing
from .draft import Draft
from .exits import Exit, NewExitEachTime, no_exit
from .ledger import LET_GO_AFTER, assign_at_once, let_go
from .reader import Queries, Reader
from .state import Cache, Update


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
    sequences, first, changes = draft.sequences(), 0, []
    for cache in draft.caches:
        rows = slice(first, first + len(cache.sequences))
        own, first = draft.counts[rows], rows.stop
        if any(own):
            is_ragged = own.count(own[0]) < len(own)
            last = Update(max(own), np.array(own, np.int64)) if is_ragged else None
            changes.append(cache.change(tuple(sequences[rows]), last))
    assign_at_once(*changes)


class Step(Stateful, Generic[Array]):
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
        self._stored: set[int] = set()
        self._windows_are_none: set[bool] = set()

        bounds = np.zeros(len(counts) + 1, np.int64)
        counts.cumsum(out=bounds[1:])
        self._tokens, self._queries = bounds.item(-1), Queries(caches[0].window_size, bounds)
        self.signature = self.pool.form, len(counts), self._tokens
        self._cu_seqlens = bounds.copy()
        shifts = draft.batch.next_positions - bounds[1:]
        self._positions = np.arange(self._tokens) + shifts.repeat(counts)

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
                if cache.sequences is not before:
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
        missing = sorted({*range(self.pool.num_layers)} - self._stored)
        with self.pool.lock:
            self._close(commits=kind is None and not missing)
            self.pool.tidy()
        if kind is None and missing:
            raise ArgumentError(
                f"the step ended without layer {', '.join(map(str, missing))}, so the caches are "
                "unchanged; call step.attention once for each layer"
            )

    def attention(
        self, q: Array, k: Array, v: Array, *, layer: int = 0, causal: bool = True, **options: Any
    ) -> Any:
        options["causal"], options["layer"] = causal, layer
        result = self.dispatcher.call("step.attention", (self, q, k, v, options))
        return (result[0], result[1]) if options.get("return_lse") else result[0]

    def attend(self, q: Any, k: Any, v: Any, options: dict[str, Any], *, reader: Reader) -> Any:
        """`attention`, once its signature has a `reader`."""
        pool, layer = self.pool, options["layer"]
        if type(layer) is not int or not 0 <= layer < pool.num_layers:
            layer = cache_checks.layer(layer, pool.num_layers)
        if "window" in options and self._queries.window_size is not None:
            self._refuse_mixed_windows(options["window"])
        try:
            result = self._store_and_read(reader, layer, q, k, v, options)
        except LET_GO_AFTER as error:
            let_go(error)
            raise
        self._stored.add(layer)
        return result

    def _store_and_read(
        self, reader: Reader, layer: int, q: Any, k: Any, v: Any, options: dict[str, Any]
    ) -> Any:
        pool = self.pool
        with pool.lock:
            draft: Draft | None = getattr(self._exit(), "draft", None)
            if draft is None:
                raise ArgumentError(
                    "the step is not open; call step.attention inside its with block"
                )
            if layer in self._stored:
                raise ArgumentError(
                    f"layer {layer} is stored already; a step takes each layer once"
                )
            planes, centers = draft.store(self.dispatcher, reader, layer, k, v)
            arguments = draft.batch, self._queries, q, planes, centers, options
            if not pool.is_in_host_memory:
                return pool.scheduled(planes, reader, *arguments)
        return reader(*arguments)

    def _refuse_mixed_windows(self, window: Any) -> None:
        """Beside another layer's window, None can only be meant as no window."""
        if len(self._windows_are_none | {window is None}) > 1:
            raise ArgumentError(
                "one layer gives a window and another window=None, but the cache's window_size "
                "drops old tokens from every layer; leave window_size out of create_cache, since "
                "only create_model_cache, which this release lacks, could drop them from some"
            )
        self._windows_are_none.add(window is None)


def _bind(dispatcher: Dispatcher, op: str, operands: Arguments, _: Arguments) -> Bound:
    step, q, k, v, given = operands
    options = {name: x for name, x in given.items() if name != "layer"}
    refused = [name for name in ("block_mask", "q_lengths") if options.get(name) is not None]
    check_names(op, options, without=(*LAYOUTS, *refused))
    form, tokens = step.signature[0], step.signature[2]
    sizes, dtype = step_operands(dispatcher.primitives, q, k, v, form.heads, tokens, form.dims)
    reader = Reader(dispatcher, "cache_attention", sizes, dtype, options)
    return Bound(partial(Step.attend, reader=reader))


BINDERS["step.attention"] = _bind
