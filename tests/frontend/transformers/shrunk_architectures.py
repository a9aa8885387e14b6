"""Every text architecture of transformers, shrunk by one table of sizes, with random weights."""

import copy
import dataclasses

import torch
import transformers as hf
from transformers.models.auto import modeling_auto as auto

VOCABULARY = 99
MOST_WEIGHTS = 15_000_000

_NAMES_BY_SIZE = {
    0: "pad_token_id",
    1: """n_group topk_group first_k_dense_replace num_dense_layers mamba_n_groups n_groups
        moe_layer_start_index max_window_layers""",
    2: """num_key_value_heads num_kv_heads num_query_groups swa_num_key_value_heads
        num_global_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts
        zero_expert_num linear_num_key_heads index_topk_blocks index_block_size
        num_kv_shared_layers o_groups index_kpool index_num_heads max_depth""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads
        decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads
        swa_num_attention_heads linear_num_heads linear_num_value_heads index_n_heads
        indexer_n_heads num_experts num_local_experts n_routed_experts xpath_unit_hidden_size
        moe_num_experts rotary_dim block_size global_block_size num_global_tokens
        attention_window local_radius mamba_dt_rank time_step_rank chunk_size mamba_chunk_size""",
    6: """sliding_window sliding_window_size window_size attention_window_size local_attention
        attention_chunk_size index_topk keep_window_size""",
    8: """head_dim d_head d_kv dim_head kv_channels global_head_dim swa_head_dim v_head_dim
        qk_rope_head_dim qk_nope_head_dim linear_head_dim linear_key_head_dim
        linear_value_head_dim mamba_d_state state_size ssm_state_size mamba_d_head mamba_n_heads
        mamba_head_dim mamba_num_heads mamba_headdim query_pre_attn_scalar laurel_rank
        hidden_size_per_layer_input hc_lowrank adapter_rank indexer_budget""",
    16: "kv_lora_rank q_lora_rank o_lora_rank index_head_dim indexer_head_dim",
    32: """hidden_size d_model n_embd dim emb_dim embedding_size embedding_dim lru_width
        word_embed_proj_dim pooler_hidden_size input_embedding_size output_embedding_size
        out_hidden_size text_hidden_size audio_hidden_size embed_dim adapter_in_dim codebook_dim
        d_latents ple_embed_dim entity_emb_size true_hidden_size intra_bottleneck_size""",
    64: """intermediate_size d_ff d_inner dff dim_ff ffn_dim ffn_hidden_size hidden_dim
        encoder_ffn_dim decoder_ffn_dim moe_intermediate_size shared_intermediate_size
        shared_expert_intermediate_size shared_experts_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size intermediate_size_mlp dense_intermediate_size
        first_dense_intermediate_size mlp_only_intermediate_size mamba_d_ssm
        max_position_embeddings n_positions max_seq_len""",
    VOCABULARY: """vocab_size vocab_size_per_layer_input decoder_vocab_size src_vocab_size
        tgt_vocab_size unpadded_vocab_size entity_vocab_size ngram_vocab_size_base""",
}
SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
DEPTHS = """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers
    num_encoder_layers num_decoder_layers depth num_self_attends_per_block""".split()  # noqa: SIM905

# What some architectures need beside small sizes, to build or to have attention of every kind.
_TWO_KINDS = {"layer_types": ["linear_attention", "full_attention"]}
_THREE_AXES = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
_SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"head_dim": 16, "swa_head_dim": 16, "swa_qk_nope_head_dim": 8,
        "swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "swa_q_lora_rank": 16,
        "swa_kv_lora_rank": 16},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 0},
    "esmc": {"num_key_value_heads": 4},
    "gemma4_text": {"global_head_dim": 16},
    "gemma4_unified_text": {"global_head_dim": 16},
    "gemma3n_text": {"intermediate_size": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _TWO_KINDS,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"], "full_attn_idxs": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "indexed_attention"],
        "index_n_heads": 2},
    "nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention"]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32}},
    "qwen2_vl_text": _THREE_AXES,
    "qwen2_5_vl_text": _THREE_AXES,
    "glm4v_text": _THREE_AXES,
    "qwen4_exp_text": {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16,
        "indexer_budget": 8, "indexer_compress_ratio": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}  # fmt: skip
