"""The drop-in and the patch beside torch's own function, through torch's features one by one."""

import itertools
import logging
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as torchs
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import anyattn
from anyattn.torch import attention, direct, patch
from anyattn.torch import scaled_dot_product_attention as ours

LAYOUTS = {
    "contiguous": lambda: torch.randn(2, 3, 5, 8),
    "by token": lambda: torch.randn(2, 5, 3, 8).transpose(1, 2),
    "tokens first": lambda: torch.randn(5, 2, 3, 8).permute(1, 2, 0, 3),
    "a third of qkv": lambda: torch.randn(2, 5, 3, 3, 8)[:, :, 1].transpose(1, 2),
    "expanded": lambda: torch.randn(1, 5, 3, 8).transpose(1, 2).expand(2, -1, -1, -1),
    "by channel": lambda: torch.randn(2, 3, 8, 5).mT,
}


@pytest.fixture
def runs(caplog):
    """Gives the ops that reach our backend within a block."""

    @contextmanager
    def recorded():
        ops = []
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "anyattn"):
            yield ops
        ops += [record.args[1] for record in caplog.records if record.name == "anyattn"]

    return recorded


def leaves(make=LAYOUTS["by token"]):
    torch.manual_seed(0)
    return [make().requires_grad_() for _ in range(3)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_output_lies_in_memory_as_torchs_does(layout, dtype):
    k = LAYOUTS["by token"]().to(dtype)
    calls = [
        ((k, k), {}),
        ((k, k), {"dropout_p": 1e-9}),
        ((k, k[..., :4]), {}),
        ((k[:1], k[:1]), {}),
        ((k[:, :1], k[:, :1]), {}),
        ((k[:, :1], k[:, :1]), {"enable_gqa": True, "is_causal": True}),
        ((k, k, torch.randn(5, 5) > -2), {}),
        ((k, k, torch.randn(3, 5, 5)), {}),
        ((k, k, torch.randn(2, 1, 1, 5, requires_grad=True)), {}),
    ]
    q = LAYOUTS[layout]().to(dtype)
    tolerance = {"atol": 0.03, "rtol": 0.02} if dtype == torch.bfloat16 else {}
    for (more, options), needs_gradient in itertools.product(calls, (False, True)):
        q.requires_grad_(needs_gradient)
        found, right = (f(q, *more, **options) for f in (ours, torchs))
        assert_close(found, right, check_stride=True, **tolerance)
    assert attention(q, k, k).is_contiguous()


def test_the_kernel_writes_straight_into_that_layout(monkeypatch):
    q, results = LAYOUTS["by token"](), []
    run = anyattn.GenericBackend.attention
    monkeypatch.setattr(
        anyattn.GenericBackend,
        "attention",
        lambda *args, **options: results.append(run(*args, **options)) or results[-1],
    )
    out = ours(q, q, q, torch.ones(5, 5, dtype=torch.bool))
    assert out.data_ptr() == results[0].ctypes.data  # Nor is there an lse beside it.


def test_a_plain_call_is_bound_once_in_the_backends_table_and_makes_no_numpy_view(monkeypatch):
    table, q = anyattn.get_backend("cpu")._dispatcher.bound, LAYOUTS["by token"]()
    table.clear()
    right = ours(q, q, q, is_causal=True)
    monkeypatch.delattr("numpy.from_dlpack")
    assert torch.equal(ours(q.clone(), q, q, is_causal=True), right)
    assert len(table) == 1


def test_it_can_take_the_place_of_torchs_function(monkeypatch):
    monkeypatch.setattr(F, "scaled_dot_product_attention", ours)
    q = torch.ones(1, 2, 5, 8)
    assert F.scaled_dot_product_attention(q, q, q, dropout_p=0.1).shape == q.shape
    assert F.scaled_dot_product_attention(*[q.to("meta")] * 3).is_meta


def test_what_was_made_in_inference_mode_can_be_used_in_training():
    with torch.inference_mode():
        mask, lengths = torch.randn(5, 5) > -1, torch.tensor([5, 3])
        assert ours(*leaves(), mask).is_inference()
    inputs = leaves()
    assert_close(*(torch.autograd.grad(f(*inputs, mask).sum(), inputs) for f in (ours, torchs)))
    (dk,) = torch.autograd.grad(attention(*inputs, kv_lengths=lengths).sum(), inputs[1])
    assert dk[0].all() and not dk[1, :, 3:].any()


@pytest.mark.parametrize(
    "options",
    [
        {"scale": torch.tensor(0.3)},
        {"scale": 2},
        {"scale": float("inf")},
        {"dropout_p": torch.tensor(0.0)},
        {"dropout_p": 1},
    ],
)
def test_it_takes_the_scalars_that_torch_takes(options):
    assert_close(*(f(*leaves(), **options) for f in (ours, torchs)), equal_nan=True)


@pytest.mark.parametrize("empty", range(4))
def test_an_empty_axis(empty):
    q = LAYOUTS["by token"]().narrow(empty, 0, 0)
    assert_close(ours(q, q, q), torchs(q, q, q))


def test_what_we_cant_serve_goes_to_torch(runs):
    class Tagged(torch.Tensor):
        pass

    q = torch.randn(1, 2, 5, 8)
    rows = [torch.randn(length, 2, 8) for length in (3, 5)]
    nested = torch.nested.nested_tensor(rows, layout=torch.jagged).transpose(1, 2)
    with runs() as ops:
        assert type(ours(q.as_subclass(Tagged), q, q)) is Tagged
        assert_close(ours(*[TwoTensor(q, 2 * q)] * 3).b, torchs(*[2 * q] * 3))
        assert ours(nested, nested, nested).is_nested
        assert_close(torch.fx.symbolic_trace(lambda x: ours(x, x, x))(q), torchs(q, q, q))
    assert not ops


def test_under_sdpa_kernel_math_torch_runs(runs):
    with sdpa_kernel(SDPBackend.MATH), runs() as ops:
        assert torch.equal(ours(*leaves()), torchs(*leaves()))
    assert not ops


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_batched_gradients_and_gradients_by_sample():
    inputs, seeds = leaves(), torch.randn(4, 2, 3, 5, 8)
    for transform in (
        lambda f: torch.autograd.grad(f(*inputs), inputs, seeds, is_grads_batched=True),
        lambda f: torch.func.vmap(torch.func.grad(lambda q: f(q, q, q).square().sum()))(seeds),
        lambda f: torch.func.vmap(f, (0, None, None))(seeds, *inputs[1:]),
    ):
        assert_close(transform(ours), transform(torchs))


def test_an_output_may_be_changed_in_place():
    for dtype, make in itertools.product((torch.float32, torch.bfloat16), LAYOUTS.values()):
        q = make().to(dtype).requires_grad_()
        right = ours(q, q, q) + 1
        assert torch.equal(ours(q, q, q).add_(1), right)


@pytest.mark.parametrize(
    "call",
    [
        lambda f, q, k, v: f(q, k, v, dropout_p=1e-9),
        lambda f, q, k, v: f(q, k, v[..., :4]),
        lambda f, q, k, v: f(q[0], k[0], v[0]),
        lambda f, q, k, v: f(q, k[:1], v[:1]),
        lambda f, q, k, v: f(q, k, v, q[..., :5]),
    ],
)
def test_an_output_that_torch_doesnt_save_may_be_changed_before_the_backward_pass(call):
    def gradients(f):
        inputs = leaves()
        out = call(f, *inputs)
        out += inputs[0][0, ..., :1]
        return torch.autograd.grad(out.sin().sum(), inputs)

    assert_close(gradients(ours), gradients(torchs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_learned_slope_gets_its_gradient_beside_half_precision_operands(dtype):
    torch.manual_seed(0)
    q, k, v, d_out = torch.randn(4, 1, 1, 2048, 32).to(dtype)
    causal = torch.full((2048, 2048), -torch.inf).triu(1)

    def gradient(f, operands, wide):
        slope = torch.tensor(0.05, dtype=wide, requires_grad=True)
        out = f(*operands, slope * torch.arange(2048) + causal.to(wide))
        return torch.autograd.grad(out, slope, d_out.to(out.dtype))[0].item()

    right = gradient(torchs, [x.double() for x in (q, k, v)], torch.float64)
    assert gradient(ours, (q, k, v), torch.float32) == pytest.approx(right, rel=0.01)


def test_it_uses_as_many_threads_as_torch(monkeypatch):
    counts, before, q = [], torch.get_num_threads(), torch.ones(1, 1, 2, 2, requires_grad=True)
    for op in ("attention", "attention_vjp"):
        run = getattr(anyattn.GenericBackend, op)
        monkeypatch.setattr(
            anyattn.GenericBackend,
            op,
            lambda *a, run=run, **kw: counts.append(anyattn.get_num_threads()) or run(*a, **kw),
        )

    def watch(call, out):
        counts.append(anyattn.get_num_threads())

    watch.takes_tensors = True
    torch.set_num_threads(1)
    try:
        ours(q, q, q).sum().backward()
        ours(*[q.detach()] * 3, q.detach() > 0)
        watcher = anyattn.Kernel(name="watcher", op="attention", bind=lambda _: watch, trusted=True)
        watched = anyattn.get_backend("cpu").with_kernels(watcher)
        direct.with_options(watched, *[q.detach()] * 3, {}, None)
    finally:
        torch.set_num_threads(before)
    assert counts == [1, 1, 1, 1]


def test_it_follows_a_backend_that_is_registered_anew(monkeypatch, cpu):
    q = torch.ones(1, 1, 2, 2)
    ours(q, q, q)
    monkeypatch.setattr("anyattn.runtime.registry._registered", {})
    doubling = anyattn.Kernel(name="doubling", op="attention", run=lambda call: (2 * call.v, None))
    anyattn.register_backend("cpu", lambda: cpu.with_kernels(doubling))
    try:
        assert torch.equal(ours(q, q, q), 2 * q)
    finally:
        anyattn.register_backend("cpu", lambda: cpu)
        anyattn.get_backend("cpu")


def dropped(q, k, v):
    return ours(q, k, v, dropout_p=0.4, is_causal=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: dropped,
        lambda: lambda *x: checkpoint(dropped, *x, use_reentrant=False),
        lambda: lambda *x: checkpoint(dropped, *x, use_reentrant=True),
        lambda: torch.compile(dropped, backend="aot_eager", fullgraph=True),
        lambda: torch.jit.trace(dropped, tuple(leaves()), check_trace=False),
    ],
)
def test_dropout_follows_torchs_generator_and_its_backward_has_the_same_mask(make, runs):
    attend, (q, k, _) = make(), leaves()
    v = torch.eye(5, 8).repeat(2, 3, 1, 1).requires_grad_()  # The output is then the weights.
    torch.manual_seed(1)
    with runs() as ops:
        out, other = attend(q, k, v), attend(q, k, v)
        out.sin().sum().backward()
    assert "attention_vjp" in ops and not torch.equal(out, other)
    torch.manual_seed(1)
    assert torch.equal(out, attend(q, k, v))

    wide = [x.detach().double().requires_grad_() for x in (q, k, v)]
    weights = torchs(*wide[:2], torch.eye(5).double(), is_causal=True)
    right = (weights * (out[..., :5] != 0) / 0.6) @ wide[2]
    assert_close(out, right.float())
    gradients = torch.autograd.grad(right.sin().sum(), wide)
    assert_close([q.grad, k.grad, v.grad], [x.float() for x in gradients])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("backend", "function", "budget"),
    [
        ("inductor", ours, 0.3),
        ("aot_eager", ours, 0.3),
        ("aot_eager", ours, 1e-6),
        ("aot_eager", torchs, 0.3),
        ("aot_eager", lambda *x, **kw: checkpoint(ours, *x, **kw, use_reentrant=False), 0.3),
        ("aot_eager", torchs, 0),
    ],
)
def test_a_compiled_graph_keeps_its_seed_under_a_memory_budget(backend, function, budget):
    torch.compiler.reset()
    q, k, d_out = torch.randn(3, 2, 1, 16, 16)
    v = torch.eye(16).repeat(2, 1, 1, 1).requires_grad_()

    @torch.compile(backend=backend, fullgraph=True)
    def twice(q, k, v):
        return torch.stack([function(q, k, v, dropout_p=0.5) for _ in range(2)])

    with torch._functorch.config.patch(activation_memory_budget=budget), patch():
        if not budget:
            with pytest.raises(Exception, match="activation_memory_budget is 0"):
                twice(q, k, v)
            return
        out = twice(q, k, v)
        (dv,) = torch.autograd.grad(out, v, d_out.expand_as(out))
    assert not torch.equal(*out)
    assert_close(dv, out.sum(0).mT @ d_out)


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
def test_the_patch_reaches_a_function_that_was_already_imported(mode, runs):
    inputs = leaves()
    with mode(), runs() as ops:
        right = torchs(*inputs, is_causal=True, scale=0.2)
        with patch():
            found = torchs(*inputs, is_causal=True, scale=0.2)
        torchs(*inputs)
    assert ops == ["attention"]
    assert_close(found, right, check_stride=True)


def test_patches_nest_and_last_without_a_name(runs):
    q = torch.ones(1, 1, 2, 2)
    outer = patch()
    with runs() as ops:
        with patch():
            pass
        torchs(q, q, q)
        outer.undo()
        outer.undo()
        torchs(q, q, q)
    assert ops == ["attention"]


@pytest.mark.parametrize("compiles", [False, True])
def test_the_patch_trains_an_unedited_transformer(compiles, runs):
    model, x = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0), torch.randn(5, 2, 16)
    right = torch.autograd.grad(model(x).sin().sum(), list(model.parameters()))
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiles else model
    with patch(), runs() as ops:
        found = torch.autograd.grad(run(x).sin().sum(), list(model.parameters()))
        torch.nn.MultiheadAttention(16, 2, dropout=0.1)(x, x, x, need_weights=False)
    assert [op for op in ops if op != "attention"] == ["attention_vjp"] and len(ops) == 3
    assert_close(found, right)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_under_the_patch_torchs_other_features_and_errors_are_as_before():
    q, k, v = (x.detach() for x in leaves())

    def uses():
        with torch.autocast("cpu"):
            assert torchs(q, k, v).dtype == torch.bfloat16
        with pytest.raises(RuntimeError, match="must match"):
            torchs(q, k[:, :2], v[:, :2])
        with sdpa_kernel(SDPBackend.MATH):
            hessian = torch.autograd.functional.hessian(lambda x: torchs(x, x, x).sum(), q[0, 0])
        with torch.inference_mode():
            two = torchs(*[TwoTensor(q, k)] * 3).b
        gradient = torch.func.grad(lambda x: torchs(x, k, v).sum())(q)
        return hessian, two, gradient, torch.func.vmap(torchs)(q, k, v)

    right = uses()
    with patch():
        assert_close(uses(), right)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("causal", [False, True])
def test_a_repeated_call_reads_each_tensor_as_it_is_now(dtype, causal):
    """The kernel is handed the tensors themselves."""
    x = torch.randn(2, 3, 5, 8).to(dtype)
    forms = [
        x,
        x + 1,
        x.transpose(1, 2).contiguous().transpose(1, 2),
        x.mT.contiguous().mT,
        x[:1, :1].expand_as(x),
        torch.cat([x, -x], 3)[..., 8:],
        torch._neg_view(x),
    ]
    for q, k, v in (*((x, y, y) for y in forms), *((y, x, x) for y in forms)):
        out = ours(q, k, v, is_causal=causal)
        operands = (y.resolve_neg().double() for y in (q, k, v))
        right = torch._C._nn.scaled_dot_product_attention(*operands, is_causal=causal)
        torch.testing.assert_close(out, right.to(dtype))
    with pytest.raises(anyattn.ArgumentError, match="meta"):
        anyattn.torch.attention(x, x.to("meta"), x, causal=causal)
