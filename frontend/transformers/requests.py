"""One call of an unedited model for many requests, each with any number of new tokens."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ..backend_api import ArgumentError, ArgumentTypeError, OutOfRangeError
from ..backend_api.checks import values
from .cache import PagedCache, decoder_config
from .hook import DecoderHook
from .logits import decoder_of, language_model_of
from .packed_masks import PackedOffset, PackedSlots
from .pages import Pages
from .rotation import follows_the_length
from .step import CannotPackError, ModelStep
from .stepping import SteppingCache

_current: ContextVar["_Packed | None"] = ContextVar("packed requests", default=None)


class _Packed(SteppingCache):
    """The cache that the model is given: that of requests of one pool, in an open step."""

    def __init__(
        self, layers: list[Any], requests: list[Pages], counts: list[int], step: Any
    ) -> None:
        super().__init__(layers=layers)
        self.layout, self._requests, self.counts = requests[0].layout, requests, counts
        self.tokens, device = sum(counts), self.layout.device
        firsts = np.array([x.end for x in requests]) - np.cumsum([0, *counts[:-1]])
        self._offsets = torch.from_numpy(firsts.repeat(counts)).to(device)
        self.positions = (torch.arange(self.tokens, device=device) + self._offsets)[None]
        masks: Any = {
            x: PackedSlots(requests, counts, self.positions, x) for x in requests[0].floors
        }
        shape, bridge = (1, self.tokens), requests[0].bridge
        self.step = ModelStep(self.layout, bridge, step, shape, masks, is_packed=True)
        self.decoder_output: Any = None

    def step_for(self, index: int, batch: int, tokens: int) -> ModelStep:
        if (batch, tokens) != self.step.shape:
            raise CannotPackError("it stores other tokens than those that it is given")
        return self.step

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        """A model adds this to each token's index for its position, so it has an entry for each."""
        return self._offsets

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return PackedOffset()

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return query_length, 0

    def indexer_keys(self, layer: int) -> Iterator[tuple[slice, Tensor]]:
        """For each request: where its new tokens lie, and its indexer's keys `[1, held, D]`."""
        bridge, index = self.step.bridge, self.layout.indices[layer, "indexer"]
        for pages, bounds in zip(
            self._requests, pairwise([0, *accumulate(self.counts)]), strict=True
        ):
            held = bridge.be.get_cache(pages.cache, layer=index)[0]
            yield slice(*bounds), bridge.tensor(held)[:, 0]

    def store_indexer_keys(self, layer: int, keys: Tensor) -> None:
        self.step.waiting[self.layout.indices[layer, "indexer"]] = keys[:, None], None


def forward(
    model: torch.nn.Module, caches: Sequence[PagedCache], tokens: Sequence[Sequence[int]]
) -> Tensor:
    """Add each list of tokens to its cache, and give each one's last logits `[len(caches), vocab]`.

    The lists may have any lengths from 1. Caches that are copies of one `PagedCache` go through the
    model in one call, with no padding. If this raises, no cache has changed.
    """
    config = decoder_config(model)
    lists = _checked_tokens(caches, tokens, model.get_input_embeddings().weight.shape[0])
    language_model, decoder = language_model_of(model), decoder_of(model)
    hook = DecoderHook.on(decoder, config)
    for cache in caches:
        _refuse_unfit(cache, config)
    try:
        with torch.no_grad():
            if not hook.runs_packed:
                _try_out(model, decoder, hook)
            return _forward(language_model, decoder, hook, caches, lists)
    except CannotPackError as error:
        cause = f"forward can't pack the requests of a {config.model_type} model: {error}"
        raise ArgumentError(f"{cause}; use generate") from error


def _forward(
    model: Any, decoder: Any, hook: DecoderHook, caches: Sequence[PagedCache], tokens: list[Any]
) -> Tensor:
    # A budget edits its cache before and after the step, so it works on a copy until all is done.
    requests = [x.pages if x.budget is None else copy.deepcopy(x.pages) for x in caches]
    pools: dict[Any, list[int]] = {}
    for index, pages in enumerate(requests):
        pools.setdefault(pages.layout, []).append(index)
        if pages.rows is not None:
            hook.make_way(decoder, pages, len(tokens[index]))
        pages.cache.rollback = pages.rollback  # type: ignore[attr-defined]
    logits: dict[int, Tensor] = {}
    entropies: dict[int, Tensor] = {}
    # All the pools' steps end together, when nothing else can fail.
    with ExitStack() as steps:
        for indices in pools.values():
            own, counts = [requests[i] for i in indices], [len(tokens[i]) for i in indices]
            step = own[0].bridge.be.cache_step([pages.cache for pages in own], counts)
            packed = _Packed(caches[indices[0]].layers, own, counts, steps.enter_context(step))
            last, output = _run(model, packed, np.concatenate([tokens[i] for i in indices]))
            logits |= zip(indices, last, strict=True)
            if any(pages.rows is not None for pages in own):
                entropy = hook.head.entropy(output).split(counts, 1)
                entropies |= zip(indices, entropy, strict=True)
    for pages, own_tokens in zip(requests, tokens, strict=True):
        pages.advance(len(own_tokens))
    for index, (cache, pages) in enumerate(zip(caches, requests, strict=True)):
        if cache.budget is not None:
            vars(cache.pages).update(vars(pages))
            cache.budget.after_step(cache.pages, entropies[index])
    return torch.stack([logits[index] for index in range(len(caches))])


