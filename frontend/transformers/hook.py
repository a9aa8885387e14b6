"""The hook on a model's decoder that tells a `PagedCache` when a call begins and ends."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..backend_api import ArgumentError
from . import inputs
from .budget import Budget, keep_within_reach
from .layout import IN_MODULES
from .logits import Head, with_states
from .pages import Pages
from .rotation import Rotation, find_rotations, trained_length

_LEAST_PIECE = 256
"""A budget reads a long prompt in pieces of its own size, but shorter ones would be slow."""


@dataclass
class Call:
    """How the hook has changed the inputs of a call, and so must change its output."""

    earlier_states: list[Tensor] = field(default_factory=list)
    rows: Tensor | None = None


class Watched:
    """What the hook needs of a cache."""

    pages: Pages
    budget: Budget | None
    call: Call | None

    def reorder_cache(self, beam_idx: Any) -> None:
        raise NotImplementedError


class DecoderHook:
    """One serves all of a model's caches, and holds none."""

    head: Head
    """Only a budget needs it, since a cache never sees logits."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self._rotations: list[Rotation | None] | None = None
        self.runs_packed = False
        """Whether `forward` has tried the model, and found that it can serve it."""

    @classmethod
    def on(cls, decoder: torch.nn.Module, config: Any) -> "DecoderHook":
        hook = next((x for x in decoder._forward_hooks.values() if isinstance(x, cls)), None)
        if hook is None:
            hook = cls(config)
            decoder.register_forward_pre_hook(hook.before, with_kwargs=True)
            decoder.register_forward_hook(hook, with_kwargs=True, always_call=True)
        return hook

    def before(self, decoder: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        for cache in _caches(args, kwargs):
            pages, budget = cache.pages, cache.budget
            pages.settle(failed=cache.call is not None)  # Ctrl-C skips the hook at a call's end.
            cache.call = call = Call()
            if (given := inputs.by_name(args, kwargs)) is None:
                break
            mask, tokens = given.get("attention_mask"), inputs.shape(given)[1]
            pages.has_padding |= isinstance(mask, Tensor) and mask.ndim == 2 and not mask.all()
            piece = tokens if budget is None else max(budget.tokens, _LEAST_PIECE)
            may_repeat = pages.end == 0 and inputs.shape(given)[0] > 1
            may_repeat &= pages.layout.own_state != IN_MODULES
            if (may_repeat or tokens > piece) and inputs.can_be_cut(decoder, given):
                if may_repeat:
                    given, call.rows = inputs.distinct_rows(given)
                for stop in reversed(range(tokens - piece, 0, -piece)):
                    own = inputs.tokens_of(given, max(stop - piece, 0), stop)
                    call.earlier_states.append(self._read_piece(decoder, cache, own))
                args, kwargs = (), inputs.tokens_of(given, max(tokens - piece, 0), tokens)
                tokens = min(tokens, piece)
            if budget is not None:
                self.make_way(decoder, pages, tokens)
            return args, kwargs
        return None

    def _read_piece(self, decoder: Any, cache: Any, given: dict[str, Any]) -> Tensor:
        self.make_way(decoder, cache.pages, inputs.shape(given)[1])
        output = decoder.forward(**given)
        _end_step(cache.pages)
        cache.budget.after_call(cache.pages, self.head.entropy(output), may_have_drafts=False)
        return output[0]

    def __call__(self, decoder: Any, args: Any, kwargs: Any, output: Any = None) -> Any:
        for cache in _caches(args, kwargs):
            call, cache.call = cache.call, None
            if output is None or call is None:
                cache.pages.settle(failed=True)
                break
            _end_step(cache.pages)
            if cache.budget is not None:
                cache.budget.after_call(cache.pages, self.head.entropy(output))
            if call.earlier_states:
                output = with_states(output, torch.cat([*call.earlier_states, output[0]], 1))
            if call.rows is not None:
                cache.reorder_cache(call.rows)
                output = with_states(output, output[0][call.rows])
            return output
        return None

    def make_way(self, decoder: Any, pages: Pages, tokens: int) -> None:
        """Before a call of so many tokens on a cache that has a budget."""

        def rotations() -> list[Rotation | None]:
            if self._rotations is None:
                self._rotations = find_rotations(decoder, self._config)
            return self._rotations

        if pages.end and (reach := trained_length(self._config)) is not None:
            keep_within_reach(pages, tokens, reach, rotations)


def _caches(args: Any, kwargs: dict[str, Any]) -> Iterator[Watched]:
    return (x for x in (*args, *kwargs.values()) if isinstance(x, Watched))


def _end_step(pages: Pages) -> None:
    missing = set() if pages.step is None else pages.step.missing
    pages.settle()
    if missing:
        layer = next(name[0] for name, index in pages.layout.indices.items() if index in missing)
        raise ArgumentError(
            f"the call left out layer {layer}, which the model ran when the PagedCache was made, "
            "so the cache is unchanged; make a new one after editing the model"
        )
