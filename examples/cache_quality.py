"""Measures what eviction costs a real model, and prints a Markdown table.

python examples/cache_quality.py

Each trial is a passage with facts planted in it. The model reads it in full, and the cache is then
cut. The model next reads the text that follows, and is asked for each fact.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from generate import Llama, load, model_arguments, plain_errors
from numpy.lib.stride_tricks import sliding_window_view
from tokenizers import Tokenizer
from tqdm import tqdm

import anyattn

CONTEXT, CONTINUATION = 512, 64
OBSERVED = 32  # the last queries of a passage, whose attention gives the mass
MASS_SPAN = 17  # as long as entropy's default span
DEPTHS = (0.1, 0.35, 0.6, 0.85)
NAMES = [
    "Amber",
    "Birch",
    "Cedar",
    "Delta",
    "Ember",
    "Falcon",
    "Garnet",
    "Harbor",
    "Indigo",
    "Juniper",
    "Kestrel",
    "Lotus",
]
WORDINGS = (
    "The access code of project {} is",
    "Room {} has the extension",
    "A ticket for the {} ferry costs",
    "Mount {} rises to a height of",
)


class Trial(NamedTuple):
    context: list[int]
    continuation: list[int]
    questions: list[int]  # the quiz without its answers
    quiz: list[int]
    answers: list[slice]  # where each fact's number lies in the quiz


def make_trial(
    tokenizer: Tokenizer,
    text: list[int],
    rng: np.random.Generator,
    same_wording: bool,
    tokens: int = CONTEXT,
) -> Trial:
    def encode(words: str) -> list[int]:
        return list(tokenizer.encode(words, add_special_tokens=False).ids)

    names, numbers = (
        rng.choice(NAMES, len(DEPTHS), replace=False),
        rng.integers(1000, 10_000, len(DEPTHS)),
    )
    wordings = [WORDINGS[0]] * len(names) if same_wording else rng.permutation(WORDINGS).tolist()
    questions = [encode("\n" + x.format(name)) for x, name in zip(wordings, names, strict=True)]
    replies = [encode(f" {number}") for number in numbers]
    facts = [
        question + reply + encode(".\n") for question, reply in zip(questions, replies, strict=True)
    ]
    length = tokens - sum(map(len, facts))
    context = text[:length]
    for depth, fact in reversed(list(zip(DEPTHS, facts, strict=True))):
        at = int(depth * length)
        context[at:at] = fact

    quiz: list[int] = []
    answers = [slice(0)] * len(facts)
    for i in rng.permutation(len(facts)):
        quiz += questions[i]
        answers[i] = slice(len(quiz), len(quiz) + len(replies[i]))
        quiz += replies[i] + encode(".")
    asked = [token for question in questions for token in question]
    return Trial(context, text[length : length + CONTINUATION + 1], asked, quiz, answers)


def read_with_queries(model: Llama, tokens: list[int], cache: anyattn.KVCache) -> tuple[Any, Any]:
    """Add tokens to the cache, and give their hidden states and each layer's queries."""
    queries = []
    with model.be.cache_step(cache, len(tokens)) as step:

        def attention(q: Any, k: Any, v: Any, layer: int) -> Any:
            queries.append(q)
            return step.attention(q, k, v, layer=layer)

        watched = SimpleNamespace(positions=step.positions, attention=attention)
        return model.hidden_states([tokens], watched), queries


