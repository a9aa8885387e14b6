"""Whatever a hidden key holds, it reaches no result, however it is hidden.

Keys that no row sees are filled with junk. One more key, which only some rows see, is not finite.
Those rows are *spoilt*, and so are the gradients of the keys that they see. A spoilt result must
not be finite, and all the others must be right.
"""

from collections.abc import Iterator
from functools import cached_property, partial
from math import inf, nan
from typing import Any

import numpy as np

from ..case import Case, call, require, ruled
from ..inputs import Given, Input, Normal, Session, float_info
from ..oracle import Oracle

_KEYS, _DIM, _Q_HEADS, _KV_HEADS = 88, 64, 4, 2
_DOCUMENTS = np.array([24, 16, 48])
_PAGE = 16
_FP8_MULTIPLE = 2


def _ways(queries: int) -> dict[str, dict[str, Any]]:
    """Options that hide keys. With two queries, each lies in a document of its own."""
    of_key = np.repeat(np.arange(3), _DOCUMENTS)
    of_query = of_key if queries == _KEYS else np.array([1, 2])
    stops = _DOCUMENTS.cumsum()
    same = of_query[:, None] == of_key
    block_queries = 8 if queries == _KEYS else 1
    blocks = Given(same[::block_queries, ::8], dtype="bool")
    return {
        "causal": {"causal": True, "q_offset": _KEYS - queries - 3},
        "window": {"window": (23, 0)},
        "key_range": {"key_range": ((stops - _DOCUMENTS)[of_query], stops[of_query] - 2)},
        "block_mask": {"block_mask": blocks, "block_size": (block_queries, 8)},
        "mask": {"mask": Given(same & (np.arange(_KEYS) % 5 != 1), dtype="bool")},
        "bias": {"bias": Given(np.where(same & (np.arange(_KEYS) != 50), 0, -inf)), "softcap": 5},
        "lengths": {"kv_lengths": 70, "q_lengths": queries - 1},
        "padding-with-dropout": {"key_range": (9, None), "dropout_p": 0.2, "seed": 1},
    }


