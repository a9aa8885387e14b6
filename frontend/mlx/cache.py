"""A prompt cache for mlx-lm, on our pages."""

import sys
from typing import Any

from ..backend_api import ArgumentError, ArgumentTypeError
from ..backend_api.checks import cache as cache_checks
from ..backend_api.checks import values as value_checks
from ..backend_api.codes import CodecName
from .functional import backend_named
from .layers import HintedLayer, PagedLayer, Shared
from .pages import Pages
from .stand_ins import reading_pages

_HINTING_MODULES = {"mlx_lm.models.deepseek_v32", "mlx_lm.models.minimax_m3_vl"}


class PagedCache(list[Any]):
    """A `prompt_cache` for mlx-lm's generation, alone or in batches. `codec` is a cache's.

    Layers with full attention share one of our caches, and all others keep mlx-lm's own.
    `copy.deepcopy` gives a cache that shares the pages until it writes to them.
    """

    def __init__(
        self, model: Any, *, codec: CodecName | None = None, backend: str = "metal"
    ) -> None:
        from mlx_lm.models import base, cache

        if not hasattr(model, "layers") or not hasattr(model, "modules"):
            raise ArgumentTypeError(
                f"model is {value_checks.describe(model)}; give one that mlx_lm.load returns"
            )
        modules = {type(module).__module__ for module in model.modules()}
        kind = HintedLayer if modules & _HINTING_MODULES else PagedLayer
        shared = Shared(Pages(backend_named(backend), cache_checks.codec(codec)), 0)

        def paged(layer: Any) -> Any:
            if type(layer) is cache.CacheList:
                return cache.CacheList(*map(paged, layer.caches))
            if type(layer) is not cache.KVCache and not isinstance(layer, PagedLayer):
                return layer
            shared.layers += 1
            return kind(shared, shared.layers - 1)

        super().__init__(map(paged, cache.make_prompt_cache(model)))
        if not shared.layers:
            raise ArgumentError("model has no layer with a plain KV cache; use mlx-lm's own cache")
        function, original = "scaled_dot_product_attention", base.scaled_dot_product_attention
        for name in modules:
            names = vars(sys.modules[name])
            if names.get(function) is original:
                names[function] = reading_pages(base.scaled_dot_product_attention)
