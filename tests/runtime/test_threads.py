"""The thread count: its default, and setting it at run time."""

import os
import sys
from pathlib import Path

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


PINNED = """
    import ctypes, os, sys, numpy as np, anyattn
    given = sorted(os.sched_getaffinity(0))
    if sys.argv[1] == "confined":
        os.sched_setaffinity(0, given[1:2])
    if sys.argv[1] == "loaded later":
        anyattn.get_backend("cpu")
    ctypes.CDLL("libgomp.so.1")  # It pins this thread, as it does when torch loads it.
    assert len(os.sched_getaffinity(0)) == 1
    if sys.argv[1] == "confined later":
        os.sched_setaffinity(0, given[1:2])
    if sys.argv[1] == "forked after use":
        anyattn.get_backend("cpu")
    if sys.argv[1].startswith("forked") and (child := os.fork()):
        sys.exit(os.waitpid(child, 0)[1] != 0)
    default = anyattn.get_num_threads()
    anyattn.set_num_threads(2)
    before, x = set(os.listdir("/proc/self/task")), np.ones((1, 4, 300, 32), np.float32)
    anyattn.get_backend("cpu").attention(x, x, x)
    (worker,) = set(os.listdir("/proc/self/task")) - before
    print(default, len(os.sched_getaffinity(int(worker))))
"""


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="pins")
@pytest.mark.parametrize(
    "process",
    ["loaded first", "loaded later", "confined", "confined later", "forked", "forked after use"],
)
def test_openmps_pinning_confines_no_worker_but_the_users_does(process):
    cores = len(os.sched_getaffinity(0)) if process.startswith("loaded") else 1
    settings = {"OMP_PROC_BIND": "close", "OMP_NUM_THREADS": "", "ANYATTN_NUM_THREADS": ""}
    found = [int(word) for word in script(PINNED, process, **settings).split()]
    assert found == [min([cores, *threads.cpu_quotas(Path("/"))]), cores]
