"""Seeded random search: attention against the oracle, and the cache against a plain list."""

import contextlib
import tempfile

import numpy as np
import pytest
from helpers import load
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import anyattn
from anyattn.conformance import check
from anyattn.conformance.case import call
from anyattn.conformance.inputs import LAYOUTS
from anyattn.conformance.oracle import Oracle
from anyattn.conformance.suites.attention import Sizes, option_values

CPU = anyattn.get_backend("cpu")
BOXED = load("examples/plugin/anyattn_boxed.py").create()
ORACLE = Oracle()


@settings(max_examples=150)
@given(st.data())
def test_attention(data):
    kv_heads, group = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 9))
    dims = st.sampled_from([3, 16, 24, 32, 48, 64, 96])
    queries = data.draw(st.integers(1, 3) | st.integers(1, 70))
    sizes = Sizes(
        queries,
        data.draw(st.integers(1, 200)),
        kv_heads * group,
        kv_heads,
        data.draw(dims),
        data.draw(dims),
    )
    choices = {name: st.sampled_from(values) for name, values in option_values(sizes).items()}
    options = data.draw(st.fixed_dictionaries({}, optional=choices))
    inputs = [sizes.inputs(data.draw(st.sampled_from(LAYOUTS)))[i] for i in range(3)]
    check(CPU, call("attention", "random", *inputs, **options))


which = st.integers(0, 99)
seeds = st.integers(0, 2**16)


def tolerance(model):
    """Decode on int8 rounds each of a tile's 64 weights to 16 bits."""
    return 64 * 2**-16 if model.codec == "int8" else 1e-5


