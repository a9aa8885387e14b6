"""Second and third derivatives, against differences and against torch's math kernel."""

import pytest
import torch
from torch.func import grad, hessian, jacfwd, jacrev
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import anyattn
from anyattn.torch import attention, patch, scaled_dot_product_attention

pytestmark = pytest.mark.filterwarnings(
    "ignore:There is a performance drop", "ignore::DeprecationWarning"
)


def leaves(*shapes, dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def theirs(*args, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*args, **options)


def penalty_gradients(out, inputs):
    gradients = torch.autograd.grad(out.sin().sum(), inputs, create_graph=True)
    return torch.autograd.grad(sum(x.square().sum() for x in gradients), inputs)


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True, "window": (2, 0), "softcap": 1.5, "q_offset": [-1, 1], "scale": 0.7},
        {"dropout_p": 0.3, "seed": 7, "alibi_slopes": torch.linspace(0, 1, 4), "q_lengths": [2, 3]},
        {"mask": torch.arange(15).view(3, 5) % 3 > 0, "key_range": (1, 4), "kv_lengths": [5, 3]},
    ],
)
def test_second_derivatives_match_differences_with_every_option(options):
    def call(q, k, v, bias, sinks):
        out, lse = attention(q, k, v, bias=bias, sinks=sinks, return_lse=True, **options)
        return out, lse.nan_to_num(neginf=0)

    inputs = leaves((2, 4, 3, 2), (2, 2, 5, 2), (2, 2, 5, 3), (3, 5), (4,))
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


@pytest.mark.parametrize(
    "transform",
    [
        hessian,
        lambda f: jacrev(jacrev(f)),
        lambda f: jacrev(jacfwd(f)),
        lambda f: jacfwd(jacfwd(f)),
        lambda f: grad(lambda x: grad(lambda y: grad(f)(y).square().sum())(x).square().sum()),
        lambda f: jacfwd(hessian(f)),
        lambda f: jacfwd(jacfwd(jacfwd(f))),
        lambda f: lambda x: torch.autograd.functional.hessian(f, x, vectorize=True),
    ],
)
def test_modes_nest_as_torchs_do(transform):
    x = leaves((1, 1, 2, 2))[0].detach()
    found, right = (
        transform(lambda x, f=f: f(x, x.cos(), x, is_causal=True).sin().sum())(x)
        for f in (scaled_dot_product_attention, theirs)
    )
    assert_close(found, right)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_a_gradient_penalty_has_the_forward_passs_dropout(dtype, tolerance):
    inputs = leaves(*[(2, 2, 6, 6)] * 3, dtype=dtype)
    torch.manual_seed(1)
    eye = torch.eye(6, dtype=dtype).expand(2, 2, 6, 6)
    stays = scaled_dot_product_attention(*inputs[:2], eye, dropout_p=0.25) != 0
    torch.manual_seed(1)
    found = penalty_gradients(scaled_dot_product_attention(*inputs, dropout_p=0.25), inputs)
    q, k, v = wide = [x.detach().double().requires_grad_() for x in inputs]
    right = penalty_gradients(((q @ k.mT / 6**0.5).softmax(3) * stays / 0.75) @ v, wide)
    for x, y in zip(found, right, strict=True):
        assert (x - y).norm() < tolerance * y.norm()


def test_what_a_hidden_key_holds_reaches_no_second_derivative():
    q, k, v = leaves((1, 1, 3, 2), (1, 1, 4, 2), (1, 1, 4, 2))
    padded = (torch.cat([x, torch.full_like(x, torch.nan)], 2) for x in (k, v))
    found = penalty_gradients(attention(q, *padded, kv_lengths=[4]), (q, k, v))
    assert_close(found, penalty_gradients(theirs(q, k, v), (q, k, v)))


def test_slopes_have_no_second_derivative_either():
    q, slopes = leaves((1, 2, 3, 2), (2,))
    _, tangent = torch.func.jvp(lambda x: attention(x, x, x, alibi_slopes=slopes), (q,), (q,))
    with pytest.raises(anyattn.ArgumentError, match="alibi_slopes has no"):
        tangent.sum().backward()


def test_a_default_encoder_layer_takes_a_gradient_penalty_under_the_patch():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16).double()

    def with_one_mask(x):
        torch.manual_seed(0)
        return layer(x)

    with patch():
        assert torch.autograd.gradgradcheck(with_one_mask, leaves((3, 2, 8)), fast_mode=True)
