"""Attention dropout in transformers models, and the example that fine-tunes one."""

import copy
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from helpers import load
from small_models import CONFIGS, DOCUMENTS, TOKENS, close, pair
from torch.distributed.fsdp import fully_shard

from anyattn.transformers import PagedCache


def with_dropout(name, rate=0.3):
    config = CONFIGS[name]()
    config.attention_dropout = rate
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="anyattn")
    model.load_state_dict(pair(name)[0].state_dict())
    return model.train()


def step(model, seed):
    torch.manual_seed(seed)
    model.zero_grad()
    logits = model(TOKENS, position_ids=DOCUMENTS, use_cache=False).logits
    logits.sin().mean().backward()
    return logits.detach(), [x.grad for x in model.parameters()]


def test_a_model_with_sinks_trains_under_fsdp():
    ours, eager = map(copy.deepcopy, pair("gpt-oss"))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = dist.init_device_mesh("cpu", (1,))
        for module in (*ours.model.layers, ours):
            fully_shard(module, mesh=mesh)
        for _ in range(2):
            _, gradients = step(ours, 0)
        close([x.full_tensor() for x in gradients], step(eager, 0)[1])
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt-oss"])  # Softcap and sinks too.
def test_dropout_runs_on_our_kernels_and_follows_torchs_seed(name):
    model = with_dropout(name)
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", side_effect=AssertionError):
        first = step(model, 1)
    close(step(model, 1), first)
    assert (step(model, 2)[0] - first[0]).abs().max() > 0.1
    close(step(with_dropout(name, 1e-12), 1), step(copy.deepcopy(pair(name)[1]), 1))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_mask(reentrant):
    model = with_dropout("mistral")
    right = step(model, 1)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    close(step(model, 1), right)


@torch.no_grad()
def test_dropout_is_the_same_on_a_paged_cache():
    model, results = with_dropout("llama"), []
    for cache in None, PagedCache(model):
        torch.manual_seed(0)
        results.append(model(TOKENS, cache=cache).logits)
    close(*results)


def test_the_fine_tuning_example_learns_from_packed_documents(tmp_path, capsys):
    example = load("examples/finetune.py")
    config = hf.GPT2Config(n_embd=16, n_layer=1, n_head=2, n_positions=64)
    hf.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    hf.AutoTokenizer.from_pretrained(example.DEFAULT_MODEL).save_pretrained(tmp_path)
    (tmp_path / "text").write_text("One fish, two fish.\n\nRed fish.\n\n" * 8)
    sizes = ["--steps", "6", "--tokens", "24", "--rate", "0.05", "--checkpointing"]
    example.main([str(tmp_path / "text"), "--model", str(tmp_path), *sizes])
    losses = [float(x) for x in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert len(losses) == 6 and losses[-1] < losses[0] - 1

    row = example.packed_rows([[5, 6, 7], [8, 9], [1, 2, 3, 4, 5]], 4)[1]
    assert row["input_ids"].tolist() == [[9, 1, 2, 3]]
    assert row["position_ids"].tolist() == [[0, 0, 1, 2]]
    assert row["labels"].tolist() == [[-100, -100, 2, 3]]
