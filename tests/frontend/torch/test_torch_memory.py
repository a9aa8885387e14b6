"""Tensors whose storage is resized, as sharding and offloading do, and the choice of backend."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import anyattn
from anyattn.runtime import registry
from anyattn.torch import attention, patch, scaled_dot_product_attention

SHAPES = {"q": (1, 2, 5, 8), "k": (1, 2, 7, 8), "v": (1, 2, 7, 8), "bias": (5, 7), "sinks": (2,)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("trains", [False, True])
def test_inputs_and_outputs_can_be_freed_after_a_call(dtype, trains):
    given = {name: torch.randn(x, dtype=dtype, requires_grad=trains) for name, x in SHAPES.items()}
    given |= {"mask": torch.ones(5, 7, dtype=torch.bool), "kv_lengths": torch.tensor([6])}
    outputs = [attention(**given), attention(given["q"], given["k"], given["v"])]
    if trains:
        sum(outputs).sum().backward()
    for x in (*given.values(), *outputs):
        assert x.untyped_storage().resize_(0).nbytes() == 0


class Pooling(torch.nn.Module):
    """Its parameters are q, the bias and the sinks themselves."""

    def __init__(self):
        super().__init__()
        for name in ("q", "bias", "sinks"):
            self.register_parameter(name, torch.nn.Parameter(torch.randn(SHAPES[name])))

    def forward(self, x):
        return attention(self.q, x, x, bias=self.bias, sinks=self.sinks).square().sum()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fsdp_trains_as_the_unsharded_model_does(dtype):
    plain = torch.nn.Sequential(Pooling()).to(dtype)
    sharded, x = copy.deepcopy(plain), torch.randn(SHAPES["k"], dtype=dtype)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = dist.init_device_mesh("cpu", (1,))
        for module in (sharded[0], sharded):
            fully_shard(module, mesh=mesh)
        for model in (plain, sharded):
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for _ in range(2):
                model(x).backward()
                optimizer.step()
                optimizer.zero_grad()
        assert_close([each.full_tensor() for each in sharded.parameters()], [*plain.parameters()])
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("name", [*SHAPES, "mask", "kv_lengths"])
def test_a_storage_that_is_too_small_is_refused(name):
    for missing, trains, is_strided in itertools.product((1, 10**6), *[(False, True)] * 2):
        given = {each: torch.randn(x) for each, x in SHAPES.items() if each in (name, *"qkv")}
        if name not in SHAPES:
            given[name] = torch.ones(5, 7) > 0 if name == "mask" else torch.tensor([6])
        if is_strided:
            given[name] = given[name].repeat_interleave(2, -1)[..., 1::2]
        given["q"].requires_grad_(trains)
        attention(**given)  # The signature is then bound already.
        storage = given[name].untyped_storage()
        storage.resize_(max(0, storage.nbytes() - missing))
        with pytest.raises(anyattn.ArgumentError, match="freed or resized"):
            attention(**given)


@pytest.mark.parametrize("size", [0, 1024])
def test_the_drop_in_refuses_it_in_both_passes(size):
    q, k, v = (torch.randn(1, 2, 64, 8, requires_grad=True) for _ in range(3))
    out = scaled_dot_product_attention(q, k, v)
    k.untyped_storage().resize_(size)
    for use in (out.sum().backward, lambda: scaled_dot_product_attention(q, k, v)):
        with pytest.raises(anyattn.ArgumentError, match="freed or resized"):
            use()
    with torch.autocast("cpu"), pytest.raises(anyattn.ArgumentError, match="freed or resized"):
        scaled_dot_product_attention(q, k, v)
    with patch(), pytest.raises(RuntimeError, match="storage"):
        torch.nn.functional.scaled_dot_product_attention(q, k, v)


def test_the_environment_chooses_a_plug_in_that_takes_numpy_arrays(monkeypatch, cpu, boxed):
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(registry, "_instances", dict(registry._instances))
    ops = []
    spies = (
        anyattn.Kernel(
            name="spy", op=op, run=print, features=["return_lse"],
            check=lambda call, op=op: ops.append(op) or "only watches",
        )
        for op in ("attention", "attention_vjp")
    )  # fmt: skip
    anyattn.register_backend("mine", lambda: cpu.with_kernels(*spies))
    anyattn.register_backend("boxed", lambda: boxed)
    q = torch.randn(1, 2, 5, 8, requires_grad=True)
    right = torch.nn.functional.scaled_dot_product_attention(q, q, q)
    for name in ("cpu", "mine", "boxed", "cuda:1", "mine"):
        monkeypatch.setenv("ANYATTN_BACKEND", name)
        ops.clear()
        assert_close(scaled_dot_product_attention(*[q.detach()] * 3), right)
        attention(q, q, q).sum().backward()
        assert ops == (["attention", "attention", "attention_vjp"] if name == "mine" else [])
    monkeypatch.setenv("ANYATTN_BACKEND", "mien")
    with pytest.raises(anyattn.ArgumentError, match="no backend called 'mien'"):
        attention(q, q, q)
