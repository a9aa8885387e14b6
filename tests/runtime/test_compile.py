"""`be.compile` freezes no data silently, and its results belong to the caller.

The kit checks that a replay gives eager's bits.
"""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anyattn
from anyattn.runtime import compiled

rng = np.random.default_rng(0)
X = rng.standard_normal((1, 2, 3, 8), np.float32)
WEIGHT = rng.standard_normal((8, 8), np.float32)


def counted(be, function):
    runs = []

    def wrapper(*args, **kwargs):
        runs.append(None)
        return function(*args, **kwargs)

    return be.compile(wrapper), runs


def test_python_runs_once_for_each_shape_dtype_and_constant(cpu):
    forward, runs = counted(cpu, lambda x, factor: cpu.mul(x, factor))
    calls = [(X, 1), (-X, 1), (X, 1.0), (X, True), (X, 0.0), (X, -0.0), (X[0], 1), (X, 1)]
    for x, factor in [*calls, (X.astype(np.float16), 1)]:
        assert forward(x, factor).tobytes() == cpu.mul(x, factor).tobytes()
    assert len(runs) == 7


def test_arguments_and_results_may_be_nested(cpu):
    def function(parts, *, options):
        out, lse = cpu.attention(*parts, return_lse=True, **options)
        gradients = cpu.attention_vjp(*parts, out, lse, out, **options)
        return {"out": [out, None, 3], "gradients": gradients, "given": parts[0]}

    forward = cpu.compile(function)
    for x, lengths in ((X, [3]), (-X, [2]), (X * 2, [1])):
        options = {"bias": x[..., :3], "kv_lengths": np.array(lengths), "window": (1, None)}
        found = forward([x, x, x], options=options)
        np.testing.assert_equal(found, function([x, x, x], options=options))
        assert found["gradients"].dbias.shape == (1, 2, 3, 3)


def test_weights_are_read_in_place_and_numbers_are_fixed(cpu):
    weight, scale = WEIGHT.copy(), np.array(0.5)
    forward = cpu.compile(
        lambda x: cpu.attention(x, x, cpu.linear(x, cpu.exp(weight)), scale=scale, q_offset=0)
    )
    forward(X)
    weight *= 2
    scale[()] = 9
    right = cpu.attention(X, X, cpu.linear(X, cpu.exp(weight)), scale=0.5, q_offset=0)
    np.testing.assert_array_equal(forward(X), right)


def test_results_belong_to_the_caller(cpu):
    def function(x):
        return cpu.relu(x), cpu.reshape(cpu.asarray(np.ones(4, np.float32)), (2, 2)), np.arange(2)

    forward = cpu.compile(function)
    for _ in range(3):
        results = forward(X)
        forward(-X)
        np.testing.assert_equal(results, function(X))
        for result in results:
            result[...] = 7


def test_indices_and_positions_are_checked_by_every_replay(cpu):
    forward = cpu.compile(lambda i, p: cpu.rope(cpu.embedding(i, WEIGHT), p))
    tokens, positions = np.zeros((1, 1, 2), np.int64), np.arange(2)
    forward(tokens, positions)
    with pytest.raises(IndexError, match="indices holds 8"):
        forward(tokens + 8, positions)
    with pytest.raises(ValueError, match="positions holds"):
        forward(tokens, positions + 2**40)


FREEZING = {
    "arithmetic": lambda be, x, step, cache: step.positions + 1,
    "a NumPy function": lambda be, x, step, cache: np.maximum(x, 0),
    "np.asarray": lambda be, x, step, cache: np.asarray(step.cu_seqlens),
    "an index": lambda be, x, step, cache: step.positions[-1],
    "an attribute": lambda be, x, step, cache: step.positions.max(),
    "to_numpy": lambda be, x, step, cache: be.to_numpy(be.relu(x)),
    "strides": lambda be, x, step, cache: be.strides(x),
    "a condition": lambda be, x, step, cache: x if be.max(x) else None,
    "a comparison": lambda be, x, step, cache: x == 0,
    "a setting": lambda be, x, step, cache: be.elu(x, be.max(x)),
    "an option": lambda be, x, step, cache: be.attention(x, x, x, scale=be.max(x)),
    "a layer": lambda be, x, step, cache: step.attention(x, x, x, layer=be.argmax(x)),
    "a shape": lambda be, x, step, cache: be.full((be.argmax(x),), 0),
    "a cache's op": lambda be, x, step, cache: be.cache_attention(x, cache),
    "a cache's length": lambda be, x, step, cache: be.cache_length(cache),
    "a cache's attribute": lambda be, x, step, cache: cache.next_positions,
    "a new cache": lambda be, x, step, cache: be.create_cache(1, 1, 1, 1),
    "a new step": lambda be, x, step, cache: be.cache_step(cache, 1),
    "a mask": lambda be, x, step, cache: step.attention(x, x, x, mask=np.ones(1, bool)),
    "a bias": lambda be, x, step, cache: step.attention(x, x, x, bias=np.ones(1, np.float32)),
}


