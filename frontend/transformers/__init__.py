"""Importing this registers `attn_implementation="anyattn"` with transformers."""

from . import versions  # noqa: F401 - The imports below would fail less clearly.

# isort: split
from transformers import AttentionInterface, AttentionMaskInterface

from .adapters import adapt_models_as_they_load
from .attention import attention_forward
from .batching import allow_continuous_batching
from .cache import PagedCache
from .loading import check_models_as_they_load
from .masks import attention_mask
from .requests import forward

__all__ = ["PagedCache", "forward"]

AttentionInterface.register("anyattn", attention_forward)
# Without a mask function, transformers makes no mask, and padding and windows silently vanish.
AttentionMaskInterface.register("anyattn", attention_mask)
check_models_as_they_load()
adapt_models_as_they_load()
allow_continuous_batching()
