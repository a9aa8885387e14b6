"""The webgpu kernels on values that aren't finite, and on the largest and smallest that are."""

import numpy as np
import pytest
from devices import webgpu


@pytest.fixture(scope="module")
def be():
    return webgpu().as_strict()


@pytest.mark.parametrize(
    ("kernel", "queries", "dim"),
    [("decode", 12, 32), ("decode", 12, 128), ("decode", 90, 576), ("flash", 90, 32),
     ("flash", 90, 128)],
)  # fmt: skip
def test_an_entry_of_v_reaches_only_its_own_column_of_the_rows_that_see_it(
    be, kernel, queries, dim
):
    rng, keys = np.random.default_rng(0), 150
    q, k, v = (rng.standard_normal((1, 1, n, dim), np.float32) for n in (queries, keys, keys))

    def attend():
        arrays = map(be.asarray, (q, k, v))
        return be.to_numpy(be.using(kernel).attention(*arrays, causal=True, window=(70, 0)))[0, 0]

    wanted, positions = attend(), np.arange(keys - queries, keys)
    for key, column, value in [(73, 0, np.inf), (143, dim - 1, np.nan), (145, 9, -np.inf)]:
        v[0, 0, key, column] = value
        wanted[(positions >= key) & (positions <= key + 70), column] = value
    k[0, 0, -1] = wanted[-1] = np.nan
    np.testing.assert_array_equal(attend(), wanted)


@pytest.mark.parametrize(
    ("middle", "spread", "eps"),
    [(1000.1, 0, 1e-5), (-3e38, 0, 1e-5), (1e6, 0.1, 1e-5), (0, 1e20, 1e-5), (0, 3e38, 1e-5),
     (1e30, 1e25, 1e-5), (0, 1e-30, 0), (0, 1e-30, 1e-5)],
)  # fmt: skip
def test_norms_of_any_size_and_offset(be, middle, spread, eps):
    rows = np.float32(middle + spread * np.random.default_rng(0).uniform(-1, 1, (2, 3001)))
    x, exact = be.asarray(rows), np.float64(rows)
    centred = exact - exact.mean(1, keepdims=True)
    results = [
        (be.rms_norm(x, eps=eps), exact),
        (be.layer_norm(x, eps=eps), centred),
        (be.transpose(be.batch_norm(be.transpose(x), None, None, training=True, eps=eps)), centred),
    ]
    for found, each in results:
        wanted = each / np.sqrt((each**2).mean(1, keepdims=True) + eps)
        np.testing.assert_allclose(be.to_numpy(found), wanted, 0, 1e-6 * abs(wanted).max())