@pytest.mark.parametrize("use", FREEZING.values(), ids=FREEZING)
def test_a_use_that_would_freeze_data_is_refused(cpu, use):
    cache = cpu.create_cache(1, 2, 9, 8)
    other = cpu.clone_cache(cache)
    forward = cpu.compile(lambda x, step: use(cpu, x, step, other))
    with pytest.raises(anyattn.ArgumentError, match="compiled"), cpu.cache_step(cache, 3) as step:
        forward(X, step)
    assert cache.lengths == 0


def test_a_step_must_be_an_argument_and_a_cache_must_not(cpu):
    cache = cpu.create_cache(1, 2, 9, 8)
    with cpu.cache_step(cache, 3) as step:
        for use in (lambda x: step.attention(x, x, x), lambda x: cpu.rope(x, step.positions)):
            with pytest.raises(anyattn.ArgumentError, match="isn't its argument"):
                cpu.compile(use)(X)
        step.attention(X, X, X)
    with pytest.raises(anyattn.ArgumentError, match="can't take a cache"):
        cpu.compile(lambda cache: None)(cache)


def test_a_stand_in_is_useless_after_its_trace_and_holds_nothing(cpu):
    kept, x = [], X.copy()
    cpu.compile(lambda x: kept.append(x) or x.shape)(x)
    reference = weakref.ref(x)
    del x
    assert reference() is None
    uses = cpu.relu, cpu.shape, cpu.compile(cpu.relu), lambda x: cpu.take(X, x), lambda x: x.shape
    for use in (*uses, lambda x: cpu.compile(lambda y: cpu.add(x, y))(X)):
        with pytest.raises(anyattn.ArgumentError, match="outside the trace"):
            use(kept[0])


def test_what_cant_be_an_argument_or_a_result_is_named(cpu):
    with pytest.raises(anyattn.ArgumentTypeError, match="an argument is a set"):
        cpu.compile(cpu.relu)({1})
    with pytest.raises(anyattn.ArgumentTypeError, match="returned a object"):
        cpu.compile(lambda x: object())(X)
    with pytest.raises(anyattn.ArgumentError, match="changed a list"):
        cpu.compile(lambda x, found: found.append(x))(X, [])


def test_ops_of_another_view_and_of_a_compiled_function_are_recorded(cpu):
    inner, view = cpu.compile(cpu.exp), cpu.using("fallback")
    forward = cpu.compile(lambda x: view.silu(inner(x)))
    for x in (X, -X):
        np.testing.assert_array_equal(forward(x), view.silu(cpu.exp(x)))


def test_a_replay_that_fails_leaves_the_caches_unchanged(cpu):
    def function(tokens, step):
        out = step.attention(X, X, X, layer=0)
        return step.attention(out, cpu.embedding(tokens, WEIGHT), X, layer=1)

    forward, cache = cpu.compile(function), cpu.create_cache(1, 2, 9, 8, num_layers=2)
    with cpu.cache_step(cache, 3) as step:
        forward(np.zeros((1, 2, 3), int), step)
    with pytest.raises(IndexError), cpu.cache_step(cache, 3) as step:
        forward(np.full((1, 2, 3), 8), step)
    assert cache.lengths == 3
    with pytest.raises(anyattn.ArgumentError, match="not open"):
        forward(np.zeros((1, 2, 3), int), step)


def test_threads_may_call_at_once(cpu):
    def function(x, step):
        return step.attention(cpu.rope(x, step.positions), x, cpu.linear(x, WEIGHT))

    forward, root = cpu.compile(function), cpu.create_cache(1, 2, 999, 8)

    def serve(function, factor):
        cache = cpu.clone_cache(root)
        for _ in range(60):
            with cpu.cache_step(cache, 3) as step:
                out = function(X * factor, step)
        return out

    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(serve, [forward] * 4, range(4)))
    np.testing.assert_equal(found, [serve(function, factor) for factor in range(4)])


def test_a_replay_drops_each_intermediate_after_its_last_use(cpu):
    seen, most = [], []

    def run(call):
        most.append(sum(each() is not None for each in seen))
        seen.append(weakref.ref(y := call.x + 1))
        return y

    be = cpu.with_kernels(anyattn.Kernel(name="mine", op="relu", run=run))
    forward = be.compile(lambda x: be.relu(be.relu(be.relu(be.relu(x)))))
    for _ in range(2):
        forward(X)
    assert most == [0, 1, 1, 1] * 2


def test_the_programs_kept_are_bounded_in_number_and_memory(cpu, monkeypatch):
    forward, runs = counted(cpu, lambda x, size: cpu.add(x, size))
    for size in range(1, 3 * compiled.MAX_PROGRAMS):
        forward(X, 0), forward(X, size)
    before = len(runs)
    forward(X, 0), forward(X, 1)
    assert (before, len(runs)) == (3 * compiled.MAX_PROGRAMS, before + 1)

    monkeypatch.setattr(compiled, "MAX_OWN_BYTES", 10_000)
    made = []

    def with_table(x, size):
        made.append(weakref.ref(table := np.zeros(size, np.float32)))
        return cpu.add(x, cpu.sum(table))

    forward = cpu.compile(with_table)
    for size in range(1000, 1010):
        forward(X, size)
    gc.collect()
    assert sum(each() is not None for each in made) == 3
