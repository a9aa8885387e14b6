"""A step: new tokens for several sequences, with one round of bookkeeping for all the layers."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, NamedTuple, Self

import numpy as np

from ...backend_api.calls import AttentionCall, CacheWriteCall, HostInts
from ...backend_api.checks import cache as cache_checks
from ...backend_api.checks.attention import step_attention
from ...backend_api.checks.options import SETTINGS
from ...backend_api.errors import ArgumentError
from ...backend_api.primitives import AllPrimitives, Array
from ..dispatch import Dispatcher
from .appends import lengthened, new_slots
from .ledger import assign_at_once
from .new_keys import NewKeys
from .reads import Checked, with_default_window
from .state import Cache, Update
from .tables import PageTable, Tables, counts_held_keys, placed

Build = Callable[..., AttentionCall]
_CODES = AttentionCall._fields.index("codes")
_record = tuple.__new__  # From all the fields in order. `_replace` takes ten times as long.


class _Check(NamedTuple):
    """`step_attention` for one step's sizes. As one value, they are quick to look up."""

    sizes: tuple[int, ...]

    def __call__(self, p: AllPrimitives, q: Any, k: Any, v: Any, options: dict[str, Any]) -> Build:
        return step_attention(p, q, k, v, options, *self.sizes)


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


class _Draft:
    """The caches as they will be. Dropping it gives back the pages that it took."""

    def __init__(self, caches: list[Cache], counts: HostInts) -> None:
        self.caches, self.counts, self.pool = caches, counts, caches[0].pool
        self.window_size = caches[0].window_size
        self._before = [cache.sequences for cache in caches]
        for cache in caches:
            cache.begin_edit()
        self._sequences = lengthened(caches, counts.tolist(), "counts")
        keys = NewKeys(self.pool, self._sequences, counts.tolist()) if self.pool.codec else None
        self.new_keys = keys if keys and keys.may_have_centers else None
        self._lay_out()

    def _lay_out(self) -> None:
        self.tables = Tables(self.pool, tuple(self._sequences), PageTable())
        self.slots = new_slots(self.pool, self._sequences, self.counts.tolist())[None]
        self._placements: dict[object, dict[str, Any]] = {}
        self.layers_share: dict[Build, AttentionCall] = {}
        """For each signature whose options are all settings: its call, without any arrays."""

    def follow_compaction(self) -> None:
        if self.tables.compactions != self.pool.compactions:
            self._lay_out()

    def placement(self, call: AttentionCall) -> dict[str, Any]:
        """`Tables.placement`, worked out once for all the layers whose options agree on it."""
        given = [None if x is None else x.tobytes() for x in (call.q_offset, call.kv_lengths)]
        has_gaps = self.tables.has_gaps
        key = call.window, call.alibi_slopes is None, has_gaps and counts_held_keys(call), *given
        if key not in self._placements:
            self._placements[key] = self.tables.placement(call, self.counts, self.window_size)
        return self._placements[key]

    def refuse_changed_caches(self) -> None:
        for cache, before in zip(self.caches, self._before, strict=True):
            cache.begin_edit()
            if cache.sequences is not before:
                raise ArgumentError(
                    "a cache has changed since cache_step was called; call it in the with statement"
                )

    def commit(self) -> None:
        counts, first, changes = self.counts.tolist(), 0, []
        sequences = self.new_keys.sequences() if self.new_keys else self._sequences
        for cache in self.caches:
            rows = slice(first, first + len(cache.sequences))
            own, first = counts[rows], rows.stop
            if any(own):
                is_ragged = own.count(own[0]) < len(own)
                last = Update(max(own), self.counts[rows]) if is_ragged else None
                changes.append(cache.change(tuple(sequences[rows]), last))
        assign_at_once(*changes)


class _Block(partial[None]):
    """A step's `__exit__`, as a `with` statement holds it. The step is open while it has a draft.

    Ctrl-C can stop an `__exit__` before its first line. The statement then still drops this object,
    which is the draft's only owner, and so the step ends and gives its pages back.
    """

    draft: _Draft | None = None


class _ExitAsBlock:
    """Makes each look-up of a step's `__exit__` give a new `_Block`."""

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, step: "Step[Any] | None", owner: type | None = None) -> Callable[..., None]:
        if step is None:
            return self._method
        block = _Block(self._method, step)
        step._latest_exit = weakref.ref(block)
        return block


def _no_block() -> None:
    """Stands for a weak reference to one that is gone."""


