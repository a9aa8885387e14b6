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
        "q_dtype": "float32", "kv_dtype": "int8" if codes else "float32",
        "scale": 1.0, "softcap": None, "left": None, "right": None,
        "mask": np.ones((2, 1, queries, 100), bool),
        "bias": floats(1, 4, 1, 100), "bias_dtype": "float32",
        "slopes": floats(2, 4), "sinks": None,
        "sequences": np.array([[queries, 100, 0, 28 * paged, 0, 0], [queries, 70, 9, 0, 0, 0]]),
        "table": np.array([[2, 0], [1, 2]], np.int32) if paged else None,
        "page_size": 64 if paged else None, "keys": 100,
        "k_scales": floats(2, 192, 1) if codes else None,
        "v_scales": floats(2, 192, 1) if codes else None,
        "v_codec": "int8" if codes else None, "value_dim": 16 if codes else None,
        "key_range": np.array([[[1]], [[69]]]).repeat(2, 1).repeat(queries, 2),
        "block_mask": np.ones((2, 4, -(-queries // 8), 7), bool),
        "block_queries": 8, "block_keys": 16,
        "threshold": 0, "kept_scale": 1.0, "row_counter": 5, "key_counter": 2**32 - 1,
        "key_centers": floats(2, 5, 16) if codes else None,
        "center_keys": np.array([0, 1, 50, 0, 2**62]) if codes else None,
        "center_bounds": np.array([0, 3, 5]) if codes else None,
        "key_positions": np.arange(200).reshape(2, 100) * 3 if paged else None,
    }  # fmt: skip


def packed(given, keys_too=True):
    """The same two sequences, along the token axes."""
    queries = given["q"].shape[2]
    sequences = given["sequences"].copy()
    sequences[1, 4:] = queries, 100 * keys_too
    ranges = given["key_range"].reshape(2, 1, -1)
    changed = {"sequences": sequences, "is_packed": True, "key_range": ranges}
    changed |= dict.fromkeys(
        ("mask", "bias", "d_bias", "block_mask", "block_queries", "block_keys")
    )
    for name in ("q", "out", "lse", "dq", "d_out", "d_lse", "d_sinks"):
        if name in given:
            changed[name] = floats(1, 4, 2 * queries, *given[name].shape[3:])
    if keys_too:
        changed |= {"k": floats(1, 2, 170, 16), "v": floats(1, 2, 170, 16), "keys": 170}
    return given | changed | {"bias_dtype": None}


def in_small_pages(given):
    """The caller's pages of 5 tokens, with each token's heads together."""
    pages = floats(40, 5, 2, 16).swapaxes(1, 2)
    table = np.arange(40, dtype=np.int32)[::-1].reshape(2, 20)
    return given | {"k": pages, "v": pages, "table": table}


def with_listed_keys(given):
    unused = "mask bias bias_dtype block_mask block_queries block_keys"
    unused += " threshold kept_scale row_counter key_counter"
    listed = np.array([68, 5, -1, 5, 2**40, 51, 99]).reshape(1, 1, 1, -1)
    return given | dict.fromkeys(unused.split()) | {"key_indices": listed, "has_long_indices": 1}


LAYOUTS = {
    "listed": lambda queries=3: with_listed_keys(arguments(False, queries)),
    "listed step": lambda queries=3: with_listed_keys(LAYOUTS["step"](queries)),
    "padded": lambda queries=3: arguments(False, queries),
    "pool": lambda queries=3: arguments(True, queries),
    "codes": lambda queries=3: arguments(True, queries, codes=True),
    "packed": lambda queries=3: packed(arguments(False, queries)),
    "step": lambda queries=3: packed(arguments(True, queries, codes=True), keys_too=False),
    "pages": lambda queries=3: in_small_pages(arguments(False, queries)),
    "packed pages": lambda queries=3: in_small_pages(packed(arguments(False, queries), False)),
}


def for_mass(given):
    lines = 1 if given["table"] is None and "is_packed" in given else 2
    unused = dict.fromkeys(("v", "v_scales", "v_codec", "value_dim", "out", "lse"))
    unused |= dict.fromkeys(("threshold", "kept_scale", "row_counter", "key_counter"))
    return given | unused | {"mass": floats(lines, 2, given["keys"]) * 0}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_unspoilt_arguments_work(layout):
    good = LAYOUTS[layout]()
    good["out"] *= 0
    _simd.attention(**good)
    # On int8, each of a tile's 64 weights is rounded to 16 bits.
    np.testing.assert_allclose(good["out"], 1, 64 * 2**-16 if good.get("v_codec") else 1e-6)
    good = for_mass(good)
    _simd.mass(**good)
    np.testing.assert_allclose(good["mass"].sum(), 2 * 4 * 3, 1e-5)  # Each row's weights add to 1.


@pytest.mark.parametrize(
    ("layout", "name", "index", "value"),
    [
        ("packed", "sequences", (1, 0), 4),
        ("packed", "sequences", (1, 1), 71),
        ("packed", "sequences", (1, 3), 1),
        ("packed", "sequences", (1, 4), 2),
        ("packed", "sequences", (1, 4), 4),
        ("packed", "sequences", (1, 5), 99),
        ("packed", "sequences", (1, 5), 101),
        ("packed", "sequences", (1, 5), 2**63 - 1),
        ("packed", "sequences", (0, 5), -1),
        ("step", "sequences", (1, 5), 1),
        ("step", "table", (1, 1), 3),
        ("step", "center_keys", 3, 1),
        ("step", "center_keys", 2, 1),
        ("step", "center_bounds", 1, 0),
        ("step", "center_bounds", 2, 6),
        ("pages", "sequences", (1, 3), 5),
        ("pages", "table", (0, 19), 40),
        ("packed pages", "table", (1, 13), -1),
    ],
)
def test_a_bound_or_page_outside_is_refused(layout, name, index, value):
    given = LAYOUTS[layout]()
    given[name][index] = value
    for function, spoilt in ((_simd.attention, given), (_simd.mass, for_mass(given))):
        with pytest.raises(ValueError, match=name):
            function(**spoilt)


@pytest.mark.parametrize(
    ("layout", "name", "value"),
    [
        ("packed", "q", floats(2, 4, 6, 16)),
        ("packed", "mask", np.ones((1, 1, 6, 170), bool)),
        ("packed", "block_mask", np.ones((1, 1, 1, 1), bool)),
        ("packed", "key_range", np.zeros((2, 2, 3), np.int64)),
        ("packed", "slopes", floats(3, 4)),
        ("padded", "keys", 101),
        ("packed", "keys", 171),
        ("step", "page_size", 96),
        ("step", "key_centers", floats(1, 5, 16)),
        ("codes", "key_centers", floats(2, 5, 15)),
        ("step", "key_positions", np.arange(100)[None]),
        ("step", "table", np.array([[2, 0]], np.int32)),
        ("pages", "table", np.zeros((2, 19), np.int32)),
        ("pages", "v", floats(39, 2, 5, 16)),
        ("pages", "v", floats(40, 2, 4, 16)),
    ],
)
def test_an_array_that_is_too_small_for_its_layout_is_refused(layout, name, value):
    with pytest.raises(ValueError, match=name):
        _simd.attention(**LAYOUTS[layout]() | {name: value})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_mass_needs_room_for_every_key(layout):
    given = for_mass(LAYOUTS[layout]())
    with pytest.raises(ValueError, match="mass"):
        _simd.mass(**given | {"mass": given["mass"][..., 1:].copy()})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("build", 9),
        ("threads", 0),
        ("v", floats(2, 191, 16)),
        ("k", floats(2, 192, 15)),
        ("k", np.ones((2, 192, 16), np.float16)),
        ("out", floats(2, 4, 2, 16)),
        ("out", floats(2, 4, 3, 16)[..., ::-1]),
        ("lse", floats(2, 4)),
        ("mask", np.ones((2, 1, 3, 99), bool)),
        ("bias", floats(1, 3, 1, 100)),
        ("slopes", floats(2, 3)),
        ("keys", -1),
        ("sequences", np.array([[4, 100, 0, 0, 0, 0], [3, 70, 9, 0, 0, 0]])),
        ("sequences", np.array([[3, 101, 0, 0, 0, 0], [3, 70, 9, 0, 0, 0]])),
        ("sequences", np.array([[3, -1, 0, 0, 0, 0], [3, 70, 9, 0, 0, 0]])),
        ("sequences", np.array([[3, 100, 2**63 - 1, 0, 0, 0], [3, 70, 9, 0, 0, 0]])),
        ("sequences", np.array([[3, 10, 0, 64, 0, 0], [3, 70, 9, 0, 0, 0]])),
        ("sequences", np.array([[3, 10, 0, -1, 0, 0], [3, 70, 9, 0, 0, 0]])),
        ("sequences", np.array([[2, 10, 0, 0, 1, 0], [3, 70, 9, 0, 0, 0]])),
        ("sequences", np.array([[3, 10, 0, 0, 0, 1], [3, 70, 9, 0, 0, 0]])),
        ("sequences", np.array([[3, 10, 0, 0], [3, 70, 9, 0]])),
        ("left", -1),
        ("kv_dtype", "int3"),
        ("bias_dtype", "int8"),
        ("dropout_p", 0.1),
        ("threshold", 2**24 + 1),
        ("row_counter", -1),
        ("key_range", np.zeros((2, 2, 2), np.int64)),
        ("key_range", np.zeros((2, 2, 3), np.int32)),
        ("block_mask", np.ones((2, 4, 1, 6), bool)),
        ("block_keys", 0),
        ("block_queries", 2**63 - 1),
        ("table", np.array([[2, 3], [1, 2]], np.int32)),
        ("table", np.array([[2, 0], [-1, 2]], np.int32)),
        ("table", np.array([[2], [1]], np.int32)),
        ("page_size", 0),
        ("key_positions", np.zeros((2, 100), np.int64)),
        ("key_positions", np.arange(198).reshape(2, 99)),
    ],
)
def test_an_argument_that_points_outside_is_refused(name, value):
    with pytest.raises(ValueError, match=name):
        _simd.attention(**arguments(paged=True) | {name: value})


