import pytest


@pytest.fixture(autouse=True, scope="module")
def ranges_for_short_inputs():
    """These tests' inputs are so short that they would otherwise all get dense masks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("anyattn.transformers.masks.LEAST_QUERIES", 2)
        yield
