"""A bound kernel never changes a result or hides an error."""

import gc
import sys
import weakref

import numpy as np
import pytest

import anyattn
from anyattn.backends.cpu.primitives import NumpyPrimitives
from anyattn.runtime import dispatch

rng = np.random.default_rng(0)
Q, K, V = rng.standard_normal((3, 2, 2, 5, 8), np.float32)
X, INTS = Q[0, 0], np.arange(4, dtype=np.int32)


class Counting(NumpyPrimitives):
    """Only a check asks for a dtype before a kernel that returns its input."""

    asked = 0

    def dtype_of(self, x):
        self.asked += 1
        return super().dtype_of(x)


def fresh():
    return anyattn.GenericBackend(NumpyPrimitives(), name="fresh")


def test_a_second_call_with_other_arrays_is_not_checked_again():
    p = Counting()
    kernel = anyattn.Kernel(
        name="echo",
        op="attention",
        run=lambda call: (call, None),
        features={"causal", "window", "kv_lengths", "mask"},
        trusted=True,
    )
    be = anyattn.GenericBackend(p, name="counting", kernels=[kernel])
    options = {"causal": True, "window": (3, 0), "scale": np.float32(0.5)}
    be.attention(Q, Q, Q, mask=np.ones(5, bool), kv_lengths=[3, 4], **options)
    asked, mask = p.asked, np.arange(5) < 2
    call = be.attention(Q.copy(), K, V, mask=mask, kv_lengths=[3, 4], **options)
    assert asked > 0 and p.asked == asked
    assert call.k is K and call.v is V and call.kv_lengths.tolist() == [3, 4]
    assert call.mask.tolist() == [[[mask.tolist()]]]


def attend(**options):
    return lambda be: be.attention(Q, K, V, **options)


GOOD_THEN_BAD = {
    "a float for an int": (attend(window=(1, 0)), attend(window=(1.0, 0))),
    "a bool for an int": (lambda be: be.softmax(X, 1), lambda be: be.softmax(X, True)),
    "a bool for a float": (attend(softcap=1.0), attend(softcap=True)),
    "None for False": (attend(causal=False), attend(causal=None)),
    "another option": (attend(scale=-1.0), attend(softcap=-1.0)),
    "lengths out of range": (attend(kv_lengths=[5, 5]), attend(kv_lengths=[5, 6])),
    "an array out of range": (attend(q_lengths=INTS[:2]), attend(q_lengths=INTS[:2] - 1)),
    "a bad seed": (attend(seed=1), attend(seed=-1)),
    "a pair of lengths": (attend(key_range=(0, 2)), attend(key_range=[[0, 2]])),
    "too few positions": (lambda be: be.rope(Q, [0] * 5), lambda be: be.rope(Q, [0] * 4)),
    "a number out of range": (lambda be: be.add(INTS, 1), lambda be: be.add(INTS, 2**40)),
    "a masked array": (lambda be: be.relu(X), lambda be: be.relu(np.ma.array(X))),
    "another byte order": (lambda be: be.relu(X), lambda be: be.relu(X.astype(">f4"))),
    "a list in a shape": (lambda be: be.reshape(X, [40]), lambda be: be.reshape(X, [[40]])),
}


@pytest.mark.parametrize(("good", "bad"), GOOD_THEN_BAD.values(), ids=GOOD_THEN_BAD)
def test_an_error_is_the_same_after_a_good_call_that_looks_alike(good, bad):
    with pytest.raises(anyattn.AnyAttnError) as first:
        bad(fresh())
    be = fresh()
    good(be)
    for _ in range(2):
        with pytest.raises(type(first.value)) as later:
            bad(be)
        assert str(later.value) == str(first.value)


@pytest.mark.parametrize(
    ("name", "value", "index", "new"),
    [
        ("scale", np.array(0.1), (), 3),
        ("causal", np.array(False), (), True),
        ("window", np.array([4, 4]), 0, 1),
        ("window", [4, 4], 0, 1),
        ("window", [np.array(4), 4], 0, np.array(1)),
        ("kv_lengths", np.array([5, 5]), 0, 1),
    ],
)
def test_an_option_that_is_edited_in_place_takes_effect(name, value, index, new):
    be, value = fresh(), value.copy()
    before = be.attention(Q, K, V, **{name: value})
    value[index] = new
    after = be.attention(Q, K, V, **{name: value})
    assert np.array_equal(after, fresh().attention(Q, K, V, **{name: value}))
    assert not np.array_equal(after, before)


def test_the_two_zeros_are_different_numbers():
    be, ones = fresh(), np.ones(2, np.float32)
    assert be.div(ones, 0.0)[0] == np.inf and be.div(ones, -0.0)[0] == -np.inf


