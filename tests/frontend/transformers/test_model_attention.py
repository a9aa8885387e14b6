"""Models with our attention, against eager attention."""

import copy
import warnings
from unittest import mock

import pytest
import torch
import transformers as hf
from shrunk_architectures import build, small_config
from small_models import CONFIGS, LEFT, MASKS, TOKENS, close, pair, shrunk_pair

import anyattn
from anyattn.transformers import PagedCache


@pytest.mark.parametrize("padding", MASKS)
@pytest.mark.parametrize("name", CONFIGS)
def test_logits_and_gradients(name, padding):
    mask, results = MASKS[padding], []
    more = {"decoder_input_ids": TOKENS[:, :6]} if name == "t5" else {}
    for model in pair(name):
        logits = model(TOKENS, attention_mask=mask, **more).logits
        assert logits.isfinite().all()
        logits = logits if more else logits[mask.bool()]
        weights = list(model.parameters())
        results.append(
            (logits, torch.autograd.grad(logits.sin().mean(), weights, materialize_grads=True))
        )
    close(*results)


@pytest.mark.parametrize("padding", ["none", "right"])
@pytest.mark.parametrize("name", ["pegasus_x", "bigbird_pegasus", "nllb-moe"])
@torch.no_grad()
def test_a_decoder_that_does_not_support_sdpa_sees_no_later_token(name, padding):
    ours, eager = shrunk_pair(f"{name}/seq2seq")
    inputs = {"input_ids": TOKENS, "attention_mask": MASKS[padding]}
    right = eager(**inputs, decoder_input_ids=TOKENS).logits
    close(ours(**inputs, decoder_input_ids=TOKENS).logits, right)
    close(ours(**inputs, decoder_input_ids=TOKENS[:, :5]).logits, right[:, :5])


@pytest.mark.parametrize("window", [6, 32])  # The wider one leaves sliding layers without a mask.
@pytest.mark.parametrize("cache", ["none", "static", "paged"])
@pytest.mark.parametrize("kept", [1, 4])
@torch.no_grad()
def test_layers_that_share_keys_and_drop_queries(kept, cache, window):
    ours, eager = shrunk_pair("gemma4_text/causal", sliding_window=window)
    caches = {"static": hf.StaticCache(ours.config, 20), "paged": PagedCache(ours)}
    logits = ours(TOKENS, logits_to_keep=kept, cache=caches.get(cache)).logits
    close(logits, eager(TOKENS).logits[:, -kept:])


def test_dropped_queries_keep_their_place_under_dropout():
    ours, eager = shrunk_pair("gemma4_text/causal", attention_dropout=1e-12)
    close(
        copy.deepcopy(ours).train()(TOKENS, logits_to_keep=4).logits, eager(TOKENS).logits[:, -4:]
    )


@pytest.mark.parametrize("cache", ["none", "static"])
@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt_oss", "gemma4_text"])
@torch.no_grad()
def test_an_unpadded_prompt_needs_no_dense_mask(name, cache):
    ours, _ = shrunk_pair(f"{name}/causal")
    cache = hf.StaticCache(ours.config, 20) if cache == "static" else None
    with mock.patch(
        "anyattn.transformers.attention.attention_by_token", wraps=anyattn.torch.attention
    ) as spy:
        ours(TOKENS, cache=cache, logits_to_keep=4)
    options = spy.call_args.kwargs  # Of the last layer, which has no window.
    assert options["causal"] and not options.keys() & {"mask", "bias", "key_range"}


def test_sinks_that_differ_by_query_have_eagers_gradients():
    results = []
    for model in shrunk_pair("inkling2_text/causal"):
        weights = [x for name, x in model.named_parameters() if "sink_proj" in name]
        assert weights
        results.append(torch.autograd.grad(model(TOKENS).logits.sin().mean(), weights))
    close(*results)


def test_asking_for_attention_weights_warns():
    ours, eager = pair("llama")
    with pytest.warns(UserWarning, match="output_attentions .*eager"):
        close(ours(TOKENS, output_attentions=True).logits, eager(TOKENS).logits)
    with warnings.catch_warnings(action="error"):
        ours(TOKENS, output_attentions=False)


def test_training_with_dropout_and_bfloat16():
    ours, _ = pair("bert")
    assert copy.deepcopy(ours).train()(TOKENS, attention_mask=LEFT).logits.isfinite().all()
    ours = copy.deepcopy(pair("llama")[0]).bfloat16()
    assert torch.equal(ours(TOKENS, cache=PagedCache(ours)).logits, ours(TOKENS).logits)


def test_a_model_compiles_whole():
    ours, eager = pair("gemma2")
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    with torch.no_grad():
        close(*(m(TOKENS, attention_mask=LEFT).logits[LEFT.bool()] for m in (compiled, eager)))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("bloom", "attention code of their own"),
        ("trocr", "attention code of their own"),
        ("gpt_neo", "only transformers' own kinds"),
    ],
)
def test_a_model_that_would_never_call_us_is_refused(name, words):
    with pytest.raises(anyattn.ArgumentError, match=words):
        shrunk_pair(f"{name}/causal")[0](TOKENS)


def test_a_model_with_a_closed_list_of_attentions_says_that_it_runs_on_sdpa():
    architecture = "minimax_m3_vl_text/causal"
    config = small_config(architecture)
    with pytest.warns(UserWarning, match='runs on "sdpa"'):
        model = build(architecture, config, "anyattn")
    assert model.config._attn_implementation == "sdpa"
    model.config._attn_implementation = "anyattn"
    with pytest.raises(anyattn.ArgumentError, match="picks keys by block_indices"):
        model(TOKENS)
