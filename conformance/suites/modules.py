"""Convolution, pooling, norms, linear layers, dropout, embeddings and rope."""

from collections.abc import Iterator
from math import nan
from typing import Any

import numpy as np

from ...backend_api.primitives import Shape
from ..case import Case, call, require, ruled
from ..covering import Space, covering
from ..inputs import LAYOUTS, Given, Normal, Session, Uniform
from ..oracle import Oracle


def _convolution() -> Iterator[Case]:
    factors: dict[str, list[Any]] = {
        "kernel": [(1, 1), (3, 3), (2, 5)],
        "stride": [1, 2, (3, 1)],
        "padding": [0, 1, (0, 3)],
        "dilation": [1, (2, 1)],
        "groups": [1, 2, 6],
        "bias": [None, Normal((12,))],
        "layout": ["packed", "transposed"],
    }
    for index, options in enumerate(covering(Space(factors))):
        x = Normal((2, 6, 9, 11), layout=options.pop("layout"))
        weight = Normal((12, 6 // options["groups"], *options.pop("kernel")))
        yield call("conv2d", f"pairwise-{index}", x, weight, **options)
    yield call("conv2d", "deep", Normal((1, 256, 4, 4)), Normal((8, 256, 3, 3)), padding=1)
    models = {  # x, the weight, and then the stride, padding, dilation and groups
        "resnet-stem": ((1, 3, 75, 70), (20, 3, 7, 7), 2, 3, 1, 1),
        "many-outputs": ((1, 8, 14, 14), (77, 8, 3, 3), 1, 1, 1, 1),
        "patches": ((1, 3, 64, 80), (9, 3, 16, 16), 16, 0, 1, 1),
        "depthwise": ((2, 12, 56, 56), (12, 1, 3, 3), 1, 1, 1, 12),
        "depthwise-stride-2": ((1, 6, 57, 71), (6, 1, 5, 5), 2, 2, 1, 6),
        "dilated-with-stride": ((1, 4, 33, 40), (6, 2, 3, 4), (4, 3), (6, 5), (6, 2), 2),
    }
    for label, (image, filters, *geometry) in models.items():
        yield call("conv2d", label, Normal(image), Normal(filters), Normal(filters[:1]), *geometry)
    yield call("conv2d", "no-images", Normal((0, 2, 5, 5)), Normal((3, 2, 3, 3)))


def _pooling() -> Iterator[Case]:
    x = Normal((2, 3, 9, 11), mean=-1, layout="swapped")
    geometries = {
        "default-stride": (2,),
        "overlapping": (3, 2, 1),
        "pairs": ((2, 5), (3, 1), (1, 2)),
    }
    for label, geometry in geometries.items():
        yield call("max_pool2d", label, x, *geometry)
        yield call("avg_pool2d", label, x, *geometry)
        yield call("avg_pool2d", f"{label}-without-pad", x, *geometry, count_include_pad=False)
    yield call("max_pool2d", "padding-never-wins", Given([[[[-1, -2], [-3, -4]]]]), 3, 1, 1).gives(
        -1
    )
    yield call("max_pool2d", "nan", Given([[[[nan, 1, 2, 3], [0, 0, 4, nan]]]]), 2)
    yield call("avg_pool2d", "wide-sum", Given(np.full((1, 1, 20, 20), 300)), 20).gives(300)
    large: dict[str, tuple[Any, ...]] = {
        "whole-image": ((1, 2, 224, 224), 224),
        "small-whole-image": ((2, 5, 7, 7), 7),
        "tiles": ((1, 2, 70, 101), (20, 33)),
        "with-gaps": ((1, 2, 61, 70), (9, 17), (13, 20), (4, 0)),
        "sliding": ((1, 2, 30, 45), (13, 21), 1, (6, 10)),
        "large-overlapping": ((2, 1, 75, 90), (23, 40), (5, 7), (3, 20)),
        "wide-image": ((1, 2, 37, 150), 3, 2, 1),
        "one-pixel": ((1, 2, 5, 70), 1, (1, 3)),
    }
    for label, (shape, *window) in large.items():
        image = Normal(shape, mean=-4)
        yield call("max_pool2d", label, image, *window)
        yield call("avg_pool2d", label, image, *window, count_include_pad=False)
    one_nan = np.zeros((1, 1, 40, 60))
    one_nan[..., 25, 31] = nan
    for op in ("max_pool2d", "avg_pool2d"):
        yield call(op, "nan-stays-in-its-windows", Given(one_nan), 20, 6)
        yield call(op, "no-images", Normal((0, 2, 4, 4)), 2)


def _norms() -> Iterator[Case]:
    mean, var, weight, bias = Normal((6,)), Uniform((6,), 0.5, 2), Normal((6,)), Normal((6,))
    for shape in ((9, 6), (4, 6, 5), (3, 6, 4, 5), (2, 6, 2, 7, 9)):
        x, rank = Normal(shape, 2, 1, layout="transposed"), len(shape)
        yield call("batch_norm", f"rank-{rank}", x, mean, var, weight, bias, eps=0.1)
        yield call(
            "batch_norm",
            f"training-rank-{rank}",
            x,
            mean,
            var,
            weight,
            None,
            True,
            0.3,
            return_stats=True,
        )
    for shape in ((300, 6), (3, 6, 33, 35)):
        far = Normal(shape, 1, 100)
        yield call("batch_norm", f"far-from-zero-{shape[0]}", far, None, None, training=True)
    yield call("batch_norm", "no-running-stats", Normal((9, 6)), None, None, training=True)
    yield call(
        "batch_norm", "unbiased-running-variance", Given([[1], [3]]), Given([0]), Given([1]),
        training=True, eps=0, return_stats=True,
    ).gives([[-1], [1]], 0.2, 1.1)  # fmt: skip

    for op in ("layer_norm", "rms_norm"):
        for width in (1, 7, 1025):
            yield call(op, f"width-{width}", Normal((2, 9, width), 3, 1), Normal((width,)))
        yield call(op, "eps", Normal((9, 33), 0.01, layout="transposed"), eps=1e-3)
        yield call(op, "default-eps", Normal((9, 33), 0.002))
        yield call(op, "squares-overflow-float16", Normal((9, 64), 1000))
        yield call(op, "zeros", Given(np.zeros((2, 8)))).gives(0)
        yield call(op, "no-rows", Normal((0, 8)))
    yield call("layer_norm", "bias", Normal((9, 33)), None, Normal((33,)))
    yield call("layer_norm", "far-from-zero", Normal((40, 64), 1, 1000))


def _linear() -> Iterator[Case]:
    for shape in ((33,), (1, 33), (9, 33), (2, 3, 4, 33), (0, 33)):
        label = "x".join(map(str, shape))
        yield call("linear", label, Normal(shape), Normal((40, 33)))
        yield call("linear", f"{label}-bias", Normal(shape), Normal((40, 33)), Normal((40,)))
    for layout in LAYOUTS[1:]:
        yield call(
            "linear", layout, Normal((2, 5, 9), layout=layout), Normal((7, 9), layout=layout)
        )
    for rows in (1, 7, 16, 17):  # Kernels for a few rows read the weight in strips.
        yield call(
            "linear", f"{rows}-rows", Normal((rows, 530)), Normal((259, 530)), Normal((259,))
        )
    # Kernels for many rows cut each of the three axes into blocks.
    yield call("linear", "many-rows", Normal((261, 531)), Normal((50, 531)), Normal((50,)))
    yield call("linear", "many-outputs", Normal((19, 49)), Normal((401, 49)))
    for layout in LAYOUTS[1:]:
        x, bias = Normal((2, 11, 50), layout=layout), Normal((53,), layout=layout)
        yield call("linear", f"many-rows-{layout}", x, Normal((53, 50)), bias)
    yield call("linear", "long-sum", Normal((3, 4099)), Normal((16, 4099)))
    yield call("linear", "no-inputs", Normal((3, 0)), Normal((4, 0)), Normal((4,)))
    indices = {
        "list": [[2, 0], [4, 4]],
        "int64": np.array([1, 3]),
        "scalar": np.uint8(4),
        "device": Given([3, 0], dtype="int32"),
        "none": np.zeros((2, 0), np.int32),
    }
    for label, chosen in indices.items():
        yield call("embedding", label, chosen, Normal((5, 7), layout="transposed"))


@ruled("Beside float32 x, a half-precision weight gives float32, and x is not rounded.")
def _half_weights() -> Iterator[Case]:
    def mixed(label: str, rows: Shape, weight: Normal, bias: Normal | None = None) -> Case:
        x = Normal((*rows, weight.shape[1]), dtype="float32")
        case = call("linear", f"half-weight-{label}", x, weight, bias)
        return case.but(dtypes=("float16", "bfloat16"))

    for rows in (1, 5, 40):
        yield mixed(f"{rows}-rows", (rows,), Normal((131, 203)), Normal((131,)))
    yield mixed("smollm2", (1, 1), Normal((576, 1536)))
    yield mixed("float32-bias", (2, 3), Normal((7, 9)), Normal((7,), dtype="float32"))
    yield mixed("transposed", (3,), Normal((7, 9), layout="transposed"), Normal((7,)))
    yield mixed("no-inputs", (3,), Normal((4, 0)), Normal((4,)))


def _dropout(s: Session) -> None:
    ones = s(Given(np.ones(4096)))

    def drop(prob: float, training: bool = True, seed: int | None = None) -> Any:
        return s.be.to_numpy(s.be.dropout(ones, prob, training, seed=seed)).astype(np.float64)

    require((drop(0.5, seed=0) == drop(0.5, seed=0)).all(), "one seed gave two results")
    require((drop(0.5, seed=0) != drop(0.5, seed=1)).any(), "two seeds gave one result")
    require((drop(0.5) != drop(0.5)).any(), "two calls with no seed gave one result")
    require(set(drop(0.5, seed=1)) == {0, 2}, "at prob 0.5, ones must become 0 or 2")
    kept = (drop(0.75, seed=2) == 4).mean()
    require(abs(kept - 0.25) < 0.04, f"at prob 0.75, {kept:.0%} were kept")  # 6 deviations
    require((drop(0.5, False) == 1).all() and (drop(0) == 1).all(), "nothing may drop here")
    require((drop(1) == 0).all(), "at prob 1, all must be 0")


def _turning(label: str, x: Any, positions: Any, **options: Any) -> Iterator[Case]:
    """A case in every dtype. Float64 has nothing wider for its angles, so it may round them."""

    def rounding(s: Session) -> Any:
        more = {"wide_angles": False} if isinstance(s.be, Oracle) else {}
        return s.be.rope(s(x), s(positions), **{n: s(each) for n, each in options.items()}, **more)

    rule = "A pair turns by its position times its frequency, however large that angle is."
    narrow = "float32", "float16", "bfloat16"
    yield call("rope", label, x, positions, **options).but(dtypes=narrow, rule=rule)
    yield Case("rope", f"{label}-float64", rounding, dtypes=("float64",), rule=rule)


def _far_rope() -> Iterator[Case]:
    x = Normal((2, 2, 8, 128))
    llama = Given(500_000 ** (np.arange(64) / -64), dtype="float32")
    reaches = {
        "1M": np.arange(8) + 2**20,
        "16M": np.arange(8) + 2**24 - 3,  # From 2**24 on, float32 lacks the odd numbers.
        "scattered": np.arange(-8, 8).reshape(2, 8) * 2_400_001,
    }
    for label, positions in reaches.items():
        yield from _turning(label, x, positions, base=500_000)
        yield from _turning(f"{label}-inv_freq", x, positions, inv_freq=llama)
    far = reaches["16M"]
    yield from _turning("16M-decode", Normal((1, 32, 1, 128)), [2**24 + 1])
    yield from _turning("16M-interleaved", x, far, interleaved=True, rotary_dim=96)
    yield from _turning("16M-base-under-1", x, far, base=0.5)
    yield from _turning("16M-narrow-inv_freq", x, far, inv_freq=Uniform((64,), 0, 1))
    odd = Given([0, -0.7, 1e-12, 3e-8, 3.1415927, -11.3, 1 - 2**-24, 2], dtype="float32")
    yield from _turning("16M-odd-inv_freq", x, far, inv_freq=odd, rotary_dim=16, interleaved=True)
    yield call("rope", "angles-past-the-limit", x, far, base=1e-9).refused(ValueError, "base")


def _rope() -> Iterator[Case]:
    factors: dict[str, list[Any]] = {
        "positions": [
            range(5),
            np.arange(10).reshape(2, 5) * 37,
            Given([9, 0, 3, 3, 1], dtype="int32"),
        ],
        "interleaved": [False, True],
        "rotary_dim": [None, 6],
        "base": [10000.0, 500],
        "inv_freq": [False, True],
        "layout": ["packed", "swapped"],
    }
    for index, options in enumerate(covering(Space(factors))):
        pairs = (options["rotary_dim"] or 16) // 2
        options["inv_freq"] = (
            Uniform((pairs,), 0, 1, dtype="float32") if options["inv_freq"] else None
        )
        yield from _turning(
            f"pairwise-{index}",
            Normal((2, 3, 5, 16), layout=options.pop("layout")),
            **options,
        )
    for pairs in (20, 45):
        options = {"interleaved": True, "rotary_dim": 2 * pairs}
        yield from _turning(f"{pairs}-pairs-of-96", Normal((1, 2, 3, 96)), range(3), **options)
    yield from _turning("far-positions", Normal((1, 2, 9, 64)), np.arange(100_001, 100_010))
    yield call("rope", "no-tokens", Normal((1, 2, 0, 8)), [])
    yield call(
        "rope", "nothing-rotated", Normal((1, 2, 3, 8)), [0, 1, 2], rotary_dim=0, interleaved=True
    )


def cases() -> Iterator[Case]:
    for group in (_convolution, _pooling, _norms, _linear, _half_weights, _rope, _far_rope):
        yield from group()
    yield Case("dropout", "properties", _dropout, asserts=True)
