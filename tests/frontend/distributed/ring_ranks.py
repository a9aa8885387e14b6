"""Run by test_distributed.py as `ring_ranks.py SCENARIO RANKS`: real processes on 127.0.0.1."""

import multiprocessing
import os
import signal
import socket
import sys
import time
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import anyattn
from anyattn import distributed
from anyattn.distributed import RankError, ring, team
from anyattn.torch import attention


def whole(queries=61, keys=61, dtype=torch.float32, size=1):
    torch.manual_seed(0)
    shapes = (2, 4, queries, 8), (2, 2, keys, 8), (2, 2, keys, 6), (2, 4, queries, 6)
    return [(torch.randn(shape) * size).to(dtype) for shape in shapes]


def equals_one_process(arrays, layout="zigzag", deal=None, tolerance=2e-5, **options):
    deal = deal or (lambda x: distributed.shard(x, layout=layout))
    *inputs, d_out = (x.double() for x in arrays)
    *shards, own_d_out = map(deal, arrays)
    own = {"layout": layout}
    if "key_range" in options:
        own["key_range"] = [distributed.shard(x, 0, layout=layout) for x in options["key_range"]]
    results = []
    for attend, operands, seed, more in (
        (distributed.ring_attention, shards, own_d_out, own),
        (attention, inputs, d_out, {}),
    ):
        if "sinks" in options:
            more["sinks"] = options["sinks"].clone().requires_grad_()
        out = attend(*(x.requires_grad_() for x in operands), **options | more)
        out.backward(seed)
        results.append([out.detach(), *(x.grad for x in operands)])
        results[-1] += [more["sinks"].grad] if "sinks" in options else []
    for index, (ours, right) in enumerate(zip(*results, strict=True)):
        if index < 4:
            assert ours.dtype == arrays[0].dtype
            ours = distributed.gather(ours, layout=layout)
        else:
            dist.all_reduce(ours)
        assert_close(
            ours.double(), right.double(), rtol=0, atol=tolerance * right.abs().max().item()
        )


def packed_documents(layout):
    lengths = torch.tensor([25, 3, 1, 20, 12])
    stops = lengths.cumsum(0).repeat_interleave(lengths)
    ranges = stops - lengths.repeat_interleave(lengths), stops
    equals_one_process(whole(), layout, key_range=ranges)
    equals_one_process(whole(), layout, key_range=ranges, causal=True, dropout_p=0.2, seed=7)

    shards = [distributed.shard(x, layout=layout) for x in whole()[:3]]
    own = distributed.shard(torch.arange(61), 0, layout=layout)
    with mock.patch.object(ring, "_call", side_effect=ring._call) as spy:
        distributed.ring_attention(*shards, key_range=(own, own + 1), layout=layout)
    assert spy.call_count == (2 if layout == "zigzag" else 1)  # Only its own blocks are computed.


def drawn_seeds(rank, size):
    """The ranks' generators differ, and yet they give one call's mask, which a rerun repeats."""
    *inputs, _ = whole()
    q, k, v = (distributed.shard(x).requires_grad_() for x in inputs)
    attend = partial(distributed.ring_attention, dropout_p=0.5)
    gradients = []
    for run in (attend, partial(checkpoint, attend, use_reentrant=False)):
        torch.manual_seed(rank)
        out = run(q, k, v)
        gradients.append(torch.autograd.grad(out.sum(), k))
    assert_close(*gradients)
    assert not torch.equal(out, attend(q, k, v))
    torch.manual_seed(0)
    assert_close(distributed.gather(out.detach()), attention(*inputs, dropout_p=0.5))


