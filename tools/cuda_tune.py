"""Times other tiles for the Hopper tables of backends/cuda/attention/tuning.py, fastest first.

It checks no result. Put the winners in the tables, and then run `make gpu-check`.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from gpu_check import stage

_FORWARD = [
    (128, 128, 8, 3), (128, 128, 8, 2), (128, 64, 8, 3), (128, 64, 8, 3, 128), (128, 64, 4, 2),
    (128, 64, 4, 3), (64, 128, 4, 2), (64, 64, 4, 3),
]  # fmt: skip
CANDIDATES: dict[str, list[tuple[Any, ...]]] = {
    "hopper lean": [*_FORWARD, (128, 128, 8, 3, None, True), (128, 64, 8, 3, None, True)],
    "hopper forward": _FORWARD,
    "hopper fp8": _FORWARD,
    "hopper dq": [(128, 64, 8, 3), (128, 32, 8, 3), (64, 64, 4, 2), (64, 64, 4, 3)],
    "hopper dkv": [(64, 128, 8, 3), (32, 128, 8, 3), (64, 64, 4, 2), (64, 64, 4, 3)],
    "hopper packed dq": [(128, 64, 8, 3), (128, 32, 8, 3), (64, 64, 4, 3), (64, 32, 4, 3)],
    "hopper packed dkv": [(64, 128, 8, 3), (32, 128, 8, 3), (64, 64, 4, 3), (32, 64, 4, 3)],
    "decode": [(16, 64, 4, 3), (16, 64, 4, 2), (16, 64, 2, 3), (16, 32, 2, 3), (16, 128, 4, 3)],
}


def workload(be: Any, table: str, dim: int, tokens: int) -> Callable[[], Any]:
    """A causal call whose tiles come from `table`."""
    import torch

    scale = tokens // 1024
    batch, heads = (32 * scale, 8) if table == "decode" else (scale, 2048 // dim)
    shape = (batch, heads, tokens, dim) if scale else (1, 1, tokens, dim)
    q, k, v = torch.randn(3, *shape, dtype=torch.bfloat16, device=be.full((), 0).device)
    if table == "decode":
        cache = be.create_cache(*shape, dtype="bfloat16")
        be.update_cache(cache, k, v)
        return partial(be.cache_attention, q[:, :, :1].repeat(1, 4, 1, 1), cache)
    if table.endswith(("dq", "dkv")):
        options: dict[str, Any] = {"causal": True}
        if "packed" in table:
            q, k, v = (x.transpose(1, 2).flatten(0, 1).transpose(0, 1)[None] for x in (q, k, v))
            options["cu_seqlens_q"] = list(range(0, q.shape[2] + 1, tokens))
        out, lse = be.attention(q, k, v, return_lse=True, **options)
        return partial(be.attention_vjp, q, k, v, out, lse, q, **options)
    attend = be.flash_attention_fp8 if table == "hopper fp8" else be.attention
    return partial(attend, q, k, v, causal=True, softcap=50 if table == "hopper forward" else None)


def tune(backend: str, tables: list[str], tokens: int) -> None:
    import anyattn
    from anyattn.backends.cuda.attention import tuning
    from anyattn.benches.gpu.cuda import seconds_each
    from anyattn.benches.suites import Bench

    be = anyattn.get_backend(backend).using("triton")
    for table in tables:
        for dim in (64, 128):
            current = tuning.TABLES[table][dim]
            times = {}
            for tiles in [*(tuning.Tiles(*each) for each in CANDIDATES[table]), current]:
                tuning.TABLES[table][dim] = tiles
                tuning.forget_choices()
                # A backend's bound kernels keep their tiles, so each choice gets a new view.
                work = workload(be := be.using("triton"), table, dim, tokens)
                times[tiles] = seconds_each(Bench(be, 1, 2), {"tiles": work})["tiles"]
                if tuning.shrunk:  # The time is that of other tiles.
                    print(f"  {tiles} doesn't fit this card, which ran {tuning.shrunk[-1]}")
            print(f"{table}, head size {dim}")
            for tiles in sorted(times, key=times.__getitem__):
                speed = times[current] / times[tiles]
                print(f"  {times[tiles] * 1e3:8.3f} ms  {speed:.2f}x  {tiles}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", action="append", choices=CANDIDATES, help="by default, all")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--backend", default="cuda")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        stage(Path(folder))
        sys.path.insert(0, folder)
        tune(options.backend, options.table or list(CANDIDATES), options.tokens)
