"""Times a whole language model on the CPU, in several ways that take turns.

python tools/model_speed.py

They are transformers with its own sdpa and cache, transformers with our attention and cache, and
examples/generate.py. All are in float32, and must give the same tokens.

With --llama-cpp, generate.py runs beside llama.cpp instead, with and without its flash attention.
That needs `pip install gguf llama-cpp-python`. llama.cpp rounds its cache to float16, so there only
the first tokens after a short prompt must be the same. `--dtype auto` keeps the weights' own dtype.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

import anyattn

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "examples"))
import generate  # noqa: E402

SHORT_CONTEXT = 128
Generator = Callable[[list[int]], Iterator[int]]


def with_transformers(folder: Path, attention: str) -> Generator:
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    from anyattn.transformers import PagedCache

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


def with_llama_cpp(folder: Path, dtype: str, context: int) -> dict[str, Generator]:
    import llama_cpp_peer

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        path, threads = Path(scratch, "model.gguf"), anyattn.get_num_threads()
        llama_cpp_peer.write_gguf(folder, dtype, path)
        return {
            name: llama_cpp_peer.generator(path, context, threads, flash)
            for name, flash in {"llama.cpp": False, "llama.cpp, flash": True}.items()
        }


def race(streams: dict[str, Iterator[int]], count: int, must_agree: bool) -> dict[str, float]:
    """Each stream's seconds a token, over its next `count`."""
    seconds, results = {}, set()
    for name, stream in streams.items():
        time.sleep(0.3)  # The last one's threads stop spinning.
        start = time.perf_counter()
        results.add(tuple(islice(stream, count)))
        seconds[name] = (time.perf_counter() - start) / count
    if must_agree and len(results) != 1:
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
    parser.add_argument("--llama-cpp", action="store_true", help="race it, and not transformers")
    parser.add_argument("--dtype", choices=["auto", "float32"], default="float32")
    args = parser.parse_args()
    if args.dtype != "float32" and not args.llama_cpp:
        parser.error("--dtype auto goes with --llama-cpp")
    folder, steps, exact = generate.model_folder(args.model), 8, not args.llama_cpp
    model = generate.Llama(anyattn.get_backend("cpu"), folder, args.dtype)
    contenders: dict[str, Any] = (
        with_llama_cpp(folder, model.dtype, max(args.prefill, args.context) + 256)
        if args.llama_cpp
        else {
            "sdpa": with_transformers(folder, "sdpa"),
            "anyattn in transformers": with_transformers(folder, "anyattn"),
        }
    )
    contenders["generate.py"] = model.generate
    text = "".join(path.read_text() for path in [ROOT / "LICENSE", *sorted(ROOT.glob("docs/*.md"))])
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids

    def started(length: int) -> dict[str, Iterator[int]]:
        return {name: start(tokens[:length]) for name, start in contenders.items()}

    def time_decode(context: int) -> None:
        streams = started(max(1, context - steps * args.rounds))
        race(streams, 1, exact)
        rounds = [race(streams, steps, exact) for _ in range(args.rounds)]
        print(line(f"a token at {context} of context", rounds), flush=True)

    print(f"| work, {model.dtype} | {' | '.join(contenders)} |\n|---|---|---|---|")
    race(started(64), 4, must_agree=True)
    rounds = [race(started(args.prefill), 1, exact) for _ in range(args.rounds)]
    print(line(f"prefill of {args.prefill} tokens", rounds), flush=True)
    for context in dict.fromkeys((min(SHORT_CONTEXT, args.context), args.context)):
        time_decode(context)


if __name__ == "__main__":
    main()