@pytest.mark.parametrize("name", ["k_scales", "v_scales"])
def test_codes_need_a_scale_for_every_slot(name):
    with pytest.raises(ValueError, match=name):
        _simd.attention(**arguments(True, codes=True) | {name: floats(2, 191, 1)})


EXTREMES = st.sampled_from(
    [-(2**63), -(2**31), -1, 0, 1, 2, 3, 4, 5, 6, 63, 64, 101, 128, 2**31 - 1, 2**63 - 1]
)
NAMES = st.sampled_from(["float16", "bfloat16", "float64", "int8", "fp8", "rope", "silu", ""])


def spoilt(data, value):
    if not isinstance(value, np.ndarray):
        return data.draw(EXTREMES | st.none() | st.just(floats(1, 4)) | NAMES)
    how = data.draw(st.sampled_from(["shorter", "longer", "dtype", "entry", "reversed", "none"]))
    axis = data.draw(st.integers(0, value.ndim - 1))
    if how == "entry":
        value = value.copy()
        place = data.draw(st.integers(0, value.size - 1))
        value.flat[place] = np.int64(data.draw(EXTREMES)).astype(value.dtype)
        return value
    return {
        "shorter": np.delete(value, 0, axis),
        "longer": value.repeat(2, axis),
        "dtype": np.ones(value.shape, np.float16),
        "reversed": np.flip(value, axis),
        "none": None,
    }[how]


