"""Attention's vjp and jvp by the chain rule, with the whole score matrix in memory."""

from typing import Any

import numpy as np

from ...backend_api.calls import COARSE_LSE
from .attention import (
    after_dropout,
    attention,
    is_packed,
    key_scores,
    scale_of,
    sequences,
    softmax_parts,
    visible_product,
)
from .mods import SCORES


def _per_query_head(x: Any, q: Any) -> Any:
    return np.repeat(x, q.shape[1] // x.shape[1], 1)


def _summed_to(x: Any, shape: tuple[int, ...]) -> Any:
    padded = (1,) * (x.ndim - len(shape)) + shape
    return x.sum(tuple(axis for axis, size in enumerate(padded) if size == 1)).reshape(shape)


def _slopes(q: Any, k: Any, options: dict[str, Any]) -> Any:
    """Of each score, with respect to q.k."""
    scale, softcap = scale_of(q, options.get("scale")), options.get("softcap")
    if softcap is None:
        return scale
    return scale * (1 - np.tanh(q @ _per_query_head(k, q).mT * scale / float(softcap)) ** 2)


def _mod_slopes(q: Any, k: Any, options: dict[str, Any]) -> Any:
    has_mod = options.get("score_mod") is not None
    return key_scores(q, k, **options).slopes if has_mod else {SCORES: 1}


def _zero_gradients(options: dict[str, Any]) -> list[Any]:
    arrays = options.get("mod_arrays") or ()
    return [np.zeros_like(x) if x.dtype.kind == "f" else None for x in arrays]


def attention_vjp(
    q: Any, k: Any, v: Any, out: Any, lse: Any, d_out: Any, d_lse: Any = None, **options: Any
) -> Any:
    if is_packed(options):
        dq, dk, dv = (np.zeros_like(x) for x in (q, k, v))
        dsinks = None if options.get("sinks") is None else np.zeros_like(options["sinks"])
        dmods = _zero_gradients(options)
        for i, j, own in sequences(options):
            results = out[i], lse[i], d_out[i], None if d_lse is None else d_lse[i]
            dq[i], dk[j], dv[j], _, part, *more = attention_vjp(q[i], k[j], v[j], *results, **own)
            dsinks = None if dsinks is None else dsinks + part
            dmods = [x if x is None else x + more[0][n] for n, x in enumerate(dmods)]
        return dq, dk, dv, None, dsinks, *[tuple(dmods)] * bool(dmods)
    weights, own_lse, is_visible = softmax_parts(q, k, **options)
    share = np.where(
        np.abs(lse) < COARSE_LSE, np.exp(own_lse - lse), 1
    )  # Of the row, in these keys.
    weights = weights * share[..., None]
    weights, sink_weights = weights[..., :-1], weights[..., -1:]
    d_out = np.where(lse[..., None] == -np.inf, 0, d_out)
    expected = (d_out * out).sum(-1, keepdims=True)
    if d_lse is not None:
        expected = expected - np.where(lse == -np.inf, 0, d_lse)[..., None]
    d_scores = weights * (after_dropout(d_out @ _per_query_head(v, q).mT, options) - expected)
    weights, d_scores = after_dropout(weights, options), np.where(is_visible, d_scores, 0)
    dmods, mod_slopes = _zero_gradients(options), _mod_slopes(q, k, options)
    for source, slope in mod_slopes.items():
        if source is not SCORES:
            terms, shape = np.where(is_visible, d_scores * slope, 0), dmods[source.array].shape
            places = np.ravel_multi_index(source.index, shape, "wrap") if shape else 0
            places = np.broadcast_to(places, terms.shape).ravel()
            sums = np.bincount(places, terms.ravel(), dmods[source.array].size)
            dmods[source.array] = dmods[source.array] + sums.reshape(shape).astype(q.dtype)
    d_scores = np.where(is_visible, d_scores * mod_slopes.get(SCORES, 0), 0).astype(q.dtype)
    d_products = d_scores * _slopes(q, k, options)
    groups = (*k.shape[:2], q.shape[1] // k.shape[1], k.shape[2])
    dk, dv = (
        visible_product(pairs.mT, is_visible.mT, rows).reshape(*groups, rows.shape[3]).sum(2)
        for pairs, rows in ((d_products, q), (weights, d_out))
    )
    bias, sinks = options.get("bias"), options.get("sinks")
    dbias = None if bias is None else _summed_to(d_scores, bias.shape)
    dsinks = None if sinks is None else -(sink_weights * expected).sum((0, 2, 3))
    dq = visible_product(d_products, is_visible, _per_query_head(k, q))
    return dq, dk, dv, dbias, dsinks, *[tuple(dmods)] * bool(dmods)


def attention_jvp(
    q: Any,
    k: Any,
    v: Any,
    dq: Any,
    dk: Any,
    dv: Any,
    dbias: Any = None,
    dsinks: Any = None,
    dmod_arrays: Any = None,
    **options: Any,
) -> Any:
    if is_packed(options):
        out, d_out = np.zeros((2, *q.shape[:3], v.shape[3]), q.dtype)
        for i, j, own in sequences(options):
            arrays = q[i], k[j], v[j], dq[i], dk[j], dv[j]
            out[i], d_out[i] = attention_jvp(*arrays, dsinks=dsinks, dmod_arrays=dmod_arrays, **own)
        return out, d_out
    out, (weights, _, is_visible) = attention(q, k, v, **options), softmax_parts(q, k, **options)
    d_products = dq @ _per_query_head(k, q).mT + q @ _per_query_head(dk, q).mT
    d_scores = np.zeros_like(weights)
    tangents = d_products * _slopes(q, k, options) + (0 if dbias is None else dbias)
    mod_slopes = _mod_slopes(q, k, options)
    tangents = tangents * mod_slopes.get(SCORES, 0)
    for source, slope in mod_slopes.items() if dmod_arrays else ():
        if source is not SCORES and dmod_arrays[source.array] is not None:
            tangents = tangents + slope * dmod_arrays[source.array][source.index]
    d_scores[..., :-1] = np.where(is_visible, tangents, 0)
    d_scores[..., -1] = 0 if dsinks is None else dsinks[:, None]
    d_weights = weights * (d_scores - (weights * d_scores).sum(-1, keepdims=True))
    v, dv = _per_query_head(v, q), _per_query_head(dv, q)
    d_weights, weights = (after_dropout(x[..., :-1], options) for x in (d_weights, weights))
    return out, visible_product(d_weights, is_visible, v) + visible_product(weights, is_visible, dv)
