"""`create_model_cache`: windowed, latent, shared and recurrent layers in one pool."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from ...backend_api.layers import ConvLayer, DeltaLayer, KVLayer, LatentLayer, Layer, TokenLayer
from ..case import Case, call, require
from ..inputs import NearCodes, Normal, Session, Uniform

_RULE = "Each layer of a model's cache keeps what its record says, whatever the others keep."

_GEMMA = KVLayer(2, 64, window_size=20), KVLayer(1, 128), KVLayer(2, 64, window_size=70)
_INDEXED = TokenLayer(128), LatentLayer(80, 64), KVLayer(1, 64, window_size=9)
_HYBRID = ConvLayer(96, 4), DeltaLayer(4, 32, 16), KVLayer(2, 64), ConvLayer(8, 1)


class _Model:
    """Takes random tokens through some layers."""

    def __init__(
        self, s: Session, layers: Sequence[Layer], group: int = 2, **settings: Any
    ) -> None:
        self.s, self.layers, self.group, self.codec = s, layers, group, settings.get("codec")
        self.root = s.be.create_model_cache(layers, 2**20, dtype=s.dtype, **settings)

    def _tokens(self, heads: int, count: int, dim: int, codec: str | None) -> Any:
        kind = partial(NearCodes, codec=codec) if codec else Normal
        return self.s(kind((1, heads, count, dim), layout="swapped"))

    def _through(self, step: Any, layer: int, count: int, attends: bool, **options: Any) -> Any:
        s, record = self.s, self.layers[layer]
        if isinstance(record, ConvLayer):
            weights = s.normal(record.channels, record.width), s.normal(record.channels)
            x = s.normal(1, count, record.channels)
            return step.causal_conv1d(x, *weights, layer=layer, activation="silu")
        if isinstance(record, DeltaLayer):
            heads = record.num_heads
            q, k = (s.normal(1, heads // 2, count, record.key_dim) for _ in range(2))
            v = s.normal(1, heads, count, record.value_dim)
            g, beta = (s(Uniform((1, heads, count), *ends)) for ends in ((-0.5, 0), (0, 1)))
            return step.gated_delta_rule(q, k, v, g, beta, layer=layer, normalize=True)
        if isinstance(record, TokenLayer):
            step.store(self._tokens(1, count, record.width, None), layer=layer)
            return step.read(layer=layer)[0]
        heads, dims = 1, [record.head_dim]
        if isinstance(record, KVLayer):
            heads, dims = record.num_heads, [record.head_dim, record.value_dim or record.head_dim]
        stored = [self._tokens(heads, count, dim, self.codec) for dim in dims]
        if not attends:
            return step.store(*stored, layer=layer)
        q = s(Normal((1, heads * self.group, count, record.head_dim), layout="swapped"))
        return step.attention(q, *stored, layer=layer, scale=0.1, **options)

    def step(self, caches: Any, counts: Any, attends: bool = True, **options: Any) -> list[Any]:
        with self.s.be.cache_step(caches, counts) as step:
            through = partial(self._through, step, count=len(step.positions), attends=attends)
            results = [through(layer, **options) for layer in range(len(self.layers))]
        return [x for x in results if x is not None]

    def held(self, cache: Any) -> list[Any]:
        kinds = KVLayer, LatentLayer, TokenLayer
        numbers = [n for n, record in enumerate(self.layers) if isinstance(record, kinds)]
        tokens = [self.s.be.get_cache(cache, layer=layer) for layer in numbers]
        return [cache.lengths, cache.next_positions, cache.positions, tokens]


def _served(layers: Sequence[Layer], settings: dict[str, Any], s: Session) -> Any:
    """A shared prompt, ragged steps, a rollback, and a swap through a file."""
    be, model = s.be, _Model(s, layers, rollback=3, **settings)
    results = [model.step(model.root, 90, attends=False)]
    a, b = be.clone_cache(model.root), be.clone_cache(model.root)
    results.append(model.step([a, b], [19, 1]))
    be.truncate_cache(a, 106)
    be.truncate_cache(b, 89)
    with tempfile.TemporaryDirectory() as folder:
        be.save_cache(a, f"{folder}/cache")
        a = be.load_cache(f"{folder}/cache", pool_of=model.root)
    be.reorder_cache(b, [0, 0])
    results.append(model.step([b, a], [1, 0, 2]))
    return results, model.held(a), model.held(b)


def _evicted(layers: Sequence[Layer], s: Session) -> Any:
    be, model = s.be, _Model(s, layers, batch_size=2, rollback=1)
    cache = model.root
    model.step(cache, [100, 30], attends=False)
    results = [cache.entropy, be.evict_cache(cache, s.rng.random(cache.positions.shape), 40)]
    results += model.step(cache, 1)
    q = s.normal(2, 2, 1, 64)
    results += [op(q, cache, layer=2) for op in (be.cache_attention, be.attention_mass)]
    be.set_cache_entropy(cache, s.rng.random((2, 100)), 0)
    results.append(be.evict_by_entropy(cache, 0.5, 0.5))
    return results, model.held(cache)


def _shared_keys(s: Session) -> Any:
    cache, results = s.be.create_model_cache(_GEMMA[:1], 999, dtype=s.dtype), []
    for count in (70, 1):
        with s.be.cache_step(cache, count) as step:
            step.store(s.normal(1, 2, count, 64), s.normal(1, 2, count, 64))
            results += [step.attention(s.normal(1, heads, count, 64)) for heads in (4, 2)]
            results.append(step.read())
    return results


def _absorbed(heads: int, counts: list[int], settings: dict[str, Any], s: Session) -> Any:
    model = _Model(s, [LatentLayer(576, 512)], heads, batch_size=len(counts), **settings)
    model.step(model.root, [150, 70][: len(counts)], attends=False)
    return model.step(model.root, counts, return_lse=heads > 16)


def _bytes_add_up(s: Session) -> None:
    bound = 2**20
    model = _Model(s, (*_GEMMA, _HYBRID[0]), max_bytes=bound)
    root = model.root
    model.step(root, root.free_tokens // 2, attends=False)
    other = s.be.clone_cache(root)
    require(other.own_bytes == 0 < other.nbytes, "a new clone has bytes of its own")
    model.step(other, 1, attends=False)
    free = root.free_bytes + other.own_bytes
    del other
    require(root.free_bytes == free == bound - root.nbytes, "own_bytes isn't what a drop frees")
    require(root.reserved_bytes <= bound, "the pool has outgrown max_bytes")


def _refusals() -> Iterator[Case]:
    def attempt(layers: Sequence[Layer], use: Callable[..., object], s: Session) -> None:
        model = _Model(s, layers, rollback=2)
        model.step(model.root, 30, attends=False)
        use(s, model.root)

    def in_step(use: Callable[..., object]) -> Callable[..., object]:
        def run(s: Session, cache: Any) -> None:
            with s.be.cache_step(cache, 1) as step:
                use(step, s.normal(1, 1, 1, 80))

        return run

    attempts: list[tuple[str, Sequence[Layer], Callable[..., object], str]] = [
        ("beyond-a-window", _GEMMA, lambda s, x: s.be.truncate_cache(x, 27), "rollback"),
        ("beyond-the-states", _HYBRID, lambda s, x: s.be.truncate_cache(x, 27), "rollback"),
        ("eviction", _HYBRID, lambda s, x: s.be.evict_cache(x, x.positions, 9), "DeltaLayer"),
        ("get-a-state", _HYBRID, lambda s, x: s.be.get_cache(x, layer=1), "DeltaLayer"),
        ("no-scale", _INDEXED, in_step(lambda t, x: t.attention(x, x, layer=1)), "scale"),
        ("v-of-latent", _INDEXED, in_step(lambda t, x: t.store(x, x, layer=1)), "LatentLayer"),
        ("not-stored", _INDEXED, in_step(lambda t, x: t.attention(x, layer=1, scale=1)), "stored"),
        ("wrong-kind", _INDEXED, in_step(lambda t, x: t.attention(x, x, layer=0)), "TokenLayer"),
    ]
    for label, layers, use, word in attempts:
        case = Case("create_model_cache", label, partial(attempt, layers, use))
        yield case.refused(ValueError, word)
    for label, given, error, word in (
        ("no-layers", [], ValueError, "layers"),
        ("no-record", [(2, 64)], TypeError, "KVLayer"),
        ("no-heads", [KVLayer(0, 64)], ValueError, "num_heads"),
        ("wide-values", [LatentLayer(8, 9)], ValueError, "value_dim"),
    ):
        yield call("create_model_cache", label, given, 9).refused(error, word)


def _cases() -> Iterator[Case]:
    case = partial(Case, dtypes=("float32",))
    bounded = {"max_bytes": 2**21}
    yield case("cache_attention", "model-windows", partial(_served, _GEMMA, bounded))
    yield case("cache_attention", "model-indexed", partial(_served, _INDEXED, {"codec": "int8"}))
    yield case("cache_attention", "model-shared-keys", _shared_keys)
    for op in ("gated_delta_rule", "causal_conv1d"):
        hybrid = case(op, "model-hybrid", partial(_served, _HYBRID, bounded))
        yield hybrid
        yield hybrid.but(label="model-hybrid-in-half", tier="full", dtypes=("bfloat16",))
    for heads, counts, codec, dtype, tier in (
        (16, [1, 1], None, "bfloat16", "quick"),
        (128, [1], None, "bfloat16", "quick"),
        (16, [3, 1], "int8", "float32", "quick"),
        (16, [1, 1], None, "float32", "full"),
        (128, [2, 1], "fp8", "float16", "full"),
    ):
        label = f"model-latent-576-{heads}-heads-{codec or dtype}"
        program = partial(_absorbed, heads, counts, {"codec": codec})
        yield Case("cache_attention", label, program, dtypes=(dtype,), tier=tier)
    own = partial(case, "create_model_cache")
    yield own("recurrent-alone", partial(_served, _HYBRID[:2], {}))
    yield own("evicted", partial(_evicted, _GEMMA))
    yield own("evicted-all-windowed", partial(_evicted, (_GEMMA[0], *[_GEMMA[2]] * 2)))
    yield own("bytes", _bytes_add_up, asserts=True)


def cases() -> Iterator[Case]:
    yield from (case.but(rule=_RULE) for case in _cases())
    yield from _refusals()
