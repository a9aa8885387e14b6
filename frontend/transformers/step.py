"""A step of the backend, as one call of a model uses it."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from ..backend_api import ArgumentError
from ..torch.bridge import Bridge, Underivable
from .layout import Layout

_NO_GRADIENT = "no gradient flows through a PagedCache; train without one"


class CannotPackError(ArgumentError):
    """Says why a model can't take several requests at once. `forward` adds the model's name."""


class Masks(Protocol):
    """Turns the masks of the layers with one window into what the step takes."""

    def options(self, given: dict[str, Any], queries: int) -> dict[str, Any]: ...

    def columns(self) -> int:
        """How many keys transformers' own cache would give such a layer."""


def array_maker(layout: Layout, bridge: Bridge) -> Callable[[Tensor | None], Any]:
    """From a layer's tensor to the backend's array, on the pool's device."""
    if not layout.is_spread:
        return bridge.array
    return lambda x: bridge.array(None if x is None else x.to(layout.device))


def underivable(x: Tensor, *inputs: Tensor | None) -> Tensor:
    if not torch.is_grad_enabled():
        return x
    return Underivable.apply(_NO_GRADIENT, lambda *_: x, *inputs)


class ModelStep:
    """Its tensors have transformers' batch axis, and the backend's have the rows end to end.

    transformers gives a layer's K and V to its cache, and the queries to attention later, while a
    step takes all three at once. So K and V wait here.
    """

    def __init__(
        self,
        layout: Layout,
        bridge: Bridge,
        step: Any,
        shape: tuple[int, int],
        masks: dict[int | None, Masks],
        is_packed: bool = False,
    ) -> None:
        self.layout, self.bridge, self.shape, self.masks = layout, bridge, shape, masks
        self.is_packed = is_packed
        """Whether its one row has the tokens of several requests."""
        self.step = step
        """None once it has ended."""
        self.missing = set(range(len(layout.records)))
        """The records for which the model has given nothing yet."""
        self.waiting: dict[int, tuple[Tensor, Tensor | None]] = {}
        self.read_after: Callable[..., Any] | None = None
        """Reads the cache after the step has ended, for as long as nothing else changes that."""
        self.array = array_maker(layout, bridge)

    def _packed(self, x: Tensor | None) -> Any:
        """`[B, H, T, ...]` as the backend's `[1, H, B * T, ...]`."""
        if self.shape[0] != 1 and x is not None:
            x = x.transpose(0, 1).flatten(1, 2)[None]
        return self.array(x)

    def _unpacked(self, out: Any, like: Tensor) -> Tensor:
        x = self.bridge.tensor(out)
        if self.shape[0] != 1:
            x = x[0].unflatten(1, self.shape).transpose(0, 1)
        return x.to(like.device) if self.layout.is_spread else x

    def attend(self, index: int, query: Tensor, options: dict[str, Any]) -> Tensor:
        """query is `[B, Hq, T, D]`. The layer may have been stored by an earlier one."""
        k, v = self.waiting.get(index, (None, None))
        if "sinks" in options:
            options["sinks"] = self.array(options["sinks"])
        if "key_indices" in options:
            options["key_indices"] = self._packed(options["key_indices"])
        pack = self.array if self.shape[0] == 1 else self._packed
        operands = pack(query), pack(k), pack(v)
        out = self.bridge.run(self.step.attention, *operands, layer=index, **options)
        self.waiting.pop(index, None)
        return self._unpacked(out, query)

    def store(self, index: int) -> None:
        if (waiting := self.waiting.get(index)) is not None:
            self.bridge.run(self.step.store, *map(self._packed, waiting), layer=index)
            del self.waiting[index]

    def store_all(self) -> None:
        for index in list(self.waiting):
            self.store(index)

    def read(self, index: int, like: Tensor) -> list[Tensor]:
        """Copies of all that a layer holds, as `[B, H, S, D]`."""
        if self.is_packed:
            raise CannotPackError("it computes on its cached keys before attention")
        if (read := self.read_after if self.step is None else self.step.read) is None:
            raise ArgumentError(
                "keys from a PagedCache's update were used after the cache changed again; "
                "use transformers' own cache"
            )
        self.store(index)
        return [self.bridge.tensor(x).to(like) for x in read(layer=index) if x is not None]

    def causal_conv1d(self, index: int, x: Tensor, *weights: Any, activation: str | None) -> Tensor:
        """x is `[B, T, C]`."""
        dtype = self.layout.dtype
        own = x.to(dtype).flatten(0, 1)[None]
        taps = (w if w is None or w.dtype == dtype else w.float() for w in weights)
        operands = map(self.array, (own, *taps))
        out = self.bridge.run(
            self.step.causal_conv1d, *operands, layer=index, activation=activation
        )
        return underivable(self.bridge.tensor(out).view(x.shape).to(x), x, *weights)

    def gated_delta_rule(self, index: int, *operands: Tensor, normalize: bool) -> Tensor:
        packed = map(self._packed, operands)
        out = self.bridge.run(self.step.gated_delta_rule, *packed, layer=index, normalize=normalize)
        return underivable(self._unpacked(out, operands[2]), *operands)
