"""Saves and loads caches, a piece at a time. `file_format` says what a sound file holds."""

import io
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
from ...fallback.expr import Expr
from ...fallback.quantization import dequantized, quantized
from . import centers
from .drafts import regular_file_mode, replace_file
from .file_format import FORMAT, PLANES, VERSION, Contents, Tensors, Unreadable, page_spans, read
from .ledger import Lease
from .pool import PAGE_SIZE, Pool, Slots, pages_for, slots_of
from .safetensors_io import Reader, Tensor, write
from .sequence import Sequence
from .state import Cache, Update


def _joined(parts: list[NDArray[Any]], dtype: type) -> NDArray[Any]:
    return np.concatenate([np.zeros(0, dtype), *parts])


def _pieces(pool: Pool, spans: HostInts) -> Iterator[slice]:
    for first in range(0, len(spans), pool.pages_at_once):
        yield slice(first, first + pool.pages_at_once)


def _slots(pages: Lease, spans: HostInts, piece: slice) -> Slots:
    """Those within the spans of some of the pages. The pool must be locked."""
    within = np.arange(PAGE_SIZE)
    is_stored = (spans[piece, :1] <= within) & (within < spans[piece, 1:])
    return slots_of(pages.ids[piece])[is_stored.ravel()]


def _plane_pieces(pool: Pool, pages: Lease, spans: HostInts, side: int) -> Iterator[NDArray[Any]]:
    p = pool.p
    for layer in range(pool.num_layers):
        for piece in _pieces(pool, spans):
            with pool.lock:
                planes = pool.layer(layer)
                tokens = p.take(planes[side], p.from_numpy(_slots(pages, spans, piece)), 1)
                p.schedule(planes, (tokens,))
            yield p.to_numpy(tokens).swapaxes(0, 1)


def _tensors(cache: Cache) -> dict[str, Tensor]:
    """They go on holding the cache's pages, whatever then happens to the cache."""
    pool, sequences, last = cache.pool, cache.sequences, cache.ragged_update
    ids = _joined([sequence.pages.ids for sequence in sequences], np.int32)
    # Numbered in order of first use, so that a file doesn't depend on where its pages lay.
    number_of = {page: number for number, page in enumerate(dict.fromkeys(ids.tolist()))}
    table = np.array([number_of[page] for page in ids.tolist()], np.int64)
    starts = np.array([sequence.start for sequence in sequences], np.int64)
    spans = page_spans(table, starts, cache.lengths)
    small: Tensors = {
        "page_table": table,
        "starts": starts,
        "positions": _joined([sequence.positions for sequence in sequences], np.int64),
        "entropy": _joined([sequence.entropy for sequence in sequences], np.float32),
        "lengths": cache.lengths,
        "next_positions": cache.next_positions,
        "window_floors": np.array([sequence.window_floor for sequence in sequences], np.int64),
        "next_entropy": np.array([sequence.next_entropy for sequence in sequences], np.float32),
        "last_lengths": last.lengths if last else np.zeros(len(sequences), np.int64),
    }
    if any(pool.key_center(layer) is not None for layer in range(pool.num_layers)):
        each = (centers.host_center(pool, layer)[:, 0] for layer in range(pool.num_layers))
        small["key_centers"] = np.stack([*each])
    tensors = {name: Tensor(x.dtype.name, x.shape, [x]) for name, x in small.items()}
    pages, tokens = pool.lease(np.array([*number_of], np.int32)), int(np.diff(spans).sum())
    for side, (dim, dtype) in enumerate(pool.formats):
        shape = pool.num_layers, tokens, pool.heads, dim
        tensors[PLANES[side]] = Tensor(dtype, shape, _plane_pieces(pool, pages, spans, side))
    return tensors


def write_to(file: BinaryIO, cache: Cache, metadata: dict[str, str]) -> None:
    pool = cache.pool
    with pool.lock:
        tensors = _tensors(cache)
        settings = {
            "dtype": pool.dtype,
            "codec": pool.codec,
            "max_seq_len": cache.max_seq_len,
            "window_size": cache.window_size,
            "last_tokens": cache.ragged_update.tokens if cache.ragged_update else None,
            "has_entropy": cache.was_given_entropy,
            "metadata": metadata,
        }
        header = {"format": FORMAT, "version": str(VERSION), "settings": json.dumps(settings)}
        if any(keys is not None for keys in pool.first_keys):  # A clone could change a center.
            write(file, tensors, header)
            return
    write(file, tensors, header)


def save(cache: Cache, path: Path, metadata: dict[str, str]) -> None:
    replace_file(path, partial(write_to, cache=cache, metadata=metadata))


def load(p: AllPrimitives, path: Path, pool: Pool | None) -> Cache:
    regular_file_mode(path)
    with path.open("rb") as file:
        try:
            with safe_open(path, "numpy"):
                reader = Reader(file)
            contents = read(reader, has_float64="float64" in p.dtypes)
        except SafetensorError as error:
            raise ArgumentError(f"{path} is truncated, or no safetensors file: {error}") from error
        except Unreadable as error:
            raise ArgumentError(f"{path} {error}") from None
        return _read_into(_pool_for(p, path, contents, pool), reader, contents)


def from_bytes(pool: Pool, data: bytes) -> Cache:
    """Of a file that `write_to` wrote from a pool of the same form."""
    reader = Reader(io.BytesIO(data))
    return _read_into(pool, reader, read(reader, has_float64=True))


