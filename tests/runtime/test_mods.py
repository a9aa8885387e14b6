"""Mods: random ones on every backend, their limits, and what they may never do."""

import math
import operator
import random

import numpy as np
import pytest
from helpers import script

import anyattn
from anyattn import mods
from anyattn.backend_api.mods.lowering import program_of
from anyattn.conformance.oracle import Oracle

rng = np.random.default_rng(0)
Q, K, V = (rng.standard_normal((2, h, n, 16), np.float32) for h, n in ((4, 21), (2, 75), (2, 75)))
TABLE, ORDER = rng.standard_normal((4, 7), np.float32), np.int32([3, -1, 0, 5, -7, 2])


def pick(r, depth, leaves, branches):
    """Each choice is made before the mod runs, so that all its runs agree."""
    function, *kinds = r.choice(branches if depth else leaves)
    parts = [kind(r, depth - 1) for kind in kinds]
    return lambda inputs: function(inputs, *(part(inputs) for part in parts))


def on(function, *kinds):
    return lambda inputs, *x: function(*x), *kinds


def integer(r, depth):
    number = r.randint(2, 5)
    leaves = [(operator.itemgetter(name),) for name in "bhiijj"]
    branches = [on(op, integer, integer) for op in (operator.add, operator.sub, operator.xor)]
    branches += [on(mods.minimum, integer, integer), on(mods.where, flag, integer, integer)]
    each = lambda x: x // -number, lambda x: x % number, lambda x: x * number >> 1, abs
    branches += [on(function, integer) for function in each]
    return pick(r, depth, leaves, [*branches, (lambda inputs, x: inputs["order"][x % 6], integer)])


def flag(r, depth):
    leaves = [(lambda inputs: inputs["i"] >= inputs["j"] - 9,), (lambda inputs: inputs["j"] != 4,)]
    branches = [on(op, integer, integer) for op in (operator.lt, operator.ne, operator.ge)]
    branches += [on(operator.or_, flag, flag), on(operator.xor, flag, flag), on(operator.inv, flag)]
    return pick(r, depth, leaves, branches)


def real(r, depth):
    number = r.uniform(0.5, 1.5)
    leaves = [(operator.itemgetter("score"),), (lambda inputs: inputs["table"][inputs["h"], 2],)]
    branches = [on(op, real, real) for op in (operator.add, operator.sub, mods.maximum)]
    branches += [on(lambda x, y: x * mods.tanh(y), real, real), on(mods.where, flag, real, real)]
    each = (
        mods.erf, mods.sigmoid, lambda x: mods.exp(-x * x), lambda x: mods.log(number + x**2),
        lambda x: x / mods.sqrt(x * x + number), lambda x: mods.clamp(x, -number, number),
    )  # fmt: skip
    branches += [on(function, real) for function in each]
    looked_up = lambda inputs, x, y: x + inputs["table"][inputs["h"]][y % 14 - 7], real, integer
    return pick(r, depth, leaves, [*branches, looked_up, looked_up])


def random_mods(seed):
    r, names = random.Random(seed), ("score", "b", "h", "i", "j", "table", "order")
    scored, shown = real(r, 4), flag(r, 3)
    return {
        "score_mod": lambda *x: x[0] + scored(dict(zip(names, x, strict=True))),
        "mask_mod": lambda *x: shown(dict(zip(names[1:], x, strict=True))) | (x[3] == 0),
    }


def results(be, options, queries):
    q, k, v, *arrays = (be.asarray(x) for x in (Q[:, :, :queries], K, V, TABLE, ORDER))
    options = options | {"mod_arrays": arrays}
    out, lse = be.attention(q, k, v, return_lse=True, **options)
    dq, dk, dv, _, _, (dtable, dorder) = be.attention_vjp(q, k, v, out, lse, q, **options)
    moved = be.attention_jvp(q, k, v, q, v, k, dmod_arrays=[arrays[0], None], **options)[1]
    assert dorder is None
    return [be.to_numpy(x) for x in (out, lse, dq, dk, dv, dtable, moved)]


@pytest.mark.parametrize(
    ("name", "seeds"),
    [
        ("cpu", range(150)),
        *(
            pytest.param(name, range(start, start + 4), marks=pytest.mark.slow)
            for start, name in ((0, "cuda-emulated"), (4, "metal-emulated"), (8, "webgpu"))
        ),
    ],
)
def test_random_mods_equal_the_oracles_with_their_derivatives(name, seeds):
    for seed in seeds:
        options, queries = random_mods(seed), (21, 2)[seed % 2]
        found = results(anyattn.get_backend(name), options, queries)
        for got, right in zip(found, results(Oracle(), options, queries), strict=True):
            atol = 2e-5 * max(np.abs(right).max(), 1)
            np.testing.assert_allclose(got, right, rtol=0, atol=atol, err_msg=f"seed {seed}")


