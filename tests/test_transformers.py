"""`anyattn.transformers` against eager attention."""

import copy
import functools

import numpy as np
import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import anyattn
from anyattn.transformers import PagedCache

SMALL = {
    "vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 4, "initializer_range": 0.3, "pad_token_id": 0, "eos_token_id": None,
    "bos_token_id": None,
}  # fmt: skip
DECODER = SMALL | {"num_key_value_heads": 2, "head_dim": 8}
CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**DECODER),
    "mistral": lambda: hf.MistralConfig(**DECODER, sliding_window=5),
    "gemma2": lambda: hf.Gemma2Config(
        **DECODER, sliding_window=5, attn_logit_softcapping=1.0, query_pre_attn_scalar=6
    ),
    "gpt-oss": lambda: hf.GptOssConfig(
        **DECODER, sliding_window=5, num_local_experts=2, num_experts_per_tok=1
    ),
    "t5": lambda: hf.T5Config(
        vocab_size=99, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, eos_token_id=None,
        decoder_start_token_id=0,
    ),
    "bert": lambda: hf.BertConfig(**SMALL),
}  # fmt: skip
KINDS = {"t5": hf.AutoModelForSeq2SeqLM, "bert": hf.AutoModelForMaskedLM}
DECODERS = ["llama", "mistral", "gemma2", "gpt-oss"]

TOKENS = torch.randint(1, 99, (3, 14), generator=torch.Generator().manual_seed(0))
LEFT = (torch.arange(14) >= torch.tensor([[0], [3], [9]])).long()
MASKS = {"none": torch.ones_like(LEFT), "left": LEFT, "right": LEFT.flip(1)}


@functools.cache
def pair(name):
    """The same random model, with our attention and with eager."""
    models = []
    for attention in ("anyattn", "eager"):
        torch.manual_seed(0)
        kind = KINDS.get(name, hf.AutoModelForCausalLM)
        models.append(kind.from_config(CONFIGS[name](), attn_implementation=attention).eval())
    return models


def close(ours, right):
    assert_close(ours, right, rtol=1e-4, atol=1e-4)


def generated(model, mask=LEFT, **options):
    result = model.generate(
        TOKENS[: len(mask)], attention_mask=mask, max_new_tokens=9, do_sample=False,
        output_logits=True, return_dict_in_generate=True, **options,
    )  # fmt: skip
    return result.sequences, torch.stack(result.logits)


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


def own_attention(ours, eager):
    config = hf.BloomConfig(vocab_size=99, hidden_size=16)
    hf.AutoModel.from_config(config, attn_implementation="anyattn")(TOKENS)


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
        (own_attention, "attention code of their own"),
    ],
)
def test_misuse_raises(misuse, words):
    with pytest.raises(anyattn.AnyAttnError, match=words):
        misuse(*pair("llama"))
