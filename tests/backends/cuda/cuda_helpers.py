"""An emulated GPU that keeps a record, and the inputs and checks that its tests share."""

import types

import numpy as np
import torch

from anyattn.backends.cuda import assembly, emulator
from anyattn.conformance.oracle import Oracle


class Recorder(emulator.Emulator):
    """Notes each Triton launch, and counts uploads."""

    def __init__(self, card="sm_90", processors=2):
        super().__init__(card)
        self.card, self.launches = self.card._replace(processors=processors), []
        self.uploads = 0
        self.be = assembly.assembled("recorded", self).as_strict()

    def upload(self, host):
        self.uploads += 1
        return super().upload(host)

    def run_triton(self, kernel, launch, *args):
        self.launches.append(types.SimpleNamespace(name=kernel.__name__, how=launch, args=args))
        super().run_triton(kernel, launch, *args)


def normal(*shape, dtype=torch.float16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def qkv(queries, keys, dim=64, heads=(2, 1), batch=1, dtype=torch.float16):
    shapes = (heads[0], queries), (heads[1], keys), (heads[1], keys)
    return [normal(batch, *shape, dim, dtype=dtype, seed=i) for i, shape in enumerate(shapes)]


def exact(q, k, v, **options):
    return Oracle().attention(*(x.double().numpy() for x in (q, k, v)), **options)


def assert_close(got, truth, roundings=4):
    bound = roundings * torch.finfo(got.dtype).eps / 2 * np.abs(truth).max()
    np.testing.assert_allclose(got.double().numpy(), truth, rtol=0, atol=bound)
