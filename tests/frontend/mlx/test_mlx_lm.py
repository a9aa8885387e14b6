"""`anyattn.mlx.PagedCache` in mlx-lm's generation, against its own cache, on tiny random models."""

import copy
import pickle
from importlib import import_module
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.generate import BatchGenerator, generate_step, speculative_generate_step
from mlx_lm.models.cache import (
    load_prompt_cache,
    make_prompt_cache,
    save_prompt_cache,
    trim_prompt_cache,
)

import anyattn
from anyattn.mlx import PagedCache
from anyattn.mlx.layers import PagedLayer

NAME = "metal" if mx.metal.is_available() else "metal-emulated"
PROMPT = mx.arange(70) * 7 % 50
COMMON = {
    "vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "rms_norm_eps": 1e-5,
    "rope_theta": 1e4, "max_position_embeddings": 999, "tie_word_embeddings": False,
}  # fmt: skip
SLIDING = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "llama": {},
    "qwen3": {},
    "gpt_oss": {**SLIDING, "num_local_experts": 2, "num_experts_per_tok": 1},  # sinks
    "gemma4_text": {  # Later layers read an earlier one's keys.
        **SLIDING, "num_hidden_layers": 4, "layer_types": SLIDING["layer_types"] * 2,
        "num_kv_shared_layers": 2, "global_head_dim": 8, "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 50,
    },
    "lfm2": {  # a hybrid
        "norm_eps": 1e-5, "conv_bias": False, "conv_L_cache": 3, "block_dim": 32,
        "block_ff_dim": 32, "block_multiple_of": 8, "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": False, "layer_types": ["conv", "full_attention"],
    },
    "gemma2": {},  # These two compute with the keys themselves.
    "deepseek_v3": {
        "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8,
        "v_head_dim": 8, "first_k_dense_replace": 2,
    },
    "falcon_h1": {  # These two keep their caches in a CacheList.
        "mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 8,
    },
    "deepseek_v32": {
        "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8,
        "v_head_dim": 8, "first_k_dense_replace": 2, "index_head_dim": 8, "index_n_heads": 8,
        "index_topk": 16,
    },
}  # fmt: skip


def model_of(kind, seed=0):
    mx.random.seed(seed)
    module = import_module(f"mlx_lm.models.{kind}")
    return module.Model(module.ModelArgs.from_dict({"model_type": kind, **COMMON, **MODELS[kind]}))


@pytest.fixture(scope="module")
def llama():
    return model_of("llama")


def log_probabilities(model, cache, prompt=PROMPT, **options):
    steps = generate_step(
        prompt, model, prompt_cache=cache, max_tokens=3, prefill_step_size=40, **options
    )
    return np.array(mx.stack([x for _, x in steps]))


@pytest.mark.parametrize("kind", MODELS)
def test_generation_matches_mlx_lms_own_cache(kind, monkeypatch):
    model, gathers, gathered = model_of(kind), [], PagedLayer.gathered
    monkeypatch.setattr(PagedLayer, "gathered", lambda x: gathers.append(x.size()) or gathered(x))
    wanted = log_probabilities(model, make_prompt_cache(model))
    cache = PagedCache(model, backend=NAME)
    np.testing.assert_allclose(log_probabilities(model, cache), wanted, atol=1e-4)
    assert (max(gathers) > 40) == kind.startswith(("gemma2", "deepseek"))  # past the first chunk
    assert np.array_equal(log_probabilities(model, make_prompt_cache(model)), wanted)


@pytest.mark.parametrize(
    ("codec", "options"),
    [("int8", {}), ("fp8", {}), (None, {"kv_bits": 8, "quantized_kv_start": 50})],
)
def test_8_bit_pages_are_smaller_and_close(llama, codec, options):
    plain, small = PagedCache(llama, backend=NAME), PagedCache(llama, codec=codec, backend=NAME)
    error = np.abs(log_probabilities(llama, small, **options) - log_probabilities(llama, plain))
    assert 0 < error.max() < 0.05 and small[0].nbytes < plain[0].nbytes / 2


