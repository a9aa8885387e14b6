"""A `PagedCache` with a budget: eviction, and rollback beside it."""

import copy

import numpy as np
import pytest
import torch
from shrunk_architectures import build, small_config
from small_models import close, generated, pair, shrunk_pair

import anyattn
from anyattn.transformers import PagedCache

LONG = torch.randint(1, 99, (2, 120), generator=torch.Generator().manual_seed(2))


def held(cache):
    return [row["column"].tolist() for row in cache.pages.rows]


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@torch.no_grad()
def test_eviction_with_left_padding_is_eager_attention_without_the_evicted(name):
    ours, eager = pair(name)
    tokens = torch.randint(1, 99, (3, 70), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(70) >= torch.tensor([[0], [7], [33]])
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    cache, logits = PagedCache(ours, budget=24), []
    i, j = np.ogrid[:70, :70]
    causal = torch.tensor(j <= i) & mask[:, None, None]
    seen = causal.clone()
    for start, stop in [(0, 40), (40, 50), *((n, n + 1) for n in range(50, 70))]:
        for row in range(3 if start else 0):
            seen[row, 0, start:stop, np.setdiff1d(np.arange(start), held(cache)[row])] = False
        inputs = {"attention_mask": mask[:, :stop], "position_ids": positions[:, start:stop]}
        logits.append(ours(tokens[:, start:stop], cache=cache, **inputs).logits)
        assert cache.get_seq_length() == stop and cache.pages.cache.lengths.max() <= 24
    # Each row's first real tokens are protected, and no padding has taken a token's place.
    assert [row[:4] for row in held(cache)] == [[n, n + 1, n + 2, n + 3] for n in (0, 7, 33)]

    def additive(visible):
        return torch.where(visible, 0, torch.finfo().min)

    masks = additive(seen)
    if name == "gemma2":
        window = additive(causal & torch.tensor(i - j < 5))
        masks = {"full_attention": masks, "sliding_attention": window}
    right = eager(tokens, attention_mask=masks, position_ids=positions).logits
    close(torch.cat(logits, 1)[mask], right[mask])
    entropy = torch.distributions.Categorical(logits=right[0]).entropy()
    row = cache.pages.rows[0][1:]
    close(torch.tensor(row["entropy"].tolist()), entropy[(row["column"] - 1).tolist()])


@torch.no_grad()
def test_a_padded_row_keeps_what_it_would_keep_alone():
    ours, _ = pair("llama")
    tokens, paddings = LONG.repeat(2, 2)[:3, :210], [0, 80, 72]
    mask = torch.arange(210) >= torch.tensor(paddings)[:, None]
    positions, calls = (mask.cumsum(1) - 1).clamp(min=0), [(0, 200), (200, 201), (201, 210)]
    cache, alone = PagedCache(ours, budget=128), [PagedCache(ours, budget=128) for _ in paddings]
    for start, stop in calls:
        inputs = {"attention_mask": mask[:, :stop], "position_ids": positions[:, start:stop]}
        logits = ours(tokens[:, start:stop], cache=cache, **inputs).logits
        for row, (padding, own) in enumerate(zip(paddings, alone, strict=True)):
            right = ours(tokens[row, None, max(start, padding) : stop], cache=own).logits
            close(logits[row, -1], right[0, -1])
            assert held(cache)[row] == [padding + column for column in held(own)[0]]
        assert start or list(map(len, held(cache))) == [112, 120, 128]


@pytest.mark.parametrize("name", ["llama4_text", "bert", "gemma2", "cohere", "granite", "opt"])
@torch.no_grad()
def test_entropy_comes_from_the_models_own_logits(name):
    ours, eager = shrunk_pair(f"{name}/causal")
    cache = PagedCache(ours, budget=16)
    ours.forward(LONG[:, :15], cache=cache, logits_to_keep=1)  # PEFT calls a model this way.
    right = torch.distributions.Categorical(logits=eager(LONG[:, :14]).logits).entropy()
    close(torch.tensor([row["entropy"][1:].tolist() for row in cache.pages.rows]), right)


@torch.no_grad()
def test_a_budget_needs_no_image_for_the_logits_of_a_model_that_insists_on_one():
    ours, eager = shrunk_pair("blip-2/multimodal")
    cache = PagedCache(ours, budget=16)
    ours.language_model(LONG[:1, :15], cache=cache)  # Its `generate` ends in this.
    right = torch.distributions.Categorical(logits=eager.language_model(LONG[:1, :14]).logits)
    close(torch.tensor([cache.pages.rows[0]["entropy"][1:].tolist()]), right.entropy())


# These turn a head's halves, its neighbours, only a part of it, and none of it.
@pytest.mark.parametrize("name", ["llama", "cohere", "gpt_neox", "smollm3"])
@torch.no_grad()
def test_in_a_long_chat_the_kept_keys_move_up_to_the_latest(name):
    # One layer's keys depend only on their own tokens, so the kept text alone has the same ones.
    unturned = {"no_rope_layers": [0], "layer_types": None} if name == "smollm3" else {}
    config = small_config(f"{name}/causal", num_hidden_layers=1, **unturned)
    ours, eager = (build(f"{name}/causal", config, kind) for kind in ("anyattn", "eager"))
    tokens, mask = LONG.repeat(1, 2), torch.arange(240) >= torch.tensor([[0], [9]])
    cache, positions = PagedCache(ours, budget=24), (mask.cumsum(1) - 1).clamp(min=0)
    for start in range(0, 240, 40):  # From the second call on, each would pass the model's 64.
        new, kept = slice(start, start + 40), held(cache) if start else []
        inputs = {"attention_mask": mask[:, : new.stop], "position_ids": positions[:, new]}
        clone = copy.deepcopy(cache)
        logits = ours(tokens[:, new], cache=cache, **inputs).logits
        close(ours(tokens[:, new], cache=clone, **inputs).logits, logits)
        for row, columns in enumerate(kept):
            text = torch.cat([tokens[row, columns], tokens[row, new]])
            close(logits[row], eager(text[None]).logits[0, -40:])


@torch.no_grad()
def test_many_moves_do_not_wear_out_the_first_keys_of_an_8_bit_cache(cpu):
    ours, _ = shrunk_pair("llama/causal")
    caches = [PagedCache(ours, budget=24, codec=codec) for codec in ("fp8", None)]
    for cache in caches:
        for _ in range(40):
            ours(LONG[:1, :40], cache=cache)
    keys, right = (cpu.get_cache(x.pages.cache)[0][:, :, :4] for x in caches)
    assert np.linalg.norm(keys - right) < 0.05 * np.linalg.norm(right)


@torch.no_grad()
def test_a_budget_beyond_the_models_length_stops_at_that_length():
    ours, _ = shrunk_pair("llama/causal")
    cache = PagedCache(ours, budget=1000)
    for tokens in LONG.split(10, 1):
        ours(tokens, cache=cache)
        assert np.ptp(cache.pages.rows[0]["place"]) < 64


@pytest.mark.parametrize("name", ["gpt2", "hunyuan_v1_dense"])  # The second norms after turning.
@torch.no_grad()
def test_keys_that_cannot_move_are_refused_before_they_are_too_far(name):
    ours, _ = shrunk_pair(f"{name}/causal")
    cache = PagedCache(ours, budget=16)
    for tokens in LONG[:, :64].split(32, 1):
        ours(tokens, cache=cache)
    with pytest.raises(anyattn.ArgumentError, match="more than 64 positions back"):
        ours(LONG[:, :1], cache=cache)
    assert cache.get_seq_length() == 64


@torch.no_grad()
def test_a_long_prompt_is_read_in_pieces_that_fit_a_small_pool(tmp_path):
    ours, _ = pair("gemma2")
    prompt, whole = LONG[:1].repeat(1, 9)[:, :1000], PagedCache(ours, budget=32)
    cache = PagedCache(ours, budget=32, max_bytes=2 * 7 * 64 * 2 * 2 * 8 * 4)  # 448 tokens
    logits = ours(prompt, cache=cache).logits
    pieces = [ours(x, cache=whole).logits for x in prompt.split([232, 256, 256, 256], 1)]
    close(logits, torch.cat(pieces, 1))
    cache.save(tmp_path / "cache")
    loaded = PagedCache.load(tmp_path / "cache", ours)
    close(*(ours(LONG[:1], cache=x).logits for x in (loaded, whole)))
    assert held(loaded) == held(whole)


@pytest.mark.parametrize("window", [6, 40])  # The second holds more tokens than the budget.
@torch.no_grad()
def test_moving_the_keys_leaves_a_windowed_layer_as_it_was(window):
    layers = ["sliding_attention", "full_attention"]
    config = small_config("gemma2/causal", sliding_window=window, layer_types=layers)
    ours, eager = (build("gemma2/causal", config, kind) for kind in ("anyattn", "eager"))
    cache, right = PagedCache(ours, budget=16), eager(LONG, output_hidden_states=True)
    outputs = [ours(x, cache=cache, output_hidden_states=True) for x in LONG.split(20, 1)]
    assert cache.pages.first_keys[0] is not None
    close(torch.cat([x.hidden_states[1] for x in outputs], 1), right.hidden_states[1])


def test_beam_search_keeps_to_a_budget():
    ours, _ = pair("llama")
    cache = PagedCache(ours, budget=16, codec="int8")
    assert generated(ours, cache=cache, num_beams=2)[0].shape == (3, 23)
    assert cache.get_seq_length() == 22 and cache.pages.cache.lengths.max() <= 16


@torch.no_grad()
def test_a_crop_past_an_eviction_is_refused_and_changes_nothing():
    ours, _ = pair("llama")
    cache = PagedCache(ours, budget=32)
    ours(LONG, cache=cache)
    before = held(cache)
    with pytest.raises(anyattn.ArgumentError, match="activate_past_recording"):
        cache.crop(-20)
    assert held(cache) == before and cache.get_seq_length() == 120
    ours(LONG[:, :3], cache=cache)
    cache.crop(-3)  # Nothing was evicted for these.
    assert held(cache) == before
    cache.crop(-120)
    ours(LONG[:, :9], cache=cache)
    cache.crop(-4)
    assert held(cache) == [[0, 1, 2, 3, 4]] * 2


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@torch.no_grad()
def test_rejected_drafts_leave_no_trace(name):
    ours, _ = pair(name)
    mask = torch.arange(140) >= torch.tensor([[0], [11]])
    drafted, plain = PagedCache(ours, budget=32), PagedCache(ours, budget=32)
    drafted.activate_past_recording()
    for start, stop in [(0, 100), *((n, n + 2) for n in range(100, 120, 2))]:
        tokens = torch.cat([LONG[:, start:stop], LONG[:, :20]], 1)
        logits = ours(tokens, attention_mask=mask[:, : stop + 20], cache=drafted).logits
        drafted.crop(-20)
        right = ours(LONG[:, start:stop], attention_mask=mask[:, :stop], cache=plain).logits
        real = mask[:, start:stop]
        close(logits[:, :-20][real], right[real])
        assert held(drafted) == held(plain)
        assert held(drafted)[0][-1] == stop - 1 and len(held(drafted)[0]) <= 32


@torch.no_grad()
def test_the_budget_holds_during_and_after_assisted_generation():
    ours, _ = pair("llama")
    cache, prompt = PagedCache(ours, budget=16), LONG[:1, :30].repeat(1, 2)
    tokens = ours.generate(prompt, cache=cache, max_new_tokens=20, prompt_lookup_num_tokens=10)
    assert cache.get_seq_length() == tokens.shape[1] - 1 == 79
    assert held(cache)[0][-7:] == list(range(72, 79)) and len(held(cache)[0]) <= 16
    ours.generate(torch.cat([tokens, prompt], 1), cache=cache, max_new_tokens=2)
    assert len(held(cache)[0]) <= 16
