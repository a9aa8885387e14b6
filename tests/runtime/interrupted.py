"""A few requests in one pool, every op on them, and what must hold wherever one is cut short.

As a script, `interrupted.py BACKEND COUNT` sends COUNT real signals to a process that runs the ops.
"""

import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time

import numpy as np

import anyattn

DIM = 16
SIGNALS = signal.SIGINT, signal.SIGALRM, signal.SIGTERM


def spelled(positions):
    """Tokens that spell their positions, modulo 127, in numbers that int8 holds exactly."""
    x = np.full((1, 1, len(positions), DIM), 127, np.float32)
    x[..., 1] = np.asarray(positions) % 127
    return x


class Requests:
    def __init__(self, be, folder, **settings):
        self.be, self.path = be, os.path.join(folder, "cache")
        self.root = be.create_cache(1, 1, 2**20, DIM, **settings)
        self.root.pool.sections[0].pages_at_once = 2
        self.a, self.b = be.clone_cache(self.root), None
        self.update(130)
        self.b = be.clone_cache(self.a)

    def update(self, count=70):
        x = self.be.asarray(spelled(self.a.next_positions[0] + np.arange(count)))
        self.be.update_cache(self.a, x, x)

    def attend(self):
        self.be.cache_attention(self.be.asarray(spelled([0])), self.a)

    def step(self):
        with self.be.cache_step([self.a, self.b], [3, 70]) as self.last_step:
            x = self.be.asarray(spelled(self.last_step.positions))
            self.last_step.attention(x, x, x)

    def clone(self):
        self.b = self.be.clone_cache(self.a)

    def truncate(self):
        for cache in (self.a, self.b):
            self.be.truncate_cache(cache, min(cache.next_positions[0], 20))

    def evict(self):
        self.be.clear_cache(self.b)
        self.be.evict_cache(self.a, self.a.positions % 3, 90)

    def quantize(self):
        twin = self.twin = self.be.clone_cache(self.a)
        if twin.free_tokens is None:
            self.be.quantize_cache_int8(twin)

    def save_and_load(self):
        self.be.save_cache(self.a, self.path)
        self.b = self.be.load_cache(self.path, pool_of=self.root)

    def caches(self):
        return [x for x in (self.a, self.b, getattr(self, "twin", None)) if x is not None]

    def check(self):
        for cache in self.caches():
            pool = cache.pool
            assert not pool.lock._is_owned() and not pool.readers
            for held in self.be.get_cache(cache):
                assert (self.be.to_numpy(held) == spelled(cache.positions[0])).all()
            self.be.truncate_cache(cache, cache.next_positions)  # It is in no step.
            pages = [x.sequences[0].pages.ids for x in self.caches() if x.pool is pool]
            counts = np.bincount(np.concatenate(pages), minlength=pool.sections[0].capacity)
            assert (pool.sections[0].references == counts).all()


OPS = "update", "attend", "step", "clone", "evict", "quantize", "save_and_load", "truncate"


def run_ops_under_fire(name, count):
    for number in SIGNALS:
        signal.signal(number, signal.default_int_handler)
    be, rng = anyattn.get_backend(name), random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        forms = {}, {"codec": "int8"}, {"max_bytes": 40 * 64 * 2 * DIM * 4}
        pools = [Requests(be, folder, **settings) for settings in forms]
        for requests in pools:  # Imports and compiling come first.
            for op in OPS:
                getattr(requests, op)()
        for _ in range(count):
            requests, deadline = rng.choice(pools), time.monotonic() + 60
            with contextlib.suppress(KeyboardInterrupt):
                os.write(1, b".")
                while True:
                    assert time.monotonic() < deadline, "an interrupt was swallowed"
                    is_long = max(requests.a.lengths, requests.b.lengths) > 300
                    getattr(requests, "truncate" if is_long else rng.choice(OPS))()
            requests.check()
        assert len(os.listdir(folder)) == 1


def fire(name, count, longest_wait=0.003):
    command = [sys.executable, __file__, name, str(count), "target"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as target:
        for _ in range(count):
            if target.stdout.read(1):
                time.sleep(random.uniform(0, longest_wait))
                target.send_signal(random.choice(SIGNALS))
    assert target.returncode == 0


if __name__ == "__main__":
    (run_ops_under_fire if sys.argv[3:] else fire)(sys.argv[1], int(sys.argv[2]))
