"""`score_mod`, `mask_mod`, `mod_arrays` and `return_max`.

A GPU compiles a kernel for each pair of mods, so a few pairs serve many cases.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ... import mods
from ...backend_api import OutOfRangeError
from ...backend_api.layers import KVLayer
from ..case import Case, call, require, ruled
from ..inputs import Given, Mask, Normal, Session, Uniform
from .attention import Sizes
from .derivatives import jvp_program, vjp_program

Options = dict[str, Any]
_REACH = 40
_SMALL, _DECODE = Sizes(37, 90, 4, 2), Sizes(1, 700, 4, 2)


def _learned_score(score: Any, b: Any, h: Any, i: Any, j: Any, table: Any, *rest: Any) -> Any:
    """A relative bias, a gain for each sequence and head, a value for each key, and a scalar."""
    gains, by_key, shift = rest
    relative = table[h, mods.clamp(i - j, -_REACH, _REACH) + _REACH]
    return score * gains[b, h] + relative + mods.tanh(by_key[j % 97] * shift)


def _fixed_score(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
    """It loads nothing, so a vjp that leaves arrays' gradients to the fallback still takes it."""
    return mods.tanh(score / (1 + b)) * 3 - abs(i - j) * (h + 1) / 99


def _striped_mask(b: Any, h: Any, i: Any, j: Any, *arrays: Any) -> Any:
    """It empties whole tiles, and parts of others."""
    return ((i - j + h) % 5 != b % 5) & (j // 150 % 2 == 0) | (i == j)


def _learned(heads: int, sequences: int = 2) -> Options:
    arrays = [
        Normal((heads, 2 * _REACH + 1), layout="transposed"),
        Uniform((sequences, heads), 0.5, 1.5, dtype="float32"),
        Normal((97,), layout="stepped"),
        Given(0.7, dtype="float32"),
    ]
    return {"score_mod": _learned_score, "mask_mod": _striped_mask, "mod_arrays": arrays}


def _all_floats(score: Any, b: Any, h: Any, i: Any, j: Any, x: Any) -> Any:
    t, far = x[h][j % 7], abs(i - j)
    smooth = mods.exp(-t * t) + mods.exp2(t / 2) * mods.sigmoid(score - t) - mods.erf(score / 3)
    kinked = mods.minimum(score, t) + mods.maximum(score, -t) / 2 + mods.clamp(t, -0.5, 0.5)
    roots = mods.sqrt(far + t**2 + 1) / 9 + mods.where(far > 3, mods.log(far - 3), 0) * t / 4
    whole = (far + 0.5) // 4 % 3.0 + (far % 3 - 1.0) ** (h % 2 + 9) + 1.5 ** (t / 4)
    return smooth + kinked + roots + whole / 4 + abs(score) / 8


def _all_integers(b: Any, h: Any, i: Any, j: Any, order: Any, flags: Any) -> Any:
    apart = order[order[j % 11] - 11] * (i - j)
    divided = apart // -7 + apart % 5 - apart % -3 + (-1) ** j + (j % 3) ** (i % 4) + (i > j)
    bits = (apart >> 2 ^ ~i) + (j << h | 5) + (i << 40) + (apart >> 40) + (j & 12) * -b
    bounded = mods.minimum(apart, 9) + mods.maximum(i, j) + mods.where(flags[h, j % 11], 1, 0)
    return ((divided + bits + bounded) % 4 > 0) ^ (flags[h, -1] & ~(j >= 20))


def _hiding_score(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
    return mods.where((j % 3 == 0) | (i % 9 == 8), -math.inf, score)


def _indexed(score: Any, b: Any, h: Any, i: Any, j: Any, table: Any, limit: Any) -> Any:
    """It reads past `table`, and divides by zero, for the keys from its end up to `limit`."""
    return score + mods.where(j < limit, table[j] + 1 // (len(table) - j), 0)


def _forward(inputs: Any, options: Options, s: Session) -> Any:
    return s.be.attention(*map(s, inputs), **{name: s(x) for name, x in options.items()})


def _gradients(inputs: Any, options: Options, s: Session) -> Any:
    """The gradient of a scalar is one long sum, which alone would say little of a plain
    computation's error. So it is judged in one line with those of the other arrays.
    """
    be, found = s.be, vjp_program(inputs, options, s)
    if options.get("score_mod") is not _learned_score:
        return found
    dtype = "float32" if s.dtype == "float64" else s.dtype  # Two of the arrays are float32.
    line = be.concat([be.reshape(be.cast(x, dtype), (-1,)) for x in found[5]], 0)
    return found[:5], found[5][0], line


def _with_tangents(inputs: Any, options: Options, s: Session) -> Any:
    arrays = options.get("mod_arrays", [])
    tangents = [Normal(x.shape, dtype=x.dtype) if isinstance(x, Normal) else None for x in arrays]
    return jvp_program(inputs, options | {"dmod_arrays": tangents}, s)


def _mass(inputs: Any, options: Options, s: Session) -> Any:
    return s.be.attention_mass(*map(s, inputs[:2]), **{name: s(x) for name, x in options.items()})


def _passes(label: str, inputs: Any, options: Options, **changes: Any) -> Iterator[Case]:
    both = {"return_lse": True, "return_max": "sinks" not in options}
    for op, program, own in (
        ("attention", _forward, options | both),
        ("attention_vjp", _gradients, options),
        ("attention_jvp", _with_tangents, options),
    ):
        yield Case(op, f"mods-{label}", partial(program, inputs, own), **changes)


@ruled("A mod gets each visible pair's score, sequence, head and positions, and has derivatives.")
def _meanings() -> Iterator[Case]:
    exact: Options = {"dtypes": ("float32", "float64")}
    learned, inputs = _learned(4), _SMALL.inputs()
    yield from _passes("learned", Sizes(70, 330, 4, 2).inputs(), learned | {"causal": True})
    fixed = {"score_mod": _fixed_score, "mask_mod": _striped_mask, "softcap": 4}
    yield from _passes("fixed", Sizes(70, 330, 4, 2).inputs(), fixed)
    yield from _passes("decode", _DECODE.inputs(), learned | {"kv_lengths": [700, 420]}, **exact)
    floats = {"score_mod": _all_floats, "mod_arrays": [Normal((4, 7))]}
    yield from _passes("floats", inputs, floats, **exact)
    arrays = [Given(np.arange(11) * 4 % 11, dtype="int32"), Mask((4, 11))]
    integers = {"mask_mod": _all_integers, "mod_arrays": arrays, "q_offset": [-5, 60]}
    yield from _passes("integers", inputs, integers, **exact)
    yield call("attention", "mods-integers-decode", *_DECODE.inputs(), **integers).but(**exact)
    others = {
        "softcap": 4, "alibi_slopes": Uniform((4,), 0, 0.1), "bias": Normal((37, 90), holes=0.1),
        "window": (50, 3), "q_lengths": [37, 20], "sinks": Normal((4,), 1, 3),
        "dropout_p": 0.2, "seed": 5,
    }  # fmt: skip
    yield from _passes("beside-options", inputs, learned | others, **exact)
    sparse = {"block_mask": Mask((2, 4, 3, 6)), "block_size": 16, "key_range": (3, 80)}
    yield from _passes("beside-blocks", inputs, learned | sparse, **exact)
    bounds = {"cu_seqlens_q": [0, 1, 1, 30, 37], "cu_seqlens_k": [0, 40, 43, 72, 90]}
    packed = _SMALL._replace(batch=1).inputs()
    yield from _passes("packed", packed, _learned(4, 4) | bounds, **exact)
    yield from _passes("packed-fixed", packed, fixed | bounds, **exact)
    far = learned | {"q_offset": 2**31 - 50}
    yield call("attention", "mods-far", *inputs, **far).but(**exact)
    table = {"block_table": [[8, 2, 5], [0, 7, 1]], "kv_lengths": [41, 30]}
    paged = Normal((2, 4, 3, 16)), Normal((9, 2, 16, 16)), Normal((9, 2, 16, 16))
    yield call("attention", "mods-block_table", *paged, **learned, **table).but(**exact)
    listed = Given(np.arange(-4, 170, 3) * 7 % 720, dtype="int32")
    chosen = call("attention", "mods-key_indices", *_DECODE.inputs(), key_indices=listed, **learned)
    yield chosen.but(**exact)
    yield Case("attention_mass", "mods", partial(_mass, inputs, learned), **exact)
    yield call("attention_weights", "mods", *inputs[:2], **learned).but(**exact)
    yield call("ring_attention", "mods", *inputs, chunk_size=32, **learned).but(**exact)
    t5, llama = Sizes(512, 512, 12, 12, 64, 64, batch=1), Sizes(300, 1500, 8, 2, 128, 128, batch=1)
    yield from _passes("t5-base", t5.inputs(), _learned(12), tier="full")
    yield from _passes("llama-3", llama.inputs(), _learned(8) | {"causal": True}, tier="full")


@ruled("return_max gives each row's largest score: -inf with no key, and never a sink's.")
def _largest() -> Iterator[Case]:
    for label, sizes in ("prefill", Sizes(70, 200, 4, 2)), ("decode", Sizes(1, 3000, 4, 2)):
        options: Options = {"causal": True, "q_offset": [-3, 2999], "return_max": True}
        yield call("attention", f"max-{label}", *sizes.inputs(), **options)
    sunk = {"sinks": Given([9] * 4), "return_lse": True, "return_max": True}
    yield call("attention", "max-beside-sinks", *_SMALL.inputs(), **sunk)


def _in_a_cache(form: Options, evicts: bool, s: Session) -> Any:
    be, learned = s.be, {name: s(x) for name, x in _learned(4, 3).items()}
    layer = KVLayer(2, 32, None, form.get("window_size"))
    cache = be.create_model_cache([layer], 999, batch_size=3, dtype=s.dtype)
    results = []
    for counts in [200, 0, 90], [1, 20, 1], [1, 1, 1]:
        q, k, v = (s.normal(1, heads, sum(counts), 32) for heads in (4, 2, 2))
        with be.cache_step(cache, counts) as step:
            results.append(step.attention(q, k, v, return_max=True, **learned))
        if evicts:
            be.evict_cache(cache, s.rng.random(cache.positions.shape), 70)
    if "window_size" in form:  # It has kept only what the next step needs.
        return results
    return results, be.cache_attention(s.normal(3, 4, 1, 32), cache, **learned)


def _anew(s: Session) -> Any:
    """The same form of mod, with other numbers, contents and lengths."""

    def tilted(slope: float, period: int) -> Callable[..., Any]:
        return lambda score, b, h, i, j, x: score + slope * x[(i + j) % period]

    q, k, v = map(s, _SMALL.inputs())
    return [
        s.be.attention(q, k, v, score_mod=tilted(slope, period), mod_arrays=[s.normal(length)])
        for slope, period, length in ((0.5, 3, 9), (0.5, 3, 9), (-2.0, 7, 9), (1.0, 11, 12))
    ]


def _hidden_nan(sizes: Sizes, s: Session) -> Any:
    shape = 2, 2, sizes.keys, 16
    spoilt = np.where(np.arange(sizes.keys)[:, None] % 3, 0, math.nan)
    k, v = (s(Given(s.rng.standard_normal(shape) + spoilt)) for _ in "kv")
    return s.be.attention(s.normal(2, 4, sizes.queries, 16), k, v, score_mod=_hiding_score)


def _faulty(limit: int, **options: Any) -> Options:
    arrays = [Normal((60,)), Given(limit, dtype="int32")]
    return {"score_mod": _indexed, "mod_arrays": arrays, **options}


def _used_fault(sizes: Sizes, s: Session) -> None:
    """Only the last query sees key 60."""
    options = _faulty(90, causal=True, q_offset=61 - sizes.queries)
    try:
        out = s.be.to_numpy(_forward(sizes.inputs(), options, s)).astype(np.float32)
    except OutOfRangeError:
        return
    require(np.isnan(out[:, :, -1]).all(), "a row that used the index neither raised nor is NaN")
    require(np.isfinite(out[:, :, :-1]).all(), "a row that didn't use the index isn't finite")


@ruled("An index out of range, or a division by zero, is an error only if its value is used.")
def _faults() -> Iterator[Case]:
    exact: Options = {"dtypes": ("float32",)}
    for label, sizes in ("prefill", _SMALL), ("decode", _DECODE):
        unchosen, hidden = _faulty(60), _faulty(999, key_range=(0, 60))
        yield from _passes(f"unchosen-fault-{label}", sizes.inputs(), unchosen, **exact)
        yield call("attention", f"mods-hidden-fault-{label}", *sizes.inputs(), **hidden).but(
            **exact
        )
        used = partial(_used_fault, sizes)
        yield Case("attention", f"mods-used-fault-{label}", used, asserts=True, **exact)


def _refusals() -> Iterator[Case]:
    def refused(label: str, kind: type[Exception], word: str, **options: Any) -> Case:
        return call("attention", f"mods-{label}", *_SMALL.inputs(), **options).refused(kind, word)

    yield refused("if", TypeError, "where", mask_mod=lambda b, h, i, j: True if i > j else j == 0)
    yield refused("math", TypeError, "anyattn.mods", score_mod=lambda x, *_: math.exp(x))
    yield refused("no-bool", TypeError, "mask_mod", mask_mod=lambda b, h, i, j: i - j)
    yield refused("too-long", ValueError, "operations", score_mod=lambda x, *_: sum([x] * 10**6))
    yield refused("lone-arrays", ValueError, "mod_arrays", mod_arrays=[Normal((3,))])
    yield refused("far", ValueError, "int32", mask_mod=_striped_mask, q_offset=2**31 - 9)


@ruled("Mods see original positions in a cache, and the latest numbers and arrays on every call.")
def cases() -> Iterator[Case]:
    yield from _meanings()
    yield from _largest()
    yield from _faults()
    yield from _refusals()
    for label, form, evicts in (
        ("steps", {}, False),
        ("in-a-window", {"window_size": 50}, False),
        ("after-eviction", {}, True),
    ):
        program = partial(_in_a_cache, form, evicts)
        yield Case("cache_attention", f"mods-{label}", program, dtypes=("float32", "bfloat16"))
    yield Case("attention", "mods-anew", _anew, dtypes=("float32",))
    rule = "A score of -inf hides its key, whatever that holds."
    for label, sizes in ("prefill", _SMALL), ("decode", _DECODE):
        program = partial(_hidden_nan, sizes)
        yield Case("attention", f"mods-hide-nan-{label}", program, dtypes=("float32",), rule=rule)
