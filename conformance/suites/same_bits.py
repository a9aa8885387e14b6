"""The two promises of the same bits: that of the view `invariant`, and batch-invariant attention.

A backend that makes neither declines these cases.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ...backend_api import KernelDeclinedError
from ...backend_api.layers import ConvLayer, DeltaLayer, KVLayer, LatentLayer
from ..case import Case, require, ruled
from ..inputs import Normal, Session

_IN_VIEW = "In the view invariant(), a token's bits depend only on its own inputs."
_IN_A_BATCH = (
    "On a kernel that the backend's details name under 'batch-invariant attention', a sequence's "
    "bits don't depend on its neighbours."
)
_DTYPES = "float32", "bfloat16"


def _expect_same(s: Session, got: Any, wanted: Any, how: str) -> None:
    got, wanted = s.be.to_numpy(got), s.be.to_numpy(wanted)
    require(np.isfinite(wanted.astype(float)).all(), f"{how}, the result isn't finite")
    differing = int((got != wanted).sum()) if got.shape == wanted.shape else got.size
    require(not differing, f"{how}, {differing} of {got.size} elements differ")


def _pieces(counts: list[int]) -> list[tuple[int, int]]:
    return list(pairwise([0, *accumulate(counts)]))


def _cut(be: Any, arrays: Any, start: int, stop: int, axis: int = 2) -> list[Any]:
    return [be.slice(x, axis, start, stop) for x in arrays]


def _by_rows(op: Callable[..., Any], width: int, others: tuple[Any, ...], s: Session) -> None:
    """For an op on each of a `[1, T, width]` array's tokens."""
    be, x, arrays = s.be.invariant(), s.normal(1, 45, width), [s(each) for each in others]
    whole = op(be, x, *arrays)
    for start, stop in _pieces([1, 3, 16, 17, 7, 1]):
        own = op(be, be.slice(x, 1, start, stop), *arrays)
        _expect_same(s, own, be.slice(whole, 1, start, stop), f"in {stop - start} rows of 45")


def _rope(s: Session) -> None:
    be, x, positions = s.be.invariant(), s.normal(1, 3, 21, 80), np.arange(21) + 70_001
    whole = be.rope(x, positions)
    for start, stop in _pieces([1, 17, 3]):
        own = be.rope(be.slice(x, 2, start, stop), positions[start:stop])
        _expect_same(s, own, be.slice(whole, 2, start, stop), f"in {stop - start} rows of 21")


def _layers() -> Iterator[tuple[str, Callable[[Session], None]]]:
    def calling(name: str, *settings: Any) -> Callable[..., Any]:
        return lambda be, *arrays: getattr(be, name)(*arrays, *settings)

    for inputs, outputs, layout in (576, 197, "packed"), (1043, 9, "transposed"):
        arrays = Normal((outputs, inputs), layout=layout), Normal((outputs,))
        yield f"linear-{inputs}", partial(_by_rows, calling("linear"), inputs, arrays)
    for name in "rms_norm", "layer_norm":
        yield name, partial(_by_rows, calling(name), 1043, (Normal((1043,)),))
    for name in "silu", "gelu", "sigmoid", "mish", "softplus", "elu", "exp", "tanh", "sin", "erfc":
        yield name, partial(_by_rows, calling(name), 37, ())
    yield "softmax", partial(_by_rows, calling("softmax", -1), 1043, ())
    yield "mul-and-div", partial(_by_rows, lambda be, x: be.div(be.mul(x, x), 3), 4099, ())
    yield "rope", _rope


def _in_steps(
    be: Any, cache: Any, arrays: Any, counts: list[int], start: int = 0, **options: Any
) -> Any:
    """Feeds the tokens from `start` on, with a step for each count."""
    results = []
    for first, stop in _pieces(counts):
        with be.cache_step(cache, stop - first) as step:
            results.append(
                step.attention(*_cut(be, arrays, start + first, start + stop), **options)
            )
    return be.concat(results, 2)


def _qkv(s: Session, heads: tuple[int, int], tokens: int, dim: int) -> list[Any]:
    return [s(Normal((1, h, tokens, dim), layout="swapped")) for h in (heads[0], *heads[1:] * 2)]


