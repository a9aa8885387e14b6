"""The kernel of `update_cache`: one dispatch for K and one for V cast, quantise and store."""

from functools import lru_cache

from ....backend_api.calls import CacheWriteCall
from ....backend_api.codes import LARGEST
from ..device.array import Array, layout_of
from ..dispatch.layout import Layout, packed
from ..dispatch.steps import MEMORY_WORK, Limits, Operands, Steps, at_most, pieces
from ..layers.elementwise import with_rows_in_reach
from ..layers.rows import PASSES, row_step, too_long


def declines(call: CacheWriteCall) -> str | None:
    return too_long(call.key, max(call.key.shape[3], call.value.shape[3]))


@lru_cache(maxsize=1024)
def _steps(
    limits: Limits, x: Layout, plane: Layout, scales: Layout | None, dtype: str, codec: str | None
) -> Steps:
    batch, heads, tokens, dim = x.shape
    slots = packed((batch, tokens), "int32").inserted(1, heads)
    plane = plane._replace(dtype=codec or dtype)
    operands: Operands = {
        "x": (x.inserted(0, 1), "_bhtd"),
        "slots": (slots.inserted(0, 1), "_bht"),
        "plane": (plane.expanded((1, batch, *plane.shape)), "_bhsd"),
        "scales": (scales and scales.expanded((1, batch, *scales.shape)), "_bhsd"),
    }
    constants: dict[str, bool | str] = {"CODED": codec is not None, "dtype": dtype}
    budget = at_most("bht", limits.work // (PASSES * MEMORY_WORK * dim))
    return tuple(
        row_step(
            limits,
            "cache_write",
            piece,
            piece.of("_bht"),
            dim,
            constants=constants,
            first_slot=piece.starts["s"],
            slot_count=piece.sizes["s"],
            largest=float(LARGEST[codec] if codec else 1),
        )
        for piece in pieces(limits, operands, "d", [budget])
    )


def update_cache(call: CacheWriteCall) -> list[Array]:
    slots = call.key.device.table(call.slots)
    for side, tokens in enumerate((call.key, call.value)):
        x, plane = with_rows_in_reach(tokens), call.planes[side]
        scales = call.planes[2 + side] if call.codec else None
        layouts = x.layout, plane.layout, layout_of(scales)
        steps = _steps(x.device.limits, *layouts, call.dtype, call.codec)
        x.device.run(steps, x=x, slots=slots, plane=plane, scales=scales)
    return call.planes
