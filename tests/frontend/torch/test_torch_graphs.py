"""A graph of `anyattn.torch` made at one size is right, or raises, at every other."""

import io

import pytest
import torch
from torch.autograd import forward_ad
from torch.export import Dim, export
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from anyattn.torch import attention, scaled_dot_product_attention

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    # The tracer gives this whenever Python looks at a size.
    pytest.mark.filterwarnings("error::torch.jit.TracerWarning"),
]


def inputs(batch=(2, 2, 2), heads=(4, 4, 4), queries=5, keys=5, dim=8, mask=None):
    torch.manual_seed(0)
    sizes = zip(batch, heads, (queries, keys, keys), strict=True)
    qkv = [torch.randn(*each, dim) for each in sizes]
    return (*qkv, *([] if mask is None else [torch.randn(*mask, queries, keys)]))


def theirs(*args, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*args, **options)


class Call(torch.nn.Module):
    def __init__(self, function, **options):
        super().__init__()
        self.function, self.options = function, options

    def forward(self, *args):
        return self.function(*args, **self.options)


def exported(module, args, decomposed=False, **options):
    dynamic = tuple(dict.fromkeys(range(4), Dim.AUTO) for _ in args)
    program = export(module, args, dynamic_shapes=(dynamic,), **options)
    return (program.run_decompositions() if decomposed else program).module()


LENGTHS = [
    {},
    {"queries": 4, "keys": 9},
    {"queries": 9, "keys": 4},
    {"queries": 1},
    {"keys": 1},
    {"queries": 0},
    {"dim": 3},
    {"batch": (1, 1, 1)},
    {"batch": (0, 0, 0)},
]
BROADCASTS = [
    {"batch": (3, 1, 1)},
    {"batch": (1, 3, 3)},
    {"heads": (4, 1, 1)},
    {"heads": (4, 4, 1)},
]
GROUPS = [{"heads": (4, 2, 2)}, {"heads": (6, 2, 3)}, {"heads": (6, 3, 3)}]
ONE_QUERY_HEAD = [{"heads": (1, 4, 4)}, {"heads": (1, 1, 1)}]
FORMS = {
    "causal": ({"is_causal": True}, {}, BROADCASTS + ONE_QUERY_HEAD),
    "grouped": ({"is_causal": True, "enable_gqa": True}, {}, BROADCASTS + GROUPS),
    "masked": ({}, {"mask": (1, 1)}, [*BROADCASTS, {"mask": (2, 4)}, {"mask": (2, 1)}]),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_trace_made_at_any_size_is_right_at_every_other(form):
    options, common, others = FORMS[form]
    calls = [inputs(**common | sizes) for sizes in LENGTHS + others]
    right = [theirs(*args, **options) for args in calls]
    for example in calls:
        graph = torch.jit.trace(
            Call(scaled_dot_product_attention, **options), example, check_trace=False
        )
        assert_close([graph(*args) for args in calls], right)


def test_a_trace_is_saved_and_takes_gradients_and_other_ranks():
    file = io.BytesIO()
    torch.jit.save(
        torch.jit.trace(Call(scaled_dot_product_attention, is_causal=True), inputs()), file
    )
    graph = torch.jit.load(io.BytesIO(file.getvalue()))
    for view in (lambda x: x), (lambda x: x[0]), (lambda x: x.unflatten(1, (2, 2))):
        args = [view(x).requires_grad_() for x in inputs(queries=4, keys=9)]
        ours, right = graph(*args), theirs(*args, is_causal=True)
        assert_close(ours, right)
        assert_close(*(torch.autograd.grad(x.sin().sum(), args) for x in (ours, right)))
    with pytest.raises(RuntimeError, match="enable_gqa"):
        graph(*inputs(heads=(4, 2, 2)))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("how", [{}, {"strict": True}, {"decomposed": True}], ids=str)
def test_an_export_takes_every_length_and_is_never_wrong(form, how):
    options, common, others = FORMS[form]
    graph = exported(Call(scaled_dot_product_attention, **options), inputs(**common), **how)
    for sizes in LENGTHS + others:
        args = inputs(**common | sizes)
        try:
            ours = graph(*args)
        except (AssertionError, RuntimeError):
            assert sizes in others or 0 in args[0].shape, sizes
        else:
            assert_close(ours, theirs(*args, **options))


def test_an_export_with_named_lengths_puts_no_condition_on_them():
    batch, queries, keys = Dim("batch"), Dim("queries"), Dim("keys")
    module = Call(scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    dynamic = ({0: batch, 2: queries}, {0: batch, 2: keys}, {0: batch, 2: keys})
    graph = export(module, inputs(heads=(4, 2, 2), keys=7), dynamic_shapes=(dynamic,)).module()
    for sizes in LENGTHS[:6]:
        args = inputs(heads=(4, 2, 2), **sizes)
        assert_close(graph(*args), theirs(*args, **module.options))


def test_an_export_has_derivatives_and_never_drops_a_tangent():
    args, module = inputs(queries=4, keys=9), Call(scaled_dot_product_attention, is_causal=True)
    graph = exported(module, inputs())
    _, right = torch.func.jvp(module, args, args)
    with forward_ad.dual_level():
        out = graph(*(forward_ad.make_dual(x, x.clone()) for x in args))
        assert_close(forward_ad.unpack_dual(out).tangent, right)
    with pytest.raises(RuntimeError):  # torch.func can't enter a Function from within an operator.
        torch.func.jvp(graph, args, args)
    args = [x.requires_grad_() for x in args]
    assert_close(*(torch.autograd.grad(f(*args).sin().sum(), args) for f in (graph, module)))


def test_compile_makes_one_graph_for_equal_and_unequal_lengths():
    module, graphs = Call(scaled_dot_product_attention, is_causal=True, enable_gqa=True), []
    compiled = torch.compile(
        module, fullgraph=True, dynamic=True, backend=lambda g, _: graphs.append(g) or g
    )
    for index, sizes in enumerate([{"keys": 9}, LENGTHS[2], {}, {"queries": 1}, GROUPS[1]]):
        args = inputs(**sizes)
        assert_close(compiled(*args), theirs(*args, **module.options))
        assert index > 2 or len(graphs) == 1


def placed_by_sizes(q, k, v):
    queries, keys = q.shape[2], k.shape[2]
    return attention(
        q, k, v, causal=True, window=(3, 0), q_offset=keys - queries - 1,
        kv_lengths=[keys - 1, 2], q_lengths=(queries, queries - 1),
    )  # fmt: skip


MAKERS = {
    "trace": torch.jit.trace,
    "export": exported,
    "strict export": lambda *x: exported(*x, strict=True),
    "compile": lambda module, _: torch.compile(
        module, fullgraph=True, dynamic=True, backend="aot_eager"
    ),
}


@pytest.mark.parametrize("maker", MAKERS)
def test_attentions_lengths_and_offsets_follow_the_sizes_that_they_came_from(maker):
    torch.compiler.reset()
    graph = MAKERS[maker](Call(placed_by_sizes), inputs(heads=(4, 2, 2)))
    for sizes in {}, {"queries": 4, "keys": 9}, {"queries": 1, "keys": 7}, {"dim": 3}:
        args = inputs(heads=(4, 2, 2), **sizes)
        assert_close(graph(*args), placed_by_sizes(*args))
