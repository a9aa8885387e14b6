"""What a `PagedCache` does beside generating, and what it refuses."""

import copy
import io
from unittest import mock

import pytest
import torch
import transformers as hf
from helpers import ROOT
from shrunk_architectures import build, small_config
from small_models import DECODERS, LEFT, TOKENS, UNUSUAL_DECODERS, close, pair, shrunk_pair

import anyattn
from anyattn.transformers import PagedCache


@torch.no_grad()
def filled(model, **options):
    cache = PagedCache(model, **options)
    model(TOKENS[:, :8], cache=cache)
    return cache


def saved_and_loaded(cache):
    file = io.BytesIO()
    torch.save(cache, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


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


@pytest.mark.parametrize("duplicate", [saved_and_loaded, copy.deepcopy])
@pytest.mark.parametrize("name", ["gemma2", *UNUSUAL_DECODERS])
@torch.no_grad()
def test_a_saved_or_copied_cache_goes_on(name, duplicate):
    ours, eager = shrunk_pair(f"{name}/causal")
    cache = filled(ours)
    twin, right = duplicate(cache), eager(TOKENS).logits[:, 8:]
    for each in cache, twin:
        close(ours(TOKENS[:, 8:], cache=each).logits, right)


@torch.no_grad()
def test_what_release_0_1_wrote_with_torch_save_goes_on():
    tokens, mask = TOKENS[:2].repeat(1, 2), torch.cat([LEFT[:2], torch.ones(2, 14)], 1)
    saved = torch.load(ROOT / "tests/data/paged-caches-0.1.pt", weights_only=False)
    for name, (cache, right) in saved.items():  # Each has 22 tokens, and that release's logits.
        ours, _ = shrunk_pair(f"{name.split()[0]}/causal")
        if "budget" in name:  # It is int8 too, so it is rounded once more.
            PagedCache(ours, budget=16)
        logits = ours(tokens[:, 22:], attention_mask=mask, cache=cache).logits[:, -1]
        assert (logits - right).abs().max() < (0.05 if "budget" in name else 1e-4)


@pytest.mark.parametrize("name", ["gemma2", "deepseek_v32", "qwen3_next"])
@torch.no_grad()
def test_a_padded_batch_goes_on_from_a_safetensors_file(name, tmp_path):
    ours, eager = shrunk_pair(f"{name}/causal")
    cache = PagedCache(ours, rollback=2)
    ours(TOKENS[:, :12], attention_mask=LEFT[:, :12], cache=cache)
    cache.save(tmp_path / "cache")
    loaded = PagedCache.load(tmp_path / "cache", ours)
    loaded.crop(-2)
    right = eager(TOKENS, attention_mask=LEFT).logits[:, 10:]
    close(ours(TOKENS[:, 10:], attention_mask=LEFT, cache=loaded).logits, right)
    with pytest.raises(anyattn.ArgumentError):
        PagedCache.load(tmp_path / "cache", pair("llama")[0])
    with pytest.raises(anyattn.ArgumentError, match="damaged"):
        PagedCache.load(__file__, ours)


@pytest.mark.parametrize("name", ["llama", "qwen3_next", "falcon_h1"])
def test_the_samples_of_one_prompt_share_its_pages(name):
    ours, eager = shrunk_pair(f"{name}/causal")
    prompts, results = TOKENS[:2].repeat(1, 10)[:, :130], []
    options = {"do_sample": True, "num_return_sequences": 4, "max_new_tokens": 1}
    cache, alone = PagedCache(ours), PagedCache(ours)
    for model, own in (ours, cache), (eager, None):
        torch.manual_seed(0)
        results.append(model.generate(prompts, cache=own, **options))
    assert torch.equal(*results)
    ours.generate(prompts, cache=alone, max_new_tokens=1)
    assert cache.nbytes == alone.nbytes and len(cache.pages.cache.lengths) == 8


@torch.no_grad()
def test_a_call_beyond_max_bytes_changes_nothing():
    ours, eager = pair("llama")
    cache = filled(ours, max_bytes=3 * 64 * 2 * 2 * 2 * 8 * 4)
    assert cache.free_bytes == cache.free_tokens == 0 and cache.own_bytes == cache.nbytes
    with pytest.raises(anyattn.OutOfMemoryError):
        ours(TOKENS.repeat(1, 5), cache=cache)
    close(ours(TOKENS[:, 8:], cache=cache).logits, eager(TOKENS).logits[:, 8:])


@torch.no_grad()
@pytest.mark.parametrize("codec", ["int8", "int4", ("int8", "int4")])
def test_a_saved_cache_keeps_its_codec_and_its_budget_and_no_weights(codec):
    config = small_config("llama/causal")
    ours, fresh = (build("llama/causal", config, "anyattn") for _ in range(2))
    cache, tokens = PagedCache(ours, codec=codec, budget=16), TOKENS.repeat(1, 2)
    ours(tokens, cache=cache)
    with mock.patch.object(torch.nn.Parameter, "__reduce_ex__", side_effect=AssertionError):
        loaded = saved_and_loaded(cache)
    with pytest.raises(anyattn.ArgumentError, match=r"PagedCache\(model, budget=16\)"):
        fresh(tokens, cache=loaded)
    PagedCache(fresh, budget=16)
    assert torch.equal(fresh(tokens, cache=loaded).logits, ours(tokens, cache=cache).logits)
    assert loaded.nbytes == cache.nbytes and loaded.pages.cache.lengths.max() <= 16


@pytest.mark.parametrize("name", ["gemma2", "llama4_text", *UNUSUAL_DECODERS])
@torch.no_grad()
def test_a_filled_cache_rolls_back_several_calls_as_transformers_own_does(name):
    ours, eager = shrunk_pair(f"{name}/causal")
    tokens, mask = TOKENS.repeat(1, 3), torch.cat([LEFT, torch.ones(3, 28)], 1)
    results = []
    for model, cache in (ours, PagedCache(ours)), (eager, hf.DynamicCache(config=eager.config)):
        model(tokens[:, :14], attention_mask=LEFT, cache=cache)
        cache.activate_past_recording(recurrent_states_to_keep=9)
        logits = []
        for count in 4, 1, 4, -8, 3, 1, -2, 0, 2:
            if count > 0:
                start, stop = cache.get_seq_length(), cache.get_seq_length() + count
                inputs = {"input_ids": tokens[:, start:stop], "attention_mask": mask[:, :stop]}
                logits.append(model(**inputs, cache=cache).logits)
            else:
                cache.crop(count)
        results.append(torch.cat(logits, 1))
    close(*results)


@torch.no_grad()
def test_a_window_stays_small_while_each_call_is_cropped():
    ours, eager = pair("mistral")
    cache = PagedCache(ours)
    cache.activate_past_recording()
    for _ in range(16):
        logits = ours(TOKENS, cache=cache).logits
        cache.crop(-2)
        assert cache.pages.cache.lengths.max() <= 4 + 12
    close(logits, eager(torch.cat([TOKENS[:, :12].repeat(1, 15), TOKENS], 1)).logits[:, -14:])
    assert cache.get_seq_length() == 192


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_next"])
@torch.no_grad()
def test_a_call_takes_one_step(cpu, name):
    config = small_config(f"{name}/causal", num_hidden_layers=4, layer_types=None)
    model, method = build(f"{name}/causal", config, "anyattn"), type(cpu).cache_step
    with mock.patch.object(type(cpu), "cache_step", autospec=True, side_effect=method) as spy:
        filled(model)
    assert spy.call_count == 1


@torch.no_grad()
def test_a_layer_that_the_model_never_runs_is_no_obstacle():
    config = small_config("llama/causal", num_hidden_layers=3)
    ours, eager = (build("llama/causal", config, kind) for kind in ("anyattn", "eager"))
    earlier = PagedCache(ours)
    del ours.model.layers[1], eager.model.layers[1]
    with pytest.raises(anyattn.ArgumentError, match="left out layer 1"):
        ours(TOKENS, cache=earlier)
    cache = PagedCache(ours)
    logits = [ours(tokens, cache=cache).logits for tokens in TOKENS.split(5, 1)]
    close(torch.cat(logits, 1), eager(TOKENS).logits)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("name", ["llama", "qwen3_next"])
@torch.no_grad()
def test_a_call_that_fails_partway_changes_nothing(name, error):
    ours, eager = shrunk_pair(f"{name}/causal")
    cache, failing = filled(ours), mock.Mock(side_effect=error)
    with ours.model.layers[1].register_forward_pre_hook(failing), pytest.raises(error):
        ours(TOKENS[:, :3], cache=cache)
    assert cache.get_seq_length() == 8
    close(ours(TOKENS[:, 8:], cache=cache).logits, eager(TOKENS).logits[:, 8:])


@torch.no_grad()
def test_a_cache_whose_step_never_ended_is_refused(cpu):
    ours, _ = pair("llama")
    cache = filled(ours)
    step = type(cpu.cache_step(cpu.create_cache(1, 1, 1, 1), 0))
    interrupted = mock.patch.object(step, "__exit__", side_effect=KeyboardInterrupt)
    with interrupted, pytest.raises(KeyboardInterrupt):
        ours(TOKENS, cache=cache)
    with pytest.raises(anyattn.ArgumentError, match="half changed"):
        ours(TOKENS, cache=cache)


@torch.no_grad()
def test_keys_that_a_later_update_has_outdated_are_refused():
    cache, x = PagedCache(pair("llama")[0]), torch.ones(1, 2, 3, 8)
    (old, _), _, (new, _), _ = (cache.update(n * x, x, layer) for n in (1, 2) for layer in (0, 1))
    assert torch.equal(new, torch.cat([x, 2 * x], 2))
    with pytest.raises(anyattn.ArgumentError, match="changed again"):
        old.sum()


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
        ("deepseek_v4", "compressed.* layers"),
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
        (lambda ours, eager: filled(ours).layers[0].keys.zero_(), "used as tensors"),
        (lambda ours, eager: PagedCache(ours.config), "transformers model"),
        (lambda ours, eager: PagedCache(pair("t5")[0]), "decoder-only"),
        (lambda ours, eager: PagedCache(ours, codec="int3"), "codec"),
        (lambda ours, eager: PagedCache(ours, budget=3), "budget"),
        (lambda ours, eager: PagedCache(pair("mistral")[0], budget=99), "full-attention"),
        (lambda ours, eager: ours(TOKENS[:2], cache=filled(ours)), "batch has 2 rows"),
        (lambda ours, eager: PagedCache(ours).crop(3), "minus"),
        (
            lambda ours, eager: ours(TOKENS, cache=PagedCache(ours)).logits.sum().backward(),
            "no gradient",
        ),
        (lambda ours, eager: PagedCache(shrunk_pair("lfm2/causal")[0], budget=99), "every layer"),
        (lambda *_: filled(shrunk_pair("deepseek_v3/causal")[0], budget=99), "straight to"),
        (lambda *_: filled(shrunk_pair("diffllama/causal")[0], budget=99), "straight to"),
    ],
)
def test_misuse_raises(misuse, words):
    with pytest.raises(anyattn.AnyAttnError, match=words):
        misuse(*pair("llama"))
