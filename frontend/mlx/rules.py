"""Attention as an MLX custom function, with its rules for `mx.vjp`, `mx.jvp` and `mx.vmap`."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import mlx.core as mx

from ..backend_api import ArgumentError, ArgumentTypeError, Backend
from ..backend_api.checks.options import ARRAY_OPTIONS
from . import tracing

_DIFFERENTIABLE = "q", "k", "v", *(name for name, x in ARRAY_OPTIONS.items() if x.has_gradient)

Arrays = tuple[mx.array, ...]


def _is_of_mods(name: str) -> bool:
    return name.startswith("mod_arrays[")


def _has_gradient(name: str, x: mx.array) -> bool:
    return name in _DIFFERENTIABLE or (_is_of_mods(name) and mx.issubdtype(x.dtype, mx.floating))


def _refuse_beside_mods(*_: object) -> NoReturn:
    raise ArgumentTypeError(
        "beside score_mod or mask_mod, attention has only first gradients; "
        "mx.jvp, and any transform of the gradients, need a mask or a bias in their place"
    )


def guarded(name: str, x: mx.array) -> Any:
    """`x`, which raises an error if it is asked for a derivative that attention lacks."""

    def refuse(*_: object) -> NoReturn:
        raise ArgumentError(
            f"{name} depends on what is being differentiated, but has no derivative; "
            "give it as bias, or wrap it in mx.stop_gradient"
        )

    if _has_gradient(name, x):
        return x
    if x.dtype == mx.bool_ or _is_of_mods(name):
        return mx.stop_gradient(x)
    same: Any = mx.custom_function(lambda x: x)
    same.vjp(refuse)
    same.jvp(refuse)
    return same(x)


def _refuse_beside_pages(*_: object) -> NoReturn:
    raise ArgumentTypeError(
        "attention has no derivative beside block_table; "
        "give k and v packed, with cu_seqlens_k, or wrap the inputs in mx.stop_gradient"
    )


@dataclass(frozen=True)
class Call:
    """A function of the arrays called `names`, which gives out, any lse, and any maximum.

    The lse has derivatives even if the caller ignores it, since the vjp uses it.
    """

    be: Backend[mx.array]
    names: tuple[str, ...]  # q, k and v come first
    options: dict[str, Any]  # the others
    has_lse: bool
    has_max: bool = False

    @property
    def _has_mods(self) -> bool:
        return any(self.options.get(name) is not None for name in ("score_mod", "mask_mod"))

    def __call__(self, *arrays: mx.array) -> Arrays:
        attend: Any = mx.custom_function(self._forward)
        is_paged = self.options.get("block_table") is not None
        attend.vjp(_refuse_beside_pages if is_paged else self._vjp)
        jvp = _refuse_beside_mods if self._has_mods else self._jvp
        attend.jvp(_refuse_beside_pages if is_paged else jvp)
        attend.vmap(self._vmap)
        return tuple(attend(*arrays))

    def _arguments(self, arrays: Arrays) -> dict[str, Any]:
        named = dict(zip(self.names, arrays, strict=True))
        of_mods = [named.pop(name) for name in self.names if _is_of_mods(name)]
        return {**self.options, **named, **({"mod_arrays": of_mods} if of_mods else {})}

    def _backend_for(self, arrays: Arrays) -> Backend[mx.array]:
        """The emulator needs its inputs' values at once."""
        lacks_values = self.be.emulated and not tracing.have_values([*arrays])
        return self.be.using("fallback") if lacks_values else self.be

    def _forward(self, *arrays: mx.array) -> Any:
        be = self._backend_for(arrays)
        wanted = {"return_lse": self.has_lse} | ({"return_max": True} if self.has_max else {})
        arguments: dict[str, Any] = self._arguments(arrays) | wanted
        results = be.attention(**arguments)
        return results if self.has_lse else (results,)

    def _vjp(self, arrays: Arrays, cotangents: Arrays, results: Arrays) -> Arrays:
        out, lse = results[:2] if self.has_lse else replace(self, has_lse=True)(*arrays)
        # MLX can't transform a kernel, so a transform of the gradients gets the fallback's ops.
        plain = partial(self._gradients, self.be.using("fallback"))
        fused: Any = mx.custom_function(lambda *x: self._gradients(self._backend_for(x), *x))
        fused.vjp(lambda x, cotangents, _: tuple(mx.vjp(plain, x, cotangents)[1]))
        fused.jvp(lambda x, given: tuple(mx.jvp(plain, x, self._tangents(x, given))[1]))
        fused.vmap(lambda x, axes: (found := mx.vmap(plain, axes)(*x), (0,) * len(found)))
        if self._has_mods:  # The fallback runs those on the host, out of MLX's sight.
            for rule in fused.vjp, fused.jvp, fused.vmap:
                rule(_refuse_beside_mods)
        found = iter(fused(*arrays, out, lse, *cotangents[:2]))
        return tuple(
            next(found) if _has_gradient(name, x) else self._zeros_like(x)
            for name, x in zip(self.names, arrays, strict=True)
        )

    def _gradients(self, be: Backend[mx.array], *arrays: mx.array) -> Arrays:
        """Of the arrays that have one. The call's are followed by out, lse and their gradients."""
        count = len(self.names)
        results = dict(zip(("out", "lse", "d_out", "d_lse"), arrays[count:], strict=False))
        arguments: dict[str, Any] = self._arguments(arrays[:count]) | results
        found = be.attention_vjp(**arguments)
        named = (getattr(found, f"d{name}") for name in self.names if name in _DIFFERENTIABLE)
        return *named, *(x for x in found.dmod_arrays if x is not None)

    def _tangents(self, arrays: Arrays, given: tuple[mx.array | None, ...]) -> list[mx.array]:
        return [self._zeros_like(x) if y is None else y for x, y in zip(arrays, given, strict=True)]

    def _jvp(self, arrays: Arrays, given: tuple[mx.array | None, ...]) -> Arrays:
        be, arguments = self.be, self._arguments(arrays)
        named = zip(self.names, self._tangents(arrays, given), strict=True)
        tangents = {name: x for name, x in named if name in _DIFFERENTIABLE}
        moves: dict[str, Any] = {f"d{name}": tangent for name, tangent in tangents.items()}
        _, d_out = be.attention_jvp(**moves, **arguments)
        if not self.has_lse:
            return (d_out,)

        # MLX finds the lse's tangent from the fallback's ops, and computes it only if it is used.
        def lse_of(*moving: mx.array) -> Any:
            moved: dict[str, Any] = arguments | dict(zip(tangents, moving, strict=True))
            return be.using("fallback").attention(**moved, return_lse=True)[1]

        (lse,), (d_lse,) = mx.jvp(lse_of, [arguments[x] for x in tangents], [*tangents.values()])
        d_lse = be.mask_fill(d_lse, be.equal(lse, -math.inf), 0)
        return d_out, d_lse, *[self._zeros_like(lse)] * self.has_max

    def _vmap(self, arrays: Arrays, axes: tuple[int | None, ...]) -> tuple[Arrays, tuple[int, ...]]:
        pairs = list(zip(arrays, axes, strict=True))
        count = next(x.shape[axis] for x, axis in pairs if axis is not None)
        stacks = [
            mx.broadcast_to(x, (count, *x.shape)) if axis is None else mx.moveaxis(x, axis, 0)
            for x, axis in pairs
        ]
        if self._treats_heads_alike(arrays, axes):
            q, k, v = (mx.moveaxis(x, 0, 1).flatten(1, 2) for x in stacks[:3])
            heads = count, stacks[0].shape[2]
            results = tuple(mx.unflatten(x, 1, heads) for x in self(q, k, v, *arrays[3:]))
            return results, (1,) * len(results)
        each = [self(*(x[index] for x in stacks)) for index in range(count)]
        results = tuple(mx.stack(list(parts)) for parts in zip(*each, strict=True))
        return results, (0,) * len(results)

    def _treats_heads_alike(self, arrays: Arrays, axes: tuple[int | None, ...]) -> bool:
        """If so, the mapped axis can join that of the heads, and one call does it all."""
        return not (self.options.get("dropout_p") or self._has_mods) and all(
            axis is None and len(ARRAY_OPTIONS[name].axes) == 4 and x.shape[-3:-2] in ((), (1,))
            for name, x, axis in zip(self.names[3:], arrays[3:], axes[3:], strict=True)
        )

    def _zeros_like(self, x: mx.array) -> mx.array:
        return self.be.full(x.shape, 0, x.dtype)
