"""The gated delta rule and the causal convolution on tensors."""

import pytest
import torch
from torch.nn import functional as F

from anyattn import ArgumentError, ArgumentTypeError
from anyattn.torch import causal_conv1d, gated_delta_rule


def delta_inputs(dtype=torch.float32, tokens=37, sequences=1, per_channel=False, dim=8):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, tokens, heads, dim).transpose(1, 2) for heads in (2, 2, 4))
    g, beta = -torch.rand(1, 4, tokens, *[dim] * per_channel), torch.rand(1, 4, tokens)
    state = torch.randn(sequences, 4, dim, dim)
    return [x.to(dtype).requires_grad_() for x in (q, k, v, g, beta, state)]


def conv_inputs(dtype=torch.float32, sequences=1):
    torch.manual_seed(0)
    shapes = (1, 9, 6), (6, 4), (6,), (sequences, 3, 6)
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def delta(*inputs, **options):
    return gated_delta_rule(*inputs[:5], state=inputs[5], normalize=True, **options)


def conv(*inputs, **options):
    return causal_conv1d(*inputs[:3], state=inputs[3], activation="silu", **options)


def delta_by_loop(q, k, v, g, beta, state):
    q, k = ((x * (x.square().sum(-1, True) + 1e-6).rsqrt()).repeat_interleave(2, 1) for x in (q, k))
    outs = []
    for t in range(q.shape[2]):
        state = state * g[:, :, t].exp().reshape(1, 4, -1, 1)
        update = beta[:, :, t, None, None] * (v[:, :, t, None] - k[:, :, t, None] @ state)
        state = state + k[:, :, t, :, None] * update
        outs.append(q[:, :, t, None] @ state * q.shape[3] ** -0.5)
    return torch.cat(outs, 2), state


def conv_by_torch(x, weight, bias, state):
    joined = torch.cat([state, x], 1)
    return F.silu(F.conv1d(joined.mT, weight[:, None], bias, groups=6)).mT, joined[:, -3:]


def with_gradients(function, inputs, used=(0, 1)):
    results = function(*inputs)
    loss = sum(results[i].sin().sum() for i in used)
    return *results, *torch.autograd.grad(loss, inputs, materialize_grads=True)


@pytest.mark.parametrize("used", [(0, 1), (0,), (1,)])
def test_results_and_gradients_are_those_of_plain_torch(used):
    for ours, theirs, inputs in (
        (delta, delta_by_loop, delta_inputs()),
        (delta, delta_by_loop, delta_inputs(per_channel=True)),
        (delta, delta_by_loop, delta_inputs(torch.float64)),
        (conv, conv_by_torch, conv_inputs()),
    ):
        torch.testing.assert_close(*(with_gradients(f, inputs, used) for f in (ours, theirs)))


def test_the_output_lies_as_v_does_and_may_be_changed_in_place():
    inputs = delta_inputs()
    with torch.no_grad():
        unrecorded = delta(*inputs)[0]
    out = delta(*inputs)[0]
    assert torch.equal(out, unrecorded)
    assert out.stride() == unrecorded.stride() == inputs[2].stride()
    out.mul_(2).sum().backward()
    right = torch.autograd.grad(2 * delta_by_loop(*inputs)[0].sum(), inputs[0])[0]
    torch.testing.assert_close(inputs[0].grad, right)


def test_packed_calls_compile_whole_and_follow_their_bounds():
    def both(*inputs, bounds):
        out, state = delta(*inputs[:6], cu_seqlens=bounds, scale=0.5)
        mixed, held = conv(*inputs[6:], cu_seqlens=bounds)
        return out + mixed.sum(), state + held.sum()

    compiled = torch.compile(both, backend="aot_eager", fullgraph=True)
    inputs = [*delta_inputs(tokens=9, sequences=2), *conv_inputs(sequences=2)]
    for bounds in map(torch.tensor, ([0, 2, 9], [0, 5, 8])):
        torch.testing.assert_close(
            *(
                with_gradients(lambda *x, f=f, b=bounds: f(*x, bounds=b), inputs)
                for f in (compiled, both)
            )
        )


def test_the_operators_declare_their_results():
    inputs, bounds, ops = delta_inputs(tokens=5), torch.tensor([0, 5]), torch.ops.anyattn
    checks = {"test_utils": ("test_schema", "test_faketensor")}
    for op, args in (
        ("gated_delta_rule", (*inputs, bounds, None, True, True)),
        ("gated_delta_rule", (*inputs[:5], None, None, 0.5, False, False)),
        ("causal_conv1d", (*conv_inputs()[:2], None, None, None, "silu")),
    ):
        args = [x.detach() if isinstance(x, torch.Tensor) else x for x in args]
        torch.library.opcheck(getattr(ops, op).default, args, **checks)
        vjp = getattr(ops, f"{op}_vjp").default
        torch.library.opcheck(vjp, (*args, *getattr(ops, op)(*args)), **checks)


def test_autocast_leaves_gates_weights_and_the_delta_state_in_float32():
    inputs, others = delta_inputs(), conv_inputs()
    with torch.autocast("cpu", torch.bfloat16):
        found = with_gradients(delta, inputs), with_gradients(conv, others)
    right = (
        with_gradients(lambda *x: delta(*(y.bfloat16() for y in x[:3]), *x[3:]), inputs),
        with_gradients(lambda x, w, b, s: conv(x.bfloat16(), w, b, s.bfloat16()), others),
    )
    torch.testing.assert_close(found, right, rtol=0, atol=0)


def test_torch_func_gives_the_same_gradient():
    q, *others = delta_inputs(tokens=5)
    found = torch.func.grad(lambda q: delta(q, *others)[0].sum())(q)
    torch.testing.assert_close(found, torch.autograd.grad(delta(q, *others)[0].sum(), q)[0])


def test_what_cant_be_differentiated_is_refused():
    x, *others = conv_inputs()
    (gradient,) = torch.autograd.grad(conv(x, *others)[0].sum(), x, create_graph=True)
    with pytest.raises(ArgumentError, match="no second derivative"):
        gradient.sum().backward()
    with pytest.raises(ArgumentError, match="no forward derivative"):
        torch.func.jvp(lambda x: conv(x, *others), (x,), (x,))
    with pytest.raises(ArgumentTypeError, match="weight is"):
        causal_conv1d(x, others[0].detach().numpy())
    with pytest.raises(ArgumentError, match="activation"):
        causal_conv1d(x, others[0], activation=F.silu)
