"""The `cuda` backend beside torch's own attention. Prefill has FlashAttention-3's shapes.

A column called `triton` is our kernel, and `anyattn` is whichever kernel a plain call runs.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import numpy as np

from ...backend_api.layers import LatentLayer
from ...conformance.oracle.quantization import rounded
from ..suites import Bench, Suite
from ..timing import Measurement, race
from ..workloads import Answer, Workload
from . import host_time

PACKAGES = ("torch", "triton")

Tensor = Any
Work = Callable[[], Any]

_TOKENS, _HIDDEN = 16_384, 2048
_QUEUED_SECONDS = 0.005
"""How much work is queued between two waits, so that a launch's latency is hidden as in use."""
_WINDOW, _SOFTCAP = 1024, 50.0


def _shapes(lengths: tuple[int, ...], *causal: bool) -> list[Workload]:
    return [
        Workload("FA3", _HIDDEN // dim, _HIDDEN // dim, dim, n, n, is_causal, _TOKENS // n)
        for dim in (64, 128)
        for is_causal in causal
        for n in lengths
    ]


_DECODE = (
    Workload("Llama-3.2-1B", 32, 8, 64, 1, 8192, batch=128),
    Workload("Llama-3-8B", 32, 8, 128, 1, 4096, batch=128),
    Workload("Llama-3-70B", 64, 8, 128, 1, 16_384, batch=32),
    Workload("Llama-3-8B", 32, 8, 128, 1, 32_768),
)


def _inputs(bench: Bench, work: Workload) -> list[Tensor]:
    """q, k and v in bfloat16, drawn on the device."""
    import torch

    where = bench.backend.full((), 0).device
    draw = partial(torch.randn, generator=torch.Generator(where).manual_seed(0), device=where)
    sizes = (work.q_heads, work.queries), *[(work.kv_heads, work.keys)] * 2
    return [draw(work.batch, *size, work.head_dim, dtype=torch.bfloat16) for size in sizes]


def _sample(bench: Bench, x: Tensor, heads: int) -> Any:
    """The last heads of the last row, on the host. Float64 would take too long for them all."""
    return bench.backend.to_numpy(x[-1:, -heads:])


def _check(bench: Bench, contenders: dict[str, Work], q: Tensor, *kv: Any, **options: Any) -> None:
    """`kv` are tensors, or samples of them."""
    group = options.pop("group", None) or q.shape[1] // kv[0].shape[1]
    k, v = (x if isinstance(x, np.ndarray) else _sample(bench, x, 1) for x in kv)
    for name in options.keys() & {"alibi_slopes", "sinks"}:
        options[name] = bench.backend.to_numpy(options[name][-group:])
    answer = Answer(_sample(bench, q, group), k, v, **options)
    for name, attend in contenders.items():
        answer.check(name, _sample(bench, attend(), group))


def _check_norm(who: str, got: Tensor, truth: Tensor, tolerance: float) -> None:
    error = float((got.double() - truth).norm() / truth.norm())
    if not error <= tolerance:
        raise AssertionError(f"{who} is off by {error:.3g}, so its time would mean nothing")


def seconds_each(bench: Bench, contenders: dict[str, Work]) -> dict[str, float]:
    be = bench.backend
    wait = partial(be.synchronize, be.full((), 0))

    def queued(work: Work, count: int) -> None:
        for _ in range(count):
            work()
        wait()

    for work in contenders.values():
        queued(work, 1)  # It may have to compile.
    alone = race({name: partial(queued, work, 1) for name, work in contenders.items()}, 1)
    counts = {name: math.ceil(_QUEUED_SECONDS / seconds) for name, seconds in alone.items()}
    batches = {name: partial(queued, work, counts[name]) for name, work in contenders.items()}
    return {name: total / counts[name] for name, total in race(batches, bench.rounds).items()}


def _speeds(seconds: dict[str, float], *peers: str) -> dict[str, float]:
    return {f"triton / {peer}": seconds[peer] / seconds["triton"] for peer in peers}


def _rate(work: Workload, seconds: float, products: int = 2) -> dict[str, float]:
    """Counted as FlashAttention does: causal work is half."""
    pairs = work.batch * work.q_heads * work.queries * work.keys / (2 if work.causal else 1)
    return {"triton TFLOP/s": 2 * products * pairs * work.head_dim / seconds / 1e12}


def _library(bench: Bench, inputs: list[Tensor], causal: bool) -> dict[str, Work]:
    """torch's attention on each of its fused kernels. On the CPU it has only one."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    def attend(kernel: SDPBackend) -> Tensor:
        with sdpa_kernel(kernel):
            is_grouped = inputs[0].shape[1] != inputs[1].shape[1]
            return scaled_dot_product_attention(*inputs, is_causal=causal, enable_gqa=is_grouped)

    kernels = {"flash": SDPBackend.FLASH_ATTENTION}
    if not bench.backend.emulated:
        kernels["cudnn"] = SDPBackend.CUDNN_ATTENTION
    return {name: partial(attend, kernel) for name, kernel in kernels.items()}


def _ours(bench: Bench, inputs: list[Tensor], **options: Any) -> Work:
    return partial(bench.backend.using("triton").attention, *inputs, **options)


@cache
def _compiled_flex() -> Any:
    import torch
    from torch.nn.attention.flex_attention import flex_attention

    # Each shape and option is compiled apart. Past its limit, torch would quietly stop compiling.
    limits = torch._dynamo.config.patch(recompile_limit=256, fail_on_recompile_limit_hit=True)
    return limits(torch.compile(flex_attention, dynamic=False))


def _flex(bench: Bench, inputs: list[Tensor], causal: bool, **options: Any) -> Work:
    """FlexAttention, given at most one of our options."""
    import torch
    from torch.nn.attention import flex_attention as flex

    q, k, _ = inputs
    left = options.get("window", (k.shape[2],))[0]
    slopes, sinks = options.get("alibi_slopes"), options.get("sinks")

    def is_past(row: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return j <= i

    def is_near(row: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j <= i) & (i - j <= left)

    def capped(score: Tensor, row: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return torch.tanh(score / _SOFTCAP) * _SOFTCAP

    def sloped(score: Tensor, row: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score + options["alibi_slopes"][head] * (j - i)

    sees = is_near if "window" in options else is_past
    blocks = None
    if causal:
        blocks = flex.create_block_mask(sees, None, None, q.shape[2], k.shape[2], q.device)
    attend = partial(
        flex.flex_attention if bench.backend.emulated else _compiled_flex(),
        *inputs,
        score_mod=capped if "softcap" in options else None if slopes is None else sloped,
        block_mask=blocks,
        enable_gqa=q.shape[1] != k.shape[1],
    )
    if sinks is None:
        return attend

    def with_sinks() -> Tensor:
        out, more = attend(return_aux=flex.AuxRequest(lse=True))
        return out.mul_(torch.sigmoid(more.lse - sinks[:, None])[..., None])

    return with_sinks


def forward(bench: Bench, work: Workload) -> Measurement:
    inputs = _inputs(bench, work)
    library = _library(bench, inputs, work.causal)
    contenders: dict[str, Work] = {
        "triton": _ours(bench, inputs, causal=work.causal),
        "anyattn": partial(bench.backend.attention, *inputs, causal=work.causal),
        **library,
        "flex": _flex(bench, inputs, work.causal),
    }
    _check(bench, contenders, *inputs, causal=work.causal)
    seconds = seconds_each(bench, contenders)
    best = {"anyattn / torch": min(map(seconds.__getitem__, library)) / seconds["anyattn"]}
    ratios = _speeds(seconds, *library, "flex") | best
    return Measurement(seconds, ratios, _rate(work, seconds["triton"]))


def _unfused(q: Tensor, k: Tensor, v: Tensor, hidden: Tensor | None) -> Tensor:
    group = q.shape[1] // k.shape[1]
    if group > 1:
        k, v = (x.repeat_interleave(group, 1) for x in (k, v))
    scores = q * q.shape[3] ** -0.5 @ k.mT
    if hidden is not None:
        scores.masked_fill_(hidden, -math.inf)
    return scores.softmax(-1) @ v


def _future(q: Tensor, work: Workload) -> Tensor | None:
    return q.new_ones(work.queries, work.keys, dtype=bool).triu(1) if work.causal else None


def unfused(bench: Bench, work: Workload) -> Measurement:
    q, k, v = inputs = _inputs(bench, work)
    contenders: dict[str, Work] = {
        "triton": _ours(bench, inputs, causal=work.causal),
        "unfused": partial(_unfused, q, k, v, _future(q, work)),
    }
    _check(bench, contenders, *inputs, causal=work.causal)
    seconds = seconds_each(bench, contenders)
    return Measurement(seconds, _speeds(seconds, "unfused"))


def with_option(name: str, bench: Bench, work: Workload) -> Measurement:
    inputs, heads = _inputs(bench, work), np.arange(1, work.q_heads + 1, dtype=np.float32)
    values = {
        "window": (min(_WINDOW, work.keys // 2) - 1, 0),
        "alibi_slopes": bench.backend.asarray(2 ** (-8 * heads / work.q_heads)),
        "softcap": _SOFTCAP,
        "sinks": bench.backend.asarray(3 * heads / work.q_heads),
    }
    options: dict[str, Any] = {"causal": True, name: values[name]}
    contenders = {
        "triton": _ours(bench, inputs, **options),
        "flex": _flex(bench, inputs, **options),
    }
    _check(bench, contenders, *inputs, **options)
    seconds = seconds_each(bench, contenders)
    return Measurement(seconds, _speeds(seconds, "flex"))


def fp8(bench: Bench, work: Workload) -> Measurement:
    """Rounding the bfloat16 inputs is part of the time."""
    q, k, v = inputs = _inputs(bench, work)
    bfloat16 = _ours(bench, inputs, causal=work.causal)
    _check(bench, {"bfloat16": bfloat16}, *inputs, causal=work.causal)
    ours = partial(bench.backend.using("triton").flash_attention_fp8, q, k, v, causal=work.causal)
    # Four operands keep 4 bits each, which makes an error of about 0.055.
    _check_norm("FP8", ours()[-1], bfloat16()[-1].double(), 0.1)
    seconds = seconds_each(bench, {"triton": ours, "bfloat16": bfloat16})
    return Measurement(seconds, _speeds(seconds, "bfloat16"), _rate(work, seconds["triton"]))


def backward(bench: Bench, work: Workload) -> Measurement:
    import torch

    be, group = bench.backend.using("triton"), work.q_heads // work.kv_heads
    q, k, v = inputs = _inputs(bench, work)
    out, lse = be.attention(*inputs, causal=work.causal, return_lse=True)
    d_out = inputs[0].flip(3)
    leaves = [x.detach().requires_grad_() for x in inputs]
    library = _library(bench, leaves, work.causal)
    contenders: dict[str, Work] = {
        "triton": partial(be.attention_vjp, q, k, v, out, lse, d_out, causal=work.causal)
    }
    for name, attend in library.items():
        contenders[name] = partial(torch.autograd.grad, attend(), leaves, d_out, retain_graph=True)

    parts = np.s_[-1:, -group:], np.s_[-1:, -1:], np.s_[-1:, -1:]
    q, k, v = (x[part].double().requires_grad_() for x, part in zip(inputs, parts, strict=True))
    exact = _unfused(q, k, v, _future(q, work))
    truths = torch.autograd.grad(exact, (q, k, v), d_out[parts[0]].double())
    for name, differentiate in contenders.items():
        for gradient, part, truth in zip(differentiate(), parts, truths, strict=False):
            _check_norm(name, gradient[part], truth, 0.01)
    seconds = seconds_each(bench, contenders)
    return Measurement(seconds, _speeds(seconds, *library), _rate(work, seconds["triton"], 5))


def decode(bench: Bench, work: Workload) -> Measurement:
    """Bandwidth is that of a device-to-device copy, counting the bytes both read and written."""
    be, group = bench.backend, work.q_heads // work.kv_heads
    q, k, v = inputs = _inputs(bench, work)
    contenders = {"flash": _library(bench, inputs, False)["flash"]}
    _check(bench, contenders, *inputs)
    sizes = {}
    for codec in ("bfloat16", "fp8", "int8"):
        cache = be.create_cache(
            work.batch, work.kv_heads, work.keys, work.head_dim, dtype="bfloat16"
        )
        held = [_sample(bench, x, 1) for x in (k, v)]
        if codec != "bfloat16":
            getattr(be, f"quantize_cache_{codec}")(cache)
            held = [rounded(x, codec) for x in held]
        for start in range(0, work.keys, 256):  # So the rows' pages lie mixed in the pool.
            be.update_cache(cache, k[:, :, start : start + 256], v[:, :, start : start + 256])
        contenders[codec] = partial(be.using("triton").cache_attention, q, cache)
        _check(bench, {codec: contenders[codec]}, q, *held, group=group)
        sizes[codec] = cache.nbytes
    source = k if be.emulated else k.new_ones(2**29)  # Far more than any L2 holds.
    seconds = seconds_each(bench, {**contenders, "copy": partial(source.clone().copy_, source)})
    bandwidth = 2 * source.nbytes / seconds["copy"]
    ratios = {f"{name} / bandwidth": n / seconds[name] / bandwidth for name, n in sizes.items()}
    ratios["bfloat16 / flash"] = seconds["flash"] / seconds["bfloat16"]
    return Measurement(seconds, ratios, {"bandwidth TB/s": bandwidth / 1e12})


def latent(bench: Bench, work: Workload) -> Measurement:
    """Absorbed MLA on a `LatentLayer`, beside torch's attention on the expanded keys and values."""
    from torch.nn.functional import scaled_dot_product_attention

    be, dim = bench.backend.using("triton"), work.head_dim
    q, k, _ = _inputs(bench, work)
    values, scale = dim * 8 // 9, dim**-0.5
    cache = be.create_model_cache(
        [LatentLayer(dim, values)], work.keys, batch_size=work.batch, dtype="bfloat16"
    )
    with be.cache_step(cache, work.keys) as step:
        step.store(k.reshape(1, 1, -1, dim))
    ours = partial(be.cache_attention, q, cache, scale=scale)
    _check(bench, {"triton": ours}, q, k, k[..., :values])
    # DeepSeek's heads have 192 and 128 entries. The time to expand them isn't counted.
    expanded = [q[..., : dim // 3]]
    expanded += [k[..., :n].repeat(1, work.q_heads, 1, 1) for n in (dim // 3, values // 4)]
    theirs = partial(scaled_dot_product_attention, *expanded)
    seconds = seconds_each(bench, {"triton": ours, "expanded": theirs})
    rate = {"triton TB/s": cache.nbytes / seconds["triton"] / 1e12}
    return Measurement(seconds, _speeds(seconds, "expanded"), rate)


def chosen(bench: Bench, work: Workload) -> Measurement:
    """Decode on a sixteenth of the keys, beside ours on them all. Sorting the lists is counted."""
    import torch

    be, (q, k, v) = bench.backend, _inputs(bench, work)
    cache = be.create_cache(work.batch, work.kv_heads, work.keys, work.head_dim, dtype="bfloat16")
    be.update_cache(cache, k, v)
    order = torch.rand(work.batch, 1, 1, work.keys, device=q.device).argsort()
    indices = order[..., : work.keys // 16].int().contiguous()
    dense = partial(be.using("triton").cache_attention, q, cache)
    contenders: dict[str, Work] = {"triton": partial(dense, key_indices=indices), "dense": dense}
    picked = (x[-1:].index_select(2, indices[-1].ravel()) for x in (k, v))
    _check(bench, {"triton": contenders["triton"]}, q, *picked)
    _check(bench, {"dense": dense}, q, k, v)
    seconds = seconds_each(bench, contenders)
    return Measurement(seconds, _speeds(seconds, "dense"))


_LATENT = [Workload("MLA", heads, 1, 576, 1, 4096, batch=n) for heads in (16, 128) for n in (1, 64)]
_CHOSEN = [Workload("Llama-3-8B", 32, 8, 128, 1, 32_768, batch=n) for n in (1, 32)]
_LENGTHS = 1024, 4096, 16_384
_OPTIONS = {"window": "window", "alibi": "alibi_slopes", "softcap": "softcap", "sinks": "sinks"}

SUITES = {
    "forward": Suite("bfloat16 forward", _shapes(_LENGTHS, False, True), forward),
    "decode": Suite("Paged decode, and flash on contiguous K and V", _DECODE, decode),
    "latent": Suite("Decode on a latent cache, and torch's on expanded heads", _LATENT, latent),
    "chosen": Suite("Paged decode on 2,048 chosen keys, and on all", _CHOSEN, chosen),
    "backward": Suite("bfloat16 backward", _shapes(_LENGTHS, False, True), backward),
    "fp8": Suite("FP8 forward, against our bfloat16", _shapes(_LENGTHS, False, True), fp8),
    "unfused": Suite("Causal, against unfused torch", _shapes(_LENGTHS[1:], True), unfused),
    **{
        name: Suite(
            f"Causal with {option}, against FlexAttention",
            _shapes(_LENGTHS, True),
            partial(with_option, option),
        )
        for name, option in _OPTIONS.items()
    },
    "step": host_time.suite(lambda be: nullcontext(host_time.Rig(be)), "on the device itself"),
}
