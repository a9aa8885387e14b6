"""The cpu backend passes the kit's quick tier, on each of its paths."""

import re

import pytest
from helpers import cli, kit_report, part

from anyattn.backends.cpu import _simd


def test_cpu_passes_the_quick_tier_on_all_three_paths():
    report = kit_report("cpu")
    assert report["counts"]["failed"] == report["counts"]["unsupported"] == 0
    declined = [run for run in report["runs"] if run["status"] == "declined"]
    by_blas = [run for run in declined if run["kernel"] == "blas"]
    lacking = "handle (cu_seqlens_q|block_table|weight_dtype|key_indices|mods|return_max|the codec)"
    assert all(re.search(lacking, run["message"]) for run in by_blas)
    declined = [run for run in declined if run not in by_blas]
    assert {run["kernel"] for run in declined} == {"simd"}
    declined = [run for run in declined if "beside key_indices" not in run["message"]]
    assert {run["dtype"] for run in declined if run["op"].endswith("attention")} == {"float64"}
    partly_fused = {"attention_jvp", "linear", "conv2d", "argmax", "topk"}
    partly_fused |= {"causal_conv1d", "causal_conv1d_vjp"}  # With no channels.
    assert {run["op"] for run in declined if run["dtype"] != "float64"} == partly_fused
    attention = [
        run for run in report["runs"] if run["op"] == "attention" and run["status"] == "passed"
    ]
    assert {run["kernel"] for run in attention} == {"simd", "blas", "fallback", "checks"}


@pytest.mark.slow
@pytest.mark.parametrize("build", _simd.builds().split()[1:])
def test_the_slower_simd_builds_pass(build):
    cli("conformance", "cpu", "--kernel", "simd", *part(2), ANYATTN_SIMD=build)


@pytest.mark.slow
def test_simd_passes_with_more_threads_than_cores():
    """The count decides how work is shared out, which is the same in every dtype."""
    cli("conformance", "cpu", "--jobs", 1, "-k", "float32-simd]", *part(2), ANYATTN_NUM_THREADS=7)