class _Scene:
    """One way of hiding keys, and what follows from it. Nothing is computed until a case runs."""

    def __init__(self, queries: int, options: dict[str, Any]) -> None:
        self.queries, self.options = queries, options

    @cached_property
    def sees(self) -> Any:
        """`[L, S]`."""
        s = Session(Oracle(), "float64", "")
        options = self.options_on(s) | {"dropout_p": 0}
        q, k = np.zeros((1, 1, self.queries, 1)), np.zeros((1, 1, _KEYS, 1))
        return s.be.attention_weights(q, k, **options)[0, 0] > 0

    @cached_property
    def bad_keys(self) -> Any:
        """None or one: of the keys that only some rows see, the nearest to the second document."""
        counts = self.sees.sum(0)
        some = np.flatnonzero((counts > 0) & (counts < self.sees.any(1).sum()))
        return some[np.argsort(np.abs(some - 30), kind="stable")[:1]]

    @cached_property
    def spoilt_rows(self) -> Any:
        return self.sees[:, self.bad_keys].any(1)

    @cached_property
    def spoilt_keys(self) -> Any:
        return self.sees[self.spoilt_rows].any(0)

    def options_on(self, s: Session) -> dict[str, Any]:
        return {name: s(x) for name, x in self.options.items()}

    def noise(self, s: Session, heads: int, tokens: int) -> Any:
        return s.rng.standard_normal((1, heads, tokens, _DIM))

    def keys(self, s: Session, bad: tuple[float, float], turn: int) -> Any:
        """K or V on the host. One entry of the bad key gains `bad`, a number for each head."""
        x, unseen = self.noise(s, _KV_HEADS, _KEYS), np.flatnonzero(~self.sees.any(0))
        junk = np.array([nan, inf, float(float_info(s.dtype).max), -inf, 1])
        x[0][:, unseen] = junk[(unseen // (1 + turn)) % len(junk), None]
        for key in self.bad_keys:
            x[0, :, key, 37] += bad
        return x

    def host_inputs(self, s: Session) -> tuple[Any, Any, Any]:
        """The bad key has an infinity in the first head's V, and NaN in the second's K and V."""
        q = self.noise(s, _Q_HEADS, self.queries)
        return q, self.keys(s, (0, nan), 0), self.keys(s, (inf, nan), 1)

    def inputs(self, s: Session) -> list[Any]:
        return [s(Given(x)) for x in self.host_inputs(s)]


def _split(s: Session, x: Any, is_spoilt: Any, must_show: bool = True) -> list[Any]:
    """The tokens of `[B, H, T, ...]` that aren't spoilt, and whether each other one is finite."""
    host = s.be.to_numpy(x)
    parts = [host[:, :, ~is_spoilt]]
    if must_show:
        parts.append(np.isfinite(host[:, :, is_spoilt].astype(np.float64)).all(-1))
    return parts


def _forward(op: str, scene: _Scene, s: Session, **more: Any) -> Any:
    out, lse = getattr(s.be, op)(*scene.inputs(s), return_lse=True, **scene.options_on(s), **more)
    return _split(s, out, scene.spoilt_rows), _split(s, lse, scene.spoilt_rows, False)


def _paged(scene: _Scene, s: Session) -> Any:
    """Entries of the table whose keys no row sees name one page of NaN, as freed pages may."""
    q, *dense = scene.host_inputs(s)
    count = -(-_KEYS // _PAGE)
    spare = (count + 1) * _PAGE - _KEYS
    pools = (
        np.pad(x[0], ((0, 0), (0, spare), (0, 0)), constant_values=nan)
        .reshape(_KV_HEADS, count + 1, _PAGE, _DIM)
        .swapaxes(0, 1)
        for x in dense
    )
    is_seen = np.logical_or.reduceat(scene.sees.any(0), np.arange(count) * _PAGE)
    layout = {"block_table": [np.where(is_seen, np.arange(count), count)], "kv_lengths": _KEYS}
    arrays = (s(Given(x, layout="swapped")) for x in (q, *pools))
    return _split(s, s.be.attention(*arrays, **layout, **scene.options_on(s)), scene.spoilt_rows)


def _cached(scene: _Scene, s: Session) -> Any:
    q, k, v = scene.inputs(s)
    cache = s.be.create_cache(1, _KV_HEADS, _KEYS, _DIM, dtype=s.dtype)
    s.be.update_cache(cache, k, v)
    out = s.be.cache_attention(q, cache, **{"causal": False} | scene.options_on(s))
    return _split(s, out, scene.spoilt_rows)


def _quantised(scene: _Scene, codec: str, s: Session) -> Any:
    """Each V is one number, which a codec holds exactly, and the keys are zeros."""
    v = scene.keys(s, (inf, nan), 0)
    v = np.where(np.abs(v) < 9, np.arange(1, _KEYS + 1)[:, None], np.where(v > 9, inf, v))
    cache = s.be.create_cache(1, _KV_HEADS, _KEYS, _DIM, dtype=s.dtype, codec=codec)
    s.be.update_cache(cache, s(Given(np.zeros(v.shape))), s(Given(v)))
    q = s(Normal((1, _Q_HEADS, scene.queries, _DIM)))
    out = s.be.cache_attention(q, cache, **{"causal": False} | scene.options_on(s))
    return _split(s, out, scene.spoilt_rows)


def _mass(scene: _Scene, s: Session) -> Any:
    mass = s.be.attention_mass(*scene.inputs(s)[:2], **scene.options_on(s))
    return _split(s, mass, scene.spoilt_keys, False)


def _weights(scene: _Scene, s: Session) -> Any:
    weights = s.be.attention_weights(*scene.inputs(s)[:2], **scene.options_on(s))
    return s.be.to_numpy(weights)[:, :, ~(scene.sees & scene.spoilt_rows[:, None])]


def _vjp(scene: _Scene, s: Session) -> Any:
    """The second query head of each group has NaN in its spoilt rows' d_out, as a loss gives."""
    (q, k, v), options = scene.inputs(s), scene.options_on(s)
    out, lse = s.be.attention(q, k, v, return_lse=True, **options)
    d_out = scene.noise(s, _Q_HEADS, scene.queries)
    d_out[0, 1::2][:, scene.spoilt_rows, 5] = nan
    dq, dk, dv, dbias, _ = s.be.attention_vjp(q, k, v, out, lse, s(Given(d_out)), **options)
    results = [_split(s, dq, scene.spoilt_rows)]
    results += [_split(s, x, scene.spoilt_keys) for x in (dk, dv)]
    if dbias is not None:
        results.append([s.be.to_numpy(dbias)[~(scene.sees & scene.spoilt_rows[:, None])]])
    return results


def _vjp_of_bad_queries(scene: _Scene, s: Session) -> Any:
    """K and V are finite. A row's own NaN reaches only the keys that the row sees."""
    q = scene.noise(s, _Q_HEADS, scene.queries)
    q[0][:, scene.spoilt_rows, 5] = nan
    k, v = (s(Normal((1, _KV_HEADS, _KEYS, _DIM))) for _ in "kv")
    q, options = s(Given(q)), scene.options_on(s)
    out, lse = s.be.attention(q, k, v, return_lse=True, **options)
    dq, dk, dv, _, _ = s.be.attention_vjp(q, k, v, out, lse, out, **options)
    return _split(s, dq, scene.spoilt_rows), [_split(s, x, scene.spoilt_keys) for x in (dk, dv)]


def _jvp(scene: _Scene, s: Session) -> Any:
    results = s.be.attention_jvp(*scene.inputs(s), *scene.inputs(s), **scene.options_on(s))
    return [_split(s, x, scene.spoilt_rows) for x in results]


def _fp8(scene: _Scene, bad: float, s: Session) -> None:
    """The keys that no other row sees hold `bad`, so a scale that they shared would show."""
    q, k, v = (scene.noise(s, n, t) for n, t in ((_Q_HEADS, scene.queries), *[(1, _KEYS)] * 2))
    is_foreign = ~scene.sees[~scene.spoilt_rows].any(0)
    k[:, :, is_foreign, 3] = v[:, :, is_foreign, 37] = bad
    inputs: list[Input] = [Given(x) for x in (q, k, v)]

    def run(session: Session, op: str) -> Any:
        out = call(op, "", *inputs, **scene.options).program(session)
        return session.be.to_numpy(out).astype(np.float64)[:, :, ~scene.spoilt_rows]

    truth = run(s.beside(Oracle()), "attention")
    own, plain = (
        float(np.sqrt(np.mean((run(session, "flash_attention_fp8") - truth) ** 2)))
        for session in (s, s.beside(Oracle(exact=False)))
    )
    require(
        own <= plain * _FP8_MULTIPLE,
        f"rows that don't see the keys of {bad} have an RMS error of {own:.3g}, "
        f"and plain FP8 rounding gives {plain:.3g}",
    )


def _cases(kind: str, way: str, scene: _Scene) -> Iterator[Case]:
    def case(op: str, program: Any, *halves: str, note: str = "", **fields: Any) -> Case:
        label = f"hidden-junk-{note}{kind}-{way}"
        return Case(op, label, program, dtypes=("float32", *halves), **fields)

    # Kernels are built for each dtype, so only the commonest ways are run in half precision too.
    halves = {"causal": ("bfloat16",), "key_range": ("float16",)}.get(way, ())
    has_dropout = "seed" in scene.options
    yield case("attention", partial(_forward, "attention", scene), *halves)
    if kind == "prefill" or way in ("window", "key_range"):
        yield case("attention_vjp", partial(_vjp, scene), *halves)
        yield case("attention_jvp", partial(_jvp, scene), *halves)
    if way in ("causal", "window", "key_range", "mask"):
        yield case("cache_attention", partial(_cached, scene), *halves)
    if way in ("window", "key_range"):
        yield case("attention", partial(_paged, scene), note="table-")
        codec = "int8" if way == "window" else "fp8"
        yield case("cache_attention", partial(_quantised, scene, codec), note=f"{codec}-")
        for bad in (1e6, inf):
            program = partial(_fp8, scene, bad)
            yield case("flash_attention_fp8", program, note=f"{bad:.0f}-", asserts=True)
    if kind == "prefill" and not has_dropout:
        yield case("attention_mass", partial(_mass, scene))
        yield case("attention_weights", partial(_weights, scene))
        yield case("ring_attention", partial(_forward, "ring_attention", scene, chunk_size=40))
    if kind == "prefill" and way in ("causal", "key_range"):
        yield case("attention_vjp", partial(_vjp_of_bad_queries, scene), note="queries-")


@ruled(
    "A query and a key that is hidden from it add nothing to each other's results or gradients, "
    "whatever they hold, while a row that sees a NaN key or a value that isn't finite is not "
    "finite itself."
)
def cases() -> Iterator[Case]:
    for kind, queries in (("prefill", _KEYS), ("decode", 2)):
        for way, options in _ways(queries).items():
            yield from _cases(kind, way, _Scene(queries, options))
