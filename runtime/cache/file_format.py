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
from .pool import MAX_LAYERS, PAGE_SIZE, Form
from .safetensors_io import STORED_AS

FORMAT, VERSION = "anyattn-kv-cache", 3
PLANES = "keys", "values", "key_scales", "value_scales"
CENTERS = "key_centers", "center_positions", "center_counts"

Tensors = dict[str, NDArray[Any]]
Layout = dict[str, tuple[str, tuple[int, ...]]]
"""Each tensor's dtype, as safetensors spells it, and shape."""
Tests = dict[str, Callable[[Any], bool]]


class Unreadable(Exception):
    """Says what is wrong with a file."""


class Contents(NamedTuple):
    """All of a cache but its planes, with the names that today's format gives."""

    form: Form
    window_size: int | None
    settings: dict[str, Any]
    tensors: Tensors

    @property
    def spans(self) -> HostInts:
        """`[pages, 2]`: the first slot of each page that any sequence uses, and the one after the
        last. The others hold stale tokens, perhaps of another request, and are not stored.
        """
        table, starts, lengths = (self.tensors[x] for x in ("page_table", "starts", "lengths"))
        counts = page_counts(starts, lengths)
        before = (np.arange(len(table)) - (counts.cumsum() - counts).repeat(counts)) * PAGE_SIZE
        spans = np.tile([PAGE_SIZE, 0], (table.max(initial=-1) + 1, 1))
        np.minimum.at(spans[:, 0], table, starts.repeat(counts) - before)
        np.maximum.at(spans[:, 1], table, (starts + lengths).repeat(counts) - before)
        return spans.clip(0, PAGE_SIZE)


def require(condition: object, fault: str) -> None:
    if not condition:
        raise Unreadable(f"is inconsistent: {fault}")


