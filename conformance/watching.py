"""Notes the shapes and options of the calls that a run makes, so that a failure can show them."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import numpy as np

_CALLS_SHOWN = 4
_NUMBERS_SHOWN = 8


class Watched:
    """Stands for a backend, and describes each call of one op, or of a step, before making it."""

    def __init__(self, be: Any, op: str, listener: Callable[[str], None] | None = None) -> None:
        self._be, self._op, self._listener = be, op, listener
        self._calls: dict[str, None] = {}
        self.layouts: dict[int, str] = {}
        """The session's record of how it laid out its arrays."""

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._be, name)
        if name == "cache_step" and self._op != "compile":  # A compiled function takes real steps.
            member = update_wrapper(partial(self._step, member), member)
        elif name == self._op:
            member = partial(self.calling, name, member)
        setattr(self, name, member)
        return member

    def calling(self, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        named = (f"{key}={self._text(x)}" for key, x in kwargs.items())
        line = f"call: {name}({', '.join([*map(self._text, args), *named])})"
        self._calls[line] = None
        if self._listener is not None:
            self._listener(line)
        return function(*args, **kwargs)

    def calls_text(self) -> list[str]:
        """A line for each of the last few different calls."""
        earlier = len(self._calls) - _CALLS_SHOWN
        return [f"after {earlier} other calls"] * (earlier > 0) + [*self._calls][-_CALLS_SHOWN:]

    def _step(self, cache_step: Any, /, *args: Any, **kwargs: Any) -> "_WatchedStep":
        return _WatchedStep(self, self.calling("cache_step", cache_step, *args, **kwargs))

    def _text(self, x: Any) -> str:
        if isinstance(x, tuple | list):
            items = ", ".join(map(self._text, x[:_NUMBERS_SHOWN]))
            items += f", ... {len(x)} in all" * (len(x) > _NUMBERS_SHOWN)
            return f"({items})" if isinstance(x, tuple) else f"[{items}]"
        if isinstance(x, np.ndarray):
            is_few_integers = x.dtype.kind in "iu" and x.size <= _NUMBERS_SHOWN
            text = str(x.tolist()) if is_few_integers else f"{x.dtype}{list(x.shape)}"
        elif self._be.owns(x):
            text = f"{self._be.dtype_of(x)}{list(self._be.shape(x))}"
        elif hasattr(x, "next_positions"):
            return f"<cache of lengths {self._text(x.lengths)}>"
        else:
            is_plain = x is None or isinstance(x, str | int | float | np.generic)
            return repr(x) if is_plain else f"<{type(x).__name__}>"
        return f"{text} {self.layouts[id(x)]}" if id(x) in self.layouts else text


class _WatchedStep:
    def __init__(self, watched: Watched, step: Any) -> None:
        self._watched, self._step = watched, step

    def __getattr__(self, name: str) -> Any:
        return getattr(self._step, name)

    def __enter__(self) -> "_WatchedStep":
        self._step.__enter__()
        return self

    def __exit__(self, *error: Any) -> Any:
        return self._step.__exit__(*error)

    def attention(self, *args: Any, **kwargs: Any) -> Any:
        return self._watched.calling("step.attention", self._step.attention, *args, **kwargs)
