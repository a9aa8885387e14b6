"""Puts our kernels in the modules for which transformers has no interface.

Such a module gets a subclass of its class, whose `forward` is the same code with some of its global
names bound anew. The original class and its module are untouched, so other models are too.
"""

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import torch
from transformers import PreTrainedModel

from . import indexer, latent, recurrent

Function = Callable[..., Any]


class Adapted:
    """The mark of those subclasses."""

    original: type
    has_delta_rule: bool

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_adapted, (self.original,), self.__getstate__()


def _new_adapted(original: type) -> Any:
    return object.__new__(_adapted_class(original))


def rebound(function: Any, names: dict[str, Any]) -> Function:
    """A copy of a function that finds these in place of its globals. Its decorators stay."""
    inner, scope = getattr(function, "__wrapped__", None), function.__globals__
    cells = function.__closure__
    if inner is None:
        # Given a `__name__`, torch.compile would look the globals up in that module.
        scope = {name: x for name, x in scope.items() if name != "__name__"} | names
    elif cells:
        cells = tuple(
            CellType(rebound(inner, names)) if x.cell_contents is inner else x for x in cells
        )
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)


@functools.cache
def _adapted_class(original: Any) -> Any:
    code = inspect.unwrap(original.forward)
    if not isinstance(code, FunctionType) or not code.__module__.startswith("transformers."):
        return original
    used, theirs = set(code.__code__.co_names), code.__globals__
    names: dict[str, Any] = {
        name: functools.partial(recurrent.delta_rule, theirs[name])
        for name in used & recurrent.DELTA_RULES
    }
    members: dict[str, Any] = {"original": original, "has_delta_rule": bool(names)}
    # A layer with another kind of recurrence, such as Mamba's, stays whole as it is.
    if (name := "causal_conv1d_forward") in used and (names or "Conv" in original.__name__):
        names[name] = functools.partial(recurrent.convolve, theirs[name])
    if (name := "build_attention_mask_from_topk") in used:
        names[name] = functools.partial(indexer.lazy_mask, theirs[name])
    if names:
        members["forward"] = rebound(original.forward, names)
    if "prepare_indexer_keys" in used:
        members["forward"] = indexer.for_each_request(original.forward)
    if "expand_kv" in used:
        members["expand_kv"] = latent.expand_lazily(original.expand_kv)
    if members.keys() == {"original", "has_delta_rule"}:
        return original
    return type(original.__name__, (Adapted, original), members)


def adapt(module: torch.nn.Module, is_ours: bool = False) -> None:
    """Make a model's modules follow the attention of the nearest model around them."""
    if isinstance(module, PreTrainedModel):
        is_ours = module.config._attn_implementation == "anyattn"
    if is_ours and not isinstance(module, Adapted):
        module.__class__ = _adapted_class(module.__class__)
    elif not is_ours and "original" in vars(type(module)) and isinstance(module, Adapted):
        module.__class__ = module.original
    for child in module.children():
        adapt(child, is_ours)


def adapt_models_as_they_load() -> None:
    def then_adapt(theirs: Function) -> Function:
        @functools.wraps(theirs)
        def method(model: Any, *args: Any, **kwargs: Any) -> Any:
            result = theirs(model, *args, **kwargs)
            adapt(model)
            return result

        return method

    for name in "post_init", "set_attn_implementation":
        setattr(PreTrainedModel, name, then_adapt(getattr(PreTrainedModel, name)))
