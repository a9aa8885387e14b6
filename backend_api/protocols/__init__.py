"""What a backend does: five protocols, and `Backend`, which joins them.

No op changes its inputs, the cache ops' cache aside, and an op that raises has changed nothing.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, Self, Unpack

from ..checks.options import AttentionOptions
from ..kernels import Explanation, Kernel
from ..primitives import Array
from .activation import ActivationOps
from .attention import AttentionOps
from .cache import CacheStep, KVCache, KVCacheOps
from .module import ModuleOps
from .tensor import TensorOps

__all__ = [
    "ActivationOps",
    "AttentionOps",
    "Backend",
    "KVCache",
    "KVCacheOps",
    "ModuleOps",
    "TensorOps",
]


class Backend(
    TensorOps[Array],
    ModuleOps[Array],
    ActivationOps[Array],
    AttentionOps[Array],
    KVCacheOps[Array],
    Protocol[Array],
):
    """All the ops on one device, with a say in which kernel runs them."""

    name: str
    device: str
    dtypes: frozenset[str]
    emulated: bool
    """True of an emulator or a software GPU adapter, which selection never picks by itself."""
    details: Mapping[str, str]
    """Facts for `anyattn info` to print."""

    def owns(self, x: object) -> bool:
        """Whether ops take `x` as it is."""

    def kernels(self, op: str) -> tuple[str, ...]:
        """The names of an op's kernels, in the order tried. The fallback is not among them."""

    def explain(self, op: str, /, *args: Any, **kwargs: Any) -> Explanation:
        """Check a call and say what would run it, without running it."""

    def using(self, kernel: str) -> Self:
        """A view that has only this kernel, or with "fallback" none.

        A call that the kernel declines raises. Ops that it doesn't serve run on the fallback.
        """

    def as_strict(self) -> Self:
        """A view that raises when all of an op's kernels decline, instead of falling back."""

    if TYPE_CHECKING:  # A backend of the first release lacks these, and is still a `Backend`.

        def with_kernels(self, *kernels: Kernel) -> Self:
            """A backend like this one, with these kernels first."""

        def attention_mass(
            self,
            q: Array,
            k: Array | KVCache,
            *,
            layer: int = 0,
            **options: Unpack[AttentionOptions[Array]],
        ) -> Array: ...

        def cache_step(self, caches: KVCache | Sequence[KVCache], counts: Any) -> CacheStep[Array]:
            """Append `counts` tokens to the caches' rows and attend, in a `with` block."""


LATER_OPS = "attention_mass", "cache_step"
"""The ops that a backend of the first release lacks."""

_FIRST_OPS = tuple(
    dict.fromkeys(
        name
        for protocol in (TensorOps, ModuleOps, ActivationOps, AttentionOps, KVCacheOps)
        for name in vars(protocol)
        if not name.startswith("_")
    )
)
OPS = (*_FIRST_OPS, *LATER_OPS)
"""The name of every op."""
