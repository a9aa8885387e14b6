"""The thread count: its default, and setting it at run time."""

import os
import sys

import pytest
from helpers import script

import anyattn
from anyattn.runtime import threads


@pytest.mark.parametrize(
    ("files", "limits"),
    [
        ({"cgroup": "0::/", "cpu.max": "150000 100000"}, [2]),
        ({"cgroup": "0::/", "cpu.max": "max 100000"}, []),
        ({"cgroup": "0::/a/b", "a/b/cpu.max": "max 100000", "a/cpu.max": "5000 100000"}, [1]),
        (
            {
                "cgroup": "3:cpuset:/\n2:cpu,cpuacct:/docker/unmounted",
                "cpu/cpu.cfs_quota_us": "300000",
                "cpu/cpu.cfs_period_us": "100000",
            },
            [3],
        ),
        ({"cgroup": "1:cpu:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1000"}, []),
        ({}, []),
    ],
)
def test_quotas_are_read_from_both_versions_of_control_groups(tmp_path, files, limits):
    for name, text in files.items():
        path = tmp_path / ("proc/self" if name == "cgroup" else "sys/fs/cgroup") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert list(threads.cpu_quotas(tmp_path)) == limits


@pytest.fixture
def quota_of_three(monkeypatch):
    for name in ("ANYATTN_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(threads, "cpu_quotas", lambda _: [8, 3])
    yield
    anyattn.set_num_threads(None)


def test_the_default_is_the_quota_and_can_be_changed(quota_of_three):
    assert anyattn.get_num_threads() == 3
    anyattn.set_num_threads(5)
    for bad in (0, 1025, 1.5):
        with pytest.raises(anyattn.AnyAttnError, match="count"):
            anyattn.set_num_threads(bad)
    assert anyattn.get_num_threads() == 5
    anyattn.set_num_threads(None)
    assert anyattn.get_num_threads() == 3


@pytest.mark.parametrize(("own", "asked", "used"), [(None, 1, 1), (None, 64, 3), (5, 64, 5)])
def test_a_frameworks_count_is_followed_up_to_our_limit(quota_of_three, own, asked, used):
    anyattn.set_num_threads(own)
    token = threads.framework_threads.set(asked)
    found = anyattn.get_num_threads()
    threads.framework_threads.reset(token)
    assert found == used


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_new_count_reaches_a_call_that_was_made_before():
    source = """
        import os, numpy as np, anyattn
        be, x = anyattn.get_backend("cpu"), np.ones((1, 4, 300, 32), np.float32)
        before = len(os.listdir("/proc/self/task"))
        for count in (1, 3):
            anyattn.set_num_threads(count)
            be.attention(x, x, x)
            print(len(os.listdir("/proc/self/task")) - before)
    """
    assert script(source).split() == ["0", "2"]
