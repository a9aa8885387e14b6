"""Key ranges, block masks, dropout and a learned bias, beside plain attention and torch."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from ..backend_api import Backend
from ..conformance.oracle import Oracle
from .derivatives import check_agree, torch_attention
from .memory import PeakMemory
from .peers import Prepared
from .timing import Measurement, Setup, race
from .workloads import Host, Workload

BLOCK = 128
DROPOUT = {"dropout_p": 0.1, "seed": 0}

_LEAST_FLEX_TOKENS = 1024
"""FlexAttention compiles for many seconds at each shape, so it is left out for short rows."""

SPARSE = (
    Workload("BERT-base", 12, 12, 64, 4096, 4096),
    Workload("Qwen2.5-1.5B", 12, 2, 128, 4096, 4096),
    Workload("SmolLM2-135M", 9, 3, 64, 8192, 8192),
    Workload("two heads", 2, 2, 64, 32768, 32768),
)
DOCUMENTS = tuple(work._replace(causal=True) for work in SPARSE)
WITH_DROPOUT = (
    Workload("BERT-base", 12, 12, 64, 512, 512, batch=4),
    Workload("GPT-2", 12, 12, 64, 1024, 1024, causal=True),
    Workload("SmolLM2-135M", 9, 3, 64, 2048, 2048, causal=True),
)
WITH_BIAS = (
    Workload("T5-base", 12, 12, 64, 512, 512, batch=4),
    Workload("T5-base", 12, 12, 64, 1024, 1024),
    Workload("BEiT-large", 16, 16, 64, 577, 577, batch=2),
)
LONG = (Workload("one head", 1, 1, 64, 32768, 32768, causal=True),)


class Pattern(NamedTuple):
    options: dict[str, Any]
    tables: Sequence[Host]
    sees: Callable[..., Any]
    """`sees(i, j, *tables)`: whether query i sees key j, causality aside, in NumPy or in torch."""


def _some_blocks(work: Workload) -> Pattern:
    """Each line of the mask keeps one block in eight, at random."""
    shape = -(-work.queries // BLOCK), -(-work.keys // BLOCK)
    mask = np.random.default_rng(0).random(shape).argsort() < -(-shape[1] // 8)
    options = {"block_mask": mask, "block_size": BLOCK}
    return Pattern(options, [mask], lambda i, j, mask: mask[i // BLOCK, j // BLOCK])


def _documents(work: Workload) -> Pattern:
    """Of 64 to 2048 tokens, as many in each octave."""
    lengths = np.exp2(np.random.default_rng(0).uniform(6, 11, work.keys // 64 + 1)).astype(int)
    own = slice(work.keys - work.queries, work.keys)
    ends = [x.repeat(lengths)[own] for x in (lengths.cumsum() - lengths, lengths.cumsum())]
    return Pattern(
        {"key_range": ends}, ends, lambda i, j, start, stop: (start[i] <= j) & (j < stop[i])
    )


def _visible(work: Workload, pattern: Pattern, queries: Host) -> Host:
    """`[queries, S]`."""
    i, j = queries[:, None], np.arange(work.keys)
    return np.asarray(pattern.sees(i, j, *pattern.tables) & ((j <= i) if work.causal else True))


def _on_device(be: Backend[Any], work: Workload, options: dict[str, Any]) -> dict[str, Any]:
    given = {name: be.asarray(x) if isinstance(x, np.ndarray) else x for name, x in options.items()}
    return given | {"causal": work.causal}


def _counts(work: Workload, pattern: Pattern) -> Host:
    """How many scores are visible in each block of queries and keys."""
    bounds = np.arange(0, work.keys, BLOCK)
    lines = np.split(np.arange(work.queries), range(BLOCK, work.queries, BLOCK))
    return np.stack([np.add.reduceat(_visible(work, pattern, x).sum(0), bounds) for x in lines])


def _flex(bench: Setup, work: Workload, pattern: Pattern, counts: Host) -> Prepared | None:
    """Compiled FlexAttention, told which blocks are empty and which are full, if it runs here."""
    if work.queries < _LEAST_FLEX_TOKENS or not find_spec("torch"):
        return None
    import torch
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    torch.set_num_threads(bench.threads)
    torch.compiler.reset()  # Or it would stop compiling after a few shapes.
    lists = []
    for blocks in ((counts > 0) & (counts < BLOCK**2), counts == BLOCK**2):
        listed = blocks.sum(1), np.argsort(~blocks, stable=True)
        lists += [torch.from_numpy(x.astype(np.int32))[None, None] for x in listed]
    tensors = [torch.from_numpy(x) for x in pattern.tables]

    def sees(batch: Any, head: Any, i: Any, j: Any) -> Any:
        seen = pattern.sees(i, j, *tensors)
        return seen & (j <= i) if work.causal else seen

    mask = BlockMask.from_kv_blocks(*lists, BLOCK, sees, (work.queries, work.keys))
    attend = partial(
        torch.compile(flex_attention, dynamic=False),
        *map(torch.from_numpy, work.inputs()),
        block_mask=mask,
        enable_gqa=work.q_heads != work.kv_heads,
    )
    try:
        attend()
    except torch._dynamo.exc.BackendCompilerFailed:
        return None
    return attend


def _check(who: str, found: Sequence[Host], right: Sequence[Host]) -> None:
    for x, y in zip(found, right, strict=True):
        if not (error := np.abs(x - y).max()) <= 1e-4 * np.abs(y).max():
            raise AssertionError(f"{who} is off by {error:.3g}, so its time would mean nothing")


def _sparse(bench: Setup, work: Workload, pattern: Pattern) -> Measurement:
    """The ideal speed-up is the number of scores without the pattern over the number with it."""
    be, inputs, counts = bench.backend, work.inputs(), _counts(work, pattern)
    attend = partial(be.attention, *map(be.asarray, inputs))
    options = _on_device(be, work, pattern.options)
    sampled = np.unique(np.linspace(0, work.queries - 1, 9).astype(int))
    mask = _visible(work, pattern, sampled)
    right = [Oracle().attention(inputs[0][:, :, sampled], *inputs[1:], mask=mask)]
    _check("anyattn", [be.to_numpy(attend(**options))[:, :, sampled]], right)
    contenders: dict[str, Prepared] = {
        "anyattn": lambda: be.synchronize(attend(**options)),
        "dense": lambda: be.synchronize(attend(causal=work.causal)),
    }
    if flex := _flex(bench, work, pattern, counts):
        _check("FlexAttention", [flex().numpy()[:, :, sampled]], right)
        contenders["FlexAttention"] = flex
    seconds = race(contenders, bench.rounds)
    ideal = work.queries * ((work.keys + 1) / 2 if work.causal else work.keys) / int(counts.sum())
    ratios = {"ideal": ideal, "of ideal": seconds["dense"] / seconds["anyattn"] / ideal}
    if flex:
        ratios["speed"] = seconds["FlexAttention"] / seconds["anyattn"]
    return Measurement(seconds, ratios)


def block_mask(bench: Setup, work: Workload) -> Measurement:
    return _sparse(bench, work, _some_blocks(work))


def documents(bench: Setup, work: Workload) -> Measurement:
    return _sparse(bench, work, _documents(work))


def _step(be: Backend[Any], work: Workload, options: dict[str, Any]) -> Prepared:
    """The forward pass and then the backward. It gives the output, and the gradients that exist."""
    q, k, v, d_out = map(be.asarray, (*work.inputs(), work.inputs(seed=1)[0]))
    options = _on_device(be, work, options)

    def step() -> list[Any]:
        out, lse = be.attention(q, k, v, return_lse=True, **options)
        gradients = be.attention_vjp(q, k, v, out, lse, d_out, **options)
        be.synchronize(gradients.dq)
        return [out, *(x for x in gradients if x is not None)]

    return step


def _torch_step(bench: Setup, work: Workload, *bias: Host, **options: Any) -> Prepared:
    import torch

    tensors = [torch.from_numpy(x).requires_grad_() for x in (*work.inputs(), *bias)]
    attend, d_out = torch_attention(bench, work), torch.from_numpy(work.inputs(seed=1)[0])
    return lambda: torch.autograd.grad(attend(*tensors, **options), tensors, d_out)


def dropout(bench: Setup, work: Workload) -> Measurement:
    """Torch draws another mask, so the first KV head is checked against the oracle."""
    be, group, oracle = bench.backend, work.q_heads // work.kv_heads, Oracle()
    ours, options = _step(be, work, DROPOUT), DROPOUT | {"causal": work.causal}

    def first(arrays: Sequence[Host]) -> list[Host]:
        return [x[:1, : group if x.shape[1] == work.q_heads else 1] for x in arrays]

    *inputs, d_out = first([*work.inputs(), work.inputs(seed=1)[0]])
    out, lse = oracle.attention(*inputs, return_lse=True, **options)
    right = out, *oracle.attention_vjp(*inputs, out, lse, d_out, **options)[:3]
    _check("anyattn", first([be.to_numpy(x) for x in ours()]), right)
    theirs = _torch_step(bench, work, dropout_p=DROPOUT["dropout_p"])
    seconds = race({"anyattn": ours, "without": _step(be, work, {}), "torch": theirs}, bench.rounds)
    cost, speed = seconds["anyattn"] / seconds["without"], seconds["torch"] / seconds["anyattn"]
    return Measurement(seconds, {"cost": cost, "speed": speed})


def learned_bias(bench: Setup, work: Workload) -> Measurement:
    """The batch shares the bias, as in T5. Torch takes none beside a causal mask."""
    be, work = bench.backend, work._replace(causal=False)
    shape = 1, work.q_heads, work.queries, work.keys
    bias = np.random.default_rng(2).standard_normal(shape, np.float32)
    ours, theirs = _step(be, work, {"bias": bias}), _torch_step(bench, work, bias)
    check_agree([be.to_numpy(x) for x in ours()[1:]], theirs())
    attend, on_device = partial(be.attention, *map(be.asarray, work.inputs())), be.asarray(bias)
    contenders = {
        "anyattn": ours,
        "torch": theirs,
        "forward": lambda: be.synchronize(attend(bias=on_device)),
        "plain forward": lambda: be.synchronize(attend()),
    }
    seconds = race(contenders, bench.rounds)
    speed, cost = (
        seconds["torch"] / seconds["anyattn"],
        seconds["forward"] / seconds["plain forward"],
    )
    return Measurement(seconds, {"speed": speed, "forward cost": cost})


def memory(bench: Setup, work: Workload) -> Measurement:
    """The peak over a forward and a backward pass, less their results."""
    be, figures, kept = bench.backend, {}, []
    for options in (_documents(work).options, _some_blocks(work).options, DROPOUT):
        step = _step(be, work, options)
        results, peak = PeakMemory().during(step)
        kept.append((step, results))  # Memory that was freed could be used again unseen.
        size = sum(be.to_numpy(x).nbytes for x in results) / 2**20
        figures[f"{next(iter(options))} MiB"] = max(peak - size, 0)
    return Measurement({}, {}, figures)
