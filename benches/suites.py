"""What is measured. A suite turns each of its workloads into times, and ratios of them."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from . import (
    derivatives,
    latent,
    mapped,
    mods,
    ops,
    peers,
    recurrent,
    serving,
    small_calls,
    steps,
    training,
    workloads,
)
from .peers import Prepared
from .timing import Measurement, Setup, race
from .workloads import Answer, Host, Workload


class Bench(Setup):
    def prefill(self, work: Workload) -> Measurement:
        return self._beside_peers(work, work.inputs(), {})

    def decode(self, work: Workload) -> Measurement:
        inputs = work.inputs()
        with ThreadPoolExecutor(self.threads) as pool:
            readers = peers.readers(inputs[1], inputs[2], pool, self.threads)
            seconds, ratios, _ = self._beside_peers(work, inputs, readers)
        seconds["reading"] = min(seconds.pop(name) for name in readers)
        ratios["of reading rate"] = seconds["reading"] / seconds["anyattn"]
        return Measurement(seconds, ratios)

    def bfloat16(self, work: Workload) -> Measurement:
        halves = work.inputs("bfloat16")
        ours = {"bfloat16": self._ours(halves), "float32": self._ours(work.inputs())}
        with ThreadPoolExecutor(self.threads) as pool:
            readers = peers.readers(halves[1], halves[2], pool, self.threads)
            seconds = race(ours | readers, self.rounds)
        seconds["reading"] = min(seconds.pop(name) for name in readers)
        speed, share = (seconds[name] / seconds["bfloat16"] for name in ("float32", "reading"))
        return Measurement(seconds, {"speed": speed, "of reading rate": share})

    def bfloat16_prefill(self, work: Workload) -> Measurement:
        wide = {"float32": self._ours(work.inputs(), causal=work.causal)}
        seconds, ratios, _ = self._beside_peers(work, work.inputs("bfloat16"), wide)
        return Measurement(
            seconds, {**ratios, "over float32": seconds["float32"] / seconds["anyattn"]}
        )

    def unfused(self, work: Workload) -> Measurement:
        inputs = work.inputs()
        unfused = peers.unfused_causal_attention(*inputs)
        Answer(*inputs, causal=True).check("unfused NumPy", unfused())
        return self._pair({"anyattn": self._ours(inputs, causal=True), "NumPy": unfused})

    def window(self, work: Workload) -> Measurement:
        inputs = work.inputs()
        windowed = self._ours(inputs, causal=True, window=(511, 0))
        return self._pair({"window 512": windowed, "causal": self._ours(inputs, causal=True)})

    def paged(self, work: Workload) -> Measurement:
        be, inputs = self.backend, work.inputs()
        q, k, v = map(be.asarray, inputs)
        cache = be.create_cache(work.batch, work.kv_heads, work.keys, work.head_dim)
        for start in range(0, work.keys, 100):  # The pool grows as it would in use.
            be.update_cache(cache, *(be.slice(x, 2, start, start + 100) for x in (k, v)))
        paged = self._checked(lambda: be.cache_attention(q, cache), Answer(*inputs, causal=True))
        return self._pair({"paged": paged, "contiguous": self._ours(inputs, causal=True)})

    def quantized(self, work: Workload) -> Measurement:
        be, inputs = self.backend, work.inputs("bfloat16")
        q, k, v = map(be.asarray, inputs)
        shape = work.batch, work.kv_heads, work.keys, work.head_dim
        contenders, sizes = {}, {}
        for codec in ("bfloat16", "int8", "int4", "fp8"):
            cache = be.create_cache(*shape, dtype="bfloat16")
            be.update_cache(cache, k, v)
            if codec != "bfloat16":
                be.quantize_cache(cache, codec)
            held = map(be.to_numpy, be.get_cache(cache))
            contenders[codec] = self._checked(
                partial(be.cache_attention, q, cache), Answer(inputs[0], *held)
            )
            sizes[codec] = cache.nbytes
        seconds = race(contenders, self.rounds)
        ratios = {f"{name} speed": seconds["bfloat16"] / seconds[name] for name in [*sizes][1:]}
        ratios |= {f"{name} bytes": sizes[name] / sizes["bfloat16"] for name in ("int8", "int4")}
        return Measurement(seconds, ratios)

    def append(self, work: Workload) -> Measurement:
        """The mean over enough appends to double the cache, so that the pool's growth counts."""
        be = self.backend
        _, k, v = map(be.asarray, work._replace(keys=1).inputs())

        def seconds_each(held: int) -> float:
            cache = be.create_cache(work.batch, work.kv_heads, 2 * held, work.head_dim)
            be.update_cache(cache, *(be.expand(x, (-1, -1, held, -1)) for x in (k, v)))
            start = time.perf_counter()
            for _ in range(held):
                be.update_cache(cache, k, v)
            elapsed = time.perf_counter() - start
            stored = be.to_numpy(be.get_cache(cache)[1])
            if stored.shape[2] != 2 * held or (stored != be.to_numpy(v)).any():
                raise AssertionError("the cache doesn't hold what was appended")
            return elapsed / held

        short = float(np.median([seconds_each(1000) for _ in range(5 * self.rounds)]))
        long = seconds_each(work.keys)
        return Measurement({"1000 held": short, f"{work.keys} held": long}, {"cost": long / short})

    def _checked(self, attend: Prepared, answer: Answer) -> Prepared:
        answer.check("anyattn", self.backend.to_numpy(attend()))
        return lambda: self.backend.synchronize(attend())

    def _ours(self, inputs: list[Host], **options: Any) -> Prepared:
        be = self.backend
        q, k, v = map(be.asarray, inputs)
        return self._checked(lambda: be.attention(q, k, v, **options), Answer(*inputs, **options))

    def _pair(self, contenders: dict[str, Prepared]) -> Measurement:
        seconds = race(contenders, self.rounds)
        first, second = seconds.values()
        return Measurement(seconds, {"speed": second / first})

    def _beside_peers(
        self, work: Workload, inputs: list[Host], others: dict[str, Prepared]
    ) -> Measurement:
        q, k, v = inputs
        answer = Answer(q, k, v, causal=work.causal)
        rivals = {
            name: attend
            for name, peer in peers.installed(q.dtype.name).items()
            if (attend := peer(q, k, v, work.causal, self.threads))
        }
        for name, attend in rivals.items():
            answer.check(name, peers.as_floats(attend()))
        ours = self._ours(inputs, causal=work.causal)
        seconds = race({"anyattn": ours, **rivals, **others}, self.rounds)
        best = min((seconds[name] for name in rivals), default=None)
        return Measurement(seconds, {} if best is None else {"speed": best / seconds["anyattn"]})


