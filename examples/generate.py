"""Greedy text generation with a Llama-family model, on anyattn's public API.

python examples/generate.py "The capital of France is"
"""

import argparse
import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (It lets safetensors read bfloat16 into NumPy.)
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import anyattn

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAMILIES = "llama", "mistral", "qwen2"
STEP_TOKENS = 512  # A long prompt goes in pieces, whose activations stay in the processor's cache.
ROUNDED_TOKENS = 64  # From here on, multiplying takes longer than reading the weights.
Array = Any  # whatever the backend's arrays are


def rope_frequencies(config: dict[str, Any], head_dim: int) -> Any:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    base = rope.get("rope_theta", config.get("rope_theta", 10000.0))
    frequencies = base ** -(np.arange(0, head_dim, 2) / head_dim)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "llama3":  # Slow waves are stretched, fast ones kept, and those between blended.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        return frequencies * (kept + (1 - kept) / rope["factor"])
    if kind != "default":
        raise ValueError(f"the model's rope type is {kind}; this example knows default and llama3")
    return frequencies


def read_weights(folder: Path) -> dict[str, Any]:
    """On the host. Each layer's q, k and v projections are stacked, so that one call does all."""
    files = sorted(folder.glob("model*.safetensors"))
    weights = {name: weight for file in files for name, weight in load_file(file).items()}
    if not weights:
        raise ValueError(f"{folder} has no model*.safetensors file")
    for name in [name for name in weights if ".q_proj." in name]:
        parts = [weights.pop(name.replace(".q_", f".{part}_")) for part in "qkv"]
        weights[name.replace(".q_", ".qkv_")] = np.concatenate(parts)
    return weights


def own_dtype(be: anyattn.Backend[Array], weights: dict[str, Any]) -> str:
    """The weights stay in half precision if a kernel can multiply float32 by them as they are."""
    own, *others = {str(weight.dtype) for weight in weights.values() if weight.ndim == 2}
    if others or own not in {"float16", "bfloat16"} & be.dtypes:
        return "float32"
    row = be.full((1, 64), 0, "float32")
    return "float32" if be.explain("linear", row, be.cast(row, own)).kernel == "fallback" else own


