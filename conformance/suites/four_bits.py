"""int4 and pairs of codecs: the rotation, the exact copies, and products in integers."""

import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...backend_api.codes import CodecName, sides_of
from ...backend_api.layers import ConvLayer, KVLayer, LatentLayer, Layer, TokenLayer
from ..case import Case, call, require, ruled
from ..inputs import Given, Mask, NearCodes, Normal, Session
from ..oracle import Oracle

Options = dict[str, Any]

_SMALL = KVLayer(2, 64)
_PAIR = "int8", "int4"


class _Model:
    def __init__(
        self, s: Session, layers: Sequence[Layer], group: int = 2, **settings: Any
    ) -> None:
        self.s, self.layers, self.group = s, layers, group
        self.codec = settings.setdefault("codec", "int4")
        self.root = s.be.create_model_cache(layers, 2**20, dtype=s.dtype, **settings)

    def tokens(self, record: Any, count: int, rows: int = 1) -> list[Any]:
        near = partial(NearCodes, layout="swapped")
        if isinstance(record, TokenLayer):
            return [self.s.normal(rows, 1, count, record.width)]
        if isinstance(record, LatentLayer):
            return [self.s(near((rows, 1, count, record.head_dim), "int4", record.value_dim))]
        dims = record.head_dim, record.value_dim or record.head_dim
        sides = zip(dims, sides_of(self.codec or "int4"), strict=True)
        return [self.s(near((rows, record.num_heads, count, dim), codec)) for dim, codec in sides]

    def queries(self, record: Any, count: int, rows: int = 1) -> Any:
        heads = getattr(record, "num_heads", 1) * self.group
        return self.s(Normal((rows, heads, count, record.head_dim), 2, layout="swapped"))

    def step(self, caches: Any, counts: Any, attends: bool = True, **options: Any) -> list[Any]:
        s, results = self.s, []
        with s.be.cache_step(caches, counts) as step:
            count = len(step.positions)
            for layer, record in enumerate(self.layers):
                if isinstance(record, ConvLayer):
                    x, weight = (
                        s.normal(1, count, record.channels),
                        s.normal(*vars(record).values()),
                    )
                    results.append(step.causal_conv1d(x, weight, layer=layer))
                elif attends and not isinstance(record, TokenLayer):
                    given = {"scale": 0.1} | {name: s(x) for name, x in options.items()}
                    operands = self.queries(record, count), *self.tokens(record, count)
                    results.append(step.attention(*operands, layer=layer, **given))
                else:
                    step.store(*self.tokens(record, count), layer=layer)
        return results

    def held(self, cache: Any) -> list[Any]:
        numbers = [n for n, x in enumerate(self.layers) if not isinstance(x, ConvLayer)]
        return [cache.positions, [self.s.be.get_cache(cache, layer=n) for n in numbers]]


def _at_size(layer: Layer, group: int, codec: CodecName, counts: list[int], s: Session) -> Any:
    model = _Model(s, [layer], group, codec=codec, batch_size=2)
    model.step(model.root, [150, 9], attends=False)
    return model.step(model.root, counts, return_lse=group == 7), model.held(model.root)


def _sizes() -> Iterator[Case]:
    sizes: list[tuple[Layer, int, CodecName, list[int], str, str]] = [
        (KVLayer(2, 128), 4, "int4", [1, 1], "bfloat16", "quick"),
        (KVLayer(1, 128), 4, "int4", [40, 1], "float32", "quick"),
        (KVLayer(1, 64), 7, "int4", [2, 1], "float16", "quick"),
        (KVLayer(1, 80), 3, _PAIR, [1, 1], "float32", "quick"),
        (KVLayer(1, 96), 1, ("int4", "fp8"), [20, 1], "float32", "quick"),
        (KVLayer(2, 7, 25), 2, "int4", [20, 1], "float32", "quick"),
        (LatentLayer(576, 512), 16, "int4", [1, 1], "bfloat16", "quick"),
        (LatentLayer(576, 512), 128, "int4", [2, 1], "bfloat16", "full"),
        (LatentLayer(21, 13), 3, "int4", [20, 1], "float32", "full"),
        (KVLayer(1, 192, 128), 8, "int4", [20, 1], "bfloat16", "full"),
        (KVLayer(1, 256), 2, "int4", [70, 1], "float16", "full"),
        (KVLayer(1, 128), 16, ("int4", "int8"), [1, 1], "float32", "full"),
        (KVLayer(1, 64), 5, ("fp8", "int8"), [20, 1], "bfloat16", "full"),
    ]
    for layer, group, codec, counts, dtype, tier in sizes:
        dims = "x".join(str(x) for x in vars(layer).values() if x)
        label = f"{'-'.join(sides_of(codec))}-{dims}-group-{group}-{counts[0]}-queries"
        program = partial(_at_size, layer, group, codec, counts)
        yield Case("cache_attention", label, program, dtypes=(dtype,), tier=tier)


