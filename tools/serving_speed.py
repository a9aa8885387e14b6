"""Times 16 concurrent requests on SmolLM2 beside transformers' `generate_batch`, on the CPU.

python tools/serving_speed.py

Ours are generate.py's compiled model, and the unedited one by `anyattn.transformers.forward`.
All are in float32, get the same prompts at once, and must generate the tokens that each request
gives alone. Our time includes reading the system prompt.
"""

import argparse
import statistics
import sys
import time
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    ContinuousBatchingConfig,
    GenerationConfig,
)

import anyattn

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import continuous_batching as serving
import generate


def main() -> None:
    parser = argparse.ArgumentParser(description="Time concurrent requests on a whole model.")
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=64, help="generated for each")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    folder = generate.model_folder(generate.DEFAULT_MODEL)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    questions = (serving.QUESTIONS[i % len(serving.QUESTIONS)] for i in range(args.requests))
    chats = [serving.chat(tokenizer, f"Visitor {i}: {x}") for i, x in enumerate(questions)]
    system, prompts = serving.split_system(chats)

    model = generate.Llama(anyattn.get_backend("cpu"), folder, "float32")
    alone = [list(islice(model.generate(system + prompt), args.tokens)) for prompt in prompts]
    peer = AutoModelForCausalLM.from_pretrained(folder, dtype="float32", attn_implementation="sdpa")

    def ours(served: Any) -> list[list[int]]:
        requests = [serving.Request(prompt, args.tokens) for prompt in prompts]
        serving.Server(served, system, 2**28, ends=[]).serve(requests)
        return [request.answer for request in requests]

    def theirs() -> list[list[int]]:
        results = peer.generate_batch(
            [system + prompt for prompt in prompts],
            GenerationConfig(max_new_tokens=args.tokens, do_sample=False, eos_token_id=-1),
            ContinuousBatchingConfig(page_size=64, num_blocks=128, max_batch_tokens=512),
            warmup=False,
        )
        return [result.generated_tokens for result in results.values()]

    contenders: dict[str, Any] = {
        "compiled": partial(ours, serving.CompiledModel(model)),
        "forward": partial(ours, serving.TransformersModel(str(folder), "float32")),
        "generate_batch": theirs,
    }
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(args.rounds):
        for name, serve in contenders.items():
            time.sleep(0.3)  # The last one's threads stop spinning.
            start = time.perf_counter()
            answers = serve()
            seconds[name].append(time.perf_counter() - start)
            if sorted(answers) != sorted(alone):
                sys.exit(f"error: {name} gave other tokens than each request does alone")
    rates = {
        name: args.requests * args.tokens / statistics.median(x) for name, x in seconds.items()
    }
    for name, rate in rates.items():
        print(f"{name}: {rate:.1f} tokens/s, {rate / rates['generate_batch']:.2f}x")


if __name__ == "__main__":
    main()
