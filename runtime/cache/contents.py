"""Turns a cache into plain values and the numbers of its pages, and back, for files and pickles."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .centers import Centers, layered
from .file_format import CENTERS, Contents, Tensors, name_in, page_counts, split
from .ledger import PageIds
from .pool import Pool
from .sequence import Sequence
from .state import Cache, Update


def _joined(parts: list[NDArray[Any]], dtype: type) -> NDArray[Any]:
    return np.concatenate([np.zeros(0, dtype), *parts])


def described(cache: Cache) -> tuple[Contents, PageIds]:
    """With the pool's page for each number in the page table. The pool must be locked."""
    sequences, last = cache.sequences, cache.ragged_update
    ids = _joined([sequence.pages.ids for sequence in sequences], np.int32).tolist()
    # Numbered in order of first use, so that a file doesn't depend on where its pages lay.
    number_of = {page: number for number, page in enumerate(dict.fromkeys(ids))}
    tensors: Tensors = {
        "page_table": np.array([number_of[page] for page in ids], np.int64),
        "starts": np.array([sequence.start for sequence in sequences], np.int64),
        "positions": _joined([sequence.positions for sequence in sequences], np.int64),
        "entropy": _joined([sequence.entropy for sequence in sequences], np.float32),
        "lengths": cache.lengths,
        "next_positions": cache.next_positions,
        "window_floors": np.array([sequence.window_floor for sequence in sequences], np.int64),
        "next_entropy": np.array([sequence.next_entropy for sequence in sequences], np.float32),
        "last_lengths": last.lengths if last else np.zeros(len(sequences), np.int64),
    }
    for layer in range(cache.pool.num_layers):
        each = [sequence.centers_in(layer) for sequence in sequences]
        if held := [centers for centers in each if centers]:
            vectors, positions, counts = (name_in(layer, name) for name in CENTERS)
            tensors[vectors] = np.concatenate([x.vectors.swapaxes(0, 1) for x in held])
            tensors[positions] = _joined([x.positions for x in held], np.int64)
            tensors[counts] = np.array([len(x.positions) if x else 0 for x in each], np.int64)
    settings = {
        "dtype": cache.pool.dtype,
        "max_seq_len": cache.max_seq_len,
        "last_tokens": last.tokens if last else None,
        "has_entropy": cache.was_given_entropy,
        "metadata": dict(cache.metadata),
    }
    contents = Contents(cache.pool.form, cache.window_size, settings, tensors)
    return contents, np.array([*number_of], np.int32)


def _centers(tensors: Tensors, layer: int) -> list[Centers | None]:
    """Those of each sequence."""
    if name_in(layer, CENTERS[0]) not in tensors:
        return [None] * len(tensors["lengths"])
    vectors, positions, counts = (tensors[name_in(layer, name)] for name in CENTERS)
    each = zip(split(positions, counts), split(vectors, counts), strict=True)
    return [Centers(starts, own.swapaxes(0, 1)) if own.any() else None for starts, own in each]


def restored(pool: Pool, contents: Contents, ids: PageIds) -> Cache:
    """The inverse of `described`. The pool must be locked."""
    _, window_size, settings, tensors = contents
    starts, lengths = tensors["starts"], tensors["lengths"]
    tables = split(tensors["page_table"], page_counts(starts, lengths))
    positions, entropy = (split(tensors[name], lengths) for name in ("positions", "entropy"))
    centers = [_centers(tensors, layer) for layer in range(pool.num_layers)]
    sequences = []
    for index, table in enumerate(tables):
        pages = pool.lease(ids[table])
        sequence = Sequence(
            pages,
            next_position=int(tensors["next_positions"][index]),
            window_floor=int(tensors["window_floors"][index]),
            next_entropy=float(tensors["next_entropy"][index]),
            centers=layered([each[index] for each in centers]),
        )
        own_entropy = entropy[index] if settings["has_entropy"] else None
        sequences.append(sequence.holding(pages, int(starts[index]), positions[index], own_entropy))
    tokens = settings["last_tokens"]
    return Cache(
        pool,
        tuple(sequences),
        settings["max_seq_len"],
        window_size,
        None if tokens is None else Update(tokens, tensors["last_lengths"]),
        settings["has_entropy"],
        settings["metadata"],
    )
