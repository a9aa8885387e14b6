"""What each op means, in the plainest NumPy. It shares no code with the fallback.

The functions in these modules compute in the dtype of their inputs, and check nothing.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...backend_api.dtypes import FLOATS, numpy_dtype
from . import activations, attention, cache, derivatives, model_cache, modules, recurrent, tensors
from .model_cache import ListModelCache, ListModelStep
from .step import ListStep

_GIVE_LSE = {*attention.VARIANTS, "merge_attention", "cache_attention", "flash_attention_fp8"}
_ROUNDED_LIKE = {
    "gated_delta_rule": (0, None),
    "gated_delta_rule_vjp": (0, 1, 2, 3, 4, None),
    "causal_conv1d_vjp": (0, 1, 2, 0),
}
"""For each result, the argument whose dtype it has, or None if it isn't rounded."""


def is_float(x: object) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.type.__name__ in FLOATS


def _on_either_cache(op: str, /, *args: Any, **kwargs: Any) -> Any:
    is_of_a_model = any(isinstance(x, ListModelCache) for x in args[:2])
    return getattr(model_cache if is_of_a_model else cache, op)(*args, **kwargs)


class Oracle:
    """The ops as methods, like a backend's.

    The exact oracle computes in float64 and rounds nothing. The other is a plain computation: in
    float32, or float64 if an input is, with results rounded to the dtypes of the contract.
    """

    def __init__(self, *, exact: bool = True) -> None:
        self.exact = exact

    def attention_mass(self, q: Any, k: Any, **options: Any) -> Any:
        op = "cache_mass" if isinstance(k, cache.ListCache | ListModelCache) else "attention_mass"
        return self.__getattr__(op)(q, k, **options)

    def cache_step(self, caches: Any, counts: Any) -> ListStep | ListModelStep:
        listed = [*caches] if isinstance(caches, list | tuple) else [caches]
        if isinstance(listed[0], ListModelCache):
            return ListModelStep(self, listed, counts)
        return ListStep(self.cache_attention, caches, counts)

    def create_cache(self, *args: Any, **kwargs: Any) -> Any:
        made = cache.create_cache(*args, **kwargs)
        made.work = np.float64 if self.exact else np.float32
        return made

    def create_model_cache(self, *args: Any, **kwargs: Any) -> Any:
        made = model_cache.create_model_cache(*args, **kwargs)
        for own in made.layers.values():
            own.work = np.float64 if self.exact else np.float32
        return made

    def __getattr__(self, op: str) -> Callable[..., Any]:
        for module in (tensors, activations, modules, attention, derivatives, recurrent, cache):
            if op in vars(module):
                function = partial(_on_either_cache, op) if module is cache else vars(module)[op]
                function = np.errstate(all="ignore")(function)
                if op in tensors.EXACT or (module is cache and op not in cache.COMPUTING):
                    return function
                return lambda *args, **kwargs: self._compute(op, function, args, kwargs)
        raise AttributeError(op)

    def _compute(self, op: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        dtype = next((x.dtype for x in args if is_float(x)), None)
        work = np.dtype(np.float64 if self.exact or dtype == np.float64 else np.float32)

        def convert(x: Any, target: Any) -> Any:
            if type(x) in (tuple, list) and any(map(is_float, x)):  # as `mod_arrays` are
                return tuple(convert(each, target) for each in x)
            with np.errstate(all="ignore"):
                return x.astype(target) if is_float(x) else x

        result = function(
            *(convert(x, work) for x in args),
            **{key: convert(x, work) for key, x in kwargs.items()},
        )
        rounded = numpy_dtype("float64") if self.exact or dtype is None else dtype
        if op in ("token_entropy", "attention_mass", "cache_mass"):
            return np.asarray(result)
        if not isinstance(result, tuple):
            return convert(np.asarray(result), rounded)
        if op == "attention_vjp" and not self.exact:
            likes = (*args[:3], kwargs.get("bias"), kwargs.get("sinks"))

            def rounded_like(found: Any, likes: Any) -> tuple[Any, ...]:
                pairs = zip(found, likes, strict=True)
                return tuple(
                    None if x is None else convert(np.asarray(x), y.dtype) for x, y in pairs
                )

            dmods = (rounded_like(x, kwargs["mod_arrays"]) for x in result[5:])
            return *rounded_like(result[:5], likes), *dmods
        if op in _ROUNDED_LIKE and not self.exact:
            return tuple(
                x if at is None or x is None else convert(x, args[at].dtype)
                for x, at in zip(result, _ROUNDED_LIKE[op], strict=True)
            )
        if op in _GIVE_LSE:
            return convert(result[0], rounded), *result[1:]
        return tuple(convert(x, rounded) for x in result)
