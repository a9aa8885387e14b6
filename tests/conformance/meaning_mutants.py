"""Backends that mistake what attention, its derivatives or the cache mean, at every size."""

import copy
from unittest import mock

import numpy as np
from mutating import (
    afterward,
    attend,
    changing,
    forward_without,
    generic,
    good,
    kernel,
    method,
    options_of,
    primitive,
    repeated,
    rounded,
    with_layouts,
)

from anyattn.fallback.attention import ring


def with_own_lse(call):
    return call._replace(lse=attend(call.forward._replace(return_lse=True))[1])


def ring_by_lse(self, *args, **options):
    """Trusts every lse to weigh its chunk, though a huge bias hides how many keys each had."""
    with mock.patch.object(ring, "COARSE_LSE", np.inf):
        return good.ring_attention(*args, **options)


def ignoring(option):
    return changing(**{option: lambda call: None})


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
    if call.q.itemsize == 2 and options_of(call) <= {"return_lse"}:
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
    if keys < 64:
        return attend(call)
    in_whole_tiles = (np.arange(keys) < keys // 64 * 64)[None, None, None]
    mask = in_whole_tiles if call.mask is None else in_whole_tiles & call.mask
    return attend(call._replace(mask=mask))


def mask_as_big_number(call):
    if call.mask is None:
        return attend(call)
    bias = np.where(call.mask, 0 if call.bias is None else call.bias.astype(float), -1e9)
    return attend(call._replace(mask=None, bias=bias))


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


def consecutive_pages(call):
    """Reads only each sequence's first entry of the table."""
    table = call.block_table
    return (table[:, :1] + np.arange(table.shape[1], dtype=table.dtype)) % max(len(call.k), 1)


def aliased_clone(self, cache):
    clone = copy.copy(cache)
    clone.held = cache.held
    return clone


def clear_that_keeps_positions(self, cache):
    cache.commit((tuple(row.between(*[row.next_position] * 2) for row in cache.sequences),))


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
    "packed causal is top-left": with_layouts(
        "cu_seqlens_q", q_offset=lambda c: np.zeros(len(c.cu_seqlens_q) - 1, int)
    ),
    "packed keys past kv_lengths are read": with_layouts("cu_seqlens_k", kv_lengths=lambda c: None),
    "block table's pages assumed in order": with_layouts(
        "block_table", block_table=consecutive_pages
    ),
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
    "vjp without softcap": generic("attention_vjp", forward_without("softcap")),
    "vjp without the window": generic("attention_vjp", forward_without("window")),
    "vjp normalises every row afresh": generic("attention_vjp", with_own_lse),
    "vjp leaves out the mean": generic("attention_vjp", lambda c: c._replace(out=c.out * 0)),
    "vjp without d_lse": generic("attention_vjp", lambda c: c._replace(d_lse=None)),
    "mass without the window": generic("attention_mass", lambda c: c._replace(window=None)),
    "jvp without sinks": generic("attention_jvp", forward_without("sinks")),
    "jvp without dk": generic("attention_jvp", lambda c: c._replace(dk=c.dk * 0)),
    "jvp without dbias": generic("attention_jvp", lambda c: c._replace(dbias=None)),
    "ring merges by lse alone": method("ring_attention", ring_by_lse),
}
