"""`key_indices`: each query lists the keys that it sees."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ...backend_api.layers import KVLayer, LatentLayer
from ...backend_api.primitives import Shape
from ..case import Case, call, ruled
from ..inputs import Given, Input, NearCodes, Normal, Seed, Session
from .attention import DECODE, PREFILL, Sizes
from .indexed import Options, beside_every_option, in_other_ops, with_derivatives
from .packed import MIXED, packed_case


@dataclass(frozen=True)
class Listed(Input):
    """Unsorted, with repeats, and with entries on either side of the `keys`."""

    shape: Shape
    keys: int
    dtype: str | None = field(default="int32", kw_only=True)

    def values(self, seed: Seed, dtype: str) -> Any:
        listed = np.random.default_rng(seed).integers(-3, self.keys + 3, self.shape)
        listed[..., 2::7] = listed[..., :1]
        listed[..., 5::11] = 2**31 - 1
        return listed


def _listed(sizes: Sizes) -> Options:
    return {"key_indices": Listed((sizes.batch, sizes.kv_heads, sizes.queries, 23), sizes.keys)}


def _in_int64(s: Session) -> Any:
    """An entry whose low 32 bits name a key still names none."""
    listed = np.array([1, 2**32 + 2, 3 - 2**32, 40])
    has_int64 = "int64" in getattr(s.be, "dtypes", ["int64"])
    given = Given(listed, dtype="int64") if has_int64 else Given([1, 40], dtype="int32")
    return s.be.attention(*map(s, DECODE.inputs()), key_indices=s(given))


def _hidden_junk(sizes: Sizes, s: Session) -> Any:
    q, k, v = (x.values((n,), "float64").copy() for n, x in enumerate(sizes.inputs()))
    k[:, :, 1::2], v[:, :, 1::2] = np.nan, np.inf
    even = Listed((sizes.queries, 20), sizes.keys // 2).values((0,), "int32") % 2**20 * 2
    return s.be.attention(
        *(s(Given(x)) for x in (q, k, v)), key_indices=s(Given(even, dtype="int32"))
    )


def _in_a_step(latent: bool, codec: str | None, counts: list[int], s: Session) -> Any:
    """As in DeepSeek-V3.2: more keys are listed than the shorter row has."""
    record = LatentLayer(576, 512) if latent else KVLayer(2, 64)
    heads, dims = (1, [576]) if latent else (2, [64, 64])
    cache = s.be.create_model_cache([record], 999, batch_size=2, dtype=s.dtype, codec=codec)
    kind = partial(NearCodes, codec=codec) if codec else Normal
    with s.be.cache_step(cache, [400, 50]) as step:
        step.store(*(s(kind((1, heads, 450, dim))) for dim in dims))
    s.be.evict_cache(cache, s.rng.random((2, 400)), 300)
    with s.be.cache_step(cache, counts) as step:
        new = (s(kind((1, heads, sum(counts), dim))) for dim in dims)
        q, listed = s.normal(1, 16, sum(counts), dims[0]), Listed((1, 1, sum(counts), 150), 300)
        return step.attention(q, *new, scale=0.1, key_indices=s(listed))


def _on_a_window(s: Session) -> None:
    cache = s.be.create_model_cache([KVLayer(1, 8, window_size=4)], 9)
    with s.be.cache_step(cache, 1) as step:
        step.attention(*[s.normal(1, 1, 1, 8)] * 3, key_indices=s(Listed((1,), 1)))


@ruled("A query sees only the keys that it lists, each once, counted within its sequence.")
def cases() -> Iterator[Case]:
    every: list[Case] = []
    for kind, sizes in (("prefill", PREFILL), ("decode", DECODE)):
        options = {**_listed(sizes), "causal": True, "return_lse": True}
        for case in with_derivatives(f"key_indices-{kind}", sizes.inputs(), options):
            yield case.but(dtypes=("float32", "bfloat16"))
        every.append(Case("attention", f"key_indices-junk-{kind}", partial(_hidden_junk, sizes)))
        every.append(
            call("attention_mass", f"key_indices-{kind}", *sizes.inputs()[:2], **_listed(sizes))
        )
    for label, shape in (("shared", (70,)), ("by-query", (PREFILL.queries, 1)), ("none", (0,))):
        listed = Listed(shape, PREFILL.keys, layout="stepped")
        every += with_derivatives(f"key_indices-{label}", PREFILL.inputs(), {"key_indices": listed})
    every.append(Case("attention", "key_indices-int64", _in_int64))
    every += (x for x in in_other_ops("key_indices", _listed) if x.op != "ring_attention")
    listed = Listed((1, 1, sum(MIXED.queries) + MIXED.spare, 9), 40)
    for op in ("attention", "attention_vjp"):
        every.append(packed_case(op, "key_indices", MIXED, causal=True, key_indices=listed))
    for label, codec, counts in (("decode", None, [1, 1]), ("mixed-int8", "int8", [5, 1])):
        program = partial(_in_a_step, False, codec, counts)
        every.append(Case("cache_attention", f"key_indices-step-{label}", program))
    yield from (case.but(dtypes=("float32",)) for case in every)
    yield from beside_every_option("key_indices", _listed)
    program = partial(_in_a_step, True, None, [1, 1])
    yield Case("cache_attention", "key_indices-step-latent", program, dtypes=("bfloat16",))

    refusal = partial(call, "attention")
    floats, misshapen = Normal((3,)), Listed((DECODE.kv_heads + 1, 1, 3), 9)
    yield refusal("key_indices-floats", *DECODE.inputs(), key_indices=floats).refused(
        TypeError, "key_indices"
    )
    yield refusal("key_indices-heads", *DECODE.inputs(), key_indices=misshapen).refused(
        ValueError, "key_indices"
    )
    yield Case("cache_step", "key_indices-window", _on_a_window).refused(ValueError, "key_indices")
