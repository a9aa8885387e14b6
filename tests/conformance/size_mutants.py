"""Backends with a fault in code that only some sizes reach, as a kernel's special cases are."""

import ml_dtypes
import numpy as np
from mutating import (
    afterward,
    attend,
    backend,
    changing,
    f32,
    forward_without,
    generic,
    group,
    kernel,
    options_of,
    record,
    repeated,
    rightly,
    rounded,
)

from anyattn.backend_api.calls import AttentionCall


def is_half(call):
    return call.q.itemsize == 2


def is_decode(call):
    return call.sizes.queries == 1


def first_channels(x, count):
    return np.where(np.arange(x.shape[-1]) < count, x, np.zeros((), x.dtype))


def first_keys(call, count):
    if call.sizes.keys <= count:
        return call
    lengths = call.sizes.keys if call.kv_lengths is None else call.kv_lengths
    return call._replace(kv_lengths=np.minimum(lengths, np.full(call.sizes.batch, count)))


def offsets(call):
    if call.q_offset is not None:
        return call.q_offset
    keys = call.sizes.keys if call.kv_lengths is None else call.kv_lengths
    queries = call.sizes.queries if call.q_lengths is None else call.q_lengths
    return np.broadcast_to(keys - queries, call.sizes.batch)


def group_rounded_up(call):
    """Finds a query head's KV head by a shift, as if groups were powers of two."""
    sizes = call.sizes
    heads = np.arange(sizes.q_heads) >> (group(call) - 1).bit_length()
    if call.codes:
        scales = tuple(x[heads] for x in call.codes.scales)
        call = call._replace(codes=call.codes._replace(scales=scales))
    if centers := call.key_centers:
        call = call._replace(key_centers=centers._replace(vectors=centers.vectors[heads]))
    k, v = (x.take(heads, -3) for x in (call.k, call.v))
    return attend(call._replace(k=k, v=v, sizes=sizes._replace(kv_heads=sizes.q_heads)))


def last_of_group_unwritten(size):
    def change(call, out, lse):
        if group(call) == size and is_decode(call):
            out[:, size - 1 :: size] = 0
        return out, lse

    return change


def one_scale_for_128_channels(call):
    """Reads a token's scale as if there were one for each 128 channels."""
    if not call.codes or call.sizes.value_dim <= 128:
        return attend(call)
    k_scales, v_scales = call.codes.scales
    v_scales = np.where(np.arange(call.sizes.value_dim) < 128, v_scales, np.roll(v_scales, -1, 1))
    return attend(call._replace(codes=call.codes._replace(scales=(k_scales, v_scales))))


