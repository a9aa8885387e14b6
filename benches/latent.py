"""Decode as in DeepSeek's models: on one stored latent, and on the keys that an indexer chose."""

from itertools import cycle

import numpy as np

from ..backend_api.layers import LatentLayer
from .peers import Prepared
from .timing import Measurement, Setup, race
from .workloads import Answer, Host, Workload

LATENT = (
    Workload("DeepSeek-V2-Lite", 16, 1, 576, 1, 4096),
    Workload("DeepSeek-V3", 128, 1, 576, 1, 4096),
)
CHOSEN = (
    Workload("DeepSeek-V3.2", 128, 1, 576, 1, 32768),
    Workload("DeepSeek-V2-Lite", 16, 1, 576, 1, 32768),
    Workload("Llama-3-8B", 32, 8, 128, 1, 32768),
)
_ONE_IN = 16
"""Of the keys, the share that is chosen: 2,048 of 32,768."""


def _rank(work: Workload) -> int:
    """The entries of a latent that are its values: 512 of 576. The rest carry the position."""
    return max(1, work.head_dim * 8 // 9)


def _expanded(bench: Setup, q: Host, latents: Host, up: Host, scale: float) -> Prepared:
    """As transformers does it: every token's K and V are made from its latent, for `sdpa`."""
    import torch

    torch.set_num_threads(bench.threads)
    query, held, weight = map(torch.from_numpy, (q, latents, up))
    (heads, both, rank), keys = up.shape, len(latents)

    def attend() -> torch.Tensor:
        wide = torch.nn.functional.linear(held[:, :rank], weight.flatten(0, 1))
        k, v = wide.view(1, keys, heads, both).transpose(1, 2).chunk(2, -1)
        k = torch.cat([k, held[:, rank:].expand(1, heads, -1, -1)], -1)
        return torch.nn.functional.scaled_dot_product_attention(query, k, v, scale=scale)

    return attend


def absorbed(bench: Setup, work: Workload) -> Measurement:
    """One query of one request, in float32. Both sides' times include their projections."""
    be, rng, rank = bench.backend, np.random.default_rng(0), _rank(work)
    width = max(1, rank // 4)
    latents = rng.standard_normal((work.keys, work.head_dim), np.float32)
    q = rng.standard_normal((1, work.q_heads, 1, width + work.head_dim - rank), np.float32)
    up = rng.standard_normal((work.q_heads, 2 * width, rank), np.float32) / rank**0.5
    scale = q.shape[3] ** -0.5

    cache = be.create_model_cache([LatentLayer(work.head_dim, rank)], work.keys)
    with be.cache_step(cache, work.keys) as step:
        step.store(be.asarray(latents[None, None]))
    content, position, up_k, up_v = map(
        be.asarray, (q[..., :width], q[..., width:], up[:, :width], up[:, width:].mT)
    )
    whole = be.concat([be.matmul(content, up_k), position], 3)

    def layer() -> Host:
        query = be.concat([be.matmul(content, up_k), position], 3)
        return be.to_numpy(be.matmul(be.cache_attention(query, cache, scale=scale), up_v))

    theirs = _expanded(bench, q, latents, up, scale)
    right = theirs().numpy()
    if not (error := np.abs(layer() - right).max()) <= 1e-4 * np.abs(right).max():
        raise AssertionError(
            f"anyattn and torch differ by {error:.3g}, so times would mean nothing"
        )
    contenders = {
        "anyattn": layer,
        "its attention": lambda: be.synchronize(be.cache_attention(whole, cache, scale=scale)),
        "expanded": theirs,
    }
    seconds = race(contenders, bench.rounds)
    return Measurement(seconds, {"speed": seconds["expanded"] / seconds["anyattn"]})


def chosen(bench: Setup, work: Workload) -> Measurement:
    """In bfloat16. Calls take turns at lists that cover the keys, so none finds its own cached."""
    be, (q, k, v) = bench.backend, work.inputs("bfloat16")
    order = np.random.default_rng(0).permutation(work.keys).astype(np.int32)
    lists = np.array_split(order, min(_ONE_IN, work.keys))
    operands = [be.asarray(x) for x in (q, k, v)]
    if work.kv_heads == 1:
        v, operands[2] = k[..., : _rank(work)], be.slice(operands[1], 3, 0, _rank(work))
    turns = cycle([be.asarray(x) for x in lists])
    first = be.to_numpy(be.attention(*operands, key_indices=next(turns)))
    Answer(q, k[:, :, lists[0]], v[:, :, lists[0]]).check("anyattn", first)
    contenders = {
        "chosen": lambda: be.synchronize(be.attention(*operands, key_indices=next(turns))),
        "dense": lambda: be.synchronize(be.attention(*operands)),
    }
    seconds = race(contenders, bench.rounds)
    return Measurement(seconds, {"speed": seconds["dense"] / seconds["chosen"]})
