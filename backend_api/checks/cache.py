"""Checks of the cache ops' tokens, scores, budgets and paths."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from ..calls import HostInts
from ..codes import CODECS, CodecName
from ..dtypes import FLOAT32_MAX, FLOATS, NUMBERS
from ..errors import ArgumentError, ArgumentTypeError
from ..layers import KVLayer, LatentLayer, Layer
from ..primitives import AllPrimitives
from . import arrays, values

MAX_LAYERS, MAX_ROLLBACK = 2**12, 2**20


def new_tokens(
    p: AllPrimitives, key: Any, value: Any, batch: int, heads: int, dims: tuple[int, int]
) -> int:
    """Gives how many there are in each row."""
    key_shape, _ = arrays.array(p, "key", key, FLOATS, ("B", "H", "T", "D"))
    value_shape, _ = arrays.array(p, "value", value, FLOATS, ("B", "H", "T", "Dv"))
    leading = batch, heads, key_shape[2]
    arrays.expect_shape("key", key_shape, (*leading, dims[0]), "to fit the cache")
    arrays.expect_shape("value", value_shape, (*leading, dims[1]), "to fit key and the cache")
    return key_shape[2]


def codec(value: Any) -> CodecName | None:
    """A pair of one codec is that codec."""
    if value is None:
        return None
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    key, other = value if is_pair else (value, value)
    are_text = isinstance(key, str) and isinstance(other, str)
    if are_text and key in CODECS and other in CODECS:
        return str(key) if key == other else (str(key), str(other))
    raise (ArgumentError if are_text else ArgumentTypeError)(
        f"codec is {values.describe(value)}; it must be None, {' or '.join(map(repr, CODECS))}, "
        "or a pair of those names for K and V"
    )


def layers(value: Any) -> tuple[Layer, ...]:
    """With plain integers, and each `value_dim` filled in."""
    if not values.is_sequence(value):
        raise ArgumentTypeError(f"layers is {values.describe(value)}; it must be a list of records")
    if not 0 < len(value) <= MAX_LAYERS:
        raise ArgumentError(f"layers has {len(value)} entries; it must have 1 to {MAX_LAYERS}")
    return tuple(layer_record(x, f"layers[{index}].") for index, x in enumerate(value))


def layer_record(record: Any, prefix: str = "") -> Layer:
    if type(record) not in get_args(Layer):
        kinds = ", ".join(kind.__name__ for kind in get_args(Layer))
        raise ArgumentTypeError(f"{prefix[:-1]} is {values.describe(record)}; give one of {kinds}")
    fields = dict(vars(record))
    if isinstance(record, KVLayer) and record.value_dim is None:
        fields["value_dim"] = record.head_dim
    for name, size in fields.items():
        if size is not None or name != "window_size":
            most = arrays.MAX_POSITION if name == "window_size" else None
            fields[name] = values.integer(prefix + name, size, 1, most)
    if isinstance(record, LatentLayer):
        values.integer(f"{prefix}value_dim", fields["value_dim"], 1, fields["head_dim"])
    checked: Layer = type(record)(**fields)
    return checked


def step_tokens(
    p: AllPrimitives, record: Layer, k: Any, v: Any, heads: int, tokens: int, dims: tuple[int, int]
) -> None:
    """What a step is to store in a layer."""
    if (v is None) == isinstance(record, KVLayer):
        advice = "give both k and v" if v is None else "it stores only k, so leave v out"
        raise ArgumentError(f"the layer is a {type(record).__name__}; {advice}")
    for name, x, dim in [*zip("kv", (k, v), dims, strict=True)][: 1 + (v is not None)]:
        why = "to fit the cache and the step's counts"
        arrays.expect_shape(name, arrays.array(p, name, x)[0], (1, heads, tokens, dim), why)


def metadata(value: Any) -> dict[str, str] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise ArgumentTypeError(f"metadata is {values.describe(value)}; give a dict of strings")
    for text in (*value, *value.values()):
        if not isinstance(text, str):
            raise ArgumentTypeError(
                f"metadata holds {values.describe(text)}; its keys and values must be strings"
            )
    return dict(value)


def _host_floats(p: AllPrimitives, name: str, value: Any) -> NDArray[np.float64]:
    host = arrays.on_host(p, name, value)
    if host.dtype.name not in NUMBERS:
        raise ArgumentTypeError(f"{name} has dtype {host.dtype}; it must hold numbers")
    return host.astype(np.float64)


def entropy(
    p: AllPrimitives, value: Any, batch: int, tokens: int | None = None
) -> NDArray[np.float32]:
    host = _host_floats(p, "entropy", value)
    if tokens is None:
        tokens = host.shape[-1] if host.ndim else 1
    arrays.expect_shape("entropy", host.shape, (batch, tokens), "one number a row and token")
    if (np.abs(host) > FLOAT32_MAX).any():
        raise ArgumentError("entropy is infinite somewhere; it must be finite, or NaN for none")
    return host.astype(np.float32)


def scores(p: AllPrimitives, value: Any, lengths: HostInts) -> list[NDArray[np.float64]]:
    """Each row's scores, without its padding."""
    host = _host_floats(p, "scores", value)
    shape = len(lengths), int(lengths.max(initial=0))
    arrays.expect_shape("scores", host.shape, shape, "one number a row and held slot")
    rows = [row[:length] for row, length in zip(host, lengths, strict=True)]
    if any(np.isnan(row).any() for row in rows):
        raise ArgumentError(
            "scores is NaN for a held token; give inf to keep it, or -inf to drop it"
        )
    return rows


def budget(value: Any, keep_first: Any, keep_recent: Any, longest: int) -> tuple[int, int, int]:
    count = values.integer("budget", value, 0)
    first, recent = (
        values.integer("keep_first", keep_first, 0),
        values.integer("keep_recent", keep_recent, 0),
    )
    if count < min(first + recent, longest):
        raise ArgumentError(
            f"budget is {count}, but keep_first and keep_recent protect {first} + {recent} tokens; "
            "raise it or lower them"
        )
    return count, first, recent


def path(value: Any) -> Path:
    if not isinstance(value, str | bytes | os.PathLike):
        raise ArgumentTypeError(f"path is {values.describe(value)}; it must be a string or a Path")
    text = os.fsdecode(value)
    if "\0" in text or not os.path.basename(text):  # `Path` would drop a last slash.
        raise ArgumentError(f"path is {text!r}; it must be the name of a file")
    return Path(os.path.expanduser(text))
