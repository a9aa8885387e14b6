"""A `PagedCache` with a budget: eviction, and rollback beside it."""

import numpy as np
import pytest
import torch
from small_models import close, generated, pair

import anyattn
from anyattn.transformers import PagedCache

LONG = torch.randint(1, 99, (2, 120), generator=torch.Generator().manual_seed(2))


def held(cache):
    return cache.layers[cache.is_sliding.index(False)].pages.positions.tolist()


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@torch.no_grad()
def test_eviction_with_left_padding_is_eager_attention_without_the_evicted(name):
    ours, eager = pair(name)
    tokens = torch.randint(1, 99, (3, 70), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(70) >= torch.tensor([[0], [7], [33]])
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    cache, logits = PagedCache(ours, budget=24), []
    full = cache.layers[cache.is_sliding.index(False)]
    i, j = np.ogrid[:70, :70]
    causal = torch.tensor(j <= i) & mask[:, None, None]
    seen = causal.clone()
    for start, stop in [(0, 40), (40, 50), *((n, n + 1) for n in range(50, 70))]:
        for row in range(3 if start else 0):
            seen[row, 0, start:stop, np.setdiff1d(np.arange(start), full.pages.positions[row])] = (
                False
            )
        inputs = {"attention_mask": mask[:, :stop], "position_ids": positions[:, start:stop]}
        logits.append(ours(tokens[:, start:stop], cache=cache, **inputs).logits)
        assert cache.get_seq_length() == stop and full.pages.lengths.max() <= 24
    # Each row's first real tokens are protected, and no padding has taken a token's place.
    assert full.pages.positions[:, :4].tolist() == [[n, n + 1, n + 2, n + 3] for n in (0, 7, 33)]

    def additive(visible):
        return torch.where(visible, 0, torch.finfo().min)

    masks = additive(seen)
    if name == "gemma2":
        window = additive(causal & torch.tensor(i - j < 5))
        masks = {"full_attention": masks, "sliding_attention": window}
    right = eager(tokens, attention_mask=masks, position_ids=positions).logits
    close(torch.cat(logits, 1)[mask], right[mask])
    entropy = torch.distributions.Categorical(logits=right[0]).entropy()
    close(torch.tensor(full.pages.entropy[0, 1:]), entropy[full.pages.positions[0, 1:] - 1])


def test_beam_search_keeps_to_a_budget():
    ours, _ = pair("llama")
    cache = PagedCache(ours, budget=16, codec="int8")
    assert generated(ours, cache=cache, num_beams=2)[0].shape == (3, 23)
    assert cache.get_seq_length() == 22 and cache.layers[0].pages.lengths.max() <= 16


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
