"""Saves a cache, a piece at a time."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ...backend_api.calls import HostInts
from .atomic_files import replace_file
from .contents import described
from .file_format import FORMAT, VERSION, in_layer, layer_settings
from .ledger import Lease
from .pool import Pool
from .safetensors_io import Tensor, write
from .section import Section
from .state import Cache


def pieces(section: Section, pages: int) -> Iterator[slice]:
    for first in range(0, pages, section.pages_at_once):
        yield slice(first, first + section.pages_at_once)


def stored_slots(section: Section, spans: HostInts) -> NDArray[np.bool_]:
    """`[pages * page_size]`: which slots of some pages lie within their spans."""
    within = np.arange(section.page_size)
    is_stored: NDArray[np.bool_] = ((spans[:, :1] <= within) & (within < spans[:, 1:])).ravel()
    return is_stored


def _plane_pieces(
    pool: Pool, pages: Lease, spans: HostInts, layer: int, side: int
) -> Iterator[NDArray[Any]]:
    p, section = pool.p, pages.ledger
    for piece in pieces(section, len(spans)):
        with pool.lock:
            planes = section.layer(layer)
            slots = section.slots_of(pages.ids[piece])[stored_slots(section, spans[piece])]
            entries = p.take(planes[side], p.from_numpy(slots), section.axis)
            p.schedule(planes, (entries,))
        yield p.to_numpy(entries).swapaxes(0, section.axis)


def _write_to(file: BinaryIO, cache: Cache, metadata: dict[str, str] | None) -> None:
    pool = cache.pool
    with pool.lock:
        contents, ids = described(cache)
        # These pages stay as they are, whatever now happens to the cache.
        leases = [section.lease(own) for section, own in zip(pool.sections, ids, strict=True)]
    tensors = {name: Tensor(x.dtype.name, x.shape, [x]) for name, x in contents.tensors.items()}
    for number, (section, pages) in enumerate(zip(pool.sections, leases, strict=True)):
        spans = contents.section(number).spans()
        for own, (layer, planes) in enumerate(
            zip(section.numbers, section.plane_forms, strict=True)
        ):
            for side, plane in enumerate(planes):
                shape = int(np.diff(spans).sum()), *plane.before, *plane.after
                entries = _plane_pieces(pool, pages, spans, own, side)
                tensors[in_layer(layer, plane.name)] = Tensor(plane.dtype, shape, entries)
    settings = contents.settings
    if metadata is not None:
        settings["metadata"] = metadata
    settings["layers"] = [layer_settings(pool.form, layer) for layer in pool.form.layers]
    header = {"format": FORMAT, "version": str(VERSION), "settings": json.dumps(settings)}
    write(file, tensors, header)


def save(cache: Cache, path: Path, metadata: dict[str, str] | None) -> None:
    replace_file(path, partial(_write_to, cache=cache, metadata=metadata))
