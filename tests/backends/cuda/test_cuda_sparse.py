"""Which tiles key ranges and block masks leave to the kernels. The kit judges their values."""

import numpy as np
import pytest
import torch
from cuda_helpers import Recorder, Variants, assert_close, exact, normal, qkv

import anyattn
from anyattn.backend_api import dropout
from anyattn.backend_api.calls import KeyCenters
from anyattn.backends.cuda.emulator import arithmetic


@pytest.fixture
def products(monkeypatch):
    """The shape of each matrix product that the emulator takes."""
    taken, dot = [], arithmetic.Builder.create_dot

    def counted(self, a, b, acc, *rest):
        taken.append(acc.data.shape)
        return dot(self, a, b, acc, *rest)

    monkeypatch.setattr(arithmetic.Builder, "create_dot", counted)
    return taken


def scattered(option, down, across, seen):
    """Block i of 128 queries sees only block `seen[i]` of 128 keys, or none."""
    if option == "key_range":
        start = np.repeat([seen.get(i, -1) * 128 for i in range(down)], 128)
        return {"key_range": (start, start + 128)}
    mask = torch.zeros(down, across, dtype=torch.bool)
    mask[list(seen), list(seen.values())] = True
    return {"block_mask": mask, "block_size": 128}


@pytest.mark.parametrize("option", ["key_range", "block_mask"])
@pytest.mark.parametrize(
    ("down", "across", "seen"), [(2, 34, {0: 31, 1: 33}), (34, 1, {0: 0, 15: 0, 33: 0})]
)
def test_only_visible_tiles_are_read_or_computed(products, option, down, across, seen):
    """Either pass has more tiles than one word holds, and one that takes a word's last bit."""
    device, options = Recorder(processors=1), scattered(option, down, across, seen)
    q, k, v = qkv(128 * down, 128 * across, 16, (1, 1))
    d_out = normal(*q.shape, seed=9)
    visible = torch.zeros(down, 128, across, 128, dtype=torch.bool)
    visible[list(seen), :, list(seen.values())] = True
    visible = visible.reshape(128 * down, -1)
    leaves = [x.double().requires_grad_() for x in (q, k, v)]
    truth = torch.nn.functional.scaled_dot_product_attention(*leaves, visible)
    truths = torch.autograd.grad(truth, leaves, d_out.double())
    k[:, :, ~visible.any(0)] = v[:, :, ~visible.any(0)] = np.nan

    def tiles(launch):
        return int(visible.sum()) // (launch.args[-1].rows * launch.args[-1].keys)

    out, lse = device.be.attention(q, k, v, return_lse=True, **options)
    assert_close(out, truth.detach().numpy())
    gradients = device.be.attention_vjp(q, k, v, out, lse, d_out, **options)
    for got, wanted in zip(gradients, truths, strict=False):
        assert_close(got, wanted.numpy())
    assert device.be.attention_jvp(q, k, v, q, k, v, **options)[1].isfinite().all()
    each = {"forward": 2, "backward_rows": 3, "backward_keys": 4, "jvp": 6}
    assert len(products) == sum(each[x.name] * tiles(x) for x in device.launches if x.name in each)


def test_a_decode_skips_the_hidden_pages_between_two_visible_ones(products):
    be, (q, k, v) = Recorder(processors=1).be, qkv(1, 500, 16)
    options = {"block_mask": torch.tensor([True, *[False] * 6, True]), "block_size": 64}
    truth = exact(q, k, v, **options | {"block_mask": options["block_mask"].numpy()})
    v[:, :, 64:448] = np.nan
    cache = be.create_cache(1, 1, 500, 16, dtype="float16")
    be.update_cache(cache, k, v)
    assert_close(be.cache_attention(q, cache, **options), truth)
    assert len(products) == 2 * 2


def test_tiles_outside_a_window_are_skipped(products):
    q, k, v = qkv(64, 1024, heads=(1, 1))
    options = {"window": (100, 0), "q_offset": 512}
    assert_close(Recorder().be.attention(q, k, v, **options), exact(q, k, v, **options))
    assert len(products) == 2 * 3


