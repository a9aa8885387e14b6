"""What each layer of a model keeps in a cache, for `create_model_cache`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KVLayer:
    """K and V for each token, with `num_heads` KV heads.

    With a `window_size`, a step leaves only the last `window_size - 1 + rollback` tokens, and
    attention applies that window by default.
    """

    num_heads: int
    head_dim: int
    value_dim: int | None = None
    window_size: int | None = None


@dataclass(frozen=True)
class LatentLayer:
    """One head of K for each token, whose first `value_dim` entries are V, as in absorbed MLA."""

    head_dim: int
    value_dim: int


@dataclass(frozen=True)
class TokenLayer:
    """One vector for each token, such as an indexer's key. It is never quantised."""

    width: int


@dataclass(frozen=True)
class DeltaLayer:
    """The gated delta rule's float32 state. `num_heads` counts value heads."""

    num_heads: int
    key_dim: int
    value_dim: int


@dataclass(frozen=True)
class ConvLayer:
    """A causal convolution's last `width - 1` inputs."""

    channels: int
    width: int


Layer = KVLayer | LatentLayer | TokenLayer | DeltaLayer | ConvLayer
