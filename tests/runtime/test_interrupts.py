"""An interrupt always arrives, and leaves no lock held, no page leaked and every cache whole."""

import inspect
import itertools
import os
import signal
import sys

import numpy as np
import pytest
from helpers import load, script

from anyattn.runtime.interrupts import interrupts_deferred

interrupted = load("tests/runtime/interrupted.py")
CACHE_CODE = os.path.join("runtime", "cache", "")


def is_cut_short(work, at):
    """Interrupts `work` at one of the places in the cache's code where Python looks for signals."""
    places = itertools.count()

    def interrupt(frame, event, _):
        code = frame.f_code
        is_entry = event == "call" and not code.co_flags & inspect.CO_GENERATOR
        is_place = (is_entry or event == "c_return") and CACHE_CODE in code.co_filename
        if is_place and next(places) == at:
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    assert next(places) <= at, "the interrupt was swallowed"
    return False


@pytest.mark.parametrize(
    ("op", "settings"),
    [
        *((op, {}) for op in ("update", "attend", "step", "clone", "truncate", "quantize")),
        ("evict", {"max_bytes": 3 * 64 * 2 * interrupted.DIM * 4}),  # It overwrites its own pages.
    ],
)
def test_an_interrupt_at_any_place_leaves_the_caches_as_before_or_after(
    cpu, tmp_path, op, settings
):
    outcomes = []
    for place in itertools.count():
        requests = interrupted.Requests(cpu, tmp_path, **settings)
        is_last = not is_cut_short(getattr(requests, op), place)
        requests.check()
        outcomes.append((requests.a.lengths[0], requests.b.lengths[0]))
        if is_last:
            break
    assert place > 3 and {a for a, _ in outcomes} <= {130, outcomes[-1][0]}
    if op == "step":  # Its caches change together.
        assert set(outcomes) == {(130, 130), (133, 200)}


def test_an_interrupt_while_a_row_revises_its_center_keeps_the_first_key(cpu):
    first, later = np.zeros((2, 1, 1, 1, 16), np.float32)
    first[..., 0], later[..., 0] = -254, 254
    for place in itertools.count():
        cache = cpu.create_cache(1, 1, 9, 16, codec="int8")
        cpu.update_cache(cache, first, first)
        is_last = not is_cut_short(lambda c=cache: cpu.update_cache(c, later, later), place)
        held = np.concatenate([first, later], 2)[:, :, : cache.lengths[0]]
        np.testing.assert_array_equal(cpu.get_cache(cache)[0], held)
        if is_last:
            break


def test_an_interrupt_that_a_notebook_keeps_holds_no_page(cpu, tmp_path):
    requests, kept = interrupted.Requests(cpu, tmp_path), []

    def update():
        try:
            requests.update()
        except KeyboardInterrupt as error:
            kept.append(error)
            raise

    assert is_cut_short(update, 40) and kept
    requests.check()


@pytest.mark.parametrize(
    ("name", "count"), [("cpu", 200), ("webgpu", 15), ("metal-emulated", 15), ("cuda-emulated", 10)]
)
@pytest.mark.slow
def test_real_signals(name, count):
    interrupted.fire(name, count)


# One upload is short, so a timer must fire many times to land inside it.
UPLOADS_UNDER_FIRE = """
import random, signal
import numpy as np
import anyattn
from anyattn.backend_api.dtypes import numpy_dtype

def interrupt(*_):
    fired.append(True)
    raise KeyboardInterrupt

signal.signal(signal.SIGALRM, interrupt)
be, lost = anyattn.get_backend("metal-emulated"), 0
for dtype in ("float32", "bfloat16", "int32"):
    x = np.ones((2, 3), numpy_dtype(dtype))
    be.asarray(x)
    for _ in range(1000):
        fired = []
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-4))
            while not fired:
                be.asarray(x)
            lost += 1
        except KeyboardInterrupt:
            pass
print(lost)
"""


def test_an_upload_to_mlx_swallows_no_interrupt():
    assert script(UPLOADS_UNDER_FIRE) == "0\n"


@pytest.fixture
def handlers():
    """Gives the signals their handlers back after the test."""
    previous = {number: signal.getsignal(number) for number in interrupted.SIGNALS}
    yield
    for number, handler in previous.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("number", interrupted.SIGNALS)
def test_a_deferred_interrupt_is_raised_once_where_it_is_asked_for(handlers, number):
    signal.signal(number, signal.default_int_handler)
    reached = []
    with interrupts_deferred() as deliver:
        signal.raise_signal(number)
        with pytest.raises(KeyboardInterrupt):
            deliver()
    with pytest.raises(KeyboardInterrupt), interrupts_deferred():
        with interrupts_deferred():
            signal.raise_signal(number)
        reached.append("the outer block's end")
    assert reached and signal.getsignal(number) is signal.default_int_handler


def test_a_handler_that_raises_costs_no_other_signal_its_turn(handlers):
    seen = []
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda number, _: seen.append(number))
    with pytest.raises(KeyboardInterrupt), interrupts_deferred():
        signal.raise_signal(signal.SIGALRM)
        signal.raise_signal(signal.SIGTERM)
    assert seen == [signal.SIGTERM]


def test_a_delivered_handler_may_replace_itself(handlers):
    signal.signal(signal.SIGTERM, lambda number, _: signal.signal(number, signal.SIG_IGN))
    with interrupts_deferred() as deliver:
        signal.raise_signal(signal.SIGTERM)
        deliver()
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_IGN