def splits_averaged(call):
    """Splits a decode step's keys in two from 1024 on, and gives both halves the same weight."""
    out, lse = attend(call)
    if is_decode(call) and call.sizes.keys >= 1024 and call.codes and call.mask is None:
        early = (np.arange(call.sizes.keys) < call.sizes.keys // 2)[None, None, None]
        a, b = (f32(attend(call._replace(mask=half))[0]) for half in (early, ~early))
        out = ((a + b) / 2).astype(out.dtype)
    return out, lse


def vjp_keeps_last_query_block(call):
    """Each block of 128 queries stores its dk, where it should add to it."""
    gradients, forward = rightly("attention_vjp", call), call.forward
    if forward.sizes.queries <= 128 or forward.sizes.head_dim < 64:
        return gradients
    last = np.arange(forward.sizes.queries)[:, None] >= (forward.sizes.queries - 1) // 128 * 128
    d_out = np.where(last, call.d_out, np.zeros((), call.d_out.dtype))
    return gradients._replace(dk=rightly("attention_vjp", call._replace(d_out=d_out)).dk)


def fp8(change):
    """FP8 attention, rounded rightly, with `change` in place of attention on the rounded call."""
    inner = backend(record("attention", change))._dispatcher
    return kernel("flash_attention_fp8", lambda call: inner.run("flash_attention_fp8", call))


def is_plain(call):
    return options_of(call) <= {"return_lse", "causal"} and 0 not in call.sizes


def unnormalised_weights(call):
    scores = call.scale * f32(call.q) @ repeated(call, f32(call.k)).mT
    if call.causal:
        i, j = np.ogrid[: call.sizes.queries, : call.sizes.keys]
        scores = np.where(j <= i + offsets(call)[0], scores, -np.inf)
    return np.exp(scores - scores.max(-1, keepdims=True))


def fp8_weights_underflow(call):
    """Weights of at most 1 are rounded to e4m3, where the many small ones of a long row vanish."""
    out, lse = attend(call)
    if is_plain(call):
        weights = unnormalised_weights(call)
        coarse = rounded(weights, ml_dtypes.float8_e4m3fn)
        out = (coarse @ repeated(call, call.v) / weights.sum(-1, keepdims=True)).astype(out.dtype)
    return out, lse


def fp8_short_sums(call):
    """Sums a whole row in the tensor cores' accumulator, which cuts to 14 bits at every step."""
    out, lse = attend(call)
    if is_plain(call):
        weights, v = unnormalised_weights(call), f32(repeated(call, call.v))
        sums = np.zeros(out.shape, np.float32)
        for j in range(0, call.sizes.keys, 32):
            sums += weights[..., j : j + 32] @ v[:, :, j : j + 32]
            sums = (sums.view(np.uint32) & 0xFFFFFC00).view(np.float32)
        out = (sums / weights.sum(-1, keepdims=True)).astype(out.dtype)
    return out, lse


def library(run):
    """A kernel that, like cuDNN's, takes only plain half-precision calls of 64 queries or more."""

    def check(call):
        sizes = call.sizes
        fits = sizes.queries >= 64 and sizes.head_dim == sizes.value_dim and not sizes.head_dim % 8
        is_top_left = not call.causal or sizes.queries == sizes.keys
        takes = is_half(call) and is_plain(call) and fits and is_top_left
        return None if takes else "takes only plain half-precision prefill"

    return kernel("attention", run, check=check)


def as_laid_in_memory(x):
    return x.ravel("K").reshape(x.shape)


def scores_in_half(call):
    overflows = np.isinf((f32(call.q) @ repeated(call, f32(call.k)).mT).astype(call.q.dtype))
    out, lse = attend(call)
    return np.where(overflows.any(-1, keepdims=True), np.nan, out).astype(out.dtype), lse


def causal_by_adding(call):
    """Hides later keys by adding -inf, which leaves a NaN a NaN."""
    out, lse = attend(call)
    spoilt = np.isnan(repeated(call, f32(call.k))).any((2, 3), keepdims=True)
    return np.where(spoilt, np.nan, out).astype(out.dtype), lse


def unstable_sum_of_values(call):
    """Divides by the sum of weights only after the sum of values is rounded to float16."""
    out, lse = attend(call)
    weights = unnormalised_weights(call)
    sums = (weights @ repeated(call, f32(call.v))).astype(out.dtype)
    return np.where(np.isinf(sums), sums, out), lse


def paged(when, **fields):
    return changing("cache_attention", when, **fields)


MUTANTS = {
    "no lse, and only 200 keys": kernel(
        "attention",
        lambda c: attend(first_keys(c, 200)),
        without=set(AttentionCall._field_defaults) - {"causal"},
    ),
    "paged decode reads half of a head of 128": paged(
        lambda c: is_decode(c) and c.sizes.head_dim == 128, q=lambda c: first_channels(c.q, 64)
    ),
    "paged decode drops the last head of a group of 4": afterward(
        last_of_group_unwritten(4), "cache_attention"
    ),
    "causal GQA prefill at 128 sees one key more": changing(
        when=lambda c: (
            c.causal and group(c) > 1 and c.sizes.head_dim == 128 and c.sizes.queries > 16
        ),
        q_offset=lambda c: offsets(c) + 1,
    ),
    "vjp without softcap, beside a forward kernel that declines it": (
        "attention_vjp",
        backend(
            record("attention", attend, without=["softcap"]),
            record(
                "attention_vjp", lambda c: rightly("attention_vjp", forward_without("softcap")(c))
            ),
        ),
    ),
    "page numbers in a byte": paged(
        None, pages=lambda c: c.pages._replace(table=c.pages.table % 256)
    ),
    "page table of 128 entries": kernel(
        "cache_attention", lambda c: attend(first_keys(c, 128 * c.pages.size))
    ),
    "paged groups taken for powers of two": kernel("cache_attention", group_rounded_up),
    "groups taken for powers of two": kernel("attention", group_rounded_up),
    "paged head of 80 or 96 padded into the scale": paged(
        lambda c: 64 < c.sizes.head_dim < 128,
        scale=lambda c: c.scale * (c.sizes.head_dim / 128) ** 0.5,
    ),
    "paged keys read only as wide as the values, in whole 64s": paged(
        lambda c: c.sizes.head_dim > c.sizes.value_dim >= 64,
        q=lambda c: first_channels(c.q, c.sizes.value_dim),
    ),
    "one scale for each 128 codes": kernel("cache_attention", one_scale_for_128_channels),
    "quantised splits averaged": kernel("cache_attention", splits_averaged),
    "window's edge rounded to a tile at head size 256": changing(
        when=lambda c: c.sizes.head_dim == 256 and c.window and c.window[0],
        window=lambda c: (-(-c.window[0] // 32) * 32, c.window[1]),
    ),
    "no mask on the diagonal when all tiles are whole": changing(
        when=lambda c: (
            c.sizes.head_dim >= 64
            and not (c.sizes.queries % 128 or c.sizes.keys % 128)
            and c.causal
        ),
        q_offset=lambda c: offsets(c) + 127,
    ),
    "window in a byte": changing(
        when=lambda c: c.window and c.window[0] and c.window[0] < c.sizes.keys,
        window=lambda c: (c.window[0] % 256, c.window[1]),
    ),
    "chunked prefill on pages is causal from the top left": paged(
        lambda c: c.sizes.queries > 64 and c.sizes.head_dim >= 64,
        q_offset=lambda c: np.zeros(c.sizes.batch, int),
    ),
    "decode drops the last head of a group of 7": afterward(last_of_group_unwritten(7)),
    "vjp keeps only the last block's dk": kernel("attention_vjp", vjp_keeps_last_query_block),
    "vjp reads 128 channels of d_out": generic(
        "attention_vjp", lambda c: c._replace(d_out=first_channels(c.d_out, 128))
    ),
    "jvp reads dq in whole 64s": generic(
        "attention_jvp",
        lambda c: c._replace(dq=first_channels(c.dq, max(64, c.forward.sizes.head_dim // 64 * 64))),
    ),
    "FP8 weights underflow": fp8(fp8_weights_underflow),
    "FP8 sums of 14 bits": fp8(fp8_short_sums),
    "library kernel ignores strides": library(
        lambda c: attend(c._replace(v=as_laid_in_memory(c.v)))
    ),
    "library kernel has scores in half precision": library(scores_in_half),
    "library kernel lets a hidden NaN through": library(causal_by_adding),
    "library kernel overflows before it divides": library(unstable_sum_of_values),
}
