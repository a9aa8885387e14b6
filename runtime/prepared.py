"""Does once for each signature what dispatch and a kernel would do again in every small call."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..backend_api.calls import AttentionCall
from ..backend_api.checks import attention as checks
from ..backend_api.checks.options import SETTINGS
from .dispatch import Dispatcher

Attend = Callable[..., Any]
"""From q, k and v to the output. Given an output to fill too, it also takes CPU tensors."""


class Preparable(partial[Any]):
    """The `run` of a kernel that accepts or declines a call by its signature alone."""

    prepare: Callable[[AttentionCall], Attend]
    """Gives a function for all such calls. That function must hold no operand."""


def for_tensors(be: Any, q: Any, k: Any, v: Any, options: dict[str, Any]) -> Attend | None:
    """For a bridge: a function of q, k, v and the output that does what a generic backend does."""
    if not _are_in_the_signature(options):
        return None
    call, execute = (
        checks.attention(be._p, q, k, v, options)(q, k, v, options),
        be._dispatcher.execute,
    )
    attend, _ = _prepared(be._dispatcher, call)
    if attend is None or call.return_lse:
        return None
    return lambda *tensors: execute("attention", attend, *tensors)


def _are_in_the_signature(options: dict[str, Any]) -> bool:
    return all(x is None or type(x) is int or name in SETTINGS for name, x in options.items())


def _prepared(dispatcher: Dispatcher, call: AttentionCall) -> tuple[Attend | None, str]:
    """Only the first kernel will do, since any before it must be asked about each call."""
    for kernel in dispatcher.kernels.get("attention", ())[:1]:
        if isinstance(kernel.run, Preparable) and kernel.declines(call) is None:
            return kernel.run.prepare(call), kernel.name
    return None, ""