def mass_scores(model: Llama, queries: list[Any], cache: anyattn.KVCache) -> Any:
    """As in SnapKV: the attention that some last queries pay each token, spread to its neighbours.

    All layers and heads keep the same tokens here, so their masses are added up.
    """
    be = model.be
    masses = (be.attention_mass(q, cache, layer=layer) for layer, q in enumerate(queries))
    mass = sum(be.to_numpy(each)[0].sum(0) for each in masses)
    return sliding_window_view(np.pad(mass, MASS_SPAN // 2), MASS_SPAN).max(1)[:CONTEXT]


def treatments(
    be: anyattn.Backend[Any], scores: dict[str, Any]
) -> dict[str, Callable[[Any], object]]:
    """By name. Those that begin with "entropy" get caches that have it. All keep the first 4."""

    def by_entropy(share: float, cache: anyattn.KVCache, **options: Any) -> None:
        be.evict_by_entropy(cache, np.inf, share, **options)

    def by_score(share: float, name: str, cache: anyattn.KVCache) -> None:
        budget = round(share * CONTEXT)
        be.evict_cache(cache, scores[name][None], budget, keep_recent=budget // 2)

    table: dict[str, Callable[[Any], object]] = {"full cache": lambda cache: None}
    for share in (0.5, 0.25):
        table[f"entropy, {share:.0%}"] = partial(by_entropy, share)
        table[f"key dissimilarity, {share:.0%}"] = partial(by_entropy, share)
        table |= {f"{name}, {share:.0%}": partial(by_score, share, name) for name in scores}
    table["entropy, 25%, span=9"] = partial(by_entropy, 0.25, span=9)
    return table


def run_trial(model: Llama, trial: Trial) -> dict[str, dict[str, Any]]:
    be = model.be

    def logits(tokens: list[int], cache: anyattn.KVCache) -> Any:
        return model.logits(model.forward(tokens[:-1], be.clone_cache(cache)))

    plain = model.new_cache()
    hidden, last_queries = read_with_queries(model, trial.context, plain)
    with_entropy, asked = be.clone_cache(plain), be.clone_cache(plain)
    model.record_entropy(hidden, with_entropy)
    _, question_queries = read_with_queries(model, trial.questions, asked)
    scores = {
        "keep recent": np.arange(CONTEXT),
        "mass": mass_scores(model, [be.slice(q, 2, -OBSERVED) for q in last_queries], plain),
        "mass from the questions": mass_scores(model, question_queries, asked),
    }

    results = {}
    for name, treat in treatments(be, scores).items():
        cache = be.clone_cache(with_entropy if name.startswith("entropy") else plain)
        treat(cache)
        log_p = be.to_numpy(be.log_softmax(logits(trial.continuation, cache)))[0]
        # The right tokens are fed in, so an answer is all correct just when greedy decoding's is.
        replies = [-1, *be.to_numpy(be.argmax(logits(trial.quiz, cache), -1))[0].tolist()]
        results[name] = {
            "loss": -log_p[np.arange(CONTINUATION), trial.continuation[1:]].mean(),
            "recalled": [replies[answer] == trial.quiz[answer] for answer in trial.answers],
        }
    return results


def interval(values: Any, spec: str, transform: Callable[[Any], Any] = float) -> str:
    """The mean over trials, and a 95% bootstrap interval."""
    means = np.random.default_rng(0).choice(values, (10_000, len(values))).mean(1)
    mean, low, high = map(transform, (np.mean(values), *np.percentile(means, [2.5, 97.5])))
    return f"{mean:{spec}} ({low:{spec}} to {high:{spec}})"


def report(results: dict[str, dict[str, list[Any]]]) -> None:
    full_loss = np.array(results["full cache"]["loss"])
    facts, perplexity = len(full_loss) * len(DEPTHS), np.exp(full_loss.mean())
    print(f"{facts} facts. The full cache's perplexity is {perplexity:.2f}.\n")
    depths = ", ".join(f"{depth:.0%}" for depth in DEPTHS)
    print(f"| cache | facts recalled | at depths {depths} | perplexity over the full cache's |")
    print("|---|---|---|---|")
    for name, figures in results.items():
        recalled = np.array(figures["recalled"])
        by_depth = ", ".join(map(str, recalled.sum(0)))
        ratio = interval(figures["loss"] - full_loss, ".3f", np.exp)
        print(f"| {name} | {interval(recalled.mean(1), '.0%')} | {by_depth} | {ratio} |")


@plain_errors()
def main() -> None:
    parser = model_arguments("Measure what eviction costs.", prompt=False)
    parser.add_argument(
        "--trials", type=int, default=30, help=f"passages, of {len(DEPTHS)} facts each"
    )
    parser.add_argument(
        "--text", type=Path, help="a UTF-8 file; if none, Python's own reference manual"
    )
    parser.add_argument("--same-wording", action="store_true", help="word all facts alike")
    parser.set_defaults(dtype="float32")  # Other rounding would be counted against the cache.
    args = parser.parse_args()
    model, tokenizer = load(args)
    words = args.text.read_text("utf-8-sig") if args.text else "\n".join(topics.values())
    text = tokenizer.encode(" ".join(words.split()), add_special_tokens=False).ids
    if not 0 < args.trials <= len(text) // (CONTEXT + CONTINUATION):
        parser.error(f"the text is enough for 1 to {len(text) // (CONTEXT + CONTINUATION)} trials")

    # The default span was chosen on the passages at the start of each share of the text.
    rng, share = np.random.default_rng(1), len(text) // args.trials
    skipped = (share - CONTEXT - CONTINUATION) // 2
    results: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for index in tqdm(range(args.trials), unit="trial", leave=False, disable=None):
        trial = make_trial(tokenizer, text[index * share + skipped :], rng, args.same_wording)
        for name, figures in run_trial(model, trial).items():
            for measure, value in figures.items():
                results[name][measure].append(value)
    report(results)


if __name__ == "__main__":
    main()
