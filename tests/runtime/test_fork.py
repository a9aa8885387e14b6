"""A forked child gets a result or a clear error at once, whatever other threads were doing."""

import pytest
from helpers import script

pytestmark = pytest.mark.slow

IN_A_CHILD = """
import os, signal, sys, threading, traceback
import numpy as np
import anyattn
from anyattn.backend_api.ops import KERNEL_OPS

def in_a_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            print(work(), flush=True)
        except anyattn.AnyAttnError as error:
            print(error, flush=True)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

has_arrived, may_go_on = threading.Event(), threading.Event()

def pause(*args):
    has_arrived.set()
    may_go_on.wait()
    return "only pauses"

def while_paused(work, in_child):
    has_arrived.clear(), may_go_on.clear()
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    has_arrived.wait()
    in_a_child(in_child)
    may_go_on.set()
    thread.join()
"""


def test_while_another_thread_writes_reads_or_starts_a_backend():
    source = """
be, x = anyattn.get_backend("cpu"), np.ones((1, 1, 70, 8), np.float32)
cache = be.create_cache(1, 1, 999, 8)
be.update_cache(cache, x, x)

def append_and_attend():
    be.update_cache(cache, x, x)
    return cache.lengths[0], anyattn.get_backend("cpu").cache_attention(x, cache).mean().round(3)

def pausing(op):
    run = lambda call: pause() and (call.planes if op == "update_cache" else (x, None))
    features = KERNEL_OPS[op].record._field_defaults
    kernel = anyattn.backend_api.Kernel(name="pauses", op=op, run=run, features=features)
    return be.with_kernels(kernel)

show = lambda: "%d %.0f" % append_and_attend()
while_paused(lambda: pausing("cache_attention").cache_attention(x, cache), show)
anyattn.register_backend("slow", lambda: pause() and be)
while_paused(lambda: anyattn.get_backend("slow"), show)
while_paused(lambda: pausing("update_cache").update_cache(cache, x, x), show)
anyattn.register_backend("slow", lambda: pause() and be)
while_paused(lambda: anyattn.get_backend("slow"), lambda: anyattn.get_backend("slow"))
"""
    *results, refusal = script(IN_A_CHILD + source).splitlines()
    assert results == ["140 1"] * 3 and "another thread was starting slow" in refusal


@pytest.mark.parametrize("name", ["cpu", "webgpu", "metal-emulated", "cuda-emulated"])
def test_after_the_parent_has_used_the_backend(name):
    source = """
be = anyattn.get_backend(sys.argv[1])
cache, x = be.create_cache(1, 1, 999, 8), be.asarray(np.ones((1, 1, 1, 8), np.float32))

def work():
    be.update_cache(cache, x, x)
    return round(float(be.to_numpy(be.cache_attention(x, cache)).mean()), 3)

work()
in_a_child(work)
print(work())
"""
    in_child, in_parent = script(IN_A_CHILD + source, name).splitlines()
    assert in_parent == "1.0" and (in_child == "1.0" or (name != "cpu" and "fork" in in_child))
