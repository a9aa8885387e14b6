"""Saved caches: one safetensors file, in the format that docs/cache.md lays out."""

import json
import os
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ...backend_api.checks.arrays import MAX_POSITION
from ...backend_api.codes import CODECS
from ...backend_api.dtypes import FLOATS, HALVES, numpy_dtype
from ...backend_api.errors import ArgumentError
from ...backend_api.primitives import AllPrimitives
from .pool import Pool, pages_for
from .sequence import Sequence
from .state import Cache, Update

FORMAT, VERSION = "anyattn-kv-cache", 1

Tensors = dict[str, NDArray[Any]]
_PLANES = ("keys", "values", "key_scales", "value_scales")
_STORED_AS = {"float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64"}


class _Unreadable(Exception):
    """Says what is wrong with a file."""


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise _Unreadable(f"is inconsistent: {fault}")


def _checksum(settings: str, tensors: Tensors) -> str:
    total = zlib.crc32(settings.encode())
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].ravel().view(np.uint8), total)  # type: ignore[arg-type]
    return f"{total:08x}"


def _joined(parts: list[NDArray[Any]], dtype: type) -> NDArray[Any]:
    return np.concatenate([np.zeros(0, dtype), *parts])


def save(cache: Cache, path: Path) -> None:
    pool, sequences, last = cache.pool, cache.sequences, cache.ragged_update
    if pool.num_layers > 1:
        raise ArgumentError("cache has several layers, which format 1 has no place for")
    with pool.lock:
        planes = pool.read(
            0, _joined([sequence.slots(0, sequence.length) for sequence in sequences], np.int32)
        )
    tensors: Tensors = {
        # safetensors would scramble an array that isn't sequence-major.
        **{
            name: np.ascontiguousarray(pool.p.to_numpy(x))
            for name, x in zip(_PLANES, planes, strict=False)
        },
        "positions": _joined([sequence.positions for sequence in sequences], np.int64),
        "entropy": _joined([sequence.entropy for sequence in sequences], np.float32),
        "lengths": cache.lengths,
        "next_positions": cache.next_positions,
        "window_floors": np.array([sequence.window_floor for sequence in sequences], np.int64),
        "next_entropy": np.array([sequence.next_entropy for sequence in sequences], np.float32),
        "last_lengths": last.lengths if last else np.zeros(len(sequences), np.int64),
    }
    settings = json.dumps(
        {
            "dtype": pool.dtype,
            "codec": pool.codec,
            "max_seq_len": cache.max_seq_len,
            "window_size": cache.window_size,
            "last_tokens": last.tokens if last else None,
            "has_entropy": cache.was_given_entropy,
        }
    )
    metadata = {"format": FORMAT, "version": str(VERSION), "settings": settings}
    path = path.resolve()  # Through a link, it is the target that gets replaced.
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=path.parent) as folder:
        draft = Path(folder, "cache")
        draft.touch()
        mode = (path if path.is_file() else draft).stat().st_mode  # safetensors would set its own.
        try:
            save_file(tensors, draft, {**metadata, "crc32": _checksum(settings, tensors)})
        except SafetensorError as error:
            raise OSError(f"{path} could not be written: {error}") from error
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(path)


def load(p: AllPrimitives, path: Path) -> Cache:
    path.open("rb").close()  # For Python's own errors, which name the path.
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            settings = _settings(metadata)
            if settings["dtype"] == "float64" and "float64" not in p.dtypes:
                raise _Unreadable("holds float64, which this backend lacks and would round")
            _check_layout(file, settings)
            numpy_dtype(settings["dtype"])  # NumPy learns of bfloat16 here.
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        _check_sequences(tensors, settings)
        if _checksum(metadata["settings"], tensors) != metadata.get("crc32"):
            raise _Unreadable("is damaged: its checksum doesn't match")
    except SafetensorError as error:
        raise ArgumentError(f"{path} is truncated, or no safetensors file: {error}") from error
    except _Unreadable as error:
        raise ArgumentError(f"{path} {error}") from None
    return _restored(p, tensors, settings)


