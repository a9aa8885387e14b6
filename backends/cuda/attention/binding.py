"""What a bound kernel keeps from one call to the next."""

from collections.abc import Callable, Hashable
from typing import Any, cast

from ....backend_api.calls import AttentionCall
from ....backend_api.plan import AttentionPlan
from ..device import Device
from ..primitives import allows_tf32
from ..tables import Recent, Tables
from . import forward, sequences
from .schedule import PlanTables
from .tuning import fitting

Run = Callable[[Any], Any]
Prepared = tuple[PlanTables, forward.Attend]


def with_tables(device: Device, work: Callable[[PlanTables, Any], Any], call: Any) -> Run:
    """Keeps only the tables, and `work` prepares its launches for each call."""
    plan = AttentionPlan(getattr(call, "forward", call))
    latest = device.stream(), Tables(device, plan)

    def run(call: Any) -> Any:
        nonlocal latest
        stream, (their_stream, tables) = device.stream(), latest
        if stream != their_stream:
            latest = _, tables = stream, Tables(device, plan)
        return work(tables, call)

    return fitting(run)


def with_launches(device: Device, steps: Recent[Prepared], call: AttentionCall) -> Run:
    """For the forward pass, which keeps its launches too. A step takes those of an earlier one."""
    own = call.mask, call.bias, call.block_mask, call.seed, call.key_centers, call.mods
    if any(x is not None for x in own):  # These decide the kernel anew for each call.
        return with_tables(device, lambda tables, call: forward.prepared(tables, call)(call), call)
    plan = AttentionPlan(call)
    shape = _step_shape(call, plan) if call.pages and plan.is_packed else None
    may_use_tf32 = call.dtype == "float32" or call.k.dtype != call.q.dtype
    has_head_terms = call.sinks is not None or call.alibi_slopes is not None
    latest: tuple[Hashable, Any] = None, None

    def run(call: AttentionCall) -> forward.Results:
        nonlocal latest
        q, k, v = call[:3]
        layout = (
            device.stream(), q.stride(), k.stride(), v.stride(),
            q.data_ptr() % 16, k.data_ptr() % 16, v.data_ptr() % 16,
            may_use_tf32 and allows_tf32(), has_head_terms and _alignments(call),
        )  # fmt: skip
        known, prepared = latest
        if layout != known:
            prepared, results = shape and steps.get((shape, layout)), None
            if not prepared:
                prepared, results = _first_call(Tables(device, plan), call)
            if shape:
                steps.keep((shape, layout), prepared)
            latest = layout, prepared
            if results is not None:
                return results
        tables, attend = cast(tuple[Tables[Any], forward.Attend], prepared)
        with tables.lock:
            tables.refill(plan)
            return attend(call)

    return run


@fitting
def _first_call(tables: PlanTables, call: AttentionCall) -> tuple[Prepared, forward.Results]:
    """Only a launch shows that the tiles fit the card."""
    attend = forward.prepared(tables, call)
    return (tables, attend), attend(call)


def _alignments(call: AttentionCall) -> Hashable:
    return tuple(x is None or x.data_ptr() % 16 for x in (call.sinks, call.alibi_slopes))


def _step_shape(call: AttentionCall, plan: AttentionPlan) -> Hashable:
    """All that a step's launches depend on, but for how its arrays lie."""
    assert call.pages is not None
    per_head = (x is None or x.dtype for x in (call.sinks, call.alibi_slopes))
    widths = sequences.page_columns(plan, call.pages.size), sequences.position_columns(plan)
    return (
        call.sizes[:4], call.sizes[5:], plan.queries.tobytes(), widths, call.key_range is None,
        call.dtype, call.k.dtype, call.codes and call.codes.codec, *call.pages[2:], *per_head,
        call.key_indices is None or call.key_indices.shape[3],
        call.scale, call.softcap, call.return_lse, call.return_max, call.invariant,
        call.causal, call.window,  # Layers that differ in these would refill each other's tables.
    )  # fmt: skip
