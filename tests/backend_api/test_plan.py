"""The plan agrees with the definition of attention."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from anyattn.backend_api.calls import AttentionCall, AttentionSizes
from anyattn.backend_api.plan import AttentionPlan

SIZES = AttentionSizes(3, 4, 2, 6, 9, 8, 8)


def call(**fields):
    return AttentionCall(None, None, None, SIZES, "float32", 1.0, **fields)


def per_sequence(low, high):
    return st.none() | st.lists(st.integers(low, high), min_size=3, max_size=3).map(np.array)


SIDE = st.none() | st.integers(0, 12)
CALLS = st.builds(
    call,
    causal=st.booleans(),
    window=st.tuples(SIDE, SIDE),
    q_offset=per_sequence(-15, 30),
    q_lengths=per_sequence(0, 6),
    kv_lengths=per_sequence(0, 9),
    key_positions=st.sampled_from([None, np.arange(9) * np.array([[1], [2], [3]])]),
)


def visible(call, b):
    """`[queries, keys]`, by the definition."""
    queries = 6 if call.q_lengths is None else call.q_lengths[b]
    keys = 9 if call.kv_lengths is None else call.kv_lengths[b]
    p = np.arange(queries)[:, None] + (
        keys - queries if call.q_offset is None else call.q_offset[b]
    )
    j = np.arange(keys) if call.key_positions is None else call.key_positions[b, :keys]
    left, right = (np.inf if side is None else side for side in call.window)
    return (p - left <= j) & (j <= p + (0 if call.causal else right)), j


@given(CALLS)
def test_what_each_query_sees(call):
    plan = AttentionPlan(call)
    assert [b for run in plan.runs for b in run.sequences] == [0, 1, 2]
    low, high = plan.diagonals(-6, 28)
    for run in plan.runs:
        for b in run.sequences:
            seen, positions = visible(call, b)
            steps = positions - np.arange(run.queries)[:, None]
            assert np.array_equal(seen, (low[b] <= steps) & (steps <= high[b]))
            for i in range(run.queries):
                keys = plan.visible_keys(run, range(i, i + 1))
                assert list(keys) == np.flatnonzero(seen[i]).tolist()
                assert seen[i : i + 2].any(0).sum() <= plan.keys_in_sight(2)
