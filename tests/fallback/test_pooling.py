"""Pooling on the fallback costs by the image, and not by the window."""

import numpy as np
import pytest

import anyattn
from anyattn.backends.cpu.primitives import NumpyPrimitives


class Counting(NumpyPrimitives):
    slices = 0

    def slice(self, *args):
        self.slices += 1
        return super().slice(*args)


@pytest.mark.parametrize("op", ["avg_pool2d", "max_pool2d"])
@pytest.mark.parametrize(("window", "most"), [((224,), 0), ((111, 50), 10), ((127, 1, 63), 40)])
def test_a_large_window_takes_few_passes(op, window, most):
    counting = Counting()
    be = anyattn.GenericBackend(counting, name="counting")
    getattr(be, op)(np.ones((1, 3, 224, 224), np.float32), *window)
    assert counting.slices <= most
