"""Serves requests that arrive and finish at different times, within a fixed budget of memory.

python examples/continuous_batching.py --memory 48

Every request is a clone of the cache of its longest known prefix, so they share those pages. Each
step of the model takes one token from every request that is decoding, and is filled up with pieces
of new prompts. In a full pool, old prefixes go, new requests wait, and the newest is preempted.

Llama-family models run on generate.py's compiled code, and any other unedited in transformers.
"""

import argparse
import copy
import json
import statistics
import time
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
from generate import FAMILIES, Llama, load, model_arguments, model_folder, plain_errors

import anyattn

STEP_TOKENS = 128  # A longer step reads prompts faster, but makes decoding requests wait longer.
PAGE_TOKENS = 64
SYSTEM = (
    "You are the help desk of a small public library. Visitors of all ages ask you about books, "
    "science, history and everyday life. Answer each question in plain words and in a few whole "
    "sentences. Be kind, and say so when you don't know something. Don't make up titles or "
    "authors, and don't give medical or legal advice."
)
QUESTIONS = (
    "Why is the sky blue?",
    "How do I get a library card?",
    "What is the capital of France?",
    "My daughter is nine and likes dragons, maps and long journeys. What could she read next?",
    "Explain how a rainbow forms.",
    "Who wrote Hamlet?",
    "I have to give a short talk at school about how bees make honey, why they dance, and what "
    "happens to a hive in winter. What are the three most important things to say?",
    "What is a prime number?",
)


class CompiledModel:
    def __init__(self, llama: Llama) -> None:
        self.llama, self.new_cache = llama, llama.new_cache

    def likeliest(self, caches: list[Any], tokens: list[list[int]]) -> Any:
        """Add each list of tokens to its cache, and give the token that follows each."""
        llama, be, ends = self.llama, self.llama.be, np.cumsum([len(x) for x in tokens])
        return be.to_numpy(llama.likeliest(be.take(llama.step(tokens, caches), ends - 1, 1)))[0]


class TransformersModel:
    def __init__(self, name: str, dtype: str) -> None:
        from transformers import AutoModelForCausalLM

        from anyattn.transformers import PagedCache, forward

        model = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, attn_implementation="anyattn"
        )
        self.new_cache = partial(PagedCache, model)
        self.likeliest = lambda caches, tokens: forward(model, caches, tokens).argmax(-1)


@dataclass
class Request:
    prompt: list[int]  # what follows the system prompt
    max_tokens: int
    arrival: float = 0  # in seconds from the start
    answer: list[int] = field(default_factory=list)
    first_token_seconds: float | None = None
    cache: Any = None
    unread: list[int] = field(default_factory=list)  # the tokens that its cache doesn't hold yet


class Server:
    def __init__(self, model: Any, system: list[int], max_bytes: int, ends: list[int]) -> None:
        self.model, self.ends, self.root = model, ends, model.new_cache(max_bytes=max_bytes)
        for start in range(0, len(system), STEP_TOKENS):
            model.likeliest([self.root], [system[start : start + STEP_TOKENS]])
        # A window or a recurrent state can't go back, so each prefix has a clone of its own.
        self.prefixes: dict[tuple[int, ...], Any] = {}  # in order of their last use
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # the oldest first
        self.preemptions = self.reused_tokens = 0

    def admit(self) -> None:
        """Start waiting requests while the pool has room for their prompts and a page more each."""
        while self.waiting and len(self.running) < STEP_TOKENS:
            request = self.waiting[0]
            tokens = request.prompt + request.answer  # After a preemption it has both.
            known = [x for x in self.prefixes if x == tuple(tokens[:-1][: len(x)])]
            prefix = max(known, key=len, default=())
            request.unread = tokens[len(prefix) :]
            needed = sum(len(x.unread) + PAGE_TOKENS for x in (*self.running, request))
            if self.root.free_tokens < needed and self.running:
                if not self.forget_a_prefix():
                    return
                continue
            if prefix:
                self.prefixes[prefix] = self.prefixes.pop(prefix)
            request.cache = copy.deepcopy(self.prefixes.get(prefix, self.root))
            self.reused_tokens += len(prefix)
            self.running.append(self.waiting.popleft())

    def forget_a_prefix(self) -> bool:
        """Drop the one that was used longest ago, if there is any."""
        return self.prefixes.pop(next(iter(self.prefixes), ()), None) is not None

    def preempt(self) -> None:
        """Free the newest request's pages. It keeps its answer so far, and reads it again later."""
        request = self.running.pop()
        request.cache = None
        self.waiting.appendleft(request)
        self.preemptions += 1

    def next_tokens(self) -> list[list[int]]:
        """One token for each running request, and the rest of the step for the oldest prompts."""
        spare, tokens = STEP_TOKENS - len(self.running), []
        for request in self.running:
            tokens.append(request.unread[: 1 + spare])
            spare -= len(tokens[-1]) - 1
        return tokens

    def step(self) -> list[Request]:
        """Run the model once, and give the requests that got a token."""
        tokens, ready = self.next_tokens(), []
        try:
            choices = self.model.likeliest([x.cache for x in self.running], tokens).tolist()
        except anyattn.OutOfMemoryError:  # A step that fails has changed no cache.
            if not self.forget_a_prefix():
                if len(self.running) == 1:
                    raise
                self.preempt()
            return []
        for request, read, token in zip(self.running, tokens, choices, strict=True):
            request.unread = request.unread[len(read) :]
            if not request.answer:
                prefix = request.prompt[: len(request.prompt) - len(request.unread)]
                self.prefixes[tuple(prefix)] = copy.deepcopy(request.cache)
            if not request.unread:
                ready.append(request)
                request.answer.append(token)
                request.unread = [token]
                if token in self.ends or len(request.answer) == request.max_tokens:
                    request.cache = None  # Dropping a cache frees its pages.
        self.running = [request for request in self.running if request.cache is not None]
        return ready

    def serve(self, requests: list[Request]) -> float:
        """Answer every request, and give the seconds that it took."""
        coming, start = deque(sorted(requests, key=lambda x: x.arrival)), time.perf_counter()
        while coming or self.waiting or self.running:
            if not self.waiting and not self.running:
                time.sleep(max(0, start + coming[0].arrival - time.perf_counter()))
            while coming and start + coming[0].arrival <= time.perf_counter():
                self.waiting.append(coming.popleft())
            self.admit()
            for request in self.step() if self.running else ():
                if request.first_token_seconds is None:
                    request.first_token_seconds = time.perf_counter() - start - request.arrival
        return time.perf_counter() - start


