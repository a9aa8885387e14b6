"""Arrays that are edited in place between calls, as an optimiser's and a static cache's are.

Layout ops and `cast` are left out, since they may give a view of their input.
"""

from collections.abc import Iterator
from functools import partial
from math import inf
from typing import Any

import numpy as np

from ..case import Case
from ..inputs import Given, Input, Normal, Session, Uniform
from ..judge import flattened
from .attention import Sizes
from .typical_calls import Typical, filled_cache, typical

_DTYPES = "float32", "bfloat16"
FRESH = "A result comes from what the inputs hold at the call, and no later call changes it."
_OWN_MEMORY = "A result shares no memory with an input, even where it equals one."
_CACHE_COPIES = "A cache copies the tokens that it is given, and get_cache gives copies of them."


def editable(s: Session, spec: Input) -> Any:
    """The session's own arrays are read-only, and must stay as they are."""
    return s.be.asarray(np.array(s.be.to_numpy(s(spec))))


def edited(s: Session, x: Any, spec: Input) -> Any:
    """`x` with new values: itself, or another array if the backend's are immutable."""
    values = editable(s, spec)
    try:
        x[...] = values
    except (TypeError, ValueError, NotImplementedError):
        return values
    return x


def finished(s: Session, result: Any) -> Any:
    for array in flattened(result):
        s.be.synchronize(array)
    return result


def _result_after_edits(call: Typical, s: Session) -> Any:
    arrays = [editable(s, spec) for spec in call.inputs]
    result = finished(s, call.run(s.be, *arrays))
    for x, spec in zip(arrays, call.inputs, strict=True):
        edited(s, x, Normal(s.be.shape(x), dtype=spec.dtype))
    return result


def _identities() -> list[Typical]:
    """Calls for which handing an input back would give the right values."""
    positive, out = Uniform((1, 2, 4, 64), 1, 2), Normal((1, 2, 4, 64))
    lse, no_lse = (Given(np.full((1, 2, 4), x), dtype="float32") for x in (1, -inf))
    return [
        typical("attention", "one-key", *Sizes(1, 1, 2, 2, 64, 64).inputs()),
        typical("merge_attention", "one-side-empty", out, lse, out, no_lse),
        typical("rope", "position-0", positive, positions=[0] * 4),
        typical("relu", "positive", positive),
        typical("max_pool2d", "window-of-1", positive, kernel_size=1),
    ]


def _cache_after_edits(s: Session) -> Any:
    spec = Normal((1, 2, 64, 16))  # One whole page, which a backend might be tempted to adopt.
    k, v = editable(s, spec), editable(s, spec)
    cache = filled_cache(s.be, k, v)
    finished(s, s.be.get_cache(cache))
    edited(s, k, spec), edited(s, v, spec)
    return s.be.get_cache(cache)


def _copies_after_edits(s: Session) -> Any:
    """Neither an edit of a copy nor the reuse of the cache's pages may reach the other."""
    spec = Normal((1, 2, 40, 16))
    cache = filled_cache(s.be, s(spec), s(spec))
    for copy in finished(s, s.be.get_cache(cache)):
        edited(s, copy, spec)
    copies = finished(s, s.be.get_cache(cache))
    for position in (20, 0):
        s.be.update_cache(cache, s(spec), s(spec), position)
    return copies, s.be.get_cache(cache)


def _step_after_rollback(s: Session) -> Any:
    """The cache is the same object with the same length, as after a rejected draft."""
    q, cache = s.normal(1, 4, 1, 64), filled_cache(s.be, *(s.normal(1, 1, 70, 64) for _ in "kv"))
    first = finished(s, s.be.cache_attention(q, cache))
    s.be.update_cache(cache, s.normal(1, 1, 30, 64), s.normal(1, 1, 30, 64), 40)
    return first, s.be.cache_attention(q, cache)


def cases() -> Iterator[Case]:
    case = partial(Case, dtypes=_DTYPES)
    yield case("cache_attention", "again-after-rollback", _step_after_rollback, rule=FRESH)
    for call in _identities():
        program = partial(_result_after_edits, call)
        yield case(call.op, f"own-memory-{call.label}", program, rule=_OWN_MEMORY)
    yield case("update_cache", "own-memory", _cache_after_edits, rule=_CACHE_COPIES)
    yield case("get_cache", "own-memory", _copies_after_edits, rule=_CACHE_COPIES)
