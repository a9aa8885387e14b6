"""Tile sizes and key splits.

The tables were chosen by offline compilation, for no spills. They have not been timed on a GPU.
"""

from collections.abc import Callable
from functools import wraps
from typing import Literal, NamedTuple, NoReturn, ParamSpec, TypeVar, cast

from ....backend_api.plan import key_splits
from ..device import Card, Launch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

DECODE_ROWS = 32
"""Up to this many rows of a KV head, the work is reading K and V."""
MOST_ROWS = 128
"""In any tile."""
MOST_SPLITS = 64
_LEAST_SPLIT_KEYS = 256
_PROGRAMS_A_PROCESSOR = 8
"""Decode wants several resident at once, and enough more that the last wave matters little."""


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # 128 lets two programs of 8 warps share a processor.
    overlaps: bool = False  # Only in "hopper lean". It holds two tiles of scores at once.
    chosen_for: object = None

    def launch(self, *grid: int) -> Launch:
        return Launch(grid, self.warps, self.stages, self.registers)


class Demand(NamedTuple):
    """All that the choice of tiles depends on."""

    card: Card
    itemsize: int
    width: int
    value_width: int
    rows: int  # in a KV head, as a power of two from 16 to 128
    dense_bytes: int  # a score, over masks and biases
    is_lean: bool  # No registers go on pointers, a softcap or ALiBi, so a tile can be larger.
    stored_itemsize: int  # of K and V
    is_packed: bool
    is_indexed: bool  # by key ranges, a block mask or dropout
    is_latent: bool = False
    has_mods: bool = False


Table = dict[int, Tiles]
"""By the wider of the two head sizes."""

TABLES: dict[str, Table] = {
    "hopper lean": {
        64: Tiles(128, 64, 8, 3, 128),  # Two programs share a processor, and so overlap anyway.
        128: Tiles(128, 64, 8, 3, None, True),
        256: Tiles(128, 64, 8, 2),
    },
    "hopper forward": {
        64: Tiles(128, 64, 8, 3, 128),
        128: Tiles(128, 64, 8, 3),
        256: Tiles(128, 32, 8, 2),
    },
    "hopper fp8": {
        64: Tiles(128, 64, 8, 3, 128),
        128: Tiles(128, 128, 8, 3),
        256: Tiles(64, 64, 8, 2),
    },
    "hopper dq": {64: Tiles(64, 64, 4, 3), 128: Tiles(128, 64, 8, 3), 256: Tiles(64, 32, 8, 2)},
    "hopper dkv": {64: Tiles(64, 64, 4, 3), 128: Tiles(64, 128, 8, 3), 256: Tiles(32, 64, 8, 2)},
    # Packed sequences are loaded through pointers, which take registers that TMA leaves free.
    "hopper packed dq": {
        64: Tiles(64, 64, 4, 3),
        128: Tiles(128, 32, 8, 3),
        256: Tiles(64, 32, 8, 2),
    },
    "hopper packed dkv": {
        64: Tiles(32, 64, 4, 3),
        128: Tiles(32, 128, 8, 3),
        256: Tiles(32, 64, 8, 2),
    },
    "ampere forward": {
        64: Tiles(128, 64, 8, 3),
        128: Tiles(128, 64, 8, 3),
        256: Tiles(64, 32, 8, 2),
    },
    "ampere dq": {64: Tiles(64, 64, 4, 3), 128: Tiles(64, 32, 4, 3), 256: Tiles(32, 32, 8, 2)},
    "ampere packed dq": {
        64: Tiles(64, 32, 4, 3),
        128: Tiles(64, 32, 4, 3),
        256: Tiles(32, 32, 8, 2),
    },
    "ampere dkv": {64: Tiles(32, 64, 4, 3), 128: Tiles(32, 64, 8, 3), 256: Tiles(32, 32, 8, 2)},
    # With 168 registers, three programs share a processor, as their shared memory allows.
    "decode": {
        64: Tiles(16, 128, 4, 3, 168),
        128: Tiles(16, 64, 4, 3, 168),
        256: Tiles(16, 64, 4, 3),
    },
    # A latent's K is its V too, and the sums of 64 such rows would spill.
    "latent": {256: Tiles(16, 64, 4, 3), 512: Tiles(16, 64, 8, 2)},
    "wide latent": {512: Tiles(32, 32, 8, 3)},
    "float32 latent": {512: Tiles(16, 16, 8, 2)},
    "jvp": {64: Tiles(64, 32, 4, 3), 128: Tiles(128, 32, 8, 2), 256: Tiles(32, 32, 8, 1)},
    "float32": {32: Tiles(64, 64, 8, 2), 64: Tiles(64, 32, 8, 2), 256: Tiles(32, 32, 8, 2)},
}