_SET_EVEN_IF_NONE = {
    "head_dim", "num_key_value_heads", "vocab_size", "pad_token_id", "num_experts",
    "n_routed_experts", "num_experts_per_tok", "sliding_window",
}  # fmt: skip

_KINDS = {
    "seq2seq": (hf.AutoModelForSeq2SeqLM, auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    "causal": (hf.AutoModelForCausalLM, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": (hf.AutoModelForMaskedLM, auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
}
_KINDS_OF_THE_REST = {
    "classifier": (
        hf.AutoModelForSequenceClassification,
        auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    ),
    "multimodal": (hf.AutoModelForImageTextToText, auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
}


def _architectures():
    found = {f"{name}/{kind}": maker for kind, (maker, names) in _KINDS.items() for name in names}
    known = {key.split("/")[0] for key in found}
    for kind, (maker, names) in _KINDS_OF_THE_REST.items():
        found |= {f"{name}/{kind}": maker for name in names if name not in known}
    return dict(sorted(found.items()))


ARCHITECTURES = _architectures()
"""By names such as "bert/masked" and "bert/causal", each with the class that builds it."""


def _shrunk(default, **overrides):
    fields = {x.name: vars(default).get(x.name) for x in dataclasses.fields(default)}
    depth = max(2, len(set(fields.get("layer_types") or ())))
    depth *= 2 if "num_kv_shared_layers" in fields else 1
    full_depth = getattr(default, "num_hidden_layers", None)
    given = {}
    for name, value in fields.items():
        if isinstance(value, hf.PreTrainedConfig):
            given[name] = _shrunk(value)
        elif name in DEPTHS and type(value) is int:
            given[name] = depth
        elif name in SIZES and (type(value) is int or name in _SET_EVEN_IF_NONE):
            given[name] = SIZES[name]
        elif name.endswith("_token_id") and value is not None:
            given[name] = min(value, VOCABULARY - 1) if type(value) is int else VOCABULARY - 1
        elif isinstance(value, list | tuple) and len(value) == full_depth:
            # One entry a layer. Every kind of layer stays, however rare it is in the real model.
            kinds = [x for i, x in enumerate(value) if x not in value[:i]]
            given[name] = (kinds * depth)[:depth]
    if "kv_lora_rank" in fields and "num_key_value_heads" in given:  # Latent attention has no GQA.
        given["num_key_value_heads"] = SIZES["num_attention_heads"]
    return type(default)(**given | copy.deepcopy(_SETTINGS.get(default.model_type, {})) | overrides)


def small_config(architecture, **overrides):
    """It raises if the architecture doesn't shrink, before any memory is taken."""
    name, kind = architecture.split("/")
    default = hf.AutoConfig.for_model(name)
    if kind == "causal" and hasattr(default, "is_decoder"):
        overrides["is_decoder"] = True
    config = _shrunk(default, **overrides)
    with torch.device("meta"):
        model = _from_config(architecture, config, "eager")
    weights = sum(x.numel() for x in (*model.parameters(), *model.buffers()))
    if weights > MOST_WEIGHTS:
        raise MemoryError(f"{architecture} still has {weights} weights")
    return config


def _from_config(architecture, config, attention):
    return ARCHITECTURES[architecture].from_config(
        copy.deepcopy(config), attn_implementation=attention, dtype=torch.float32
    )


@torch.no_grad()
def build(architecture, config, attention):
    """The same weights each time, and big enough that a query tells its keys apart."""
    torch.manual_seed(0)
    model = _from_config(architecture, config, attention)
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.add_(torch.randn_like(weight), alpha=0.2)
    return model.eval()
