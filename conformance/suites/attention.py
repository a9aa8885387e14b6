"""Attention on random inputs: each option alone, sizes around tiles, and broadcast masks."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ..case import Case, call, ruled
from ..inputs import Given, Mask, Normal, Uniform


class Sizes(NamedTuple):
    queries: int
    keys: int
    q_heads: int = 4
    kv_heads: int = 2
    head_dim: int = 16
    value_dim: int = 16
    batch: int = 2

    @property
    def scores(self) -> tuple[int, int, int, int]:
        return self.batch, self.q_heads, self.queries, self.keys

    def inputs(self, layout: str = "packed") -> tuple[Normal, Normal, Normal]:
        kv = self.batch, self.kv_heads, self.keys
        return (
            Normal((*self.scores[:3], self.head_dim), 2, layout=layout),
            Normal((*kv, self.head_dim), layout=layout),
            Normal((*kv, self.value_dim), layout=layout),
        )


PREFILL, DECODE = Sizes(53, 70), Sizes(2, 150)


def option_values(sizes: Sizes) -> dict[str, list[Any]]:
    """Values of each option that change the result and leave much visible, for a batch of 2."""
    batch, heads, queries, keys = sizes.scores
    return {
        "scale": [0.3, -0.2],
        "causal": [True],
        "window": [(keys // 3, 2), (None, 1), (keys // 2, None)],
        "mask": [Mask(sizes.scores), Mask((batch, 1, 1, keys)), Normal((queries, keys), holes=0.2)],
        "bias": [
            Normal(sizes.scores, holes=0.1, layout="transposed"),
            Normal((heads, 1, keys), dtype="float32"),
        ],
        "alibi_slopes": [
            Uniform((heads,), 0, 0.2, dtype="float32"),
            Uniform((batch, heads), 0, 0.2),
        ],
        "softcap": [1.5],
        "sinks": [Normal((heads,), 2, 2)],
        "q_offset": [keys // 2, [-1, keys - 1]],
        "q_lengths": [[queries // 2, queries]],
        "kv_lengths": [np.array([keys, keys // 2]), Given([0, keys - 1], dtype="int32")],
        "return_lse": [True],
    }


@ruled("Each option of attention has its documented effect.")
def _options() -> Iterator[Case]:
    for kind, sizes in (("prefill", PREFILL), ("decode", DECODE)):
        values = option_values(sizes)
        yield call("attention", kind, *sizes.inputs())
        for name, choices in values.items():
            for index, value in enumerate(choices):
                # An offset means nothing until something looks at positions.
                options = {"causal": name == "q_offset", name: value}
                case = call("attention", f"{kind}-{name}-{index}", *sizes.inputs(), **options)
                yield case.but(dtypes=("float32", "float64"))


def around(*edges: int) -> list[int]:
    return [edge + step for edge in edges for step in (-1, 0, 1)]


@ruled(
    "Attention is right at every length, head size, group and offset, whether or not it fills a"
    " tile."
)
def _sizes() -> Iterator[Case]:
    def sized(label: str, sizes: Sizes, tier: str = "quick", **options: Any) -> Case:
        # Over only a few outputs, the plain run's worst error, which sets the tolerance, is luck.
        outputs = sizes.q_heads * sizes.queries * sizes.value_dim
        inputs = sizes._replace(batch=max(1, 32 // outputs)).inputs()
        return call("attention", label, *inputs, return_lse=True, **options).but(tier=tier)

    for n in sorted({*range(1, 14), *around(16, 24, 32, 48, 64, 128)}):
        yield sized(f"causal-{n}", Sizes(n, n, 1, 1), causal=True)
    for n in around(256, 512, 768, 1024):
        yield sized(f"causal-{n}", Sizes(n, n, 1, 1), "quick" if n == 257 else "full", causal=True)
    for n in (1, 3, 5, *around(64, 128, 2048), 9001):
        yield sized(f"decode-on-{n}", Sizes(1, n, 8, 2))
    for group in (1, 2, 3, 5, 6, 7, 8, 12, 13, 16, 33):
        yield sized(f"decode-group-{group}", Sizes(1, 70, group, 1, 64, 64))
    dims = [(n, n) for n in (1, 7, 8, 40, 64, 80, 96, 128, 256, 300)] + [
        (192, 128),
        (0, 4),
        (64, 33),
    ]
    for (dim, value_dim), queries in product(dims, (1, 19)):
        yield sized(
            f"head-{dim}-{value_dim}-for-{queries}", Sizes(queries, 67, 2, 1, dim, value_dim)
        )
    for left in (0, *around(64)):
        yield sized(f"window-{left}", Sizes(150, 150, 1, 1), window=(left, 0))
    yield sized("few-queries-many-keys", Sizes(20, 5000, 1, 1), causal=True, softcap=3)
    yield sized("long-window", Sizes(2100, 2300, 2, 1), "full", window=(700, 300))
    yield sized("100000-keys", Sizes(3, 100_000, 2, 1), "full", causal=True)
    for offset in (-(2**40), 2**40):
        yield sized(f"offset-{offset}", PREFILL, causal=True, q_offset=offset)
        yield sized(f"window-at-{offset}", PREFILL, window=(2**40 - 30, 2**62), q_offset=offset)


@ruled("A mask or bias broadcasts to [B, Hq, L, S], and NumPy's scalars act as Python's do.")
def _broadcasts() -> Iterator[Case]:
    sizes = Sizes(7, 70)
    for kept in product((True, False), repeat=4):
        shape = tuple(n if keep else 1 for n, keep in zip(sizes.scores, kept, strict=True))
        label = "x".join(map(str, shape))
        options = {"bias": Normal(shape), "mask": Mask(shape, 0.8)}
        case = call("attention", f"bias-and-mask-{label}", *sizes.inputs(), **options)
        yield case.but(dtypes=("float32", "bfloat16"))
    i, j = np.ogrid[:200, :200]
    blocks = Given(i // 70 == j // 70, dtype="bool")
    yield call("attention", "block-diagonal-mask", *Sizes(200, 200, 1, 1).inputs(), mask=blocks)
    numpy_scalars = {
        "scale": np.float32(0.25),
        "causal": np.True_,
        "window": np.array([9, 0]),
        "softcap": np.int64(4),
    }
    yield call(
        "attention", "numpy-scalars", *sizes.inputs(), q_offset=np.uint8(30), **numpy_scalars
    )


def cases() -> Iterator[Case]:
    for group in (_options, _sizes, _broadcasts):
        yield from group()
