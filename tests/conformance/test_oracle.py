"""The oracle agrees with the stated values, and with torch where the contract follows torch."""

from decimal import Decimal

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from anyattn.conformance import cases
from anyattn.conformance.inputs import Session
from anyattn.conformance.judge import flattened
from anyattn.conformance.oracle import Oracle


@pytest.mark.parametrize("case", [case for case in cases() if case.expected], ids=str)
def test_stated_values(case):
    """A wrong stated value would otherwise only widen its own tolerance."""
    results = flattened(case.program(Session(Oracle(), "float64", str(case))))
    for result, stated in zip(results, case.expected, strict=True):
        result = np.asarray(result)
        stated = np.broadcast_to(stated, result.shape).astype(result.dtype)
        np.testing.assert_allclose(result, stated, rtol=1e-12)


class Torch:
    """Runs one op of a case in torch, and the rest on the oracle."""

    def __init__(self, op):
        self.op = op

    def __getattr__(self, name):
        return self.run if name == self.op else getattr(Oracle(), name)

    def run(self, *args, return_stats=False, **kwargs):
        def tensor(x):
            return torch.from_numpy(x.copy()) if isinstance(x, np.ndarray) else x

        args, kwargs = list(map(tensor, args)), {name: tensor(x) for name, x in kwargs.items()}
        if self.op in ("layer_norm", "rms_norm"):
            args.insert(1, args[0].shape[-1:])
            kwargs.setdefault("eps", 1e-5 if self.op == "layer_norm" else 1e-6)
        if self.op in ("softmax", "log_softmax") and len(args) == 1:
            args.append(-1)
        if self.op == "linear":  # torch has no weight of another dtype than x.
            args = [x if x is None else x.double() for x in args]
        if self.op == "softplus":
            kwargs["threshold"] = 50
        if self.op == "batch_norm":
            kwargs["eps"] = kwargs.get("eps", 1e-5) or 1e-300
        y = getattr(F, self.op)(*args, **kwargs)
        return [x.numpy() for x in (y, args[1], args[2])] if return_stats else y.numpy()


TORCH_OPS = {
    *("conv2d", "max_pool2d", "avg_pool2d", "batch_norm", "linear", "layer_norm", "rms_norm"),
    *("relu", "leaky_relu", "sigmoid", "gelu", "silu", "mish", "softplus", "elu"),
    *("softmax", "log_softmax"),
}
EXTREME_NORMS = [x for x in cases() if x.op.endswith("_norm") and x.label.startswith("extreme-")]
TORCH_CASES = [
    case
    for case in cases()
    # At the ends of float64 torch's own formulas overflow.
    if case.op in TORCH_OPS
    and case.stage == "ops"
    and not case.label.endswith("ends")
    and case not in EXTREME_NORMS
]


@pytest.mark.parametrize("case", TORCH_CASES, ids=str)
def test_against_torch(case):
    ours, theirs = (
        flattened(case.program(Session(be, "float64", str(case))))
        for be in (Oracle(), Torch(case.op))
    )
    for mine, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(mine, other, rtol=1e-9, atol=1e-11)


class DecimalNorms(Oracle):
    """The norms' plain formulas, in numbers whose squares can't overflow."""

    def rms_norm(self, x, eps=1e-6, centre=False):
        x = np.vectorize(lambda entry: +Decimal(entry))(x)
        if centre:
            x = x - x[:, :1]
            x = x - x.mean(-1, keepdims=True)
        return (x / np.sqrt((x * x).mean(-1, keepdims=True) + Decimal(eps))).astype(np.float64)

    def layer_norm(self, x, eps=1e-5):
        return self.rms_norm(x, eps, centre=True)

    def batch_norm(self, x, running_mean, running_var, training, eps=1e-5):
        return self.layer_norm(x.T, eps).T


@pytest.mark.parametrize("case", EXTREME_NORMS, ids=str)
def test_extreme_norms_against_decimals(case):
    oracles = Oracle(), DecimalNorms()
    ours, right = (case.program(Session(be, "float64", str(case))) for be in oracles)
    np.testing.assert_allclose(ours, right, rtol=0, atol=1e-13 * np.abs(right).max())
