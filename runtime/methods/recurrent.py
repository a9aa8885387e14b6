"""The ops that carry a state, which `AttentionOps` and `ModuleOps` document."""

from typing import Any

from ...backend_api.calls import CausalConvGradients, DeltaGradients
from ...backend_api.primitives import Array
from .base import Methods


class RecurrentMethods(Methods[Array]):
    def gated_delta_rule(
        self,
        q: Array,
        k: Array,
        v: Array,
        g: Array,
        beta: Array,
        *,
        state: Array | None = None,
        scale: float | None = None,
        normalize: bool = False,
        cu_seqlens: Any = None,
    ) -> tuple[Array, Array]:
        operands = q, k, v, g, beta, state, cu_seqlens
        out, final = self._dispatcher.call("gated_delta_rule", operands, (scale, normalize))
        return out, final

    def gated_delta_rule_vjp(
        self,
        q: Array,
        k: Array,
        v: Array,
        g: Array,
        beta: Array,
        d_out: Array,
        *,
        d_state: Array | None = None,
        state: Array | None = None,
        scale: float | None = None,
        normalize: bool = False,
        cu_seqlens: Any = None,
    ) -> DeltaGradients:
        operands = d_out, d_state, q, k, v, g, beta, state, cu_seqlens
        settings = scale, normalize
        return DeltaGradients(*self._dispatcher.call("gated_delta_rule_vjp", operands, settings))

    def causal_conv1d(
        self,
        x: Array,
        weight: Array,
        bias: Array | None = None,
        *,
        state: Array | None = None,
        activation: str | None = None,
        cu_seqlens: Any = None,
    ) -> tuple[Array, Array]:
        operands = x, weight, bias, state, cu_seqlens
        out, final = self._dispatcher.call("causal_conv1d", operands, (activation,))
        return out, final

    def causal_conv1d_vjp(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        d_out: Array,
        *,
        d_state: Array | None = None,
        state: Array | None = None,
        activation: str | None = None,
        cu_seqlens: Any = None,
    ) -> CausalConvGradients:
        operands = d_out, d_state, x, weight, bias, state, cu_seqlens
        gradients = self._dispatcher.call("causal_conv1d_vjp", operands, (activation,))
        return CausalConvGradients(*gradients)
