"""The causal convolution and its vjp."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..case import Case, call
from ..inputs import Given, Normal

OP = "causal_conv1d"


class Call(NamedTuple):
    """`lengths` packs sequences, and `unused` tokens then follow the last."""

    tokens: int = 0
    channels: int = 21
    width: int = 4
    batch: int = 1
    lengths: tuple[int, ...] | None = None
    unused: int = 0
    is_plain: bool = False
    """With no bias, state or activation."""
    weight_dtype: str | None = None
    layout: str = "packed"
    size: float = 1

    def cases(self, label: str, **changes: Any) -> Iterator[Case]:
        tokens = self.tokens if self.lengths is None else sum(self.lengths) + self.unused
        count = self.batch if self.lengths is None else len(self.lengths)
        x = Normal((self.batch, tokens, self.channels), self.size, layout=self.layout)
        weight, bias = (
            Normal(shape, dtype=self.weight_dtype, layout=self.layout)
            for shape in ((self.channels, self.width), (self.channels,))
        )
        state = Normal((count, self.width - 1, self.channels), layout=self.layout)
        options: dict[str, Any] = {} if self.is_plain else {"state": state, "activation": "silu"}
        if self.lengths is not None:
            options["cu_seqlens"] = np.cumsum([0, *self.lengths]).tolist()
        arrays = x, weight, None if self.is_plain else bias
        yield call(OP, label, *arrays, **options).but(**changes)
        vjp = call(f"{OP}_vjp", label, *arrays, x, d_state=options.get("state"), **options)
        yield vjp.but(**changes)


def _refusals() -> Iterator[Case]:
    given = {"x": Normal((1, 5, 6)), "weight": Normal((6, 4))}
    for label, change, error, word in (
        ("rank", {"x": Normal((5, 6))}, ValueError, "x has"),
        ("channels-first", {"x": Normal((1, 6, 5))}, ValueError, "weight has"),
        ("weight-of-conv1d", {"weight": Normal((6, 1, 4))}, ValueError, "weight has"),
        ("no-taps", {"weight": Normal((6, 0))}, ValueError, "weight has"),
        ("integers", {"weight": Given(np.ones((6, 4)), dtype="int32")}, TypeError, "int32"),
        ("bias", {"bias": Normal((4,))}, ValueError, "bias has"),
        ("state-of-all-taps", {"state": Normal((1, 4, 6))}, ValueError, "state has"),
        ("activation", {"activation": "gelu"}, ValueError, "activation"),
        ("bounds-too-far", {"cu_seqlens": [0, 6]}, ValueError, "cu_seqlens"),
    ):
        yield call(OP, label, **{**given, **change}).refused(error, word)
    wrong = call(f"{OP}_vjp", "d_out", *given.values(), None, Normal((1, 4, 6)))
    yield wrong.refused(ValueError, "d_out")


def cases() -> Iterator[Case]:
    for label, each in {
        "prefill": Call(19, batch=2),
        "decode": Call(1, batch=3),
        "plain": Call(7, width=3, is_plain=True),
        "packed": Call(lengths=(1, 0, 20, 2, 1)),
    }.items():
        yield from each.cases(label)
    yield from Call(9, weight_dtype="float32").cases("wide-weight", dtypes=("float16", "bfloat16"))
    for label, each in {
        "one-tap": Call(5, width=1),
        "nine-taps": Call(5, width=9),
        "long": Call(lengths=(300, 3), channels=5),
        "large-values": Call(9, size=200),
        "packed-with-no-state": Call(lengths=(2, 0, 2), is_plain=True),
        "unused-tokens": Call(lengths=(2, 5), unused=3),
        "no-sequences": Call(lengths=(), unused=2),
        "no-tokens": Call(0),
        "no-batch": Call(3, batch=0),
        "no-channels": Call(3, channels=0),
        **{
            x: Call(6, batch=2, layout=x)
            for x in ("transposed", "stepped", "reversed", "broadcast")
        },
    }.items():
        yield from each.cases(label, dtypes=("float32",))
    yield from Call(3, 6144).cases("qwen3.5", dtypes=("bfloat16",))
    yield from Call(20, 1024, 3, is_plain=True).cases("lfm2", dtypes=("float32",))
    yield from Call(1100, 6144).cases("qwen3.5-long", tier="full", dtypes=("float32", "bfloat16"))
    yield from _refusals()
