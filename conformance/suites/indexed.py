"""Runs an option that depends on query and key indices through every op that takes it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ..case import Case, call
from ..inputs import Normal, Session
from .attention import DECODE, PREFILL, Sizes, option_values
from .derivatives import jvp_program, vjp_program

Options = dict[str, Any]
OptionsFor = Callable[[Sizes], Options]
"""The option under test, for a call of some sizes."""


def with_derivatives(label: str, inputs: Any, options: Options) -> Iterator[Case]:
    yield call("attention", label, *inputs, **options)
    plain = {name: x for name, x in options.items() if name != "return_lse"}
    yield Case("attention_vjp", label, partial(vjp_program, inputs, plain))
    yield Case("attention_jvp", label, partial(jvp_program, inputs, plain))


def beside_every_option(label: str, options_for: OptionsFor) -> Iterator[Case]:
    for kind, sizes in (("prefill", PREFILL), ("decode", DECODE)):
        options = {name: choices[0] for name, choices in option_values(sizes).items()}
        name = f"{label}-{kind}-every-option"
        for case in with_derivatives(name, sizes.inputs(), options | options_for(sizes)):
            yield case.but(dtypes=("float32", "float64"))


def _on_a_cache(sizes: Sizes, options: Options, evicts: bool, s: Session) -> Any:
    q, k, v = map(s, sizes.inputs())
    cache = s.be.create_cache(sizes.batch, sizes.kv_heads, 2**20, sizes.head_dim, dtype=s.dtype)
    s.be.update_cache(cache, k, v)
    if evicts:  # An index then counts the held tokens, and is no longer a position.
        s.be.update_cache(cache, k, v)
        s.be.evict_cache(cache, s.rng.random((sizes.batch, 2 * sizes.keys)), sizes.keys)
    return s.be.cache_attention(q, cache, **{name: s(x) for name, x in options.items()})


def in_other_ops(label: str, options_for: OptionsFor) -> Iterator[Case]:
    """A call that is cut into parts must still count from the whole call's first key."""
    every = []
    for kind, sizes in (("prefill", PREFILL), ("decode", DECODE)):
        name, options, (q, k, v) = f"{label}-{kind}", options_for(sizes), sizes.inputs()
        pages = Normal((25, sizes.kv_heads, 16, sizes.head_dim))
        width = -(-sizes.keys // 16)
        table = (np.arange(2 * width) * 7 % 25).reshape(2, width)
        layout = {"block_table": table, "kv_lengths": [sizes.keys, sizes.keys - 20]}
        layout |= options_for(sizes._replace(keys=16 * width))
        every.append(call("attention", f"{name}-block_table", q, pages, pages, **layout))
        for evicts in (False, True):
            program = partial(_on_a_cache, sizes, options, evicts)
            every.append(Case("cache_attention", f"{name}{'-evicted' * evicts}", program))
    for chunk in (5, 33):
        ring = {"chunk_size": chunk, "window": (100, None), **options}
        every.append(call("ring_attention", f"{label}-chunks-of-{chunk}", q, k, v, **ring))
    every.append(call("attention_weights", label, *PREFILL.inputs()[:2], **options_for(PREFILL)))
    yield from (case.but(dtypes=("float32",)) for case in every)