def chat(tokenizer: Any, question: str) -> list[int]:
    """The tokens of the system prompt and a question."""
    if getattr(tokenizer, "chat_template", None):
        turns = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
        return list(tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"])
    text = f"{SYSTEM}\n\nQuestion: {question}\nAnswer:"
    if "<|im_start|>" in tokenizer.get_vocab():
        turns_text = f"system\n{SYSTEM}<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n"
        text = f"<|im_start|>{turns_text}<|im_start|>assistant\n"
    encoded = tokenizer.encode(text)
    return list(getattr(encoded, "ids", encoded))


def split_system(prompts: list[list[int]]) -> tuple[list[int], list[list[int]]]:
    """What all the prompts begin with, and the rest of each."""
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    shared = len(list(takewhile(lambda tokens: len(set(tokens)) == 1, columns)))
    return prompts[0][:shared], [prompt[shared:] for prompt in prompts]


def load_any(args: argparse.Namespace) -> tuple[Any, Any, list[int]]:
    """The model, its tokenizer, and the tokens that end an answer."""
    config = json.loads((model_folder(args.model) / "config.json").read_text())
    ends = np.ravel(config.get("text_config", config).get("eos_token_id")).tolist()
    if config.get("model_type") in FAMILIES and not args.transformers:
        llama, tokenizer = load(args)
        return CompiledModel(llama), tokenizer, ends
    if args.backend is not None or args.invariant:
        raise ValueError("--backend and --invariant go only with the models that generate.py runs")
    from transformers import AutoTokenizer

    return (
        TransformersModel(args.model, args.dtype),
        AutoTokenizer.from_pretrained(args.model),
        ends,
    )


@plain_errors()
def main() -> None:
    parser = model_arguments("Serve many requests at once.", prompt=False)
    parser.add_argument("--requests", type=int, default=16, metavar="N", help="how many arrive")
    parser.add_argument("--rate", type=float, default=8, metavar="N", help="arrivals a second")
    parser.add_argument("--max-tokens", type=int, default=64, metavar="N", help="in an answer")
    parser.add_argument("--memory", type=int, default=128, metavar="MIB", help="for the cache")
    parser.add_argument("--transformers", action="store_true", help="even for a Llama")
    args = parser.parse_args()
    if not min(args.rate, args.requests, args.max_tokens, args.memory) > 0:
        parser.error("--requests, --rate, --max-tokens and --memory must be above 0")
    model, tokenizer, ends = load_any(args)
    questions = [QUESTIONS[i % len(QUESTIONS)] for i in range(args.requests)]
    system, prompts = split_system([chat(tokenizer, question) for question in questions])
    server = Server(model, system, args.memory * 2**20, ends)

    arrivals = np.random.default_rng(0).exponential(1 / args.rate, args.requests).cumsum().tolist()
    requests = [Request(x, args.max_tokens, at) for x, at in zip(prompts, arrivals, strict=True)]
    seconds = server.serve(requests)

    for question, request in zip(questions, requests, strict=True):
        print(f"> {question}\n{tokenizer.decode(request.answer, skip_special_tokens=True)}\n")
    generated = sum(len(request.answer) for request in requests)
    waits = [request.first_token_seconds or 0 for request in requests]
    print(f"{generated} tokens in {seconds:.1f} s: {generated / seconds:.1f} tokens/s")
    print(f"time to first token: median {statistics.median(waits):.2f} s, worst {max(waits):.2f} s")
    reuse = f"{len(system)} tokens shared by all, and {server.reused_tokens} more reused"
    print(f"a pool of {args.memory} MiB, {reuse}, and {server.preemptions} preemptions")


if __name__ == "__main__":
    main()