def hard_values(rank, size):
    # Every score is 2**30, which leaves no room in a float32 lse for a block's number of keys.
    q, k, v, d_out = whole()
    shards = (distributed.shard(x) for x in (q * 0 + 2**13, k * 0 + 2**14, v))
    q_own, k_own, v_own = (x.requires_grad_() for x in shards)
    out = distributed.ring_attention(q_own, k_own, v_own, scale=1, causal=True)
    out.sum().backward()
    counts = torch.arange(1, 62)[:, None]
    assert_close(distributed.gather(out), (v.cumsum(2) / counts).repeat_interleave(2, 1))
    shares = (2 / counts).flip(0).cumsum(0).flip(0)
    assert_close(distributed.gather(v_own.grad), shares.expand_as(v))

    # An infinity in the middle document's V stays out of the others' outputs and gradients.
    starts, stops = (torch.tensor(x).repeat_interleave(torch.tensor([25, 9, 27])) for x in (
        [0, 25, 34], [25, 34, 61]
    ))  # fmt: skip
    ranges, is_other = [distributed.shard(x, 0) for x in (starts, stops)], starts != 25
    spoilt, found = v.clone(), []
    spoilt[:, :, 30, 2] = torch.inf
    for values in (v, spoilt):
        shards = [distributed.shard(x).requires_grad_() for x in (q, k, values)]
        out = distributed.ring_attention(*shards, key_range=ranges)
        out.square().sum().backward()
        found.append([distributed.gather(x) for x in (out, *(x.grad for x in shards))])
    for clean, x in zip(*found, strict=True):
        assert_close(x[:, :, is_other], clean[:, :, is_other])
        assert not x[:, :, ~is_other].isfinite().all(3).any()

    # V has a large mean that d_out doesn't see, so dsinks is small beside the output's rounding.
    d_out = torch.cat([d_out[..., :3], -d_out[..., :3]], 3)
    arrays, gradients = [x.bfloat16() for x in (q, k, v + 50, d_out)], []
    for attend, deal in (
        (distributed.ring_attention, distributed.shard),
        (attention, Tensor.double),
    ):
        *operands, seed = map(deal, arrays)
        sinks = torch.tensor([0.0, 1, 2, 3], requires_grad=True)
        attend(*operands, causal=True, sinks=sinks).backward(seed)
        gradients.append(sinks.grad)
    dist.all_reduce(gradients[0])
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[1].norm()


def as_on_nccl(rank, size):
    """gloo stands in for NCCL, which takes another route through the team."""
    with mock.patch.object(team, "_is_on_nccl", return_value=True):
        equals_one_process(whole(), causal=True)


def results(rank, size):
    slopes, sinks = torch.tensor(anyattn.alibi_slopes(4)), torch.tensor([0.0, 1, 2, -1])
    for layout in ("zigzag", "contiguous"):
        equals_one_process(whole(), layout)
        equals_one_process(whole(), layout, causal=True, scale=0.5)
        equals_one_process(whole(), layout, causal=True, window=(5, 0), sinks=sinks)
        equals_one_process(whole(), layout, window=(0, 0), sinks=sinks)
        equals_one_process(whole(), layout, window=(20, 3), softcap=2, alibi_slopes=slopes)
        equals_one_process(whole(9, 50), layout, causal=True, alibi_slopes=slopes)
        equals_one_process(whole(30, 2), layout, causal=True)  # Some ranks hold no key.
        equals_one_process(whole(40, 50), layout, dropout_p=0.3, seed=2**64 - 5)
        packed_documents(layout)
    equals_one_process(whole(dtype=torch.bfloat16), tolerance=2e-2, causal=True)
    equals_one_process(whole(dtype=torch.float64), tolerance=1e-13, causal=True)
    # Scores near 400, whose lse the vjp won't trust.
    q, k, v, d_out = whole(dtype=torch.float64)
    equals_one_process([q / 9 + 12, k / 9 + 12, v, d_out], tolerance=1e-9, causal=True, sinks=sinks)

    cuts = [0, 0, 40, 43][:size] + [61]  # noqa: RUF005
    uneven = whole(), "contiguous", lambda x: x[:, :, cuts[rank] : cuts[rank + 1]]
    equals_one_process(*uneven, causal=True, window=(9, 0))

    # Blocks far larger than a socket's buffer, which would deadlock a ring that sent in turn.
    k = torch.ones(1, 1, 60_000, 64)
    out = distributed.ring_attention(torch.zeros(1, 1, 1, 64), k, k * rank)
    assert_close(out, torch.full_like(out, (size - 1) / 2))

    for layout, distances in (("contiguous", [1]), ("zigzag", [1, size - 2][: size - 1])):
        shards = (distributed.shard(x, layout=layout) for x in whole()[:3])
        with mock.patch.object(
            team.Team, "shift", autospec=True, side_effect=team.Team.shift
        ) as spy:
            distributed.ring_attention(*shards, window=(3, 0), layout=layout)
        assert [call.args[3] for call in spy.call_args_list if len(call.args[1]) == 2] == distances

    own = distributed.shard(torch.arange(8 * size), 0)
    assert (own + 1).sum() == 4 * (8 * size + 1)  # Each rank sees equally many keys.
    if size == 4:
        group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        *inputs, _ = whole(size=1 + rank % 2)
        shards = (distributed.shard(x, group=group) for x in inputs)
        out = distributed.ring_attention(*shards, causal=True, group=group)
        assert_close(distributed.gather(out, group=group), attention(*inputs, causal=True))


