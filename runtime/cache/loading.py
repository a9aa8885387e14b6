"""Loads a saved cache, a piece at a time. Pages that another cache has already are shared."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ...backend_api.dtypes import HALVES, numpy_dtype
from ...backend_api.errors import ArgumentError
from ...backend_api.primitives import AllPrimitives
from .atomic_files import regular_file_mode
from .contents import restored
from .file_checks import Unreadable
from .file_format import split
from .file_reader import SavedCache
from .form import Form
from .ledger import Lease, PageIds
from .pool import Pool
from .safetensors_io import Reader
from .saving import pieces, stored_slots
from .sequence import Sequence
from .state import Cache


def load(p: AllPrimitives, path: Path, beside: Cache | None) -> Cache:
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
        form = _form_here(p, path, saved.contents.form)
        if beside is None:
            return read_into(Pool(p, form), saved)
        _expect_same_form(path, form, beside.pool.form)
        return read_into(beside.pool, saved, beside.clone())


def _form_here(p: AllPrimitives, path: Path, form: Form) -> Form:
    if form.dtype == "float64" and form.dtype not in p.dtypes:
        raise ArgumentError(f"{path} holds float64, which this backend lacks and would round")
    if form.dtype in HALVES and form.dtype not in p.dtypes:  # float32 holds every such value.
        return form._replace(dtype="float32")
    return form


def _expect_same_form(path: Path, saved: Form, own: Form) -> None:
    facts: list[tuple[str, Any, Any]] = [("num_layers", len(saved.layers), len(own.layers))]
    for theirs, ours in zip(saved.layers, own.layers, strict=False):
        facts.append(("a layer of kind", type(theirs).__name__, type(ours).__name__))
        facts += [(name, size, getattr(ours, name, None)) for name, size in vars(theirs).items()]
    for name, a, b in [
        *facts,
        ("dtype", saved.dtype, own.dtype),
        ("codec", saved.codec, own.codec),
    ]:
        if a != b:
            raise ArgumentError(f"{path} has {name} {a}, but pool_of has {b}; they must agree")


class _SectionLoader:
    def __init__(self, pool: Pool, saved: SavedCache, number: int) -> None:
        self._pool, self._saved, self.section = pool, saved, pool.sections[number]
        self._rows = saved.contents.section(number)
        self._spans = self._rows.spans()
        self._firsts = np.cumulative_sum(np.diff(self._spans)[:, 0], include_initial=True)
        self.is_new = np.ones(len(self._spans), bool)
        """For each of the file's pages: whether it needs one of its own."""
        self._shared = self._new = self.section.lease(np.zeros(0, np.int32))

    def share_with(self, others: tuple[Sequence, ...]) -> None:
        """Takes the pages of `others` that hold the same bytes for the same positions."""
        with self._pool.lock:
            found = dict(self._candidates(others))
            ids, which = np.unique(np.array([*found.values()], np.int32), return_inverse=True)
            pages, offered = np.array([*found], np.intp), self.section.lease(ids)
        is_same = np.zeros(len(pages), bool)
        for piece in pieces(self.section, len(pages)):
            is_same[piece] = self._are_same(pages[piece], offered, which[piece])
        # Two of the file's pages must not become one, since a row may have both.
        _, firsts = np.unique(which[is_same], return_index=True)
        chosen = np.flatnonzero(is_same)[firsts]
        chosen = chosen[pages[chosen].argsort()]
        self.is_new[pages[chosen]] = False
        with self._pool.lock:
            self._shared = self.section.lease(offered.ids[which[chosen]])

    def _candidates(self, others: tuple[Sequence, ...]) -> Iterator[tuple[int, int]]:
        """A page of the file, and one of the pool in which a row holds all the slots it uses."""
        rows, size = self._rows, self.section.page_size
        each = zip(
            rows.tables(), rows.starts.tolist(), split(rows.positions, rows.lengths), strict=True
        )
        for table, start, positions in each:
            for other in others:
                for index, page in enumerate(table.tolist()):
                    token = max(index * size - start, 0)
                    position, (first, stop) = positions.item(token), self._spans[page].tolist()
                    if position >= other.next_position:
                        break
                    own, within = divmod(other.start + other.index_of(position), size)
                    held = range(other.start - own * size, other.start + other.length - own * size)
                    if within == (start + token) % size and first in held and stop - 1 in held:
                        yield page, other.pages.ids.item(own)

    def _are_same(self, pages: NDArray[np.intp], offered: Lease, which: NDArray[np.intp]) -> Any:
        section, left = self.section, np.arange(len(pages))
        for layer in range(len(section.layers)):
            if not len(left):
                break
            spans = self._spans[pages[left]]
            with self._pool.lock:
                slots = section.slots_of(offered.ids[which[left]])[stored_slots(section, spans)]
                held = section.read(layer, slots)
            differs = np.zeros(len(slots), bool)
            for own, saved in zip(held, self._read(layer, pages[left]), strict=True):
                own = section.p.to_numpy(own).swapaxes(0, section.axis)
                a, b = (np.ascontiguousarray(x).view(np.uint8) for x in (own, saved))
                differs |= (a != b).any(tuple(range(1, a.ndim)))
            left = np.delete(left, np.arange(len(left)).repeat(np.diff(spans)[:, 0])[differs])
        return np.isin(np.arange(len(pages)), left)

    def _read(self, layer: int, pages: NDArray[np.intp]) -> Iterator[NDArray[Any]]:
        """For each of a layer's planes: the stored slots of some of the file's pages."""
        runs = np.split(pages, np.flatnonzero(np.diff(pages) != 1) + 1)
        slots = [range(self._firsts[run[0]], self._firsts[run[-1] + 1]) for run in runs]
        for plane in self.section.plane_forms[layer]:
            parts = [self._saved.slots(self.section.numbers[layer], plane, x) for x in slots]
            joined = parts[0] if len(parts) == 1 else np.concatenate(parts)
            yield joined.astype(numpy_dtype(plane.dtype), copy=False)

    def take_pages(self, max_seq_len: int) -> None:
        """Call this with the pool locked, and the pages reserved."""
        section = self.section
        most = (
            None if section.capacity else len(self._rows.lengths) * section.pages_for(max_seq_len)
        )
        self._new = section.lease(section.free_pages(int(self.is_new.sum()), most))

    def fill(self) -> None:
        section, pages = self.section, np.flatnonzero(self.is_new)
        for piece in pieces(section, len(pages)):
            is_stored = stored_slots(section, self._spans[pages[piece]])
            for layer in range(len(section.layers)):
                on_host = (
                    x.swapaxes(0, section.axis).copy() for x in self._read(layer, pages[piece])
                )
                entries = [*map(section.p.from_numpy, on_host)]
                with self._pool.lock:
                    section.write(layer, section.slots_of(self._new.ids[piece])[is_stored], entries)

    def ids(self) -> PageIds:
        """The pool's page for each of the file's. Call this with the pool locked."""
        ids = np.zeros(len(self.is_new), np.int32)
        ids[self.is_new], ids[~self.is_new] = self._new.ids, self._shared.ids
        return ids


def read_into(pool: Pool, saved: SavedCache, beside: Cache | None = None) -> Cache:
    with pool.lock:
        loaders = [_SectionLoader(pool, saved, number) for number in range(len(pool.sections))]
    for loader, others in zip(loaders, beside.held if beside else (), strict=False):
        loader.share_with(others)
    with pool.lock:
        pool.tidy()
        pool.reserve({loader.section: int(loader.is_new.sum()) for loader in loaders})
        for loader in loaders:
            loader.take_pages(saved.contents.settings["max_seq_len"])
    for loader in loaders:
        loader.fill()
    with pool.lock:
        return restored(pool, saved.contents, [loader.ids() for loader in loaders])
