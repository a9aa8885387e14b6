"""Runs a Llama model on llama.cpp, as a peer for model_speed.py.

It needs the packages `gguf` and `llama-cpp-python`, which pip compiles for this machine.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
from safetensors.numpy import load_file


def _with_pairs_side_by_side(weight: Any, heads: int) -> Any:
    """llama.cpp's rope turns neighbours, and transformers' the two halves of a head."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def write_gguf(folder: Path, dtype: str, path: Path) -> None:
    """The weights in `dtype`. It has no tokenizer, since the race is over token numbers."""
    config = json.loads((folder / "config.json").read_text())
    rope = config.get("rope_parameters") or config.get("rope_scaling") or config
    if config["model_type"] != "llama" or rope.get("rope_type", rope.get("type")) not in (
        None,
        "default",
    ):
        raise ValueError("llama.cpp is raced only on models of type llama, with the default rope")
    heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
    kv_heads = config.get("num_key_value_heads") or heads
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(rope.get("rope_theta", 10000.0))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for file in sorted(folder.glob("model*.safetensors")):
        for name, weight in load_file(file).items():
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                weight = _with_pairs_side_by_side(weight, heads if "q_proj" in name else kv_heads)
            name = names.get_name(name, (".weight", ".bias"))
            weight = weight.astype(dtype if weight.ndim == 2 else "float32")
            if weight.dtype.name == "bfloat16":
                writer.add_tensor(
                    name, weight.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16
                )
            else:
                writer.add_tensor(name, weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def generator(
    path: Path, context: int, threads: int, flash: bool
) -> Callable[[list[int]], Iterator[int]]:
    """Greedy tokens, with llama.cpp's default cache of float16. A new prompt ends the last."""
    model = llama_cpp.Llama(
        str(path),
        n_ctx=context,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=flash,
        verbose=False,
    )

    def tokens(fed: list[int]) -> Iterator[int]:
        model.reset()
        while True:
            model.eval(fed)
            logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
            fed = [int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())]
            yield fed[0]

    return tokens
