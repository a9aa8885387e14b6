"""Hands CPU tensors straight to a bound kernel, since NumPy's views cost more than a small call."""

from collections.abc import Callable
from functools import partial
from logging import DEBUG
from typing import Any

import torch
from torch import Tensor

from ..backend_api.calls import AttentionCall
from ..backend_api.checks import attention as checks
from ..runtime.backend import GenericBackend
from ..runtime.dispatch import Bound, Dispatcher, logger, out_of_memory
from ..runtime.threads import framework_threads
from .layouts import Layout, new_output
from .memory import on_host, span

_PLAIN = frozenset({bool, int, float, type(None)})

Reader = Callable[..., tuple[dict[str, Any], Layout] | None]
"""From q, k, v and a caller's settings to attention's options and layout, or None to decline."""


def attention(
    be: Any, read: Reader, settings: tuple[Any, ...], q: Tensor, k: Tensor, v: Tensor
) -> Tensor | None:
    """The output, or None if the call must go through the backend's method.

    `read` runs once for each signature, so equal `settings` must mean the same.
    """
    if type(be) is not GenericBackend:
        return None
    signature = (
        read, settings, logger.isEnabledFor(DEBUG),
        q.shape, q.stride(), q.dtype, q.is_neg(), q.is_cpu,
        k.shape, k.stride(), k.dtype, k.is_neg(), k.is_cpu,
        v.shape, v.stride(), v.dtype, v.is_neg(), v.is_cpu,
    )  # fmt: skip
    dispatcher = be._dispatcher
    if (bound := dispatcher.bound.get(signature)) is None:
        asked = read(q, k, v, *settings)
        bound = Bound(_decline) if asked is None else _bind(dispatcher, q, k, v, *asked)
        dispatcher.keep(signature, bound)
    return bound.build(q, k, v)


def with_options(
    be: Any, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], layout: Layout
) -> Tensor | None:
    """`attention` with the backend's own options. It declines arrays, tables and dropout."""
    kinds = (*map(type, options.values()),)
    if not _PLAIN.issuperset(kinds) or options.get("dropout_p") or "seed" in options:
        return None
    return attention(be, _as_given, (layout, kinds, *options.items()), q, k, v)


def _as_given(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, kinds: object, *options: tuple[str, Any]
) -> tuple[dict[str, Any], Layout]:
    """`kinds` only keeps 1, 1.0 and True apart in the signature."""
    return dict(options), layout


def _decline(q: Tensor, k: Tensor, v: Tensor) -> None:
    return None


def _bind(
    dispatcher: Dispatcher, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], layout: Layout
) -> Bound:
    if not all(x.is_cpu and x.numel() and not x.is_neg() for x in (q, k, v)):
        return Bound(_decline)
    operands = on_host(q), on_host(k), on_host(v), options
    call = checks.attention(dispatcher.primitives, *operands)(*operands)
    run: Any = dispatcher.route("attention", call)
    if call.return_lse or not getattr(run, "takes_tensors", False):
        return Bound(_decline)

    constants, item = call[3:], q.itemsize
    q_span, k_span, v_span = map(span, (q, k, v))
    like = new_output(q, v, layout)
    # `empty_like` takes half the time of any call that is given a shape.
    axes = zip(like.shape, like.stride(), q.stride(), strict=True)
    is_like_q = like.shape == q.shape and all(size == 1 or a == b for size, a, b in axes)
    shaped = partial(Tensor.new_empty_strided, size=like.shape, stride=like.stride())
    allocate = torch.empty_like if is_like_q else shaped

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
        """It declines a storage that is too small, for which `check_storage` has the error."""
        if (
            (q.storage_offset() + q_span) * item > q.untyped_storage().nbytes()
            or (k.storage_offset() + k_span) * item > k.untyped_storage().nbytes()
            or (v.storage_offset() + v_span) * item > v.untyped_storage().nbytes()
        ):
            return None
        out, token = allocate(q), framework_threads.set(torch.get_num_threads())
        try:
            run(tuple.__new__(AttentionCall, (q, k, v) + constants), out)  # noqa: RUF005
        except MemoryError as error:
            out_of_memory("attention", error)
        finally:
            framework_threads.reset(token)
        return out

    return Bound(attend)
