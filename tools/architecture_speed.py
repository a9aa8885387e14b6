"""Times latent attention and the delta rule inside transformers models, beside `sdpa`, on the CPU.

python tools/architecture_speed.py

The models have random weights, and the layer sizes of a small DeepSeek and of a small Qwen3.5.
"""

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers as hf
from torch import Tensor

from anyattn.transformers import PagedCache

Timed = Callable[[], tuple[float, Tensor]]
"""Gives the seconds that its work took, and the result."""


def pair(config: Any) -> list[Any]:
    theirs = hf.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").eval()
    ours = copy.deepcopy(theirs)
    ours.set_attn_implementation("anyattn")
    return [theirs, ours]


def latent_decode(keys: int) -> tuple[str, list[Timed]]:
    """The time is that of the whole attention module."""
    config = hf.DeepseekV3Config(
        vocab_size=256, hidden_size=2048, intermediate_size=64, num_hidden_layers=1,
        num_attention_heads=16, num_key_value_heads=16, q_lora_rank=None,
    )  # fmt: skip
    theirs, ours = pair(config)
    latents, token = (torch.randn(1, 1, keys, x) for x in (512, 64)), torch.ones(1, 1).long()
    caches, held = [hf.DynamicCache(config=theirs.config), PagedCache(ours)], list(latents)

    def timed(model: Any, cache: Any) -> tuple[float, Tensor]:
        times, module = [], model.model.layers[0].self_attn

        def note(*_: Any) -> None:
            times.append(time.perf_counter())

        with module.register_forward_pre_hook(note), module.register_forward_hook(note):
            logits = model(token, cache=cache).logits
        cache.crop(-1)
        return times[1] - times[0], logits

    for cache in caches:
        cache.update(*held, 0)
    work = f"a latent attention layer with its projections, 16 heads, a token after {keys}"
    return work, [partial(timed, *x) for x in zip((theirs, ours), caches, strict=True)]


def hybrid_prefill(tokens: int) -> tuple[str, list[Timed]]:
    config = hf.Qwen3_5TextConfig(
        vocab_size=256, hidden_size=2048, intermediate_size=6144, num_hidden_layers=4,
        num_attention_heads=8, num_key_value_heads=2, head_dim=256, linear_num_key_heads=16,
        linear_num_value_heads=16, linear_key_head_dim=128, linear_value_head_dim=128,
    )  # fmt: skip
    prompt = torch.randint(256, (1, tokens))

    def timed(model: Any) -> tuple[float, Tensor]:
        start = time.perf_counter()
        logits = model(prompt, logits_to_keep=1).logits
        return time.perf_counter() - start, logits

    work = f"three delta-rule layers and one of attention, prefill of {tokens}"
    return work, [partial(timed, model) for model in pair(config)]


def line(work: str, contenders: list[Timed], rounds: int) -> str:
    right, ours = (timed()[1] for timed in contenders)
    if not (error := float((ours - right).abs().max() / right.abs().max())) <= 1e-3:
        sys.exit(f"error: {work} is off by {error:.2g}, so its times would mean nothing")
    seconds: list[list[float]] = [[], []]
    for _ in range(rounds):
        for own, timed in zip(seconds, contenders, strict=True):
            own.append(timed()[0])
    speed = statistics.median(x / y for x, y in zip(*seconds, strict=True))
    times = " | ".join(f"{statistics.median(x) * 1e3:.4g} ms" for x in seconds)
    return f"| {work} | {times} | {speed:.2f}x |"


@torch.no_grad()  # type: ignore[untyped-decorator]
def main() -> None:
    parser = argparse.ArgumentParser(description="Time latent attention and a hybrid model.")
    parser.add_argument("--keys", type=int, default=4096, help="of latent attention")
    parser.add_argument("--prefill", type=int, default=2048, metavar="TOKENS")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    hf.logging.set_verbosity_error()
    torch.manual_seed(0)
    print("| work | `sdpa` | anyattn | speed |\n|---|---|---|---|")
    print(line(*latent_decode(args.keys), 4 * args.rounds), flush=True)
    print(line(*hybrid_prefill(args.prefill), args.rounds))


if __name__ == "__main__":
    main()
