"""`key_range` and `block_mask`: the masks that take linear memory."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from ..case import Case, call, ruled
from ..inputs import Given, Mask, Normal
from .attention import DECODE, PREFILL, Sizes
from .indexed import Options, beside_every_option, in_other_ops, with_derivatives
from .packed import MIXED, packed_case

_LONG = Sizes(330, 330, 2, 1, batch=1)


def _documents(*lengths: int) -> tuple[Any, Any]:
    ends = np.cumsum(lengths)
    return (ends - lengths).repeat(lengths), ends.repeat(lengths)


def _scattered_ranges(sizes: Sizes) -> Options:
    """Neighbouring queries differ, some ranges are empty, and some reach outside the keys."""
    b, i = np.ogrid[: sizes.batch, : sizes.queries]
    start = (i * 37 + b * 11 + sizes.keys // 3) % (sizes.keys // 2) - 3
    return {"key_range": (start, start + (i * 13 + sizes.keys // 2) % sizes.keys - 2)}


def _blocks(sizes: Sizes, size: tuple[int, int] = (24, 40)) -> Options:
    blocks = -(-sizes.queries // size[0]), -(-sizes.keys // size[1])
    return {"block_mask": Mask((sizes.batch, sizes.q_heads, *blocks), 0.6), "block_size": size}


def _hidden_nan(sizes: Sizes, hidden: slice) -> tuple[Any, ...]:
    q, k, v = sizes.inputs()
    keys = k.values((0,), "float64").copy()
    keys[:, :, hidden] = np.nan
    return q, Given(keys), v


@ruled("Query i sees only the keys from start[i] up to stop[i], counted within its sequence.")
def _key_ranges() -> Iterator[Case]:
    i = np.arange(_LONG.queries)
    patterns: dict[str, Options] = {
        "documents": {"key_range": _documents(100, 1, 27, 64, 138), "return_lse": True},
        "causal-documents": {"key_range": (_documents(128, 70, 132)[0], None), "causal": True},
        "prefix-lm": {"key_range": (None, np.maximum(i + 1, 150))},
        "chunks": {"key_range": (i // 96 * 96, i + 1)},
        "backwards": {"key_range": (300 - i, 340 - i)},
    }
    for label, options in patterns.items():
        for case in with_derivatives(f"key_range-{label}", _LONG.inputs(), options):
            yield case.but(dtypes=("float32",))
    forms: dict[str, Any] = {
        "left-padding": ([[0], [45]], None),
        "on-the-device": [Given([[3], [20]], dtype="int32"), Given(60, dtype="int32")],
        "numbers": (np.uint8(5), 66),
        "unbounded": (None, None),
        "far-outside": (-(2**62), 2**62),
        "all-empty": (40, 12),
    }
    for (label, ranges), sizes in product(forms.items(), (PREFILL, DECODE)):
        name, options = f"key_range-{label}-for-{sizes.queries}", {"key_range": ranges}
        yield call("attention", name, *sizes.inputs(), return_lse=True, **options).but(
            dtypes=("float32",)
        )
    hidden = _hidden_nan(PREFILL, slice(0, 9))
    yield from with_derivatives("key_range-hides-nan", hidden, {"key_range": (9, None)})
    for sizes in (Sizes(0, 5), Sizes(3, 0)):
        name = f"key_range-{sizes.queries}-on-{sizes.keys}"
        yield call("attention", name, *sizes.inputs(), key_range=(1, 4)).but(dtypes=("float32",))
    yield from beside_every_option("key_range", _scattered_ranges)
    yield from in_other_ops("key_range", _scattered_ranges)
    yield call("attention_mass", "key_range", *PREFILL.inputs()[:2], **_scattered_ranges(PREFILL))
    packed = _scattered_ranges(Sizes(sum(MIXED.queries) + MIXED.spare, 100, batch=1))
    for op in ("attention", "attention_vjp", "attention_jvp", "attention_mass"):
        case = packed_case(op, "key_range", MIXED, **packed)
        yield case.but(dtypes=("float32", "float16"))


@ruled("A query sees a key only where block_mask is True for their block, of any size.")
def _block_masks() -> Iterator[Case]:
    for size in ((1, 1), (7, 13), (64, 64), (128, 32), (16, 128), (300, 200)):
        label = f"block_mask-{size[0]}x{size[1]}"
        for case in with_derivatives(label, _LONG.inputs(), _blocks(_LONG, size)):
            is_quick = case.op == "attention" or size in ((7, 13), (128, 32))
            yield case.but(dtypes=("float32",), tier="quick" if is_quick else "full")
        case = call("attention", f"{label}-decode", *DECODE.inputs(), **_blocks(DECODE, size))
        yield case.but(dtypes=("float32",))
    forms: dict[str, Options] = {
        "for-all-heads": {"block_mask": Mask((4, 5), 0.6), "block_size": 16},
        "by-key": {"block_mask": Mask((2, 1, 1, 9), 0.6), "block_size": np.int32(8)},
        "by-query": {"block_mask": Mask((4, 7, 1), 0.6), "block_size": [8, 8]},
        "strided": {"block_mask": Mask((2, 4, 7, 9), 0.6, layout="transposed"), "block_size": 8},
        "one-block": {"block_mask": Given(True, dtype="bool"), "block_size": 2**70},
        "all-hidden": {"block_mask": Mask((2, 3), 0), "block_size": 32},
        "with-key_range": _blocks(PREFILL) | _scattered_ranges(PREFILL),
    }
    for label, options in forms.items():
        case = call("attention", f"block_mask-{label}", *PREFILL.inputs(), **options)
        yield case.but(dtypes=("float32",))
    hiding = {"block_mask": Given([True, False, True], dtype="bool"), "block_size": 24}
    yield from with_derivatives("block_mask-hides-nan", _hidden_nan(PREFILL, slice(24, 48)), hiding)
    gaps = {"block_mask": Given([True, False, True], dtype="bool"), "block_size": 128}
    gaps["bias"] = Normal((_LONG.queries, _LONG.keys))
    for case in with_derivatives("block_mask-and-bias", _LONG.inputs(), gaps):
        yield case.but(dtypes=("float32",))
    yield from beside_every_option("block_mask", _blocks)
    yield from in_other_ops("block_mask", _blocks)
    yield call("attention_mass", "block_mask", *PREFILL.inputs()[:2], **_blocks(PREFILL))


def _refusals() -> Iterator[Case]:
    x, mask = Normal((1, 2, 6, 8)), Mask((2, 2))
    wrong: dict[str, tuple[Options, type[Exception], str]] = {
        "key_range-no-pair": ({"key_range": 3}, TypeError, "key_range"),
        "key_range-three": ({"key_range": (1, 2, 3)}, ValueError, "key_range"),
        "key_range-floats": ({"key_range": (0.5, None)}, TypeError, "key_range"),
        "key_range-shape": ({"key_range": (None, [1, 2])}, ValueError, "key_range"),
        "block_mask-no-size": ({"block_mask": mask}, ValueError, "block_size"),
        "block_mask-size-0": ({"block_mask": mask, "block_size": 0}, ValueError, "block_size"),
        "block_mask-shape": ({"block_mask": mask, "block_size": 2}, ValueError, "block_mask"),
        "block_mask-floats": ({"block_mask": Normal((2, 2)), "block_size": 3}, TypeError, "bool"),
        "block_mask-packed": (
            {"block_mask": mask, "block_size": 3, "cu_seqlens_q": [0, 6]},
            ValueError,
            "block_mask",
        ),
    }
    for label, (options, error, word) in wrong.items():
        yield call("attention", label, x, x, x, **options).refused(error, word)


def cases() -> Iterator[Case]:
    yield from (*_key_ranges(), *_block_masks(), *_refusals())
