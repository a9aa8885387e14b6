"""Reads and writes a safetensors file in pieces, which that library does only for whole tensors."""

import json
import math
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...backend_api.dtypes import numpy_dtype
from ...backend_api.errors import ArgumentError

STORED_AS = {
    "uint8": "U8",
    "int64": "I64",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
}
_DTYPE_OF = {stored: name for name, stored in STORED_AS.items()}
_MAX_HEADER_BYTES = 100_000_000  # The library opens no file with a longer one.
_BYTES_AT_ONCE = 2**22


class Tensor(NamedTuple):
    """One to write. `pieces` gives its elements in row-major order."""

    dtype: str
    shape: tuple[int, ...]
    pieces: Iterable[NDArray[Any]]


def _header(metadata: Mapping[str, str], entries: Mapping[str, object]) -> bytes:
    text = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER_BYTES:
        raise ArgumentError(f"metadata takes {len(text)} bytes; a file has room for under 100 MB")
    return len(text).to_bytes(8, "little") + text


def write(file: BinaryIO, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """Adds `crc32` to the metadata: over its `settings`, and then the tensors in order of name."""
    sizes = {name: numpy_dtype(x.dtype).itemsize for name, x in tensors.items()}
    entries: dict[str, dict[str, Any]] = {}
    end = 0
    for name in sorted(tensors, key=lambda name: (-sizes[name], name)):  # So that all are aligned.
        dtype, shape, _ = tensors[name]
        start, end = end, end + math.prod(shape) * sizes[name]
        entries[name] = {"dtype": STORED_AS[dtype], "shape": shape, "data_offsets": [start, end]}

    data_start = len(_header({**metadata, "crc32": "0" * 8}, entries))
    checksum = zlib.crc32(metadata["settings"].encode())
    for name in sorted(tensors):
        file.seek(data_start + entries[name]["data_offsets"][0])
        for piece in tensors[name].pieces:
            data = np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data
            checksum = zlib.crc32(data, checksum)
            file.write(data)
    file.seek(0)
    file.write(_header({**metadata, "crc32": f"{checksum:08x}"}, entries))


class Reader:
    """Of a file whose header the library has checked against its size."""

    def __init__(self, file: BinaryIO) -> None:
        length = int.from_bytes(file.read(8), "little")
        self._file, self._data_start = file, 8 + length
        self._entries: dict[str, Any] = json.loads(file.read(length))
        self.metadata: dict[str, str] = self._entries.pop("__metadata__", None) or {}
        self.layout: dict[str, tuple[str, tuple[int, ...]]] = {
            name: (entry["dtype"], tuple(entry["shape"])) for name, entry in self._entries.items()
        }
        """Each tensor's dtype, as safetensors spells it, and shape."""

    def checksum(self) -> str:
        total = zlib.crc32(self.metadata["settings"].encode())
        for name in sorted(self._entries):
            start, end = self._entries[name]["data_offsets"]
            self._file.seek(self._data_start + start)
            for place in range(start, end, _BYTES_AT_ONCE):
                total = zlib.crc32(self._file.read(min(_BYTES_AT_ONCE, end - place)), total)
        return f"{total:08x}"

    def elements(self, name: str, first: int, shape: tuple[int, ...]) -> NDArray[Any]:
        """As many of a tensor's elements as fill `shape`, from element `first` on."""
        dtype = numpy_dtype(_DTYPE_OF[self.layout[name][0]])
        start = self._entries[name]["data_offsets"][0] + first * dtype.itemsize
        self._file.seek(self._data_start + start)
        data = self._file.read(math.prod(shape) * dtype.itemsize)
        return np.frombuffer(data, dtype).reshape(shape)

    def tensor(self, name: str) -> NDArray[Any]:
        return self.elements(name, 0, self.layout[name][1]).copy()