def _in_table(table: str, demand: Demand) -> Tiles:
    widest = max(demand.width, demand.value_width)
    return next(tiles for width, tiles in TABLES[table].items() if widest <= width)


def _first_choice(table: str, demand: Demand) -> Tiles:
    if demand.itemsize == 4:
        table = "float32"
    elif table not in TABLES:
        family = "hopper" if demand.card.capability == 90 else "ampere"
        special = f"{family} packed {table}"
        needs_registers = demand.is_packed or demand.is_indexed
        table = special if needs_registers and special in TABLES else f"{family} {table}"
    tiles = _in_table(table, demand)
    if demand.has_mods:  # A mod holds several values for each score at once.
        return tiles._replace(keys=min(tiles.keys, 32), registers=None)
    if demand.dense_bytes or demand.is_indexed:
        return tiles._replace(keys=min(tiles.keys, 64), registers=None)
    return tiles


_chosen: dict[object, Tiles] = {}
"""Only a compiled kernel knows its shared memory, so some are later shrunk."""
shrunk: list[Tiles] = []


class _Shrunk(Exception):
    pass


def shrink(tiles: Tiles, error: Exception) -> NoReturn:
    """These tiles' kernel doesn't fit the card. Start the op again, if there are smaller ones."""
    chosen = _chosen[tiles.chosen_for]
    _, demand = cast(tuple[str, Demand], tiles.chosen_for)
    if chosen.stages > 2:
        smaller = chosen._replace(stages=2)
    elif chosen.keys > max(32 if demand.itemsize == 1 else 16, chosen.rows // 2):
        smaller = chosen._replace(keys=chosen.keys // 2)
    elif chosen.rows > 16:
        smaller = chosen._replace(rows=chosen.rows // 2, warps=4)
    elif chosen.stages > 1:
        smaller = chosen._replace(stages=1)
    else:
        raise error
    _chosen[tiles.chosen_for] = smaller
    shrunk.append(smaller._replace(chosen_for=None))
    raise _Shrunk


def fitting(op: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For an op that changes nothing but its own results, and so can start again."""

    @wraps(op)
    def run(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
        while True:
            try:
                return op(*args, **options)
            except _Shrunk:
                pass

    return run


def _forward_choice(demand: Demand) -> Tiles:
    if demand.is_latent:
        table = "wide latent" if demand.rows > DECODE_ROWS else "latent"
        return _in_table("float32 latent" if demand.itemsize == 4 else table, demand)
    if demand.rows <= DECODE_ROWS and demand.itemsize > 1:
        return _first_choice("decode", demand)._replace(rows=demand.rows)
    table = "forward"
    if demand.card.capability == 90 and demand.is_lean:
        table = "fp8" if demand.itemsize == 1 else "lean"
    tiles = _first_choice(table, demand)
    if demand.rows <= 64 < tiles.rows:
        return tiles._replace(rows=64, keys=min(tiles.keys, 64), warps=4, registers=None)
    return tiles


def tiles_for(kernel: Literal["forward", "dq", "dkv", "jvp"], demand: Demand) -> Tiles:
    key = kernel, demand
    if key not in _chosen:
        tiles = _forward_choice(demand) if kernel == "forward" else _first_choice(kernel, demand)
        _chosen[key] = tiles._replace(chosen_for=key)
    return _chosen[key]


def forget_choices() -> None:
    _chosen.clear()
    shrunk.clear()


def wanted_programs(card: Card, programs: int, rows: int) -> int:
    """How many programs splitting the keys should come to, or 0 if `programs` are enough."""
    if rows <= DECODE_ROWS:
        return card.processors * _PROGRAMS_A_PROCESSOR
    # Big tiles fill a processor each, and their partial results are big too.
    return 0 if 2 * programs > card.processors else card.processors


def splits(card: Card, programs: int, keys: int, rows: int) -> int:
    """Into how many parts to cut the keys, when `programs` alone would leave the card idle."""
    wanted = wanted_programs(card, programs, rows)
    return key_splits(keys, programs, wanted, _LEAST_SPLIT_KEYS, MOST_SPLITS)
