"""The gated delta rule on `mx.fast.gated_delta_update`.

That takes `[B, T, H, D]`, the decay itself and not its log, and a transposed state. It neither
scales nor normalises. The fallback unpacks sequences and slots, and then comes back here.
"""

from collections.abc import Callable

import mlx.core as mx

from ...backend_api.calls import DeltaCall
from .primitives import MLX_DTYPES, MlxPrimitives

FEATURES = frozenset({"normalize", "per_channel"})
_FUSED_HEADS = frozenset({(16, 16), (16, 32), (16, 48), (16, 64), (24, 24), (32, 32)})
_FUSED_DIM = 128
"""For any other sizes MLX makes a dozen ops for each token."""
_MOST_UNCHUNKED_TOKENS = 8


def bind(
    p: MlxPrimitives, like: DeltaCall
) -> Callable[[DeltaCall], tuple[mx.array, mx.array]] | str:
    _, key_heads, heads, tokens, key_dim, value_dim = like.sizes
    if 0 in like.sizes:
        return "takes no empty array"
    is_fused = (key_heads, heads) in _FUSED_HEADS and key_dim == value_dim == _FUSED_DIM
    if tokens > 1 and not is_fused:
        return f"is fused only for heads of {_FUSED_DIM}, with Hk and Hv in {sorted(_FUSED_HEADS)}"
    p.expect_room(like.sizes.state_shape, mx.float32)
    # MLX's chunked kernel raises any decay below 1e-6 to that, and lets a NaN reach earlier tokens.
    # It has no gate for each channel, so such gates keep a call on the exact kernel.
    widens_gates = not like.per_channel and tokens > _MOST_UNCHUNKED_TOKENS

    def run(call: DeltaCall) -> tuple[mx.array, mx.array]:
        with mx.stream(p.device):
            # In half precision, q and k would be rounded again after scaling.
            q, k, v, g, beta = (p.cast(x, "float32").swapaxes(1, 2) for x in call[:5])
            if call.normalize:
                q, k = (x / mx.sqrt(p.sum(x * x, 3) + 1e-6) for x in (q, k))
            decay = p.exp(g)
            if widens_gates:
                decay = mx.broadcast_to(decay[..., None], (*decay.shape, key_dim))
            state = None if call.state is None else call.state.swapaxes(2, 3)
            out, state = mx.fast.gated_delta_update(q * call.scale, k, v, decay, beta, state)
            return out.swapaxes(1, 2).astype(MLX_DTYPES[call.dtype]), state.swapaxes(2, 3)

    return run
