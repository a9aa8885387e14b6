"""The mask function that transformers calls: each model gets the kind of mask it understands."""

import functools
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import MODEL_MAPPING, PreTrainedModel
from transformers.masking_utils import causal_mask_function, eager_mask, sdpa_mask
from transformers.utils.import_utils import is_tracing

from ..backend_api import ArgumentError
from .packed_masks import PackedMask, PackedOffset
from .range_mask import RangeMask
from .ranges import find_ranges

LEAST_QUERIES = 128
"""A mask for fewer is small, and takes less time to build than its ranges take to find."""

Style = Literal["sdpa", "eager", "own attention"]


def _model_class(config_class: type) -> Any:
    """The class of model nearest to a config, which is all that a mask function is given."""
    # The mapping goes by name, which a config from elsewhere may share with one of theirs.
    is_theirs = config_class.__module__.startswith("transformers.")
    if is_theirs and isinstance(registered := MODEL_MAPPING.get(config_class, None), type):
        return registered
    models = PreTrainedModel.__subclasses__()
    for model in models:  # The list grows as it is walked, so base classes come first.
        models.extend(model.__subclasses__())
    for base in config_class.__mro__:
        package = base.__module__.rpartition(".")[0]
        exact = [x for x in models if x.config_class is base]
        # The part of a model that a sub-config describes may have no class of its own.
        beside = [x for x in models if x.__module__.startswith(f"{package}.modeling_")]
        if found := exact or beside:
            return found[0]
    return None


@functools.cache
def _style(config_class: type) -> Style:
    model = _model_class(config_class)
    if model is None:
        return "eager"
    if model._supports_attention_backend:
        # Flash attention is given no causal mask either, and unlike sdpa it has sinks.
        return "sdpa" if model._supports_sdpa or model._supports_flash_attn else "eager"
    if model._can_set_attn_implementation():
        return "sdpa" if model._supports_sdpa else "eager"
    # That test reads the source, which a user's own class may not have.
    is_certain = model.__module__.startswith("transformers.") and not model._supports_sdpa
    return "own attention" if is_certain else "eager"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _constant_style(config_class: type) -> Style:
    """Dynamo would trace through the cache, and can't follow what is behind it."""
    return _style(config_class)


def attention_mask(*, config: Any = None, **options: Any) -> Tensor | PackedMask | None:
    """A mask is complete. None leaves it to each attention module's `is_causal`."""
    style = _constant_style(config.__class__)
    if style == "own attention":
        raise ArgumentError(
            f"{config.model_type} models have attention code of their own; "
            'load this one without attn_implementation="anyattn"'
        )
    if type(options.get("q_offset")) is PackedOffset:
        return PackedMask(options.get("mask_function", causal_mask_function))
    if style == "eager":
        # Such a model may add the mask to scores of its own, and its `is_causal` may be wrong.
        return _additive_mask(**options)
    if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        options["allow_is_causal_skip"] = False  # Its modules deny that a causal mask is causal.
    # `is_tracing` is slow, but a compiler must not be asked about a length that it leaves open.
    queries = options["q_length"]
    if torch.compiler.is_compiling() or (type(queries) is int and queries < LEAST_QUERIES):
        return sdpa_mask(config=config, **options)
    if is_tracing() or queries < LEAST_QUERIES:
        return sdpa_mask(config=config, **options)
    return _range_mask(config=config, **options)


def _every_key(sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return torch.ones_like(key, dtype=torch.bool)


def _range_mask(**options: Any) -> Tensor | None:
    # This gives None where transformers would, and otherwise the padding, broadcast over queries.
    padding = sdpa_mask(**options | {"mask_function": _every_key, "use_vmap": False})
    if padding is None:
        return None
    if padding.is_meta or is_tracing(padding) or not padding.numel():
        return sdpa_mask(**options)
    function = options.get("mask_function", causal_mask_function)
    offsets = int(options.get("q_offset", 0)), int(options.get("kv_offset", 0))
    ranges = find_ranges(function, padding[:, 0, 0], options["q_length"], *offsets)
    return sdpa_mask(**options) if ranges is None else RangeMask(ranges)


def _additive_mask(**options: Any) -> Tensor:
    mask = eager_mask(**options)
    if mask is None:
        zero = torch.zeros((), dtype=options.get("dtype"), device=options.get("device"))
        return zero.expand(options["batch_size"], 1, options["q_length"], options["kv_length"])
    return mask