class Suite(NamedTuple):
    title: str
    workloads: Sequence[Any]
    measure: Callable[[Bench, Any], Measurement]
    by_default: bool = True

    @property
    def takes_shapes(self) -> bool:
        """Whether its workloads are shapes of attention, which a user can replace."""
        return isinstance(self.workloads[0], Workload)


SUITES = {
    "prefill": Suite("float32 prefill, against the faster peer", workloads.PREFILL, Bench.prefill),
    "decode": Suite("float32 GQA decode, against the faster peer", workloads.DECODE, Bench.decode),
    "bfloat16": Suite("bfloat16 decode, against float32", workloads.DECODE, Bench.bfloat16),
    "bfloat16_prefill": Suite(
        "bfloat16 prefill, against the faster peer", workloads.PREFILL, Bench.bfloat16_prefill
    ),
    "bfloat16_backward": Suite(
        "bfloat16 forward and backward, against float32", workloads.PREFILL, derivatives.bfloat16
    ),
    "unfused": Suite("Causal prefill, against unfused NumPy", workloads.UNFUSED, Bench.unfused),
    "window": Suite("A window of 512, against causal", workloads.WINDOWED, Bench.window),
    "paged": Suite("The paged cache, against contiguous K and V", workloads.PAGED, Bench.paged),
    "packed": Suite(
        "Packed causal sequences, against the fastest other way", workloads.PACKED, serving.packed
    ),
    "block_table": Suite(
        "Decode through a block table, against contiguous K and V",
        workloads.BLOCK_TABLE,
        serving.block_table,
    ),
    "latent": Suite(
        "A layer's decode on latents, against expanding them for sdpa",
        latent.LATENT,
        latent.absorbed,
    ),
    "chosen": Suite("Decode on one key in 16, against all", latent.CHOSEN, latent.chosen),
    "quantized": Suite(
        "Decode on quantised caches, against bfloat16", workloads.QUANTIZED, Bench.quantized
    ),
    "tiny": Suite("A tiny call, against the faster peer", workloads.TINY, Bench.prefill),
    "calls": Suite(
        "Tiny calls' time over torch's eager ones", workloads.TINY, small_calls.beside_torch
    ),
    "ops": Suite("Layers and arithmetic, against torch", ops.WORKLOADS, ops.beside_torch),
    "steps": Suite(
        "A decode step's bookkeeping, for 30 layers", steps.WORKLOADS, steps.bookkeeping
    ),
    "append": Suite(
        "Appending one token", [Workload("SmolLM2-135M", 9, 3, 64, 1, 100_000)], Bench.append
    ),
    "backward": Suite("float32 forward and backward", workloads.PREFILL, derivatives.backward),
    "jvp": Suite("float32 jvp, against torch's math kernel", workloads.TANGENTS, derivatives.jvp),
    "block_mask": Suite("Blocks of 128, one in eight kept", training.SPARSE, training.block_mask),
    "documents": Suite("Documents by key_range", training.DOCUMENTS, training.documents),
    "dropout": Suite(
        "Dropout of 0.1, forward and backward", training.WITH_DROPOUT, training.dropout
    ),
    "bias": Suite(
        "A learned bias, forward and backward", training.WITH_BIAS, training.learned_bias
    ),
    "score_mod": Suite("A score_mod, against compiled FlexAttention", mods.RELATIVE, mods.relative),
    "mask_mod": Suite("A BlockMask, against compiled FlexAttention", mods.SPARSE, mods.sparse),
    "memory": Suite("Extra memory, forward and backward", training.LONG, training.memory),
    "delta_rule": Suite("The gated delta rule", recurrent.WORKLOADS, recurrent.delta_rule),
    # It writes 4 GiB of temporary files.
    "mapped": Suite("ring_attention", workloads.MAPPED, mapped.planted_key, by_default=False),
}