def test_subclasses_of_the_array_type_are_told_apart_by_shape(tmp_path):
    be = fresh()
    for size in (4, 6):
        mapped = np.memmap(tmp_path / str(size), np.float32, "w+", shape=(size,))
        assert be.reshape(mapped, (2, -1)).shape == (2, size // 2)


def test_no_array_is_kept_alive(cpu):
    x, bias, slopes = Q.copy(), np.zeros((5, 5), np.float32), np.ones(2, np.float32)
    out, lse = cpu.attention(x, x, x, bias=bias, alibi_slopes=slopes, return_lse=True)
    cpu.attention_vjp(x, x, x, out, lse, out, bias=bias)
    cpu.attention_jvp(x, x, x, x, x, x, bias=bias, dbias=bias)
    for result in (cpu.add(x, 1), cpu.rms_norm(x), cpu.rope(x, range(5)), cpu.merge_heads(x)):
        assert result.size == x.size
    references = [weakref.ref(array) for array in (x, bias, slopes, out, lse)]
    del x, bias, slopes, out, lse, result
    gc.collect()
    assert [reference() for reference in references] == [None] * 5


def binding(op, features=()):
    """A backend whose one kernel does the fallback's work, and the calls that it was bound to."""
    calls, plain = [], fresh()._dispatcher

    def bind(call):
        calls.append(call)
        return lambda call: plain.run(op, call)

    return fresh().with_kernels(
        anyattn.Kernel(name="mine", op=op, bind=bind, features=features)
    ), calls


def test_a_kernel_is_bound_once_for_each_signature_and_old_ones_are_forgotten(monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_SIGNATURES", 10)
    be, calls = binding("elu")
    for alpha in (0, 0, *range(1, 11), 10, 0):
        be.elu(X, alpha)
    assert [call.parameter for call in calls] == [*range(11), 0]


def test_layers_with_the_same_lengths_share_a_bound_kernel_whatever_their_seeds():
    be, calls = binding("attention", {"kv_lengths", "dropout_p", "seed"})
    for seed, lengths in enumerate(([1, 2], [1, 2], [1, 2], [2, 2])):
        options = {"kv_lengths": lengths, "dropout_p": 0.5, "seed": seed}
        assert np.array_equal(
            be.attention(Q, K, V, **options), fresh().attention(Q, K, V, **options)
        )
    assert [call.kv_lengths.tolist() for call in calls] == [[1, 2], [2, 2]]


def test_a_step_binds_once_for_all_its_layers_and_a_longer_context_adds_no_signature():
    be, calls = binding("cache_attention", {"pages", "causal", "kv_lengths", "cu_seqlens_q"})
    cache, x, counts = be.create_cache(1, 2, 99, 8, num_layers=3), Q[:1, :, :1], set()
    for _ in range(70):
        with be.cache_step(cache, 1) as step:
            for layer in range(3):
                step.attention(be.rope(x, step.positions), x, x, layer=layer)
        counts.add(len(be._dispatcher.bound))
    assert [call.sizes.keys for call in calls] == [*range(1, 71)] and counts == {2}


def test_a_kernel_that_declines_when_it_is_bound_is_passed_over():
    be = fresh().with_kernels(anyattn.Kernel(name="mine", op="relu", bind=lambda call: "too small"))
    assert be.relu(X).min() == 0 and be.explain("relu", X) == ("fallback", {"mine": "too small"})
    with pytest.raises(anyattn.KernelDeclinedError, match="too small"):
        be.as_strict().relu(X)


def frames_of(work):
    """The Python functions that a warm call enters."""
    work()
    events = []
    sys.setprofile(lambda frame, event, arg: events.append(event))
    try:
        work()
    finally:
        sys.setprofile(None)
    return events.count("call") - 1


def test_a_warm_op_enters_few_python_functions(cpu):
    weight = np.ones((64, 8), np.float32)
    for work in (
        lambda: cpu.attention(Q, K, V, causal=True),
        lambda: cpu.rms_norm(Q, weight[0]),
        lambda: cpu.add(Q, K),
        lambda: cpu.silu(Q),
        lambda: cpu.slice(Q, 1, 0, 1),
    ):
        assert frames_of(work) <= 6
    assert frames_of(lambda: cpu.linear(X, weight)) <= 7  # Its kernel checks each weight's strides.
    cache, x = cpu.create_cache(1, 2, 99, 8, num_layers=2), Q[:1]
    for _ in range(2):
        with cpu.cache_step(cache, 5) as step:
            layers = iter(range(2))
            count = frames_of(lambda step=step, at=layers: step.attention(x, x, x, layer=next(at)))
    assert count <= 15
