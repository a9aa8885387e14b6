import pytest
from helpers import load
from hypothesis import HealthCheck, settings

import anyattn

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def cpu():
    return anyattn.get_backend("cpu")


@pytest.fixture(scope="session")
def boxed():
    return load("examples/plugin/anyattn_boxed.py").create()
