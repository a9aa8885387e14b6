"""Times a whole language model on the CPU, in several ways that take turns.

python tools/model_speed.py

They are transformers with its own sdpa and cache, transformers with our attention and cache, and
examples/generate.py. All are in float32, and must give the same tokens.

With --llama-cpp, generate.py runs beside llama.cpp instead, on float32 weights and then on the
model's own. That needs `pip install gguf llama-cpp-python`. llama.cpp keeps its cache in float16,
so only the first tokens after a short prompt must be the same. At the long context, generate.py has
a float16 cache too.

With --invariant, generate.py runs beside itself in that view.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from tokenizers import Tokenizer

import anyattn

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "examples"))
import generate  # noqa: E402

SHORT_CONTEXT = 128
TURN_TOKENS = 8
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
    """The peer is the first contender, or the faster of llama.cpp's two. A speed is the median of
    each round's ratio.
    """
    medians = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
    peers = [name for name in medians if name.startswith(("sdpa", "llama.cpp", "default"))]
    peer = min(peers, key=medians.__getitem__)
    cells = [work, f"{medians[peer] * 1e3:.5g} ms" + " (flash)" * peer.endswith("flash")]
    for name in [name for name in medians if name not in peers]:
        speed = statistics.median(each[peer] / each[name] for each in rounds)
        cells.append(f"{medians[name] * 1e3:.5g} ms, {speed:.2f}x")
    return f"| {' | '.join(cells)} |"


def print_rows(
    args: argparse.Namespace, folder: Path, model: generate.Llama, others: dict[str, Generator]
) -> None:
    text = "".join(path.read_text() for path in [ROOT / "LICENSE", *sorted(ROOT.glob("docs/*.md"))])
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    timed = partial(race, must_agree=not (args.llama_cpp or args.invariant))

    def started(length: int, kv_cache: str | None = None) -> dict[str, Iterator[int]]:
        ours = model.generate(tokens[:length], model.new_cache(kv_cache))
        return {**{name: start(tokens[:length]) for name, start in others.items()}, "ours": ours}

    def time_decode(context: int, kv_cache: str | None = None) -> None:
        # The timed tokens lie on both sides of the context, so that it is their mean.
        streams = started(max(1, context - TURN_TOKENS * args.turns // 2), kv_cache)
        timed(streams, 2)
        rounds = [timed(streams, TURN_TOKENS) for _ in range(args.turns)]
        work = f"a token at {context} of context" + (f", {kv_cache} cache" if kv_cache else "")
        print(line(f"{model.dtype} | {work}", rounds), flush=True)

    race(started(64), 4, must_agree=True)
    if args.rounds:
        rounds = [timed(started(args.prefill), 1) for _ in range(args.rounds)]
        print(line(f"{model.dtype} | prefill of {args.prefill} tokens", rounds), flush=True)
    time_decode(min(SHORT_CONTEXT, args.context))
    if args.context > SHORT_CONTEXT:
        time_decode(args.context, "float16" if args.llama_cpp else None)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time prefill and decode of a whole model.")
    parser.add_argument("--model", default=generate.DEFAULT_MODEL, metavar="ID_OR_FOLDER")
    parser.add_argument("--prefill", type=int, default=1024, metavar="TOKENS")
    parser.add_argument("--context", type=int, default=4096, metavar="TOKENS", help="the long one")
    parser.add_argument("--rounds", type=int, default=3, help="of prefill")
    parser.add_argument("--turns", type=int, default=11, help=f"of {TURN_TOKENS} decoded tokens")
    parser.add_argument("--llama-cpp", action="store_true", help="race it, and not transformers")
    parser.add_argument("--invariant", action="store_true", help="race that view and the default")
    parser.add_argument("--dtype", choices=["auto", "float32"], help="only these weights")
    args = parser.parse_args()
    if args.dtype == "auto" and not (args.llama_cpp or args.invariant):
        parser.error("--dtype auto goes with --llama-cpp or --invariant")
    folder, be = generate.model_folder(args.model), anyattn.get_backend("cpu")
    if args.llama_cpp:
        print("| weights | work | llama.cpp | generate.py |\n|---|---|---|---|")
        context = max(args.prefill, args.context) + TURN_TOKENS * args.turns + 64
        for dtype in [args.dtype] if args.dtype else ["float32", "auto"]:
            model = generate.Llama(be, folder, dtype)
            print_rows(args, folder, model, with_llama_cpp(folder, model.dtype, context))
    elif args.invariant:
        print("| weights | work | default | invariant |\n|---|---|---|---|")
        for dtype in [args.dtype] if args.dtype else ["float32", "auto"]:
            default, model = (generate.Llama(be, folder, dtype, x) for x in (False, True))
            print_rows(args, folder, model, {"default": default.generate})
    else:
        print("| weights | work | sdpa | PagedCache | generate.py |\n|---|---|---|---|---|")
        others = {name: with_transformers(folder, name) for name in ("sdpa", "anyattn")}
        print_rows(args, folder, generate.Llama(be, folder, "float32"), others)


if __name__ == "__main__":
    main()
