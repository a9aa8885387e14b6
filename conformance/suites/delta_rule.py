"""The gated delta rule and its vjp."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import inf, nan
from typing import Any, NamedTuple

import numpy as np

from ...backend_api.layers import DeltaLayer
from ..case import Case, call, require, ruled
from ..inputs import Given, Input, Normal, Seed, Session, Uniform

OP = "gated_delta_rule"
HALVES = "float16", "bfloat16"


@dataclass(frozen=True)
class Gates(Input):
    """Logs of decays, spread evenly in scale between two sizes. A share `holes` of them is -inf."""

    shape: tuple[int, ...]
    sizes: tuple[float, float]
    holes: float = 0

    def values(self, seed: Seed, dtype: str) -> Any:
        rng = np.random.default_rng(seed)
        low, high = np.log(self.sizes)
        gates = -np.exp(rng.uniform(low, high, self.shape))
        return np.where(rng.random(self.shape) < self.holes, -inf, gates)


class Call(NamedTuple):
    """`lengths` packs sequences, and `unused` tokens then follow the last."""

    tokens: int = 0
    heads: tuple[int, int] = (1, 2)
    dims: tuple[int, int] = (24, 20)
    batch: int = 1
    lengths: tuple[int, ...] | None = None
    unused: int = 0
    per_channel: bool = False
    gates: tuple[float, float] = (1e-3, 1.0)
    holes: float = 0
    gate_dtype: str | None = "float32"
    has_state: bool = True
    normalize: bool = True
    scale: float | None = None
    layout: str = "packed"
    likeness: float = 0
    """The keys' mean. Keys that are alike make a chunk's triangular system hard."""

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        (key_heads, heads), (key_dim, value_dim), layout = self.heads, self.dims, self.layout
        tokens = self.tokens if self.lengths is None else sum(self.lengths) + self.unused
        by_head, size = (self.batch, heads, tokens), 1 if self.normalize else 0.5 / key_dim**0.5
        keys = self.batch, key_heads, tokens, key_dim
        gates = (*by_head, key_dim) if self.per_channel else by_head
        arrays = [
            Normal(keys, layout=layout),
            Normal(keys, size, self.likeness, layout=layout),
            Normal((*by_head, value_dim), layout=layout),
            Gates(gates, self.gates, self.holes, dtype=self.gate_dtype, layout=layout),
            Uniform(by_head, 0, 2, dtype=self.gate_dtype, layout=layout),
        ]
        options = {"normalize": self.normalize, "scale": self.scale}
        bounds = None if self.lengths is None else np.cumsum([0, *self.lengths]).tolist()
        return arrays, options | {"state": self.state(), "cu_seqlens": bounds}

    def state(self) -> Input | None:
        count = self.batch if self.lengths is None else len(self.lengths)
        shape = count, self.heads[1], *self.dims
        return Normal(shape, dtype="float32", layout=self.layout) if self.has_state else None

    def forward(self, label: str) -> Case:
        arrays, options = self.arguments()
        return call(OP, label, *arrays, **options)

    def vjp(self, label: str) -> Case:
        arrays, options = self.arguments()
        return call(f"{OP}_vjp", label, *arrays, arrays[2], d_state=self.state(), **options)


_SMALL = {
    "prefill": Call(83, (2, 4), batch=2),
    "decode": Call(1, (2, 4), batch=2),
    "plain": Call(5, (2, 2), has_state=False, normalize=False, scale=0.3, gate_dtype=None),
    "gate-on-each-channel": Call(37, per_channel=True, gate_dtype=None),
    "packed": Call(lengths=(1, 0, 70, 1, 17)),
}
_HARD = {
    **{
        f"{name}-{kind}-{tokens}": each._replace(tokens=tokens, per_channel=kind == "channels")
        for name, each in {
            "strong-gates": Call(gates=(1e-2, 300.0)),
            "infinite-gates": Call(holes=0.1),
        }.items()
        for kind, tokens in (("heads", 70), ("channels", 35), ("heads", 6), ("channels", 4))
    },
    "huge-gates": Call(70, gates=(1e-3, 1e30)),
    "all-infinite-gates": Call(20, holes=1),
    "no-decay": Call(200, gates=(1e-9, 1e-7)),
    "keys-alike": Call(70, likeness=8),
    "packed-decode": Call(lengths=(1, 3, 0, 1), per_channel=True),
    "packed-with-no-state": Call(lengths=(2, 0, 2), has_state=False),
    "unused-tokens": Call(lengths=(2, 19), unused=3),
    "no-sequences": Call(lengths=(), unused=2),
    "no-tokens": Call(0),
    "no-batch": Call(3, batch=0),
    "one-channel": Call(18, (8, 32), (1, 1), per_channel=True, normalize=False),
    **{
        f"{layout}-{tokens}": Call(tokens, (2, 2), (9, 32), 2, per_channel=each, layout=layout)
        for layout, tokens, each in (
            ("swapped", 19, True),
            ("transposed", 2, True),
            ("stepped", 17, False),
            ("reversed", 1, False),
            ("broadcast", 3, False),
        )
    },
}
_MODELS = {
    "qwen3.5": Call(heads=(16, 16), dims=(128, 128), layout="swapped"),
    "qwen3-next": Call(heads=(16, 32), dims=(128, 128), layout="swapped"),
    "kimi-linear": Call(heads=(32, 32), dims=(128, 128), per_channel=True, layout="swapped"),
    "olmo-hybrid": Call(heads=(30, 30), dims=(96, 192), layout="swapped"),
}


def _results() -> Iterator[Case]:
    for label, each in _SMALL.items():
        yield from (each.forward(label), each.vjp(label))
    for label, each in _HARD.items():
        yield from (x.but(dtypes=("float32",)) for x in (each.forward(label), each.vjp(label)))
    for (name, model), dtype in zip(_MODELS.items(), ("float32", *HALVES, "float32"), strict=True):
        few_heads = model._replace(tokens=90, heads=(1, model.heads[1] // model.heads[0]))
        whole, long = model._replace(tokens=40), few_heads._replace(tokens=2100)
        quick = few_heads.forward(name), few_heads.vjp(name)
        yield from (case.but(dtypes=(dtype,)) for case in quick)
        yield few_heads._replace(tokens=1).forward(f"{name}-decode").but(dtypes=(dtype,))
        for case in (
            whole.forward(f"{name}-all-heads"),
            whole._replace(tokens=1, batch=2).forward(f"{name}-all-heads-decode"),
            whole.vjp(f"{name}-all-heads"),
            long.forward(f"{name}-long"),
            long.vjp(f"{name}-long"),
        ):
            yield case.but(tier="full", dtypes=(dtype,))
    yield (
        _MODELS["qwen3.5"]._replace(tokens=9).forward("qwen3.5-9-tokens").but(dtypes=("bfloat16",))
    )


def _in_parts(cuts: list[int], s: Session) -> Any:
    arrays, options = Call(cuts[-1]).arguments()
    arrays, state, outs = s(arrays), s(options.pop("state")), []
    for start, stop in zip([0, *cuts], cuts, strict=False):
        part = [s.be.slice(x, 2, start, stop) for x in arrays]
        out, state = s.be.gated_delta_rule(*part, state=state, **options)
        outs.append(out)
    return s.be.concat(outs, 2), state


def _decoded_in_steps(s: Session) -> Any:
    """Rows start late and sit steps out, so kernels meet every kind of slot."""
    cache, outs = s.be.create_model_cache([DeltaLayer(2, 24, 64)] * 2, 9, batch_size=3), []
    for counts in ([2, 1, 0], [1, 1, 1], [0, 3, 1], [1, 1, 1]):
        with s.be.cache_step(cache, counts) as step:
            for layer in range(2):
                arrays, _ = Call(sum(counts), dims=(24, 64), per_channel=layer > 0).arguments()
                outs.append(step.gated_delta_rule(*s(arrays), layer=layer, normalize=True))
    return outs


def _with_a_bad_token(operand: int, value: float, tokens: int, s: Session) -> None:
    """It is the last but one."""
    arrays, _ = Call(tokens).arguments()
    clean = [np.array(s.be.to_numpy(x)) for x in s(arrays)]
    spoilt = [x.copy() for x in clean]
    spoilt[operand][:, :, -2] = value
    right, found = (
        s.be.to_numpy(s.be.gated_delta_rule(*map(s.be.asarray, each), normalize=True)[0])
        for each in (clean, spoilt)
    )
    require(np.array_equal(found[:, :, :-2], right[:, :, :-2]), "it changed an earlier token")
    require(not np.isfinite(found[:, :, -2]).any(), "its own output is finite")


@ruled("A token affects no earlier token, even if it holds NaN or an infinity.")
def _causality() -> Iterator[Case]:
    for operand, name in enumerate(("q", "k", "v", "g", "beta")):
        for tokens, value in ((30, nan), (4, nan), (30, inf))[: 3 if name == "v" else 2]:
            program = partial(_with_a_bad_token, operand, value, tokens)

            label = f"{value}-in-{name}-of-{tokens}"
            yield Case(OP, label, program, dtypes=("float32",), asserts=True)


def _refusals() -> Iterator[Case]:
    arrays, _ = Call(5, (2, 4), (8, 6)).arguments()
    given: dict[str, Any] = dict(zip(("q", "k", "v", "g", "beta"), arrays, strict=True))
    integers, state = Given(np.zeros((1, 4, 5)), dtype="int32"), Normal((1, 4, 8, 6))
    for label, change, error, word in (
        ("rank", {"q": Normal((2, 5, 8))}, ValueError, "q has"),
        ("k-unlike-q", {"k": Normal((1, 2, 5, 7))}, ValueError, "k has"),
        ("tokens-differ", {"v": Normal((1, 4, 6, 6))}, ValueError, "v has"),
        ("heads-dont-divide", {"v": Normal((1, 3, 5, 6))}, ValueError, "heads"),
        ("gates-by-token", {"g": Normal((1, 5, 4))}, ValueError, "g has"),
        ("gates-on-values", {"g": Normal((1, 4, 5, 6))}, ValueError, "g has"),
        ("integer-gates", {"g": integers}, TypeError, "int32"),
        ("beta-on-key-heads", {"beta": Normal((1, 2, 5))}, ValueError, "beta has"),
        ("transposed-state", {"state": Normal((1, 4, 6, 8))}, ValueError, "state has"),
        ("one-state-for-two", {"state": state, "cu_seqlens": [0, 2, 5]}, ValueError, "state"),
        ("scale", {"scale": nan}, ValueError, "scale"),
        ("normalize", {"normalize": "yes"}, TypeError, "normalize"),
        ("bounds-fall", {"cu_seqlens": [0, 4, 3]}, ValueError, "cu_seqlens"),
        ("bounds-start-late", {"cu_seqlens": [1, 5]}, ValueError, "cu_seqlens"),
        ("bounds-too-far", {"cu_seqlens": [0, 6]}, ValueError, "cu_seqlens"),
        ("float-bounds", {"cu_seqlens": [0.0, 5.0]}, TypeError, "cu_seqlens"),
    ):
        yield call(OP, label, **given | change).refused(error, word)
    batch = Call(5, batch=2).arguments()[0]
    yield call(OP, "packed-batch", *batch, cu_seqlens=[0, 5]).refused(ValueError, "batch")
    yield call(f"{OP}_vjp", "d_out", *arrays, arrays[0]).refused(ValueError, "d_out")
    wrong = call(f"{OP}_vjp", "d_state", *arrays, arrays[2], d_state=arrays[2])
    yield wrong.refused(ValueError, "d_state")


def cases() -> Iterator[Case]:
    yield from _results()
    yield Case(
        OP,
        "in-parts",
        lambda s: _in_parts([21, 22, 25, 60], s),
        reference=lambda s: _in_parts([60], s),
        rule="Calls that pass the state on give what one call on all their tokens does.",
    )
    yield Case(OP, "decoded-in-steps", _decoded_in_steps, dtypes=("float32",))
    yield from _causality()
    yield from _refusals()
