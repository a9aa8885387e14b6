"""`generate` with our attention, on transformers' caches and on ours."""

import pytest
import torch
import transformers as hf
from small_models import DECODERS, MASKS, UNUSUAL_DECODERS, close, generated, pair, shrunk_pair

from anyattn.transformers import PagedCache

WAYS = {
    "plain": {},
    "unpadded": {"mask": MASKS["none"]},
    "beams": {"num_beams": 3},
    "chunked": {"prefill_chunk_size": 4},
    "lookup": {"mask": MASKS["none"][:1], "prompt_lookup_num_tokens": 3},
    "static": {"cache_implementation": "static", "disable_compile": True},
    "static-unpadded": {"cache_implementation": "static", "mask": MASKS["none"]},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", DECODERS)
def test_generation_with_their_caches_and_ours(name, way):
    ours, eager = pair(name)
    right = generated(eager, **WAYS[way])
    close(generated(ours, **WAYS[way]), right)
    if "static" not in way:
        close(generated(ours, cache=PagedCache(ours), **WAYS[way]), right)


@pytest.mark.parametrize("way", ["plain", "beams", "static"])
def test_t5_generation(way):
    close(*(generated(model, MASKS["right"], **WAYS[way]) for model in pair("t5")))


@pytest.mark.parametrize("way", ["beams", "chunked", "lookup"])
@pytest.mark.parametrize("name", UNUSUAL_DECODERS)
def test_pages_for_shared_keys_latent_attention_and_hybrids(name, way):
    ours, eager = shrunk_pair(f"{name}/causal")
    cache = PagedCache(ours)
    close(generated(ours, cache=cache, **WAYS[way]), generated(eager, **WAYS[way]))
    assert cache.nbytes > 0


@torch.no_grad()
def test_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = hf.AutoModelForCausalLM.from_pretrained(
        name, dtype="float32", attn_implementation="eager"
    )
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="left")
    prompts = ["The capital of France is", "One, two, three, four, five, six,"]
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    right = model.generate(**inputs, max_new_tokens=8)
    model.set_attn_implementation("anyattn")
    caches = [PagedCache(model), PagedCache(model, codec="int8")]
    for cache in (None, *caches):
        assert torch.equal(model.generate(**inputs, max_new_tokens=8, cache=cache), right)
    assert caches[1].nbytes < 0.27 * caches[0].nbytes