def page_counts(starts: HostInts, lengths: HostInts) -> HostInts:
    return -(-(starts + lengths) // PAGE_SIZE)


def name_in(layer: int, name: str) -> str:
    return f"layers.{layer}.{name}"


def plane_names(form: Form) -> tuple[str, ...]:
    return PLANES if form.codec else PLANES[:2]


def layer_settings(form: Form, window_size: int | None) -> dict[str, Any]:
    return {
        "kind": "kv",
        "num_heads": form.heads,
        "head_dim": form.dims[0],
        "value_dim": form.dims[1],
        "window_size": window_size,
        "codec": [form.codec, form.codec],
        "planes": list(plane_names(form)),
    }


def _is_count(x: Any, low: int = 0) -> bool:
    return type(x) is int and x >= low


def is_window_size(x: Any) -> bool:
    return x is None or (_is_count(x, 1) and x <= MAX_POSITION)


SETTINGS: Tests = {
    "dtype": lambda x: x in tuple(FLOATS),
    "max_seq_len": _is_count,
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


def form_of(settings: dict[str, Any]) -> tuple[Form, int | None]:
    """Checks the settings of a file of today's format. Gives its window size too."""
    layers: Any = settings.get("layers")
    require(
        type(layers) is list and 0 < len(layers) <= MAX_LAYERS and {*map(type, layers)} == {dict},
        f"its layers must be a list of 1 to {MAX_LAYERS} objects",
    )
    for index, layer in enumerate(layers):
        if (kind := layer.get("kind")) != "kv":
            raise Unreadable(f"has the kind {kind!r} in layer {index}; it needs a newer anyattn")
        if layer != layers[0]:
            raise Unreadable("has layers that differ; it needs a newer anyattn")
    check_settings(settings, {**SETTINGS, "layers": bool})
    layer = layers[0]
    if layer.get("codec") not in [[codec] * 2 for codec in (None, *CODECS)]:
        raise Unreadable(f"has the codecs {layer.get('codec')!r}; it needs a newer anyattn")
    heads, *dims = (layer.get(name) for name in ("num_heads", "head_dim", "value_dim"))
    require(all(_is_count(x, 1) for x in (heads, *dims)), f"its layer is {layer}")
    form = Form(heads, (dims[0], dims[1]), settings["dtype"], layer["codec"][0], len(layers))
    window_size = layer.get("window_size")
    require(is_window_size(window_size), f"its window_size is {window_size!r}")
    require(layer == layer_settings(form, window_size), f"its layer is {layer}")
    return form, window_size


def first_size(found: Layout, name: str) -> int:
    return (*found.get(name, ("", ()))[1], 0)[0]


def sequences_layout(found: Layout, has_pages: bool = True) -> Layout:
    """What the tensors that describe the sequences should be, in a file that has `found`."""
    held, count = (first_size(found, "positions"),), (first_size(found, "lengths"),)
    wanted: Layout = {"positions": ("I64", held), "entropy": ("F32", held)}
    for name in ("lengths", "next_positions", "window_floors", "last_lengths"):
        wanted[name] = "I64", count
    wanted["next_entropy"] = "F32", count
    if has_pages:
        wanted.update(starts=("I64", count), page_table=("I64", (first_size(found, "page_table"),)))
    return wanted


def planes_layout(form: Form, leading: tuple[int, ...]) -> Layout:
    """`leading` is all of a plane's shape but its last size."""
    require(form.heads * form.dims[0] * form.dims[1] < 2**48, f"its heads are {form[:2]}")
    planes = zip(PLANES, form.planes, strict=False)
    return {name: (STORED_AS[dtype], (*leading, dim)) for name, (dim, dtype) in planes}


def layout_of(found: Layout, form: Form) -> Layout:
    """What the tensors of a file of today's format should be."""
    wanted = sequences_layout(found)
    planes = planes_layout(form, (first_size(found, name_in(0, "keys")), form.heads))
    for layer in range(form.num_layers):
        wanted |= {name_in(layer, name): x for name, x in planes.items()}
        vectors, positions, counts = (name_in(layer, name) for name in CENTERS)
        if form.codec and (count := first_size(found, vectors)):
            wanted[vectors] = "F32", (count, form.heads, form.dims[0])
            wanted[positions], wanted[counts] = ("I64", (count,)), wanted["lengths"]
    return wanted


def check_layout(found: Layout, wanted: Layout) -> None:
    for name in sorted({*found, *wanted}):
        own, right = found.get(name, "absent"), wanted.get(name, "absent")
        require(own == right, f"{name} is {own}, but should be {right}")


def split(x: NDArray[Any], counts: HostInts) -> list[NDArray[Any]]:
    return np.split(x, counts.cumsum())[:-1]


def check_sequences(contents: Contents) -> None:
    _, window_size, settings, tensors = contents
    lengths, ends, floors = (tensors[x] for x in ("lengths", "next_positions", "window_floors"))
    require(
        all(0 <= n <= settings["max_seq_len"] for n in lengths.tolist()),
        "lengths lies outside 0 to max_seq_len",
    )
    require(
        sum(lengths.tolist()) == len(tensors["positions"]),
        "lengths doesn't add up to the tokens stored",
    )
    highest_floors = np.maximum(ends - (window_size or MAX_POSITION) + 1, 0)
    require(((ends >= 0) & (ends <= MAX_POSITION)).all(), "next_positions is out of range")
    require(
        ((floors >= 0) & (floors <= highest_floors)).all(), "window_floors doesn't fit the window"
    )
    require(
        all(0 <= n <= (settings["last_tokens"] or 0) for n in tensors["last_lengths"].tolist()),
        "last_lengths doesn't fit last_tokens",
    )
    require(not np.isinf(tensors["entropy"]).any(), "entropy is infinite")
    for floor, held, end in zip(floors, split(tensors["positions"], lengths), ends, strict=True):
        ordered = np.concatenate([[floor - 1], held, [end]])
        require((ordered[1:] > ordered[:-1]).all(), "positions must rise, and stay within each row")
        require(not len(held) or held[-1] - held[0] < 2**31, "positions lie 2**31 or more apart")


def check_pages(contents: Contents, stored: int) -> None:
    table, starts, lengths = (contents.tensors[x] for x in ("page_table", "starts", "lengths"))
    require(
        ((starts >= 0) & (starts < np.where(lengths, PAGE_SIZE, 1))).all(), "starts is out of range"
    )
    counts = page_counts(starts, lengths)
    require(len(table) == counts.sum(), "page_table doesn't fit lengths and starts")
    pages = np.unique(table)
    require((pages == np.arange(len(pages))).all(), "page_table must use every page from 0 on")
    for own in split(table, counts):
        require(len(np.unique(own)) == len(own), "page_table gives a row the same page twice")
    require(
        np.diff(contents.spans).sum() == stored, "page_table doesn't add up to the tokens stored"
    )


def check_centers(contents: Contents) -> None:
    for layer in range(contents.form.num_layers):
        if name_in(layer, CENTERS[0]) in contents.tensors:
            vectors, positions, counts = (contents.tensors[name_in(layer, x)] for x in CENTERS)
            require(np.isfinite(vectors).all(), "key_centers isn't finite")
            require(
                (counts >= 0).all() and sum(counts.tolist()) == len(vectors),
                "center_counts doesn't add up to the centers stored",
            )
            for own in split(positions, counts):
                ordered = np.concatenate([[-1], own, [MAX_POSITION]])
                require((ordered[1:] > ordered[:-1]).all(), "center_positions must rise")