class Llama:
    def __init__(
        self, be: anyattn.Backend[Array], folder: Path, dtype: str = "auto", invariant: bool = False
    ) -> None:
        self.be = be = be.invariant() if invariant else be
        self.config = config = json.loads((folder / "config.json").read_text())
        family = config.get("model_type")
        if family not in FAMILIES or config.get("use_sliding_window"):
            raise ValueError(
                f"the model's type is {family}; this example runs llama, mistral, "
                "and qwen2 without a sliding window"
            )
        self.layers = config["num_hidden_layers"]
        self.heads = config["num_attention_heads"]
        self.kv_heads = config.get("num_key_value_heads") or self.heads
        self.head_dim = config.get("head_dim") or config["hidden_size"] // self.heads
        self.limit = config["max_position_embeddings"]
        self.window = config.get("sliding_window") if family == "mistral" else None
        self.inv_freq = be.asarray(rope_frequencies(config, self.head_dim), "float32")
        weights = read_weights(folder)
        self.dtype = own_dtype(be, weights) if dtype == "auto" else dtype
        self.may_round = self.dtype == "bfloat16" and not invariant
        self.weights = {
            name: be.asarray(weight, "float32" if "norm" in name else self.dtype)
            for name, weight in weights.items()
        }
        self.weights.setdefault("lm_head.weight", self.weights["model.embed_tokens.weight"])
        # These run their Python once for each shape, and then replay the ops that it made.
        self.run_layers = be.compile(self.hidden_states)
        self.likeliest = be.compile(lambda hidden: be.argmax(self.logits(hidden), -1))

    def new_cache(self, kind: Any = None, max_bytes: int | None = None) -> anyattn.KVCache:
        """One for all layers, of a dtype or a codec. Without `max_bytes`, it grows as it fills."""
        form: dict[str, Any] = {"dtype" if "float" in str(kind) else "codec": kind}
        form |= {"window_size": self.window, "num_layers": self.layers, "max_bytes": max_bytes}
        return self.be.create_cache(1, self.kv_heads, self.limit, self.head_dim, **form)

    def linear(self, x: Array, name: str) -> Array:
        return self.be.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def norm(self, x: Array, name: str) -> Array:
        return self.be.rms_norm(x, self.weights[f"{name}.weight"], self.config["rms_norm_eps"])

    def project(self, x: Array, name: str, positions: Any) -> tuple[Array, Array, Array]:
        be, turned = self.be, self.heads + self.kv_heads
        qkv = be.split_heads(self.linear(x, f"{name}.qkv_proj"), turned + self.kv_heads)
        qk = be.rope(be.slice(qkv, 1, 0, turned), positions, inv_freq=self.inv_freq)
        return be.slice(qk, 1, 0, self.heads), be.slice(qk, 1, self.heads), be.slice(qkv, 1, turned)

    def mlp(self, x: Array, name: str) -> Array:
        gate = self.be.silu(self.linear(x, f"{name}.gate_proj"))
        return self.linear(
            self.be.mul(gate, self.linear(x, f"{name}.up_proj")), f"{name}.down_proj"
        )

    def hidden_states(self, tokens: Any, step: Any, rounded: bool = False) -> Array:
        """`[1, T, width]`. If `rounded`, only the sum of the layers' results is in float32."""
        be, cast = self.be, self.be.cast if rounded else lambda x, dtype: x
        x = be.cast(be.embedding(tokens, self.weights["model.embed_tokens.weight"]), "float32")
        for index in range(self.layers):
            layer = f"model.layers.{index}"
            normed = cast(self.norm(x, f"{layer}.input_layernorm"), self.dtype)
            q, k, v = self.project(normed, f"{layer}.self_attn", step.positions)
            attended = be.merge_heads(step.attention(q, k, v, layer=index))
            x = be.add(x, cast(self.linear(attended, f"{layer}.self_attn.o_proj"), "float32"))
            normed = cast(self.norm(x, f"{layer}.post_attention_layernorm"), self.dtype)
            x = be.add(x, cast(self.mlp(normed, f"{layer}.mlp"), "float32"))
        return x

    def step(self, tokens: list[list[int]], caches: list[Any], rounded: bool = False) -> Array:
        """Add each list of tokens to its cache, and give all their hidden states, end to end."""
        with self.be.cache_step(caches, [len(each) for each in tokens]) as step:
            return self.run_layers(np.concatenate(tokens)[None], step, rounded)

    def forward(self, tokens: list[int], cache: anyattn.KVCache, rounded: bool = False) -> Array:
        """Add tokens to one cache, and give their hidden states, `[1, len(tokens), width]`."""
        pieces = (tokens[i : i + STEP_TOKENS] for i in range(0, len(tokens), STEP_TOKENS))
        return self.be.concat([self.step([piece], [cache], rounded=rounded) for piece in pieces], 1)

    def logits(self, hidden: Array) -> Array:
        return self.linear(self.norm(hidden, "model.norm"), "lm_head")

    def record_entropy(self, hidden: Array, cache: anyattn.KVCache) -> None:
        """Each token's logits say how hard the token after it is to predict."""
        be, count = self.be, self.be.shape(hidden)[1]
        pieces = (be.slice(hidden, 1, i, i + 64) for i in range(0, count, 64))  # Logits are big.
        entropy = be.to_numpy(be.concat([be.token_entropy(self.logits(x)) for x in pieces], 1))
        be.set_cache_entropy(cache, entropy, cache.next_positions - count + 1)

    def evict(self, cache: anyattn.KVCache, budget: int) -> None:
        """Eviction moves tokens, so it makes room for many at once."""
        if (held := self.be.cache_length(cache)) > budget:
            self.be.evict_by_entropy(cache, np.inf, (budget - budget // 8) / held)

    def close_gaps(self, cache: anyattn.KVCache) -> None:
        """Renumber the held tokens from 0, so that none is further back than the model knows."""
        be, old = self.be, self.be.clone_cache(cache)
        be.clear_cache(cache)
        with be.cache_step(cache, old.lengths) as step:
            for index in range(self.layers):
                k, v = be.get_cache(old, layer=index)
                k = be.rope(k, step.positions - old.positions[0], inv_freq=self.inv_freq)
                step.attention(k, k, v, layer=index, kv_lengths=0)  # This only stores them.
        # The token to come takes the last one's entropy, as one with none is never evicted.
        be.set_cache_entropy(cache, np.append(old.entropy, old.entropy[:, -1:], 1), 0)

    def generate(
        self, tokens: list[int], cache: anyattn.KVCache | None = None, budget: int | None = None
    ) -> Iterator[int]:
        """The likeliest next token, again and again. Between steps, at most `budget` are held."""
        be, cache = self.be, cache or self.new_cache()
        while True:
            if budget and not self.window and cache.next_positions[0] + len(tokens) > self.limit:
                self.close_gaps(cache)
            rounded = self.may_round and len(tokens) >= ROUNDED_TOKENS
            hidden = self.forward(tokens, cache, rounded)
            if budget is not None:
                self.record_entropy(hidden, cache)
                self.evict(cache, budget)
            tokens = [be.to_numpy(self.likeliest(be.slice(hidden, 1, -1))).item()]
            yield tokens[0]


def model_folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=["*.json", "model*.safetensors"]))


