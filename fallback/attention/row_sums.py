"""Takes the rounding of a half-precision output out of the gradients of what many scores share.

A score's gradient is `weight * (d_out . v - d_out . out)`, so a row's gradients sum to 0. With a
rounded `out` they don't, and a parameter that many scores share collects that error, which can be
larger than its true gradient. `d_lse` is subtracted from `d_out . out`, so it can carry the
correction to any kernel.
"""

from collections.abc import Callable
from typing import Any

from ...backend_api.calls import AttentionVjpCall
from ...backend_api.dtypes import HALVES
from ..context import Context
from ..expr import Expr

_SAME_LSE = 2.0**-13, 2.0**-21
"""How far two kernels' lse of one row may differ: absolutely, and as a share of its size."""


def needs_exact_sums(call: AttentionVjpCall) -> bool:
    forward = call.forward
    is_shared = call.wants_dbias or call.wants_dmod_arrays or forward.sinks is not None
    return forward.dtype in HALVES and is_shared


def with_d_lse(context: Context, call: AttentionVjpCall) -> AttentionVjpCall:
    """The call with the features that it will have once it is corrected."""
    lse = Expr(context.primitives, call.lse)
    return call._replace(d_lse=lse.full(lse.shape, 0).data) if call.d_lse is None else call


def exact_vjp(
    vjp: Callable[[AttentionVjpCall], Any], call: AttentionVjpCall, context: Context
) -> Any:
    """Runs `vjp` on a call that has `d_lse`, with the row sums of a float32 forward pass."""
    return vjp(call._replace(d_lse=_corrected_d_lse(context, call).data))


def _corrected_d_lse(context: Context, call: AttentionVjpCall) -> Expr:
    p, forward = context.primitives, call.forward
    q, k, v = (Expr(p, x).widened().data for x in (forward.q, forward.k, forward.v))
    wide = forward._replace(q=q, k=k, v=v, dtype="float32", return_lse=True)
    exact_out, own_lse = (Expr(p, x) for x in context.run("attention", wide))
    out, d_out, lse, d_lse = (Expr(p, x) for x in (call.out, call.d_out, call.lse, call.d_lse))
    excess = (d_out.widened() * (out.widened() - exact_out)).sum(-1).reshape(*lse.shape)
    # A row with another lse has keys that aren't here, so this pass says nothing of its output.
    absolute, relative = _SAME_LSE
    is_whole = abs(own_lse - lse) < abs(lse) * relative + absolute
    return d_lse + excess.where(is_whole, 0)
