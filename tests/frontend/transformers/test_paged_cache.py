"""What a `PagedCache` does beside generating, and what it refuses."""

import copy

import pytest
import torch
from shrunk_architectures import build, small_config
from small_models import DECODERS, TOKENS, close, pair, shrunk_pair

import anyattn
from anyattn.transformers import PagedCache


@pytest.mark.parametrize("name", DECODERS)
@torch.no_grad()
def test_a_cache_can_be_copied_cropped_selected_and_reset(name):
    ours, eager = pair(name)
    right, cache = eager(TOKENS).logits, PagedCache(ours)
    ours(TOKENS[:, :8], cache=cache)
    twin = copy.deepcopy(cache)
    ours(TOKENS[:, :5].flip(0), cache=cache)
    cache.crop(-5)
    close(ours(TOKENS[:, 8:], cache=cache).logits, right[:, 8:])
    twin.batch_repeat_interleave(2)
    twin.batch_select_indices(torch.tensor([5, 0]))
    close(ours(TOKENS[[2, 0], 8:], cache=twin).logits, right[[2, 0], 8:])
    cache.reset()
    assert cache.get_seq_length() == cache.nbytes == 0
    close(ours(TOKENS[:1], cache=cache).logits, right[:1])


@torch.no_grad()
def test_a_crop_that_a_window_refuses_changes_no_layer():
    config = small_config("gemma2/causal", layer_types=["full_attention", "sliding_attention"])
    ours, eager = (build("gemma2/causal", config, kind) for kind in ("anyattn", "eager"))
    cache = PagedCache(ours)
    for tokens in TOKENS[:, :12].split(4, 1):
        ours(tokens, cache=cache)
    with pytest.raises(anyattn.ArgumentError, match="dropped"):
        cache.crop(-8)
    close(ours(TOKENS[:, 12:], cache=cache).logits, eager(TOKENS).logits[:, 12:])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("deepseek_v3", "used as tensors"),
        ("diffllama", "used as tensors"),
        ("falcon_h1", "hybrid layers"),
        ("mamba", "no layer that holds keys"),
        ("minimax", "one of their own"),
        ("moshi", "mask shows keys beyond"),
    ],
)
def test_a_model_that_cannot_use_pages_is_told_why(name, words):
    ours, _ = shrunk_pair(f"{name}/causal")
    with pytest.raises(anyattn.AnyAttnError, match=words):
        ours(TOKENS, cache=PagedCache(ours))


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda ours, eager: PagedCache(eager), "attn_implementation"),
        (lambda ours, eager: eager(TOKENS, cache=PagedCache(ours)), "used as tensors"),
        (lambda ours, eager: PagedCache(ours.config), "transformers model"),
        (lambda ours, eager: PagedCache(pair("t5")[0]), "decoder-only"),
        (lambda ours, eager: PagedCache(ours, codec="int4"), "codec"),
        (lambda ours, eager: PagedCache(ours, budget=3), "budget"),
        (lambda ours, eager: PagedCache(pair("mistral")[0], budget=99), "full-attention"),
        (lambda ours, eager: PagedCache(ours).crop(3), "minus"),
        (
            lambda ours, eager: ours(TOKENS, cache=PagedCache(ours)).logits.sum().backward(),
            "no gradient",
        ),
        (lambda ours, eager: PagedCache(shrunk_pair("lfm2/causal")[0], budget=99), "every layer"),
    ],
)
def test_misuse_raises(misuse, words):
    with pytest.raises(anyattn.AnyAttnError, match=words):
        misuse(*pair("llama"))
