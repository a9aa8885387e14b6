"""Kernels that are wrong only where two factors meet, or only past one size."""

import numpy as np
from mutating import f32, group, kernel, rightly
from size_mutants import as_laid_in_memory, first_channels, is_half, offsets


def wrong(op, when, change):
    """A kernel with every feature. Where `when` holds, it rightly runs a changed call.

    `when` is given the forward call, also in a derivative.
    """

    def run(call):
        return rightly(op, change(call) if when(getattr(call, "forward", call)) else call)

    return kernel(op, run, layouts=True)


def setting(**fields):
    """Recomputes some fields of a forward call. A value that is no function is used as it is."""
    return lambda c: c._replace(**{x: f(c) if callable(f) else f for x, f in fields.items()})


def in_forward(change):
    return lambda call: call._replace(forward=change(call.forward))


def has(call, *fields):
    return all(getattr(call, name) is not None for name in fields)


def leaks_from_query_512(call):
    out, lse = rightly("attention", call)
    if call.causal and call.sizes.queries > 512:
        leaky = rightly("attention", call._replace(q_offset=offsets(call) + 1))[0]
        out = np.concatenate([out[:, :, :512], leaky[:, :, 512:]], 2)
    return out, lse


def first_slope_of_each_group(call):
    return call.alibi_slopes[:, :: group(call)].repeat(group(call), 1)


def wrapped(x, axis, count):
    return x.take(np.arange(x.shape[axis]) % count, axis)


def sums_dv_in_half(call):
    """From 2048 queries on, each tile of 16 adds its part to a dv that has the inputs' dtype."""
    gradients, forward = rightly("attention_vjp", call), call.forward
    if not is_half(forward) or forward.sizes.queries < 2048:
        return gradients
    tiles, dv = np.arange(forward.sizes.queries)[:, None] // 16, np.zeros_like(gradients.dv)
    for tile in range(tiles.max() + 1):
        d_out = np.where(tiles == tile, call.d_out, np.zeros((), call.d_out.dtype))
        part = rightly("attention_vjp", call._replace(d_out=d_out)).dv
        dv = (f32(dv) + f32(part)).astype(dv.dtype)
    return gradients._replace(dv=dv)


MUTANTS = {
    "causal leaks from query 512 on": kernel("attention", leaks_from_query_512),
    "keys of 576 read only as wide as their values": wrong(
        "attention", lambda c: c.sizes.head_dim > 512, setting(q=lambda c: first_channels(c.q, 512))
    ),
    "one slope for each group at head size 128": wrong(
        "attention",
        lambda c: has(c, "alibi_slopes") and c.sizes.head_dim == 128,
        setting(alibi_slopes=first_slope_of_each_group),
    ),
    "no sinks at 192/128": wrong(
        "attention", lambda c: c.sizes[-2:] == (192, 128), setting(sinks=None)
    ),
    "no softcap in a group of 8": wrong(
        "attention", lambda c: c.sizes.kv_heads and group(c) == 8, setting(softcap=None)
    ),
    "dropout forgotten beside a block mask": wrong(
        "attention", lambda c: has(c, "block_mask"), setting(dropout_p=0.0, seed=None)
    ),
    "window one key wider on pages of one slot": wrong(
        "attention",
        lambda c: has(c, "block_table", "window") and c.k.shape[2] == 1 and c.window[0],
        setting(window=lambda c: (c.window[0] + 1, c.window[1])),
    ),
    "key ranges forgotten when V's channels are strided": wrong(
        "attention", lambda c: c.v.size and c.v.strides[3] > c.v.itemsize, setting(key_range=None)
    ),
    "packed half-precision K read as it lies in memory": wrong(
        "attention",
        lambda c: has(c, "cu_seqlens_q") and c.k.size and c.k.strides[3] > c.k.itemsize == 2,
        setting(k=lambda c: as_laid_in_memory(c.k)),
    ),
    "offsets of only four sequences": wrong(
        "attention",
        lambda c: has(c, "q_offset") and not has(c, "cu_seqlens_q"),
        setting(q_offset=lambda c: wrapped(c.q_offset, 0, 4)),
    ),
    "sequence numbers in a byte": wrong(
        "attention",
        lambda c: has(c, "block_table"),
        setting(kv_lengths=lambda c: np.minimum(c.kv_lengths, wrapped(c.kv_lengths, 0, 256))),
    ),
    "a block mask's line in one word": wrong(
        "attention",
        lambda c: has(c, "block_mask") and c.block_size[1] >= 16,
        setting(block_mask=lambda c: wrapped(c.block_mask, 3, 64)),
    ),
    "key ranges in 16 bits": wrong(
        "attention", lambda c: has(c, "key_range"), setting(key_range=lambda c: c.key_range % 2**16)
    ),
    "the caller's page numbers in 16 bits": wrong(
        "attention",
        lambda c: has(c, "block_table"),
        setting(block_table=lambda c: c.block_table % 2**16),
    ),
    "vjp sums dv in half precision": kernel("attention_vjp", sums_dv_in_half),
    "vjp without d_lse on packed sequences": wrong(
        "attention_vjp", lambda c: has(c, "cu_seqlens_q"), lambda c: c._replace(d_lse=None)
    ),
    "vjp without softcap at head size 96": wrong(
        "attention_vjp", lambda c: c.sizes.head_dim == 96, in_forward(setting(softcap=None))
    ),
    "jvp without dsinks beside a window": wrong(
        "attention_jvp", lambda c: has(c, "window"), lambda c: c._replace(dsinks=None)
    ),
    "no ALiBi on FP8 codes": wrong(
        "cache_attention",
        lambda c: has(c, "codes") and c.codes.codec == "fp8",
        setting(alibi_slopes=None),
    ),
    "mass without softcap on the caller's pages": wrong(
        "attention_mass", lambda c: has(c, "block_table"), setting(softcap=None)
    ),
}