def errors(rank, size):
    odd = rank == size - 1
    q, k, v = (distributed.shard(x) for x in whole()[:3])
    for words, changes in {
        "causal": {"causal": True},
        "window": {"window": (3, 0)},
        "layout": {"layout": "contiguous"},
        "heads": {"q": q[:, :2]},
        "dtype": {"q": q.half(), "k": k.half(), "v": v.half()},
        "dropout_p": {"dropout_p": 0.1},
        "sinks": {"sinks": torch.ones(4)},
        "whether gradients": {"q": q.clone().requires_grad_()},
    }.items():
        with pytest.raises(anyattn.ArgumentError, match=f"disagree on .*{words}.*rank {size - 1}"):
            distributed.ring_attention(**{"q": q, "k": k, "v": v} | (changes if odd else {}))
    with pytest.raises(anyattn.ArgumentError if odd else RankError, match="softcap is -1"):
        distributed.ring_attention(q, k, v, softcap=-1 if odd else None)
    with pytest.raises(anyattn.ArgumentError, match="disagree on call"):
        distributed.gather(q) if odd else distributed.ring_attention(q, k, v)

    out = distributed.ring_attention(q.clone().requires_grad_(), k, v)
    failing = mock.patch.object(
        ring, "_call", side_effect=MemoryError("full") if odd else ring._call
    )
    for work in (lambda: distributed.ring_attention(q, k, v), out.sum().backward):
        with failing, pytest.raises(MemoryError if odd else RankError, match="full"):
            work()
    equals_one_process(whole(), causal=True)  # The group is still in step.


def one_ranks_mistakes(rank, size):
    """Each raises on every rank, and the next call, on other values, is right."""
    odd = rank == size - 1
    q, k, v = (distributed.shard(x) for x in whole(size=3)[:3])
    attend, gather = distributed.ring_attention, distributed.gather

    def refused(error, words, right, wrong):
        with pytest.raises(error if odd else RankError, match=words):
            wrong() if odd else right()
        equals_one_process(whole(9, 9), causal=True)

    for call in (partial(attend, q, k, v), partial(gather, q)):
        for bad in (-1, None, float("nan"), "soon"):
            refused(anyattn.AnyAttnError, "timeout is", call, partial(call, timeout=bad))
        refused(TypeError, "casual", call, partial(call, casual=True))
        refused(TypeError, "positional", call, partial(call, 2, dist.group.WORLD))
        refused(anyattn.ArgumentError, "layout is", call, partial(call, layout=[]))
    refused(TypeError, "missing", partial(attend, q, k, v), partial(attend, q, k))
    refused(TypeError, "k is None", partial(attend, q, k, v), partial(attend, q, None, v))
    refused(TypeError, "sparse", partial(gather, q), partial(gather, q.to_sparse()))

    def short_of_memory(work):
        with mock.patch.object(ring, "_wide_zeros", side_effect=MemoryError("full")):
            work()

    for work in partial(attend, q, k, v), attend(q.clone().requires_grad_(), k, v).sum().backward:
        refused(MemoryError, "full", work, partial(short_of_memory, work))

    edited = k.clone()
    backward = attend(q.clone().requires_grad_(), edited, v).sum().backward
    refused(RuntimeError, "inplace", backward, lambda: (edited.add_(1), backward()))

    losses = [attend(q.clone().requires_grad_(), k * n, v).sum() for n in (1, 2)]
    with pytest.raises(anyattn.ArgumentError, match=r"disagree on call.*the backward of call"):
        losses[odd].backward()

    x = q.clone().requires_grad_()
    again = checkpoint(attend, x, k, v, use_reentrant=False)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (again, attend(x, k, v))))


