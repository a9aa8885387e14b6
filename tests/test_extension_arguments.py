"""The extension's own checks. test_extension_builds.py runs this file under ASan too."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anyattn.backends.cpu import _simd


def floats(*shape):
    return np.ones(shape, np.float32)


def arguments(paged, queries=3, codes=False):
    kv = floats(2, 192, 16) if paged else floats(2, 2, 100, 16)
    kv = kv.astype(np.uint8) if codes else kv
    return {
        "build": 0, "threads": 2, "interruptible": True,
        "q": floats(2, 4, queries, 16), "k": kv, "v": kv,
        "out": floats(2, 4, queries, 16) * 0, "lse": floats(2, 4, queries),
        "q_dtype": 0, "kv_dtype": 5 if codes else 0,
        "scale": 1.0, "softcap": 0.0, "left": -1, "right": -1,
        "mask": np.ones((2, 1, queries, 100), bool), "bias": floats(1, 4, 1, 100), "bias_dtype": 0,
        "extra_bias": None, "extra_bias_dtype": 0, "slopes": floats(2, 4), "sinks": None,
        "q_offset": np.array([0, 9]), "q_lengths": np.array([queries] * 2),
        "kv_lengths": np.array([100, 70]),
        "table": np.array([[2, 0], [1, 2]], np.int32) if paged else None,
        "starts": np.array([28, 0]) if paged else None, "page_size": 64, "keys": 100,
        "k_scales": floats(2, 192, 1), "v_scales": floats(2, 192, 1),
        "key_positions": np.arange(200).reshape(2, 100) * 3 if paged else None,
    }  # fmt: skip


@pytest.mark.parametrize("paged", [False, True])
def test_the_unspoilt_arguments_work(paged):
    good = arguments(paged)
    _simd.attention(*good.values())
    np.testing.assert_allclose(good["out"], 1, 1e-6)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("build", 9),
        ("threads", 0),
        ("v", floats(2, 191, 16)),
        ("k", floats(2, 192, 15)),
        ("k", np.ones((2, 192, 16), np.float16)),
        ("out", floats(2, 4, 2, 16)),
        ("lse", floats(2, 4)),
        ("mask", np.ones((2, 1, 3, 99), bool)),
        ("bias", floats(1, 3, 1, 100)),
        ("slopes", floats(2, 3)),
        ("keys", 193),
        ("q_lengths", np.array([4, 3])),
        ("kv_lengths", np.array([101, 0])),
        ("kv_lengths", np.array([-1, 0])),
        ("q_offset", np.array([2**63 - 1, 0])),
        ("starts", np.array([64, 0])),
        ("table", np.array([[2, 3], [1, 2]], np.int32)),
        ("table", np.array([[2, 0], [-1, 2]], np.int32)),
        ("table", np.array([[2], [1]], np.int32)),
        ("page_size", 96),
        ("key_positions", np.zeros((2, 100), np.int64)),
        ("key_positions", np.arange(198).reshape(2, 99)),
    ],
)
def test_an_argument_that_points_outside_is_refused(name, value):
    with pytest.raises(ValueError, match=name):
        _simd.attention(*(arguments(paged=True) | {name: value}).values())


@pytest.mark.parametrize("name", ["k_scales", "v_scales"])
def test_codes_need_a_scale_for_every_slot(name):
    with pytest.raises(ValueError, match=name):
        _simd.attention(*(arguments(True, codes=True) | {name: floats(2, 191, 1)}).values())


EXTREMES = st.sampled_from(
    [-(2**63), -(2**31), -1, 0, 1, 2, 3, 4, 5, 6, 63, 64, 101, 128, 2**31 - 1, 2**63 - 1]
)


def spoilt(data, value):
    if not isinstance(value, np.ndarray):
        return data.draw(EXTREMES | st.none() | st.just(floats(1, 4)))
    how = data.draw(st.sampled_from(["shorter", "longer", "dtype", "entry", "reversed", "none"]))
    axis = data.draw(st.integers(0, value.ndim - 1))
    if how == "entry":
        value = value.copy()
        value.flat[-1] = np.int64(data.draw(EXTREMES)).astype(value.dtype)
        return value
    return {
        "shorter": np.delete(value, 0, axis),
        "longer": value.repeat(2, axis),
        "dtype": value.astype(np.float16),
        "reversed": np.flip(value, axis),
        "none": None,
    }[how]


def derivative_arguments(function):
    given = arguments(paged=False, queries=30) | {"sinks": floats(1, 4)}
    kv = (4, 100, 16) if function == "vjp" else (2, 2, 100, 16)
    return given | {
        "dq": floats(2, 4, 30, 16), "dk": floats(*kv), "dv": floats(*kv),
        "d_out": floats(2, 4, 30, 16), "d_sinks": floats(2, 4, 30), "first_head": 0,
    }  # fmt: skip


def linear_arguments(rows):
    return RUNNER | {
        "dtype": 0, "x": floats(rows, 37), "weight": floats(70, 37), "bias": floats(70),
        "y": floats(rows, 70),
    }  # fmt: skip


RUNNER = {"build": 0, "threads": 2, "interruptible": False}
OTHER_FUNCTIONS = {  # Good arguments, and those of them that are written.
    "jvp": (lambda: derivative_arguments("jvp"), {"out", "d_out"}),
    "vjp": (lambda: derivative_arguments("vjp"), {"dq", "dk", "dv", "d_sinks"}),
    "linear": (lambda: linear_arguments(5), {"y"}),
    "linear of many rows": (lambda: linear_arguments(21), {"y"}),
    "rows": (
        lambda: RUNNER | {
            "kind": 2, "dtype": 0, "x": floats(2, 2, 3, 300), "first": floats(1, 1, 1, 300),
            "second": floats(1, 1, 1, 300) * 2, "eps": 0.1, "y": floats(2, 2, 3, 300),
        },
        {"y"},
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", OTHER_FUNCTIONS)
@settings(max_examples=200)
@given(st.data())
def test_the_other_functions_refuse_spoilt_arguments_or_are_unharmed(name, data):
    good, written = OTHER_FUNCTIONS[name]
    function = getattr(_simd, name.split()[0])
    function(*good().values())
    call_spoilt(data, function, good(), written)


@settings(max_examples=1500)
@given(st.data())
def test_spoilt_arguments_are_refused_or_harmless(data):
    given = arguments(
        data.draw(st.booleans()), data.draw(st.sampled_from([1, 30])), data.draw(st.booleans())
    )
    call_spoilt(data, _simd.attention, given, {"out", "lse"})


def call_spoilt(data, function, given, written):
    for name in data.draw(st.sets(st.sampled_from(list(given)), min_size=1, max_size=2)):
        given[name] = spoilt(data, given[name])
    inputs = {
        name: x for name, x in given.items() if isinstance(x, np.ndarray) and name not in written
    }
    before = [x.tobytes() for x in inputs.values()]
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        function(*given.values())
    assert [x.tobytes() for x in inputs.values()] == before
