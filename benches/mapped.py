"""`ring_attention` over keys and values in files, far more than it holds at once."""

import tempfile
import time
from pathlib import Path

import numpy as np
from tqdm import tqdm

from .memory import PeakMemory
from .timing import Measurement, Setup
from .workloads import Host, Workload

_CHUNK = 2**16


def _written(path: Path, work: Workload, seed: int) -> Host:
    shape = work.batch, work.kv_heads, work.keys, work.head_dim
    x, rng = np.memmap(path, np.float16, "w+", shape=shape), np.random.default_rng(seed)
    for start in tqdm(
        range(0, work.keys, _CHUNK), f"writing {path.name}", leave=False, disable=None
    ):
        part = x[:, :, start : start + _CHUNK]
        part[...] = rng.standard_normal(part.shape, np.float32)
    return x


def _in_float64(q: Host, k: Host, v: Host) -> Host:
    """No score here is large enough to need a running maximum."""
    stacked = q.astype(np.float64).reshape(*k.shape[:2], -1, q.shape[3]) / q.shape[3] ** 0.5
    weighted, total = np.zeros_like(stacked), np.zeros((*stacked.shape[:3], 1))
    for start in tqdm(range(0, k.shape[2], _CHUNK), "checking", leave=False, disable=None):
        keys, values = (x[:, :, start : start + _CHUNK].astype(np.float64) for x in (k, v))
        weights = np.exp(stacked @ keys.mT)
        weighted += weights @ values
        total += weights.sum(3, keepdims=True)
    return np.reshape(weighted / total, q.shape)


def planted_key(bench: Setup, work: Workload) -> Measurement:
    """One key is made to match the first query, which must then return that key's value."""
    be, q, place = bench.backend, work._replace(keys=1).inputs("float16")[0], work.keys * 5 // 7
    with tempfile.TemporaryDirectory() as folder:
        k, v = (_written(Path(folder, name), work, seed) for seed, name in enumerate("kv", 1))
        first = q[0, 0, 0].astype(np.float64)
        k[0, 0, place] = first * 30 * work.head_dim**0.5 / (first @ first)  # A score of 30.
        queries, memory = be.asarray(q), PeakMemory()
        start = time.perf_counter()
        out, mebibytes = memory.during(lambda: be.to_numpy(be.ring_attention(queries, k, v)))
        seconds = time.perf_counter() - start
        right = _in_float64(q, k, v)
        # Each query is held to its own size: a mean of millions of values is tiny.
        error = (np.abs(out - right).max(3) / np.abs(right).max(3)).max()
        if not error <= 1e-2 or not np.allclose(out[0, 0, 0], v[0, 0, place], atol=1e-2):
            raise AssertionError(f"anyattn is off by {error:.3g}, or missed the planted key")
    return Measurement(
        {"anyattn": seconds}, {}, {"MiB allocated": mebibytes, "error": float(error)}
    )
