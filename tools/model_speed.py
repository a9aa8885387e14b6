"""Times a whole language model on the CPU, three ways, which must give the same tokens.

python tools/model_speed.py

They are transformers with its own sdpa and cache, transformers with our attention and cache, and
examples/generate.py. All are in float32, and take turns.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import anyattn
from anyattn.transformers import PagedCache

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "examples"))
import generate  # noqa: E402

Generator = Callable[[list[int]], Iterator[int]]


def with_transformers(folder: Path, attention: str) -> Generator:
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype="float32", attn_implementation=attention
    )

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def tokens(prompt: list[int]) -> Iterator[int]:
        cache = PagedCache(model) if attention == "anyattn" else DynamicCache(config=model.config)
        fed = torch.tensor([prompt])
        while True:
            fed = model(fed, cache=cache, logits_to_keep=1).logits.argmax(-1)
            yield int(fed)

    return tokens  # type: ignore[no-any-return]


def race(streams: dict[str, Iterator[int]], count: int) -> dict[str, float]:
    """Each stream's seconds a token, over its next `count`."""
    seconds, results = {}, set()
    for name, stream in streams.items():
        time.sleep(0.3)  # The last one's threads stop spinning.
        start = time.perf_counter()
        results.add(tuple(islice(stream, count)))
        seconds[name] = (time.perf_counter() - start) / count
    if len(results) != 1:
        sys.exit(f"error: the tokens differ, so the times would mean nothing: {results}")
    return seconds


def line(work: str, rounds: list[dict[str, float]]) -> str:
    medians = [statistics.median(each[name] for each in rounds) for name in rounds[0]]
    cells = (f"{x * 1e3:.5g} ms, {medians[0] / x:.2f}x" for x in medians[1:])
    return f"| {work} | {medians[0] * 1e3:.5g} ms | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description="Time prefill and decode of a whole model.")
    parser.add_argument("--model", default=generate.DEFAULT_MODEL, metavar="ID_OR_FOLDER")
    parser.add_argument("--prefill", type=int, default=4096, metavar="TOKENS")
    parser.add_argument("--context", type=int, default=8192, metavar="TOKENS", help="at the end")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    folder, steps = generate.model_folder(args.model), 8
    contenders: dict[str, Any] = {
        "sdpa": with_transformers(folder, "sdpa"),
        "anyattn in transformers": with_transformers(folder, "anyattn"),
        "generate.py": generate.Llama(anyattn.get_backend("cpu"), folder).generate,
    }
    text = "".join(path.read_text() for path in [ROOT / "LICENSE", *sorted(ROOT.glob("docs/*.md"))])
    tokens = AutoTokenizer.from_pretrained(folder)(text, verbose=False).input_ids

    def started(length: int) -> dict[str, Iterator[int]]:
        return {name: start(tokens[:length]) for name, start in contenders.items()}

    print(f"| work | {' | '.join(contenders)} |\n|---|---|---|---|")
    race(started(64), 2)
    rounds = [race(started(args.prefill), 1) for _ in range(args.rounds)]
    print(line(f"prefill of {args.prefill} tokens", rounds), flush=True)
    streams = started(args.context - steps * args.rounds)
    race(streams, 1)
    rounds = [race(streams, steps) for _ in range(args.rounds)]
    print(line(f"a token at {args.context} of context", rounds))


if __name__ == "__main__":
    main()
