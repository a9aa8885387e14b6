"""Keeps caches out of MLX's transforms.

A transform runs Python code once, on stand-ins. A cache would keep those, which have no values, and
a compiled function would go on seeing the cache as it was.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import mlx.core as mx
from mlx.utils import tree_flatten

from ...backend_api import ArgumentError
from ...backend_api.checks.options import spells_out
from ...runtime.backend import GenericBackend
from ...runtime.stand_ins import mapped


def _stand_in() -> mx.array:
    """An input of a trace that has ended. MLX takes it for a tracer during any later transform."""
    kept: list[mx.array] = []

    def keep(x: mx.array) -> mx.array:
        kept.append(x)
        return x

    mx.export_function(lambda record: None, keep, mx.array(0))
    return kept[0]


_STAND_IN = _stand_in()
_probe = threading.local()


@mx.compile
def _note_a_run(x: mx.array) -> mx.array:
    _probe.ran = True
    return x


def refuse_transform() -> None:
    """MLX has no function that says whether this thread is inside a transform."""
    # A compiled function runs its Python code only at first, for a tracer, or if compiling is off.
    _probe.ran = False
    _note_a_run(_STAND_IN)
    if not _probe.ran:
        return
    try:  # This always fails, which is slow, but its message tells whether the cause was a tracer.
        mx.async_eval(_STAND_IN)  # type: ignore[no-untyped-call]
    except (ValueError, RuntimeError) as error:
        if "transformation" in str(error):
            raise ArgumentError(
                "a cache can't be used inside mx.compile, mx.grad or another of MLX's transforms; "
                "use it outside them, and pass in the arrays that get_cache gives"
            ) from None


def _outside_transforms(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def checked(*args: Any, **kwargs: Any) -> Any:
        refuse_transform()
        return method(*args, **kwargs)

    return checked


def _refuse_derivative(*_: object) -> NoReturn:
    raise ArgumentError("MLX can't differentiate attention with mods; use anyattn.mlx.attention")


def _underivable(results: Any, *inputs: Any) -> Any:
    """The fallback runs mods on the host, and MLX would take their results for constants."""
    leaves = [x for x in dict(tree_flatten(inputs)).values() if isinstance(x, mx.array)]
    tied: Any = mx.custom_function(lambda result, *_: result)
    tied.vjp(_refuse_derivative)
    tied.jvp(_refuse_derivative)
    return mapped(lambda result: tied(result, *leaves), results)


def _has_mods(options: dict[str, Any]) -> bool:
    return options.get("score_mod") is not None or options.get("mask_mod") is not None


class MlxBackend(GenericBackend[mx.array]):
    """Each op that takes a cache raises inside a transform, before it has changed anything."""

    @spells_out()
    def attention(self, q: mx.array, k: mx.array, v: mx.array, **options: Any) -> Any:
        results = super().attention(q, k, v, **options)
        return _underivable(results, q, k, v, options) if _has_mods(options) else results

    def attention_weights(self, q: mx.array, k: mx.array, **options: Any) -> Any:
        weights = super().attention_weights(q, k, **options)
        return _underivable(weights, q, k, options) if _has_mods(options) else weights


for _op in (
    "update_cache", "cache_step", "cache_attention", "attention_mass", "get_cache", "cache_length",
    "clear_cache", "clone_cache", "truncate_cache", "reorder_cache", "quantize_cache",
    "evict_by_entropy", "evict_cache", "set_cache_entropy", "save_cache",
    "load_cache",
):  # fmt: skip
    setattr(MlxBackend, _op, _outside_transforms(getattr(GenericBackend, _op)))
