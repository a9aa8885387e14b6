"""`anyattn.mlx.scaled_dot_product_attention`, against MLX's own."""

import inspect
import re
from functools import partial

import mlx.core as mx
import numpy as np
import pytest

import anyattn
import anyattn.mlx

NAME = "metal" if mx.metal.is_available() else "metal-emulated"
theirs = mx.fast.scaled_dot_product_attention
ours = partial(anyattn.mlx.scaled_dot_product_attention, backend=NAME)


def normal(*shape):
    return mx.array(np.random.default_rng(shape).standard_normal(shape, np.float32))


def operands(dim=8):
    return normal(2, 4, 5, dim), normal(2, 2, 9, dim), normal(2, 2, 9, dim)[:, ::-1]


def test_it_has_mlxs_parameters():
    wanted = re.findall(r"(\w+): ", theirs.__doc__.splitlines()[0])
    assert [*inspect.signature(ours.func).parameters] == [*wanted, "backend"]


@pytest.mark.parametrize("dim", [8, 64])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mask": "causal", "stream": mx.default_device()},
        {"mask": "causal", "window_size": 3},
        {"window_size": 2, "sinks": normal(4)},
        {"mask": normal(2, 1, 5, 9) > -1, "window_size": 4},
        {"mask": normal(9), "stream": mx.default_stream(mx.default_device())},
        {"mask": mx.arange(9)},
    ],
)
def test_values_and_gradients_are_mlxs(options, dim):
    def results(attend):
        call = partial(attend, scale=0.3, **options)
        return call(*operands(dim)), *mx.grad(lambda *x: mx.sin(call(*x)).sum(), (0, 1, 2))(
            *operands(dim)
        )

    for got, wanted in zip(results(ours), results(theirs), strict=True):
        np.testing.assert_allclose(got, wanted, atol=2e-5, rtol=1e-4)


def test_a_float_mask_has_mlxs_gradient():
    got, wanted = (
        mx.grad(lambda mask, f=attend: mx.sin(f(*operands(), scale=1, mask=mask)).sum())(
            normal(5, 9)
        )
        for attend in (ours, theirs)
    )
    np.testing.assert_allclose(got, wanted, atol=2e-5)


def test_mixed_dtypes_are_promoted():
    q, k, v = operands()
    mixed = q.astype(mx.bfloat16), k, v.astype(mx.float16)
    got, wanted = ours(*mixed, scale=1), theirs(*mixed, scale=1)
    assert got.dtype == wanted.dtype and mx.allclose(got, wanted, atol=1e-5)


def test_without_a_backend_the_cpu_is_left_to_mlx():
    inputs, options = operands(), {"scale": 1, "stream": mx.cpu}
    assert mx.array_equal(ours.func(*inputs, **options), theirs(*inputs, **options))


def test_it_can_replace_mlxs_function(monkeypatch):
    inputs = operands(64)
    wanted = theirs(*inputs, scale=1)
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", ours)
    assert mx.array_equal(ours(*inputs, scale=1), wanted)
    assert mx.array_equal(anyattn.get_backend(NAME).attention(*inputs, scale=1), wanted)


@pytest.mark.parametrize("options", [{"mask": "casual"}, {"window_size": 0}, {"sinks": normal(3)}])
def test_what_mlx_refuses_is_refused_by_name(options):
    with pytest.raises(ValueError):
        theirs(*operands(), scale=1, **options)
    with pytest.raises(anyattn.ArgumentError, match=next(iter(options))):
        ours(*operands(), scale=1, **options)


SEES = (mx.arange(9) != 7) & (mx.arange(5)[:, None] > 0)


@pytest.mark.parametrize("dim", [8, 64])
@pytest.mark.parametrize(
    ("options", "blind"),
    [
        ({"mask": SEES}, 5),
        ({"mask": mx.where(SEES, 0.0, -np.inf)}, 5),
        ({"mask": SEES, "window_size": 3}, 5),
        ({"mask": "causal"}, 3),
        ({"mask": "causal", "sinks": normal(4)}, 3),
    ],
)
def test_a_hidden_key_reaches_no_output(options, blind, dim):
    """The first `blind` queries don't see key 7, and under `SEES` the first sees none."""
    q, k, v = operands(dim)
    wanted = ours(q, k, v, scale=0.3, **options)
    k[0, :, 7], v[:, :, 7] = np.nan, np.inf
    got = ours(q, k, v, scale=0.3, **options)
    assert mx.array_equal(got[:, :, :blind], wanted[:, :, :blind])
    assert not mx.isfinite(got[:, :, blind:]).any()
    assert blind == 3 or not got[:, :, 0].any()
