"""Takes the centers out of the keys that are being appended to a quantised cache."""

from functools import partial

import numpy as np

from ...backend_api.calls import CacheWriteCall, HostInts
from ...backend_api.dtypes import working_dtype
from ...fallback.expr import Expr, concat
from . import centering
from .centers import Centers, layered
from .section import Section
from .sequence import Sequence


def less_centers(key: Expr, centers: Expr, dtype: str) -> Expr:
    """Keys, rounded to the cache's `dtype`, as they are to be quantised."""
    wide = working_dtype(dtype)
    return key.cast(dtype).cast(wide) - centers.cast(wide)


def _reaches_checkpoint(sequence: Sequence, count: int) -> bool:
    held = sequence.length - count
    since = sequence.position_at(held - 1) + 1 if held else 0
    return centering.has_first_checkpoint(since, sequence.next_position)


class NewKeys:
    """The last `counts` tokens of each of the `sequences`, which arrive a layer at a time."""

    def __init__(self, section: Section, sequences: list[Sequence], counts: list[int]) -> None:
        self._section, self._sequences, self._counts = section, sequences, counts
        self._reviewed: dict[int, bool] = {}
        """The sequences whose centers may change, and whether they may in layers with none."""
        for index, (sequence, count) in enumerate(zip(sequences, counts, strict=True)):
            if count and ((in_all := _reaches_checkpoint(sequence, count)) or sequence.centers):
                self._reviewed[index] = in_all
        self.may_have_centers = bool(self._reviewed) or any(x.centers for x in sequences)
        self._centers: dict[int, list[Centers | None]] = {}
        """For each layer that has been written: the centers of each sequence."""

    def centered(self, layer: int, call: CacheWriteCall) -> CacheWriteCall:
        """A plain write of the keys less their centers, so that no kernel needs to know of them."""
        section, key = self._section, Expr(self._section.p, call.key)
        places = (call.slots.ravel() >= 0).nonzero()[0]
        each = [sequence.centers_in(layer) for sequence in self._sequences]
        for index, in_all in self._reviewed.items():
            if in_all or each[index]:
                sequence, count = self._sequences[index], self._counts[index]
                place = divmod(places.item(sum(self._counts[:index])), call.slots.shape[1])
                skipped = max(sequence.length - count - centering.PERIOD, 0)
                read = partial(self._read, layer, index, key, place, skipped)
                positions = sequence.positions_from(skipped)
                each[index] = centering.extended(
                    each[index], positions, len(positions) - count, read, section.has_int4_keys
                )
        self._centers[layer] = each
        if not any(each):
            return call

        (rows, heads, width, dim), first = key.shape, 0
        by_token = np.zeros((rows * width, heads, dim), np.float32)
        for own, sequence, count in zip(each, self._sequences, self._counts, strict=True):
            if own and count:
                end, place = sequence.next_position, places.item(first)
                chosen = own.at(np.arange(end - count, end))
                by_token[place : place + count] = own.vectors.swapaxes(0, 1)[chosen]
            first += count
        centers = key.wrap(section.p.from_numpy(by_token.reshape(rows, width, heads, dim))).swap(
            1, 2
        )
        key = less_centers(key, centers, section.dtype)
        value = key.wrap(call.value).cast(section.dtype)
        return call._replace(key=key.data, value=value.data, dtype=key.dtype)

    def centers_in(self, layer: int) -> list[Centers | None]:
        """Those of each sequence, the new ones included."""
        return self._centers.get(layer) or [x.centers_in(layer) for x in self._sequences]

    def sequences(self) -> list[Sequence]:
        """With their new centers, once every layer has been written."""
        sequences, layers = list(self._sequences), range(len(self._section.layers))
        for index in self._reviewed:
            each = [x[index] if (x := self._centers.get(layer)) else None for layer in layers]
            sequences[index] = sequences[index]._replace(centers=layered(each))
        return sequences

    def _read(
        self,
        layer: int,
        index: int,
        key: Expr,
        place: tuple[int, int],
        skipped: int,
        indices: HostInts,
    ) -> centering.Floats:
        """Keys of a sequence, counted after the `skipped` ones.

        Its new ones begin at `place` along key's B and T.
        """
        section, sequence, indices = self._section, self._sequences[index], indices + skipped
        held, (line, first) = sequence.length - self._counts[index], place
        new = key.slice(0, range(line, line + 1)).take(indices[indices >= held] + (first - held), 2)
        parts = [new.reshape(*new.shape[1:]).cast(section.dtype).cast("float32")]
        if indices[0] < held:
            parts.insert(0, sequence.keys(layer, indices[indices < held]).cast("float32"))
        return section.p.to_numpy(concat(parts, 1).data)
