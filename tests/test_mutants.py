"""Tests of the tests: backends with one realistic fault each, which the quick tier must fail."""

import copy

import numpy as np
import pytest

import anyattn
from anyattn.backend_api.calls import RECORDS
from anyattn.backends.cpu import blas_attention
from anyattn.backends.cpu.primitives import NumpyPrimitives
from anyattn.conformance import cases
from anyattn.conformance.runner import FAILED, Profile, outcome, runs

good = anyattn.get_backend("cpu")
attend = blas_attention.attention
quietly = np.errstate(all="ignore")


def kernel(op, run):
    record = RECORDS[op]
    inner = RECORDS["attention"] if "forward" in record._fields else record
    features = {*record._field_defaults, *inner._field_defaults}
    faulty = anyattn.Kernel(name="mutant", op=op, run=quietly(run), features=features)
    return op, anyattn.GenericBackend(NumpyPrimitives(), name="mutant", kernels=[faulty])


def primitive(op, function):
    primitives = type("Mutant", (NumpyPrimitives,), {op: staticmethod(quietly(function))})()
    return op, anyattn.GenericBackend(primitives, name="mutant")


def method(op, function):
    return op, type("Mutant", (anyattn.GenericBackend,), {op: function})(
        NumpyPrimitives(), name="mutant"
    )


def changing(op="attention", when=None, **fields):
    """Attention on a call with some fields recomputed."""

    def run(call):
        if when is None or getattr(call, when) is not None:
            call = call._replace(**{name: change(call) for name, change in fields.items()})
        return attend(call)

    return kernel(op, run)


def derivative(op, change):
    """The right derivative of a changed call."""
    return kernel(op, lambda call: good.using("fallback")._dispatcher.run(op, change(call)))


def forward_without(option):
    return lambda call: call._replace(forward=call.forward._replace(**{option: None}))


def with_own_lse(call):
    return call._replace(lse=attend(call.forward._replace(return_lse=True))[1])


def ring_by_lse(self, q, k, v, *args, chunk_size=None, progress=None, **options):
    if k.shape[2] != 4 or "bias" not in options:
        return good.ring_attention(q, k, v, chunk_size=chunk_size, progress=progress, **options)
    parts = (np.s_[:, :, :chunk_size], np.s_[:, :, chunk_size:])
    results = (good.attention(q, k[x], v[x], return_lse=True, **options) for x in parts)
    return good.merge_attention(*next(results), *next(results))[0]


def afterward(change):
    return kernel("attention", lambda call: change(call, *attend(call)))


def ignoring(option):
    return changing(**{option: lambda call: None})


def f32(x):
    return x.astype(np.float32)


def rounded(x, dtype):
    return x.astype(dtype).astype(x.dtype)


