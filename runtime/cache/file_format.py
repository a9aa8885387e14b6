"""What a saved cache holds, as docs/saved-caches.md lays it out."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...backend_api.calls import HostInts
from ...backend_api.codes import sides_of
from ...backend_api.layers import ConvLayer, DeltaLayer, KVLayer, LatentLayer, Layer, TokenLayer
from .form import Form

FORMAT, VERSION = "anyattn-kv-cache", 3
CENTERS = "key_centers", "center_positions", "center_counts"
KINDS: dict[str, type] = {
    "kv": KVLayer,
    "latent": LatentLayer,
    "token": TokenLayer,
    "delta": DeltaLayer,
    "conv": ConvLayer,
}

Tensors = dict[str, NDArray[Any]]


def in_layer(layer: int, name: str) -> str:
    return f"layers.{layer}.{name}"


def in_section(number: int, name: str) -> str:
    return f"sections.{number}.{name}" if number else name


def split(x: NDArray[Any], counts: HostInts) -> list[NDArray[Any]]:
    return np.split(x, counts.cumsum())[:-1]


def layer_settings(form: Form, layer: Layer) -> dict[str, Any]:
    kind = next(name for name, record in KINDS.items() if record is type(layer))
    planes = [plane.name for plane in form.all_planes(layer)]
    codecs = [*sides_of(codec)] if (codec := form.codec_of(layer)) else [None, None]
    return {"kind": kind, **vars(layer), "codec": codecs, "planes": planes}


class SavedSection(NamedTuple):
    """Where the rows' tokens lie in one section's pages."""

    page_size: int
    page_table: HostInts
    starts: HostInts
    lengths: HostInts
    positions: HostInts
    window_floors: HostInts

    @property
    def page_counts(self) -> HostInts:
        return -(-(self.starts + self.lengths) // self.page_size)

    def tables(self) -> list[HostInts]:
        return split(self.page_table, self.page_counts)

    def spans(self) -> HostInts:
        """`[pages, 2]`: the first slot of each page that any row uses, and the one after the last.

        The others hold stale tokens, perhaps of another request, and are not stored.
        """
        (size, table, starts, lengths, *_), counts = self, self.page_counts
        before = (np.arange(len(table)) - (counts.cumsum() - counts).repeat(counts)) * size
        spans = np.tile([size, 0], (table.max(initial=-1) + 1, 1))
        np.minimum.at(spans[:, 0], table, starts.repeat(counts) - before)
        np.maximum.at(spans[:, 1], table, (starts + lengths).repeat(counts) - before)
        return spans.clip(0, size)


class Contents(NamedTuple):
    """All of a cache but its planes, with the names that today's format gives."""

    form: Form
    settings: dict[str, Any]
    tensors: Tensors

    def section(self, number: int) -> SavedSection:
        tensors = (self.tensors[in_section(number, name)] for name in SavedSection._fields[1:])
        return SavedSection(self.form.sections()[number].page_size, *tensors)