def test_the_oracles_derivatives_are_the_slopes_of_its_results():
    oracle, step = Oracle(), 1e-6
    q, k, v, table = (np.float64(x) for x in (Q, K, V, TABLE))
    for options in map(random_mods, range(20)):
        sides = [
            oracle.attention(q + x * q, k, v, mod_arrays=(table + x * table, ORDER), **options)
            for x in (step, -step)
        ]
        given = {"mod_arrays": (table, ORDER), "dmod_arrays": (table, None), **options}
        moved = oracle.attention_jvp(q, k, v, q, 0 * k, 0 * v, **given)[1]
        np.testing.assert_allclose((sides[0] - sides[1]) / (2 * step), moved, atol=1e-6)


def test_new_numbers_lengths_and_contents_make_no_new_program(cpu):
    def attend(slope, size):
        mod = lambda score, b, h, i, j, x: score + slope * x[j % size]  # noqa: E731
        return cpu.attention(
            Q, K[:, :, :size], V[:, :, :size], score_mod=mod, mod_arrays=[K[0, 0, :size, 0]]
        )

    attend(0.5, 30)
    before = program_of.cache_info().misses
    assert not np.allclose(attend(0.25, 30), attend(0.5, 30))
    attend(-3.0, 70)
    assert program_of.cache_info().misses == before


def test_an_arrays_gradient_has_the_same_bits_in_every_run():
    source = """
        import hashlib, numpy as np, anyattn
        be, rng = anyattn.get_backend("cpu"), np.random.default_rng(0)
        q, k, v = rng.standard_normal((3, 1, 6, 900, 16), np.float32)
        options = {"score_mod": lambda x, b, h, i, j, t: x * t[(i - j) % 5], "causal": True}
        options["mod_arrays"] = [np.ones(5)]
        out, lse = be.attention(q, k, v, return_lse=True, **options)
        for _ in range(12):
            print(be.attention_vjp(q, k, v, out, lse, q, **options).dmod_arrays[0].tobytes().hex())
    """
    assert len(set(script(source, ANYATTN_NUM_THREADS=5).split())) == 1


def test_a_tile_that_the_mask_empties_is_never_multiplied(cpu, monkeypatch):
    be, products = cpu.using("fallback"), []
    k = np.ones((1, 1, 9000, 16), np.float32)
    monkeypatch.setattr(be._p, "matmul", lambda a, b: products.append(b.shape[-1]) or a @ b)
    be.attention(Q[:1, :1], k, k, mask_mod=lambda b, h, i, j: j < 100)
    assert products.count(2048) == 1


@pytest.mark.parametrize("kernel", ["simd", "fallback"])
@pytest.mark.parametrize(
    ("mod", "array", "where"),
    [
        (lambda x, b, h, i, j, t: x + t[j], np.zeros(74), "j = 74"),
        (lambda x, b, h, i, j, t: x + t[-j], np.zeros(70), "j = 71"),
        (lambda x, b, h, i, j, t: x + t[0, 0], np.zeros((3, 0)), "b = 0"),
        (lambda x, b, h, i, j, t: x + 5 // (i - 60 + t), np.zeros((), np.int8), "i = 60"),
        (lambda x, b, h, i, j, t: x + (1 << t[h]), np.array([0, 1, -1, 2]), "h = 2"),
        (lambda x, b, h, i, j, t: x + t[b], np.array([7, 2**32 + 7]), "b = 1"),
        (lambda x, b, h, i, j, t: x + t[b], np.uint32([2**31 + 1, 7]), "b = 0"),
    ],
)
def test_a_fault_is_raised_with_its_pair(cpu, kernel, mod, array, where):
    with pytest.raises(anyattn.OutOfRangeError, match=where):
        cpu.using(kernel).attention(Q, K, V, score_mod=mod, mod_arrays=[array])


def test_a_nan_in_the_inputs_is_no_fault(cpu):
    out = cpu.attention(
        Q * np.nan, K, V, score_mod=lambda x, b, h, i, j, t: x + t[h, 0], mod_arrays=[TABLE]
    )
    assert np.isnan(out).all()


def test_a_step_whose_mod_has_a_fault_changes_nothing(cpu):
    cache = cpu.create_cache(1, 2, 99, 16)
    with pytest.raises(anyattn.OutOfRangeError), cpu.cache_step(cache, 21) as step:
        step.attention(Q[:1], K[:1, :, :21], V[:1, :, :21], mask_mod=lambda b, h, i, j: 1 // j > 0)
    assert cpu.cache_length(cache) == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"score_mod": 3}, "must be a function"),
        ({"score_mod": lambda x: x}, r"must take \(score, b, h, i, j"),
        ({"score_mod": lambda *x: None}, "returned None"),
        ({"score_mod": lambda x, b, h, i, j: x + TABLE[h, 0]}, "mod_arrays"),
        ({"score_mod": lambda x, b, h, i, j: x + [1, 2][b]}, "mod_arrays"),
        ({"score_mod": lambda x, b, h, i, j: np.tanh(x)}, "anyattn.mods"),
        ({"score_mod": lambda x, b, h, i, j: max(x, 0)}, "maximum"),
        ({"score_mod": lambda x, b, h, i, j: x + "1); evil(); //"}, "use Python numbers"),
        ({"mask_mod": lambda b, h, i, j: i > j & 0.5 < j}, "brackets"),
        ({"mask_mod": lambda b, h, i, j: i < 2**31}, "int32"),
        ({"mask_mod": lambda b, h, i, j, t: t[h] > 0, "mod_arrays": [TABLE]}, "whole array"),
        ({"mask_mod": lambda b, h, i, j, t: t[h, :] > 0, "mod_arrays": [TABLE]}, "slices"),
        ({"mask_mod": lambda b, h, i, j, t: t[h, i / 2] > 0, "mod_arrays": [TABLE]}, "float"),
        ({"mask_mod": lambda *x: True, "mod_arrays": TABLE}, "tuple of arrays"),
        ({"mask_mod": lambda *x: True, "mod_arrays": [[1.0]]}, "asarray"),
        ({"mask_mod": lambda *x: True, "mod_arrays": [TABLE] * 33}, "over 32 arrays"),
        ({"mask_mod": lambda *x: True, "mod_arrays": [np.broadcast_to(0.0, 2**40)]}, "at most"),
    ],
)
def test_a_bad_mod_is_told_what_to_write(cpu, options, words):
    with pytest.raises(anyattn.AnyAttnError, match=words):
        cpu.attention(Q, K, V, **options)


