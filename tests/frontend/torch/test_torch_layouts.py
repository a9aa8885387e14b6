"""Packed sequences and the caller's pages, through the torch bridge and the tape."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close

import anyattn
from anyattn.torch import attention

BOUNDS = [0, 5, 5, 6, 20]


def packed():
    """As FlashAttention lays them out, `[T, H, D]`."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(20, 2, 8, generator=generator, requires_grad=True) for _ in range(3)]


def viewed(x):
    return x.transpose(0, 1)[None]


def looped(*inputs):
    parts = ([viewed(x[a:b]) for x in inputs] for a, b in pairwise(BOUNDS))
    return torch.cat([sdpa(*part, is_causal=True) for part in parts], 2)


def ours(q, k, v, bounds=BOUNDS):
    return attention(viewed(q), viewed(k), viewed(v), causal=True, cu_seqlens_q=bounds)


@pytest.mark.parametrize("compiles", [False, True])
def test_packed_gradients_are_those_of_a_loop(compiles):
    attend = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiles else ours
    inputs = packed()
    results = attend(*inputs, torch.tensor(BOUNDS, dtype=torch.int32)), looped(*inputs)
    assert_close(*results)
    assert_close(*(torch.autograd.grad(x.sin().sum(), inputs) for x in results))


def test_packed_tangents_are_those_of_a_loop():
    inputs = tuple(x.detach() for x in packed())
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_close(*(torch.func.jvp(f, inputs, inputs[::-1]) for f in (ours, looped)))


def test_the_tapes_packed_gradients_are_those_of_a_loop(cpu):
    inputs, tape = packed(), anyattn.Tape(cpu)
    handles = [tape.watch(viewed(x).detach().numpy()) for x in inputs]
    out = tape.attention(*handles, causal=True, cu_seqlens_q=np.array(BOUNDS))
    found = tape.gradient(tape.sum(tape.mul(out, out)), handles)
    right = torch.autograd.grad(looped(*inputs).square().sum(), inputs)
    assert_close([torch.from_numpy(x) for x in found], [viewed(x) for x in right])


def test_a_block_table_is_read_but_has_no_derivative():
    q, pages = torch.randn(1, 2, 1, 8, requires_grad=True), torch.randn(3, 2, 4, 8)
    out = attention(q, pages, pages, block_table=torch.tensor([[2, 0, -1]]), kv_lengths=[7])
    gathered = torch.cat([pages[2], pages[0]], 1)[None, :, :7]
    assert_close(out, sdpa(q, gathered, gathered))
    with pytest.raises(anyattn.ArgumentTypeError, match="block_table"):
        out.sum().backward()
