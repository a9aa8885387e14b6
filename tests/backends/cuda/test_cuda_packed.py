"""How packed sequences and the caller's pages are launched. The kit judges their values."""

from contextlib import ExitStack
from itertools import accumulate, product
from unittest import mock

import numpy as np
import pytest
import torch
import triton
from cuda_helpers import Recorder, Variants, assert_close, exact, normal, qkv

from anyattn import LatentLayer
from anyattn.backends.cuda.kernels.records import OPAQUE_BIT


def token_major(heads, tokens, dim, pages=1, seed=0):
    return normal(pages, tokens, heads, dim, seed=seed).transpose(1, 2)


def packed(queries, keys, dim=64, heads=(4, 2)):
    counts = (heads[0], sum(queries)), (heads[1], sum(keys)), (heads[1], sum(keys))
    arrays = [token_major(*count, dim, seed=i) for i, count in enumerate(counts)]
    bounds = {"cu_seqlens_q": [0, *accumulate(queries)], "cu_seqlens_k": [0, *accumulate(keys)]}
    return arrays, bounds | {"causal": True}


def busy_tasks(launch):
    """The sequence of each program of a KV head that has work."""
    tasks = launch.args[-3].tasks[: launch.how.grid[0] // revealed(launch.args[-2].kv_heads)]
    return tasks[tasks[:, 3] > 0, 0].tolist()


def revealed(number):
    return (number - OPAQUE_BIT) // 2


def test_decodes_and_chunks_get_their_own_tiles_and_only_long_keys_are_split():
    device = Recorder(processors=132)
    arrays, options = packed((1, 70, 0, 2, 1), (800, 90, 5, 530, 20))
    sinks = np.array([0, 5, 9, -3], np.float32)
    out, lse = device.be.attention(*arrays, sinks=torch.tensor(sinks), return_lse=True, **options)
    truth, true_lse = exact(*arrays, sinks=sinks, return_lse=True, **options)
    assert_close(out, truth)
    assert_close(lse, true_lse, 16)

    decodes, merge, chunks, _ = device.launches
    assert (decodes.args[-1].rows, chunks.args[-1].rows) == (16, 128)
    assert busy_tasks(decodes) == [0] * 3 + [3] * 2 + [4], "one for each split, longest first"
    assert busy_tasks(chunks) == [1, 1], "140 rows are two tiles"
    assert merge.args[3][:, 2].tolist() == [3, 2, 2, 1], "each query's splits"


def test_a_long_decode_is_split_though_short_ones_fill_the_card():
    device = Recorder(processors=1)
    arrays, options = packed((1,) * 9, (600, *(3,) * 8), dim=16, heads=(1, 1))
    assert_close(device.be.attention(*arrays, **options), exact(*arrays, **options))
    assert busy_tasks(device.launches[0]) == [0, *range(9)]


@pytest.mark.parametrize("dim", [64, 72])
def test_packed_arrays_and_pages_are_read_in_place(dim):
    device = Recorder()
    (q, k, v), options = packed((1, 9), (30, 11), dim, heads=(3, 1))
    assert_close(device.be.attention(q, k, v, **options), exact(q, k, v, **options))
    assert [x.data.data_ptr() for x in device.launches[0].args[:3]] == [
        x.data_ptr() for x in (q, k, v)
    ]

    k, v = normal(4, 1, dim, 5, 2).transpose(2, 3).unbind(4)
    options |= {"cu_seqlens_k": None, "block_table": [[3, 0], [2, -1]], "kv_lengths": [7, 5]}
    assert_close(device.be.attention(q, k, v, **options), exact(q, k, v, **options))
    assert [x.data.data_ptr() for x in device.launches[-2].args[1:3]] == [
        k.data_ptr(),
        v.data_ptr(),
    ]


def test_pages_past_32_bits():
    """The memory between the pages is never touched, so it costs nothing."""
    q, k = normal(1, 2, 1, 16), normal(3, 1, 4, 16)
    far = torch.empty(2**31 + 64, dtype=k.dtype).as_strided(k.shape, (2**30, 64, 16, 1)).copy_(k)
    options = {"block_table": [[2, 0]], "kv_lengths": [7]}
    assert_close(Recorder().be.attention(q, far, far, **options), exact(q, k, k, **options))


@pytest.mark.parametrize("card", ["sm_80", "sm_90"])
def test_nan_in_a_sequence_stays_out_of_its_neighbours(card):
    be = Recorder(card).be
    (q, k, v), options = packed((70, 3, 20), (75, 3, 20), heads=(2, 1))
    d_out = token_major(2, 93, 64, seed=9)

    def results():
        out, lse = be.attention(q, k, v, return_lse=True, **options)
        dq, dk, dv = be.attention_vjp(q, k, v, out, lse, d_out, **options)[:3]
        tangent = be.attention_jvp(q, k, v, q, k, v, **options)[1]
        by_query = [np.delete(x.numpy(), np.s_[70:73], 2) for x in (out, lse, dq, tangent)]
        return by_query + [np.delete(x.numpy(), np.s_[75:78], 2) for x in (dk, dv)]

    clean = results()
    q[:, :, 70:73] = d_out[:, :, 70:73] = k[:, :, 75:78] = v[:, :, 75:78] = np.nan
    for got, expected in zip(results(), clean, strict=True):
        assert np.isfinite(got).all()
        np.testing.assert_array_equal(got, expected)


def test_only_the_first_layer_of_a_step_uploads():
    device = Recorder()
    be, ((q, k, v), options) = device.be, packed((20, 1), (20, 1), dim=16)
    cache, uploads = be.create_cache(2, 2, 99, 16, dtype="float16", num_layers=2), []
    with be.cache_step(cache, [20, 1]) as step:
        for layer in range(2):
            out = step.attention(q, k, v + layer, layer=layer)
            uploads.append(device.uploads)
    assert uploads[0] == uploads[1] > 0
    assert_close(out, exact(q, k, v + 1, **options))


def test_steps_of_one_shape_have_the_same_grids_and_arguments_whatever_their_lengths():
    """That is what a CUDA graph would need. Two steps that are open at once share the buffers."""
    device = Recorder(processors=4)
    be, (q, k, v) = device.be, qkv(1, 601, 16, (2, 1))
    root = be.create_cache(1, 1, 999, 16, dtype="float16", num_layers=2, max_bytes=2**18)
    with be.cache_step(root, 601) as step, mock.patch.object(device, "run_triton"):
        for layer in range(2):
            step.attention(k, k, v, layer=layer)
    caches = {length: be.clone_cache(root) for length in (600, 64, 3)}
    seen = []
    with ExitStack() as stack:
        for length, cache in caches.items():
            be.truncate_cache(cache, length)
        steps = {n: stack.enter_context(be.cache_step(cache, 1)) for n, cache in caches.items()}
        for layer, (n, step) in product(range(2), steps.items()):
            device.launches.clear()
            out = step.attention(q, k[:, :, n : n + 1], v[:, :, n : n + 1], layer=layer)
            assert_close(out, exact(q, k[:, :, : n + 1], v[:, :, : n + 1]))
            attend, merge = device.launches
            terms, *constant = attend.args[-3:]
            buffers = [x.data_ptr() for x in (terms.table, terms.tasks, merge.args[3])]
            seen.append((attend.how, merge.how, constant, buffers))
    assert seen == seen[:1] * 6


def every_op(be, queries, keys, dim):
    (q, k, v), options = packed(queries, keys, dim)
    _, lse = be.attention(q, k, v, return_lse=True, **options)
    be.attention_vjp(q, k, v, q, lse, q, **options)
    be.attention_jvp(q, k, v, q, k, v, **options)
    width = -(-max(keys) // 16)
    pages, table = token_major(2, 16, dim, width), [range(width)] * len(keys)
    options |= {"cu_seqlens_k": None, "block_table": table, "kv_lengths": keys}
    be.attention(q, pages, pages, **options)


@pytest.mark.parametrize("dim", [64, 72])
def test_new_lengths_compile_nothing_and_the_same_ones_upload_nothing(dim):
    device = Variants()
    every_op(device.be, (1, 70, 2), (900, 90, 33), dim)
    variants, uploads = set(device.variants), device.uploads
    every_op(device.be, (1, 70, 2), (900, 90, 33), dim)
    assert device.uploads == uploads
    for lengths in (((16, 16), (16, 16)), ((300,), (2000,)), ((1,) * 17, (1, 4000, *(7,) * 15))):
        every_op(device.be, *lengths, dim)
    assert device.variants == variants


@pytest.mark.parametrize("codec", [None, "int8"])
def test_layers_that_differ_never_share_prepared_launches(codec):
    be, (q, k, v) = Recorder().be, qkv(2, 2, 16, (4, 2))
    shifted = torch.cat([q.new_zeros(1), q.ravel()])[1:].view(q.shape)
    by_token = q.transpose(1, 2).contiguous().transpose(1, 2)
    layers = [(x, {}) for x in (q, q, shifted, by_token, q.float(), q.bfloat16())]
    layers += [(q, x) for x in ({"scale": 2}, {"softcap": 0.5}, {"sinks": torch.ones(4)}, {})]
    cache = be.create_cache(1, 2, 9, 16, dtype="float16", num_layers=len(layers), codec=codec)
    with be.cache_step(cache, 2) as step:
        outs = [step.attention(x, k, v, layer=i, **more) for i, (x, more) in enumerate(layers)]
    held = be.get_cache(cache, layer=0)
    for out, (x, more) in zip(outs, layers, strict=True):
        options = {name: y.numpy() if name == "sinks" else y for name, y in more.items()}
        assert out.dtype == x.dtype
        assert_close(out.bfloat16(), exact(x, *held, causal=True, **options))


def test_tiles_shrink_until_the_compiled_kernel_fits():
    class Small(Recorder):
        def run_triton(self, kernel, launch, *args):
            if launch.stages > 2 or args[-1].keys > 32:
                raise triton.OutOfResources(2, 1, "shared memory")
            super().run_triton(kernel, launch, *args)

    device, (q, k, v) = Small(processors=1), qkv(70, 70, 32)
    out, lse = device.be.attention(q, k, v, return_lse=True)
    assert_close(out, exact(q, k, v))
    wanted = Recorder().be.attention_vjp(q, k, v, out, lse, q)
    for got, right in zip(device.be.attention_vjp(q, k, v, out, lse, q)[:3], wanted, strict=False):
        assert_close(got, right.double().numpy())


@pytest.mark.parametrize(("heads", "codec"), [(16, None), (128, "int8")])
def test_a_latent_is_read_once_and_in_place(heads, codec):
    device, q, k = Recorder(), normal(1, heads, 1, 576), normal(1, 1, 71, 576, seed=1)
    be = device.be
    cache = be.create_model_cache([LatentLayer(576, 512)], 99, dtype="float16", codec=codec)
    with be.cache_step(cache, 70) as step:
        step.store(k[:, :, :70])
    with be.cache_step(cache, 1) as step:
        out = step.attention(q, k[:, :, 70:], scale=0.05)
    held = be.get_cache(cache)[0]
    assert_close(out, exact(q, held, held[..., :512], scale=0.05))
    _, pool, values = device.launches[0].args[:3]
    assert pool.data.data_ptr() == cache.pool.sections[0].layer(0)[0].data_ptr()
    assert values is None
