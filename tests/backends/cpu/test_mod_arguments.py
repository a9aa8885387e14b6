"""The extension trusts no code of a mod. test_extension_builds.py runs this under ASan too."""

import contextlib

import numpy as np
import pytest

from anyattn import mods
from anyattn.backends.cpu import _simd
from anyattn.backends.cpu.extension import calls


def arguments_of(cpu, monkeypatch, queries):
    """What the extension is given for a vjp, and then for a forward pass."""
    given, x = [], np.ones((1, 2, queries, 8), np.float32)
    k, lse = np.ones((1, 1, 70, 8), np.float32), x[..., 0]

    def bound(simd, function, **constants):
        return lambda **rest: given.append({"build": 0, "threads": 2, **constants, **rest})

    monkeypatch.setattr(calls.Simd, "bound", bound)
    options = {
        "score_mod": lambda s, b, h, i, j, t, n: (
            s + t[h, mods.clamp(i - n[j], -2, 2)] * t[0, j % 3]
        ),
        "mask_mod": lambda b, h, i, j, t, n: (i << h) // (j + 1) < 9,
        "mod_arrays": [np.ones((2, 5), np.float32), np.arange(70)],
    }
    be = cpu.using("simd")
    be.attention_vjp(x, k, k, x, lse, x, **options)
    with contextlib.suppress(IndexError):
        be.attention(x, k, k, **options)
    return given


@pytest.mark.parametrize("queries", [2, 30])
def test_spoilt_code_is_refused_or_harmless(cpu, monkeypatch, queries):
    rng, refused = np.random.default_rng(queries), 0
    pairs = [
        *zip((_simd.vjp, _simd.attention), arguments_of(cpu, monkeypatch, queries), strict=True)
    ]
    for function, good in pairs * 1500:
        name = rng.choice(["mod_steps"] * 5 + ["mod_sizes", "mod_numbers", "mod_lines"])
        spoilt = good[name].copy()
        values = [-1, 2**31 - 1, -(2**31), *rng.integers(45, size=9)]
        spoilt.flat[rng.integers(spoilt.size)] = rng.choice(values)
        try:
            function(**good | {name: spoilt})
        except ValueError as error:
            refused += str(error).startswith("mod_")
    assert 500 < refused < 2500
