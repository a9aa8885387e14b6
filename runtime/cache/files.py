"""Saves and loads caches, a piece at a time. `file_format` says what a sound file holds."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ...backend_api.calls import HostInts
from ...backend_api.dtypes import HALVES, numpy_dtype
from ...backend_api.errors import ArgumentError
from ...backend_api.primitives import AllPrimitives
from .atomic_files import regular_file_mode, replace_file
from .contents import described, restored
from .file_format import FORMAT, PLANES, VERSION, Unreadable, layer_settings, name_in
from .file_reader import SavedCache
from .ledger import Lease
from .pool import PAGE_SIZE, Form, Pool, Slots, pages_for, slots_of
from .safetensors_io import Reader, Tensor, write
from .state import Cache


def _pieces(pool: Pool, spans: HostInts) -> Iterator[slice]:
    for first in range(0, len(spans), pool.pages_at_once):
        yield slice(first, first + pool.pages_at_once)


def _slots(pages: Lease, spans: HostInts, piece: slice) -> Slots:
    """Those within the spans of some of the pages. The pool must be locked."""
    within = np.arange(PAGE_SIZE)
    is_stored = (spans[piece, :1] <= within) & (within < spans[piece, 1:])
    return slots_of(pages.ids[piece])[is_stored.ravel()]


def _plane_pieces(
    pool: Pool, pages: Lease, spans: HostInts, layer: int, side: int
) -> Iterator[NDArray[Any]]:
    p = pool.p
    for piece in _pieces(pool, spans):
        with pool.lock:
            planes = pool.layer(layer)
            tokens = p.take(planes[side], p.from_numpy(_slots(pages, spans, piece)), 1)
            p.schedule(planes, (tokens,))
        yield p.to_numpy(tokens).swapaxes(0, 1)


def _write_to(file: BinaryIO, cache: Cache, metadata: dict[str, str] | None) -> None:
    pool = cache.pool
    with pool.lock:
        contents, ids = described(cache)
        pages = pool.lease(ids)  # They stay as they are, whatever now happens to the cache.
    spans, settings = contents.spans, contents.settings
    tensors = {name: Tensor(x.dtype.name, x.shape, [x]) for name, x in contents.tensors.items()}
    leading = int(np.diff(spans).sum()), pool.heads
    for layer in range(pool.num_layers):
        for side, (dim, dtype) in enumerate(pool.form.planes):
            pieces = _plane_pieces(pool, pages, spans, layer, side)
            tensors[name_in(layer, PLANES[side])] = Tensor(dtype, (*leading, dim), pieces)
    if metadata is not None:
        settings["metadata"] = metadata
    settings["layers"] = [layer_settings(pool.form, contents.window_size)] * pool.num_layers
    header = {"format": FORMAT, "version": str(VERSION), "settings": json.dumps(settings)}
    write(file, tensors, header)


def save(cache: Cache, path: Path, metadata: dict[str, str] | None) -> None:
    replace_file(path, partial(_write_to, cache=cache, metadata=metadata))


def load(p: AllPrimitives, path: Path, pool: Pool | None) -> Cache:
    regular_file_mode(path)
    with path.open("rb") as file:
        try:
            with safe_open(path, "numpy"):
                reader = Reader(file)
            saved = SavedCache(reader)
        except SafetensorError as error:
            raise ArgumentError(f"{path} is truncated, or no safetensors file: {error}") from error
        except Unreadable as error:
            raise ArgumentError(f"{path} {error}") from None
        return read_into(_pool_for(p, path, saved.contents.form, pool), saved)


def read_into(pool: Pool, saved: SavedCache) -> Cache:
    contents, tokens = saved.contents, range(0)
    spans = contents.spans
    most = len(contents.tensors["lengths"]) * pages_for(contents.settings["max_seq_len"])
    with pool.lock:
        pool.tidy()
        pages = pool.lease(pool.free_pages(len(spans), None if pool.capacity else most))
    for piece in _pieces(pool, spans):
        tokens = range(tokens.stop, tokens.stop + int(np.diff(spans[piece]).sum()))
        for layer in range(pool.num_layers):
            on_host = (
                saved.tokens(layer, side, tokens).astype(numpy_dtype(dtype), order="C")
                for side, (_, dtype) in enumerate(pool.form.planes)
            )
            planes = [*map(pool.p.from_numpy, on_host)]
            with pool.lock:
                pool.write(layer, _slots(pages, spans, piece), planes)
    with pool.lock:
        return restored(pool, contents, pages.ids)


def _pool_for(p: AllPrimitives, path: Path, form: Form, given: Pool | None) -> Pool:
    if form.dtype == "float64" and form.dtype not in p.dtypes:
        raise ArgumentError(f"{path} holds float64, which this backend lacks and would round")
    if form.dtype in HALVES and form.dtype not in p.dtypes:  # float32 holds every such value.
        form = form._replace(dtype="float32")
    if given is None:
        return Pool(p, form)
    for name, saved, own in (
        ("num_layers", form.num_layers, given.num_layers),
        ("num_heads", form.heads, given.heads),
        ("head_dim", form.dims[0], given.dims[0]),
        ("value_dim", form.dims[1], given.dims[1]),
        ("dtype", form.dtype, given.dtype),
        ("codec", form.codec, given.codec),
    ):
        if saved != own:
            raise ArgumentError(
                f"{path} has {name} {saved}, but pool_of has {own}; they must agree"
            )
    return given