@pytest.mark.parametrize(
    ("codec", "options"), [("int4", {}), (None, {"kv_bits": 4, "quantized_kv_start": 50})]
)
def test_4_bit_pages_are_close(llama, codec, options):
    small = PagedCache(llama, codec=codec, backend=NAME)
    wanted = log_probabilities(llama, PagedCache(llama, backend=NAME))
    assert 0 < np.abs(log_probabilities(llama, small, **options) - wanted).mean() < 0.05
    assert "int4" in repr(small[0]._shared.pages.root)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_its_own_way_after_a_trim(llama, duplicate):
    def branches(cache, duplicate):
        llama(PROMPT[None], cache=cache)
        other = duplicate(cache)
        assert trim_prompt_cache(other, 9) == 9
        return [log_probabilities(llama, x, PROMPT[:2]) for x in (other, cache)]

    got = branches(PagedCache(llama, backend=NAME), duplicate)
    np.testing.assert_allclose(got, branches(make_prompt_cache(llama), copy.deepcopy), atol=1e-4)


def test_speculative_generation_gives_the_plain_tokens(llama):
    draft = model_of("llama", seed=1)
    cache = PagedCache(llama, backend=NAME) + PagedCache(draft, backend=NAME)
    steps = speculative_generate_step(PROMPT, llama, draft, prompt_cache=cache, max_tokens=5)
    assert [x[0] for x in steps] == [x[0] for x in generate_step(PROMPT, llama, max_tokens=5)]


def test_fetched_keys_can_be_looked_into_until_the_cache_changes(llama):
    cache, own = PagedCache(llama, backend=NAME), make_prompt_cache(llama)
    for each in (cache, own):
        llama(PROMPT[None], cache=each)
        llama(PROMPT[None, :1], cache=each)
    (keys, values), wanted = cache[0].keys_and_values(), own[0].keys_and_values()
    assert keys.shape == wanted[0].shape and mx.array_equal(keys[:, 1], wanted[0][:, 1])
    assert mx.array_equal(values.astype(mx.float32), wanted[1])
    trim_prompt_cache(cache, 1)
    with pytest.raises(anyattn.ArgumentError, match="changed"):
        keys[0]


def test_the_layers_share_one_cache_with_one_step_for_each_call(llama, monkeypatch):
    be, counts = anyattn.get_backend(NAME), []
    cache_step = be.cache_step
    monkeypatch.setattr(be, "cache_step", lambda *x: counts.append(x[1]) or cache_step(*x))
    cache = PagedCache(llama, backend=NAME)
    for count in (9, 1, 3):
        llama(PROMPT[None, :count], cache=cache)
    assert cache[0].pages is cache[1].pages and counts == [9, 1, 3]
    assert sum(layer.nbytes for layer in cache) == cache[0].pages.nbytes
    other = copy.deepcopy(cache)
    assert other[0].pages is other[1].pages is not cache[0].pages


@pytest.mark.parametrize("mask", ["causal", "array"])
def test_a_batch_gives_what_mlx_lms_own_cache_gives(llama, mask):
    def outputs(cache):
        for count in (5, 3, 1):
            x = mx.random.normal((2, count, 32), key=mx.random.key(count))
            given = cache[0].make_mask(count, return_array=mask == "array", window_size=None)
            for block, layer in zip(llama.layers, cache, strict=True):
                x = block(x, given, layer)
            yield x

    got, wanted = outputs(PagedCache(llama, backend=NAME)), outputs(make_prompt_cache(llama))
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)


def test_a_call_that_stops_halfway_is_dropped_whole(llama):
    cache, own = PagedCache(llama, backend=NAME), make_prompt_cache(llama)
    for each in (cache, own):
        llama(PROMPT[None, :9], cache=each)
    llama.layers[0](mx.ones((1, 2, 32)), "causal", cache[0])
    with pytest.raises(anyattn.ArgumentError, match="previous call"):
        llama(PROMPT[None, :2], cache=cache)
    got, wanted = (llama(PROMPT[None, :2], cache=each) for each in (cache, own))
    np.testing.assert_allclose(got, wanted, atol=1e-4)
    cache[0].trim(1)
    with pytest.raises(anyattn.ArgumentError, match="trim all"):
        llama(PROMPT[None, :2], cache=cache)


