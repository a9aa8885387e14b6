"""`anyattn.torch`: torch's meaning, its transforms, and no copies."""

import logging

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing import assert_close

import anyattn
from anyattn.torch import attention, operators, scaled_dot_product_attention
from anyattn.torch.arguments import flattened
from anyattn.torch.bridge import Bridge

QKV = (2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 6)


def tensors(*shapes, dtype=torch.float32, grad=True):
    generator = torch.Generator().manual_seed(len(shapes))
    return [torch.randn(s, generator=generator).to(dtype).requires_grad_(grad) for s in shapes]


def theirs(*args, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*args, **options)


EMPTY_ROW = torch.arange(35).reshape(5, 7) % 3 * torch.arange(5)[:, None] > 0
SAME = (2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 6)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        (SAME, {}),
        (SAME, {"is_causal": True, "scale": 0.2}),
        (((2, 4, 9, 8), *SAME[1:]), {"is_causal": True}),
        (SAME, {"attn_mask": EMPTY_ROW}),
        (SAME, {"attn_mask": causal_lower_right(5, 7)}),
        (SAME, {"attn_mask": causal_upper_left(5, 7)}),
        ((*SAME, (2, 1, 5, 7)), {}),
        (QKV, {"enable_gqa": True, "is_causal": True}),
        ((QKV[0], QKV[1], (2, 1, 7, 6)), {"enable_gqa": True}),
        (((2, 6, 5, 8), (2, 2, 7, 8), (2, 3, 7, 6)), {"enable_gqa": True}),
        (((5, 8), (7, 8), (7, 6)), {}),
        (((3, 5, 8), (3, 7, 8), (3, 7, 6), (3, 1, 7)), {}),
        (((3, 2, 4, 5, 8), (2, 1, 7, 8), (3, 1, 4, 7, 6), (2, 1, 5, 7)), {}),
        (((1, 1, 5, 8), *SAME[1:]), {}),
        (((0, 4, 5, 8), (0, 4, 7, 8), (0, 4, 7, 6)), {}),
    ],
)
def test_the_drop_in_gives_torchs_results_and_gradients(shapes, options):
    inputs = tensors(*shapes)
    ours, right = (f(*inputs, **options) for f in (scaled_dot_product_attention, theirs))
    assert_close(ours, right)
    assert_close(*(torch.autograd.grad(x.sin().sum(), inputs) for x in (ours, right)))


def with_every_option(q, k, v, bias, sinks, mask, return_lse=False):
    return attention(
        q, k, v, bias=bias, sinks=sinks, mask=mask, causal=True, window=(4, 0), softcap=3.0,
        alibi_slopes=torch.linspace(0, 0.3, 4), q_offset=[1, 2], kv_lengths=torch.tensor([7, 5]),
        q_lengths=5, scale=0.5, return_lse=return_lse,
    )  # fmt: skip


EVERY = *QKV, (5, 7), (4,), (2, 1, 1, 7)


def test_every_option_reaches_the_backend(cpu):
    inputs = tensors(*EVERY, grad=False)
    q, k, v, bias, sinks, mask = (x.numpy() for x in inputs)
    right = cpu.attention(
        q, k, v, bias=bias, sinks=sinks, mask=mask, causal=True, window=(4, 0), softcap=3,
        alibi_slopes=np.linspace(0, 0.3, 4), q_offset=[1, 2], kv_lengths=[7, 5], scale=0.5,
        return_lse=True,
    )  # fmt: skip
    assert_close(with_every_option(*inputs, True), tuple(map(torch.from_numpy, right)))


def test_derivatives_match_differences_in_both_modes():
    inputs = tensors(*EVERY, dtype=torch.float64)
    assert torch.autograd.gradcheck(
        with_every_option, inputs, check_forward_ad=True, fast_mode=True
    )
    assert torch.autograd.gradcheck(lambda *x: with_every_option(*x, True), inputs, fast_mode=True)


