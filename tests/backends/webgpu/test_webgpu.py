"""The webgpu backend as a whole: the kit, Dawn's check of its shaders, and the examples."""

import json
import logging
import re
from itertools import islice

import numpy as np
import pytest
from devices import private_backend, webgpu
from helpers import ROOT, kit_report, load, python, script
from PIL import Image

import anyattn

FUSED = """relu leaky_relu sigmoid gelu silu mish softplus elu softmax log_softmax
softmax_scaled_masked layer_norm rms_norm batch_norm rope linear conv2d max_pool2d avg_pool2d
update_cache causal_conv1d"""


@pytest.fixture(scope="module")
def be():
    return webgpu()


def test_the_kit_passes_and_every_kernel_runs(be):
    # Most of the time goes on compiling shaders, which a second job would do again.
    report = kit_report("webgpu", "--jobs", 1, shards=3)
    passed = {(x["op"], x["kernel"], x["dtype"]) for x in report["runs"] if x["status"] == "passed"}
    kernels = [(op, "fused") for op in FUSED.split()]
    kernels += [(op, x) for op in ("attention", "cache_attention") for x in ("decode", "flash")]
    kernels += [("gated_delta_rule", "decode"), ("attention_vjp", "flash")]
    for dtype in ("float32", "float16", "bfloat16"):
        assert {(*each, dtype) for each in kernels} <= passed
    for layout in ("packed-", "table-", "step-"):
        runs = [x for x in report["runs"] if layout in x["id"] and x["status"] == "passed"]
        assert {"decode", "flash"} <= {x["kernel"] for x in runs}
    declined = [x for x in report["runs"] if x["status"] == "declined" and x["kernel"] != "decode"]
    reasons = "takes windows of up to|does not handle key_indices|takes no |does not handle slots"
    reasons += "|does not handle wants_d|names no batch-invariant|does not handle the codec"
    assert all(re.search(reasons, x["message"]) for x in declined)


def test_dawn_accepts_every_shader(be):
    report = json.loads(python(ROOT / "tests/backends/webgpu/dawn_lint.py").stdout)
    assert not report["complaints"] and report["refuses divergence"]
    files = {x.stem: x.read_text() for x in (ROOT / "backends/webgpu/shaders").glob("*.wgsl")}
    included = {name for text in files.values() for name in re.findall(r"#include (\w+)", text)}
    assert set(report["names"]) == set(files) - included - {"common"}


@pytest.mark.parametrize(("bits", "has_teams"), [(128, False), (512, True)])
def test_attention_at_subgroup_sizes_4_and_16(be, bits, has_teams):
    """llvmpipe's subgroup is one vector of this many bits. Other drivers keep their own."""
    source = """
        import anyattn
        from anyattn.conformance import cases, check

        be = anyattn.get_backend("webgpu")
        for case in cases():
            if case.op == "attention" and case.label in ("decode-causal-0", "prefill-causal-0"):
                check(be, case.but(dtypes=("float32",)))
                print(be.arange(1).device.has_teams)
    """
    printed = script(source, LP_NATIVE_VECTOR_WIDTH=bits).split()
    assert len(printed) == 2 and ("llvmpipe" not in be.device or printed[0] == str(has_teams))


def test_generate_gives_cpus_tokens_with_one_read_back_each(cpu, caplog):
    be, device = private_backend()
    generate = load("examples/generate.py")
    folder, prompt = generate.model_folder(generate.DEFAULT_MODEL), [504, 3575, 282, 4649]
    expected = list(islice(generate.Llama(cpu, folder).generate(prompt), 3))
    tokens = generate.Llama(be, folder).generate(prompt)
    assert next(tokens) == expected[0]
    for token in expected[1:]:
        before = device.read_backs
        with caplog.at_level(logging.DEBUG, "anyattn"):
            assert next(tokens) == token
        assert device.read_backs == before + 1
    assert "webgpu.cache_attention runs on decode" in caplog.messages


def test_classify_gives_cpus_class(be, cpu, tmp_path):
    classify = load("examples/classify.py")
    squares = (np.indices((256, 256)) // 32).sum(0) % 2 * 255
    Image.fromarray(squares.astype(np.uint8)).save(tmp_path / "board.png")
    logits = []
    for backend in (be.as_strict(), cpu):
        model = classify.ResNet(backend, classify.DEFAULT_MODEL)
        pixels = backend.asarray(model.pixels(tmp_path / "board.png"))
        logits.append(backend.to_numpy(model.logits(pixels)))
    assert logits[0].argmax() == logits[1].argmax()
    np.testing.assert_allclose(*logits, atol=1e-3)


def test_an_adapter_is_chosen_by_number_or_by_name(be):
    x = be.arange(3)
    for choice in (0, "0", be.device[:5].upper()):
        assert anyattn.get_backend("webgpu", device=choice).owns(x)
    with pytest.raises(anyattn.ArgumentError, match=f"'99'.*0: {re.escape(be.device)}"):
        anyattn.get_backend("webgpu:99")
    with pytest.raises(anyattn.ArgumentTypeError, match="asarray"):
        private_backend()[0].relu(be.full((1,), 1))
    assert be.emulated or "llvmpipe" not in be.device


def test_creation_is_silent_and_opens_no_device(be):
    source = """
        import os, sys
        os.environ.pop("XDG_RUNTIME_DIR", None)
        before = dict(os.environ)
        import anyattn.backends.webgpu
        assert "wgpu" not in sys.modules
        anyattn.get_backend("webgpu")
        from anyattn.backends.webgpu.device.adapters import devices
        assert dict(os.environ) == before and not any("gpu" in vars(x) for x in devices())
    """
    done = python("-c", source.replace("\n        ", "\n"))
    assert done.stdout == "" and (done.stderr == "" or not be.emulated)


def test_triton_can_be_imported_after_the_search_for_adapters(be):
    pytest.importorskip("triton")
    assert script("import anyattn; anyattn.get_backend('webgpu'); import triton; print(1)") == "1\n"


def test_a_program_may_have_set_wgpu_up_itself(be):
    source = """
        import anyattn, wgpu
        wgpu.gpu.enumerate_adapters_sync()
        print(anyattn.get_backend("webgpu").device)
    """
    assert script(source) == be.device + "\n"


def test_what_is_missing_is_named(monkeypatch):
    from anyattn.backends import webgpu as package
    from anyattn.backends.webgpu.device import adapters

    monkeypatch.setattr(adapters, "devices", list)
    with pytest.raises(anyattn.BackendUnavailableError, match="no Vulkan, Metal or Direct3D"):
        package.create()
    monkeypatch.setattr(package, "find_spec", lambda name: None)
    with pytest.raises(anyattn.BackendUnavailableError, match=r"anyattn\[webgpu\]"):
        package.create()
