"""Fits a transformer block to a copy task with `anyattn.Tape`, on any backend.

python examples/train.py

Each sequence is some random tokens, a separator, and the same tokens again.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np

import anyattn

SYMBOLS, LENGTH, WIDTH, HEADS, BATCH = 12, 6, 32, 2, 32
Array = Any  # whatever the backend's arrays are


def initial_weights(rng: np.random.Generator) -> dict[str, Any]:
    shapes = dict.fromkeys(("q", "k", "v", "out"), (WIDTH, WIDTH))
    shapes |= {"up": (2 * WIDTH, WIDTH), "down": (WIDTH, 2 * WIDTH), "head": (SYMBOLS, WIDTH)}
    weights = {name: rng.normal(size=shape) / shape[1] ** 0.5 for name, shape in shapes.items()}
    return weights | {"tokens": rng.normal(size=(SYMBOLS + 1, WIDTH)), "shift": np.ones(WIDTH)}


def examples(rng: np.random.Generator, count: int) -> tuple[Any, Any]:
    """Inputs `[count, 2 * LENGTH]`, and what their last LENGTH tokens must predict."""
    targets = rng.integers(SYMBOLS, size=(count, LENGTH))
    return np.hstack([targets, np.full((count, 1), SYMBOLS), targets[:, :-1]]), targets


def logits(ops: Any, w: dict[str, Any], tokens: Any) -> Any:
    """`ops` is a backend and `w` its arrays, or a tape and its handles."""
    x = ops.embedding(tokens, w["tokens"])
    normed = ops.layer_norm(x, bias=w["shift"])
    q, k, v = (ops.split_heads(ops.linear(normed, w[name]), HEADS) for name in "qkv")
    q, k = (ops.rope(each, np.arange(2 * LENGTH), base=30) for each in (q, k))
    x = ops.add(x, ops.linear(ops.merge_heads(ops.attention(q, k, v, causal=True)), w["out"]))
    x = ops.add(x, ops.linear(ops.gelu(ops.linear(ops.rms_norm(x), w["up"])), w["down"]))
    return ops.linear(ops.slice(x, 1, LENGTH), w["head"])


def cross_entropy(ops: Any, scores: Any, targets: Any) -> Any:
    places = np.arange(targets.size) * SYMBOLS + targets.ravel()
    return ops.mul(ops.mean(ops.take(ops.reshape(ops.log_softmax(scores), -1), places)), -1)


def adam(
    be: anyattn.Backend[Array], weight: Array, moments: list[Array], g: Array, step: int
) -> Array:
    """The new weight. `moments` is updated in place."""
    for i, (decay, x) in enumerate(((0.9, g), (0.99, be.mul(g, g)))):
        moments[i] = be.add(be.mul(moments[i], decay), be.mul(x, 1 - decay))
    rate = 0.01 * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)
    return be.sub(weight, be.div(be.mul(moments[0], rate), be.add(be.sqrt(moments[1]), 1e-8)))


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a transformer block to copy its input.")
    parser.add_argument("--backend", metavar="NAME", help="if none, the best usable one")
    parser.add_argument("--steps", type=int, default=100, metavar="N")
    parser.add_argument("--dot", type=Path, metavar="FILE", help="write the graph for Graphviz")
    args = parser.parse_args()
    be, rng = anyattn.get_backend(args.backend), np.random.default_rng(0)
    weights = {name: be.asarray(x, "float32") for name, x in initial_weights(rng).items()}
    moments = {name: [be.full(be.shape(x), 0)] * 2 for name, x in weights.items()}

    for step in range(1, args.steps + 1):
        tokens, targets = examples(rng, BATCH)
        tape = anyattn.Tape(be)
        handles = {name: tape.watch(x, name) for name, x in weights.items()}
        loss = cross_entropy(tape, logits(tape, handles, tokens), targets)
        if args.dot and step == 1:
            args.dot.write_text(tape.to_dot(), "utf-8")
        for name, g in zip(handles, tape.gradient(loss, handles.values()), strict=True):
            weights[name] = adam(be, weights[name], moments[name], g, step)
        if step == 1 or step % 10 == 0:
            print(f"step {step:4}  loss {float(be.to_numpy(tape.value(loss))):.4f}", flush=True)

    tokens, targets = examples(rng, 256)
    right = be.to_numpy(be.argmax(logits(be, weights, tokens), -1)) == targets
    print(f"[{be.name}] {right.mean():.1%} of fresh tokens are copied right")


if __name__ == "__main__":
    try:
        main()
    except (anyattn.AnyAttnError, OSError) as error:
        sys.exit(f"error: {error}")
