"""What a saved cache holds, as docs/cache.md lays it out, and the checks of a file against that."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...backend_api.calls import HostInts
from ...backend_api.checks.arrays import MAX_POSITION
from ...backend_api.codes import CODECS
from ...backend_api.dtypes import FLOATS
from .pool import MAX_LAYERS, PAGE_SIZE
from .safetensors_io import STORED_AS, Reader

FORMAT, VERSION = "anyattn-kv-cache", 2
PLANES = "keys", "values", "key_scales", "value_scales"

Tensors = dict[str, NDArray[Any]]


class Unreadable(Exception):
    """Says what is wrong with a file."""


class Contents(NamedTuple):
    """All of a sound file but its planes. One of format 1 is given the pages that it implies."""

    version: int
    settings: dict[str, Any]
    num_layers: int
    heads: int
    dims: tuple[int, int]
    tensors: Tensors
    spans: HostInts


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise Unreadable(f"is inconsistent: {fault}")


def _page_counts(starts: HostInts, lengths: HostInts) -> HostInts:
    return -(-(starts + lengths) // PAGE_SIZE)


def page_spans(table: HostInts, starts: HostInts, lengths: HostInts) -> HostInts:
    """`[pages, 2]`: the first slot of each page that any sequence uses, and the one after the last.

    The slots outside that span hold stale tokens, perhaps of another request, and are not stored.
    """
    counts = _page_counts(starts, lengths)
    slots_before = (np.arange(len(table)) - (counts.cumsum() - counts).repeat(counts)) * PAGE_SIZE
    spans = np.tile([PAGE_SIZE, 0], (table.max(initial=-1) + 1, 1))
    np.minimum.at(spans[:, 0], table, starts.repeat(counts) - slots_before)
    np.maximum.at(spans[:, 1], table, (starts + lengths).repeat(counts) - slots_before)
    return spans.clip(0, PAGE_SIZE)


def read(reader: Reader, has_float64: bool) -> Contents:
    version = _version(reader.metadata)
    settings = _settings(reader.metadata, version)
    if settings["dtype"] == "float64" and not has_float64:
        raise Unreadable("holds float64, which this backend lacks and would round")
    num_layers, stored, heads, *dims = _check_layout(reader.layout, settings, version)
    tensors = {name: reader.tensor(name) for name in reader.layout if name not in PLANES}
    _check_sequences(tensors, settings)
    _require(np.isfinite(tensors.get("key_centers", 0)).all(), "key_centers isn't finite")
    if version == 1:
        tensors["starts"] = np.zeros_like(tensors["lengths"])
        tensors["page_table"] = np.arange(_page_counts(tensors["starts"], tensors["lengths"]).sum())
    spans = _checked_spans(tensors, stored)
    if reader.checksum() != reader.metadata.get("crc32"):
        raise Unreadable("is damaged: its checksum doesn't match")
    return Contents(version, settings, num_layers, heads, (dims[0], dims[1]), tensors, spans)


def _version(metadata: dict[str, str]) -> int:
    if metadata.get("format") != FORMAT:
        raise Unreadable("is a safetensors file, but no cache that save_cache wrote")
    if metadata.get("version") not in ("1", "2"):
        raise Unreadable(
            f"has format version {metadata.get('version')}, and this release reads up to "
            f"{VERSION}; it needs a newer anyattn"
        )
    return int(metadata["version"])


def _settings(metadata: dict[str, str], version: int) -> dict[str, Any]:
    try:
        settings: dict[str, Any] = json.loads(metadata.get("settings", ""))
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"is inconsistent: its settings are no JSON ({error})") from None

    def is_count(x: Any, low: int = 0) -> bool:
        return type(x) is int and x >= low

    tests: dict[str, Callable[[Any], bool]] = {
        "dtype": lambda x: x in tuple(FLOATS),
        "codec": lambda x: x in (None, *CODECS),
        "max_seq_len": is_count,
        "window_size": lambda x: x is None or (is_count(x, 1) and x <= MAX_POSITION),
        "last_tokens": lambda x: x is None or is_count(x),
        "has_entropy": lambda x: type(x) is bool,
    }
    if version > 1:
        tests["metadata"] = lambda x: type(x) is dict and all(type(y) is str for y in x.values())
    _require(
        isinstance(settings, dict) and set(settings) == set(tests),
        f"its settings must be {list(tests)}",
    )
    for name, is_valid in tests.items():
        _require(is_valid(settings[name]), f"its {name} is {settings[name]!r}")
    return settings


def _check_layout(
    found: dict[str, tuple[str, tuple[int, ...]]], settings: dict[str, Any], version: int
) -> tuple[int, int, int, int, int]:
    """From the header alone. Gives the layers, the tokens stored, the heads and the head sizes."""
    keys, values, sequences, held, table = (
        found.get(name, ("", ()))[1]
        for name in ("keys", "values", "lengths", "positions", "page_table")
    )
    rank = 3 if version == 1 else 4
    _require(
        (len(keys), len(values), len(sequences)) == (rank, rank, 1),
        "keys, values or lengths is missing or has the wrong rank",
    )
    num_layers, tokens, heads = (1, keys[1], keys[0]) if version == 1 else keys[:3]
    _require(
        0 < heads * keys[-1] * values[-1] < 2**48 and 0 < num_layers <= MAX_LAYERS,
        f"keys has shape {keys} and values {values}",
    )
    stored = "U8" if settings["codec"] else STORED_AS[settings["dtype"]]
    held = (tokens,) if version == 1 else held[:1] or (0,)
    wanted = {
        "keys": (stored, keys),
        "values": (stored, (*keys[:-1], values[-1])),
        **dict.fromkeys(PLANES[2:] if settings["codec"] else (), ("F32", (*keys[:-1], 1))),
        "positions": ("I64", held),
        "entropy": ("F32", held),
        **dict.fromkeys(
            ("lengths", "next_positions", "window_floors", "last_lengths"), ("I64", sequences)
        ),
        "next_entropy": ("F32", sequences),
    }
    if version > 1:
        wanted.update(starts=("I64", sequences), page_table=("I64", table[:1] or (0,)))
    if version > 1 and settings["codec"] and "key_centers" in found:
        wanted["key_centers"] = "F32", (num_layers, heads, keys[-1])
    for name in sorted({*found, *wanted}):
        own, right = found.get(name, "absent"), wanted.get(name, "absent")
        _require(own == right, f"{name} is {own}, but should be {right}")
    return num_layers, tokens, heads, keys[-1], values[-1]


def _check_sequences(tensors: Tensors, settings: dict[str, Any]) -> None:
    lengths, ends, floors = (
        tensors[name] for name in ("lengths", "next_positions", "window_floors")
    )
    _require(
        all(0 <= n <= settings["max_seq_len"] for n in lengths.tolist()),
        "lengths lies outside 0 to max_seq_len",
    )
    _require(
        sum(lengths.tolist()) == len(tensors["positions"]),
        "lengths doesn't add up to the tokens stored",
    )
    highest_floors = np.maximum(ends - (settings["window_size"] or MAX_POSITION) + 1, 0)
    _require(((ends >= 0) & (ends <= MAX_POSITION)).all(), "next_positions is out of range")
    _require(
        ((floors >= 0) & (floors <= highest_floors)).all(), "window_floors doesn't fit the window"
    )
    last = tensors["last_lengths"].tolist()
    _require(
        all(0 <= n <= (settings["last_tokens"] or 0) for n in last),
        "last_lengths doesn't fit last_tokens",
    )
    _require(not np.isinf(tensors["entropy"]).any(), "entropy is infinite")
    for floor, held, end in zip(floors, _by_sequence(tensors, "positions"), ends, strict=True):
        ordered = np.concatenate([[floor - 1], held, [end]])
        _require(
            (ordered[1:] > ordered[:-1]).all(), "positions must rise, and stay within each row"
        )
        _require(not len(held) or held[-1] - held[0] < 2**31, "positions lie 2**31 or more apart")


def _by_sequence(tensors: Tensors, name: str) -> list[NDArray[Any]]:
    return np.split(tensors[name], tensors["lengths"].cumsum())[:-1]


def _checked_spans(tensors: Tensors, stored: int) -> HostInts:
    table, starts, lengths = (tensors[name] for name in ("page_table", "starts", "lengths"))
    _require(
        ((starts >= 0) & (starts < np.where(lengths, PAGE_SIZE, 1))).all(), "starts is out of range"
    )
    counts = _page_counts(starts, lengths)
    _require(len(table) == counts.sum(), "page_table doesn't fit lengths and starts")
    pages = np.unique(table)
    _require((pages == np.arange(len(pages))).all(), "page_table must use every page from 0 on")
    for own in np.split(table, counts.cumsum()):
        _require(len(np.unique(own)) == len(own), "page_table gives a row the same page twice")
    spans = page_spans(table, starts, lengths)
    _require(np.diff(spans).sum() == stored, "page_table doesn't add up to the tokens stored")
    return spans