def derivative_arguments(function):
    given = arguments(paged=False, queries=30) | {"sinks": floats(1, 4)}
    kv = (4, 100, 16) if function == "vjp" else (2, 2, 100, 16)
    if function == "vjp":
        given |= {"d_lse": floats(2, 4, 30), "d_sinks": floats(2, 4, 30), "first_head": 0}
        given["d_bias"] = floats(1, 4, 1, 100)
    return given | {
        "dq": floats(2, 4, 30, 16), "dk": floats(*kv), "dv": floats(*kv),
        "d_out": floats(2, 4, 30, 16),
    }  # fmt: skip


def packed_derivative_arguments(function):
    kv = (2, 170, 16) if function == "vjp" else (1, 2, 170, 16)
    return packed(derivative_arguments(function)) | {"dk": floats(*kv), "dv": floats(*kv)}


def linear_arguments(rows):
    return RUNNER | {
        "dtype": "float32", "x": floats(rows, 37), "weight": floats(70, 37), "bias": floats(70),
        "y": floats(rows, 70),
    }  # fmt: skip


def window_arguments(outputs):
    geometry = np.array([(3, 3), (2, 2), (1, 1), (1, 1)])
    return FLOAT_RUNNER | {
        "x": floats(2, 4, 9, 37),
        "y": floats(2, outputs, 5, 19),
        "geometry": geometry,
    }


