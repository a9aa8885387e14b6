"""Latent attention, indexers, the delta rule and convolutions, on our kernels."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from small_models import LEFT, TOKENS, close, shrunk_pair

from anyattn.transformers import PagedCache, attention, recurrent
from anyattn.transformers.adapters import Adapted

HYBRIDS = ["qwen3_5_text", "qwen3_next", "kimi_linear", "lfm2"]


def spying(module, name):
    return mock.patch.object(module, name, wraps=getattr(module, name))


def logits_and_gradients(model, tokens=TOKENS, **inputs):
    logits = model(tokens, use_cache=False, **inputs).logits
    logits = logits[LEFT.bool()] if "attention_mask" in inputs else logits
    weights = [x for x in model.parameters() if x.requires_grad]
    return logits, torch.autograd.grad(logits.sin().mean(), weights, materialize_grads=True)


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_hybrid_trains_on_our_kernels_and_other_models_do_not(name):
    ours, eager = shrunk_pair(f"{name}/causal")
    with spying(recurrent, "gated_delta_rule") as rule, spying(recurrent, "causal_conv1d") as conv:
        right = logits_and_gradients(eager, attention_mask=LEFT)
        assert not rule.called and not conv.called
        close(logits_and_gradients(ours, attention_mask=LEFT), right)
        assert conv.called and rule.called == (name != "lfm2")


@pytest.mark.parametrize("name", HYBRIDS)
@torch.no_grad()
def test_packed_documents_are_kept_apart(name):
    ours, eager = shrunk_pair(f"{name}/causal")
    inputs = {"position_ids": torch.cat([torch.arange(5), torch.arange(9)])[None]}
    logits = ours(TOKENS[:1], cu_seq_lens_q=torch.tensor([0, 5, 14]), use_cache=False, **inputs)[0]
    close(logits, torch.cat([eager(x).logits for x in TOKENS[:1].split([5, 9], 1)], 1))


@torch.no_grad()
def test_the_layers_follow_set_attn_implementation_and_survive_a_pickle():
    model = copy.deepcopy(shrunk_pair("lfm2/causal")[1])
    right = model(TOKENS).logits
    for kind in "anyattn", "eager":
        model.set_attn_implementation(kind)
        layer = pickle.loads(pickle.dumps(model.model.layers[0].conv))
        assert isinstance(layer, Adapted) == (kind == "anyattn")
        model.model.layers[0].conv = layer
        close(model(TOKENS).logits, right)


@torch.no_grad()
def test_a_hybrid_compiles_whole():
    ours, eager = shrunk_pair("qwen3_5_text/causal")
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    close(compiled(TOKENS, use_cache=False).logits, eager(TOKENS).logits)


@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v32"])
@torch.no_grad()
def test_latent_attention_decodes_on_the_stored_latents(name):
    ours, eager = shrunk_pair(f"{name}/causal")
    cache, expanded = PagedCache(ours), mock.Mock(return_value=None)
    ours(TOKENS[:, :13], attention_mask=LEFT[:, :13], cache=cache)
    with ours.model.layers[0].self_attn.kv_b_proj.register_forward_pre_hook(expanded):
        logits = ours(TOKENS[:, 13:], attention_mask=LEFT, cache=cache).logits
    close(logits, eager(TOKENS, attention_mask=LEFT).logits[:, 13:])
    indexer_dim = 16 * (name == "deepseek_v32")
    assert not expanded.called and cache.nbytes == 3 * 2 * 64 * (16 + 8 + indexer_dim) * 4


def test_an_indexer_gives_key_indices_and_no_mask():
    ours, eager = shrunk_pair("deepseek_v32/causal")
    with spying(attention, "attention_by_token") as attend:
        close(*(logits_and_gradients(x, attention_mask=LEFT) for x in (ours, eager)))
    assert all({"key_indices"} == x.kwargs.keys() - {"scale"} for x in attend.call_args_list)
    assert attend.called
