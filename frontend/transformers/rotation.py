"""Finds out how a model's keys turn with their position, so that held keys can be moved."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

_PROBE_ROWS, _PROBE_DISTANCE = 4, 1000
_TOLERANCE = 0.1
"""As a share of the keys' norm. Rounding stays far below it, and a wrong rotation far above."""


class Rotation(NamedTuple):
    """The channels `first[i]` and `second[i]` turn by `frequencies[i]` radians a position."""

    frequencies: Tensor
    first: slice
    second: slice

    def moved(self, keys: Tensor, distances: Tensor) -> Tensor:
        """keys `[B, H, S, D]`, as if each stood `distances` `[B, S]` later. It is float32."""
        angles = distances[:, None, :, None] * self.frequencies
        keys = keys.to(torch.float32, copy=True)
        cos, sin = angles.cos().to(keys), angles.sin().to(keys)
        x, y = keys[..., self.first], keys[..., self.second]
        keys[..., self.first], keys[..., self.second] = x * cos - y * sin, y * cos + x * sin
        return keys


def trained_length(config: Any) -> int | None:
    """The most positions that the model is meant to see at once, if its config says."""
    length: int | None = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if length and rope.get("rope_type") in ("yarn", "dynamic") and rope.get("factor"):
        original = rope.get("original_max_position_embeddings") or length
        return max(length, int(original * rope["factor"]))
    return length if length and length > 0 else None


@torch.no_grad()  # type: ignore[untyped-decorator]
def find_rotations(decoder: torch.nn.Module, config: Any) -> list[Rotation | None]:
    """For each layer of the cache, or None if no rotation says how its keys depend on position.

    No config says how a model lays out its pairs, or whether it has other kinds of position too.
    So lone tokens go through it at two positions, and a rotation must turn one's keys into the
    other's. A lone token sees only itself, so under relative positions nothing else differs.
    """
    rotary = [x for x in decoder.modules() if hasattr(x, "rope_type")]
    # Multimodal RoPE gives an image fewer positions than tokens.
    if not rotary or any(follows_the_length(x) or hasattr(x, "mrope_section") for x in rotary):
        return []
    distance = min(_PROBE_DISTANCE, (trained_length(config) or _PROBE_DISTANCE) // 2)
    tokens = (torch.arange(1, _PROBE_ROWS + 1) * config.vocab_size // (_PROBE_ROWS + 1)).repeat(2)
    positions = torch.tensor([0, distance]).repeat_interleave(_PROBE_ROWS)
    tokens, positions = (x[:, None].to(decoder.device) for x in (tokens, positions))
    cache = DynamicCache(config=config)
    decoder.forward(input_ids=tokens, position_ids=positions, cache=cache, use_cache=True)
    frequencies = [
        buffer.cpu().double()
        for module in rotary
        for name, buffer in module.named_buffers()
        if name.endswith("inv_freq")
    ]
    return [_fitted(layer.keys, distance, frequencies) for layer in cache.layers]


def follows_the_length(module: torch.nn.Module) -> bool:
    """Whether it is a RoPE whose frequencies change with the length of the text."""
    kinds = str(getattr(module, "rope_type", ""))
    return "dynamic" in kinds or "longrope" in kinds


def _fitted(keys: Tensor | None, distance: int, frequencies: list[Tensor]) -> Rotation | None:
    if keys is None:
        return None
    near, far = keys.cpu().float().chunk(2)

    def error(rotation: Rotation) -> float:
        return float((rotation.moved(near, torch.tensor([[distance]])) - far).norm() / far.norm())

    best = min(_candidates(frequencies, keys.shape[3]), key=error)
    return best if error(best) < _TOLERANCE else None


def _candidates(all_frequencies: list[Tensor], dim: int) -> Iterator[Rotation]:
    yield Rotation(torch.zeros(0), slice(0), slice(0))  # Some layers have no position at all.
    for frequencies, sign in itertools.product(all_frequencies, (1, -1)):
        pairs = len(frequencies)
        for start in {0, dim - 2 * pairs} if 2 * pairs <= dim else ():
            middle, stop = start + pairs, start + 2 * pairs
            yield Rotation(sign * frequencies, slice(start, middle), slice(middle, stop))
            yield Rotation(sign * frequencies, slice(start, stop, 2), slice(start + 1, stop, 2))
