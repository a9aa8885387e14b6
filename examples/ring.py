"""Causal attention over one long sequence that is shared out between processes.

torchrun --nproc-per-node 2 examples/ring.py

With --compare, rank 0 also does all the work alone, which checks the result and gives the speed-up.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from anyattn import distributed
from anyattn.torch import attention


def seconds(work: Callable[[], Any]) -> float:
    """Until the slowest rank has finished."""
    dist.barrier()
    start = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    dist.barrier()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description="Ring attention across torchrun's processes.")
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--rounds", type=int, default=3, help="how often to time it")
    parser.add_argument("--backward", action="store_true", help="take gradients too")
    parser.add_argument("--compare", action="store_true", help="time one rank alone too")
    args = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start it with torchrun --nproc-per-node 2 examples/ring.py")
    if args.tokens < 1 or args.rounds < 1:
        parser.error("--tokens and --rounds must be at least 1")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    # A model would shard its token ids and their positions, and make only its own q, k and v.
    torch.manual_seed(0)
    whole = [torch.randn(1, heads, args.tokens, 64).to(device) for heads in (9, 3, 3)]
    shards = [distributed.shard(x) for x in whole]
    if rank or not args.compare:
        whole.clear()

    def step(attend: Callable[..., Any], inputs: list[Any]) -> Any:
        out = attend(*(x.detach().requires_grad_(args.backward) for x in inputs), causal=True)
        if args.backward:
            out.square().sum().backward()
        return out.detach()

    out = distributed.gather(step(distributed.ring_attention, shards))
    if whole:
        torch.testing.assert_close(out, step(attention, whole), atol=1e-4, rtol=1e-4)
    rounds = [
        (
            seconds(lambda: step(distributed.ring_attention, shards)),
            seconds(lambda: whole and step(attention, whole)),
        )
        for _ in range(args.rounds)
    ]
    if rank == 0:
        ring, alone = map(statistics.median, zip(*rounds, strict=True))
        held = sum(x.nbytes for x in shards[1:]) / 2**20
        print(f"{ranks} ranks, {args.tokens} tokens: {ring:.2f} s; {held:.1f} MiB of K and V each")
        if whole:
            print(
                f"one rank, the same result: {alone:.2f} s; the ring is {alone / ring:.2f}x as fast"
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
