"""Our MSL kernels under the shim, and planted faults which show that these checks can fail."""

import re
import shutil
import subprocess
import sys
import warnings

import mlx.core as mx
import numpy as np
import pytest
from helpers import ROOT, asan_environment, kit_report, load, need, python

import anyattn
from anyattn.backends.metal import assembly, create_emulated, emulator, programs
from anyattn.backends.metal.attention import inputs, schedule
from anyattn.conformance.oracle import Oracle
from anyattn.conformance.suites import mods

HARNESS = "tests/backends/metal/kernel_cases.py"
kernel_cases = load(HARNESS)
HALVES_AND_FLOAT = "float32", "float16", "bfloat16"
DECODE_CASE = r"/attention/decode\[float32"
PREFILL_CASE = "msl-prefill", r"/attention/prefill\[float32"
SEVERAL_TILES = {
    "decode": ("msl-decode", r"/attention/decode-group-3\[float32"),
    "prefill": PREFILL_CASE,
    "matrices": PREFILL_CASE,
    "vjp": ("msl-vjp", r"/attention_vjp/(causal-129|head-300-4)\[float32"),
}


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Replaces some text in a copy of the kernels, which new backends then use."""
    folder = shutil.copytree(programs.SOURCES, tmp_path / "msl")
    monkeypatch.setattr(programs, "SOURCES", folder)

    def replace(program, old, new=""):
        path = folder / f"{program}.metal"
        text, count = re.subn(old, new, path.read_text())
        assert count == 1
        path.write_text(text)
        return folder

    return replace


@pytest.fixture
def asan():
    if sys.platform != "linux":
        pytest.skip("preloads GCC's ASan")
    return asan_environment()


def failures(kernel, only, backward=False):
    be = kernel_cases.backend(emulator.Emulator(["c++"], backward=backward))
    passed, failed = kernel_cases.results(be, kernel, only, full=kernel == "msl-vjp")
    assert passed or failed
    return failed


def test_the_kit_passes_and_the_msl_kernels_ran():
    runs = kit_report("metal-emulated", "--jobs", 1, shards=3)["runs"]
    assert not [run for run in runs if "self-check" in run["message"]][:3]
    passed = [(x["op"], x["kernel"], x["dtype"]) for x in runs if x["status"] == "passed"]
    for dtype in HALVES_AND_FLOAT:
        for kernel in ("msl-prefill", "msl-decode"):
            assert passed.count(("attention", kernel, dtype)) > 33
            assert passed.count(("cache_attention", kernel, dtype)) > 10
        assert passed.count(("attention_vjp", "msl-vjp", dtype)) > 10
    for layout in ("/packed-", "/table-", "/step-"):
        ran = [x["kernel"] for x in runs if layout in x["id"] and x["status"] == "passed"]
        assert ran.count("msl-prefill") > 5 and "msl-decode" in ran
    for option in ("/key_range-", "/block_mask-", "/dropout-"):
        ran = [x["kernel"] for x in runs if option in x["id"] and x["status"] == "passed"]
        assert ran.count("msl-prefill") > 5 and "msl-decode" in ran
    assert passed.count(("attention", "sdpa", "float32")) > 5
    others = [x for x in runs if x["kernel"] == "msl-prefill" and x["status"] != "passed"]
    assert all(re.search("handle (key_indices|return_max beside)", x["message"]) for x in others)


@pytest.mark.parametrize(
    ("kernel", "least"), [("msl-prefill", 230), ("msl-decode", 145), ("msl-vjp", 20)]
)
def test_the_cases_that_vary_addresses_pass_backward_under_asan(asan, kernel, least):
    assert int(python(ROOT / HARNESS, kernel, **asan).stdout) > least


BARRIERS = [
    (path.stem, barrier)
    for path in sorted(programs.SOURCES.iterdir())
    for barrier in re.findall(r"metal::\w+_barrier\(.*", path.read_text())
]


@pytest.mark.parametrize(("program", "barrier"), BARRIERS, ids=lambda x: x.split("// ")[-1])
def test_any_missing_barrier_fails(plant, program, barrier):
    plant(program, re.escape(barrier))
    kernel, case = SEVERAL_TILES[program]
    found = failures(kernel, case) or failures(kernel, case, backward=True)
    assert "elements are wrong" in found[0]


@pytest.mark.parametrize(
    ("program", "old", "new", "case", "memory"),
    [
        ("common", r"metal::min\(key, t.stop_key - 1\)", "key", DECODE_CASE, "heap"),
        ("common", r"page, within\}", "page, within + 1}", "table-shared.float32", "heap"),
        ("decode", r"long starts\[.*\]", "long starts[63]", DECODE_CASE, "global"),
    ],
    ids=["keys", "table", "threadgroup"],
)
def test_an_access_out_of_bounds_fails(plant, asan, program, old, new, case, memory):
    """The first reads only keys that are then hidden, so its result would be right."""
    args = "--only", case, "--sources", plant(program, old, new)
    done = python(ROOT / HARNESS, "msl-decode", *args, status=1, **asan)
    assert f"{memory}-buffer-overflow" in done.stderr


@pytest.mark.parametrize(
    ("program", "old", "new", "message"),
    [
        ("decode", r"long starts\[.*\]", "long starts[4100]", "exceeds 32 KiB"),
        ("decode", r"(metal::\S+ +// Every weight)", r"if (lane < 9) \1", "in different places"),
        (
            "prefill",
            r"(metal::\S+ +// The tile holds V)",
            r"if (has_rows) \1",
            "different barriers",
        ),
        ("prefill", r"multiply_values<WIDTH>\(sums,", r"if (r.exists) \g<0>", "matrix operations"),
    ],
)
def test_the_shim_refuses_what_metal_forbids(plant, program, old, new, message):
    plant(program, old, new)
    assert message in failures(f"msl-{program}", DECODE_CASE)[0]


def every_launch():
    """A launch of each width, and of each pair of q's dtype and the cache's, with splits."""
    launches = {}

    def record(launch, arrays):
        assert all(x.size >= 8 for x in arrays)
        launches[launch.program, str(launch.template), launch.mods] = launch, arrays

    be = kernel_cases.backend(kernel_cases.watched(record))
    for program in (schedule.DECODE, schedule.PREFILL):
        view = be.using(f"msl-{program.name}")
        for width in program.widths:
            view.attention(*[be.full((1, 1, 1, width), 0)] * 3)
        for dtype, stored in zip(HALVES_AND_FLOAT, ("bfloat16", "fp8", "int8"), strict=True):
            cache = be.create_cache(1, 1, 999, 1, dtype="bfloat16")
            be.update_cache(cache, *[be.full((1, 1, 300, 1), 0)] * 2)
            if stored != "bfloat16":
                getattr(be, f"quantize_cache_{stored}")(cache)
            view.cache_attention(be.full((1, 1, 1, 1), 0, dtype), cache)
    for width in schedule.VJP.widths:
        x = be.full((1, 1, 1, width), 0)
        be.using("msl-vjp").attention_vjp(x, x, x, x, be.full((1, 1, 1), 0), x)
    table = be.full((4, 11), 1)
    be.attention(x, x, x, score_mod=mods._all_floats, mod_arrays=[table])
    be.attention(x, x, x, mask_mod=mods._all_integers, mod_arrays=[be.arange(11), table > 0])
    return list(launches.values())


def clang_complaints(launch, arrays):
    need("clang++", "clang")
    source = emulator.translated(emulator.metal_source(launch, arrays)).source
    flags = "-std=c++14 -fsyntax-only -DCHECK_ADDRESS_SPACES -Wall -Wdouble-promotion"
    quiet = "-Wno-unused-function", "-Wno-unneeded-internal-declaration"
    command = "clang++", *flags.split(), *quiet, f"-I{emulator.SHIM}", "-x", "c++", "-"
    return subprocess.run(command, input=source, capture_output=True, text=True).stderr


def test_clang_accepts_the_address_spaces_of_mlxs_own_signatures():
    launches = every_launch()
    names = {"decode", "prefill", "merge", "vjp_rows", "vjp_keys"}
    assert {launch.program for launch, _ in launches} == names
    for launch in launches:
        assert not clang_complaints(*launch)
        assert emulator.metal_source(*launch).count("[[buffer(") <= 31  # Metal's limit.


def test_a_wrong_address_space_fails(plant):
    plant("common", r"data, const constant int64_t\*", "data, const device int64_t*")
    assert "call to 'view_of'" in clang_complaints(*every_launch()[0])


def test_every_pointer_and_reference_names_its_address_space():
    """Metal demands it. To clang, `thread` is the same as nothing."""
    for path in programs.SOURCES.iterdir():
        code = re.sub("//.*", "", path.read_text("ascii"))
        named = r"\b(?:device|constant|thread|threadgroup) \w+(?:<[\w, ]+>)?[*&] "
        assert not re.findall(r".*[\w>][*&] .*", re.sub(named, "", code)), path.name


@pytest.mark.parametrize(
    "record", [schedule.Header, schedule.Sequences, schedule.Tiles, schedule.Spans, inputs.Settings]
)
def test_the_tables_are_laid_out_alike_on_both_sides(record):
    code = re.sub("//.*", "", (programs.SOURCES / "plan.metal").read_text().lower())
    prefix = record.__name__.lower().removesuffix("s")
    (members,) = re.findall(rf"enum {{\s*({prefix}_[^}}]*)", code)
    names = re.findall(rf"{prefix}_(\w+)", members)
    assert tuple(name for name in names if name != "size") == record._fields


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        (r"sums\[d\] \*= factors", "sums[d] *= 1.0f", "output disagrees with the fallback"),
        (r"metal::simd_any\(", "metal::no_such_function(", "no_such_function"),
    ],
)
def test_a_kernel_that_fails_its_self_check_warns_once_and_declines(plant, old, new, fault):
    plant("decode", old, new)
    be, x = create_emulated(), np.random.default_rng(0).standard_normal((1, 1, 9, 16), np.float32)
    arrays = [be.asarray(x)] * 3
    with pytest.warns(RuntimeWarning, match=f"(?s)msl-decode.*Please report.*{fault}") as caught:
        out = be.attention(*arrays)
    assert len(caught) == 1
    np.testing.assert_allclose(be.to_numpy(out), Oracle().attention(x, x, x), atol=1e-5)
    with warnings.catch_warnings(action="error"):
        for dtype in ("float32", "float16"):
            kernel, declined = be.explain("attention", *[be.asarray(x, dtype)] * 3)
            assert kernel == "msl-prefill" and "self-check" in declined["msl-decode"]
        with pytest.raises(anyattn.KernelDeclinedError, match="self-check"):
            be.using("msl-decode").attention(*arrays)


@pytest.mark.parametrize(
    ("program", "old", "new", "layout"),
    [
        ("common", r"t.first_token \+ query\);", "query);", {"cu_seqlens_q": [0, 1, 3]}),
        (
            "common",
            r"Slot\{page, within\}",
            "Slot{0, within}",
            {"block_table": [[0]], "kv_lengths": 3},
        ),
    ],
    ids=["packed", "table"],
)
def test_a_layout_has_a_self_check_of_its_own(plant, program, old, new, layout):
    plant(program, old, new)
    be = create_emulated().using("msl-decode")
    x = be.full((1, 1, 3, 8), 1)
    be.attention(x, x, x)
    with (
        pytest.warns(RuntimeWarning, match="msl-decode"),
        pytest.raises(anyattn.KernelDeclinedError),
    ):
        be.attention(x, x, x, **layout)


def test_the_join_of_two_programs_has_a_self_check_of_its_own(plant):
    only_padding = "span_line(a.plan, place.y - a.plan[HEADER_TILES])[SPAN_SPLITS] == 0"
    plant("prefill", "merge_span<", f"if ({only_padding}) merge_span<")
    be, x = create_emulated(), mx.ones((2, 1, 20, 8))
    assert be.explain("attention", x, x, x, q_lengths=[20, 19]).kernel == "msl-prefill"
    with pytest.warns(RuntimeWarning, match="msl-prefill"):
        assert be.explain("attention", x, x, x, q_lengths=[20, 1]).kernel == "fallback"


def test_a_vjp_that_fails_its_self_check_warns_and_declines(plant):
    plant("vjp", r"d_weight \* kept - totals.delta", "d_weight * kept")
    be, x = create_emulated(), mx.ones((1, 1, 3, 8))
    with pytest.warns(RuntimeWarning, match="(?s)msl-vjp.*dq disagrees"):
        assert be.explain("attention_vjp", x, x, x, x, x[..., 0], x).kernel == "fallback"


@pytest.mark.parametrize("tokens", [64, 4096])
def test_a_vjp_is_two_launches_with_linear_memory(tokens):
    launches, x = [], mx.ones((1, 2, tokens, 64))
    be = kernel_cases.backend(kernel_cases.watched(lambda *each: launches.append(each)))
    be.attention_vjp(x, x, x, x, x[..., 0], x, causal=True)
    assert [launch.program for launch, _ in launches] == ["vjp_rows", "vjp_keys"]
    for launch, arrays in launches:
        sizes = [np.prod(shape) for shape, _ in launch.outputs.values()]
        assert max(*sizes, *(each.size for each in arrays)) <= x.size


def test_each_build_checks_itself_once():
    launches, launcher = [], emulator.Emulator(["c++"])
    be = assembly.emulated(kernel_cases.watched(lambda *x: launches.append(x), launcher))

    def cost(dtype):
        launches.clear()
        be.attention(*[be.full((1, 1, 2, 8), 1, dtype)] * 3)
        return len(launches)

    assert cost("float32") > 1 and cost("float32") == 1
    assert cost("float16") > 1 and cost("float16") == 1


def test_the_gpus_launcher_builds_a_graph_and_computes_nothing():
    """Exporting traces as `mx.compile` does, and fails if anything asks for a value."""
    be, graph = kernel_cases.backend(programs.launch_on_gpu), []

    def attend(q, k, slopes):
        return be.attention(q, k, k, alibi_slopes=slopes, kv_lengths=299, return_lse=True)

    shapes = (1, 2, 1, 8), (1, 1, 300, 8), (2,)
    mx.export_function(graph.append, attend, *map(mx.zeros, shapes))
    kernels = [x["arguments"][0] for x in graph if x.get("name") == "CustomKernel"]
    assert [name.split("_")[3] for name in kernels] == ["decode", "merge"]
    outputs = next(x["outputs"] for x in graph if x["type"] == "outputs")
    assert [shape for _, shape, _ in outputs] == [(1, 2, 1, 8), (1, 2, 1)]
