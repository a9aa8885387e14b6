"""Backends whose single results are within tolerance, and that go wrong in use."""

import threading
import time

import numpy as np
from mutating import attend, f32, generic, good, kernel, method, options_of, rightly


def remembering(prepare=np.copy):
    """Keeps what it made of an array for as long as the same object comes back."""
    last = threading.local()

    def prepared(x):
        if getattr(last, "given", None) is not x:
            last.given, last.made = x, prepare(x)
        return last.made

    return prepared


def remembering_by_address():
    last = threading.local()

    def prepared(x):
        key = x.ctypes.data, x.shape, x.strides, x.dtype
        if getattr(last, "key", None) != key:
            last.key, last.given, last.made = key, x, x.copy()
        return last.made

    return prepared


def stale(op, field, remember=remembering):
    prepared = remember()

    def change(call):
        x = getattr(call, field)
        return call if x is None else call._replace(**{field: prepared(x)})

    return generic(op, change)


def staged_in_shared_scratch(op, field):
    scratch = {}

    def run(call):
        x = getattr(call, field)
        staged = scratch.setdefault((x.shape, x.dtype), np.empty(x.shape, x.dtype))
        staged[...] = x
        time.sleep(0)  # Native code would let go of the GIL here.
        return rightly(op, call._replace(**{field: staged}))

    return kernel(op, run)


def reusing_output(op):
    """Each thread has one output buffer for each shape."""
    buffers = threading.local()

    def run(call):
        result = rightly(op, call)
        first = result[0] if isinstance(result, tuple) else result
        out = vars(buffers).setdefault((first.shape, first.dtype), np.empty_like(first))
        out[...] = first
        return (out, *result[1:]) if isinstance(result, tuple) else out

    return kernel(op, run)


def one_key_gives_v_itself(call):
    out, lse = attend(call)
    return (call.v if call.sizes.keys == 1 and np.array_equal(out, call.v) else out), lse


def get_cache_without_a_copy(self, cache):
    copies = good.get_cache(cache)
    if len(cache.sequences) != 1 or cache.pool.form.codec or not cache.longest:
        return copies
    slots = cache.batch(0).pages.slots(0, range(cache.longest))
    if (np.diff(slots) != 1).any():
        return copies
    return tuple(
        plane[None, :, slots[0] : slots[-1] + 1] for plane in cache.pool.sections[0].layer(0)
    )


def cut(x, dtype):
    """Float32 to half precision, toward zero."""
    near = x.astype(dtype)
    return (near.view(np.uint16) - (np.abs(f32(near)) > np.abs(x))).view(dtype)


def cutting(op, dtype, *fields):
    """Computes in float32, and cuts its first result to `dtype`."""

    def run(call):
        like = getattr(call, fields[0]).dtype
        if like.name != dtype:
            return rightly(op, call)
        given = {name: getattr(call, name) for name in fields}
        wide = call._replace(**{name: f32(x) for name, x in given.items() if x is not None})
        if "dtype" not in call._fields:
            return cut(rightly(op, wide), like)
        out, lse = attend(wide._replace(dtype="float32"))
        return cut(out, like), lse

    return kernel(op, run)


def vjp_cuts_dk(call):
    gradients, forward = rightly("attention_vjp", call), call.forward
    if forward.dtype != "bfloat16":
        return gradients
    wide = forward._replace(q=f32(forward.q), k=f32(forward.k), v=f32(forward.v), dtype="float32")
    exact = call._replace(forward=wide, out=f32(call.out), d_out=f32(call.d_out))
    return gradients._replace(dk=cut(rightly("attention_vjp", exact).dk, forward.k.dtype))


def weights_cut_after_their_sum(call):
    """The weights that meet V are cut to bfloat16, while their sum is that of the uncut ones."""
    out, lse = attend(call)
    if call.dtype == "bfloat16" and options_of(call) <= {"return_lse", "causal"}:
        weights = good.attention_weights(
            f32(call.q), f32(call.k), scale=call.scale, causal=call.causal
        )
        v = f32(call.v).repeat(call.sizes.q_heads // call.sizes.kv_heads, 1)
        out = (f32(cut(weights, out.dtype)) @ v).astype(out.dtype)
    return out, lse


MUTANTS = {
    "keeps a packed K": stale("attention", "k"),
    "shares scratch between threads": staged_in_shared_scratch("attention", "q"),
    "cuts to bfloat16": cutting("attention", "bfloat16", "q"),
    "keeps a converted mask": stale("attention", "mask", remembering_by_address),
    "keeps packed weights": stale("linear", "weight"),
    "vjp shares scratch between threads": staged_in_shared_scratch("attention_vjp", "d_out"),
    "paged decode shares scratch between threads": staged_in_shared_scratch("cache_attention", "q"),
    "reuses its output buffer": reusing_output("attention"),
    "rms_norm reuses its output buffer": reusing_output("rms_norm"),
    "one key gives V itself": kernel("attention", one_key_gives_v_itself),
    "get_cache gives a view of the pool": method("get_cache", get_cache_without_a_copy),
    "paged decode cuts to float16": cutting("cache_attention", "float16", "q"),
    "linear cuts to bfloat16": cutting("linear", "bfloat16", "x", "weight", "bias"),
    "vjp cuts dk to bfloat16": kernel("attention_vjp", vjp_cuts_dk),
    "weights cut after their sum": kernel("attention", weights_cut_after_their_sum),
}
