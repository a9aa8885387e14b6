"""Attention as an MLX custom function."""

import math
from typing import Any, NoReturn

import mlx.core as mx

from ..backend_api import ArgumentError, ArgumentTypeError, Backend
from ..backend_api.checks.options import ARRAY_OPTIONS, check_names
from ..runtime.registry import get_backend

_DIFFERENTIABLE = "q", "k", "v", *(name for name, x in ARRAY_OPTIONS.items() if x.has_gradient)


def attention(
    q: mx.array, k: mx.array, v: mx.array, *, backend: str = "metal", **options: Any
) -> Any:
    """`get_backend(backend).attention`, differentiable in q, k, v, `bias` and `sinks`.

    Asking for a derivative in `mask` or `alibi_slopes`, or for any beside `block_table`, is an
    error.
    """
    be = get_backend(backend)
    if not be.owns(mx.array(0)):
        raise ArgumentError(f"backend is {backend!r}, which has no MLX arrays; use 'metal'")
    check_names("attention", options)
    be.explain("attention", q, k, v, **options)  # Our checks, ahead of any of MLX's.
    return_lse = options.pop("return_lse", False)

    arrays = {"q": q, "k": k, "v": v}
    for name in ARRAY_OPTIONS:
        x = options.get(name)
        if x is not None and x.dtype != mx.bool_:
            del options[name]
            arrays[name] = x if name in _DIFFERENTIABLE else _constant(name, x)
    call = _Call(be, tuple(arrays), options)
    attend: Any = mx.custom_function(call.forward)
    is_paged = options.get("block_table") is not None
    attend.vjp(_refuse_beside_pages if is_paged else call.vjp)
    attend.jvp(_refuse_beside_pages if is_paged else call.jvp)
    out, lse = attend(*arrays.values())
    return (out, lse) if return_lse else out


def _refuse_beside_pages(*_: object) -> NoReturn:
    raise ArgumentTypeError(
        "attention has no derivative beside block_table; "
        "give k and v packed, with cu_seqlens_k, or wrap the inputs in mx.stop_gradient"
    )


def _constant(name: str, x: mx.array) -> Any:
    def refuse(*_: object) -> NoReturn:
        raise ArgumentError(
            f"{name} depends on what is being differentiated, but has no derivative; "
            "give it as bias, or wrap it in mx.stop_gradient"
        )

    same: Any = mx.custom_function(lambda x: x)
    same.vjp(refuse)
    same.jvp(refuse)
    return same(x)


class _Call:
    """A function of the arrays called `names` that gives `(out, lse)`.

    The lse has derivatives even if the caller ignores it, since the vjp uses it.
    """

    def __init__(
        self, be: Backend[mx.array], names: tuple[str, ...], options: dict[str, Any]
    ) -> None:
        self._be, self._names, self._options = be, names, options

    def _arguments(self, arrays: Any) -> dict[str, Any]:
        return {**self._options, **dict(zip(self._names, arrays, strict=True))}

    def forward(self, *arrays: mx.array) -> Any:
        return self._be.attention(**self._arguments(arrays), return_lse=True)

    def vjp(self, arrays: Any, cotangents: Any, results: Any) -> tuple[mx.array, ...]:
        (out, lse), (d_out, d_lse) = results, cotangents
        found = self._be.attention_vjp(
            out=out, lse=lse, d_out=d_out, d_lse=d_lse, **self._arguments(arrays)
        )
        return tuple(
            getattr(found, f"d{name}") if name in _DIFFERENTIABLE else self._zeros_like(x)
            for name, x in zip(self._names, arrays, strict=True)
        )

    def jvp(self, arrays: Any, given: Any) -> tuple[mx.array, mx.array]:
        be = self._be
        tangents = [
            self._zeros_like(x) if tangent is None else tangent
            for x, tangent in zip(arrays, given, strict=True)
        ]
        named = zip(self._names, tangents, strict=True)
        moves: dict[str, Any] = {
            f"d{name}": tangent for name, tangent in named if name in _DIFFERENTIABLE
        }
        _, d_out = be.attention_jvp(**moves, **self._arguments(arrays))

        # MLX finds the lse's tangent from the fallback's ops, and computes it only if it is used.
        def lse_of(*arrays: mx.array) -> Any:
            return be.using("fallback").attention(**self._arguments(arrays), return_lse=True)[1]

        (lse,), (d_lse,) = mx.jvp(lse_of, list(arrays), tangents)
        return d_out, be.mask_fill(d_lse, be.equal(lse, -math.inf), 0)

    def _zeros_like(self, x: mx.array) -> mx.array:
        return self._be.full(x.shape, 0, x.dtype)
