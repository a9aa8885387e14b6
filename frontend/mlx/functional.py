"""`attention`, with every option, for code that MLX may transform."""

from typing import Any

import mlx.core as mx

from ..backend_api import ArgumentError, Backend
from ..backend_api.checks.options import ARRAY_OPTIONS, SETTINGS
from ..runtime.modded import listed
from ..runtime.registry import get_backend
from . import rules, tracing

_ANY_ARRAY = mx.array(0)


def backend_named(name: str) -> Backend[mx.array]:
    be = get_backend(name)
    if not be.owns(_ANY_ARRAY):
        raise ArgumentError(f"backend is {name!r}, which has no MLX arrays; use 'metal'")
    return be


def attention(
    q: mx.array, k: mx.array, v: mx.array, *, backend: str = "metal", **options: Any
) -> Any:
    """`get_backend(backend).attention`, under `mx.grad`, `mx.jvp`, `mx.vmap` and `mx.compile`.

    It is differentiable in q, k, v, `bias`, `sinks` and `mod_arrays`. Asking for a derivative in
    `mask` or `alibi_slopes`, or for any beside `block_table`, is an error. With mods there are only
    first gradients.

    Without a `seed`, dropout draws one from MLX's generator. That is an error under `mx.compile`,
    `mx.vmap` and `mx.checkpoint`, where the mask would be frozen or would change in the derivative.
    """
    be = backend_named(backend)
    named = {"q": q, "k": k, "v": v} | {x: options[x] for x in options if x in ARRAY_OPTIONS}
    named |= {
        f"mod_arrays[{n}]": x for n, x in enumerate(listed("mod_arrays", options.get("mod_arrays")))
    }
    arrays = {name: x for name, x in named.items() if isinstance(x, mx.array)}
    is_traced = tracing.are_traced([*arrays.values()])
    if options.get("seed") is None and SETTINGS["dropout_p"].check(
        "dropout_p", options.get("dropout_p", 0)
    ):
        if is_traced:
            _expect_one_run([*arrays.values()])
        high, low = mx.random.randint(0, 2**31 - 1, (2,)).tolist()  # type: ignore[misc]
        options["seed"] = high << 31 | low  # type: ignore[operator]
    if not is_traced:
        return be.attention(q, k, v, **options)

    kernel = be.explain("attention", q, k, v, **options).kernel  # Our checks, ahead of MLX's.
    return_lse, return_max = options.pop("return_lse", False), options.pop("return_max", False)
    others = {name: x for name, x in options.items() if name not in (*arrays, "mod_arrays")}
    # The lse is for the vjp, and our kernels write it anyway. But MLX's has none, and under
    # `mx.compile` there may be no vjp.
    call = rules.Call(be, tuple(arrays), others, return_lse or kernel != "sdpa", return_max)
    out, *rest = call(*(rules.guarded(name, x) for name, x in arrays.items()))
    wanted = *rest[:1] * bool(return_lse), *map(mx.stop_gradient, rest[1:])
    return (out, *wanted) if wanted else out


def _expect_one_run(arrays: list[mx.array]) -> None:
    """A drawn seed is a Python number, so the code must run just once for each result."""
    if not tracing.have_values(arrays):
        raise ArgumentError(
            "dropout_p is given without seed under mx.compile or mx.vmap, which would freeze the "
            "mask; call it outside them, or pass a new seed to each call"
        )
    if tracing.may_be_recomputed(arrays):
        raise ArgumentError(
            "dropout_p is given without seed under mx.checkpoint or after mx.depends, and a second "
            "run would draw another mask; draw a seed outside the checkpoint, and pass it as seed"
        )