def test_func_transforms_match_torchs():
    q, k, v, *tangents = tensors(*SAME, *SAME, grad=False)
    for transform in (
        lambda f: torch.func.jvp(f, (q, k, v), tuple(tangents)),
        lambda f: torch.func.jvp(lambda k: f(q, k, v, is_causal=True), (k,), (tangents[1],)),
        lambda f: torch.func.grad(lambda q: f(q, k, v).square().sum())(q),
        lambda f: torch.func.vmap(f)(q, k, v),
        lambda f: torch.func.jacrev(f)(q[0, 0], k[0, 0], v[0, 0]),
    ):
        assert_close(transform(scaled_dot_product_attention), transform(theirs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_cpu_tensors_reach_the_simd_kernels_with_no_copy(caplog, dtype):
    q, k, v = (x.transpose(1, 2) for x in tensors(*[(2, 5, 4, 8)] * 3, dtype=dtype))
    with caplog.at_level(logging.DEBUG, "anyattn"):
        out = attention(q, k, v, mask=torch.zeros(5, 5), bias=None)
        out.sum().backward()
    assert caplog.messages == ["cpu.attention runs on simd", "cpu.attention_vjp runs on simd"]
    assert_close(out, theirs(q.float(), k.float(), v.float()).to(dtype))
    bridge = Bridge(q.device)
    assert bridge.array(q).ctypes.data == q.data_ptr()
    assert bridge.tensor(bridge.array(out)).data_ptr() == out.data_ptr()


def test_a_constant_bias_beside_a_mask_keeps_the_fused_backward(caplog):
    inputs, bias = tensors(*SAME), torch.linspace(0, 2, 7)
    with caplog.at_level(logging.DEBUG, "anyattn"):
        ours = torch.autograd.grad(attention(*inputs, mask=EMPTY_ROW, bias=bias).sum(), inputs)
    assert caplog.messages[-1] == "cpu.attention_vjp runs on simd"
    joined = torch.where(EMPTY_ROW, bias, -torch.inf)
    assert_close(ours, torch.autograd.grad(theirs(*inputs, joined).sum(), inputs))


def test_autocast_casts_as_it_does_for_torch():
    q, k, v = tensors(*SAME)
    with torch.autocast("cpu", torch.bfloat16):
        out = scaled_dot_product_attention(q, k, v.bfloat16())
        assert attention(q.double(), k.double(), v.double()).dtype == torch.float64
    assert torch.equal(out, attention(q.bfloat16(), k.bfloat16(), v.bfloat16()))
    assert torch.autograd.grad(out.sum(), q)[0].dtype == torch.float32


def test_opcheck():
    q, k, v, bias, sinks = tensors(*EVERY[:5])
    options = {"bias": bias, "sinks": sinks, "mask": EMPTY_ROW, "q_offset": 1, "scale": 0.5}
    options |= {"causal": True, "window": (4, 0), "softcap": 3.0, "return_lse": True}
    common = *flattened(q, k, v, options), None, False
    torch.library.opcheck(operators.attention, common)
    common = [x.detach() if isinstance(x, torch.Tensor) else x for x in common]
    out, lse = operators.attention(*common)
    torch.library.opcheck(operators.attention_vjp, (*common, out, lse, out, True, lse))
    torch.library.opcheck(operators.attention_jvp, (*common, *common[:5]))
    torch.library.opcheck(operators.attention_weights, common)


@pytest.mark.slow
def test_compile_takes_the_whole_graph_at_changing_sizes():
    def block(q, k, v):
        out = scaled_dot_product_attention(q.transpose(1, 2), k, v, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2).view(2, -1, 32)

    compiled = torch.compile(block, fullgraph=True)
    for queries in (5, 6):
        inputs = tensors((2, queries, 4, 8), QKV[1], QKV[1])
        ours, right = compiled(*inputs), block(*inputs)
        assert_close(ours, right)
        assert_close(*(torch.autograd.grad(x.sum(), inputs) for x in (ours, right)))


@pytest.mark.slow
def test_compile_takes_every_option_and_forward_mode():
    def tangent(*inputs):
        return torch.func.jvp(with_every_option, inputs, tuple(x.cos() for x in inputs))

    inputs = tensors(*EVERY, grad=False)
    for f in (with_every_option, tangent):
        assert_close(torch.compile(f, fullgraph=True, backend="aot_eager")(*inputs), f(*inputs))


def second_derivative(q, k, v):
    out = attention(q[:1], k[:1], v[:1], cu_seqlens_q=[0, 2, 5], cu_seqlens_k=[0, 3, 7])
    (dq,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    dq.sum().backward()


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (second_derivative, "packed sequences have no second derivatives"),
        (
            lambda *x: attention(*x, alibi_slopes=tensors((4,))[0]).sum().backward(),
            "alibi_slopes has no",
        ),
        (lambda *x: torch.func.jvp(lambda *y: attention(*y, return_lse=True), x, x), "lse has no"),
        (lambda *x: attention(*x, alibi_slopes=anyattn.alibi_slopes(4)), "torch.as_tensor"),
        (lambda *x: attention(*x, window=3), "window is 3"),
        (lambda *x: attention(*x, q_offset="end"), "q_offset"),
        (lambda *x: attention(*x, q_offset=0.5), "q_offset"),
        (lambda *x: attention(*x, mask=EMPTY_ROW.long()), "ambiguous"),
        (lambda q, k, v: attention(q, k.half(), v), "k has dtype float16"),
        (lambda q, k, v: attention(q[0], k, v), "4 axes"),
        (lambda *x: scaled_dot_product_attention(*x), "enable_gqa"),
        (lambda q, k, v: scaled_dot_product_attention(q.repeat(2, 1, 1, 1), k, v), "batch axes"),
    ],
)
def test_misuse_raises(misuse, words):
    with pytest.raises(anyattn.AnyAttnError, match=words):
        misuse(*tensors(*QKV))


def test_numpy_scalars_are_options():
    inputs = tensors(*QKV)
    options = {"scale": np.float32(0.5), "causal": np.True_, "window": np.array([2, 0])}
    assert torch.equal(
        attention(*inputs, q_offset=np.int32(1), kv_lengths=np.array([7, 3]), **options),
        attention(*inputs, q_offset=1, kv_lengths=[7, 3], scale=0.5, causal=True, window=(2, 0)),
    )
