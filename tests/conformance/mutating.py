"""Ways to build a backend that is right but for one change. Each gives an op and the backend."""

import numpy as np

import anyattn
from anyattn.backend_api.calls import AttentionCall
from anyattn.backend_api.checks.options import LAYOUTS
from anyattn.backend_api.ops import KERNEL_OPS
from anyattn.backends.cpu import blas_attention
from anyattn.backends.cpu.primitives import NumpyPrimitives

good = anyattn.get_backend("cpu")
attend = blas_attention.attention
quietly = np.errstate(all="ignore")


def rightly(op, call):
    return good.using("fallback")._dispatcher.run(op, call)


def record(op, run, without=(), check=None, layouts=False):
    """A kernel that claims every feature but those of `without`.

    `attend` can't read packed sequences or block tables, so they are claimed only with `layouts`.
    Nor can it read `key_indices` or mods. Otherwise every mutant would be caught for that,
    whatever its own fault.
    """
    fields = KERNEL_OPS[op].record
    inner = AttentionCall if "forward" in fields._fields else fields
    features = {*fields._field_defaults, *inner._field_defaults} - set(without)
    features -= set() if layouts else set(LAYOUTS)
    features -= {"key_indices", "mods", "return_max"}
    return anyattn.Kernel(name="mutant", op=op, run=quietly(run), features=features, check=check)


def backend(*records):
    return anyattn.GenericBackend(NumpyPrimitives(), name="mutant", kernels=records)


def kernel(op, run, **limits):
    return op, backend(record(op, run, **limits))


def primitive(op, function):
    primitives = type("Mutant", (NumpyPrimitives,), {op: staticmethod(quietly(function))})()
    return op, anyattn.GenericBackend(primitives, name="mutant")


def method(op, function):
    return op, type("Mutant", (anyattn.GenericBackend,), {op: function})(
        NumpyPrimitives(), name="mutant"
    )


def changing(op="attention", when=None, **fields):
    """Attention on a call with some fields recomputed.

    `when` is a field that the call must have set, or a function of the call.
    """

    def applies(call):
        return when(call) if callable(when) else when is None or getattr(call, when) is not None

    def run(call):
        if applies(call):
            call = call._replace(**{name: change(call) for name, change in fields.items()})
        return attend(call)

    return kernel(op, run)


def with_layouts(layout, **fields):
    """Attention that takes only calls with this layout, and recomputes some of their fields."""

    def run(call):
        return rightly("attention", call._replace(**{x: f(call) for x, f in fields.items()}))

    def check(call):
        return f"needs {layout}" if getattr(call, layout) is None else None

    return kernel("attention", run, check=check, layouts=True)


def afterward(change, op="attention"):
    """Attention whose output and lse are then changed."""
    return kernel(op, lambda call: change(call, *attend(call)))


def generic(op, change):
    """The right result of a changed call."""
    return kernel(op, lambda call: rightly(op, change(call)))


def forward_without(option):
    return lambda call: call._replace(forward=call.forward._replace(**{option: None}))


def options_of(call):
    return {x for x, default in call._field_defaults.items() if getattr(call, x) is not default} - (
        set() if call.dropout_p else {"dropout_p"}
    )


def f32(x):
    return x.astype(np.float32)


def rounded(x, dtype):
    return x.astype(dtype).astype(x.dtype)


def group(call):
    return call.sizes.q_heads // call.sizes.kv_heads


def repeated(call, x):
    return x.repeat(group(call), 1)
