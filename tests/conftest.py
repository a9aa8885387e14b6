import pytest
from helpers import load
from hypothesis import HealthCheck, settings

import anyattn

LONG_FILES = (
    "test_extension_builds.py",
    "test_cuda.py",
    "test_webgpu.py",
    "test_full_tier.py",
    "test_metal_kernels.py",
    "test_every_architecture.py",
    "test_cpu_passes.py",
    "test_examples.py",
    "test_cuda_compiles.py",
    "test_distributed.py",
    "test_mutants.py",
)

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


def pytest_collection_modifyitems(items):
    """A long file that starts last would leave the other process of `make test` idle."""
    rank = {name: index for index, name in enumerate(LONG_FILES)}
    items.sort(key=lambda item: rank.get(item.path.name, len(rank)))
