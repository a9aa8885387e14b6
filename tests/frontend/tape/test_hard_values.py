"""The tape's gradients survive overwritten arrays, huge entries, hidden keys and rounding."""

import numpy as np
import pytest

import anyattn


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def model_gradients(be, overwrite):
    """Every array and list that the tape is given or gives goes through `overwrite`."""
    x, weight, bias = normal(1, 2, 5, 4), normal(4, 4, seed=1), normal(5, 5, seed=2)
    mask, stops, positions = np.tri(5, dtype=bool), np.array([1, 2, 3, 3, 5]), [0, 3, 4, 7, 9]
    indices, lengths = np.array([0, 3, 3]), [4]
    tape = anyattn.Tape(be)
    handles = [tape.watch(be.asarray(each)) for each in (x, weight)]
    view = tape.transpose(handles[1])
    turned = tape.rope(tape.linear(handles[0], view), positions)
    options = {"mask": be.asarray(mask), "bias": be.asarray(bias), "kv_lengths": lengths}
    out = tape.attention(turned, turned, handles[0], key_range=(None, stops), **options)
    y = tape.exp(tape.take(out, indices, 3))
    loss = tape.sum(tape.mul(y, y))
    results = [be.to_numpy(tape.value(each)) for each in (view, turned, out, y)]
    for each in (x, weight, bias, mask, stops, positions, indices, lengths, *results):
        overwrite(each)
    return [be.to_numpy(g) for g in tape.gradient(loss, handles)]


@pytest.mark.parametrize("backend", ["cpu", "boxed"])
def test_overwriting_operands_options_and_results_changes_no_gradient(request, backend):
    def overwrite(x):
        x[:] = [1] * len(x) if isinstance(x, list) else 1

    be = request.getfixturevalue(backend)
    right = model_gradients(be, lambda x: None)
    for g, expected in zip(model_gradients(be, overwrite), right, strict=True):
        assert expected.any()
        np.testing.assert_array_equal(g, expected)


def test_each_op_sees_a_reused_buffer_as_it_was_then(cpu):
    tape, buffer = anyattn.Tape(cpu), np.float32([1, 2])
    x = tape.watch(np.ones(2, np.float32))
    first = tape.mul(x, buffer)
    buffer *= 10
    loss = tape.sum(tape.add(first, tape.mul(x, buffer)))
    assert tape.gradient(loss, [x])[0].tolist() == [11, 22]


def test_gradients_share_no_memory(cpu):
    tape = anyattn.Tape(cpu)
    a, b = (tape.watch(np.ones(2, np.float32)) for _ in "ab")
    da, db = tape.gradient(tape.sum(tape.mul(tape.add(a, b), 3)), [a, b])
    da *= 0
    assert db.tolist() == [3, 3]


def test_a_broadcast_array_is_copied_at_its_own_size(cpu):
    tape = anyattn.Tape(cpu)
    x = tape.watch(np.broadcast_to(np.float32([1, 2]), (2**40, 2)))
    assert tape.value(tape.slice(x, 0, 0, 1)).tolist() == [[1, 2]]


def gradients(be, program, arrays, g):
    tape = anyattn.Tape(be)
    handles = [tape.watch(x) for x in arrays]
    y = program(tape, *handles)
    return tape.gradient(tape.sum(tape.mul(y, g.astype(arrays[0].dtype))), handles)


@pytest.mark.parametrize("op", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize("size", [2.0**-100, 2.0**100])
def test_a_norms_gradient_follows_the_size_of_its_entries(cpu, op, size):
    def norm(tape, x):
        return getattr(tape, op)(x, eps=0)

    x, g = normal(3, 40), normal(3, 40, seed=1)
    (scaled,), (plain,) = (gradients(cpu, norm, [each], g) for each in (x * size, x))
    np.testing.assert_allclose(scaled * size, plain, atol=1e-6)


def test_layer_norm_of_equal_entries_gives_its_weight_no_gradient(cpu):
    arrays = np.full(4096, 1000.1, np.float32), np.ones(4096, np.float32)
    assert not gradients(cpu, lambda t, *x: t.layer_norm(*x), arrays, normal(4096))[1].any()


def test_a_spoilt_row_of_weights_reaches_no_key_that_it_doesnt_see(cpu):
    def weights(tape, q, k):
        return tape.attention_weights(q, k, key_range=([0, 0, 2, 2], [2, 2, 4, 4]), softcap=3)

    q, k, g = normal(1, 1, 4, 8), normal(1, 1, 4, 8, seed=1), normal(4, 4)
    right = gradients(cpu, weights, [q, k], g)
    k[0, 0, 0], g[2:, :2] = np.nan, np.inf
    for found, expected in zip(gradients(cpu, weights, [q, k], g), right, strict=True):
        assert np.isnan(found[0, 0, :2]).all()
        np.testing.assert_array_equal(found[0, 0, 2:], expected[0, 0, 2:])


@pytest.mark.parametrize("op", ["attention", "attention_weights", "softmax_scaled_masked"])
def test_a_float32_bias_beside_bfloat16_gets_an_unrounded_gradient(cpu, op):
    def program(tape, x, bias):
        if op == "softmax_scaled_masked":
            return tape.softmax_scaled_masked(x, 1, bias)
        return getattr(tape, op)(*[x] * (3 if op == "attention" else 2), scale=0.02, bias=bias)

    x, g = (cpu.cast(normal(1, 1, 64, 64, seed=seed) + 4, "bfloat16") for seed in (0, 1))
    half, right = (
        gradients(cpu, program, [each, normal(64, 64)], g)[1] for each in (x, x.astype(np.float64))
    )
    np.testing.assert_allclose(half, right, atol=1e-4 * np.abs(right).max())
