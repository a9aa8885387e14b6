"""Opens a saved cache of any format, and gives what it holds as today's format would."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backend_api.checks.cache import MAX_LAYERS
from ...backend_api.layers import KVLayer
from . import file_checks as checks
from .file_checks import Layout, Unreadable, require
from .file_format import CENTERS, FORMAT, VERSION, Contents, Tensors, in_layer
from .form import PAGE_SIZE, Form, Plane
from .safetensors_io import STORED_AS, Reader

_OLDER_SETTINGS: checks.Tests = {**checks.SETTINGS, "codec": lambda x: x in (None, "fp8", "int8")}


class SavedCache:
    """A file that has passed every check, which raise `Unreadable`."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._version = reader, _version(reader.metadata)
        found, settings = reader.layout, checks.parsed_settings(reader.metadata)
        if self._version == VERSION:
            form = checks.form_of(settings)
            stored, wanted = checks.stored_slots(found, form), checks.layout_of(found, form)
        else:
            form, stored, wanted = self._older_layout(settings)
        checks.check_layout(found, wanted)

        planes = {plane.name for layer in {*form.layers} for plane in form.all_planes(layer)}
        tensors = {x: reader.tensor(x) for x in found if x.rpartition(".")[2] not in planes}
        self.contents = Contents(form, settings, tensors)
        checks.check_rows(self.contents)
        self._fill_in_older(tensors)
        for number, count in enumerate(stored):
            checks.check_pages(self.contents.section(number), count)
        checks.check_centers(self.contents)
        if reader.checksum() != reader.metadata.get("crc32"):
            raise Unreadable("is damaged: its checksum doesn't match")

    def slots(self, layer: int, plane: Plane, slots: range) -> NDArray[Any]:
        """Some of the stored slots of one plane, `[len(slots), *before, *after]`."""
        reader, first = self._reader, slots.start
        name = in_layer(layer, plane.name) if self._version > 2 else plane.name
        shape = reader.layout[name][1]
        if self._version == 1:
            heads, total, dim = shape
            firsts = ((head * total + first) * dim for head in range(heads))
            return np.stack([reader.elements(name, x, (len(slots), dim)) for x in firsts], 1)
        if self._version == 2:
            first += layer * shape[1]
        shape = len(slots), *plane.before, *plane.after
        return reader.elements(name, first * plane.slot_elements, shape)

    def _older_layout(self, settings: dict[str, Any]) -> tuple[Form, list[int | None], Layout]:
        """Of formats 1 and 2: the form, the tokens stored, and what the tensors should be."""
        found, is_first = self._reader.layout, self._version == 1
        if is_first:
            settings.setdefault("metadata", {})
        checks.check_settings(settings, _OLDER_SETTINGS)
        settings["rollback"] = None
        keys, values = (found.get(name, ("", ()))[1] for name in ("keys", "values"))
        require(
            len(keys) == len(values) == (3 if is_first else 4),
            "keys or values is missing or has the wrong rank",
        )
        num_layers, stored, heads = (1, keys[1], keys[0]) if is_first else keys[:3]
        require(
            0 < heads * keys[-1] * values[-1] < 2**48 and 0 < num_layers <= MAX_LAYERS,
            f"keys has shape {keys} and values {values}",
        )
        layer = KVLayer(heads, keys[-1], values[-1])
        form = Form((layer,) * num_layers, settings["dtype"], settings["codec"])
        wanted = checks.rows_layout(found, 1)
        wanted |= {x.name: (STORED_AS[x.dtype], keys[:-1] + x.after) for x in form.planes(layer)}
        if is_first:
            del wanted["starts"], wanted["page_table"]
        elif form.codec and "key_centers" in found:
            wanted["key_centers"] = "F32", (num_layers, heads, keys[-1])
        return form, [stored], wanted

    def _fill_in_older(self, tensors: Tensors) -> None:
        lengths = tensors["lengths"]
        if self._version == 1:  # Each row has pages of its own.
            tensors["starts"] = np.zeros_like(lengths)
            tensors["page_table"] = np.arange((-(-lengths // PAGE_SIZE)).sum())
        for layer, center in enumerate(tensors.pop("key_centers", ())):  # One for all the rows.
            each = np.broadcast_to(center, (len(lengths), *center.shape))
            own = each, np.zeros_like(lengths), np.ones_like(lengths)
            tensors.update(zip((in_layer(layer, x) for x in CENTERS), own, strict=True))


def _version(metadata: dict[str, str]) -> int:
    if metadata.get("format") != FORMAT:
        raise Unreadable("is a safetensors file, but no cache that save_cache wrote")
    if metadata.get("version") not in ("1", "2", "3"):
        raise Unreadable(
            f"has format version {metadata.get('version')}, and this release reads up to "
            f"{VERSION}; it needs a newer anyattn"
        )
    return int(metadata["version"])
