"""The attention shapes of real models, and inputs and right answers for them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..backend_api.dtypes import numpy_dtype
from ..conformance.oracle import Oracle

Host = NDArray[Any]


class Workload(NamedTuple):
    model: str
    q_heads: int
    kv_heads: int
    head_dim: int
    queries: int
    keys: int
    causal: bool = False
    batch: int = 1
    lengths: tuple[tuple[int, int], ...] = ()
    """Each sequence's queries and keys, where they differ. `queries` and `keys` are the first's."""

    def __str__(self) -> str:
        tokens = str(self.keys) if self.queries == self.keys else f"{self.queries} on {self.keys}"
        if self.lengths:
            tokens += f" beside {len(self.lengths) - 1} of {self.lengths[-1][0]}"
        batch = f"batch {self.batch}, " if self.batch > 1 else ""
        heads = f"{self.q_heads}/{self.kv_heads}x{self.head_dim}"
        return f"{self.model} {heads}, {batch}{tokens}{', causal' if self.causal else ''}"

    def inputs(self, dtype: str = "float32", seed: int = 0) -> list[Host]:
        rng = np.random.default_rng(seed)
        q_shape = self.batch, self.q_heads, self.queries, self.head_dim
        kv_shape = self.batch, self.kv_heads, self.keys, self.head_dim
        shapes = q_shape, kv_shape, kv_shape
        drawn = (rng.standard_normal(shape, np.float32) for shape in shapes)
        # A needless copy would leave spare heap, in which a later allocation wouldn't show.
        return [x.astype(numpy_dtype(dtype), copy=False) for x in drawn]


PREFILL = (
    Workload("BERT-base", 12, 12, 64, 512, 512, batch=4),
    Workload("ViT-L/14", 16, 16, 64, 577, 577),
    Workload("ViT-H/14", 16, 16, 80, 577, 577),
    Workload("GPT-2", 12, 12, 64, 1024, 1024, causal=True),
    Workload("Whisper-small", 12, 12, 64, 1500, 1500),
    Workload("Llama-3.2-1B", 32, 8, 64, 2048, 2048, causal=True),
    Workload("SmolLM2-135M", 9, 3, 64, 8192, 8192, causal=True),
    Workload("Phi-2", 32, 32, 80, 777, 777, causal=True),
    Workload("SAM ViT-H", 16, 16, 80, 4096, 4096),
    Workload("Llama-2-7B", 32, 32, 128, 512, 512, causal=True),
    Workload("FLUX.1", 24, 24, 128, 1280, 1280),
    Workload("Llama-3-8B", 32, 8, 128, 3001, 3001, causal=True),
    Workload("Qwen2.5-1.5B", 12, 2, 128, 4096, 4096, causal=True),
)
DECODE = (
    Workload("SmolLM2-135M", 9, 3, 64, 1, 8192),
    Workload("Llama-3.2-1B", 32, 8, 64, 1, 16001),
    Workload("Llama-3-8B", 32, 8, 128, 1, 4096),
    Workload("Llama-3-8B", 32, 8, 128, 1, 32768),
    Workload("Qwen2.5-7B", 28, 4, 128, 1, 20011),
    Workload("Qwen3-32B", 64, 8, 128, 1, 8192),
)
QUANTIZED = (
    Workload("Llama-3.2-1B", 32, 8, 64, 1, 32768),
    Workload("Llama-3-8B", 32, 8, 128, 1, 32768),
    Workload("Qwen3-32B", 64, 8, 128, 1, 32768),
)
UNFUSED = (
    Workload("Llama-3.2-1B", 32, 8, 64, 2048, 2048, causal=True),
    Workload("Qwen2.5-1.5B", 12, 2, 128, 2048, 2048, causal=True),
)
TANGENTS = (*UNFUSED, Workload("Whisper-small", 12, 12, 64, 2048, 2048))
MAPPED = (Workload("float16 in files", 1, 1, 64, 16, 2**24),)
WINDOWED = (
    Workload("SmolLM2-135M", 9, 3, 64, 8192, 8192, causal=True),
    Workload("Qwen2.5-1.5B", 12, 2, 128, 8192, 8192, causal=True),
)
PAGED = (*DECODE, Workload("Llama-3.2-1B", 32, 8, 64, 2048, 2048, causal=True))
_DECODES = tuple((1, keys) for keys in range(100, 2000, 62))  # 31 requests, each at its own length
PACKED = tuple(
    work
    for model in (("SmolLM2-135M", 9, 3, 64), ("Qwen2.5-1.5B", 12, 2, 128))
    for work in (
        Workload(*model, 1024, 1024, lengths=((1024, 1024), *((16, 16),) * 63)),
        Workload(*model, 24, 24, batch=256),
        Workload(*model, 512, 1536, lengths=((512, 1536), *_DECODES)),
    )
)
BLOCK_TABLE = (
    Workload("SmolLM2-135M", 9, 3, 64, 1, 2000, batch=32),
    Workload("Llama-3.2-1B", 32, 8, 64, 1, 16001),
    Workload("Llama-3-8B", 32, 8, 128, 1, 16384),
    Workload("Qwen2.5-7B", 28, 4, 128, 1, 3000, batch=8),
)
TINY = (Workload("one head", 1, 1, 64, 1, 16), Workload("GPT-2", 12, 12, 64, 1, 16))


class Answer:
    """The float64 result for a sample of the queries; all would take too long."""

    def __init__(self, q: Host, k: Host, v: Host, **options: Any) -> None:
        queries, group = q.shape[2], q.shape[1] // k.shape[1]
        self._sampled = np.unique(np.linspace(0, queries - 1, 5).astype(int))
        self._values = np.empty((*q.shape[:2], len(self._sampled), v.shape[3]))
        self._tolerance = 1e-4 if q.itemsize >= 4 else 1e-2
        for head in range(k.shape[1]):
            heads, kv = slice(head * group, (head + 1) * group), np.s_[:, head : head + 1]
            for n, i in enumerate(self._sampled):
                self._values[:, heads, n : n + 1] = Oracle().attention(
                    q[:, heads, i : i + 1],
                    k[kv],
                    v[kv],
                    q_offset=k.shape[2] - queries + i,
                    **options,
                )

    def check(self, who: str, out: Host) -> None:
        error = np.abs(out[:, :, self._sampled].astype(np.float64) - self._values).max()
        if not error <= self._tolerance * np.abs(self._values).max():
            raise AssertionError(f"{who} is off by {error:.3g}, so its time would mean nothing")
