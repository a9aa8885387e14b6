"""Ring attention across the processes of a `torch.distributed` group."""

from .ring import ring_attention
from .shards import gather, shard
from .team import RankError

__all__ = ["RankError", "gather", "ring_attention", "shard"]
