"""The tape's gradients are torch autograd's, and nothing gives a silent zero."""

import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from helpers import need
from torch.nn import functional as F

import anyattn
from anyattn.tape.rule import RULES

RNG = np.random.default_rng(0)
QKV = (2, 4, 5, 6), (2, 2, 7, 6), (2, 2, 7, 3)
HIDDEN = RNG.random((5, 7)) < 0.7
IDS = RNG.integers(6, size=(3, 700))
INV_FREQ = np.array([1.0, 0.3])
DELTA_SHAPES = (2, 1, 5, 4), (2, 1, 5, 4), (2, 2, 5, 3), (2, 2, 5), (2, 2, 5), (2, 2, 4, 3)


def gradients(be, program, arrays, dtype="float64"):
    tape = anyattn.Tape(be)
    handles = [tape.watch(be.asarray(x, dtype)) for x in arrays]
    y = program(tape, *handles)
    weights = np.random.default_rng(1).normal(size=be.shape(tape.value(y)))
    weights = be.asarray(weights, be.dtype_of(tape.value(y)))
    found = tape.gradient(tape.sum(tape.mul(y, weights)), handles)
    assert all(be.dtype_of(g) == dtype for g in found)
    return [be.to_numpy(g) for g in found], be.to_numpy(weights).astype(np.float64)


def differences(be, program, arrays, weights):
    """Central differences of the backend's own ops, along one random direction an input."""
    for i, x in enumerate(arrays):
        direction = np.random.default_rng(2).normal(size=x.shape)
        ends = (
            program(be, *arrays[:i], np.asarray(x + step * direction), *arrays[i + 1 :])
            for step in (1e-6, -1e-6)
        )
        yield direction, (np.subtract(*ends) * weights).sum() / 2e-6


def options_with(bias, sinks):
    return {"bias": bias, "sinks": sinks, "softcap": 2, "scale": 0.4, "mask": HIDDEN}


def positive(t, x):
    return t.add(t.mul(x, x), 1)


def both_results(t, out, state):
    return t.add(t.mul(out, out), t.sum(t.tanh(state)))


def delta_rule(t, q, k, v, g, beta, state):
    gates = t.mul(t.sigmoid(g), -1), t.sigmoid(beta)
    return both_results(t, *t.gated_delta_rule(q, k, v, *gates, state=state, normalize=True))


def causal_conv(t, *inputs):
    options = {"state": inputs[3], "activation": "silu", "cu_seqlens": [0, 1, 6]}
    return both_results(t, *t.causal_conv1d(*inputs[:3], **options))


