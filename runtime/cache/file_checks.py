"""Checks a saved cache against its format."""

import json
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import numpy as np

from ...backend_api.checks.arrays import MAX_POSITION
from ...backend_api.checks.cache import MAX_LAYERS, MAX_ROLLBACK, codec, layer_record
from ...backend_api.codes import EVERY_CODEC, sides_of
from ...backend_api.dtypes import FLOATS
from ...backend_api.errors import AnyAttnError
from ...backend_api.layers import KVLayer, Layer
from .file_format import (
    CENTERS,
    KINDS,
    Contents,
    SavedSection,
    in_layer,
    in_section,
    layer_settings,
    split,
)
from .form import Form, SectionForm
from .safetensors_io import STORED_AS

Layout = dict[str, tuple[str, tuple[int, ...]]]
"""Each tensor's dtype, as safetensors spells it, and shape."""
Tests = dict[str, Callable[[Any], bool]]


class Unreadable(Exception):
    """Says what is wrong with a file."""


def require(condition: object, fault: str) -> None:
    if not condition:
        raise Unreadable(f"is inconsistent: {fault}")


def _is_count(x: Any, low: int = 0) -> bool:
    return type(x) is int and x >= low


SETTINGS: Tests = {
    "dtype": lambda x: x in tuple(FLOATS),
    "max_seq_len": _is_count,
    "window_size": lambda x: x is None or (_is_count(x, 1) and x <= MAX_POSITION),
    "last_tokens": lambda x: x is None or _is_count(x),
    "has_entropy": lambda x: type(x) is bool,
    "metadata": lambda x: type(x) is dict and all(type(y) is str for y in x.values()),
}
"""Those of every format. Format 1 has no `metadata`."""


def parsed_settings(metadata: dict[str, str]) -> dict[str, Any]:
    try:
        settings = json.loads(metadata.get("settings", ""))
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"is inconsistent: its settings are no JSON ({error})") from None
    require(isinstance(settings, dict), "its settings are no JSON object")
    return dict(settings)


def check_settings(settings: dict[str, Any], tests: Tests) -> None:
    require(set(settings) == set(tests), f"its settings must be {list(tests)}")
    for name, is_valid in tests.items():
        require(is_valid(settings[name]), f"its {name} is {settings[name]!r}")


def _record(index: int, given: dict[str, Any]) -> Layer:
    if (kind := given.get("kind")) not in tuple(KINDS):
        raise Unreadable(f"has the kind {kind!r} in layer {index}; it needs a newer anyattn")
    if given.get("codec") not in [[None, None], *([*sides_of(x)] for x in EVERY_CODEC)]:
        raise Unreadable(f"has the codecs {given.get('codec')!r}; it needs a newer anyattn")
    record = KINDS[kind]
    try:
        return layer_record(record(*(given.get(field.name) for field in fields(record))))
    except AnyAttnError as error:
        raise Unreadable(f"is inconsistent: in layer {index}, {error}") from None


def form_of(settings: dict[str, Any]) -> Form:
    """Checks the settings of a file of today's format."""
    layers: Any = settings.get("layers")
    require(
        type(layers) is list and 0 < len(layers) <= MAX_LAYERS and {*map(type, layers)} == {dict},
        f"its layers must be a list of 1 to {MAX_LAYERS} objects",
    )
    records = tuple(_record(*each) for each in enumerate(layers))
    rollback: Tests = {"rollback": lambda x: x is None or (_is_count(x) and x <= MAX_ROLLBACK)}
    check_settings(settings, {**SETTINGS, **rollback, "layers": bool})
    named = next((layer["codec"] for layer in layers if layer["codec"][0]), None)
    try:
        form = Form(records, settings["dtype"], None).with_codec(codec(named))
    except AnyAttnError as error:
        raise Unreadable(f"is inconsistent: {error}") from None
    for index, (given, record) in enumerate(zip(layers, records, strict=True)):
        right = layer_settings(form, record)
        require(given == right, f"layer {index} is {given}, but should be {right}")
    is_plain = [own.window_size for own in form.sections() if not own.holds_copies] == [None]
    require(settings["window_size"] is None or is_plain, "it has two kinds of window_size")
    return form


def first_size(found: Layout, name: str) -> int:
    return (*found.get(name, ("", ()))[1], 0)[0]


def rows_layout(found: Layout, sections: int) -> Layout:
    """What the tensors that describe the rows should be, in a file that has `found`."""
    rows = (first_size(found, "lengths"),)
    wanted: Layout = {
        "entropy": ("F32", (first_size(found, "positions"),)),
        "next_entropy": ("F32", rows),
        "next_positions": ("I64", rows),
        "last_lengths": ("I64", rows),
    }
    for number in range(sections):
        for field in SavedSection._fields[1:]:
            name, is_long = in_section(number, field), field in ("page_table", "positions")
            wanted[name] = "I64", (first_size(found, name),) if is_long else rows
    return wanted


