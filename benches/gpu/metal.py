"""The metal backend beside `mx.fast.scaled_dot_product_attention`, in float16."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

from ...backend_api import ArgumentError, Backend
from ...backend_api.layers import LatentLayer
from .. import workloads
from ..suites import Bench, Suite
from ..timing import Measurement, race
from ..workloads import Answer, Workload
from . import backward, host_time

PACKAGES = ("mlx",)

Attend = Callable[[], Any]

_DECODES_AT_ONCE = 16  # Waiting for the GPU takes longer than one decode step does.
_MOST_EMULATED_SCORES = 2**20
_SOFTCAP = 50.0

AT_4K = (
    Workload("Llama-3.2-1B", 32, 8, 64, 4096, 4096, causal=True),
    Workload("Mistral-7B", 32, 8, 128, 4096, 4096, causal=True),
    Workload("Gemma-2-2B", 8, 4, 256, 4096, 4096, causal=True),
)


class _Contest:
    """One workload's arrays, and a race of contenders that have first been checked on them."""

    def __init__(self, bench: Bench, work: Workload) -> None:
        import mlx.core as mx

        _refuse_if_endless(bench, work)
        self.mx, self.be, self.work, self._rounds = mx, bench.backend, work, bench.rounds
        self._inputs = work.inputs("float16")
        self.arrays = [self.be.asarray(x) for x in self._inputs]
        self.scale = work.head_dim**-0.5

    def distances(self) -> Any:
        """`[L, S]`: how far each key lies behind each query."""
        keys = self.mx.arange(self.work.keys)
        return keys[self.work.keys - self.work.queries :, None] - keys

    def sdpa(self, **options: Any) -> Attend:
        self.mx.eval(options)  # A model would build its mask once, for all layers.
        attention = self.mx.fast.scaled_dot_product_attention
        return partial(attention, *self.arrays, scale=self.scale, **options)

    def race(self, others: dict[str, Attend], **options: Any) -> Measurement:
        """Ratios are against "MLX", one of `others`. `options` hold host arrays."""
        be, options = self.be, {"causal": self.work.causal, **options}
        on_device = {
            name: be.asarray(x) if isinstance(x, np.ndarray) else x for name, x in options.items()
        }
        ours = be.using("msl-decode" if self.work.queries == 1 else "msl-prefill")
        contenders: dict[str, Attend] = {
            "anyattn": partial(be.attention, *self.arrays, **on_device),
            "our MSL": partial(ours.attention, *self.arrays, **on_device),
            **others,
        }
        self._check({name: be.to_numpy(attend()) for name, attend in contenders.items()}, options)
        return self.timed(contenders)

    def timed(self, contenders: dict[str, Attend]) -> Measurement:
        calls = _DECODES_AT_ONCE if self.work.queries == 1 else 1

        def run(attend: Attend) -> None:
            self.mx.eval([attend() for _ in range(calls)])

        times = race({name: partial(run, each) for name, each in contenders.items()}, self._rounds)
        ratios = {f"{name} speed": times["MLX"] / times[name] for name in times if name != "MLX"}
        return Measurement({name: seconds / calls for name, seconds in times.items()}, ratios)

    def _check(self, results: dict[str, Any], options: dict[str, Any]) -> None:
        """A KV head at a time, since each has its own slopes."""
        (q, k, v), group = self._inputs, self.work.q_heads // self.work.kv_heads
        for head in range(self.work.kv_heads):
            heads, kv = slice(head * group, (head + 1) * group), slice(head, head + 1)
            own = {name: x[heads] if name == "alibi_slopes" else x for name, x in options.items()}
            answer = Answer(q[:, heads], k[:, kv], v[:, kv], **own)
            for name, out in results.items():
                answer.check(name, out[:, heads])


