"""A few small random models, each with our attention and with eager."""

import functools

import torch
import transformers as hf
from shrunk_architectures import build, small_config
from torch.testing import assert_close

import anyattn.transformers  # noqa: F401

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
UNUSUAL_DECODERS = ["gemma4_text", "deepseek_v3", "deepseek_v32", "lfm2", "falcon_h1", "qwen3_next"]
"""With shared keys, latent attention, an indexer, convolutions, Mamba, and the delta rule."""

TOKENS = torch.randint(1, 99, (3, 14), generator=torch.Generator().manual_seed(0))
LEFT = (torch.arange(14) >= torch.tensor([[0], [3], [9]])).long()
MASKS = {"none": torch.ones_like(LEFT), "left": LEFT, "right": LEFT.flip(1)}
DOCUMENTS = torch.stack(
    [torch.cat([torch.arange(n) for n in row]) for row in ((6, 8), (1, 10, 3), (14,))]
)
"""The positions of packed documents."""


@functools.cache
def pair(name):
    """The same random model, with our attention and with eager."""
    models = []
    for attention in ("anyattn", "eager"):
        torch.manual_seed(0)
        kind = KINDS.get(name, hf.AutoModelForCausalLM)
        models.append(kind.from_config(CONFIGS[name](), attn_implementation=attention).eval())
    return models


@functools.cache
def shrunk_pair(architecture, **overrides):
    config = small_config(architecture, **overrides)
    return [build(architecture, config, attention) for attention in ("anyattn", "eager")]


def close(ours, right):
    assert_close(ours, right, rtol=1e-4, atol=1e-4)


def generated(model, mask=LEFT, **options):
    result = model.generate(
        TOKENS[: len(mask)], attention_mask=mask, max_new_tokens=9, do_sample=False,
        output_logits=True, return_dict_in_generate=True, **options,
    )  # fmt: skip
    return result.sequences, torch.stack(result.logits)
