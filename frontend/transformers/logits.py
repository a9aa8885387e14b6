"""A model's own logits for any of its decoder's states, whatever it does after the decoder."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..backend_api import ArgumentError

_LOGIT_TOKENS = 64
"""Logits are big, so so many tokens' are made at a time."""


def language_model_of(model: torch.nn.Module) -> torch.nn.Module:
    """The innermost model that goes from tokens to logits. An outer one may insist on an image."""
    outermost = next(x for x in model.modules() if isinstance(x, PreTrainedModel))
    parts = {outermost.get_input_embeddings(), outermost.get_output_embeddings()}
    if not (found := _models_around(outermost, parts)):
        raise ArgumentError("model has no language-model head")
    return found[-1][1]


def decoder_of(model: torch.nn.Module) -> torch.nn.Module:
    """The innermost model that takes tokens. `get_decoder` gives some models whole."""
    outermost = next(x for x in model.modules() if isinstance(x, PreTrainedModel))
    found = _models_around(outermost, {outermost.get_input_embeddings()})
    return found[-1][1] if found else outermost


def with_states(output: Any, states: Tensor) -> Any:
    """A decoder's output, with other last hidden states."""
    if isinstance(output, tuple):
        return states, *output[1:]
    changed = copy.copy(output)
    changed[next(iter(output))] = states
    return changed


def _models_around(model: torch.nn.Module, parts: set[Any]) -> list[tuple[str, torch.nn.Module]]:
    """The models within `model` that hold all these modules, by path, with the innermost last."""
    return [
        (path, x)
        for path, x in model.named_modules()
        if isinstance(x, PreTrainedModel) and parts <= set(x.modules())
    ]


class Head:
    """Runs the model's `forward` on a shallow copy of it, whose decoder returns given states."""

    def __init__(self, model: torch.nn.Module) -> None:
        model, decoder = language_model_of(model), decoder_of(model)
        path = next(path for path, x in model.named_modules() if x is decoder)
        if not path:
            raise ArgumentError("budget needs a model whose decoder is a module of its own")
        # The decoder's hook holds this object, so the model itself here would make a cycle.
        self._path = path.split(".")
        self._model = _shallow_copy(model, self._path, None)

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def entropy(self, output: Any) -> Tensor:
        """`[B, T]`: of the distribution that each token predicts, from the decoder's output."""
        pieces = (self._logits(output, states) for states in output[0].split(_LOGIT_TOKENS, 1))
        return torch.cat([torch.special.entr(x.float().softmax(-1)).sum(-1) for x in pieces], 1)

    def _logits(self, output: Any, states: Tensor) -> Tensor:
        is_tuple, given = isinstance(output, tuple), with_states(output, states)
        model = _shallow_copy(self._model, self._path, lambda *args, **kwargs: given)
        tokens = states.new_zeros(states.shape[:2], dtype=torch.long)
        return model.forward(input_ids=tokens, use_cache=False, return_dict=not is_tuple)[0]


def _shallow_copy(
    module: torch.nn.Module, path: list[str], forward: Callable[..., Any] | None
) -> torch.nn.Module:
    """The modules along the path are copied without their hooks, and the last runs `forward`."""
    twin = object.__new__(type(module))
    torch.nn.Module.__init__(twin)
    state = vars(twin)
    state |= {name: x for name, x in vars(module).items() if "hook" not in name}
    # A wrapper that accelerate or `compile` put on the module would call the original.
    for name in "forward", "_compiled_call_impl":
        state.pop(name, None)
    if path:
        inner = _shallow_copy(module._modules[path[0]], path[1:], forward)
        state["_modules"] = {**module._modules, path[0]: inner}
    else:
        state["forward"] = forward
    return twin