def test_a_pickle_with_a_cache_for_each_layer_still_opens(llama):
    cache = pickle.loads(Path(__file__).with_name("version-0.1.pickle").read_bytes())
    own = make_prompt_cache(llama)
    llama(PROMPT[None, :3], cache=own)
    got, wanted = (llama(PROMPT[None, 3:5], cache=each) for each in (cache, own))
    np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_refusals_name_their_cause(llama):
    with pytest.raises(anyattn.ArgumentError, match="codec"):
        PagedCache(llama, codec="int3", backend=NAME)
    with pytest.raises(anyattn.ArgumentTypeError, match="model"):
        PagedCache("llama", backend=NAME)
    cache = PagedCache(llama, backend=NAME)
    for name, value in (("kv_bits", 3), ("max_kv_size", 32)):
        with pytest.raises(anyattn.ArgumentError, match=f"{name} is {value}"):
            log_probabilities(llama, cache, **{name: value})
    assert cache[0].empty()
    with pytest.raises(anyattn.ArgumentError, match="codec"):
        generated(llama, [cache, PagedCache(llama, codec="int8", backend=NAME)])


@pytest.mark.parametrize("kind", ["llama", "falcon_h1"])
def test_save_prompt_cache_writes_what_mlx_lm_loads(kind, tmp_path):
    model, path = model_of(kind), str(tmp_path / "cache.safetensors")
    cache = PagedCache(model, backend=NAME)
    for tokens in (PROMPT[None, :5], PROMPT[None, 5:9]):
        model(tokens, cache=cache)
    save_prompt_cache(path, cache)
    got, wanted = (model(PROMPT[None, :2], cache=x) for x in (load_prompt_cache(path), cache))
    np.testing.assert_allclose(got, wanted, atol=1e-4)


def generated(model, caches):
    """Each request's log probabilities and final cache. Later ones join as earlier ones end."""
    generator = BatchGenerator(
        model, completion_batch_size=3, prefill_batch_size=2, prefill_step_size=12
    )
    prompts = [PROMPT[n : 3 * n].tolist() for n in (9, 2, 5, 11)[: len(caches)]]
    generator.insert(prompts, [2, 5, 3, 2][: len(caches)], caches=caches)
    found, final = {}, {}
    while responses := generator.next_generated():
        for response in responses:
            found.setdefault(response.uid, []).append(np.array(response.logprobs))
            final[response.uid] = response.prompt_cache
    generator.close()
    return np.concatenate([found[uid] for uid in sorted(found)]), final


@pytest.mark.parametrize("kind", ["llama", "gemma4_text", "falcon_h1", "deepseek_v32"])
def test_batch_generation_matches_mlx_lms_own_cache(kind):
    model = model_of(kind)
    wanted, empty = generated(model, [None] * 4)[0], PagedCache(model, backend=NAME)
    model.make_cache = lambda: copy.deepcopy(empty)  # This is how a server gets them.
    got, final = generated(model, [None] * 4)
    np.testing.assert_allclose(got, wanted, atol=1e-4)
    assert "PagedCache" in repr([getattr(layer, "caches", layer) for layer in final[1]])


def test_a_batch_reads_a_shared_prefix_in_place(llama, monkeypatch):
    ours, own = PagedCache(llama, backend=NAME), make_prompt_cache(llama)
    for cache in (ours, own):
        llama(PROMPT[None], cache=cache)
    wanted, theirs = generated(llama, [copy.deepcopy(own) for _ in range(4)])
    monkeypatch.delattr(PagedLayer, "gathered")
    monkeypatch.delattr("anyattn.mlx.pages.Pages.gathered")
    got, final = generated(llama, [copy.deepcopy(ours) for _ in range(4)])
    np.testing.assert_allclose(got, wanted, atol=1e-4)
    assert 0 < final[1][0].pages.own_bytes < final[1][0].pages.nbytes
    got, wanted = (llama(PROMPT[None, :1], cache=x[1]) for x in (final, theirs))
    np.testing.assert_allclose(got, wanted, atol=1e-4)


@pytest.mark.parametrize("order", ["ours own own pickled", "own ours ours pickled"])
def test_a_batch_may_mix_our_caches_with_mlx_lms(llama, order):
    def cache_of(kind):
        cache = make_prompt_cache(llama) if kind == "own" else PagedCache(llama, backend=NAME)
        llama(PROMPT[None, :4], cache=cache)
        return pickle.loads(pickle.dumps(cache)) if kind == "pickled" else cache

    got, wanted = (generated(llama, [*map(cache_of, x)])[0] for x in (order.split(), ["own"] * 4))
    np.testing.assert_allclose(got, wanted, atol=1e-4)