PROGRAMS = {
    "gated_delta_rule": (delta_rule, *DELTA_SHAPES),
    "causal_conv1d": (causal_conv, (1, 6, 5), (5, 3), (5,), (2, 2, 5)),
    **{
        op: (lambda t, x, op=op: getattr(t, op)(x), (3, 5))
        for op in "relu sigmoid tanh gelu silu mish exp contiguous softmax mean sum".split()  # noqa: SIM905
    },
    **{
        op: (lambda t, a, b, op=op: getattr(t, op)(a, b), (3, 1, 5), (4, 1))
        for op in ("add", "sub", "mul", "div")
    },
    "mul-by-itself": (lambda t, x: t.sub(2, t.mul(x, x)), ()),
    "log": (lambda t, x: t.log(positive(t, x)), (4,)),
    "sqrt": (lambda t, x: t.sqrt(positive(t, x)), (4,)),
    "leaky_relu": (lambda t, x: t.leaky_relu(x, 0.3), (9,)),
    "elu": (lambda t, x: t.elu(x, alpha=2), (9,)),
    "softplus": (lambda t, x: t.softplus(x, 3), (9,)),
    "gelu-tanh": (lambda t, x: t.gelu(x, "tanh"), (9,)),
    "softmax-axis": (lambda t, x: t.softmax(x, 0), (3, 5)),
    "log_softmax": (lambda t, x: t.log_softmax(x, axis=0), (3, 5)),
    "sum-axes": (lambda t, x: t.sum(x, (0, -1)), (3, 4, 5)),
    "mean-kept": (lambda t, x: t.mean(x, 1, keepdims=True), (3, 4, 5)),
    "reshape": (lambda t, x: t.reshape(x, (-1, 2)), (3, 4)),
    "cast": (lambda t, x: t.cast(x, "float64"), (3,)),
    "permute": (lambda t, x: t.permute(x, (-1, 0, 1)), (3, 4, 5)),
    "transpose": (lambda t, x: t.transpose(x, 0), (3, 4, 5)),
    "expand": (lambda t, x: t.expand(x, (2, -1, 4)), (3, 1)),
    "slice": (lambda t, x: t.slice(x, -1, 1, -1, 2), (3, 8)),
    "take": (lambda t, x: t.take(x, [[4, 0], [4, 2]], 1), (3, 5, 2)),
    "take-once": (lambda t, x: t.take(x, [4, 0], -1), (3, 5)),
    "embedding": (lambda t, w: t.embedding(IDS, w), (8, 3)),
    "matmul": (lambda t, a, b: t.matmul(a, b), (2, 1, 3, 4), (5, 4, 2)),
    "matmul-row": (lambda t, a, b: t.matmul(a, b), (4,), (5, 4, 2)),
    "matmul-column": (lambda t, a, b: t.matmul(a, b), (5, 3, 4), (4,)),
    "bmm": (lambda t, a, b: t.bmm(a, b), (2, 3, 4), (2, 4, 5)),
    "bmm_nt": (lambda t, a, b: t.bmm_nt(a, b), (2, 3, 4), (2, 5, 4)),
    "bmm_tn": (lambda t, a, b: t.bmm_tn(a, b), (2, 4, 3), (2, 4, 5)),
    "linear": (lambda t, *x: t.linear(*x), (2, 3, 4), (5, 4), (5,)),
    "linear-vector": (lambda t, *x: t.linear(*x), (4,), (5, 4)),
    "rms_norm": (lambda t, *x: t.rms_norm(*x, eps=0.1), (2, 3, 4), (4,)),
    "layer_norm": (lambda t, *x: t.layer_norm(*x), (2, 3, 4), (4,), (4,)),
    "layer_norm-bare": (lambda t, x: t.layer_norm(x), (3, 4)),
    "rope": (lambda t, x: t.rope(x, [3, 9, 4], rotary_dim=4, inv_freq=INV_FREQ), (2, 2, 3, 6)),
    "rope-interleaved": (lambda t, x: t.rope(x, [3, 9], base=9, interleaved=True), (2, 2, 2, 6)),
    "dropout": (lambda t, x: t.dropout(x, 0.4, True, seed=3), (40,)),
    "split_heads": (lambda t, x: t.split_heads(x, 3), (2, 4, 6)),
    "merge_heads": (lambda t, x: t.merge_heads(x), (2, 3, 4, 5)),
    "softmax_scaled_masked": (lambda t, x, m: t.softmax_scaled_masked(x, 0.5, m), (2, 5, 7), (7,)),
    "attention_weights": (
        lambda t, q, k, *x: t.attention_weights(q, k, **options_with(*x)), *QKV[:2], (5, 7), (4,),
    ),
    "attention": (
        lambda t, q, k, v, *x: t.attention(q, k, v, **options_with(*x)), *QKV, (4, 1, 7), (4,),
    ),
    "attention-constant-bias": (lambda t, *x: t.attention(*x, bias=HIDDEN * 2.0), *QKV),
    "attention-sparse-dropout": (
        lambda t, *x: t.attention(*x, key_range=(1, [3, 7, 7, 5, 6]), dropout_p=0.3, seed=5), *QKV,
    ),
    "flash_attention": (lambda t, *x: t.flash_attention(*x, None, 0.3, True, q_offset=0), *QKV),
    "grouped_query_attention": (lambda t, *x: t.grouped_query_attention(*x, num_kv_groups=2), *QKV),
    "multi_query_attention": (
        lambda t, q, kv: t.multi_query_attention(q, kv, kv), QKV[0], (2, 1, 7, 6),
    ),
    "sliding_window_attention": (lambda t, *x: t.sliding_window_attention(*x, 3), *QKV),
}  # fmt: skip


