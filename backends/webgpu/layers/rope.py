"""Rotary positions. The kernel works in whole-number fractions of a turn, so no angle is coarse."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from ....backend_api.calls import RopeCall
from ....backend_api.primitives import Shape
from ....fallback.rope import rope_frequencies
from ..device.array import Array, Owner
from ..dispatch.layout import Layout, packed
from ..dispatch.pieces import MEMORY_WORK, Limits, at_most, ceil_div, pieces
from ..dispatch.programs import Program, dispatch_per_element, program_of
from .elementwise import copy_into, with_rows_in_reach


@lru_cache(maxsize=64)
def _turns(device: Owner, base: float, pairs: int) -> Array:
    """Each pair's frequency in turns a position, as a view of the high words of 64-bit pairs."""
    turns = rope_frequencies(base, pairs) / (2 * np.pi) % 1
    low, high = np.modf(turns * 2**32)
    words = device.upload(np.stack([high, low * 2**32], 1).astype(np.uint32), "int32")
    return words.view(Layout((pairs,), (2,), 0, "int32"))


@lru_cache(maxsize=1024)
def _program(
    limits: Limits, x: Layout, positions: Shape, frequencies: Layout, interleaved: bool
) -> Program:
    batch, heads, tokens, _ = x.shape
    (pairs,) = frequencies.shape
    if not x.size or not pairs:
        return ()

    def paired(z: Layout) -> Layout:
        z = z.sliced(3, range(2 * pairs))
        return z.divided(3, pairs) if interleaved else z.divided(3, 2).with_last(3)

    is_given = frequencies.dtype != "int32"
    frequencies = frequencies.expanded((batch, heads, tokens, pairs))
    if not is_given:
        frequencies = frequencies._replace(
            shape=(*frequencies.shape, 2), strides=(*frequencies.strides, 1)
        )
    operands = {
        "y": (paired(packed(x.shape, x.dtype)), "bhtpm"),
        "x": (paired(x), "bhtpm"),
        "positions": (
            packed(positions, "int32").expanded((batch, tokens)).inserted(1, heads),
            "bht",
        ),
        "frequencies": (frequencies, "bhtp" if is_given else "bhtpm"),
    }
    work_each, constants = 4 * MEMORY_WORK, {"GIVEN_FREQUENCIES": is_given}
    dispatches = (
        dispatch_per_element(
            limits,
            "rope",
            piece,
            (*piece.of("bht"), ceil_div(piece.sizes["p"], 4)),
            work_each * min(piece.sizes["p"], 4),
            constants,
            pairs=piece.sizes["p"],
        )
        for piece in pieces(
            limits, operands, "m", [at_most("bhtp", limits.work // (2 * work_each))]
        )
    )
    return program_of(limits, dispatches)


def bind(call: RopeCall) -> Callable[[RopeCall], Array]:
    device, (shape, _, _, dtype) = call.x.device, call.x.layout
    rest = range(shape[3] if call.rotary_dim is None else call.rotary_dim, shape[3])
    turns = _turns(device, call.base, rest.start // 2) if call.inv_freq is None else None
    positions, rows = device.table(call.positions.astype(np.int32)), call.positions.shape

    def run(call: RopeCall) -> Array:
        x, frequencies = with_rows_in_reach(call.x), call.inv_freq if turns is None else turns
        y: Array = device.empty(shape, dtype)
        program = _program(device.limits, x.layout, rows, frequencies.layout, call.interleaved)
        device.run(program, {"x": x, "positions": positions, "frequencies": frequencies, "y": y})
        if rest:
            copy_into(y, y.layout.sliced(3, rest), x.view(x.layout.sliced(3, rest)))
        return y

    return run
