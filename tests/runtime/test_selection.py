"""Choosing a backend, and moving arrays onto one."""

import array
import json

import numpy as np
import pytest
import torch
from helpers import cli, script

import anyattn
from anyattn.runtime import registry

X = np.ones((1, 1, 2, 4), np.float32)


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(registry, "_instances", {})


def test_argument_then_environment_then_best(monkeypatch, boxed):
    anyattn.register_backend("boxed", lambda: boxed)
    assert anyattn.get_backend().name == "cpu"
    monkeypatch.setenv("ANYATTN_BACKEND", "boxed")
    assert anyattn.get_backend() is boxed
    assert anyattn.get_backend("cpu").name == "cpu"


@pytest.mark.parametrize("emulated", [False, True])
def test_a_gpu_is_preferred_unless_it_is_emulated(boxed, emulated):
    gpu = anyattn.GenericBackend(boxed._p, name="cuda", emulated=emulated)
    anyattn.register_backend("cuda", lambda: gpu)
    assert anyattn.get_backend().name == ("cpu" if emulated else "cuda")
    assert anyattn.backend_of(X).name == "cpu"
    if emulated:
        with pytest.raises(TypeError, match="asarray"):
            anyattn.backend_of(gpu.asarray(X))
    else:
        assert anyattn.backend_of(gpu.asarray(X)) is gpu


def test_devices(boxed):
    anyattn.register_backend(
        "many", lambda device="0": anyattn.GenericBackend(boxed._p, name="many", device=device)
    )
    anyattn.register_backend("one", lambda: boxed)
    assert anyattn.get_backend("many:1").device == "1"
    assert anyattn.get_backend("many", device=1) is anyattn.get_backend("many:1")
    for name, device in (("many:1", 2), ("one", 1), ("cpu", "gpu")):
        with pytest.raises(anyattn.ArgumentError, match="device"):
            anyattn.get_backend(name, device=device)


def test_unknown_and_unusable_backends_say_why():
    def unusable():
        raise anyattn.BackendUnavailableError("no driver", "pip install driver")

    anyattn.register_backend("cuda", unusable)
    with pytest.raises(
        RuntimeError, match="cuda is unusable: no driver; to install: pip install driver"
    ):
        anyattn.get_backend("cuda")
    with pytest.raises(ValueError, match=r"'tpu'; use one of .*cpu.*pip install"):
        anyattn.get_backend("tpu")
    statuses = {status.name: status for status in anyattn.list_backends()}
    assert statuses["cuda"].install == "pip install driver" and not statuses["cuda"].usable
    assert statuses["cuda"].reason == "no driver"
    assert statuses["cpu"].usable and anyattn.get_backend().name == "cpu"


@pytest.mark.slow
def test_a_broken_plugin_shows_in_info_and_harms_no_other(tmp_path):
    (tmp_path / "broken.py").write_text("import not_installed")
    metadata = tmp_path / "broken-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: broken\nVersion: 1")
    (metadata / "entry_points.txt").write_text("[anyattn.backends]\nbroken = broken:create")
    text = cli("info", PYTHONPATH=tmp_path).stdout
    assert "broken: not usable" in text and "No module named 'not_installed'" in text
    stages = json.loads(cli("demo", "--json", PYTHONPATH=tmp_path).stdout)
    assert [(s["stage"], s["kernel"]) for s in stages if s["backend"] == "cpu"] == [
        ("prefill", "simd"),
        ("decode", "simd"),
    ]
    assert [s["emulated"] for s in stages if s["backend"] == "cuda-emulated"] in ([], [True] * 2)


def test_another_backends_arrays_and_caches_are_refused(cpu, boxed):
    for be, foreign in ((cpu, boxed.asarray(X)), (boxed, X), (cpu, torch.from_numpy(X))):
        with pytest.raises(anyattn.ArgumentTypeError, match=r"k is a .*asarray"):
            be.attention(be.asarray(X), foreign, foreign)
    with pytest.raises(TypeError, match="another backend"):
        cpu.update_cache(boxed.create_cache(1, 1, 9, 4), X, X)
    with pytest.raises(TypeError, match="to_numpy"):
        cpu.asarray(boxed.asarray(X))
    with pytest.raises(TypeError, match="kv_lengths"):
        cpu.attention(X, X, X, kv_lengths=torch.tensor([1]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_asarray_shares_memory_that_is_already_there(cpu, dtype):
    tensor = torch.zeros(3, 4, dtype=dtype).T
    x = cpu.asarray(tensor)
    tensor[1, 2] = 5
    assert x[1, 2] == 5 and cpu.cast(X, dtype).dtype == x.dtype
    buffer = array.array("f", [1, 2])
    assert np.shares_memory(cpu.asarray(buffer), np.frombuffer(buffer))
    assert cpu.to_numpy(cpu.asarray(X)) is X


def test_asarray_changes_no_value_silently(cpu, boxed):
    assert boxed.dtype_of(boxed.asarray(np.array([5]))) == "int32"
    assert boxed.dtype_of(boxed.asarray([0.5, 1])) == cpu.dtype_of(cpu.asarray(0.5)) == "float32"
    assert boxed.dtype_of(boxed.asarray(np.zeros(1), np.float32)) == "float32"
    assert cpu.asarray(np.array([1.5], ">f4")).tolist() == [1.5]
    with pytest.raises(ValueError, match="2147483648"):
        boxed.asarray(np.array([2**31]))
    with pytest.raises(TypeError, match=r"float64.*dtype="):
        boxed.asarray(np.zeros(1))
    with pytest.raises(TypeError, match="masked"):
        cpu.asarray(np.ma.array([1.0], mask=True))
    with pytest.raises(TypeError, match=">f4"):
        cpu.attention(*[X.astype(">f4")] * 3)


def test_alibi_slopes():
    assert anyattn.alibi_slopes(3).tolist() == [1 / 16, 1 / 256, 1 / 4]
    assert anyattn.alibi_slopes(np.int64(8)).tolist() == [2.0**-n for n in range(1, 9)]
    np.testing.assert_allclose(
        anyattn.alibi_slopes(12)[8:], 2 ** -np.array([0.5, 1.5, 2.5, 3.5]), 1e-7
    )


def test_the_import_leaves_the_fallback_and_the_tape_for_their_first_use():
    loaded = script("import anyattn, sys; print(*sys.modules)").split()
    assert not {"anyattn.fallback", "anyattn.runtime.backend", "anyattn.tape"} & set(loaded)
    assert set(anyattn.__all__) <= set(dir(anyattn)) and not hasattr(anyattn, "absent")


def test_importing_and_using_cpu_loads_no_framework():
    loaded = script("import anyattn, sys; anyattn.get_backend('cpu'); print(*sys.modules)").split()
    assert not {"torch", "mlx", "cupy", "wgpu", "ml_dtypes", "click"} & set(loaded)
