"""Every text architecture of transformers is right or clearly refused."""

import warnings

import pytest
from architecture_sweep import MODES, PAGED_MODES, sweep
from shrunk_architectures import ARCHITECTURES

# A little under what the pinned transformers gives. They fail if architectures stop building, or
# if a refusal takes the place of a right answer.
LEAST_BUILT, LEAST_THAT_CALL_US = 325, 275
LEAST_MATCHED = {
    "plain": 295,
    "padded": 295,
    "packed": 0,
    "logits_to_keep": 232,
    "generating": 259,
    "drafting": 250,
    "static": 252,
    "static-padded": 252,
    "paged": 226,
    "paged-drafting": 221,
    "forward": 150,
}


@pytest.fixture(scope="module")
def results():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        return {name: sweep(name) for name in ARCHITECTURES}


def test_most_architectures_build(results):
    unbuilt = [name for name, result in results.items() if not result.verdicts]
    assert len(results) - len(unbuilt) >= LEAST_BUILT, unbuilt


@pytest.mark.parametrize("mode", [*MODES, *PAGED_MODES, "forward"])
def test_each_is_right_or_clearly_refused(results, mode):
    verdicts = {name: x.verdicts[mode] for name, x in results.items() if mode in x.verdicts}
    faults = [
        f"{name}: {x}" for name, x in verdicts.items() if x.kind not in ("matched", "refused")
    ]
    assert not faults, "\n".join(faults)
    assert sum(x.kind == "matched" for x in verdicts.values()) >= LEAST_MATCHED[mode]


def test_a_slightly_wrong_attention_would_be_seen_in_each(results):
    assert not [name for name, x in results.items() if x.shows_faults is False]
    assert sum(x.shows_faults is True for x in results.values()) >= LEAST_THAT_CALL_US


def test_none_that_runs_on_sdpa_is_given_a_needless_mask(results):
    assert not [name for name, x in results.items() if x.has_needless_mask]
