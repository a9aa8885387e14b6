"""A mask that travels through a model as ranges, and is dense only for code that looks at it."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .ranges import Ranges


class RangeMask(Tensor):  # type: ignore[misc]
    """To a model it is a bool tensor `[B, 1, L, S]`. Any op on it runs on the dense mask."""

    ranges: Ranges | None
    """None once the dense mask has been made, since the model may have edited that."""

    def __new__(cls, mask: Ranges | Tensor) -> Self:
        if isinstance(mask, Ranges):
            (batch, queries), device = mask.starts.shape, mask.device
            shape = batch, 1, queries, mask.keys
        else:
            shape, device = mask.shape, mask.device
        self: Self = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.bool, device=device)
        self.ranges, self._dense = (mask, None) if isinstance(mask, Ranges) else (None, mask)
        return self

    @property
    def dense(self) -> Tensor:
        if self.ranges is not None:
            self._dense, self.ranges = self.ranges.dense(), None
        return self._dense

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda mask: mask.dense, (args, kwargs or {}))
        return op(*args, **kwargs)

    # These two let a compiled layer take the mask as an input.
    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["dense"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *others: Any) -> "RangeMask":
        return RangeMask(inner["dense"])

    # These three don't go through torch's dispatcher.
    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.dense.clone()

    def numpy(self, *, force: bool = False) -> Any:
        return self.dense.numpy(force=force)

    def tolist(self) -> Any:
        return self.dense.tolist()


def for_attention(mask: Tensor, queries: int, keys: int) -> Ranges | Tensor:
    """The ranges of a mask that has them, and that was made for so many queries and keys."""
    if not isinstance(mask, RangeMask):
        return mask
    if torch.compiler.is_compiling():
        return mask.clone()
    if mask.ranges is not None and mask.shape[2:] == (queries, keys):
        return mask.ranges
    return mask.dense
