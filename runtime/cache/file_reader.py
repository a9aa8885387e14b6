"""Opens a saved cache of any format, and gives what it holds as today's format would."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backend_api.codes import CODECS
from . import file_format as fmt
from .file_format import PLANES, Contents, Layout, Unreadable, name_in, require
from .pool import MAX_LAYERS, Form
from .safetensors_io import Reader

_OLDER_SETTINGS: fmt.Tests = {
    **fmt.SETTINGS,
    "codec": lambda x: x in (None, *CODECS),
    "window_size": fmt.is_window_size,
}


class SavedCache:
    """A file that has passed every check, which raise `Unreadable`."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._version = reader, _version(reader.metadata)
        found, settings = reader.layout, fmt.parsed_settings(reader.metadata)
        if self._version == fmt.VERSION:
            form, window_size = fmt.form_of(settings)
            stored, wanted = fmt.first_size(found, name_in(0, "keys")), fmt.layout_of(found, form)
        else:
            form, stored, wanted = self._older_layout(settings)
            window_size = settings["window_size"]
        fmt.check_layout(found, wanted)

        tensors = {x: reader.tensor(x) for x in found if x.rpartition(".")[2] not in PLANES}
        self.contents = Contents(form, window_size, settings, tensors)
        fmt.check_sequences(self.contents)
        self._fill_in_older(tensors)
        fmt.check_pages(self.contents, stored)
        fmt.check_centers(self.contents)
        if reader.checksum() != reader.metadata.get("crc32"):
            raise Unreadable("is damaged: its checksum doesn't match")

    def tokens(self, layer: int, side: int, tokens: range) -> NDArray[Any]:
        """Some of the stored tokens of one plane, `[H, len(tokens), D]`."""
        reader, heads = self._reader, self.contents.form.heads
        name = name_in(layer, PLANES[side]) if self._version > 2 else PLANES[side]
        shape = reader.layout[name][1]
        dim, first = shape[-1], tokens.start
        if self._version == 1:
            firsts = ((head * shape[1] + first) * dim for head in range(heads))
            return np.stack([reader.elements(name, first, (len(tokens), dim)) for first in firsts])
        if self._version == 2:
            first += layer * shape[1]
        return reader.elements(name, first * heads * dim, (len(tokens), heads, dim)).swapaxes(0, 1)

    def _older_layout(self, settings: dict[str, Any]) -> tuple[Form, int, Layout]:
        """Of formats 1 and 2: the form, the tokens stored, and what the tensors should be."""
        found, is_first = self._reader.layout, self._version == 1
        if is_first:
            settings.setdefault("metadata", {})
        fmt.check_settings(settings, _OLDER_SETTINGS)
        keys, values = (found.get(name, ("", ()))[1] for name in PLANES[:2])
        require(
            len(keys) == len(values) == (3 if is_first else 4),
            "keys or values is missing or has the wrong rank",
        )
        num_layers, stored, heads = (1, keys[1], keys[0]) if is_first else keys[:3]
        require(
            heads * keys[-1] * values[-1] > 0 and 0 < num_layers <= MAX_LAYERS,
            f"keys has shape {keys} and values {values}",
        )
        form = Form(heads, (keys[-1], values[-1]), settings["dtype"], settings["codec"], num_layers)
        wanted = fmt.sequences_layout(found, not is_first) | fmt.planes_layout(form, keys[:-1])
        if not is_first and form.codec and "key_centers" in found:
            wanted["key_centers"] = "F32", (num_layers, heads, keys[-1])
        return form, stored, wanted

    def _fill_in_older(self, tensors: fmt.Tensors) -> None:
        lengths = tensors["lengths"]
        if self._version == 1:  # Each row has pages of its own.
            tensors["starts"] = np.zeros_like(lengths)
            tensors["page_table"] = np.arange(fmt.page_counts(tensors["starts"], lengths).sum())
        for layer, center in enumerate(tensors.pop("key_centers", ())):  # One for all the rows.
            each = np.broadcast_to(center, (len(lengths), *center.shape))
            own = each, np.zeros_like(lengths), np.ones_like(lengths)
            tensors.update(zip((name_in(layer, x) for x in fmt.CENTERS), own, strict=True))


def _version(metadata: dict[str, str]) -> int:
    if metadata.get("format") != fmt.FORMAT:
        raise Unreadable("is a safetensors file, but no cache that save_cache wrote")
    if metadata.get("version") not in ("1", "2", "3"):
        raise Unreadable(
            f"has format version {metadata.get('version')}, and this release reads up to "
            f"{fmt.VERSION}; it needs a newer anyattn"
        )
    return int(metadata["version"])
