"""Seeded descriptions of arrays, and the session that makes them on a backend or an oracle."""

import functools
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backend_api.codes import LARGEST, code_values
from ..backend_api.dtypes import numpy_dtype
from ..backend_api.primitives import Shape
from .oracle.quantization import nearest_int4, turned

LAYOUTS = ("packed", "swapped", "transposed", "stepped", "reversed", "broadcast")
RUN_DTYPE = object()
"""As an argument: the name of the dtype that the case is being run in."""

Seed = tuple[int, ...]


@functools.lru_cache(maxsize=64)
def _draws(distribution: str, shape: Shape, seed: Seed) -> Any:
    """Remembered, since every dtype, kernel and oracle run of a case wants the same ones."""
    return getattr(np.random.default_rng(seed), distribution)(shape)


@dataclass(frozen=True, kw_only=True)
class Input:
    dtype: str | None = None
    """By default, the dtype that the case is being run in."""
    layout: str = "packed"

    def values(self, seed: Seed, dtype: str) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class Normal(Input):
    """Gaussian noise, with a share `holes` of it replaced by -inf."""

    shape: Shape
    scale: float = 1
    mean: float = 0
    holes: float = 0

    def values(self, seed: Seed, dtype: str) -> Any:
        noise = _draws("standard_normal", self.shape, seed) * self.scale + self.mean
        if not self.holes:
            return noise
        return np.where(_draws("random", self.shape, (*seed, 1)) < self.holes, -np.inf, noise)


@dataclass(frozen=True)
class Uniform(Input):
    shape: Shape
    low: float
    high: float

    def values(self, seed: Seed, dtype: str) -> Any:
        return self.low + _draws("random", self.shape, seed) * (self.high - self.low)


@dataclass(frozen=True)
class Mask(Input):
    """True with probability `share`."""

    shape: Shape
    share: float = 0.7
    dtype: str | None = field(default="bool", kw_only=True)

    def values(self, seed: Seed, dtype: str) -> Any:
        return _draws("random", self.shape, seed) < self.share


@functools.lru_cache(maxsize=64)
def _near_int4(shape: Shape, split: int | None, seed: Seed) -> Any:
    """Noise, drawn toward its levels. A vector whose codes a nudge would change is drawn again."""
    rng, vectors = np.random.default_rng(seed), np.zeros(shape)
    left = np.ones(shape[:-1], bool)
    while left.any():
        noise = rng.standard_normal((left.sum(), shape[-1])) * rng.uniform(0.5, 1, (left.sum(), 1))
        vectors[left] = own = 0.9 * nearest_int4(noise) + 0.1 * noise
        nudged = nearest_int4(own + rng.normal(0, 0.003, (4, *own.shape)))
        left[left] = (np.abs(nudged - nearest_int4(own)) > 0.02).any((0, 2))
    return turned(vectors, split, back=True)


@dataclass(frozen=True)
class NearCodes(Input):
    """Vectors that lie close to what a codec can hold.

    So every right backend rounds them alike, however its division rounds. Near a tie, it might not.
    """

    shape: Shape
    codec: str
    split: int | None = None  # where a latent's V ends

    def values(self, seed: Seed, dtype: str) -> Any:
        if self.codec == "int4":
            return _near_int4(self.shape, self.split, seed)
        picks, jitter, sizes = _draws("random", (3, *self.shape), seed)
        grid = code_values(self.codec)
        grid = grid[np.abs(grid) <= LARGEST[self.codec]]
        codes = grid[(picks * len(grid)).astype(int)].astype(np.float64)
        codes *= 1 - jitter / (100 if self.codec == "fp8" else 1000)
        codes[..., 0] = LARGEST[self.codec]
        return codes * 2.0 ** -(7 + (sizes[..., :1] * 3).astype(int))


@dataclass(frozen=True)
class Given(Input):
    """Stated values. With `of_max`, they are fractions of the dtype's largest number."""

    data: Any
    of_max: bool = False

    def values(self, seed: Seed, dtype: str) -> Any:
        return np.asarray(self.data) * float(float_info(dtype).max) if self.of_max else self.data


def float_info(dtype: str) -> Any:
    import ml_dtypes  # Slow to import, and `anyattn info` imports this module.

    return ml_dtypes.finfo(numpy_dtype(dtype))  # type: ignore[no-untyped-call]


class Session:
    """One run of a case. Sessions of one case draw the same values in the same order."""

    def __init__(self, be: Any, dtype: str, seed: str) -> None:
        self.be, self.dtype = be, dtype
        self._name, self._seed = seed, zlib.crc32(seed.encode())
        self.made: list[tuple[Any, NDArray[Any]]] = []
        """Each array given to the backend, and what it must still hold at the end."""
        self.layouts: dict[int, str] = {}
        """The layout of each of those arrays that isn't packed, by its `id`."""

    @functools.cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng([self._seed, 2**31])

    def __call__(self, spec: Any) -> Any:
        """An `Input` as an array, also within a list; anything else as it is."""
        if isinstance(spec, list):
            return [self(item) for item in spec]
        if not isinstance(spec, Input):
            return self.dtype if spec is RUN_DTYPE else spec
        dtype = spec.dtype or self.dtype
        with np.errstate(all="ignore"):
            host = np.asarray(spec.values((self._seed, len(self.made)), dtype)).astype(
                numpy_dtype(dtype)
            )
        if spec.layout == "broadcast" and host.ndim:
            host = np.broadcast_to(host[:1], host.shape)
        array = self._laid_out(host, spec.layout if host.ndim else "packed")
        self.made.append((array, host.copy()))
        if spec.layout != "packed":
            self.layouts[id(array)] = spec.layout
        return array

    def beside(self, be: Any) -> "Session":
        """A session that draws the same values from the start, for an oracle."""
        return Session(be, self.dtype, self._name)

    def normal(self, *shape: int) -> Any:
        return self(Normal(shape))

    def _upload(self, host: NDArray[Any]) -> Any:
        host.flags.writeable = False
        return self.be.asarray(host)

    def _laid_out(self, host: NDArray[Any], layout: str) -> Any:
        """Views are made with the backend's own ops, since an upload may pack its input."""
        be, axes = self.be, list(range(host.ndim))
        if layout == "stepped":
            return be.slice(self._upload(host.repeat(2, -1)), -1, None, None, 2)
        if layout == "reversed":
            return self._upload(np.flip(np.flip(host).copy()))
        if layout == "broadcast":
            return be.expand(self._upload(host[:1].copy()), host.shape)
        if layout == "transposed":
            axes.reverse()
        elif layout == "swapped":  # As [B, L, H, D] is to [B, H, L, D].
            axes[-3:-1] = reversed(axes[-3:-1])
        else:
            return self._upload(host)
        return be.permute(self._upload(host.transpose(axes).copy()), axes)
