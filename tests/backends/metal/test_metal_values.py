"""Values that are huge or not finite, in our kernels and in those of MLX that we use."""

import mlx.core as mx
import numpy as np
import pytest

import anyattn

NAME = "metal" if mx.metal.is_available() else "metal-emulated"
KEYS = 150
SPOILED = {(20, 1): np.inf, (21, 2): np.nan, (141, 3): -np.inf, (147, 3): np.inf, (148, 5): np.nan}
"""Entries of V, by key and column."""


@pytest.fixture(scope="module")
def be():
    return anyattn.get_backend(NAME)


def hiding(way, queries):
    """Some options, and which keys each query sees under them, `[L, S]`."""
    i, j = np.arange(KEYS - queries, KEYS)[:, None], np.arange(KEYS)
    scattered, start = (i + j) % 3 > 0, i % 2 * 22
    blocks = scattered[:, : KEYS // 10]
    return {
        "causal": ({"causal": True}, j <= i),
        "window": ({"window": (5, 0)}, (j <= i) & (j >= i - 5)),
        "both sides": ({"window": (2, 2)}, abs(i - j) <= 2),
        "mask": ({"mask": mx.array(scattered)}, scattered),
        "bias": ({"bias": mx.where(mx.array(scattered), 0.0, -np.inf)}, scattered),
        "range": ({"key_range": (start.T, start.T + 124)}, (j >= start) & (j < start + 124)),
        "blocks": ({"block_mask": mx.array(blocks), "block_size": (1, 10)}, blocks.repeat(10, 1)),
    }[way]  # fmt: skip


BANDS = "causal", "window", "both sides"


@pytest.mark.parametrize(
    ("kernel", "queries", "way"),
    [
        *(("sdpa", queries, way) for queries in (7, 40, KEYS) for way in BANDS),
        *(
            (kernel, queries, way)
            for kernel, queries in (("msl-decode", 7), ("msl-prefill", 40))
            for way in (*BANDS, "mask", "bias", "range", "blocks")
        ),
    ],
)
def test_a_value_that_is_not_finite_reaches_just_the_queries_that_see_it(be, kernel, queries, way):
    rng, (options, sees) = np.random.default_rng(0), hiding(way, queries)
    shapes = (1, 4, queries, 64), (1, 2, KEYS, 64), (1, 2, KEYS, 64)
    q, k, v = (rng.standard_normal(shape, np.float32) for shape in shapes)

    def attend():
        return np.array(be.using(kernel).attention(*map(mx.array, (q, k, v)), **options))

    wanted = attend()
    with np.errstate(invalid="ignore"):
        for (key, column), value in SPOILED.items():
            v[0, 1, key, column] = value
            if kernel == "sdpa":  # It spoils the whole row.
                column, value = slice(None), np.nan
            wanted[0, 2:, sees[:, key], column] += value
    k[0, 0, 146] = wanted[0, :2, sees[:, 146]] = np.nan
    np.testing.assert_array_equal(attend(), wanted)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_norms_of_rows_that_are_constant_or_huge(be, dtype):
    ordinary = np.random.default_rng(0).standard_normal(4096)
    rows = [np.full(4096, 1000.1), ordinary, *(ordinary * x for x in (1e20, 5e37)), ordinary + 1e4]
    x = be.asarray(np.array([*rows, np.full(4096, -3e38)], np.float32), dtype)
    exact = be.to_numpy(x).astype(np.float64)
    for norm, y in ((be.rms_norm, exact), (be.layer_norm, exact - exact.mean(1, keepdims=True))):
        wanted = y / np.sqrt((y * y).mean(1, keepdims=True) + 1e-5)
        got = be.to_numpy(norm(x, eps=1e-5)).astype(np.float64)
        tolerance = 1e-5 if dtype == "float32" else 2**-7
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=1e-5)
    assert not got[[0, -1]].any()
