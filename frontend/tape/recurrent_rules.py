"""Rules for the ops that give an output and a state. Each result is a node of its own."""

import functools
from collections.abc import Callable
from typing import Any

from .rule import Be, Gradients, Step, rule


def _pulled_back(be: Be, s: Step, vjp: Callable[..., Any], like_out: Any) -> Gradients:
    if s.result == 0:
        gradients = vjp(**s.arguments, d_out=s.g)
    else:
        zeros = be.full(be.shape(like_out), 0, be.dtype_of(like_out))
        gradients = vjp(**s.arguments, d_out=zeros, d_state=s.g)
    return {name: functools.partial(getattr, gradients, f"d{name}") for name in s.watched}


@rule("gated_delta_rule", "q k v g beta state", widens=False)
def _delta(be: Be, s: Step) -> Gradients:
    return _pulled_back(be, s, be.gated_delta_rule_vjp, s.v)


@rule("causal_conv1d", "x weight bias state", widens=False)
def _conv(be: Be, s: Step) -> Gradients:
    return _pulled_back(be, s, be.causal_conv1d_vjp, s.x)