class Step(Generic[Array]):
    """Implements `CacheStep`.

    New tokens go into slots that no cache holds yet, so a step that fails has nothing to undo.
    """

    def __init__(
        self, dispatcher: Dispatcher, checked: Checked, caches: list[Cache], counts: HostInts
    ) -> None:
        _refuse_strangers(caches)
        self._dispatcher, self._checked, self._pool = dispatcher, checked, caches[0].pool
        with self._pool.lock:
            self._pool.tidy()
            draft = _Draft(caches, counts)
            self._pool.tidy()
        self._unopened: _Draft | None = draft
        self._block: Callable[[], _Block | None] = _no_block
        self._latest_exit: Callable[[], _Block | None] = _no_block
        self._own_block = _Block(_no_block)
        """For a step that is entered by hand, or by an `ExitStack`."""
        self._stored: set[int] = set()

        self._bounds = np.concatenate([[0], counts.cumsum()])
        tokens, pool, tables = int(self._bounds[-1]), self._pool, draft.tables
        self._check = _Check((pool.heads, *pool.dims, len(counts), tokens, tables.longest))
        self.cu_seqlens = self._bounds.copy()
        shifts = tables.next_positions - self._bounds[1:]
        self.positions = np.arange(tokens) + shifts.repeat(counts)

    def __enter__(self) -> Self:
        if self._unopened is None:
            raise ArgumentError("this step has been entered before; call cache_step again")
        with self._pool.lock:
            self._unopened.refuse_changed_caches()
            # A with statement has looked up `__exit__` by now. No variable may hold its block.
            self._block = self._latest_exit if self._latest_exit() else weakref.ref(self._own_block)
            for cache in self._unopened.caches:
                cache.step_block = self._block
            self._block().draft, self._unopened = self._unopened, None  # type: ignore[union-attr]
        return self

    def _open_draft(self) -> _Draft | None:
        return getattr(self._block(), "draft", None)

    def _close(self, commits: bool) -> None:
        """The step often outlives its block, and must then keep no cache or page alive."""
        draft, self._unopened = self._open_draft(), None
        if draft is not None:
            self._block().draft = None  # type: ignore[union-attr]
            if commits:
                draft.commit()

    @_ExitAsBlock
    def __exit__(self, kind: type[BaseException] | None, /, *rest: Any) -> None:
        missing = [layer for layer in range(self._pool.num_layers) if layer not in self._stored]
        with self._pool.lock:
            self._close(commits=kind is None and not missing)
            self._pool.tidy()
        if kind is None and missing:
            raise ArgumentError(
                f"the step ended without layer {', '.join(map(str, missing))}, so the caches are "
                "unchanged; call step.attention once for each layer"
            )

    def attention(
        self, q: Array, k: Array, v: Array, *, layer: int = 0, causal: bool = True, **options: Any
    ) -> Any:
        """Store a layer's k `[1, H, T, D]` and v `[1, H, T, Dv]`; attend with q `[1, Hq, T, D]`.

        Each row's queries see its held and its new tokens. The result is `[1, Hq, T, Dv]`, and with
        `return_lse` also lse `[1, Hq, T]`. The options are those of `cache_attention`, but for
        `mask`, `bias` and `q_lengths`, and may differ by layer. A repeated layer raises
        `ArgumentError`.
        """
        pool, options["causal"] = self._pool, causal
        layer = cache_checks.layer(layer, pool.num_layers)
        if layer in self._stored and self._open_draft():
            raise ArgumentError(f"layer {layer} is stored already; a step takes each layer once")
        operands = q, k, v, options
        build = self._checked(self._check, operands)
        with pool.lock:
            call = self._stored_call(build, operands, layer)
            needs_lock = not pool.is_in_host_memory
            if needs_lock:
                out, lse = self._dispatcher.run("cache_attention", call)
                pool.p.schedule(pool.layer(layer), (out, lse) if call.return_lse else (out,))
        if not needs_lock:
            out, lse = self._dispatcher.run("cache_attention", call)
        self._stored.add(layer)
        return (out, lse) if call.return_lse else out

    def _placed_call(self, draft: _Draft, build: Build, operands: tuple[Any, ...]) -> AttentionCall:
        """The call, but for its q and what a layer of the pool holds."""
        options = operands[-1]
        call = with_default_window(build(*operands), draft.window_size, options)
        call = placed(call, draft.placement(call))
        call = call._replace(q=None, k=None, v=None, cu_seqlens_q=self._bounds)
        if all(x is None or name in SETTINGS for name, x in options.items()):
            draft.layers_share[build] = call
        return call

    def _stored_call(self, build: Build, operands: tuple[Any, ...], layer: int) -> AttentionCall:
        """Store k and v, and give the call that reads them from the pool."""
        draft, pool = self._open_draft(), self._pool
        if draft is None:
            raise ArgumentError("the step is not open; call step.attention inside its with block")
        planes, (q, k, v, _) = pool.layer(layer), operands
        draft.follow_compaction()
        call = draft.layers_share.get(build) or self._placed_call(draft, build, operands)
        if call.sizes.queries:
            write = CacheWriteCall(planes, k, v, pool.dtype, draft.slots, pool.codec)
            if draft.new_keys:
                arguments = layer, write
                write = self._dispatcher.execute("cache_step", draft.new_keys.centered, arguments)
            planes[:] = self._dispatcher.run("update_cache", write)
            pool.p.schedule(planes, ())
        fields = list(call)
        fields[:3] = q, planes[0], planes[1]
        if pool.codec:
            fields[_CODES] = pool.codes(layer)
        call = _record(AttentionCall, fields)
        if draft.new_keys and any(each := draft.new_keys.centers.get(layer, [])):
            call = call._replace(key_centers=draft.tables.key_centers(pool, each, call))
        return call