def _refuse_if_endless(bench: Bench, work: Workload) -> None:
    scores = math.prod((work.batch, work.q_heads, work.queries, work.keys))
    if bench.backend.emulated and scores > _MOST_EMULATED_SCORES:
        raise ArgumentError(
            f"backend is {bench.backend.name}, on which {work} would take long and tell nothing; "
            "run these suites on a Mac, with --backend metal"
        )


def prefill(bench: Bench, work: Workload) -> Measurement:
    contest = _Contest(bench, work)
    return contest.race({"MLX": contest.sdpa(mask="causal" if work.causal else None)})


def decode(bench: Bench, work: Workload) -> Measurement:
    contest, be = _Contest(bench, work), bench.backend
    q, k, v = contest.arrays
    cache = be.create_cache(work.batch, work.kv_heads, work.keys, work.head_dim, dtype=k.dtype)
    be.update_cache(cache, k, v)
    return contest.race({"paged": partial(be.cache_attention, q, cache), "MLX": contest.sdpa()})


def gradients(bench: Bench, work: Workload) -> Measurement:
    """MLX keeps no lse, so its time includes the scores and weights, but not the output."""
    import mlx.core as mx

    _refuse_if_endless(bench, work)
    options = {"scale": work.head_dim**-0.5, "mask": "causal" if work.causal else None}
    attend = partial(mx.fast.scaled_dot_product_attention, **options)

    def by_mlx(q: Any, k: Any, v: Any, d_out: Any) -> Attend:
        return lambda: mx.vjp(attend, [q, k, v], [d_out])[1]

    return backward.measure("msl-vjp", "float16", {"MLX": by_mlx}, bench, work)


def window(bench: Bench, work: Workload) -> Measurement:
    contest, size = _Contest(bench, work), work.keys // 8
    distances = contest.distances()
    peers = {
        "MLX": contest.sdpa(mask=(distances >= 0) & (distances < size)),
        "MLX window_size": contest.sdpa(mask="causal", window_size=size),
    }
    return contest.race(peers, window=(size - 1, 0))


def alibi(bench: Bench, work: Workload) -> Measurement:
    contest = _Contest(bench, work)
    mx, distances = contest.mx, contest.distances()
    slopes = np.exp2(-8 * np.arange(1, work.q_heads + 1, dtype=np.float32) / work.q_heads)
    bias = mx.where(distances >= 0, mx.array(-slopes[:, None, None]) * distances, -math.inf)
    return contest.race({"MLX": contest.sdpa(mask=bias.astype(mx.float16))}, alibi_slopes=slopes)


def softcap(bench: Bench, work: Workload) -> Measurement:
    """MLX's attention has no softcap, so the peer is a compiled graph of its ops."""
    contest = _Contest(bench, work)
    mx, visible = contest.mx, contest.distances() >= 0

    def unfused(q: Any, k: Any, v: Any) -> Any:
        grouped = mx.unflatten(q * contest.scale, 1, (work.kv_heads, -1))
        scores = mx.tanh(grouped @ k[:, :, None].swapaxes(-1, -2) / _SOFTCAP) * _SOFTCAP
        weights = mx.softmax(mx.where(visible, scores, -math.inf), -1, precise=True)
        return mx.flatten(weights @ v[:, :, None], 1, 2)

    mx.eval(visible)
    return contest.race({"MLX": partial(mx.compile(unfused), *contest.arrays)}, softcap=_SOFTCAP)


