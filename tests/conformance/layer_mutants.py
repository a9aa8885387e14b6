"""Backends with a fault in a layer, an activation or a primitive."""

import numpy as np
from mutating import f32, generic, good, kernel, method, primitive, rightly


def biased_running_variance(call):
    y, mean, var = rightly("batch_norm", call)
    if call.training and var is not None:
        samples = np.moveaxis(f32(call.x), 1, 0).reshape(len(var), -1)
        var = ((1 - call.momentum) * call.running_var + call.momentum * samples.var(1)).astype(
            var.dtype
        )
    return y, mean, var


def zero_padded(call):
    pads = [(0, 0), (0, 0), *((n, n) for n in call.padding)]
    return call._replace(x=np.pad(call.x, pads), padding=(0, 0))


def rounded_like_the_weight(call):
    return call._replace(x=call.x.astype(call.weight.dtype).astype(call.x.dtype))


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
    "x rounded to the weight's dtype": generic("linear", rounded_like_the_weight),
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
    "wrapping embedding": method("embedding", wrapping_embedding),
    "fixed dropout seed": method("dropout", fixed_seed_dropout),
    "maximum drops NaN": primitive("maximum", lambda a, b: np.asarray(np.fmax(a, b))),
    "tanh overflows": primitive(
        "tanh", lambda x: (np.expm1(2 * x) / (np.expm1(2 * x) + 2)).astype(x.dtype)
    ),
    "max starts from zero": primitive("max", lambda x, axis: x.max(axis, keepdims=True, initial=0)),
}
