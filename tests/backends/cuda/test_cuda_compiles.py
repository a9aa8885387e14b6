"""The kernels compile for real GPUs, into the instructions that make them fast. None is run."""

import json
import re
import subprocess

import pytest
import triton
from helpers import ROOT, python

from anyattn.backends.cuda.device import CPP_SOURCE
from anyattn.backends.cuda.emulator import CARDS

TMA_AND_WGMMA, PIPELINED_MMA = {"UTMALDG", "HGMMA"}, {"LDGSTS", "HMMA"}
CALLS = {
    "sm_90": {
        "forward-64": TMA_AND_WGMMA,
        "forward-128": TMA_AND_WGMMA,
        "forward-128-softcap-alibi_slopes-sinks-bias": TMA_AND_WGMMA | {"MUFU.TANH"},
        "forward-128-key_range-block_mask-dropout_p": TMA_AND_WGMMA,
        "forward-64-mods-max": TMA_AND_WGMMA,
        "fp8-128": {"UTMALDG", "QGMMA"},
        "decode-128": PIPELINED_MMA,
        "backward-128": TMA_AND_WGMMA,
        "latent-16": PIPELINED_MMA,
        "latent-128-key_indices": PIPELINED_MMA,
        "jvp-64": {"LDGSTS", "HGMMA"},
        "forward-72-packed-table": {"LDGSTS"},
        "delta-128": set(),
        "conv-128": set(),
    },
    "sm_80": {
        "forward-128": PIPELINED_MMA,
        "decode-128-fp8": PIPELINED_MMA,
        "backward-64": PIPELINED_MMA,
        "backward-64-packed": PIPELINED_MMA,
    },
    "sm_89": {"forward-256": PIPELINED_MMA},  # The first tiles tried are too large for it.
    "sm_100": {"forward-128": {"UTMALDG", "UTCHMMA"}},
    "sm_120": {"forward-128": {"UTMALDG", "HMMA"}},
}
SPILLS = {
    ("sm_90", "forward-64"): 120,
    ("sm_90", "forward-64-mods-max"): 264,
    ("sm_90", "forward-128-softcap-alibi_slopes-sinks-bias"): 24,
    ("sm_90", "forward-128-key_range-block_mask-dropout_p"): 128,
    ("sm_90", "backward-128"): 216,
    ("sm_90", "latent-128-key_indices"): 32,
    ("sm_90", "forward-72-packed-table"): 32,
    ("sm_80", "forward-128"): 120,
    ("sm_80", "decode-128-fp8"): 40,
    ("sm_89", "forward-256"): 8,
    ("sm_120", "forward-128"): 32,
}
"""These are at the limit of registers, and park so many bytes outside their main loops."""
MAIN_KERNELS = "forward", "backward_rows", "backward_keys", "jvp", "delta_rule", "causal_conv"
OLDEST_TRITON = ROOT / ".venv" / "oldest-triton"
ON_OLDEST_TRITON = (
    *("sm_100", "forward-128", "backward-64", "jvp-64-key_range"),
    *("sm_90", "forward-64", "fp8-64", "mend-64", "decode-64-int8-centers-softcap-alibi_slopes"),
    *("sm_80", "latent-16-key_indices", "forward-16-float32-mask-dropout_p", "delta-64", "conv-64"),
    *("backward-16-mods", "decode-16-int4"),
)
"""Every kernel at least once, and most options."""


def compiled(words, **environment):
    printed = python(ROOT / "tests/backends/cuda/offline.py", *words, **environment).stdout
    return [json.loads(line) for line in printed.splitlines()]


def test_the_oldest_triton_that_we_allow_compiles_every_kernel(tmp_path):
    (oldest,) = {*re.findall(r"triton>=([\d.]+)", (ROOT / "pyproject.toml").read_text())}
    kernels = compiled(ON_OLDEST_TRITON, PYTHONPATH=OLDEST_TRITON, TRITON_CACHE_DIR=tmp_path)
    assert all(each["triton"].startswith(f"{oldest}.") for each in kernels)
    assert {each["kernel"] for each in kernels} >= {*MAIN_KERNELS, "mend", "merge_splits"}


def test_triton_kernels_use_the_tensor_cores_and_fit_the_card(tmp_path):
    words = [word for card, calls in CALLS.items() for word in (card, *calls)]
    kernels = compiled(words, TRITON_CACHE_DIR=tmp_path)
    main = [each for each in kernels if each["kernel"] in MAIN_KERNELS]
    calls = [call for each in CALLS.values() for call in each]
    assert len(main) == sum(2 if re.search("backward|packed", call) else 1 for call in calls)
    for each in main:
        assert CALLS[each["card"]][each["call"]] <= set(each["instructions"]), each
    for each in kernels:
        assert each["shared"] <= CARDS[each["card"]].shared_bytes, each
        assert each["spilled"] <= SPILLS.get((each["card"], each["call"]), 0), each
        assert each["loop_spills"] == 0, each
    (plain,) = [x for x in main if (x["card"], x["call"]) == ("sm_90", "forward-128")]
    exponentials = plain["loop"]["MUFU"]
    assert plain["overlapped"] == plain["loop"]["FFMA"] == exponentials, plain


@pytest.mark.parametrize("card", ["sm_80", "sm_90"])
def test_nvrtc_compiles_the_cpp_kernels_with_no_local_memory(card, tmp_path):
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(CPP_SOURCE.read_text(), CPP_SOURCE.name, [], [])
    try:
        nvrtc.compileProgram(program, ["--std=c++17", "-ftz=true", f"-arch={card}"])
    finally:
        assert not nvrtc.getProgramLog(program)
    (tmp_path / "cubin").write_bytes(nvrtc.getCUBIN(program) + b"\0")  # CuPy drops it.
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "cubin"]
    usage = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    stacks = dict(re.findall(r"Function (\w+):\s+REG:\d+ STACK:(\d+)", usage))
    assert stacks == dict.fromkeys(
        re.findall(r"__global__ void (\w+)", CPP_SOURCE.read_text()), "0"
    )