def latent(bench: Bench, work: Workload) -> Measurement:
    """MLX has no fused kernel for absorbed MLA, so the peer is a compiled graph of its ops."""
    contest, be = _Contest(bench, work), bench.backend
    (q, k, _), mx, value_dim = contest.arrays, contest.mx, work.head_dim * 8 // 9
    cache = be.create_model_cache([LatentLayer(work.head_dim, value_dim)], work.keys, dtype=k.dtype)
    with be.cache_step(cache, work.keys) as step:
        step.store(k)

    def unfused(q: Any, k: Any) -> Any:
        scores = (q * contest.scale).swapaxes(1, 2) @ k.swapaxes(2, 3)
        return (mx.softmax(scores, -1, precise=True) @ k[..., :value_dim]).swapaxes(1, 2)

    contenders: dict[str, Attend] = {
        "anyattn": partial(be.cache_attention, q, cache, scale=contest.scale),
        "MLX": partial(mx.compile(unfused), q, k),
    }
    host_q, host_k = be.to_numpy(q), be.to_numpy(k)
    for name, attend in contenders.items():
        Answer(host_q, host_k, host_k[..., :value_dim]).check(name, be.to_numpy(attend()))
    return contest.timed(contenders)


def chosen(bench: Bench, work: Workload) -> Measurement:
    """A sixteenth of the keys, against MLX's attention on all of them."""
    contest, be = _Contest(bench, work), bench.backend
    indices = np.random.default_rng(0).permutation(work.keys)[: work.keys // 16]
    q, k, v = map(be.to_numpy, contest.arrays)
    ours = partial(be.attention, *contest.arrays, key_indices=be.asarray(indices[None], "int32"))
    Answer(q, k[:, :, indices], v[:, :, indices]).check("anyattn", be.to_numpy(ours()))
    return contest.timed({"anyattn": ours, "MLX": contest.sdpa()})


@contextmanager
def _rig(be: Backend[Any]) -> Iterator[host_time.Rig]:
    """A Mac is timed as it is. Under emulation, no kernel is launched and no graph computed."""
    import mlx.core as mx

    if not be.emulated:
        yield host_time.Rig(be)
        return

    def prepare(emulator: object, launch: Any) -> Callable[[Any], Any]:
        outputs = [mx.zeros(*output) for output in launch.outputs.values()]
        return lambda inputs: outputs

    def skip(*arguments: object) -> None:
        pass

    work = host_time.WORKLOADS[0]._replace(queries=64, keys=64)
    q, k, v = (be.asarray(x) for x in work.inputs("bfloat16"))
    cache = be.create_cache(1, work.kv_heads, work.keys, work.head_dim, dtype="bfloat16")
    with be.cache_step(cache, work.keys) as step:  # A mock would fail the prompt's self-check.
        step.attention(q, k, v)
    with (
        mock.patch("anyattn.backends.metal.emulator.Emulator.__call__", prepare),
        mock.patch.multiple(mx, eval=skip, async_eval=skip, synchronize=skip),
    ):
        yield host_time.Rig(be)


SUITES = {
    "prefill": Suite("float16 prefill, against MLX's attention", workloads.PREFILL, prefill),
    "decode": Suite("float16 GQA decode, against MLX's attention", workloads.DECODE, decode),
    "backward": Suite(
        "The float16 backward pass, against MLX's and the fallback", workloads.UNFUSED, gradients
    ),
    "window": Suite("A window of 512, against MLX's attention with a mask", AT_4K, window),
    "alibi": Suite("ALiBi, against MLX's attention with a bias", AT_4K, alibi),
    "softcap": Suite("Softcap, against MLX's ops under mx.compile", AT_4K, softcap),
    "latent": Suite(
        "Decode on MLA's latents, against MLX's ops under mx.compile",
        [Workload("DeepSeek", heads, 1, 576, 1, 4096) for heads in (16, 128)],
        latent,
    ),
    "chosen": Suite(
        "Decode on 2,048 chosen keys, against MLX's attention on all",
        [Workload("Llama-3-8B", 32, 8, 128, 1, 32_768)],
        chosen,
    ),
    "quantized": Suite(
        "Decode on 8-bit caches, against bfloat16", workloads.QUANTIZED, Bench.quantized
    ),
    "append": Suite(
        "Appending one token", [Workload("SmolLM2-135M", 9, 3, 64, 1, 32_768)], Bench.append
    ),
    "step": host_time.suite(_rig, "with launches mocked if emulated"),
}
