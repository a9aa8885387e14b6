"""Attention's vjp on webgpu: at a device's limits, its launches and memory, and who reaches it."""

import logging

import numpy as np
from devices import dispatches_of, private_backend, webgpu
from helpers import load

import anyattn


def test_work_is_split_to_fit_small_bindings_and_webgpus_default_limits():
    be, device = private_backend()
    be, device = private_backend(
        subgroups=False,
        max_storage_buffer_binding_size=2**17,
        max_storage_buffers_per_shader_stage=8 + device.is_software,
        max_compute_workgroup_storage_size=2**14,
    )
    device.limits = device.limits._replace(work=2**24)
    rng, cpu = np.random.default_rng(0), anyattn.get_backend("cpu")
    q, k, v, d_out = (
        rng.standard_normal((2, heads, tokens, 80), np.float32)
        for heads, tokens in [(4, 170), (2, 700), (2, 700), (4, 170)]
    )
    options = {"window": (500, 0), "kv_lengths": [600, 700], "dropout_p": 0.2, "seed": 7}
    arrays = {"mask": rng.random((2, 1, 170, 700)) < 0.9, "sinks": np.float32([0, 1, 2, 3])}
    out, lse = cpu.attention(q, k, v, return_lse=True, **options, **arrays)
    inputs = q, k, v, out, lse, d_out
    wanted = cpu.attention_vjp(*inputs, **options, **arrays)
    arrays = {name: be.asarray(x) for name, x in arrays.items()}
    got = be.using("flash").attention_vjp(*map(be.asarray, inputs), **options, **arrays)
    for name in "dq", "dk", "dv", "dsinks":
        np.testing.assert_allclose(
            be.to_numpy(getattr(got, name)), getattr(wanted, name), rtol=1e-4, atol=1e-5
        )


def launches_and_scratch(tokens, work):
    be, device = private_backend()
    device.limits = device.limits._replace(work=work)
    x, lse, programs, scratch = be.full((1, 1, tokens, 64), 1), be.full((1, 1, tokens), 1), [], []
    device.run = lambda program, operands: programs.append(program)
    device.scratch = scratch.append
    be.using("flash").attention_vjp(x, x, x, x, lse, x, causal=True)
    assert max(stage.work for program in programs for stage in program) <= work
    return sum(len(dispatches_of(program)) for program in programs), scratch[0]


def test_launches_grow_only_for_the_watchdog_and_memory_with_the_length():
    (few, small), (same, large) = (launches_and_scratch(n, 2**40) for n in (256, 4096))
    assert few == same and large == 16 * small
    assert launches_and_scratch(4096, 2**30)[0] > few


def test_it_repeats_exactly():
    be, rng = webgpu(), np.random.default_rng(0)
    q, k, v, d_out = (be.asarray(x) for x in rng.standard_normal((4, 1, 2, 200, 32), np.float32))
    inputs = q, k, v, *be.attention(q, k, v, return_lse=True), d_out
    runs = [be.using("flash").attention_vjp(*inputs)[:3] for _ in range(3)]
    assert len({b"".join(be.to_numpy(x).tobytes() for x in run) for run in runs}) == 1


def test_the_training_example_reaches_it(caplog, monkeypatch):
    webgpu()
    monkeypatch.setattr("sys.argv", ["train.py", "--backend", "webgpu", "--steps", "1"])
    with caplog.at_level(logging.DEBUG, "anyattn"):
        load("examples/train.py").main()
    assert "webgpu.attention_vjp runs on flash" in caplog.messages