def _three_rows(model: _Model) -> list[Any]:
    """A long one, one with gaps among its latest tokens, and an empty one."""
    be = model.s.be
    caches = [be.clone_cache(model.root) for _ in range(3)]
    model.step(caches, [70, 90, 0], attends=False)
    be.evict_cache(caches[1], model.s.rng.random((1, 90)), 40, keep_first=1, keep_recent=1)
    return caches


def _in_a_step(options: Options, s: Session) -> Any:
    model = _Model(s, [_SMALL])
    return model.step(_three_rows(model), [18, 1, 3], **options)


def _alone(options: Options, s: Session) -> Any:
    """Outside a step, only the latest tokens of an update have copies."""
    model = _Model(s, [_SMALL], batch_size=2)
    model.root = s.be.create_cache(2, 2, 99, 64, codec="int4")
    s.be.update_cache(model.root, *model.tokens(_SMALL, 70, 2), lengths=[70, 30])
    s.be.update_cache(model.root, *model.tokens(_SMALL, 24, 2), [66, 30], lengths=[24, 5])
    q, given = model.queries(_SMALL, 24, 2), {name: s(x) for name, x in options.items()}
    return s.be.cache_attention(q, model.root, **given), model.held(model.root)


def _options() -> Iterator[Case]:
    starts = np.arange(22)[None] * 3 % 37
    listed = np.random.default_rng(0).integers(-1, 95, (1, 2, 22, 40)) * (np.arange(40) > 0)
    in_a_step: dict[str, Options] = {
        "alibi": {"alibi_slopes": Given([0.3, 0.1, 0.02, 0], dtype="float32"), "softcap": 5},
        "sinks": {"sinks": Normal((4,)), "return_lse": True},
        "max": {"return_max": True},
        "window": {"window": (9, 0)},
        "two-sided": {"causal": False, "window": (30, 2)},
        "offsets": {"q_offset": [60, 85, 1], "kv_lengths": [80, 39, 2]},
        "key_range": {"key_range": (starts, starts + 50)},
        "key_indices": {"key_indices": Given(listed, dtype="int32")},
        "mask": {"mask": Mask((1, 4, 22, 88)), "bias": Normal((22, 88))},
        "mods": {"score_mod": lambda x, b, h, i, j: x + (i - 2 * j) % (3 + b) * 0.5},
    }
    for label, given in in_a_step.items():
        yield Case(
            "cache_attention", f"int4-{label}", partial(_in_a_step, given), dtypes=("float32",)
        )
    blocks = {"block_mask": Mask((2, 1, 3, 12)), "block_size": 8, "mask": Mask((90,))}
    for label, given in ("plain", {}), ("block_mask", blocks):
        yield Case(
            "cache_attention", f"int4-alone-{label}", partial(_alone, given), dtypes=("float32",)
        )


def _served(layers: Sequence[Layer], settings: Options, s: Session) -> Any:
    """A shared prompt, ragged steps, a rollback, and a swap through a file."""
    be, model = s.be, _Model(s, layers, rollback=3, **settings)
    model.step(model.root, 90, attends=False)
    if model.codec is None:
        be.quantize_cache(model.root, "int4")
    a, b = be.clone_cache(model.root), be.clone_cache(model.root)
    results = [model.step([a, b], [19, 1])]
    be.truncate_cache(a, 106)
    be.truncate_cache(b, 89)
    with tempfile.TemporaryDirectory() as folder:
        be.save_cache(a, f"{folder}/cache")
        a = be.load_cache(f"{folder}/cache", pool_of=model.root)
    be.reorder_cache(b, [0, 0])
    results.append(model.step([b, a], [1, 0, 2]))
    return results, model.held(a), model.held(b), model.held(model.root)


def _truncated_deeply(s: Session) -> Any:
    model, results = _Model(s, [_SMALL]), list[Any]()
    model.step(model.root, 100, attends=False)
    for position in 90, 50, 1, 0:
        s.be.truncate_cache(model.root, position)
        results += model.step(model.root, 2), model.held(model.root)
    return results


