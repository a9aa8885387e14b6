"""Prompt-lookup speculative decoding, on clones and rollback. It gives greedy decoding's tokens.

python examples/speculative.py "One fish, two fish, red fish, blue fish. One fish,"
"""

import sys
from collections.abc import Iterator

from generate import Llama, load, model_arguments, plain_errors, stream_text

import anyattn

DRAFT_TOKENS = 8


def draft(tokens: list[int]) -> list[int]:
    """What followed the last time that the text ended as it does now."""
    for length in (3, 2):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                return tokens[end : end + DRAFT_TOKENS]
    return []


class Speculator:
    def __init__(self, model: Llama) -> None:
        self.model = model
        self.passes = self.accepted = 0

    def step(
        self, unseen: list[int], guess: list[int], cache: anyattn.KVCache
    ) -> tuple[list[int], anyattn.KVCache]:
        """Check a whole guess in one pass. Gives the right tokens, and a cache of only those.

        The pass runs on a clone, which copies no K or V, so `cache` stays as it was.
        """
        model, be = self.model, self.model.be
        trial = be.clone_cache(cache)
        hidden = be.slice(model.forward(unseen + guess, trial), 1, len(unseen) - 1)
        choices = be.to_numpy(model.likeliest(hidden))[0].tolist()
        right = next((i for i, token in enumerate(guess) if token != choices[i]), len(guess))
        be.truncate_cache(trial, trial.next_positions - (len(guess) - right))
        self.passes, self.accepted = self.passes + 1, self.accepted + right
        return choices[: right + 1], trial

    def generate(self, prompt: list[int]) -> Iterator[int]:
        cache, tokens, unseen = self.model.new_cache(), list(prompt), prompt
        while True:
            guess = draft(tokens)[: max(self.model.limit - len(tokens), 0)]
            new, cache = self.step(unseen, guess, cache)
            tokens, unseen = tokens + new, new[-1:]
            yield from new


@plain_errors()
def main() -> None:
    args = model_arguments("Continue a text, guessing ahead from the text so far.").parse_args()
    model, tokenizer = load(args)
    speculator = Speculator(model)
    speed = stream_text(args, model, tokenizer, speculator.generate)
    print(
        f"{speed}; {speculator.accepted} right guesses in {speculator.passes} passes",
        file=sys.stderr,
    )


if __name__ == "__main__":
    main()
