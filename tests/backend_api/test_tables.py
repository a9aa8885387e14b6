"""The tables of options, ops and codecs agree with what is written beside them."""

import ast
import inspect

import numpy as np
import pytest

import anyattn
from anyattn.backend_api import codes, kernels
from anyattn.backend_api.calls import AttentionCall
from anyattn.backend_api.checks.options import OPTIONS, AttentionOptions
from anyattn.backend_api.ops import KERNEL_OPS
from anyattn.backends.cpu import blas_attention

X = np.ones((1, 2, 5, 8), np.float32)


def test_every_option_has_a_type_and_a_field():
    assert set(OPTIONS) == {*AttentionOptions.__annotations__, "return_lse", "return_max"}
    defaults = {name: option.default for name, option in OPTIONS.items() if name != "scale"}
    for name in "score_mod", "mask_mod", "mod_arrays":
        defaults["mods"] = defaults.pop(name)
    assert defaults.items() <= AttentionCall._field_defaults.items()


def test_the_overloads_of_kernel_give_each_op_its_record():
    declared = {}
    for node in ast.walk(ast.parse(inspect.getsource(kernels))):
        if isinstance(node, ast.FunctionDef) and node.name == "__init__" and node.decorator_list:
            ops = np.ravel(ast.literal_eval(node.args.kwonlyargs[0].annotation.slice)).tolist()
            declared |= dict.fromkeys(ops, node.args.kwarg.annotation.slice.slice.attr)
    assert declared == {name: op.record.__name__ for name, op in KERNEL_OPS.items()}


@pytest.mark.parametrize("name", ["cpu", "webgpu", "metal-emulated", "cuda-emulated"])
def test_a_new_codec_is_declined_by_every_kernel_and_served_by_the_fallback(name, monkeypatch):
    """It is int8 on half the range, which any kernel would misread or miswrite as its own."""
    monkeypatch.setitem(codes.CODECS, "int7", codes.CODECS["int8"]._replace(largest=63))
    be = anyattn.get_backend(name)
    x, cache = be.asarray(X), be.create_cache(1, 2, 9, 8)
    cache.pool = type(cache.pool)(be._p, cache.pool.form._replace(codec="int7"))
    be.clear_cache(cache)
    for op, arguments in (("update_cache", (cache, x, x)), ("cache_attention", (x, cache))):
        kernel, declined = be.explain(op, *arguments)
        assert kernel == "fallback"
        assert tuple(declined) == be.kernels(op)
        assert {*declined.values()} <= {"does not handle the codec int7", "does not handle codec"}
    be.update_cache(cache, x, x)
    assert be.to_numpy(cache.pool.sections[0].layer(0)[0]).max() == 63
    np.testing.assert_allclose(be.to_numpy(be.cache_attention(x, cache)), 1, 1e-6)


def test_a_kernel_may_read_only_some_codecs(cpu):
    fields = {"name": "mine", "op": "cache_attention", "run": blas_attention.attention}
    kernel = anyattn.Kernel(**fields, features=blas_attention.FEATURES, codecs={"int8"})
    be, cache = cpu.with_kernels(kernel), cpu.create_cache(1, 2, 9, 8)
    be.quantize_cache_int8(cache)
    assert be.explain("cache_attention", X, cache).kernel == "mine"
    be.quantize_cache_fp8(cache)
    assert be.explain("cache_attention", X, cache).declined["mine"].endswith("codec fp8")
    with pytest.raises(anyattn.ArgumentError, match="int3"):
        anyattn.Kernel(**fields, codecs={"int3"})
