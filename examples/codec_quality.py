"""Measures what each codec of the cache costs a real model, and prints a Markdown table.

python examples/codec_quality.py

The model reads each passage with the codec from its first token on, as it would in use. KL is taken
from a float32 cache's predictions. Facts are planted in longer passages, and asked for at the end.
"""

from pydoc_data.topics import topics
from typing import Any

import numpy as np
from cache_quality import interval, make_trial
from generate import Llama, load, model_arguments, plain_errors
from tqdm import tqdm

CODECS = "int8", "fp8", ("int8", "int4"), "int4"
CHUNK = 512


def read(model: Llama, cache: Any, tokens: list[int], chunk: int) -> Any:
    """The hidden states of some more tokens."""
    pieces = (tokens[first : first + chunk] for first in range(0, len(tokens), chunk))
    return model.be.concat([model.forward(piece, cache) for piece in pieces], 1)


def log_probabilities(model: Llama, codec: Any, tokens: list[int], singly: int) -> Any:
    """Of the tokens that come in chunks, and of the last `singly`, which come one at a time."""
    be, cache = model.be, model.new_cache(codec)
    parts = (tokens[:-singly], CHUNK), (tokens[-singly:], 1)
    return [be.to_numpy(be.log_softmax(model.logits(read(model, cache, *x))))[0] for x in parts]


def recalled(model: Llama, codec: Any, trial: Any) -> float:
    be, cache = model.be, model.new_cache(codec)
    read(model, cache, trial.context, CHUNK)
    logits = model.logits(read(model, cache, trial.quiz[:-1], CHUNK))
    replies = [-1, *be.to_numpy(be.argmax(logits, -1))[0].tolist()]
    return float(np.mean([replies[answer] == trial.quiz[answer] for answer in trial.answers]))


@plain_errors()
def main() -> None:
    parser = model_arguments("Measure what each codec costs.", prompt=False)
    parser.add_argument("--trials", type=int, default=10, help="passages of each kind")
    parser.add_argument("--tokens", type=int, default=1024, help="of a passage, for KL")
    parser.add_argument("--context", type=int, default=4096, help="of a passage with facts")
    parser.set_defaults(dtype="float32")  # Other rounding would be counted against the cache.
    args = parser.parse_args()
    model, tokenizer = load(args)
    text = tokenizer.encode(
        " ".join("\n".join(topics.values()).split()), add_special_tokens=False
    ).ids
    singly, rng = max(args.tokens // 8, 1), np.random.default_rng(1)
    starts = np.linspace(0, len(text) - max(args.context, args.tokens + singly), args.trials)

    rows: dict[Any, list[list[float]]] = {codec: [] for codec in (None, *CODECS)}
    for start in tqdm(starts.astype(int).tolist(), unit="trial", leave=False, disable=None):
        tokens, full = text[start : start + args.tokens + singly], None
        trial = make_trial(tokenizer, text[start:], rng, False, args.context)
        for codec, figures in rows.items():
            own = log_probabilities(model, codec, tokens, singly)
            full = full or own
            kl = [(np.exp(x) * (x - y)).sum(-1).mean() for x, y in zip(full, own, strict=True)]
            figures.append([*kl, recalled(model, codec, trial)])

    print(
        "| codec | KL in chunks, nats | KL a token at a time | facts recalled |\n|---|---|---|---|"
    )
    for codec, figures in rows.items():
        cells = map(interval, np.transpose(figures), (".4f", ".4f", ".0%"))
        print(f"| {codec or 'none'} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
