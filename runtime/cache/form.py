"""What a pool holds: each layer's planes, and which layers share their pages."""

import math
from typing import NamedTuple

from ...backend_api.codes import INT4, CodecName, code_bytes, sides_of
from ...backend_api.dtypes import numpy_dtype
from ...backend_api.errors import ArgumentError
from ...backend_api.layers import ConvLayer, DeltaLayer, KVLayer, LatentLayer, Layer, TokenLayer
from ...backend_api.primitives import Shape

PAGE_SIZE = 64
"""Tokens in a page: a whole tile for a kernel, yet cheap to copy on write."""
STATE_WINDOW = 2
"""A recurrent layer needs only what the last token left, as a window of two tokens would."""


class Plane(NamedTuple):
    """An array with an entry for each slot: `[*before, slots, *after]`."""

    name: str
    before: Shape
    after: Shape
    dtype: str

    @property
    def slot_elements(self) -> int:
        return math.prod(self.before) * math.prod(self.after)

    @property
    def slot_bytes(self) -> int:
        return self.slot_elements * numpy_dtype(self.dtype).itemsize


class SectionForm(NamedTuple):
    """Layers that hold the same positions, and so can share a page table."""

    layers: tuple[int, ...]
    window_size: int | None
    holds_states: bool = False
    """A page is then one slot, with the states that one token left."""
    holds_copies: bool = False
    """A page is then one slot, with the exact K and V of a token that also has codes."""

    @property
    def page_size(self) -> int:
        return 1 if self.holds_states or self.holds_copies else PAGE_SIZE


def is_recurrent(layer: Layer) -> bool:
    return isinstance(layer, DeltaLayer | ConvLayer)


def head_sizes(layer: Layer) -> tuple[int, tuple[int, int]]:
    """Of a layer that holds tokens: its KV heads, and the sizes of a key and a value."""
    if isinstance(layer, KVLayer):
        return layer.num_heads, (layer.head_dim, layer.value_dim or layer.head_dim)
    if isinstance(layer, LatentLayer):
        return 1, (layer.head_dim, layer.value_dim)
    assert isinstance(layer, TokenLayer)
    return 1, (layer.width, 0)


class Form(NamedTuple):
    layers: tuple[Layer, ...]
    dtype: str
    codec: CodecName | None

    def with_codec(self, codec: CodecName | None) -> "Form":
        """It has none unless it has a layer that a codec applies to."""
        if isinstance(codec, tuple) and any(isinstance(x, LatentLayer) for x in self.layers):
            raise ArgumentError(
                f"codec is {codec}, but a LatentLayer stores its K and V as one; give one codec"
            )
        applies = any(isinstance(x, KVLayer | LatentLayer) for x in self.layers)
        return self._replace(codec=codec if applies else None)

    def codec_of(self, layer: Layer) -> CodecName | None:
        return self.codec if isinstance(layer, KVLayer | LatentLayer) else None

    def has_copies(self, layer: Layer) -> bool:
        return sides_of(self.codec_of(layer) or "")[0] == INT4

    def planes(self, layer: Layer, of_copies: bool = False) -> list[Plane]:
        """With a codec, those of codes come first, and then one of scales for each."""
        if isinstance(layer, DeltaLayer):
            return [
                Plane("states", (), (layer.num_heads, layer.key_dim, layer.value_dim), "float32")
            ]
        if isinstance(layer, ConvLayer):
            return [Plane("states", (), (layer.width - 1, layer.channels), self.dtype)]
        heads, dims = head_sizes(layer)
        sides = [*zip(("key", "value"), dims, strict=True)][: 1 + isinstance(layer, KVLayer)]
        if of_copies or (codec := self.codec_of(layer)) is None:
            prefix = "exact_" * of_copies
            return [Plane(f"{prefix}{side}s", (heads,), (dim,), self.dtype) for side, dim in sides]
        codes = [
            Plane(f"{side}s", (heads,), (code_bytes(own, dim),), "uint8")
            for (side, dim), own in zip(sides, sides_of(codec), strict=False)
        ]
        return codes + [Plane(f"{side}_scales", (heads,), (1,), "float32") for side, _ in sides]

    def all_planes(self, layer: Layer) -> list[Plane]:
        return self.planes(layer) + (self.planes(layer, True) if self.has_copies(layer) else [])

    def sections(self) -> list[SectionForm]:
        """From the widest window to the narrowest, then any copies, and then any states.

        The first says what a cache's lengths and positions are. So if all the layers are recurrent,
        it is one that has no layers.
        """
        by_window: dict[int | None, list[int]] = {}
        for index, layer in enumerate(self.layers):
            if not is_recurrent(layer):
                by_window.setdefault(getattr(layer, "window_size", None), []).append(index)
        windows = sorted(by_window, key=lambda size: -(size or math.inf))
        sections = [SectionForm((*by_window[x],), x) for x in windows] or [SectionForm((), None)]
        if copied := [index for index, layer in enumerate(self.layers) if self.has_copies(layer)]:
            sections.append(SectionForm((*copied,), None, holds_copies=True))
        if states := [index for index, layer in enumerate(self.layers) if is_recurrent(layer)]:
            sections.append(SectionForm((*states,), STATE_WINDOW, holds_states=True))
        return sections
