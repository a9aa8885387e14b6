"""The view `invariant`, and cpu's default attention, give the same bits on any threads."""

import numpy as np
import pytest
from helpers import script

import anyattn
from anyattn.backend_api.ops import KERNEL_OPS
from anyattn.backends.cpu.primitives import NumpyPrimitives

X = np.random.default_rng(0).standard_normal((1, 2, 5, 8), np.float32)

DIGEST = """
    import hashlib, numpy as np, anyattn

    be, rng, digest = anyattn.get_backend("cpu"), np.random.default_rng(0), hashlib.sha256()
    for dtype in "float32", "bfloat16":
        def normal(*shape):
            return be.asarray(rng.standard_normal(shape, np.float32), dtype)

        k, v, weight = normal(2, 1, 9001, 64), normal(2, 1, 9001, 64), normal(700, 1043)
        for queries in 1, 5, 40, 300:
            q, x = normal(2, 3, queries, 64), normal(queries, 1043)
            for view in be, be.invariant():
                for options in {}, {"causal": True, "window": (3000, 0), "kv_lengths": [9001, 700]}:
                    for result in view.attention(q, k, v, return_lse=True, **options):
                        digest.update(result.tobytes())
            digest.update(be.invariant().linear(x, weight).tobytes())
    print(digest.hexdigest())
"""


def test_threads_change_no_bit():
    assert len({script(DIGEST, ANYATTN_NUM_THREADS=threads) for threads in (1, 2, 5)}) == 1


def test_what_has_no_known_order_is_refused_by_name(cpu):
    view = cpu.invariant()
    for op, arguments in {
        "matmul": (X[0, 0], X[0, 0].T),
        "sum": (X,),
        "attention": (X.astype(np.float64),) * 3,
        "conv2d": (X, X[:, :, :3, :3]),
    }.items():
        with pytest.raises(anyattn.KernelDeclinedError, match=f"(?s){op}.*invariant"):
            getattr(view, op)(*arguments)
    with pytest.raises(anyattn.KernelDeclinedError, match="dropout"):
        view.attention(X, X, X, dropout_p=0.5, seed=1)
    cpu.matmul(X[0, 0], X[0, 0].T)  # The backend itself is as it was.


def test_a_kernel_serves_the_view_only_if_it_lists_the_feature():
    def kernel(name, *features):
        def run(call):
            return np.full_like(call.q, call.invariant), None

        return anyattn.Kernel(name=name, op="attention", run=run, features=set(features))

    kernels = kernel("fast"), kernel("steady", "invariant")
    be = anyattn.GenericBackend(NumpyPrimitives(), name="two", kernels=kernels)
    assert be.explain("attention", X, X, X).kernel == "fast" and not be.attention(X, X, X).any()
    for view in be.invariant(), be.invariant().as_strict(), be.as_strict().invariant():
        chosen, declined = view.explain("attention", X, X, X)
        assert chosen == "steady" and "invariant" in declined["fast"]
        assert view.attention(X, X, X).all()


def test_a_backend_that_promises_nothing_of_its_primitives_only_moves_numbers(boxed):
    view, x = boxed.invariant(), boxed.asarray(X)
    assert view.shape(view.concat([x, x], 2)) == (1, 2, 10, 8)
    with pytest.raises(anyattn.KernelDeclinedError, match="silu"):
        view.silu(x)


def test_a_replay_in_the_view_is_invariant(cpu):
    rng, view = np.random.default_rng(0), cpu.invariant()
    x, weight = (rng.standard_normal((n, 576), np.float32) for n in (40, 192))
    project = view.compile(lambda rows: view.linear(rows, weight))
    for _ in range(2):
        np.testing.assert_array_equal(project(x)[:1], project(x[:1]))


def test_the_feature_is_each_records_last_field():
    """The dispatcher sets it by position."""
    records = {op.record for op in KERNEL_OPS.values() if "invariant" in op.record._fields}
    assert len(records) >= 5 and {record._fields[-1] for record in records} == {"invariant"}
