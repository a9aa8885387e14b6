"""`check_attention` gives a right verdict on a bare function, in each framework."""

import inspect
import sys

import numpy as np
import pytest
from helpers import ROOT, load, python

import anyattn
from anyattn.conformance import cases, check_attention, one_function
from anyattn.conformance.case import call
from anyattn.conformance.frameworks import framework
from anyattn.conformance.inputs import Normal

cpu = anyattn.get_backend("cpu")
OPTIONS = [*inspect.signature(cpu.attention).parameters][3:-4]  # not those of mods
FEW = """
    prefill prefill-causal-0 prefill-scale-0 prefill-kv_lengths-1 prefill-return_lse-0
    prefill-mask-1 prefill-bias-0 decode-on-2048 empty-row-1-heads scale-0-1-heads
    nan-key-hidden-by-mask-1-heads causal-more-queries-1-heads
"""


@pytest.fixture
def few(monkeypatch):
    chosen = [case for case in cases() if case.label in FEW.split()]
    monkeypatch.setattr(one_function, "cases", lambda: chosen)
    return chosen


def labels(failures):
    return {text.partition("[")[0] for text in failures}


def textbook(q, k, v, scale=None, causal=False, mask=None):
    k, v = (x.repeat(q.shape[1] // k.shape[1], 1) for x in (k, v))
    (queries, dim), keys = q.shape[2:], k.shape[2]
    visible = np.tri(queries, keys, keys - queries, bool) if causal else True
    hidden = np.where(visible & (True if mask is None else mask), 0, -np.inf)
    scores = q.astype(float) @ k.mT * (scale or dim**-0.5) + hidden
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights @ v / weights.sum(-1, keepdims=True)).astype(q.dtype)


def test_our_own_attention_passes_with_every_option():
    report = check_attention(cpu.attention, features=OPTIONS)
    assert report and report.numerics == report.conventions == [] and report.passed > 250
    assert str(report).split("\n")[1].split()[:4] == ["float32", str(report.passed), "0", "0"]


def test_conventions_are_listed_apart_from_numerics(few):
    report = check_attention(textbook, features=("causal", "mask"))
    assert not report and report.numerics == []
    assert labels(report.conventions) == {
        "empty-row-1-heads",
        "causal-more-queries-1-heads",
        "nan-key-hidden-by-mask-1-heads",
    }
    assert "does not handle bias" in str(report) and "rule: " in str(report)


def test_a_zero_scale_is_a_convention(few):
    def flat_is_nan(q, k, v, **options):
        return cpu.attention(q, k, v, **options) * (1 if options["scale"] else np.nan)

    report = check_attention(flat_is_nan, features=["causal"])
    assert (labels(report.conventions), report.numerics) == ({"scale-0-1-heads"}, [])


def test_a_fault_beside_an_empty_row_is_one_of_numerics(few):
    def one_key_more(q, k, v, kv_lengths=None, **options):
        more = None if kv_lengths is None else kv_lengths + 1
        return cpu.attention(q, k, v, kv_lengths=more, **options)

    report = check_attention(one_key_more, features=["kv_lengths"])
    assert (labels(report.numerics), report.conventions) == ({"prefill-kv_lengths-1"}, [])


def test_a_function_of_q_k_and_v_alone_is_judged_on_long_rows(few):
    report = check_attention(lambda q, k, v: cpu.attention(q, k[:, :, :200], v[:, :, :200]))
    assert labels(report.numerics) == {"decode-on-2048"}
    assert "does not handle scale" in str(report)


def test_a_wrong_lse_is_caught(few):
    def in_base_2(q, k, v, **options):
        result = cpu.attention(q, k, v, **options)
        return (result[0], result[1] / np.log(2).item()) if "return_lse" in options else result

    report = check_attention(in_base_2, features=["return_lse"])
    assert labels(report.numerics) == {"prefill-return_lse-0", "decode-on-2048"}


def test_any_attention_case_of_the_catalogue_is_run(few):
    few[:] = [call("attention", "new", *[Normal((1, 3, 5, 24))] * 3)]
    report = check_attention(cpu.attention, dtypes=[np.float16, "bfloat16"])
    assert report and report.passed == 2 and "head sizes 24\n" in str(report)


def test_a_function_that_takes_nothing_fails(few):
    def unwritten(q, k, v, **options):
        raise NotImplementedError("later")

    report = check_attention(unwritten)
    assert not report and "no case passed" in report.numerics[0] and "later" in str(report)


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda q, k, v: None, "must return one array"),
        (lambda q, k, v: (q, None), "must return one array"),
        (lambda q, k, v: q.mul_(2), "q was changed"),
        (lambda q, k, v: q.double(), "'float64'), 'None'] for attention, but must return"),
        (lambda q, k, v: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_misbehaving_function_is_told_how(few, fn, words):
    assert words in check_attention(fn, arrays="torch").numerics[0]


@pytest.mark.parametrize("arrays", ["numpy", "torch", "mlx"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64", "bool"])
def test_arrays_cross_to_a_framework_and_back_unchanged(arrays, dtype):
    chosen = framework(arrays, "cpu", ())
    x = cpu.asarray(np.array([[0, 1 / 3, np.nan], [-np.inf, 7, 0]]), dtype)
    for each in (x, x.T, x[::-1, ::2], x[:0], np.broadcast_to(x[:1], x.shape)):
        there = chosen.from_numpy(each)
        back = chosen.to_numpy(there)
        assert type(there).__module__.startswith(arrays) and str(there.dtype).endswith(dtype)
        assert (back.dtype, back.shape, back.tobytes()) == (each.dtype, each.shape, each.tobytes())


@pytest.mark.parametrize(
    "bad",
    [
        {"fn": "attention"},
        {"arrays": "cupy"},
        {"arrays": ["torch"]},
        {"device": "cuda"},
        {"device": "nowhere", "arrays": "torch"},
        {"device": "nowhere", "arrays": "mlx"},
        {"features": "causal"},
        {"features": ["is_causal"]},
        {"features": ["pages"]},
        {"dtypes": ()},
        {"dtypes": "float32"},
        {"dtypes": ["int32"]},
    ],
    ids=str,
)
def test_a_bad_argument_is_refused_by_name(bad):
    with pytest.raises(anyattn.AnyAttnError, match=f"^{next(iter(bad))} "):
        check_attention(**{"fn": textbook, **bad})


def test_a_missing_framework_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(anyattn.BackendUnavailableError, match="jax"):
        check_attention(textbook, arrays="jax")


def test_the_example_judges_torch_and_mlx():
    _, on_torch, on_mlx = python(ROOT / "examples/check_attention.py").stdout.split("== ")
    for text in (on_torch, on_mlx):
        passed, numerics, conventions, _ = map(int, text.split("\n")[2].split()[1:])
        assert passed > 100 > 10 * numerics and conventions
    assert "Numerics" not in on_torch and "nan-key-hidden-by-mask" in on_torch
    assert "empty-row" in on_mlx.partition("Conventions")[2]


@pytest.mark.parametrize("arrays", ["torch", "mlx"])
def test_the_examples_functions_are_judged_in_half_precision(few, arrays):
    fn = load("examples/check_attention.py").FUNCTIONS[arrays]
    few[:] = [case for case in few if case.label in ("prefill", "decode-on-2048")]
    report = check_attention(fn, arrays=arrays, features=["causal"], dtypes=["float16", "bfloat16"])
    assert report.passed + len(report.numerics) == 4 and "Traceback" not in str(report)
