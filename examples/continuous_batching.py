"""Serves requests that arrive and finish at different times, within a fixed budget of memory.

python examples/continuous_batching.py --memory 48

Every request is a clone of one cache that holds the system prompt, so they all share its pages.
Each step of the model takes one token from every request that is decoding, and is filled up with
pieces of new prompts. When the pool is full, new requests wait, and the newest is preempted.
"""

import statistics
import time
from collections import deque
from dataclasses import dataclass, field

import numpy as np
from generate import Llama, load, model_arguments, plain_errors
from tokenizers import Tokenizer

import anyattn

STEP_TOKENS = 128  # A longer step reads prompts faster, but makes decoding requests wait longer.
PAGE_TOKENS = 64
SYSTEM = (
    "<|im_start|>system\nYou are the help desk of a small public library. Visitors of all ages "
    "ask you about books, science, history and everyday life. Answer each question in plain words "
    "and in a few whole sentences. Be kind, and say so when you don't know something. Don't make "
    "up titles or authors, and don't give medical or legal advice.<|im_end|>\n"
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


@dataclass
class Request:
    prompt: list[int]  # what follows the system prompt
    max_tokens: int
    arrival: float = 0  # in seconds from the start
    answer: list[int] = field(default_factory=list)
    first_token_seconds: float | None = None
    cache: anyattn.KVCache | None = None
    unread: list[int] = field(default_factory=list)  # the tokens that its cache doesn't hold yet


class Server:
    def __init__(self, model: Llama, system: list[int], max_bytes: int, ends: list[int]) -> None:
        self.model, self.be, self.ends = model, model.be, ends
        self.root = model.new_cache(max_bytes=max_bytes)
        model.forward(system, self.root)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # the oldest first
        self.preemptions = 0

    def admit(self) -> None:
        """Start waiting requests while the pool has room for their prompts and a page more each."""
        room = self.root.free_tokens or 0
        room -= sum(len(request.unread) + PAGE_TOKENS for request in self.running)
        while self.waiting and len(self.running) < STEP_TOKENS:
            request = self.waiting[0]
            request.unread = request.prompt + request.answer  # After a preemption it has both.
            room -= len(request.unread) + PAGE_TOKENS
            if room < 0 and self.running:
                return
            request.cache = self.be.clone_cache(self.root)
            self.running.append(self.waiting.popleft())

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
        be, tokens = self.be, self.next_tokens()
        try:
            hidden = self.model.step(tokens, [x.cache for x in self.running if x.cache is not None])
        except anyattn.OutOfMemoryError:  # A step that fails has changed no cache.
            if len(self.running) == 1:
                raise
            self.preempt()
            return []

        ready, last_places = [], []
        for request, read, end in zip(
            self.running, tokens, np.cumsum([len(x) for x in tokens]), strict=True
        ):
            request.unread = request.unread[len(read) :]
            if not request.unread:
                ready.append(request)
                last_places.append(end - 1)
        if ready:
            choices = be.to_numpy(self.model.likeliest(be.take(hidden, last_places, 1)))
            for request, token in zip(ready, choices[0].tolist(), strict=True):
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


def chat(tokenizer: Tokenizer, question: str) -> list[int]:
    text = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    return list(tokenizer.encode(text, add_special_tokens=False).ids)


@plain_errors()
def main() -> None:
    parser = model_arguments("Serve many requests at once with SmolLM2.", prompt=False)
    parser.add_argument("--requests", type=int, default=16, metavar="N", help="how many arrive")
    parser.add_argument("--rate", type=float, default=8, metavar="N", help="arrivals a second")
    parser.add_argument("--max-tokens", type=int, default=64, metavar="N", help="in an answer")
    parser.add_argument("--memory", type=int, default=128, metavar="MIB", help="for the cache")
    args = parser.parse_args()
    if not min(args.rate, args.requests, args.max_tokens, args.memory) > 0:
        parser.error("--requests, --rate, --max-tokens and --memory must be above 0")
    model, tokenizer = load(args)
    ends = np.ravel(model.config.get("eos_token_id")).tolist()
    server = Server(model, tokenizer.encode(SYSTEM).ids, args.memory * 2**20, ends)

    arrivals = np.random.default_rng(0).exponential(1 / args.rate, args.requests).cumsum()
    questions = [QUESTIONS[i % len(QUESTIONS)] for i in range(args.requests)]
    requests = [
        Request(chat(tokenizer, question), args.max_tokens, arrival)
        for question, arrival in zip(questions, arrivals.tolist(), strict=True)
    ]
    seconds = server.serve(requests)

    for question, request in zip(questions, requests, strict=True):
        print(f"> {question}\n{tokenizer.decode(request.answer)}\n")
    generated = sum(len(request.answer) for request in requests)
    waits = [request.first_token_seconds or 0 for request in requests]
    print(f"{generated} tokens in {seconds:.1f} s: {generated / seconds:.1f} tokens/s")
    print(f"time to first token: median {statistics.median(waits):.2f} s, worst {max(waits):.2f} s")
    pool_mib = server.root.reserved_bytes / 2**20
    print(f"a pool of {pool_mib:.0f} MiB, and {server.preemptions} preemptions")


if __name__ == "__main__":
    main()