def _around_a_mean(s: Session) -> Any:
    """The keys share a mean that changes, so they get several centers. Then the rounding of any
    key may go either way, and attention is judged on the keys as the cache gives them.
    """
    be, cache = s.be, s.be.create_cache(1, 2, 999, 64, codec="int4")
    means = s.rng.normal(0, 3, (1, 2, 2, 64)).repeat([128, 170], 2)
    keys = means + s.rng.standard_normal(means.shape)
    for some in np.split(keys, [100, 101, 297], 2):
        be.update_cache(cache, s(Given(some)), s.normal(*some.shape))
    q, (k, v) = s.normal(1, 4, 1, 64), be.get_cache(cache)
    error = np.sqrt(np.square(be.to_numpy(k) - keys)[:, :, 192:280].mean())
    require(error < 0.15, f"keys that vary by 1 around a mean of size 3 are off by {error:.2f}")
    wanted = Oracle().attention(*map(be.to_numpy, (q, k, v)))
    error = np.abs(be.to_numpy(be.cache_attention(q, cache)) - wanted).max()
    require(error < 1e-3, f"attention is {error:.3g} from that on what get_cache gives")


def _mass(s: Session) -> Any:
    model = _Model(s, [_SMALL])
    model.step(model.root, 70, attends=False)
    return s.be.attention_mass(model.queries(_SMALL, 3), model.root), model.root.entropy


def _lives() -> Iterator[Case]:
    case = partial(Case, dtypes=("float32",))
    mixed = KVLayer(2, 64, window_size=9), TokenLayer(8), _SMALL, ConvLayer(8, 2)
    yield case("cache_attention", "int4-bounded", partial(_served, mixed, {"max_bytes": 2**19}))
    yield case("quantize_cache", "int4", partial(_served, mixed, {"codec": None}))
    yield case("update_cache", "int8-int4", partial(_served, [_SMALL], {"codec": _PAIR}))
    yield case("update_cache", "int4-truncated-deeply", _truncated_deeply)
    yield case("cache_attention", "int4-around-a-mean", _around_a_mean, asserts=True)
    yield case("attention_mass", "int4", _mass)


def _beside_a_sink(codec: str, keys: int, s: Session) -> Any:
    """The first key takes half of the weight, and the others share the rest. q has an outlier."""
    be, layer = s.be, KVLayer(1, 128)
    model = _Model(s, [layer], codec=codec)
    model.root = be.create_cache(1, 1, keys + 1, 128, codec=codec)
    q = s.rng.standard_normal((1, 4, 1, 128)) * 0.1
    q[..., 0] = 30
    sink = np.eye(1, 128)[None, None] * np.log(keys) / 30 * 128
    be.update_cache(model.root, s(Given(sink)), model.tokens(layer, 1)[1])
    k, v = model.tokens(layer, 512)
    for _ in range(keys // 512):
        be.update_cache(model.root, k, v)
    return be.cache_attention(s(Given(q)), model.root, scale=1 / 128)


def _integers() -> Iterator[Case]:
    rule = "Products in integers keep 16 bits of q, and of the weights within each run of keys."
    for codec, keys, tier in (
        ("int8", 4096, "quick"),
        ("int8", 32768, "full"),
        ("int4", 32768, "full"),
    ):
        program = partial(_beside_a_sink, codec, keys)
        yield Case(
            "cache_attention",
            f"{codec}-sink-{keys}",
            program,
            tier=tier,
            dtypes=("float32",),
            rule=rule,
        )


def _refusals() -> Iterator[Case]:
    def converted(codec: Any, s: Session) -> None:
        s.be.quantize_cache(s.be.create_cache(1, 1, 9, 8), codec)

    latent = call("create_model_cache", "pair-for-a-latent", [LatentLayer(8, 4)], 9, codec=_PAIR)
    yield latent.refused(ValueError, "LatentLayer")
    dropped = partial(_in_a_step, {"dropout_p": 0.1, "seed": 0})
    yield Case("cache_attention", "int4-dropout", dropped).refused(ValueError, "dropout")
    for label, codec, error in ("none", None, ValueError), ("half", ("int4", None), TypeError):
        yield Case("quantize_cache", label, partial(converted, codec)).refused(error, "codec")


@ruled("With int4 keys, a query reads position 0 and its last 16 exactly, and the rest from codes.")
def _right_results() -> Iterator[Case]:
    for group in _sizes, _options, _lives, _integers:
        yield from group()


def cases() -> Iterator[Case]:
    yield from (*_right_results(), *_refusals())
