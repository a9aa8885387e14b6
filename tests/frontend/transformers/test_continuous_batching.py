"""`generate_batch` with our attention, against eager attention on each request alone."""

from unittest import mock

import pytest
import torch
import transformers as hf
from small_models import TOKENS, close, pair, shrunk_pair

import anyattn
from anyattn.torch.functional import attention_by_token
from anyattn.transformers import batching
from anyattn.transformers.batching import _TheirPages

PROMPTS = [TOKENS[0].tolist(), TOKENS[1, :3].tolist(), [*TOKENS[0, :9].tolist(), 7, 8]]


def served(model, new_tokens=6):
    # Small pages and batches, so that prompts are split, and share a step with single tokens.
    sizes = hf.ContinuousBatchingConfig(
        page_size=4, num_blocks=32, max_batch_tokens=8, return_logprobs=True
    )
    settings = hf.GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1)
    return model.generate_batch(PROMPTS, settings, sizes, progress_bar=False).values()


@torch.no_grad()
def check(ours, eager):
    for prompt, result in zip(PROMPTS, served(ours), strict=True):
        assert result.error is None and len(result.generated_tokens) == 6
        logits = eager(torch.tensor([prompt + result.generated_tokens])).logits
        best = logits[0, len(prompt) - 1 : -1].log_softmax(-1).max(-1)
        assert result.generated_tokens == best.indices.tolist()
        close(torch.tensor(result.logprobs), best.values)
    assert ours.config._attn_implementation == "anyattn"


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt-oss"])
def test_requests_get_eagers_tokens_from_pages_that_are_read_in_place(name):
    spy = mock.patch.object(_TheirPages, "attend", autospec=True, side_effect=_TheirPages.attend)
    with spy as attend:
        check(*pair(name))
    assert attend.called


def test_a_calls_layers_share_one_copy_of_its_tables():
    with mock.patch.object(batching, "attention_by_token", wraps=attention_by_token) as attend:
        served(pair("llama")[0])
    calls = [call.kwargs for call in attend.call_args_list]
    assert any("block_table" in options for options in calls)
    for first, second in zip(calls[::2], calls[1::2], strict=True):
        for name in "cu_seqlens_q", "cu_seqlens_k", "block_table", "kv_lengths":
            assert first.get(name) is second.get(name)


@pytest.mark.parametrize("name", ["deepseek_v3", "diffllama"])
def test_models_that_compute_on_their_cached_keys(name):
    check(*shrunk_pair(f"{name}/causal"))


def test_a_model_that_needs_a_dense_mask_is_refused():
    with pytest.raises(anyattn.ArgumentError, match="need a dense mask"):
        served(shrunk_pair("doge/causal")[0])
