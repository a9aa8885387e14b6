"""An emulated GPU that keeps a record, and the inputs and checks that its tests share."""

import types

import numpy as np
import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

from anyattn.backends.cuda import assembly, emulator
from anyattn.conformance.oracle import Oracle

_COMPILER = make_backend(GPUTarget("cuda", 90, 32))


def variant(kernel, args):
    """What Triton would compile a kernel for."""
    bind = create_function_from_signature(kernel.signature, kernel.params, _COMPILER)
    return repr(bind(*args)[1])


class Recorder(emulator.Emulator):
    """Notes each Triton launch, and counts uploads."""

    def __init__(self, card="sm_90", processors=2):
        super().__init__(card)
        self.card, self.launches = self.card._replace(processors=processors), []
        self.uploads = 0
        self.be = assembly.assembled("recorded", self).as_strict()

    def upload(self, host, into=None):
        self.uploads += 1
        return super().upload(host, into)

    def run_triton(self, kernel, launch, *args):
        self.launches.append(types.SimpleNamespace(name=kernel.__name__, how=launch, args=args))
        super().run_triton(kernel, launch, *args)

    def launcher(self, kernel, launch):
        """On a GPU, later calls get the kernel that was compiled for the first."""
        variants = set()

        def run(*args):
            variants.add(variant(kernel, args))
            assert len(variants) == 1
            self.run_triton(kernel, launch, *args)

        return run


class Variants(Recorder):
    """Runs nothing, and notes what Triton would compile a kernel for."""

    def __init__(self):
        super().__init__(processors=132)
        self.variants = set()

    def run_triton(self, kernel, launch, *args):
        self.variants.add((kernel.__name__, variant(kernel, args), launch[1:]))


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
