"""A `PagedCache` as a safetensors file, and the `torch.save` files of release 0.1."""

import base64
import json
from os import PathLike
from typing import Any

import numpy as np
from torch import Tensor

from ..backend_api import ArgumentError
from ..backend_api.layers import KVLayer
from .layer import PagedLayer
from .layout import Layout
from .pages import TOKEN, Pages, Row

_KEY = "anyattn.transformers"
"""The entry of a saved cache's metadata that has what the backend's cache doesn't know."""
_COPIED = "end", "evicted_at", "has_bias", "has_padding"


def _refuse_own_state(layout: Layout) -> None:
    if layout.own_state is not None:
        raise ArgumentError(
            f"this {layout.model_type} model's {layout.own_state} stays transformers' own, so a "
            "file can't hold it; use torch.save"
        )


def save(pages: Pages, budget: int | None, path: str | PathLike[str]) -> None:
    pages.settle()
    pages.refuse_if_broken()
    _refuse_own_state(pages.layout)
    settings = {name: getattr(pages, name) for name in _COPIED} | {
        "model_type": pages.layout.model_type,
        "options": {"codec": pages.codec, "budget": budget, "rollback": pages.rollback},
        "floors": [*pages.floors.items()],
        "rows": None if pages.rows is None else [_as_text(row) for row in pages.rows],
    }
    pages.bridge.be.save_cache(pages.cache, path, metadata={_KEY: json.dumps(settings)})


def _as_text(row: Row) -> dict[str, str]:
    return {name: base64.b64encode(row[name].tobytes()).decode() for name in TOKEN.fields or ()}


def _from_text(fields: dict[str, str], length: int) -> Row:
    row = np.zeros(length, TOKEN)
    for name in TOKEN.fields or ():
        row[name] = np.frombuffer(base64.b64decode(fields[name]), TOKEN[name])
    return row


def settings_of(path: str | PathLike[str]) -> dict[str, Any]:
    """They aren't checked against the file's checksum until `load`."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            metadata = json.loads(file.metadata()["settings"])["metadata"]
        settings: dict[str, Any] = json.loads(metadata[_KEY])
    except (SafetensorError, LookupError, TypeError, ValueError) as error:
        raise ArgumentError(f"{path} is damaged, or isn't a file of PagedCache.save") from error
    return settings


def load(pages: Pages, path: str | PathLike[str]) -> None:
    """Fill an empty `pages`, and share what its cache has in common with the file."""
    _refuse_own_state(pages.layout)
    cache = pages.bridge.be.load_cache(path, pool_of=pages.cache)
    settings = json.loads(cache.metadata[_KEY])
    if settings["model_type"] != pages.layout.model_type:
        raise ArgumentError(f"{path} is the cache of a {settings['model_type']} model")
    vars(pages).update({name: settings[name] for name in _COPIED})
    pages.cache, pages.floors = cache, dict(settings["floors"])
    pages.first_keys = [None] * len(cache.lengths)
    pages.rows = settings["rows"] and [*map(_from_text, settings["rows"], cache.lengths)]


def pages_of_release_0_1(layers: list[Any], has_budget: bool) -> Pages:
    """That release gave each layer a cache of its own. This moves them all into one."""
    old: dict[int, Any] = {
        i: x for i, x in enumerate(layers) if isinstance(x, PagedLayer) and x.is_initialized
    }
    if not old:
        raise ArgumentError("the file has an empty PagedCache of release 0.1; make a new one")
    first = next((x for x in old.values() if not x.is_sliding), next(iter(old.values())))
    bridge, filled = first.bridge, list(old.values())

    def contents(index: int) -> list[Tensor]:
        return [*map(bridge.tensor, bridge.be.get_cache(filled[index].pages))]

    records = []
    for index, layer in enumerate(filled):
        k, v = contents(index)
        records.append(KVLayer(k.shape[1], k.shape[3], v.shape[3], layer.sliding_window))
    has_more = any(
        getattr(x, "compressed_states", None) or hasattr(x, "conv_states") for x in layers
    )
    indices = {(layer, "keys"): index for index, layer in enumerate(old)}
    own_state = "state from release 0.1" if has_more else None
    layout = Layout("", tuple(records), indices, v.dtype, v.device, False, own_state)
    pages = Pages(layout, first.codec, None, 0)
    lengths = first.pages.lengths
    pages.reorder(np.zeros(len(lengths), int))
    pages.end, pages.has_padding = first.seen, len(lengths) > 1
    for layer in filled:
        if layer.is_sliding:
            pages.floors[layer.sliding_window] = first.seen - bridge.be.cache_length(layer.pages)
    if has_budget:
        pages.rows = [_row_of_release_0_1(first, index) for index in range(len(lengths))]
        pages.evicted_at = first.seen * (lengths.max() < first.seen)
    if first.seen:
        pages.refill(contents, lengths)
    return pages


def _row_of_release_0_1(layer: Any, index: int) -> Row:
    columns, entropy = layer.pages.positions[index], layer.pages.entropy[index]
    row = np.zeros(len(columns), TOKEN)
    row["column"] = row["place"] = columns
    row["is_real"], row["entropy"], row["next_entropy"] = True, entropy, entropy
    return row