def beyond_repair(rank, size):
    """Where the ranks can't be brought back in step, every one refuses the group for good."""
    odd = rank == size - 1
    *inputs, _ = whole()
    q, k, v = (distributed.shard(x) for x in inputs)

    def missed_backward(attend):
        loss = attend(q.clone().requires_grad_(), k, v).sum()
        attend(q, k, v) if odd else loss.backward()

    def bad_group(attend):
        if odd:
            with pytest.raises(anyattn.ArgumentTypeError, match="group is 'all'"):
                attend(q, k, v, group="all")
        attend(q, k * (1 + odd), v)

    def left_midway(name, error, in_backward=False):
        def scenario(attend):
            work = partial(attend, q.clone().requires_grad_(), k, v, timeout=2)
            work = work().sum().backward if in_backward else work
            if odd:
                with mock.patch.object(ring._Ring, name, side_effect=error), pytest.raises(error):
                    work()
            attend(q, k, v) if odd else work()

        return scenario

    for scenario in (
        missed_backward,
        bad_group,
        left_midway("parts", KeyboardInterrupt),
        left_midway("passed_on", MemoryError, in_backward=True),
    ):
        group = dist.new_group()
        attend = partial(distributed.ring_attention, group=group)
        for work in partial(scenario, attend), partial(attend, q, k, v):
            with pytest.raises(RankError, match="the group can't be used again"):
                work()
        dist.barrier()
    group = dist.new_group()
    out = distributed.ring_attention(q, k, v, group=group)
    assert_close(distributed.gather(out, group=group), attention(*inputs))


def lost(how, midway):
    def scenario(rank, size):
        def stop(*args, **kwargs):
            os.kill(os.getpid(), how)

        shards = [distributed.shard(x) for x in whole()[:3]]
        dist.barrier()
        if rank == size - 1:
            ring._call = stop if midway else stop()
        with pytest.raises(RankError, match=r"died, or didn't answer rank . within 2 s"):
            distributed.ring_attention(*shards, timeout=2)

    return scenario


SCENARIOS = {
    "results": [results, hard_values, drawn_seeds, as_on_nccl, errors],
    "in-step": [one_ranks_mistakes, beyond_repair],
    "lost": [lost(how, midway) for how in (signal.SIGKILL, signal.SIGSTOP) for midway in (0, 1)],
}


def join(scenario, rank, size, port):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
    scenario(rank, size)
    dist.destroy_process_group()


if __name__ == "__main__":
    name, size = sys.argv[1], int(sys.argv[2])
    for scenario in SCENARIOS[name]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        # Forked, so that torch is imported once.
        start = multiprocessing.get_context("fork").Process
        ranks = [start(target=join, args=(scenario, r, size, port)) for r in range(size)]
        for process in ranks:
            process.start()
        survivors, deadline = ranks[:-1] if name == "lost" else ranks, time.monotonic() + 200
        for process in survivors:
            process.join(max(0, deadline - time.monotonic()))
        codes = [process.exitcode for process in survivors]
        for process in ranks:
            process.kill()
        assert codes == [0] * len(survivors), codes