def stored_slots(found: Layout, form: Form) -> list[int | None]:
    """For each section that has layers: how many slots the file has of it."""

    def count(own: SectionForm, layer: int) -> int:
        first = form.planes(form.layers[layer], own.holds_copies)[0]
        return first_size(found, in_layer(layer, first.name))

    return [count(own, own.layers[0]) if own.layers else None for own in form.sections()]


def layout_of(found: Layout, form: Form) -> Layout:
    """What the tensors of a file of today's format should be."""
    sections = form.sections()
    wanted = rows_layout(found, len(sections))
    for section, stored in zip(sections, stored_slots(found, form), strict=True):
        for layer in section.layers:
            record = form.layers[layer]
            for plane in form.planes(record, section.holds_copies):
                require(plane.slot_elements < 2**48, f"layer {layer} is a {record}")
                shape = stored or 0, *plane.before, *plane.after
                wanted[in_layer(layer, plane.name)] = STORED_AS[plane.dtype], shape
            vectors, positions, counts = (in_layer(layer, name) for name in CENTERS)
            if form.codec and isinstance(record, KVLayer) and (count := first_size(found, vectors)):
                wanted[vectors] = "F32", (count, record.num_heads, record.head_dim)
                wanted[positions], wanted[counts] = ("I64", (count,)), wanted["lengths"]
    return wanted


def check_layout(found: Layout, wanted: Layout) -> None:
    for name in sorted({*found, *wanted}):
        own, right = found.get(name, "absent"), wanted.get(name, "absent")
        require(own == right, f"{name} is {own}, but should be {right}")


def check_rows(contents: Contents) -> None:
    form, settings, tensors = contents
    ends = tensors["next_positions"]
    require(
        all(0 <= n <= settings["max_seq_len"] for n in tensors["lengths"].tolist()),
        "lengths lies outside 0 to max_seq_len",
    )
    require(((ends >= 0) & (ends <= MAX_POSITION)).all(), "next_positions is out of range")
    require(
        all(0 <= n <= (settings["last_tokens"] or 0) for n in tensors["last_lengths"].tolist()),
        "last_lengths doesn't fit last_tokens",
    )
    require(not np.isinf(tensors["entropy"]).any(), "entropy is infinite")
    for number, section in enumerate(form.sections()):
        lengths, positions, floors = (
            tensors[in_section(number, x)] for x in ("lengths", "positions", "window_floors")
        )
        window_size = section.window_size or settings["window_size"] or MAX_POSITION
        require(
            ((floors >= 0) & (floors <= np.maximum(ends - window_size + 1, 0))).all(),
            "window_floors doesn't fit the window",
        )
        is_whole = number == 0 or section.holds_copies or (lengths == ends - floors).all()
        require(is_whole, "a section's lengths have gaps")
        require(
            sum(lengths.tolist()) == len(positions), "lengths doesn't add up to the tokens stored"
        )
        for floor, held, end in zip(floors, split(positions, lengths), ends, strict=True):
            ordered = np.concatenate([[floor - 1], held, [end]])
            rise = (ordered[1:] > ordered[:-1]).all()
            require(rise, "positions must rise, and stay within each row")
            if section.holds_copies:
                run = held[held > 0]
                require(floor == 0 and (run[:1] == end - len(run)).all(), "the copies have gaps")
            elif len(held):
                require(held[-1] - held[0] < 2**31, "positions lie 2**31 or more apart")


def check_pages(section: SavedSection, stored: int | None) -> None:
    size, table, starts, lengths, *_ = section
    require(((starts >= 0) & (starts < np.where(lengths, size, 1))).all(), "starts is out of range")
    require(len(table) == section.page_counts.sum(), "page_table doesn't fit lengths and starts")
    pages = np.unique(table)
    require((pages == np.arange(len(pages))).all(), "page_table must use every page from 0 on")
    for own in section.tables():
        require(len(np.unique(own)) == len(own), "page_table gives a row the same page twice")
    total = np.diff(section.spans()).sum()
    require(stored in (None, total), "page_table doesn't add up to the tokens stored")


def check_centers(contents: Contents) -> None:
    for layer in range(len(contents.form.layers)):
        if in_layer(layer, CENTERS[0]) in contents.tensors:
            vectors, positions, counts = (contents.tensors[in_layer(layer, x)] for x in CENTERS)
            require(np.isfinite(vectors).all(), "key_centers isn't finite")
            require(
                (counts >= 0).all() and sum(counts.tolist()) == len(vectors),
                "center_counts doesn't add up to the centers stored",
            )
            for own in split(positions, counts):
                ordered = np.concatenate([[-1], own, [MAX_POSITION]])
                require((ordered[1:] > ordered[:-1]).all(), "center_positions must rise")
