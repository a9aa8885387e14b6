"""Runs the kit's cases on our MSL kernels alone, with no self-check to step in first.

As a script: `kernel_cases.py KERNEL [--only PATTERN] [--sources FOLDER]`, with the threads backward
and under ASan, whose library must be preloaded.
"""

import argparse
import ctypes
import re
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np

import anyattn
from anyattn.backends.metal import assembly, programs
from anyattn.backends.metal.attention import fused
from anyattn.backends.metal.emulator import Emulator
from anyattn.conformance import cases
from anyattn.conformance.runner import FAILED, PASSED, Profile, outcome, runs

SANITIZED = "-Og", "-fsanitize=address,bounds,integer-divide-by-zero", "-fno-sanitize-recover=all"

# A sanitizer finds only wrong addresses, so these runs vary what an address depends on. Other cases
# differ from them in their values, or repeat them at a larger size or in another build.
_LAYOUTS = (
    r"attention/(packed|table)-(?!head|llama)",
    r"cache_attention/step-(?!.*head)",
    r"cache_attention/step-(mixed|decodes|evicted)-head-64",
    r"cache_attention/(update_cache|evict_cache|quantize_cache|after-drops|nan-in-unused)",
    r"cache_attention/(create_cache|ragged|(mask|bias|q_lengths)-for)",
)
_SIZES = (
    r"attention/(head-|no-|ragged|decode-group-|decode-on-(\d\d?\d?|2049)\[)",
    r"attention/(causal-(\d|[136]\d)\[|window-|offset-|few-queries)",
)
_OPTIONS = (
    r"attention/(pairs-|bias-and-mask-|hidden-junk-(table-)?(prefill|decode)-(mask|window))",
    r"cache_attention/shared-part-(step|many|softcap)-.*head-64",
    r"attention/(key_range|block_mask)-(prefill-|decode-|\d+-on-|by-|one-|.*-for-2\[|7x13-decode)",
    r"attention/packed-key_range",
    r"attention/key_indices-",
    r"cache_attention/int4-(int4-2x7x25|window|key_indices)",
    r"attention/(mods-(packed\[|unchosen|hidden)|max-)",
)
_GRADIENTS = (r"attention_vjp/(causal-|group-|no-|packed-|pairs-\d\[|nan-past)",)
_IN_BFLOAT16 = r"attention/(table-(mixed|decode)-5-|bias-and-mask-2x4x7x70)"
ADDRESSING = "|".join(
    [
        *(rf"/{labels}.*float32-msl" for labels in (*_LAYOUTS, *_SIZES, *_OPTIONS, *_GRADIENTS)),
        rf"/{_IN_BFLOAT16}.*bfloat16-msl",
    ]
)


class Unchecked:
    def failure(self, *args):
        return None


class Fenced(Emulator):
    """MLX rounds up and reuses its buffers, so each input gets an allocation that just fits."""

    def buffer_of(self, x):
        host = super().buffer_of(x)
        low, high = np.lib.array_utils.byte_bounds(host)
        memory = np.empty(high - low, np.uint8)
        ctypes.memmove(memory.ctypes.data, low, high - low)
        return np.ndarray(host.shape, host.dtype, memory, host.ctypes.data - low, host.strides)


def watched(watch, launcher=None):
    """Calls `watch(launch, inputs)` at each run. Without a `launcher`, nothing is computed."""

    def prepare(launch):
        run = launcher(launch) if launcher else None

        def run_watched(inputs):
            watch(launch, inputs)
            return run(inputs) if run else [mx.zeros(*x) for x in launch.outputs.values()]

        return run_watched

    return prepare


def backend(launch):
    primitives = assembly.cpu_primitives()
    kernels = fused.kernels(primitives, launch, Unchecked())
    return anyattn.GenericBackend(primitives, name="msl", kernels=kernels, emulated=True)


def results(be, kernel, only, full=False):
    """How many runs passed, and the messages of those that failed."""
    profile = Profile.of(be)
    tier = cases(full=full)
    chosen = [run for case in tier for run in runs(profile, case) if run.kernel == kernel]
    outcomes = {str(run): outcome(be, run) for run in chosen if re.search(only, str(run))}
    failures = [f"{run}: {text}" for run, (status, text) in outcomes.items() if status == FAILED]
    return sum(status == PASSED for status, _ in outcomes.values()), failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("kernel")
    parser.add_argument("--only", default=ADDRESSING)
    parser.add_argument("--sources", type=Path, default=programs.SOURCES)
    args = parser.parse_args()
    programs.SOURCES = args.sources
    be = backend(Fenced(["g++"], SANITIZED, backward=True))
    passed, failures = results(be, args.kernel, args.only)
    print(passed)
    sys.exit("\n".join(failures[:5]) or None)