def test_no_name_or_number_of_the_users_reaches_a_shader(cpu):
    from anyattn.backends.cuda.attention.mods import _source
    from anyattn.backends.metal.attention import mods as metal
    from anyattn.backends.webgpu.attention import mods as webgpu

    def secret_mod(secret_score, b, h, i, j, secret_table):
        return secret_score * 0.987654 + secret_table[h, (i + 456789) % 7]

    seen = []
    spy = anyattn.Kernel(
        name="spy",
        op="attention",
        run=print,
        features=["mods"],
        check=lambda call: seen.append(call.mods.program) or "only looks",
    )
    cpu.with_kernels(spy).attention(Q, K, V, score_mod=secret_mod, mod_arrays=[TABLE])
    for text in _source(seen[0], ""), metal.source_of(seen[0]), webgpu.source_of(seen[0]):
        assert "floor_divided" in text and not any(x in text for x in ("secret", "98765", "456789"))


def test_a_replay_reads_the_arrays_and_the_positions_anew(cpu):
    def tilted(score, b, h, i, j, table):
        return score + table[h, (i * j) % 7]

    def layer(x, table, step):
        return step.attention(x, x, x, score_mod=tilted, mod_arrays=(table,), return_max=True)

    def run(function):
        cache, found = cpu.create_cache(1, 4, 99, 16), []
        for token in range(5):
            with cpu.cache_step(cache, 1) as step:
                found += function(Q[:1, :, token : token + 1], TABLE * token, step)
        return [x.tobytes() for x in found]

    assert run(cpu.compile(layer)) == run(layer)


def test_the_tape_differentiates_mod_arrays_with_the_numbers_of_the_call(cpu):
    gain, tape = [2.0], anyattn.Tape(cpu)
    options = {"score_mod": lambda x, b, h, i, j, order, t: x + gain[0] * t[h, order[j % 6]]}
    q, table = tape.watch(Q), tape.watch(TABLE)
    loss = tape.sum(tape.attention(q, K, V, mod_arrays=(ORDER, table), **options))
    options["mod_arrays"] = ORDER, TABLE
    out, lse = cpu.attention(Q, K, V, return_lse=True, **options)
    wanted = cpu.attention_vjp(Q, K, V, out, lse, np.ones_like(out), **options)
    gain[0] = math.pi
    dq, dtable = tape.gradient(loss, [q, table])
    np.testing.assert_array_equal(dq, wanted.dq)
    np.testing.assert_array_equal(dtable, wanted.dmod_arrays[1])
    assert "mod_arrays[1]" in tape.to_dot()


def test_the_functions_take_plain_numbers_and_arrays_too():
    assert mods.clamp(5, None, 3) == 3 and mods.where(False, 1, 2) == 2
    np.testing.assert_allclose(mods.sigmoid(TABLE), (1 + mods.tanh(TABLE / 2)) / 2, atol=1e-6)
