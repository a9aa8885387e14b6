"""Turns a cache into plain values and the numbers of its pages, and back, for files and pickles."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .centers import Centers, layered
from .file_format import CENTERS, Contents, Tensors, in_layer, in_section, split
from .ledger import PageIds
from .pool import Pool
from .section import Section
from .sequence import Sequence
from .state import Cache, Update


def _joined(parts: list[NDArray[Any]], dtype: type) -> NDArray[Any]:
    return np.concatenate([np.zeros(0, dtype), *parts])


def _of_section(sequences: tuple[Sequence, ...]) -> tuple[Tensors, PageIds]:
    ids = _joined([sequence.pages.ids for sequence in sequences], np.int32).tolist()
    # Numbered in order of first use, so that a file doesn't depend on where its pages lay.
    number_of = {page: number for number, page in enumerate(dict.fromkeys(ids))}
    tensors: Tensors = {
        "page_table": np.array([number_of[page] for page in ids], np.int64),
        "starts": np.array([sequence.start for sequence in sequences], np.int64),
        "positions": _joined([sequence.positions for sequence in sequences], np.int64),
        "lengths": np.array([sequence.length for sequence in sequences], np.int64),
        "window_floors": np.array([sequence.window_floor for sequence in sequences], np.int64),
    }
    return tensors, np.array([*number_of], np.int32)


def described(cache: Cache) -> tuple[Contents, list[PageIds]]:
    """With each section's page for each number in its page table. The pool must be locked."""
    sequences, last, pages = cache.sequences, cache.ragged_update, []
    tensors: Tensors = {
        "entropy": _joined([sequence.entropy for sequence in sequences], np.float32),
        "next_positions": cache.next_positions,
        "next_entropy": np.array([sequence.next_entropy for sequence in sequences], np.float32),
        "last_lengths": last.lengths if last else np.zeros(len(sequences), np.int64),
    }
    for number, own in enumerate(cache.held):
        found, ids = _of_section(own)
        tensors |= {in_section(number, name): x for name, x in found.items()}
        pages.append(ids)
    for layer, (number, own_layer) in enumerate(cache.pool.places):
        each = [sequence.centers_in(own_layer) for sequence in cache.held[number]]
        if held := [centers for centers in each if centers]:
            vectors, positions, counts = (in_layer(layer, name) for name in CENTERS)
            tensors[vectors] = np.concatenate([x.vectors.swapaxes(0, 1) for x in held])
            tensors[positions] = _joined([x.positions for x in held], np.int64)
            tensors[counts] = np.array([len(x.positions) if x else 0 for x in each], np.int64)
    settings = {
        "dtype": cache.pool.form.dtype,
        "max_seq_len": cache.max_seq_len,
        "window_size": cache.window_size,
        "rollback": cache.rollback,
        "last_tokens": last.tokens if last else None,
        "has_entropy": cache.was_given_entropy,
        "metadata": dict(cache.metadata),
    }
    return Contents(cache.pool.form, settings, tensors), pages


def _centers(tensors: Tensors, layer: int) -> list[Centers | None]:
    """Those of each sequence."""
    if in_layer(layer, CENTERS[0]) not in tensors:
        return [None] * len(tensors["lengths"])
    vectors, positions, counts = (tensors[in_layer(layer, name)] for name in CENTERS)
    each = zip(split(positions, counts), split(vectors, counts), strict=True)
    return [Centers(starts, own.swapaxes(0, 1)) if own.any() else None for starts, own in each]


def _sequences(section: Section, number: int, contents: Contents, ids: PageIds) -> list[Sequence]:
    tensors, own, is_first = contents.tensors, contents.section(number), number == 0
    has_entropy = is_first and contents.settings["has_entropy"]
    entropy = split(tensors["entropy"], tensors["lengths"])
    centers = [_centers(tensors, layer) for layer in section.numbers if not section.holds_copies]
    rows = zip(own.tables(), own.starts.tolist(), split(own.positions, own.lengths), strict=True)
    sequences = []
    for index, (table, start, positions) in enumerate(rows):
        pages = section.lease(ids[table])
        sequence = Sequence(
            pages,
            next_position=int(tensors["next_positions"][index]),
            window_floor=int(own.window_floors[index]),
            next_entropy=float(tensors["next_entropy"][index]) if is_first else math.nan,
            centers=layered([each[index] for each in centers]),
        )
        own_entropy = entropy[index] if has_entropy else None
        sequences.append(sequence.holding(pages, start, positions, own_entropy))
    return sequences


def restored(pool: Pool, contents: Contents, pages: list[PageIds]) -> Cache:
    """The inverse of `described`. The pool must be locked."""
    settings, sections = contents.settings, enumerate(pool.sections)
    tokens = settings["last_tokens"]
    return Cache(
        pool,
        tuple(tuple(_sequences(x, number, contents, pages[number])) for number, x in sections),
        settings["max_seq_len"],
        settings["window_size"],
        settings["rollback"],
        None if tokens is None else Update(tokens, contents.tensors["last_lengths"]),
        settings["has_entropy"],
        settings["metadata"],
    )
