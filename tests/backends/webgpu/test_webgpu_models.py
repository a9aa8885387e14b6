"""Decoding on latents and on listed keys, where the work is cut up in every way that it can be."""

import numpy as np
import pytest
from devices import private_backend

import anyattn


def backend(subgroups, binding, **limits):
    be, device = private_backend(subgroups=subgroups, max_storage_buffer_binding_size=binding)
    device.limits = device.limits._replace(**limits)
    return be.using("decode"), device


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


@pytest.mark.parametrize(("heads", "is_listed"), [(128, False), (20, False), (20, True)])
def test_latents_are_read_in_place_in_parts_of_a_pool(cpu, monkeypatch, heads, is_listed):
    """The longer request's keys take several passes, and the pool two bindings."""
    (be, device), rng = backend(False, 2**21, workgroups=1), np.random.default_rng(0)
    prompt, q, new = normal(rng, 1, 1, 1170, 576), *(normal(rng, 1, n, 3, 576) for n in (heads, 1))
    listed, results = rng.integers(-9, 1200, (1, 1, 3, 600), np.int32), []
    for on in (cpu, be):
        cache = on.create_model_cache([anyattn.LatentLayer(576, 512)], 9999, batch_size=2)
        with on.cache_step(cache, [1100, 70]) as step:
            step.store(on.asarray(prompt))
        options = {"scale": 0.05, "key_indices": on.asarray(listed) if is_listed else None}
        with on.cache_step(cache, [1, 2]) as step:
            step.store(on.asarray(new))
            made, empty = [], device.empty
            with monkeypatch.context() as patch:
                patch.setattr(device, "empty", lambda *x, m=made, e=empty: m.append(x[0]) or e(*x))
                results.append(on.to_numpy(step.attention(on.asarray(q), **options)))
    np.testing.assert_allclose(*results, atol=1e-5)
    assert made and max(np.prod(shape) for shape in made if len(shape) > 1) <= results[1].size


@pytest.mark.parametrize("is_packed", [False, True])
def test_listed_keys_in_several_spans_and_bindings(cpu, is_packed):
    (be, _), rng = backend(False, 2**18, workgroups=1024), np.random.default_rng(0)
    keys, edges = 2**16 + 5000, [0, 2**16 - 1, 2**16, 2**16, 2**31 - 1, -(2**31)]
    arrays = normal(rng, 1, 14, 3, 4), normal(rng, 1, 2, keys, 4), normal(rng, 1, 2, keys, 4)
    listed = rng.integers(-99, keys + 99, (1, 2, 3, 700), np.int32)
    listed[..., :6], listed[..., 400:] = edges, listed[..., 100:400]
    options = {"cu_seqlens_q": [0, 1, 3], "cu_seqlens_k": [0, 900, keys]} if is_packed else {}
    out = be.attention(*map(be.asarray, arrays), key_indices=be.asarray(listed), **options)
    wanted = cpu.attention(*arrays, key_indices=listed, **options)
    np.testing.assert_allclose(be.to_numpy(out), wanted, atol=1e-5)
