"""The kernel of `update_cache`: one dispatch casts, quantises and stores both K and V."""

from collections.abc import Callable
from functools import lru_cache, partial

from ....backend_api.calls import CacheWriteCall
from ....backend_api.codes import LARGEST
from ..device.array import Array, layout_of
from ..dispatch.layout import Layout, packed
from ..dispatch.pieces import MEMORY_WORK, Limits, at_most, pieces
from ..dispatch.programs import Program, program_of
from ..layers.elementwise import with_rows_in_reach
from ..layers.rows import PASSES, row_dispatch, too_long

_PLANES = "k", "v", "k_scales", "v_scales"
_OPERANDS = "key", "value", *_PLANES


@lru_cache(maxsize=1024)
def _program(
    limits: Limits, dtype: str, codec: str | None, key: Layout, value: Layout, *planes: Layout
) -> Program:
    batch, heads, tokens, _ = key.shape
    slots = packed((batch, tokens), "int32").inserted(1, heads)
    operands = {
        "key": (key.inserted(0, 1), "_bhtd"),
        "value": (value.inserted(0, 1), "_bhtd"),
        "slots": (slots.inserted(0, 1), "_bht"),
    }
    for name, plane in zip(_PLANES, planes, strict=False):
        stored = plane._replace(dtype=codec or dtype) if name in _PLANES[:2] else plane
        operands[name] = stored.expanded((1, batch, *plane.shape)), "_bhsd"
    dims = key.shape[3], value.shape[3]
    constants: dict[str, bool | str] = {"CODED": codec is not None, "dtype": dtype}
    work_each = 2 * PASSES * MEMORY_WORK
    budget = at_most("bht", limits.work // (work_each * max(dims)))
    dispatches = (
        row_dispatch(
            limits,
            "cache_write",
            piece,
            piece.of("_bht"),
            max(dims),
            constants=constants,
            work_each=work_each,
            dims=dims,
            first_slot=piece.starts["s"],
            slot_count=piece.sizes["s"],
            largest=float(LARGEST[codec] if codec else 1),
        )
        for piece in pieces(limits, operands, "d", [budget])
    )
    return program_of(limits, dispatches)


def bind(call: CacheWriteCall) -> Callable[[CacheWriteCall], list[Array]] | str:
    if refusal := too_long(call.key, max(call.key.shape[3], call.value.shape[3])):
        return refusal
    device = call.key.device
    slots = device.table(call.slots)
    program_for = partial(_program, device.limits, call.dtype, call.codec)

    def run(call: CacheWriteCall) -> list[Array]:
        planes = call.planes
        arrays = with_rows_in_reach(call.key), with_rows_in_reach(call.value), *planes
        operands = dict(zip(_OPERANDS, arrays, strict=False), slots=slots)
        device.run(program_for(*map(layout_of, arrays)), operands)
        return planes

    return run