def test_freed_pages_behind_a_window_are_not_read_and_cost_no_second_pass(products):
    q, k, v = normal(1, 2, 1, 16), normal(8, 1, 16, 16, seed=1), normal(8, 1, 16, 16, seed=2)
    options = {"block_table": [[7] * 5 + [5, 6]], "kv_lengths": [112], "window": (23, 0)}
    truth = exact(q, k, v, **options)
    k[7] = v[7] = np.nan
    assert_close(Recorder().be.attention(q, k, v, **options), truth)
    assert len(products) == 2


def test_chosen_keys_cost_a_tile_for_each_128_whatever_the_cache_holds(products):
    """The list is long enough to be split, and has repeats on both sides of a tile's edge."""
    be, (q, k, v) = Recorder().be, qkv(1, 4000, 16, (3, 1))
    lists = torch.randint(-9, 4100, (2, 320), generator=torch.Generator().manual_seed(0)).repeat(
        1, 2
    )
    cache = be.create_cache(1, 1, 4000, 16, dtype="float16", num_layers=2)
    with be.cache_step(cache, 3999) as step:
        for layer in range(2):
            step.store(k[:, :, :-1], v[:, :, :-1], layer=layer)
    with be.cache_step(cache, 1) as step:
        for layer, chosen in enumerate(lists):
            chosen[0] = -1
            out = step.attention(q, k[:, :, -1:], v[:, :, -1:], layer=layer, key_indices=chosen)
            assert_close(out, exact(q, k, v, key_indices=chosen.numpy()))
    assert len(products) == 2 * 2 * 5


def test_no_seed_rate_range_or_mask_compiles_anything():
    device = Variants()

    def every_op(seed, dropout_p, tokens, block):
        q, k, v = qkv(tokens, tokens, 16)
        blocks = -(-tokens // block)
        options = {"seed": seed, "dropout_p": dropout_p, "key_range": (seed % 7, None)}
        options |= {"block_mask": torch.ones(blocks, blocks, dtype=torch.bool), "block_size": block}
        _, lse = device.be.attention(q, k, v, return_lse=True, **options)
        device.be.attention_vjp(q, k, v, q, lse, q, **options)
        device.be.attention_jvp(q, k, v, q, k, v, **options)

    every_op(0, 0.1, 100, 64)
    variants = set(device.variants)
    row, key = dropout.counters(0)
    for counter in (0, 1, 16, 2**31, 2**32 - 1):  # Triton tells each of these from the others.
        seed = dropout.shifted(0, queries=counter - row, keys=counter - key)
        every_op(seed, 0.5 if counter else 1, 128 + counter % 300, 128)
    assert device.variants == variants


def test_the_dropout_mask_is_numpys():
    p = anyattn.get_backend("cuda-emulated")._p
    rows = dropout.row_words(5, range(2), range(3), range(40))
    keys = dropout.key_words(5, range(99))
    words = [torch.from_numpy(x.view(np.int32)) for x in (rows, keys)]
    for threshold in (0, 1_677_722, 2**24 - 1, 2**24):
        wanted = dropout.mix(rows + keys) >> 8 >= threshold
        np.testing.assert_array_equal(p.dropout_mask(*words, threshold), wanted)


@pytest.mark.parametrize("queries", [1, 20])
def test_each_key_gets_the_center_of_its_run(queries):
    """The runs are of one key, of part of a tile and of several, and one lies past the keys."""
    be, (q, k, v) = Recorder().be, qkv(queries, 300, 24, (4, 2), 2, torch.bfloat16)
    first_keys = np.array([0, 1, 2, 63, 64, 65, 250, 999, 0, 128])
    vectors = (300 + normal(24, 2, 10, dtype=torch.float32)).permute(1, 2, 0)
    centers = KeyCenters(vectors, first_keys, np.array([0, 8, 10]))
    cache = be.create_cache(2, 2, 300, 24, codec="int8")
    be.update_cache(cache, k, v, lengths=[300, 140])
    (kernel,) = be._dispatcher.kernels["cache_attention"]

    def bind(call):
        run = kernel.bind(call._replace(key_centers=centers))
        return lambda call: run(call._replace(key_centers=centers))

    centered = anyattn.Kernel(name="centered", op=kernel.op, bind=bind, features=kernel.features)
    out, (k, v) = be.with_kernels(centered).cache_attention(q, cache), be.get_cache(cache)
    k = k.double() + torch.stack([vectors[:, centers.of_keys(b, range(300))] for b in range(2)])
    assert_close(out, exact(q, k, v, causal=True, kv_lengths=[300, 140]))