def write_arguments(codec):
    widths = (10, 17) if codec == "int4" else (20, 33)
    k, v = (np.zeros((2, 9, dim), np.uint8 if codec else np.float32) for dim in widths)
    return RUNNER | {
        "dtype": "float16" if codec else "float32", "k_codec": codec, "v_codec": codec,
        "slots": np.array([[8, 0, -1], [3, 4, 5]], np.int32),
        "key": floats(2, 2, 3, 20), "key_dtype": "float32", "k": k,
        "value": floats(2, 2, 3, 33), "value_dtype": "float32", "v": v,
        "k_scales": codec and floats(2, 9, 1), "v_scales": codec and floats(2, 9, 1),
    }  # fmt: skip


RUNNER = {"build": 0, "threads": 2, "interruptible": False}
FLOAT_RUNNER = RUNNER | {"dtype": "float32"}
OTHER_FUNCTIONS = {  # Good arguments, and those of them that are written.
    "jvp": (lambda: derivative_arguments("jvp"), {"out", "d_out"}),
    "vjp": (lambda: derivative_arguments("vjp"), {"dq", "dk", "dv", "d_sinks", "d_bias"}),
    "jvp packed": (lambda: packed_derivative_arguments("jvp"), {"out", "d_out"}),
    "vjp packed": (lambda: packed_derivative_arguments("vjp"), {"dq", "dk", "dv", "d_sinks"}),
    "linear": (lambda: linear_arguments(5), {"y"}),
    "linear of many rows": (lambda: linear_arguments(21), {"y"}),
    "rows": (
        lambda: RUNNER | {
            "op": "layer_norm", "dtype": "float32", "x": floats(2, 2, 3, 300), "eps": 0.1,
            "weight": floats(300), "bias": floats(300) * 2, "y": floats(2, 2, 3, 300),
        },
        {"y"},
    ),
    "rope": (
        lambda: FLOAT_RUNNER | {
            "x": floats(2, 2, 3, 64), "y": floats(2, 2, 3, 64), "interleaved": 0, "is_double": 0,
            "positions": np.arange(6).reshape(2, 3), "frequencies": floats(31),
        },
        {"y"},
    ),
    "write_cache": (lambda: write_arguments(None), {"k", "v"}),
    "write_cache of codes": (lambda: write_arguments("fp8"), {"k", "v", "k_scales", "v_scales"}),
    "write_cache of int4": (lambda: write_arguments("int4"), {"k", "v", "k_scales", "v_scales"}),
    "take_rows": (
        lambda: RUNNER | {"x": np.ones((5, 9), np.uint8), "indices": np.array([4, 0, 4])}
        | {"y": np.zeros((3, 9), np.uint8)},
        {"y"},
    ),
    "merge": (
        lambda: FLOAT_RUNNER
        | {name: floats(2, 3, 21) for name in ("out_a", "out_b", "out")}
        | {name: floats(2, 3, 1) for name in ("lse_a", "lse_b", "lse")},
        {"out", "lse"},
    ),
    "rows of affine": (
        lambda: FLOAT_RUNNER | {
            "op": "affine", "x": floats(2, 3, 40), "y": floats(2, 3, 40), "centre": floats(3, 1),
            "weight": floats(3, 1), "bias": floats(3, 1),
        },
        {"y"},
    ),
    "rows of moments": (
        lambda: FLOAT_RUNNER
        | {"op": "moments", "down_columns": 1, "x": floats(9, 40), "y": floats(4, 40)},
        {"y"},
    ),
    "elementwise": (
        lambda: FLOAT_RUNNER | {
            "op": "sub", "y_dtype": "float32", "x": floats(2, 3, 37), "other": floats(3, 1),
            "y": floats(2, 3, 37),
        },
        {"y"},
    ),
    "top_k": (
        lambda: FLOAT_RUNNER
        | {"x": floats(3, 99), "k": 5, "values": floats(3, 5), "indices": floats(3, 5)},
        {"values", "indices"},
    ),
    "pool": (lambda: window_arguments(4) | {"is_maximum": 0, "counts_padding": 0}, {"y"}),
    "convolve": (
        lambda: window_arguments(6) | {"weight": floats(6, 18), "bias": floats(6), "groups": 2},
        {"y"},
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", OTHER_FUNCTIONS)
@settings(max_examples=200)
@given(st.data())
def test_the_other_functions_refuse_spoilt_arguments_or_are_unharmed(name, data):
    good, written = OTHER_FUNCTIONS[name]
    function = getattr(_simd, name.split()[0])
    function(**good())
    call_spoilt(data, function, good(), written)


@settings(max_examples=1500)
@given(st.data())
def test_spoilt_arguments_are_refused_or_harmless(data):
    given = LAYOUTS[data.draw(st.sampled_from(list(LAYOUTS)))](data.draw(st.sampled_from([1, 30])))
    if data.draw(st.integers(0, 3)):
        call_spoilt(data, _simd.attention, given, {"out", "lse"})
    else:
        call_spoilt(data, _simd.mass, for_mass(given), {"mass"})


def call_spoilt(data, function, given, written):
    for name in data.draw(st.sets(st.sampled_from(list(given)), min_size=1, max_size=2)):
        given[name] = spoilt(data, given[name])
    inputs = {
        name: x for name, x in given.items() if isinstance(x, np.ndarray) and name not in written
    }
    before = [x.tobytes() for x in inputs.values()]
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        function(**given)
    assert [x.tobytes() for x in inputs.values()] == before


def stateful_arguments(function):
    """Two sequences of 2 and 3 tokens."""
    if function.startswith("delta"):
        by_token = dict.fromkeys("qkv", (1, 2, 5, 8)) | dict.fromkeys(("g", "beta"), (1, 2, 5))
        out, state = (1, 2, 5, 8), (2, 2, 8, 8)
        settings = {"g_dtype": "float32", "beta_dtype": "float32", "scale": 1.0}
        settings |= {"normalize": True, "per_channel": False}
    else:
        by_token, out, state = (
            {"x": (1, 5, 8), "weight": (8, 4), "bias": (8,)},
            (1, 5, 8),
            (2, 3, 8),
        )
        settings = {"weight_dtype": "float32", "state_dtype": "float32", "silu": True}
    results = {"out": out, "last_state": state}
    if function.endswith("vjp"):
        results = {f"d{name}": x for name, x in (by_token | results).items()} | {"dstate": state}
        results |= {"d_out": results.pop("dout"), "d_last_state": results.pop("dlast_state")}
    arrays = {name: floats(*x) for name, x in (by_token | results | {"state": state}).items()}
    sequences = np.array([[0, 0, 2, 0, 0], [0, 2, 3, 1, 1]])
    return arrays, settings | {"build": 0, "threads": 2, "dtype": "float32", "sequences": sequences}


@pytest.mark.parametrize(
    "function", ["delta_rule", "delta_rule_vjp", "causal_conv", "causal_conv_vjp"]
)
def test_the_ops_with_a_state_refuse_short_arrays_and_wrong_sequences(function):
    run, (arrays, settings) = getattr(_simd, function), stateful_arguments(function)
    run(**arrays, **settings)
    for name, x in arrays.items():
        for axis in range(x.ndim):
            with pytest.raises(ValueError, match=r"wrong shape|out of range"):
                run(**arrays | {name: np.delete(x, 0, axis)}, **settings)
    for column, beyond in enumerate((1, 3, 4, 2, 2)):
        for wrong in (beyond, -2, 2**63 - 1):
            sequences = settings["sequences"].copy()
            sequences[1, column] = wrong
            with pytest.raises(ValueError, match="out of range"):
                run(**arrays, **settings | {"sequences": sequences})
