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


def split(model: torch.nn.Module) -> tuple[torch.nn.Module, "Head"]:
    """A model's decoder, and all that follows it. `get_decoder` gives some models whole."""
    outermost = next(x for x in model.modules() if isinstance(x, PreTrainedModel))
    embeddings, head = outermost.get_input_embeddings(), outermost.get_output_embeddings()
    # A multimodal model's own forward may insist on an image, so its language model is taken.
    for _, language_model in _models_around(outermost, {embeddings, head})[-1:]:
        path, decoder = _models_around(language_model, {embeddings})[-1]
        if decoder is not language_model:
            return decoder, Head(language_model, path.split("."))
    raise ArgumentError("budget needs a model with a decoder and a language-model head")


def _models_around(model: torch.nn.Module, parts: set[Any]) -> list[tuple[str, torch.nn.Module]]:
    """The models within `model` that hold all these modules, by path, with the innermost last."""
    return [
        (path, x)
        for path, x in model.named_modules()
        if isinstance(x, PreTrainedModel) and parts <= set(x.modules())
    ]


class Head:
    """Runs the model's `forward` on a shallow copy of it, whose decoder returns given states."""

    def __init__(self, model: torch.nn.Module, path: list[str]) -> None:
        # The decoder's hook holds this object, so the model itself here would make a cycle.
        self._model, self._path = _shallow_copy(model, path, None), path

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def entropy(self, output: Any) -> Tensor:
        """`[B, T]`: of the distribution that each token predicts, from the decoder's output."""
        pieces = (self._logits(output, states) for states in output[0].split(_LOGIT_TOKENS, 1))
        return torch.cat([torch.special.entr(x.float().softmax(-1)).sum(-1) for x in pieces], 1)

    def _logits(self, output: Any, states: Tensor) -> Tensor:
        is_tuple = isinstance(output, tuple)
        if is_tuple:
            given = states, *output[1:]
        else:
            given = copy.copy(output)
            given[next(iter(output))] = states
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