def load(args: argparse.Namespace) -> tuple[Llama, Tokenizer]:
    be, folder = anyattn.get_backend(args.backend), model_folder(args.model)
    tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
    return Llama(be, folder, args.dtype, args.invariant), tokenizer


def stream_text(
    args: argparse.Namespace,
    model: Llama,
    tokenizer: Tokenizer,
    continuation: Callable[[list[int]], Iterator[int]],
) -> str:
    """Print the prompt and what follows it, and give a line on the speed."""
    prompt = tokenizer.encode(args.prompt).ids
    if not prompt or args.max_tokens < 1:
        raise ValueError("the prompt must not be empty, and --max-tokens must be at least 1")
    ends = np.ravel(model.config.get("eos_token_id")).tolist()
    print(args.prompt, end="", flush=True)
    stream, times = DecodeStream(prompt, skip_special_tokens=True), [time.perf_counter()]
    for token in islice(continuation(prompt), args.max_tokens):
        times.append(time.perf_counter())
        if token in ends:
            break
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    print()
    speed = f"{len(prompt)} prompt tokens in {times[1] - times[0]:.2f} s"
    if len(times) > 2:
        speed += f", then {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s"
    return speed


def model_arguments(description: str, *, prompt: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--backend", metavar="NAME", help="if none, the best usable one")
    parser.add_argument("--model", default=DEFAULT_MODEL, metavar="ID_OR_FOLDER", help="the model")
    parser.add_argument(
        "--dtype",
        choices=["auto", "float32"],
        default="auto",
        help="auto keeps the weights' own, and may round a long prompt to it; float32 is exact",
    )
    parser.add_argument(
        "--invariant", action="store_true", help="the same bits in any batch and any chunks"
    )
    if prompt:
        parser.add_argument("prompt")
        parser.add_argument("--max-tokens", type=int, default=32, metavar="N", help="stop after N")
    return parser


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (anyattn.AnyAttnError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")


@plain_errors()
def main() -> None:
    parser = model_arguments("Continue a text with a Llama-family model.")
    parser.add_argument("--kv-cache", choices=["float16", "fp8", "int8", "int4"])
    parser.add_argument("--kv-budget", type=int, metavar="N", help="evict by entropy beyond N")
    args = parser.parse_args()
    if args.kv_budget is not None and args.kv_budget < 16:
        parser.error("--kv-budget must be at least 16: the first and latest tokens always stay")
    model, tokenizer = load(args)
    be, cache = model.be, model.new_cache(args.kv_cache)
    speed = stream_text(
        args, model, tokenizer, lambda prompt: model.generate(prompt, cache, args.kv_budget)
    )

    query = be.full((1, model.heads, 1, model.head_dim), 0)
    kernel = be.explain("cache_attention", query, cache).kernel
    held = f"{be.cache_length(cache)} tokens in {cache.nbytes / 2**20:.1f} MiB"
    print(f"[{be.name}, {kernel} attention] {speed}; the cache holds {held}", file=sys.stderr)


if __name__ == "__main__":
    main()
