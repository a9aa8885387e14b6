"""`forward`: requests at different positions in one call of an unedited model."""

import copy
from unittest import mock

import pytest
import torch
import transformers as hf
from shrunk_architectures import build, small_config
from small_models import LEFT, TOKENS, close, pair, shrunk_pair

import anyattn
from anyattn.transformers import PagedCache, forward

TEXTS = torch.randint(3, 90, (3, 40), generator=torch.Generator().manual_seed(3))
TEXTS[:, :9] = TEXTS[0, :9]  # a shared prefix
# Windows, chunks and `index_topk` are 6 in all of these.
MODELS = {
    "qwen3": {},
    "gemma3_text": {},
    "gemma4_text": {},
    "gpt_oss": {},
    "llama4_text": {"floor_scale": 4, "no_rope_layers": [1, 0], "layer_types": None},
    "deepseek_v3": {},
    "deepseek_v32": {"index_n_heads": 32},  # With few heads, scores tie at 0.
    "qwen3_5_text": {},
    "qwen3_next": {},
    "kimi_linear": {},
    "lfm2": {},
}


def models(name, **overrides):
    config = small_config(f"{name}/causal", **overrides)
    return [build(f"{name}/causal", config, kind) for kind in ("anyattn", "eager")]


def advance(model, caches, stops):
    """Bring each request up to its stop, and give the last logits."""
    tokens = [x[c.get_seq_length() : stop] for x, c, stop in zip(TEXTS, caches, stops, strict=True)]
    return forward(model, caches, [x.tolist() for x in tokens])


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_requests_match_eager_from_a_prefix_after_a_save_and_after_a_rollback(name, tmp_path):
    ours, eager = models(name, **MODELS[name])
    right, root = eager(TEXTS).logits, PagedCache(ours, max_bytes=2**21, rollback=3)
    assert root.layout.own_state is None
    forward(ours, [root], [TEXTS[0, :9]])
    caches, free = [copy.deepcopy(root) for _ in TEXTS], root.free_bytes

    def check(*stops):
        close(advance(ours, caches, stops), right[range(3), [stop - 1 for stop in stops]])

    check(10, 25, 14)
    check(22, 26, 15)
    for index, pool_of in (0, root), (1, None):
        caches[index].save(tmp_path / "request")
        caches[index] = PagedCache.load(tmp_path / "request", ours, pool_of=pool_of)
    check(23, 27, 16)
    for cache, count in zip(caches, (3, 0, 2), strict=True):
        cache.crop(-count)
    check(21, 33, 30)
    close(ours(TEXTS[2:, 30:], cache=caches[2]).logits, right[2:, 30:])
    del cache, caches[:]
    assert root.free_bytes == free


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
@torch.no_grad()
def test_each_request_has_the_rope_of_its_own_length(kind):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
        rope["original_max_position_embeddings"] = 16
    ours, eager = models("llama", rope_parameters=rope, max_position_embeddings=16)
    root, stops = PagedCache(ours), (30, 8, 20)
    logits = advance(ours, [copy.deepcopy(root) for _ in stops], stops)
    for own, text, stop in zip(logits, TEXTS, stops, strict=True):
        close(own, copy.deepcopy(eager)(text[None, :stop]).logits[0, -1])


@torch.no_grad()
def test_a_budget_holds_as_in_plain_calls():
    ours, _ = shrunk_pair("llama/causal")
    root = PagedCache(ours, budget=16)
    packed, plain = ([copy.deepcopy(root) for _ in range(2)] for _ in range(2))
    for _ in range(4):  # The first request passes the model's 64 positions.
        texts = TEXTS[0, :30], TEXTS[1, :7]
        right = [ours(x[None], cache=c).logits[0, -1] for x, c in zip(texts, plain, strict=True)]
        close(forward(ours, packed, texts), torch.stack(right))
    assert max(x.pages.cache.lengths.max() for x in packed) <= 16


@pytest.mark.parametrize("budget", [None, 16])
@torch.no_grad()
def test_a_failure_changes_no_cache(budget):
    ours, eager = pair("gemma2")
    caches = [PagedCache(ours, budget=budget) for _ in TEXTS]  # Each has a pool of its own.
    advance(ours, caches, (3, 5, 7))
    failing = mock.Mock(side_effect=[None, None, KeyboardInterrupt])
    with ours.lm_head.register_forward_pre_hook(failing), pytest.raises(KeyboardInterrupt):
        advance(ours, caches, (30, 30, 30))
    close(advance(ours, caches, (9, 9, 9)), eager(TEXTS[:, :9]).logits[:, -1])


@torch.no_grad()
def test_the_model_runs_once_on_unpadded_tokens():
    ours, _ = pair("llama")
    root, seen = PagedCache(ours), mock.Mock(return_value=None)
    forward(ours, [copy.deepcopy(root)], [[1]])
    with ours.model.embed_tokens.register_forward_pre_hook(seen):
        advance(ours, [copy.deepcopy(root) for _ in TEXTS], (1, 7, 3))
    assert [call.args[1][0].shape for call in seen.call_args_list] == [(1, 11)]


def padded(model):
    cache = PagedCache(model)
    model(TOKENS[1:2], attention_mask=LEFT[1:2], cache=cache)
    return cache


@pytest.mark.parametrize(
    ("name", "request_of", "tokens", "words"),
    [
        ("falcon_h1", PagedCache, [[1]], "falcon_h1 model, whose recurrent state in layer 0"),
        ("diffllama", PagedCache, [[1]], "diffllama model: it computes on its cached keys"),
        ("recurrent_gemma", PagedCache, [[1]], "state in its own modules"),
        ("moshi", PagedCache, [[1] * 9], "moshi model: its mask shows keys beyond its window"),
        ("llama", padded, [[1]], "no padding"),
        ("llama", lambda model: hf.DynamicCache(), [[1]], "list of PagedCache"),
        ("llama", PagedCache, [[]], "at least one integer"),
        ("llama", PagedCache, [[1], [2]], "a list for each"),
        ("llama", PagedCache, [[99]], "outside 0 to 98"),
    ],
)
@torch.no_grad()
def test_what_cannot_be_served_is_refused_by_name(name, request_of, tokens, words):
    ours, _ = shrunk_pair(f"{name}/causal")
    with pytest.raises(anyattn.AnyAttnError, match=words):
        forward(ours, [request_of(ours)], tokens)
