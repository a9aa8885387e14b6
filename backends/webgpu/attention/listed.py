"""`key_indices`. One dispatch sorts each query's list, and the decode shaders then walk that."""

from functools import lru_cache

from ....backend_api.calls import AttentionCall
from ..device.array import Array
from ..dispatch.layout import Layout, packed
from ..dispatch.pieces import MAX_ITERATIONS, MEMORY_WORK, Limits, at_most, ceil_div, pieces
from ..dispatch.programs import THREADS, Program, dispatch, program_of
from ..layers.elementwise import with_rows_in_reach
from . import centers

_SPAN = 2**16
"""The keys that a workgroup's bitmap covers at once."""
_ITERATIONS_A_SPAN = 320
"""At most, beside those that read the list."""


def declines(call: AttentionCall) -> str | None:
    device, length = call.q.device, call.key_indices.shape[3]
    if call.mask is not None or call.bias is not None:
        return "takes no mask or bias beside key_indices"
    needed = 1 + (centers.STORAGE_BUFFERS if call.key_centers else 8)
    if device.storage_buffers < needed:
        return f"key_indices needs {needed} storage buffers, not {device.storage_buffers}"
    iterations = ceil_div(call.sizes.keys, _SPAN) * (length // THREADS + _ITERATIONS_A_SPAN)
    if not length or iterations > MAX_ITERATIONS or not device.limits.binds(4 * length):
        return f"can't sort lists of {length} among {call.sizes.keys} keys"
    return None


@lru_cache(maxsize=256)
def _program(limits: Limits, given: Layout, spans: int) -> Program:
    length = given.shape[3]
    work_each = (spans + 1) * (length + _SPAN // 32) * MEMORY_WORK
    layouts = {"given": given, "listed": packed(given.shape, "int32")}
    operands = {name: (x.inserted(0, 1), "_bhik") for name, x in layouts.items()}
    dispatches = (
        dispatch(
            limits,
            "sorted_keys",
            piece.operands,
            piece.count("bhi"),
            piece.count("bhi") * work_each,
            {"SPAN": _SPAN},
            shape=piece.of("_bhi"),
            length=length,
            spans=spans,
        )
        for piece in pieces(limits, operands, "k", [at_most("bhi", limits.work // work_each)])
    )
    return program_of(limits, dispatches)


def sorted_keys(indices: Array, keys: int) -> Array:
    """Like `indices`, with each line rising and no repeats. The rest of a line is past any key."""
    given, device = with_rows_in_reach(indices), indices.device
    listed = device.empty(given.shape, "int32")
    if listed.layout.size:
        program = _program(device.limits, given.layout, ceil_div(keys, _SPAN))
        device.run(program, {"given": given, "listed": listed})
    return listed
