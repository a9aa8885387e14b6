"""Times unedited torch code on the CPU, with torch's attention and with ours, taking turns.

python tools/bridge_speed.py [tiny] [sentence] [short] [padded] [training] [batching]

Everything is in float32. A row is timed only if its results agree.
"""

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import Tensor

import anyattn.torch
from anyattn.benches.workloads import TINY
from anyattn.transformers import PagedCache

ROOT = Path(__file__).parent.parent
MINILM, GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 1e-3
"""As a share of the largest entry of torch's result."""

Work = Callable[[], Any]


class Race(NamedTuple):
    name: str
    theirs: Work
    ours: Work
    rounds: int
    reset: Work = lambda: None
    """It runs before each round, and isn't timed."""


@cache
def models(name: str) -> tuple[Any, Any]:
    """One with `sdpa` and one with our attention. They share their weights."""
    kind = hf.AutoModel if name == MINILM else hf.AutoModelForCausalLM
    theirs = kind.from_pretrained(name, dtype="float32", attn_implementation="sdpa")
    ours = copy.deepcopy(theirs, {id(x): x for x in theirs.parameters()})
    ours.set_attn_implementation("anyattn")
    return theirs, ours


@cache
def text_tokens(name: str) -> Tensor:
    text = "".join(path.read_text("utf-8") for path in sorted(ROOT.glob("docs/*.md")))
    return torch.tensor(hf.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)


def both(name: str, work: Callable[[Any], Any]) -> tuple[Work, Work]:
    theirs, ours = models(name)
    return lambda: work(theirs), lambda: work(ours)


def check(name: str, theirs: Tensor, ours: Tensor) -> None:
    error = float((ours - theirs).abs().max() / theirs.abs().max())
    if not error <= TOLERANCE:
        sys.exit(f"error: {name} is off by {error:.2g}, so its times would mean nothing")


def checked(race: Race) -> Race:
    race.reset()
    check(race.name, race.theirs(), race.ours())
    return race


def tiny() -> Iterator[Race]:
    for workload in TINY:
        q, k, v = map(torch.from_numpy, workload.inputs())
        theirs, ours = (
            lambda f=module.scaled_dot_product_attention, x=(q, k, v): f(*x)
            for module in (torch.nn.functional, anyattn.torch)
        )
        yield checked(Race(f"the drop-in, {workload}", theirs, ours, 5000))


def sentence() -> Iterator[Race]:
    text = "The quick brown fox jumps over the lazy dog, and runs off into the woods."
    inputs = hf.AutoTokenizer.from_pretrained(MINILM)(text, return_tensors="pt")
    works = both(MINILM, lambda model: model(**inputs).last_hidden_state)
    yield checked(Race(f"MiniLM, a sentence of {inputs.input_ids.shape[1]} tokens", *works, 300))


def short() -> Iterator[Race]:
    (theirs, ours), tokens = models(SMOLLM2), text_tokens(SMOLLM2)[None]

    def decoding(name: str, our_cache: Any) -> Race:
        caches = {theirs: hf.DynamicCache(config=theirs.config), ours: our_cache}
        for model, each in caches.items():
            model(tokens[:, :20], cache=each)

        def reset() -> None:
            for each in caches.values():
                each.crop(20 - each.get_seq_length())

        works = both(SMOLLM2, lambda model: model(tokens[:, 20:21], cache=caches[model]).logits)
        return checked(Race(f"SmolLM2, a token after 20, {name}", *works, 100, reset))

    yield decoding("transformers' cache", hf.DynamicCache(config=ours.config))
    yield decoding("`PagedCache`", PagedCache(ours))


def padded() -> Iterator[Race]:
    tokens = text_tokens(SMOLLM2)[:4096].view(2, 2048)
    mask = (torch.arange(2048) >= torch.tensor([[0], [1024]])).long()
    works = both(SMOLLM2, lambda model: model(tokens, mask, logits_to_keep=1).logits)
    yield checked(Race("SmolLM2, prompts of 2,048 and 1,024 tokens, left-padded", *works, 2))


def training() -> Iterator[Race]:
    tokens = text_tokens(GPT2)[None, :1024]

    @torch.enable_grad()  # type: ignore[untyped-decorator]
    def gradient(model: Any) -> Tensor:
        model.zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        return model.transformer.h[0].attn.c_attn.weight.grad

    def step(model: Any) -> None:
        gradient(model)
        optimizer.step()

    # The two draw different masks, so their gradients are compared without dropout.
    name = "distilgpt2, a training step at 1,024 tokens, with dropout"
    check(name, *(gradient(model.eval()) for model in models(GPT2)))
    optimizer = torch.optim.AdamW(models(GPT2)[0].parameters(), 1e-5, fused=True)
    optimizer.step()  # The first one allocates.
    for model in models(GPT2):
        model.train()
    yield Race(name, *both(GPT2, step), 3)


def batching() -> Iterator[Race]:
    prompts = text_tokens(SMOLLM2)[: 8 * 256].view(8, 256).tolist()
    settings = hf.GenerationConfig(max_new_tokens=32, do_sample=False, eos_token_id=-1)

    def served(model: Any) -> Tensor:
        sizes = hf.ContinuousBatchingConfig(num_blocks=24, max_batch_tokens=512)
        results = model.generate_batch(prompts, settings, sizes, progress_bar=False)
        return torch.tensor([x.generated_tokens for x in results.values()])

    name = "SmolLM2, `generate_batch` of 32 tokens for 8 prompts of 256"
    works = both(SMOLLM2, served)
    if not torch.equal(*(work() for work in works)):
        sys.exit(f"error: {name} gives other tokens, so its times would mean nothing")
    yield Race(name, *works, 1)


def line(race: Race, rounds: int) -> str:
    """The speed is the median of each round's ratio, which a drifting machine disturbs least."""
    times: dict[Work, list[float]] = {race.theirs: [], race.ours: []}
    for index in range(rounds):
        race.reset()
        for work in (race.theirs, race.ours)[:: -1 if index % 2 else 1]:
            start = time.perf_counter()
            work()
            times[work].append(time.perf_counter() - start)
    speed = statistics.median(a / b for a, b in zip(*times.values(), strict=True))
    cells = " | ".join(f"{statistics.median(x) * 1e3:.4g} ms" for x in times.values())
    return f"| {race.name} | {cells} | {speed:.3f}x |"


ROWS = {row.__name__: row for row in (tiny, sentence, short, padded, training, batching)}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the torch bridges beside torch's sdpa.")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; or all")
    parser.add_argument("--rounds", type=int, metavar="N", help="in place of each row's own")
    args = parser.parse_args()
    if unknown := [name for name in args.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]}; choose from {', '.join(ROWS)}")
    hf.logging.disable_progress_bar()
    print("| work | `sdpa` | anyattn | speed |\n|---|---|---|---|")
    with torch.no_grad():
        for name in args.rows or ROWS:
            for race in ROWS[name]():
                print(line(race, args.rounds or race.rounds), flush=True)


if __name__ == "__main__":
    main()