def test_every_rule_has_a_program():
    assert {name.partition("-")[0] for name in PROGRAMS} == set(RULES)


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_rule_matches_differences(cpu, name):
    program, *shapes = PROGRAMS[name]
    arrays = [np.random.default_rng(i).normal(size=shape) for i, shape in enumerate(shapes)]
    found, weights = gradients(cpu, program, arrays)
    slopes = differences(cpu, program, arrays, weights)
    for x, g, (direction, slope) in zip(arrays, found, slopes, strict=True):
        assert g.shape == x.shape
        assert (g * direction).sum() == pytest.approx(slope, rel=1e-6, abs=1e-8)


BLOCK = (2, 9, 16), (16,), (16,), *[(16, 16)] * 4, (16,), (32, 16), (32,), (16, 32)


def our_block(t, x, gain, shift, wq, wk, wv, wo, gain2, up, up_bias, down, fused):
    normed = t.layer_norm(x, gain, shift)
    q, k, v = (t.split_heads(t.linear(normed, w), 2) for w in (wq, wk, wv))
    q, k = t.rope(q, np.arange(9)), t.rope(k, np.arange(9))
    if fused:
        mixed = t.flash_attention(q, k, v, causal=True)
    else:
        mixed = t.matmul(t.attention_weights(q, k, causal=True), v)
    x = t.add(x, t.linear(t.merge_heads(mixed), wo))
    return t.log_softmax(
        t.add(x, t.linear(t.gelu(t.linear(t.rms_norm(x, gain2), up, up_bias)), down))
    )


def torch_block(x, gain, shift, wq, wk, wv, wo, gain2, up, up_bias, down):
    normed = F.layer_norm(x, (16,), gain, shift)
    q, k, v = (F.linear(normed, w).unflatten(2, (2, 8)).transpose(1, 2) for w in (wq, wk, wv))
    turns = torch.exp(1j * torch.arange(9)[:, None] * 10000 ** -(torch.arange(4).double() / 4))
    q, k = (torch.complex(*z.chunk(2, 3)) * turns for z in (q, k))
    q, k = (torch.cat([z.real, z.imag], 3) for z in (q, k))
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    x = x + F.linear(mixed.transpose(1, 2).flatten(2), wo)
    hidden = F.gelu(F.linear(F.rms_norm(x, (16,), gain2, 1e-6), up, up_bias))
    return F.log_softmax(x + F.linear(hidden, down), -1)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("backend", "dtype", "error"),
    [
        ("cpu", "float64", 1e-12),
        ("cpu", "float32", 1e-5),
        ("cpu", "bfloat16", 0.05),
        ("boxed", "float32", 1e-5),
    ],
)
def test_a_transformer_block_matches_torch(request, backend, dtype, error, fused):
    be, rng = request.getfixturevalue(backend), np.random.default_rng(3)
    arrays = [rng.normal(size=shape) * (0.3 if len(shape) == 2 else 1) for shape in BLOCK]
    found, weights = gradients(be, lambda *args: our_block(*args, fused), arrays, dtype)
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    right = torch.autograd.grad(torch_block(*tensors), tensors, torch.from_numpy(weights))
    for g, expected in zip(found, right, strict=True):
        assert np.abs(g.astype(float) - expected.numpy()).max() <= error * expected.abs().max()


@pytest.mark.parametrize("op", ["gelu", "silu", "mish", "elu", "softplus", "relu"])
def test_slopes_stay_finite_in_the_tails(cpu, op):
    tape = anyattn.Tape(cpu)
    x = tape.watch(np.float32([-3e38, -1e20, 1e20, 1e38]))
    assert tape.gradient(tape.sum(getattr(tape, op)(x)), [x])[0].tolist() == [0, 0, 1, 1]