class CacheMachine(RuleBasedStateMachine):
    """Holds clones of one cache, each beside its list. Refused ops must change neither."""

    LIMIT = 300

    def __init__(self, be):
        super().__init__()
        self.be = be

    @initialize(
        window=st.sampled_from([None, None, 1, 5, 64, 70]),
        batch=st.integers(1, 3),
        layers=st.sampled_from([1, 1, 2]),
        pages=st.sampled_from([None, None, 4, 12]),
    )
    def create(self, window, batch, layers, pages):
        self.layers, self.max_bytes = layers, pages and pages * layers * 64 * 2 * 8 * 4
        settings = {"window_size": window, "num_layers": layers, "max_bytes": self.max_bytes}
        self.reach = (window or 10**6) - 1
        self.pairs = [
            tuple(be.create_cache(batch, 2, self.LIMIT, 4, **settings) for be in (self.be, ORACLE))
        ]
        self.pairs[0][0].pool.sections[0].pages_at_once = 2

    @contextlib.contextmanager
    def unless_full(self):
        """The rest of the block is skipped if a bounded pool has no room."""
        try:
            yield
        except anyattn.OutOfMemoryError:
            assert self.max_bytes

    def pick(self, index):
        return self.pairs[index % len(self.pairs)]

    def both(self, index, op, *args, refused=False, **options):
        cache, model = self.pick(index)
        native = [
            self.be.asarray(x) if getattr(x, "dtype", None) == np.float32 else x for x in args
        ]
        if refused:
            with pytest.raises(anyattn.ArgumentError):
                getattr(self.be, op)(cache, *native, **options)
        else:
            with self.unless_full():
                getattr(self.be, op)(cache, *native, **options)
                getattr(ORACLE, op)(model, *args, **options)

    @rule(
        index=which,
        tokens=st.integers(0, 3) | st.integers(0, 140),
        ragged=st.booleans(),
        back=st.sampled_from([0, 0, 0, 1, 70, -1]),
        seed=seeds,
    )
    def update(self, index, tokens, ragged, back, seed):
        model, rng = self.pick(index)[1], np.random.default_rng(seed)
        batch, ends = len(model.rows), model.next_positions
        key, value = rng.standard_normal((2, batch, 2, tokens, 4), np.float32)
        lengths = rng.integers(0, tokens + 1, batch) if ragged else None
        position = np.maximum(ends - back, 0) if back else None
        refused = self.layers > 1 or back < 0 or (back > 0 and (model.lengths < ends).any())
        if not refused:
            trial = ORACLE.clone_cache(model)
            ORACLE.update_cache(trial, key, value, position, lengths=lengths)
            refused = ORACLE.cache_length(trial) > self.LIMIT
        entropy = rng.integers(0, 32, (batch, tokens)) / 8 if seed % 4 == 1 else None
        self.both(
            index,
            "update_cache",
            key,
            value,
            position,
            lengths=lengths,
            entropy=entropy,
            refused=refused,
        )

    @rule(
        indices=st.lists(which, min_size=1, max_size=3),
        most=st.sampled_from([1, 3, 140]),
        fault=st.sampled_from([None, None, None, None, "raises", "misses", "repeats"]),
        seed=seeds,
    )
    def step(self, indices, most, fault, seed):
        pool, rng = self.pick(indices[0])[0].pool, np.random.default_rng(seed)
        chosen = dict(pair for pair in map(self.pick, indices) if pair[0].pool is pool)
        caches, models = [*chosen], [*chosen.values()]
        counts = rng.integers(0, most + 1, sum(len(model.rows) for model in models))
        held = np.concatenate([
            (model.positions >= np.maximum(model.next_positions - self.reach, 0)[:, None]).sum(1)
            for model in models
        ])  # fmt: skip
        if (held + counts > self.LIMIT).any():
            with pytest.raises(anyattn.ArgumentError, match="max_seq_len"):
                self.be.cache_step(caches, counts)
            return
        layers = rng.permutation(self.layers).tolist()
        layers = {"misses": layers[1:], "repeats": [*layers, 0]}.get(fault, layers)
        error = InterruptedError if fault == "raises" else anyattn.ArgumentError
        with self.unless_full():
            step = self.be.cache_step(caches, counts)
            outcome = pytest.raises(error) if fault else contextlib.nullcontext()
            with outcome, ORACLE.cache_step(models, counts) as listed, step:
                np.testing.assert_array_equal(step.positions, listed.positions)
                for layer in layers:
                    qkv = rng.standard_normal((3, 1, 2, counts.sum(), 4), np.float32)
                    out = self.be.to_numpy(step.attention(*map(self.be.asarray, qkv), layer=layer))
                    wanted = listed.attention(*qkv, layer)
                    np.testing.assert_allclose(out, wanted, atol=tolerance(models[0]))
                if fault == "raises":
                    raise InterruptedError

    @rule(index=which, back=st.sampled_from([0, 1, 2, 64, 100, 999]))
    def truncate(self, index, back):
        model = self.pick(index)[1]
        position = np.maximum(model.next_positions - back, 0)
        refused = (np.maximum(position - self.reach, 0) < np.minimum(model.floors, position)).any()
        self.both(index, "truncate_cache", position, refused=refused)

    @rule(index=which, rows=st.lists(which, min_size=1, max_size=3))
    def reorder(self, index, rows):
        self.both(index, "reorder_cache", [row % len(self.pick(index)[1].rows) for row in rows])

    @rule(index=which)
    def clear(self, index):
        self.both(index, "clear_cache")

    @rule(index=which)
    def clone(self, index):
        cache, model = self.pick(index)
        self.pairs = [*self.pairs[-3:], (self.be.clone_cache(cache), ORACLE.clone_cache(model))]

    @rule(index=which)
    def drop(self, index):
        if len(self.pairs) > 1:
            del self.pairs[index % len(self.pairs)]

    @rule(index=which, queries=st.sampled_from([1, 1, 2, 3, 20]), seed=seeds)
    def attend(self, index, queries, seed):
        cache, model = self.pick(index)
        q = np.random.default_rng(seed).standard_normal(
            (len(model.rows), 4, queries, 4), np.float32
        )
        tokens, lengths = model.last_update or (None, None)
        counts = lengths if tokens == queries else np.full(len(model.rows), queries)
        oldest_needed = np.maximum(model.next_positions - counts - self.reach, 0)
        if ((oldest_needed < model.floors) & (counts > 0)).any():
            with pytest.raises(anyattn.ArgumentError, match="dropped"):
                self.be.cache_attention(self.be.asarray(q), cache)
        else:
            out = self.be.to_numpy(self.be.cache_attention(self.be.asarray(q), cache))
            np.testing.assert_allclose(out, ORACLE.cache_attention(q, model), atol=tolerance(model))

    @rule(index=which, codec=st.sampled_from(["fp8", "int8"]))
    def quantize(self, index, codec):
        self.both(index, f"quantize_cache_{codec}", refused=bool(self.max_bytes))

    @rule(
        index=which,
        budget=st.sampled_from([0, 3, 5, 64, 100]),
        recent=st.integers(0, 2),
        seed=seeds,
    )
    def evict(self, index, budget, recent, seed):
        model = self.pick(index)[1]
        scores = np.random.default_rng(seed).integers(0, 9, model.positions.shape)
        if seed % 2:  # One stretch goes, the same in every row and clone, and whole pages stay.
            scores = abs(model.positions - seed % 3 * 70)
            budget = max(ORACLE.cache_length(model) - budget, 0)
        refused = budget < min(4 + recent, ORACLE.cache_length(model))
        self.both(index, "evict_cache", scores, budget, keep_recent=recent, refused=refused)

    @rule(
        index=which,
        threshold=st.sampled_from([2, 9]),
        share=st.sampled_from([0, 0.3, 0.7, 2]),
        span=st.integers(1, 9),
    )
    def evict_by_entropy(self, index, threshold, share, span):
        cache, model = self.pick(index)
        if not model.has_entropy:  # Near ties in computed scores may fall either way.
            np.testing.assert_allclose(cache.entropy, model.entropy, rtol=1e-2, atol=1e-5)
            self.set_entropy(index, 0, 0, span)
        self.both(index, "evict_by_entropy", threshold, share, span=span, refused=share > 1)

    @rule(index=which, back=st.sampled_from([0, 1, 50, 999]), beyond=st.integers(0, 2), seed=seeds)
    def set_entropy(self, index, back, beyond, seed):
        ends = self.pick(index)[1].next_positions
        position = np.maximum(ends - back, 0) if back else 0 * ends
        count = (ends - position).max() + beyond
        entropy = np.random.default_rng(seed).integers(0, 32, (len(ends), count)) / 8
        self.both(index, "set_cache_entropy", entropy, position, refused=beyond > 1)

    @rule(index=which, into_pool=st.booleans())
    def save_and_load(self, index, into_pool):
        cache, model = self.pick(index)
        with tempfile.TemporaryDirectory() as folder, self.unless_full():
            self.be.save_cache(cache, f"{folder}/cache")
            pool_of = cache if into_pool or self.max_bytes else None
            loaded = self.be.load_cache(f"{folder}/cache", pool_of=pool_of)
            assert loaded.nbytes == cache.nbytes
            self.pairs[index % len(self.pairs)] = loaded, model

    @invariant()
    def agree(self):
        for cache, model in self.pairs:
            np.testing.assert_array_equal(cache.positions, model.positions)
            np.testing.assert_array_equal(cache.next_positions, model.next_positions)
            assert self.be.cache_length(cache) == ORACLE.cache_length(model)
            if model.has_entropy:
                np.testing.assert_array_equal(cache.entropy, model.entropy)
            for layer in range(self.layers):
                both = self.be.get_cache(cache, layer=layer), ORACLE.get_cache(model, layer)
                for held, listed in zip(*both, strict=True):
                    np.testing.assert_array_equal(self.be.to_numpy(held), listed)
            assert cache.reserved_bytes == self.max_bytes or not self.max_bytes


# As in an install with no compiler, where the fallback hands it a step one sequence at a time.
_BLAS_KERNELS = [x for each in CPU._dispatcher.kernels.values() for x in each if x.name == "blas"]
BLAS = anyattn.GenericBackend(CPU._p, name="blas", kernels=_BLAS_KERNELS)


@pytest.mark.parametrize(
    "be",
    [CPU, *(pytest.param(be, marks=pytest.mark.slow) for be in (BLAS, BOXED))],
    ids=["simd", "blas", "boxed"],
)
def test_cache_against_a_list(be):
    run_state_machine_as_test(
        lambda: CacheMachine(be), settings=settings(max_examples=150, stateful_step_count=50)
    )
