"""A cache op's `layer` is data, so its signature is checked against each kind of layer it meets."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ...backend_api.checks import values
from ...backend_api.errors import ArgumentError
from ...backend_api.layers import Layer

Checked = TypeVar("Checked")
Kinds = tuple[type, ...]


def expect_kind(op: str, layer: int, record: Layer, kinds: Kinds) -> None:
    if not isinstance(record, kinds):
        names = " or ".join(kind.__name__ for kind in kinds)
        raise ArgumentError(f"layer {layer} is a {type(record).__name__}; {op} needs a {names}")


class ByLayer(Generic[Checked]):
    """Keeps `check(record, *operands)` for each different record among the `layers`."""

    def __init__(
        self, op: str, layers: tuple[Layer, ...], kinds: Kinds, check: Callable[..., Checked]
    ) -> None:
        self._op, self._layers, self._kinds, self._check = op, layers, kinds, check
        self._by_record: dict[Layer, Checked] = {}
        self._by_number: dict[int, tuple[int, Checked]] = {}

    def of(self, layer: Any, *operands: Any) -> tuple[int, Checked]:
        """Gives the layer as a plain int too."""
        if type(layer) is int and layer in self._by_number:
            return self._by_number[layer]
        layer = values.integer("layer", layer, 0, len(self._layers) - 1)
        expect_kind(self._op, layer, record := self._layers[layer], self._kinds)
        if record not in self._by_record:
            self._by_record[record] = self._check(record, *operands)
        return self._by_number.setdefault(layer, (layer, self._by_record[record]))
