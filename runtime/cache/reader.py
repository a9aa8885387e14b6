"""Attention over a pool's pages: checked once for a signature, and bound once for a batch."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

from ...backend_api.calls import AttentionCall, AttentionSizes, Codes, HostInts
from ...backend_api.checks.attention import builder, checked_options
from ...backend_api.errors import ArgumentError
from ...backend_api.layers import KVLayer, LatentLayer, Layer, TokenLayer
from ..binders import MAX_TABLES, contents, table_names
from ..dispatch import Dispatcher
from . import groups
from .batch import Batch
from .centers import Centers
from .copies import Copies
from .four_bits import FourBits
from .rotation import Rotations, rotate_on

ATTENDED = KVLayer, LatentLayer
HOLDING_TOKENS = *ATTENDED, TokenLayer
_MAX_LAUNCHES = 4 * MAX_TABLES


class Queries(NamedTuple):
    """What a cache or a step knows of the queries that it is given."""

    window_size: int | None
    bounds: HostInts | None = None
    """A step's `cu_seqlens`."""
    lengths: HostInts | None = None
    """The default of `q_lengths`."""


_Runs = dict[Hashable, Any]


class _Group(NamedTuple):
    sequences: range
    batch: Batch
    placement: dict[str, Any]
    runs: _Runs


class _Launch(NamedTuple):
    build: Callable[..., AttentionCall]
    runs: _Runs
    """What is bound for layers without key centers, and for those with."""
    groups: list[_Group] | None


class Reader:
    """Runs `cache_attention` or `attention_mass` for one signature and one kind of layer."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        op: str,
        record: Layer,
        sizes: AttentionSizes,
        dtype: str,
        options: dict[str, Any],
    ) -> None:
        self._dispatcher, self._op, self._sizes, self._dtype = dispatcher, op, sizes, dtype
        self._table_names, self.queries = table_names(options), sizes.queries
        self._is_latent = isinstance(record, LatentLayer)
        if self._is_latent and options.get("scale") is None:
            raise ArgumentError(
                "scale is missing; a LatentLayer's keys are wider than the model's, so give the "
                "model's own scale"
            )

    def __call__(
        self,
        batch: Batch,
        layer: int,
        queries: Queries,
        q: Any,
        planes: list[Any],
        centers: list[Centers | None],
        copies: Copies | None,
        options: dict[str, Any],
    ) -> Any:
        """`planes`, `centers` and `copies` are the `layer`'s. It gives a kernel's results."""
        key: Hashable = self
        if self._table_names:
            tables = contents(batch.section.p, options, self._table_names)
            key = tables and (self, tables)
        k, v, codes = batch.section.keys_and_values(layer, planes)
        v = v if self._op == "cache_attention" else None
        if (launch := batch.launches.get(key)) is None:
            launch = self._launch(batch, queries, q, k, v, options)
            if key is not None:
                if len(batch.launches) >= _MAX_LAUNCHES:
                    batch.launches.clear()
                batch.launches[key] = launch
        call = launch.build(q, k, v, options)
        turns = batch.section.rotations[layer]
        if launch.groups is None:
            return self._run(launch.runs, batch, call, codes, centers, turns, copies)
        p, results = batch.section.p, []
        for sequences, part, placement, runs in launch.groups:
            own = groups.call_of_group(p, call, sequences, part.longest)._replace(**placement)
            its_centers, its_copies = (
                centers[sequences.start : sequences.stop],
                copies and copies.part(sequences),
            )
            results.append(self._run(runs, part, own, codes, its_centers, turns, its_copies))
        return groups.joined_results(p, call, results)

    def _run(
        self,
        runs: _Runs,
        batch: Batch,
        call: AttentionCall,
        codes: Codes | None,
        centers: list[Centers | None],
        turns: Rotations | None,
        copies: Copies | None,
    ) -> Any:
        if codes is not None:
            # Beside copies, which keep their centers, even a lone center no longer cancels.
            seen = call._replace(return_lse=True) if copies and any(centers) else call
            turn = partial(turns.turned, 0, rotate=rotate_on(self._dispatcher)) if turns else None
            call = call._replace(codes=codes, key_centers=batch.key_centers(centers, seen, turn))
        if turns is not None:
            if (attend := runs.get(key := ("int4", copies and copies.generation))) is None:
                attend = runs[key] = FourBits(self._dispatcher, self._op, batch, call, copies)
            return attend(call, turns, copies)
        has_centers = call.key_centers is not None
        if (run := runs.get(has_centers)) is None:
            run = runs[has_centers] = self._dispatcher.route(self._op, call)
        return run(call)

    def _placement(self, batch: Batch, call: AttentionCall) -> dict[str, Any]:
        fields = batch.placement(call)
        if self._dispatcher.invariant is not None and not any(batch.section.codecs):
            fields = batch.from_page_starts(call, fields) or self._dispatcher.refuse_as_variant(
                self._op, "it counts or skips keys of a window that has dropped part of a page"
            )
        if self._is_latent:
            fields["pages"] = fields["pages"]._replace(v_is_in_k=True)
        return fields

    def _launch(
        self, batch: Batch, queries: Queries, q: Any, k: Any, v: Any, given: dict[str, Any]
    ) -> _Launch:
        p, (window_size, bounds, lengths) = batch.section.p, queries
        window_size = batch.section.window_size or window_size
        options = {name: x for name, x in given.items() if name != "layer"}
        sizes = self._sizes._replace(keys=batch.longest)
        call = checked_options(p, sizes, self._dtype, options, len(batch.sequences))
        fields = {"q": q, "k": k, "v": v, "cu_seqlens_q": bounds}
        if call.q_lengths is None:
            fields["q_lengths"] = lengths
        if window_size is not None and options.get("window") is None:
            fields["window"] = window_size - 1, None
        call = call._replace(**fields)
        if window_size is not None and call.key_indices is not None:
            raise ArgumentError(
                "key_indices counts a row's held keys, which a layer with window_size drops as it "
                "goes; use a layer with no window"
            )
        if window_size is not None:
            batch.refuse_dropped(call, window_size)

        if (
            v is None
            or not sizes.queries
            or not (cut := groups.groups_of(call, batch.table_widths()))
        ):
            if not sizes.queries and bounds is not None:  # No score is left for them to change.
                call, options = call._replace(mask=None, bias=None, extra_bias=None, mods=None), {}
            return _Launch(
                builder(p, call._replace(**self._placement(batch, call)), options), {}, None
            )
        each = []
        for sequences in cut:
            part = batch.part(sequences)
            own = groups.call_of_group(p, call, sequences, part.longest)
            each.append(_Group(sequences, part, self._placement(part, own), {}))
        return _Launch(builder(p, call, options), {}, each)