def _run(model: Any, packed: _Packed, tokens: Any) -> tuple[Tensor, Any]:
    """Each request's last logits, and the decoder's output."""
    device = model.get_input_embeddings().weight.device
    last = torch.tensor([*accumulate(packed.counts)], device=device) - 1
    options = {"position_ids": packed.positions.to(device), "use_cache": True}
    # Without a mask, some models make one whose size they take from `get_seq_length`.
    options["attention_mask"] = torch.ones_like(options["position_ids"])
    if takes_last := _takes(type(model), "logits_to_keep"):
        options["logits_to_keep"] = last
    current = _current.set(packed)
    try:
        logits = model(torch.from_numpy(tokens)[None].to(device), cache=packed, **options)[0][0]
    finally:
        _current.reset(current)
        # The output names the cache, and such a cycle would keep the requests' pages alive.
        output, packed.decoder_output = packed.decoder_output, None
    packed.step.store_all()
    return logits if takes_last else logits[last], output


def _takes(model_class: Any, name: str) -> bool:
    return name in inspect.unwrap(model_class.forward).__code__.co_varnames


def _checked_tokens(caches: Any, tokens: Any, vocabulary: int) -> list[Any]:
    if not isinstance(caches, list | tuple) or not all(isinstance(x, PagedCache) for x in caches):
        raise ArgumentTypeError(f"caches is {values.describe(caches)}; give a list of PagedCache")
    if not caches or len({id(x.pages) for x in caches}) < len(caches):
        raise ArgumentError(
            "caches must have at least one cache, and none twice; use copy.deepcopy"
        )
    if not hasattr(tokens, "__len__") or len(tokens) != len(caches):
        raise ArgumentError(f"tokens must have a list for each of the {len(caches)} caches")
    lists = [np.asarray(x.tolist() if isinstance(x, Tensor) else x) for x in tokens]
    for index, own in enumerate(lists):
        if own.ndim != 1 or not own.size or own.dtype.kind not in "iu":
            raise ArgumentError(f"tokens[{index}] must be a flat list of at least one integer")
        if own.min() < 0 or own.max() >= vocabulary:
            raise OutOfRangeError(f"tokens[{index}] has a token outside 0 to {vocabulary - 1}")
    return [own.astype(np.int64) for own in lists]


def _refuse_unfit(cache: PagedCache, config: Any) -> None:
    pages, layout = cache.pages, cache.layout
    pages.settle()
    pages.refuse_if_broken()
    if layout.model_type not in (config.model_type, ""):
        raise ArgumentError(f"a cache is of a {layout.model_type} model, and not of this one")
    if layout.own_state is not None:
        raise ArgumentError(
            f"forward can't serve this {config.model_type} model, whose {layout.own_state} stays "
            "transformers' own; use generate"
        )
    if pages.end == 0:
        pages.reorder(np.zeros(1, int))
    if len(pages.first_keys) != 1 or pages.has_padding:
        raise ArgumentError("a request's cache must have one row, and no padding")


def _try_out(model: Any, decoder: Any, hook: DecoderHook) -> None:
    """Two requests at different positions. A model that assumes one may fail in any way."""
    if not _takes(type(decoder), "position_ids"):
        raise CannotPackError("it takes no position_ids")
    if any(hasattr(x, "create_position_ids_from_input_ids") for x in decoder.modules()):
        raise CannotPackError("it counts its positions from its tokens")
    language_model, caches = (
        language_model_of(model),
        [root := PagedCache(model), copy.deepcopy(root)],
    )
    try:
        for counts in (3, 1), (1, 2):
            _forward(language_model, decoder, hook, caches, [np.ones(x, int) for x in counts])
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise CannotPackError(str(error)) from error
    decoder.register_forward_hook(_keep_output)
    for module in filter(follows_the_length, decoder.modules()):
        module.register_forward_hook(_rotate_each_request, with_kwargs=True)
    hook.runs_packed = True


def _keep_output(decoder: Any, args: Any, output: Any) -> None:
    if not torch.compiler.is_compiling() and (packed := _current.get()) is not None:
        packed.decoder_output = output


def _rotate_each_request(rotary: Any, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    """Its frequencies follow the longest position that it is given, and so each request's own."""
    if torch.compiler.is_compiling() or (packed := _current.get()) is None:
        return None
    bound, parts = inspect.signature(rotary.forward).bind(*args, **kwargs), []
    for positions in bound.arguments["position_ids"].split(packed.counts, -1):
        # A short call first makes dynamic RoPE forget the length of the request before.
        for each in positions[..., :1] * 0, positions:
            bound.arguments["position_ids"] = each
            part = rotary.forward(*bound.args, **bound.kwargs)
        parts.append(part)
    return tree_map(lambda *each: torch.cat(each, -2), *parts)