def _read_into(pool: Pool, reader: Reader, contents: Contents) -> Cache:
    most = len(contents.tensors["lengths"]) * pages_for(contents.settings["max_seq_len"])
    with pool.lock:
        pool.tidy()
        free = pool.free_pages(len(contents.spans), None if pool.capacity else most)
        _adopt_centers(pool, contents)
        pages = pool.lease(free)
    _fill(pool, pages, reader, contents)
    with pool.lock:
        return _restored(pool, pages, contents)


def _saved_center(contents: Contents, layer: int) -> NDArray[np.float32]:
    """`[H, 1, D]`."""
    if "key_centers" not in contents.tensors:
        return np.zeros((contents.heads, 1, contents.dims[0]), np.float32)
    center: NDArray[np.float32] = contents.tensors["key_centers"][layer, :, None]
    return center


def _adopt_centers(pool: Pool, contents: Contents) -> None:
    """A pool that has yet to settle on a center takes the file's."""
    later_keys = np.count_nonzero(contents.tensors["positions"])
    for layer in range(pool.num_layers):
        if pool.first_keys[layer] is not None and len(contents.spans):
            centers.replace_center(pool, layer, _saved_center(contents, layer))
            if later_keys >= centers.ENOUGH_KEYS:
                pool.first_keys[layer] = None


def _recentered(pool: Pool, layer: int, planes: list[Any], saved: NDArray[Any]) -> list[Any]:
    """A pool whose center isn't the `saved` one has to quantise the keys again."""
    p, shift = pool.p, saved - centers.host_center(pool, layer)
    if pool.codec is None or not shift.any():
        return planes
    keys = dequantized(Expr(p, planes[0]), Expr(p, planes[2]), pool.codec)
    codes, scales = quantized(keys + Expr(p, p.from_numpy(shift)), pool.codec)
    return [codes.data, planes[1], scales.data, planes[3]]


def _pool_for(p: AllPrimitives, path: Path, contents: Contents, given: Pool | None) -> Pool:
    dtype, codec = contents.settings["dtype"], contents.settings["codec"]
    if dtype in HALVES and dtype not in p.dtypes:  # float32 holds every such value.
        dtype = "float32"
    if given is None:
        return Pool(p, contents.heads, contents.dims, dtype, codec, contents.num_layers)
    for name, saved, own in (
        ("num_layers", contents.num_layers, given.num_layers),
        ("num_heads", contents.heads, given.heads),
        ("head_dim", contents.dims[0], given.dims[0]),
        ("value_dim", contents.dims[1], given.dims[1]),
        ("dtype", dtype, given.dtype),
        ("codec", codec, given.codec),
    ):
        if saved != own:
            raise ArgumentError(
                f"{path} has {name} {saved}, but pool_of has {own}; they must agree"
            )
    return given


def _stored(reader: Reader, contents: Contents, side: int, layer: int, tokens: range) -> Any:
    """Some of the stored tokens of one plane, `[H, len(tokens), D]`."""
    name, heads = PLANES[side], contents.heads
    shape = reader.layout[name][1]
    total, dim = shape[1], shape[-1]
    if contents.version == 1:
        firsts = ((head * total + tokens.start) * dim for head in range(heads))
        return np.stack([reader.elements(name, first, (len(tokens), dim)) for first in firsts])
    first = (layer * total + tokens.start) * heads * dim
    return reader.elements(name, first, (len(tokens), heads, dim)).swapaxes(0, 1)


def _fill(pool: Pool, pages: Lease, reader: Reader, contents: Contents) -> None:
    spans, tokens = contents.spans, range(0)
    for piece in _pieces(pool, spans):
        tokens = range(tokens.stop, tokens.stop + int(np.diff(spans[piece]).sum()))
        for layer in range(pool.num_layers):
            planes = [
                _stored(reader, contents, side, layer, tokens).astype(numpy_dtype(dtype), order="C")
                for side, (_, dtype) in enumerate(pool.formats)
            ]
            planes = [*map(pool.p.from_numpy, planes)]
            with pool.lock:
                planes = _recentered(pool, layer, planes, _saved_center(contents, layer))
                pool.write(layer, _slots(pages, spans, piece), planes)


def _restored(pool: Pool, pages: Lease, contents: Contents) -> Cache:
    tensors, settings = contents.tensors, contents.settings
    sequences, first_page, first_token = [], 0, 0
    for index, length in enumerate(tensors["lengths"].tolist()):
        start = int(tensors["starts"][index])
        own_pages = slice(first_page, first_page + pages_for(start + length))
        own = slice(first_token, first_token + length)
        first_page, first_token = own_pages.stop, own.stop
        sequence = Sequence(
            pool.lease(pages.ids[tensors["page_table"][own_pages]]),
            next_position=int(tensors["next_positions"][index]),
            window_floor=int(tensors["window_floors"][index]),
            next_entropy=float(tensors["next_entropy"][index]),
        )
        entropy = tensors["entropy"][own] if settings["has_entropy"] else None
        sequences.append(
            sequence.holding(sequence.pages, start, tensors["positions"][own], entropy)
        )
    tokens = settings["last_tokens"]
    return Cache(
        pool,
        tuple(sequences),
        settings["max_seq_len"],
        settings["window_size"],
        None if tokens is None else Update(tokens, tensors["last_lengths"]),
        settings["has_entropy"],
        settings.get("metadata", {}),
    )