def repeated(call, x):
    return x.repeat(call.sizes.q_heads // call.sizes.kv_heads, 1)


def softcap_after_bias(call):
    if call.softcap is None or call.bias is None:
        return attend(call)
    scores = call.scale * (call.q.astype(float) @ repeated(call, call.k).astype(float).mT)
    bias = call.bias.astype(float)
    capped = np.where(np.isinf(bias), bias, call.softcap * np.tanh((scores + bias) / call.softcap))
    return attend(call._replace(scale=0.0, softcap=None, bias=capped))


def tiled_heads(call):
    sizes = call.sizes
    k, v = (np.tile(x, (1, sizes.q_heads // sizes.kv_heads, 1, 1)) for x in (call.k, call.v))
    return attend(call._replace(k=k, v=v, sizes=sizes._replace(kv_heads=sizes.q_heads)))


def half_precision_sums(call):
    out, lse = attend(call)
    options = (getattr(call, name) for name in call._field_defaults if name != "return_lse")
    if call.q.itemsize == 2 and all(x is None or x is False for x in options):
        weights, v = (
            good.attention_weights(call.q, call.k, scale=call.scale),
            repeated(call, call.v),
        )
        out = np.zeros_like(out)
        for j in range(call.sizes.keys):
            out += weights[..., j, None] * v[:, :, None, j]
    return out, lse


def last_tile_skipped(call):
    keys = call.sizes.keys
    if keys < 64 or call.mask is not None:
        return attend(call)
    return attend(call._replace(mask=(np.arange(keys) < keys // 64 * 64)[None, None, None]))


def mask_as_big_number(call):
    if call.mask is None or call.bias is not None:
        return attend(call)
    return attend(call._replace(mask=None, bias=np.where(call.mask, 0, -1e9)))


def as_if_packed(x):
    return x.ravel("K").reshape(x.shape) if x.flags.f_contiguous else x


def scaling_q_in_place(call):
    q = call.q
    while isinstance(q.base, np.ndarray):
        q = q.base
    result = attend(call)
    q.flags.writeable = True
    q *= 2
    return result


def aliased_clone(self, cache):
    clone = copy.copy(cache)
    clone.rows = cache.rows
    return clone


def clear_that_keeps_positions(self, cache):
    cache.rows = tuple(row.between(cache.pool, *[row.next_position] * 2) for row in cache.rows)


def biased_running_variance(call):
    y, mean, var = good.using("fallback")._dispatcher.run("batch_norm", call)
    if call.training and var is not None:
        samples = np.moveaxis(f32(call.x), 1, 0).reshape(len(var), -1)
        var = ((1 - call.momentum) * call.running_var + call.momentum * samples.var(1)).astype(
            var.dtype
        )
    return y, mean, var


def generic(op, change):
    return kernel(op, lambda call: good.using("fallback")._dispatcher.run(op, change(call)))


def zero_padded(call):
    pads = [(0, 0), (0, 0), *((n, n) for n in call.padding)]
    return call._replace(x=np.pad(call.x, pads), padding=(0, 0))


def one_pass_layer_norm(call):
    x = call.x.astype(np.promote_types(f32(call.x).dtype, call.x.dtype))
    mean = x.mean(-1, keepdims=True)
    y = (x - mean) / np.sqrt((x * x).mean(-1, keepdims=True) - mean * mean + call.eps)
    y = y * (1 if call.weight is None else call.weight) + (0 if call.bias is None else call.bias)
    return y.astype(call.x.dtype)


def wrapping_embedding(self, indices, weight):
    return weight[np.asarray(indices).astype(int) % len(weight)]


def fixed_seed_dropout(self, x, prob, training, *, seed=None):
    return good.dropout(x, prob, training, seed=seed or 0)


MUTANTS = {
    "flipped mask": changing(when="mask", mask=lambda c: ~c.mask),
    "top-left causal": changing(
        q_offset=lambda c: np.zeros(c.sizes.batch, int) if c.q_offset is None else c.q_offset
    ),
    "window one too wide": changing(
        when="window", window=lambda c: (c.window[0] and c.window[0] + 1, c.window[1])
    ),
    "window without its right side": changing(when="window", window=lambda c: (c.window[0], None)),
    "softcap after bias": kernel("attention", softcap_after_bias),
    "base-2 lse": afterward(lambda c, out, lse: (out, lse * 1.4426950408889634)),
    "lse in q's dtype": afterward(lambda c, out, lse: (out, lse.astype(out.dtype))),
    "tiled GQA heads": kernel("attention", tiled_heads),
    "half-precision accumulation": kernel("attention", half_precision_sums),
    "float32 through half-precision matmuls": changing(q=lambda c: rounded(c.q, np.float16)),
    "float64 through float32": changing(v=lambda c: rounded(c.v, np.float32)),
    "skipped ragged tile": kernel("attention", last_tile_skipped),
    "mask as -1e9": kernel("attention", mask_as_big_number),
    "NaN in empty rows": afterward(
        lambda c, out, lse: (
            np.where(lse[..., None] == -np.inf, out / 0, out).astype(out.dtype),
            lse,
        )
    ),
    "NaN swallowed": afterward(
        lambda c, out, lse: (np.where(out == out, out, np.zeros_like(out)), lse)
    ),
    "finfo.min hides": changing(
        when="bias", bias=lambda c: np.where(c.bias < -1e38, -np.inf, c.bias.astype(float))
    ),
    "sign of the scale lost": changing(scale=lambda c: abs(c.scale)),
    "ALiBi with the wrong sign": changing(
        when="alibi_slopes", alibi_slopes=lambda c: -c.alibi_slopes
    ),
    "first row's slopes for all": changing(
        when="alibi_slopes", alibi_slopes=lambda c: c.alibi_slopes[:1]
    ),
    "strides ignored": changing(k=lambda c: as_if_packed(c.k)),
    "input changed": kernel("attention", scaling_q_in_place),
    **{
        f"{name} ignored": ignoring(name)
        for name in ("sinks", "softcap", "extra_bias", "q_lengths", "kv_lengths")
    },
    "page offset ignored": changing(
        "cache_attention", pages=lambda c: c.pages._replace(starts=0 * c.pages.starts)
    ),
    "pages assumed in order": changing(
        "cache_attention", pages=lambda c: c.pages._replace(table=np.sort(c.pages.table, 1))
    ),
    "positions lost in eviction": changing("cache_attention", key_positions=lambda c: None),
    "K's scales used for V": changing(
        "cache_attention",
        when="codes",
        codes=lambda c: c.codes._replace(scales=(c.codes.scales[0],) * 2),
    ),
    "FP8 in name only": kernel("flash_attention_fp8", attend),
    "int8 truncated": (
        "quantize_cache_int8",
        primitive("encode_int8", lambda x: x.astype(np.int8).view(np.uint8))[1],
    ),
    "aliased clone": method("clone_cache", aliased_clone),
    "incomplete clear": method("clear_cache", clear_that_keeps_positions),
    "zero-padded max pool": generic("max_pool2d", zero_padded),
    "padding always counted": generic("avg_pool2d", lambda c: c._replace(count_include_pad=True)),
    "flipped convolution": generic(
        "conv2d", lambda c: c._replace(weight=c.weight[:, :, ::-1, ::-1])
    ),
    "biased running variance": kernel("batch_norm", biased_running_variance),
    "one-pass variance": kernel("layer_norm", one_pass_layer_norm),
    "another default eps": generic("rms_norm", lambda c: c._replace(eps=max(c.eps, 1e-5))),
    "rope never interleaved": generic("rope", lambda c: c._replace(interleaved=False)),
    "gelu always approximate": generic("gelu", lambda c: c._replace(approximate=True)),
    "naive softplus": kernel(
        "softplus",
        lambda c: (np.log(1 + np.exp(c.x * c.parameter)) / c.parameter).astype(c.x.dtype),
    ),
    "softmax without its maximum": kernel(
        "softmax",
        lambda c: (
            np.exp(c.x.astype(float)) / np.exp(c.x.astype(float)).sum(c.axis, keepdims=True)
        ).astype(c.x.dtype),
    ),
    "vjp without softcap": derivative("attention_vjp", forward_without("softcap")),
    "vjp without the window": derivative("attention_vjp", forward_without("window")),
    "vjp normalises every row afresh": derivative("attention_vjp", with_own_lse),
    "vjp leaves out the mean": derivative("attention_vjp", lambda c: c._replace(out=c.out * 0)),
    "jvp without sinks": derivative("attention_jvp", forward_without("sinks")),
    "jvp without dk": derivative("attention_jvp", lambda c: c._replace(dk=c.dk * 0)),
    "jvp without dbias": derivative("attention_jvp", lambda c: c._replace(dbias=None)),
    "ring merges by lse alone": method("ring_attention", ring_by_lse),
    "wrapping embedding": method("embedding", wrapping_embedding),
    "fixed dropout seed": method("dropout", fixed_seed_dropout),
    "maximum drops NaN": primitive("maximum", lambda a, b: np.asarray(np.fmax(a, b))),
    "tanh overflows": primitive(
        "tanh", lambda x: (np.expm1(2 * x) / (np.expm1(2 * x) + 2)).astype(x.dtype)
    ),
    "max starts from zero": primitive("max", lambda x, axis: x.max(axis, keepdims=True, initial=0)),
}


def failures(be, op=None, stage=None):
    profile = Profile.of(be)
    for case in cases():
        if op in (None, case.op) and stage in (None, case.stage):
            for run in runs(profile, case):
                if run.kernel != "fallback" or not profile.kernels.get(case.op):
                    status, message = outcome(be, run)
                    if status == FAILED:
                        yield f"{run}: {message}"


@pytest.mark.parametrize("fault", MUTANTS)
def test_the_quick_tier_catches(fault):
    op, be = MUTANTS[fault]
    first = next(failures(be, op), None)
    assert first is not None
    assert "Traceback" not in first, "the mutant must be caught for its fault, not for a crash"


def test_the_kernel_that_mutants_wrap_passes():
    assert list(failures(kernel("attention", attend)[1], "attention")) == []


def test_a_broken_primitive_fails_before_the_ops_built_on_it():
    first = next(failures(primitive("exp", lambda x: np.asarray(np.exp2(x)))[1]))
    assert first.startswith("primitives/exp/")


def test_a_changed_default_is_caught_among_the_signatures():
    be = method("leaky_relu", lambda self, x, negative_slope=0.1: x)[1]
    assert "must take (x, negative_slope=0.01)" in next(failures(be, stage="signatures"))