def test_unseeded_dropout_drops_the_same_elements_backward(cpu):
    tape = anyattn.Tape(cpu)
    x = tape.watch(np.ones(200, np.float32))
    y = tape.dropout(x, 0.5, True)
    assert tape.gradient(tape.sum(y), [x])[0].tolist() == tape.value(y).tolist()


def test_gradients_of_inner_handles_and_a_second_time(cpu):
    tape = anyattn.Tape(cpu)
    x = tape.watch(np.float32([1, 2]))
    y = tape.mul(x, 3)
    loss = tape.sum(tape.mul(y, y))
    for _ in range(2):
        assert [g.tolist() for g in tape.gradient(loss, [y, x, loss])] == [[6, 12], [18, 36], 1]


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda t, x: t.conv2d, AttributeError, "no rule for conv2d"),
        (lambda t, x: x + 1, TypeError, "no array"),
        (lambda t, x: np.ones(3) * x, TypeError, "no array"),
        (lambda t, x: np.asarray(x), TypeError, "no array"),
        (lambda t, x: anyattn.get_backend("cpu").relu(x), TypeError, "Handle"),
        (lambda t, x: t.relu(t.value(x)), TypeError, "no handle"),
        (lambda t, x: t.relu(x, 1), TypeError, "too many"),
        (lambda t, x: t.cast(x, "int32"), TypeError, "no gradient"),
        (lambda t, x: t.attention(x, x, x, mask=x), TypeError, "mask is a handle"),
        (lambda t, x: t.attention(x, x, x, return_lse=True), ValueError, "return_lse"),
        (lambda t, x: t.gradient(x, [x]), ValueError, "reduce it"),
        (lambda t, x: t.gradient(t.sum(x), x), TypeError, "in a list"),
        (lambda t, x: t.gradient(t.sum(x), [t.watch(np.ones(1), "w")]), ValueError, "depend on.*w"),
        (lambda t, x: anyattn.Tape(anyattn.get_backend("cpu")).relu(x), ValueError, "another tape"),
        (lambda t, x: t.watch(np.arange(3)), TypeError, "float array"),
        (lambda t, x: anyattn.Tape("cpu"), TypeError, "get_backend"),
    ],
)
def test_misuse_raises(cpu, misuse, error, words):
    tape = anyattn.Tape(cpu)
    with pytest.raises(error, match=words) as raised:
        misuse(tape, tape.watch(np.ones((1, 1, 2, 2), np.float32)))
    assert isinstance(raised.value, anyattn.AnyAttnError)


def test_graphviz_draws_ops_options_and_names_as_text(cpu):
    need("dot", "graphviz")
    tape, name = anyattn.Tape(cpu), '"]; x -> y [label="\\N &amp; <b>é\\'
    x = tape.watch(np.ones((1, 1, 2, 2), np.float32), name)
    tape.attention(x, x, x, causal=True, window=(3, 0))
    svg = subprocess.check_output(["dot", "-Tsvg"], input=tape.to_dot().encode())
    texts = [each.text for each in ElementTree.fromstring(svg).findall(".//{*}text")]
    shape = "float32[1, 1, 2, 2]"
    labels = [name, shape, "attention", "causal=True", "window=(3, 0)", shape, "q", "k", "v"]
    assert sorted(texts) == sorted(labels)


def test_a_half_precision_weight_beside_float32_x(cpu):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3, 5), np.float32)
    weight, bias = (rng.normal(size=shape).astype(np.float16) for shape in ((4, 5), 4))
    tape, g = anyattn.Tape(cpu), rng.standard_normal((3, 4), np.float32)
    handles = [tape.watch(each) for each in (x, weight, bias)]
    found = tape.gradient(tape.sum(tape.mul(tape.linear(*handles), g)), handles)
    assert [each.dtype for each in found] == [np.float32, np.float16, np.float16]
    rights = g @ weight, g.T @ x, g.sum(0)
    for ours, right, error in zip(found, rights, (1e-5, 1e-3, 1e-3), strict=True):
        np.testing.assert_allclose(ours, right, rtol=error)
