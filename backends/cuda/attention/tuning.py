"""Tile sizes and key splits.

The tables were chosen by offline compilation, for no spills. They have not been timed on a GPU.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from ....backend_api.plan import key_splits
from ..device import Card, Launch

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
    converts: bool  # Pages are converted before the tensor cores see them.
    is_packed: bool

    @property
    def token_bytes(self) -> int:
        return (self.width + self.value_width) * self.itemsize


Table = dict[int, Tiles]
"""By the wider of the two head sizes."""

TABLES: dict[str, Table] = {
    "hopper lean": {
        64: Tiles(128, 64, 8, 3, 128),
        128: Tiles(128, 128, 8, 3),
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
    "decode": {64: Tiles(16, 128, 4, 3), 128: Tiles(16, 64, 4, 3), 256: Tiles(16, 64, 4, 3)},
    "jvp": {64: Tiles(64, 64, 4, 2), 128: Tiles(128, 32, 8, 2), 256: Tiles(32, 32, 8, 1)},
    "float32": {32: Tiles(64, 64, 8, 2), 64: Tiles(64, 32, 8, 2), 256: Tiles(32, 32, 8, 2)},
}


def _first_choice(table: str, demand: Demand) -> Tiles:
    if demand.itemsize == 4:
        table = "float32"
    elif table not in TABLES:
        family = "hopper" if demand.card.capability == 90 else "ampere"
        is_special = demand.is_packed and f"{family} packed {table}" in TABLES
        table = f"{family} packed {table}" if is_special else f"{family} {table}"
    widest = max(demand.width, demand.value_width)
    tiles = next(tiles for width, tiles in TABLES[table].items() if widest <= width)
    if demand.dense_bytes:
        return tiles._replace(keys=min(tiles.keys, 64), registers=None)
    return tiles


def _fitted(tiles: Tiles, demand: Demand, own_bytes: Callable[[Tiles], int]) -> Tiles:
    """Shrunk until a bound on its shared memory fits the card. Triton checks only at launch."""
    least_keys = 32 if demand.itemsize == 1 else 16

    def needed(tiles: Tiles) -> int:
        scores = tiles.rows * tiles.keys
        is_staged = demand.dense_bytes or demand.itemsize == 4 or tiles.rows < 16 * tiles.warps
        scratch = scores * (tiles.stages * demand.dense_bytes + (8 if is_staged else 0))
        return own_bytes(tiles) + scratch + 2048

    while needed(tiles) > demand.card.shared_bytes:
        if tiles.stages > 2:
            tiles = tiles._replace(stages=2)
        elif tiles.keys > max(least_keys, tiles.rows // 2):
            tiles = tiles._replace(keys=tiles.keys // 2)
        elif tiles.rows > 16:
            tiles = tiles._replace(rows=tiles.rows // 2, warps=4)
        else:
            return tiles._replace(stages=1)
    return tiles


@functools.cache
def forward(demand: Demand) -> Tiles:
    if demand.rows <= DECODE_ROWS and demand.itemsize > 1:
        table = "decode"
    elif demand.card.capability == 90 and demand.is_lean:
        table = "fp8" if demand.itemsize == 1 else "lean"
    else:
        table = "forward"
    tiles = _first_choice(table, demand)
    if table == "decode":
        tiles = tiles._replace(rows=demand.rows)
    elif demand.rows <= 64 < tiles.rows:
        tiles = tiles._replace(rows=64, keys=min(tiles.keys, 64), warps=4, registers=None)

    def own_bytes(tiles: Tiles) -> int:
        streamed = (tiles.stages + demand.converts) * tiles.keys * demand.token_bytes
        looping = tiles.rows * demand.width * demand.itemsize + streamed
        return max(looping, tiles.rows * demand.value_width * 4)

    return _fitted(tiles, demand, own_bytes)


@functools.cache
def backward_rows(demand: Demand) -> Tiles:
    return _fitted(
        _first_choice("dq", demand),
        demand,
        lambda tiles: (tiles.rows + (tiles.stages + 1) * tiles.keys) * demand.token_bytes,
    )


@functools.cache
def backward_keys(demand: Demand) -> Tiles:
    return _fitted(
        _first_choice("dkv", demand),
        demand,
        lambda tiles: (tiles.keys + (tiles.stages + 1) * tiles.rows) * demand.token_bytes,
    )


@functools.cache
def jvp(demand: Demand) -> Tiles:
    def own_bytes(tiles: Tiles) -> int:
        resident = tiles.rows * demand.width * demand.itemsize
        return 2 * (resident + tiles.stages * tiles.keys * demand.token_bytes)

    return _fitted(_first_choice("jvp", demand), demand, own_bytes)


def splits(card: Card, programs: int, keys: int, rows: int) -> int:
    """Into how many parts to cut the keys, when `programs` alone would leave the card idle."""
    if rows > DECODE_ROWS and 2 * programs > card.processors:
        return 1  # Big tiles fill a processor each, and their partial results are big too.
    wanted = card.processors * (_PROGRAMS_A_PROCESSOR if rows <= DECODE_ROWS else 1)
    return key_splits(keys, programs, wanted, _LEAST_SPLIT_KEYS, MOST_SPLITS)