def _chunks(heads: tuple[int, int], dim: int, past: int, options: Any, s: Session) -> None:
    """The last 40 tokens, in every way that they can come."""
    be, total = s.be.invariant(), past + 40
    q, k, v = arrays = _qkv(s, heads, total, dim)
    options = {name: s(x) for name, x in options.items()}
    window = options.pop("window_size", None)
    direct = options | {"causal": True, "window": window and (window - 1, 0)}
    whole = be.attention(be.slice(q, 2, past), k, v, **direct)

    root = be.create_model_cache([KVLayer(heads[1], dim, None, window)], total, dtype=s.dtype)
    with be.cache_step(root, past) as step:
        step.store(*_cut(be, (k, v), 0, past))
    for counts in [40], [1, 1, 7, 30, 1]:
        own = _in_steps(be, be.clone_cache(root), arrays, counts, past, **options)
        _expect_same(s, own, whole, f"on a cache's pages, in steps of {counts}")

    last = be.slice(q, 2, total - 1), be.slice(whole, 2, 39)
    _expect_same(s, be.attention(last[0], k, v, **direct), last[1], "decoded on contiguous keys")
    order = s.rng.permutation(total // 8)
    pages = (
        be.take(be.permute(be.reshape(x, (heads[1], -1, 8, dim)), (1, 0, 2, 3)), order, 0)
        for x in (k, v)
    )
    own = be.attention(
        last[0], *pages, block_table=order.argsort()[None], kv_lengths=[total], **direct
    )
    _expect_same(s, own, last[1], "decoded on the caller's pages of 8")


def _latent(s: Session) -> None:
    be, arrays = s.be.invariant(), (s.normal(1, 16, 70, 96), s.normal(1, 1, 70, 96))
    root = be.create_model_cache([LatentLayer(96, 64)], 70, dtype=s.dtype)
    whole, own = (
        _in_steps(be, be.clone_cache(root), arrays, counts, scale=0.1)
        for counts in ([70], [63, 1, 5, 1])
    )
    _expect_same(s, own, whole, "in chunks")


def _chosen_keys(s: Session) -> None:
    be, (q, k, v) = s.be.invariant(), _qkv(s, (4, 1), 900, 64)
    q, indices = be.slice(q, 2, 894), s.rng.integers(0, 890, (1, 1, 6, 600)).astype(np.int32)
    whole = be.attention(q, k, v, key_indices=be.asarray(indices))
    wider = np.pad(indices[:, :, 5:], [(0, 0)] * 3 + [(0, 70)], constant_values=900)
    own = be.attention(be.slice(q, 2, 5), k, v, key_indices=be.asarray(wider))
    _expect_same(s, own, be.slice(whole, 2, 5), "alone, with a longer list")


def _beside_others(be: Any, past: int, form: Any, options: Any, s: Session) -> None:
    """A decode and a chunk, each alone and then among longer, shorter and evicted requests."""
    heads, dim = (6, 2), 64
    options = {name: s(x) for name, x in options.items()}
    root = be.create_cache(1, heads[1], 2**20, dim, dtype=s.dtype, **form)

    def request(tokens: int, shift: float = 0) -> Any:
        cache, (_, k, v) = be.clone_cache(root), _qkv(s, heads, tokens, dim)
        be.update_cache(cache, be.add(k, shift), v)
        return cache

    own, short, long, evicted = request(past), request(3), request(2 * past), request(200, 30)
    if "window_size" not in form:
        be.evict_cache(evicted, s.rng.random(evicted.positions.shape), 90)
    for count, before, after in (1, [15], [16, 1]), (9, [1], [1, 2]):
        counts, start = [*before, count, *after], sum(before)
        arrays = _qkv(s, heads, sum(counts), dim)
        alone = _in_steps(be, be.clone_cache(own), arrays, [count], start, **options)
        with be.cache_step([*map(be.clone_cache, (short, own, long, evicted))], counts) as step:
            among = be.slice(step.attention(*arrays, **options), 2, start, start + count)
        _expect_same(s, among, alone, f"with {count} new tokens beside other requests")


def _padded_and_packed(be: Any, keys: int, options: Any, s: Session) -> None:
    for queries in 1, 20:
        q, (k, v) = s.normal(3, 4, 24, 64), (s.normal(3, 1, 2 * keys, 64) for _ in "kv")
        own_q, own_k, own_v = _cut(be, (q, k, v), 1, 2, 0)
        own = [be.slice(own_q, 2, 0, queries), *_cut(be, (own_k, own_v), 0, keys)]
        alone = be.attention(*own, **options)
        lengths = {"q_lengths": [24, queries, 2], "kv_lengths": [2 * keys, keys, 5]}
        padded = be.slice(be.attention(q, k, v, **lengths, **options), 0, 1, 2)
        _expect_same(s, be.slice(padded, 2, 0, queries), alone, f"with {queries} queries, padded")
        others = _cut(be, _cut(be, (q, k, v), 0, 1, 0), 0, 13)
        bounds = {"cu_seqlens_q": [0, 13, 13 + queries], "cu_seqlens_k": [0, 13, 13 + keys]}
        joined = (be.concat(pair, 2) for pair in zip(others, own, strict=True))
        packed = be.slice(be.attention(*joined, **bounds, **options), 2, 13)
        _expect_same(s, packed, alone, f"with {queries} queries, packed")


def _delta_rule(per_channel: bool, s: Session) -> None:
    be, tokens = s.be.invariant(), 16
    q, k, v = (s.normal(1, heads, tokens, 128) for heads in (1, 1, 2))
    g = be.mul(be.sigmoid(s.normal(1, 2, tokens, *[128] * per_channel)), -1)
    arrays = q, k, v, g, be.sigmoid(s.normal(1, 2, tokens))
    whole, _ = be.gated_delta_rule(*arrays, normalize=True)
    cache = be.create_model_cache([DeltaLayer(2, 128, 128)], tokens)
    for start, stop in _pieces([5, 1, 9, 1]):
        with be.cache_step(cache, stop - start) as step:
            own = step.gated_delta_rule(*_cut(be, arrays, start, stop), layer=0, normalize=True)
        _expect_same(s, own, be.slice(whole, 2, start, stop), f"in a step of {stop - start}")


def _convolution(s: Session) -> None:
    be, x, weights = s.be.invariant(), s.normal(1, 30, 75), (s.normal(75, 4), s.normal(75))
    whole, _ = be.causal_conv1d(x, *weights, activation="silu")
    cache = be.create_model_cache([ConvLayer(75, 4)], 30, dtype=s.dtype)
    for start, stop in _pieces([2, 1, 26, 1]):
        with be.cache_step(cache, stop - start) as step:
            own = be.slice(x, 1, start, stop)
            own = step.causal_conv1d(own, *weights, layer=0, activation="silu")
        _expect_same(s, own, be.slice(whole, 1, start, stop), f"in a step of {stop - start}")


def _in_view(check: Callable[..., None], *arguments: Any) -> Callable[[Session], None]:
    return lambda s: check(s.be.invariant(), *arguments, s)


def _by_default(check: Callable[..., None], *arguments: Any) -> Callable[[Session], None]:
    def program(s: Session) -> None:
        kernels = s.be.details.get("batch-invariant attention", "").split()
        if not kernels:
            raise KernelDeclinedError("the backend names no batch-invariant attention")
        for kernel in kernels:
            check(s.be.using(kernel), *arguments, s)

    return program


_SCORES = {"softcap": 20.0, "alibi_slopes": Normal((6,), 0.01), "sinks": Normal((6,))}
_BATCHES: dict[str, tuple[Any, ...]] = {
    "steps": (_beside_others, {}, {}),
    "steps-with-a-window": (_beside_others, {}, {"window": (600, 0), **_SCORES}),
    "steps-in-a-window": (_beside_others, {"window_size": 100}, {}),
    "steps-in-int8": (_beside_others, {"codec": "int8"}, {}),
    "padded-and-packed": (_padded_and_packed, {"causal": True}),
    "padded-and-packed-window": (_padded_and_packed, {"window": (77, 3)}),
}


@ruled(_IN_VIEW)
def cases() -> Iterator[Case]:
    case = partial(Case, "invariant", dtypes=_DTYPES, asserts=True)
    for label, program in _layers():
        yield case(label, program)
    for label, form, tier in (
        ("chunks", ((4, 2), 64, 496, {}), "quick"),
        ("chunks-in-a-window", ((6, 2), 80, 240, {"window_size": 150, **_SCORES}), "quick"),
        ("chunks-of-long-rows", ((7, 1), 128, 8176, {}), "full"),
    ):
        yield case(label, partial(_chunks, *form), tier=tier)
    yield case("latent", _latent)
    yield case("chosen-keys", _chosen_keys)
    yield case("delta-rule", partial(_delta_rule, False))
    yield case("delta-rule-per-channel", partial(_delta_rule, True))
    yield case("convolution", _convolution)
    for label, (check, *arguments) in _BATCHES.items():
        yield case(label, _in_view(check, 300, *arguments), dtypes=_DTYPES[1:])
        yield case(f"{label}-long", _in_view(check, 2200, *arguments), tier="full")
        yield case(f"by-default-{label}", _by_default(check, 2200, *arguments), rule=_IN_A_BATCH)