def _settings(metadata: dict[str, str]) -> dict[str, Any]:
    if metadata.get("format") != FORMAT:
        raise _Unreadable("is a safetensors file, but no cache that save_cache wrote")
    if metadata.get("version") != str(VERSION):
        raise _Unreadable(
            f"has format version {metadata.get('version')}, and this release reads {VERSION}; "
            "it needs a newer anyattn"
        )
    try:
        settings: dict[str, Any] = json.loads(metadata.get("settings", ""))
    except (ValueError, RecursionError) as error:
        raise _Unreadable(f"is inconsistent: its settings are no JSON ({error})") from None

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
    _require(
        isinstance(settings, dict) and set(settings) == set(tests),
        f"its settings must be {list(tests)}",
    )
    for name, is_valid in tests.items():
        _require(is_valid(settings[name]), f"its {name} is {settings[name]!r}")
    return settings


def _check_layout(file: Any, settings: dict[str, Any]) -> None:
    """From the header alone. safetensors has checked that against the file's size."""
    slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    found = {name: (x.get_dtype(), tuple(x.get_shape())) for name, x in slices.items()}
    keys, values, sequences = (
        found.get(name, ("", ()))[1] for name in ("keys", "values", "lengths")
    )
    _require(
        (len(keys), len(values), len(sequences)) == (3, 3, 1),
        "keys, values or lengths is missing or has the wrong rank",
    )
    heads, tokens, _ = keys
    _require(0 < heads * keys[2] * values[2] < 2**48, f"keys has shape {keys} and values {values}")
    stored = "U8" if settings["codec"] else _STORED_AS[settings["dtype"]]
    wanted = {
        "keys": (stored, keys),
        "values": (stored, (heads, tokens, values[2])),
        **dict.fromkeys(_PLANES[2:] if settings["codec"] else (), ("F32", (heads, tokens, 1))),
        "positions": ("I64", (tokens,)),
        "entropy": ("F32", (tokens,)),
        **dict.fromkeys(
            ("lengths", "next_positions", "window_floors", "last_lengths"), ("I64", sequences)
        ),
        "next_entropy": ("F32", sequences),
    }
    for name in sorted({*found, *wanted}):
        own, right = found.get(name, "absent"), wanted.get(name, "absent")
        _require(own == right, f"{name} is {own}, but should be {right}")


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


def _restored(p: AllPrimitives, tensors: Tensors, settings: dict[str, Any]) -> Cache:
    dtype, planes = settings["dtype"], [tensors[name] for name in _PLANES if name in tensors]
    if dtype in HALVES and dtype not in p.dtypes:  # float32 holds every such value.
        dtype = "float32"
        planes = [x if settings["codec"] else x.astype(np.float32) for x in planes]
    pool = Pool(
        p, len(planes[0]), (planes[0].shape[2], planes[1].shape[2]), dtype, settings["codec"]
    )
    counts = np.array([pages_for(n) for n in tensors["lengths"].tolist()], np.int64)
    tables = np.split(pool.free_pages(int(counts.sum())), counts.cumsum())[:-1]
    sequences = []
    for i, (positions, entropy) in enumerate(
        zip(_by_sequence(tensors, "positions"), _by_sequence(tensors, "entropy"), strict=True)
    ):
        sequence = Sequence(
            pool.lease(tables[i]),
            next_position=int(tensors["next_positions"][i]),
            window_floor=int(tensors["window_floors"][i]),
            next_entropy=float(tensors["next_entropy"][i]),
        )
        sequences.append(
            sequence.holding(
                sequence.pages, 0, positions, entropy if settings["has_entropy"] else None
            )
        )
    slots = _joined([sequence.slots(0, sequence.length) for sequence in sequences], np.int32)
    pool.write(0, slots, [p.from_numpy(x) for x in planes])
    tokens = settings["last_tokens"]
    last = None if tokens is None else Update(tokens, tensors["last_lengths"])
    return Cache(
        pool,
        tuple(sequences),
        settings["max_seq_len"],
        settings["window_size"],
        last,
        settings["has_entropy"],
    )
