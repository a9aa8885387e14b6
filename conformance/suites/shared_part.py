"""8-bit caches of keys that have a large part in common, as Qwen2's have."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ...backend_api.codes import LARGEST, code_values
from ...backend_api.primitives import Shape
from ..case import Case, require
from ..inputs import Given, Input, NearCodes, Normal, Seed, Session
from ..oracle import Oracle
from .model_sizes import Problem

_RULE = "A part that all keys share costs a quantised cache no precision, and is in every score."
Options = dict[str, Any]


def _slowest_channels(dim: int) -> list[int]:
    """Those that RoPE hardly turns, where models keep what all keys share."""
    return [dim // 2 - 2, dim // 2 - 1, dim - 2, dim - 1]


@dataclass(frozen=True)
class SharedPart(Input):
    """Keys `[B, H, T, D]` that a codec holds exactly, once a few large channels are taken out."""

    shape: Shape
    codec: str
    size: int = 300

    def values(self, seed: Seed, dtype: str) -> Any:
        rng, largest = np.random.default_rng(seed), LARGEST[self.codec]
        grid = code_values(self.codec)
        keys = rng.choice(
            grid[(np.abs(grid) >= largest / 4) & (np.abs(grid) <= largest)], self.shape
        )
        keys[..., 0] = largest
        keys /= 32 if self.codec == "int8" else 128
        by_head = self.size - 32 * np.arange(self.shape[1])[:, None, None]
        strays = 2 * (rng.random((*self.shape[:3], 4)) < 0.15)
        keys[..., _slowest_channels(self.shape[3])] = by_head * [1, -1, -1, 1] + strays
        return keys


class _Model:
    """Draws the tokens and queries of one problem."""

    def __init__(self, s: Session, problem: Problem) -> None:
        self.s, self.problem, self.codec = s, problem, problem.codec or "int8"
        self.q_heads = problem.kv_heads * problem.group

    def new_cache(self, batch: int = 1, **settings: Any) -> Any:
        heads, (head_dim, value_dim) = self.problem.kv_heads, self.problem.head
        settings = {"dtype": self.s.dtype, "value_dim": value_dim, "codec": self.codec, **settings}
        return self.s.be.create_cache(batch, heads, 2**20, head_dim, **settings)

    def tokens(self, count: int, batch: int = 1, size: int = 300) -> list[Any]:
        key, value = ((batch, self.problem.kv_heads, count, dim) for dim in self.problem.head)
        specs = SharedPart(key, self.codec, size, layout="swapped"), NearCodes(value, self.codec)
        return [self.s(spec) for spec in specs]

    def queries(self, count: int, batch: int = 1) -> Any:
        shape = batch, self.q_heads, count, self.problem.head[0]
        return self.s(Normal(shape, 0.5, layout="swapped"))

    def options(self, kind: str) -> Options:
        """Those that can tell a shift of all of a row's scores."""
        sinks = self.s(Normal((self.q_heads,), 20, dtype="float32"))
        each: Options = {"softcap": 30, "sinks": sinks, "return_lse": True}
        chosen = {name: x for name, x in each.items() if kind in (name, "all")}
        return {**self.problem.options, **chosen}


def _attended(problem: Problem, kind: str, op: str, s: Session) -> Any:
    model, (queries, keys) = _Model(s, problem), problem.lengths
    cache = model.new_cache(2)
    s.be.update_cache(cache, *model.tokens(keys, 2), lengths=[keys, keys // 3])
    options = model.options(kind)
    if op == "attention_mass":
        options.pop("return_lse", None)
    return getattr(s.be, op)(model.queries(queries, 2), cache, **options)


def _stepped(problem: Problem, kind: str, s: Session) -> Any:
    """Two layers with different shared parts, then a chunk of a prompt beside two decodes."""
    model, (chunk, prompt), results = _Model(s, problem), problem.lengths, []

    def step(caches: Any, counts: list[int]) -> None:
        with s.be.cache_step(caches, counts) as opened:
            for layer in range(2):
                operands = model.queries(sum(counts)), *model.tokens(sum(counts), 1, 300 >> layer)
                results.append(opened.attention(*operands, layer=layer, **model.options(kind)))

    root = model.new_cache(num_layers=2)
    step(root, [prompt])
    step([s.be.clone_cache(root) for _ in range(3)], [chunk, 1, 1])
    return results


def _through_every_op(problem: Problem, s: Session) -> Any:
    be, model = s.be, _Model(s, problem)
    cache, other = model.new_cache(2, codec=None), model.new_cache()
    be.update_cache(cache, *model.tokens(90, 2), lengths=[90, 9])
    getattr(be, f"quantize_cache_{model.codec}")(cache)
    clone = be.clone_cache(cache)
    be.update_cache(clone, *model.tokens(3, 2))
    be.evict_cache(clone, s.rng.random(clone.positions.shape), 50)
    results = [be.get_cache(cache), be.get_cache(clone)]
    with tempfile.TemporaryDirectory() as folder:
        for pool_of in (None, other, cache):
            be.save_cache(clone, f"{folder}/cache")
            loaded = be.load_cache(f"{folder}/cache", pool_of=pool_of)
            be.update_cache(loaded, *model.tokens(1, 2))
            results.append(be.get_cache(loaded))
    be.update_cache(other, *model.tokens(20))
    be.clear_cache(other)
    be.update_cache(other, *model.tokens(20, size=-200))
    return results, be.get_cache(other)


def _many_centers(problem: Problem, kind: str, s: Session) -> Any:
    """Two rows whose shared part changes again and again, in steps beside a row that has none.

    Evictions then leave runs of a few keys, and a window starts within a run.
    """
    be, model, (queries, keys) = s.be, _Model(s, problem), problem.lengths
    caches = [root := model.new_cache(), *(be.clone_cache(root) for _ in range(2))]
    for row, cache in enumerate(caches[:2]):
        for count, size in ((1, -300), (63, 200 + 64 * row), (keys, 300)):
            be.update_cache(cache, *model.tokens(count, size=size))
    shapes = ((1, problem.kv_heads, 70, dim) for dim in problem.head)
    be.update_cache(caches[2], *(s(NearCodes(shape, model.codec)) for shape in shapes))
    results = [be.get_cache(root)[0], be.attention_mass(model.queries(queries), root)]
    for options in ({}, {"window": (keys // 2, 0)}):
        with be.cache_step(caches, [queries, 1, 0]) as step:
            operands = model.queries(queries + 1), *model.tokens(queries + 1)
            results.append(step.attention(*operands, **(model.options(kind) | options)))
        be.evict_cache(root, s.rng.random(root.positions.shape), be.cache_length(root) * 2 // 3)
    return results, be.cache_attention(model.queries(queries), root, **model.options(kind))


def _apart_from_other_requests(codec: str, s: Session) -> None:
    be, results = s.be, []
    q, k, v = (s.rng.standard_normal((1, 2, count, 64)) for count in (1, 256, 256))
    loud = s.rng.standard_normal((1, 2, 16, 64))
    loud[..., 3] += 100
    for has_neighbour in (False, True):
        own = be.create_cache(1, 2, 256, 64, codec=codec)
        other = be.clone_cache(own)
        if has_neighbour:
            be.update_cache(other, s(Given(loud)), s(Given(loud)))
        be.update_cache(own, s(Given(k)), s(Given(v)))
        with tempfile.TemporaryDirectory() as folder:
            be.save_cache(own, path := Path(folder, "cache"))
            results.append((be.to_numpy(be.cache_attention(s(Given(q)), own)), path.read_bytes()))
    (alone, own_file), (beside, file) = results
    require(np.array_equal(alone, beside), "a clone's keys changed this cache's output")
    require(own_file == file, "a clone's keys changed this cache's saved file")


def _odd_first_token(problem: Problem, s: Session) -> Any:
    """The first key comes alone, and its large channels are the opposite of all later ones."""
    model = _Model(s, problem)
    cache = model.new_cache()
    for count, size in ((1, -300), (1, 300), (20, 300)):
        s.be.update_cache(cache, *model.tokens(count, size=size))
    return s.be.slice(s.be.get_cache(cache)[0], 2, 1)


def _as_accurate_as_without(codec: str, bounds: tuple[int, ...] | None, s: Session) -> None:
    """On normal keys, which are quantised later or else appended between `bounds`."""
    be, errors = s.be, []
    q, k, v = (s.rng.standard_normal((1, 2, count, 128)) for count in (16, 256, 256))
    for size in (0, 300):
        k[..., _slowest_channels(128)] += size
        cache = be.create_cache(1, 2, 256, 128, codec=codec if bounds else None)
        for start, stop in pairwise(bounds or (0, 256)):
            be.update_cache(cache, *(s(Given(x[:, :, start:stop])) for x in (k, v)))
        getattr(be, f"quantize_cache_{codec}")(cache)
        out, truth = be.to_numpy(be.cache_attention(s(Given(q)), cache)), Oracle().attention
        right = truth(q, k, v, causal=True)
        errors.append(np.linalg.norm(out - right) / np.linalg.norm(right))
    fault = f"the output is off by {errors[1]:.1%}, but by {errors[0]:.1%} without the shared part"
    require(errors[1] <= 2 * errors[0], fault)


def _cases() -> Iterator[Case]:
    def case(op: str, label: str, problem: Problem, program: Any) -> Case:
        return Case(op, f"{label}-{problem}", program, dtypes=(problem.dtype,))

    qwen_2 = Problem((128, 128), 7, (1, 1100), dtype="bfloat16", kv_heads=2, codec="int8")
    small = Problem((64, 64), 2, (1, 150), kv_heads=2, codec="fp8")
    for kind, problem in (
        ("plain", qwen_2),
        ("all", qwen_2),
        ("softcap", small),
        ("sinks", small._replace(masking="window", dtype="float16", codec="int8")),
        ("return_lse", small._replace(head=(192, 128))),
        ("all", qwen_2._replace(lengths=(19, 150), codec="fp8")),
        ("all", small._replace(head=(80, 80), lengths=(40, 150), codec="int8")),
    ):
        program = partial(_attended, problem, kind, "cache_attention")
        yield case("cache_attention", kind, problem, program)
    for kind, problem in (("all", qwen_2._replace(lengths=(5, 150))), ("softcap", small)):
        program = partial(_attended, problem, kind, "attention_mass")
        yield case("attention_mass", kind, problem, program)
    for kind, problem in (("all", qwen_2), ("all", small), ("plain", small)):
        problem = problem._replace(lengths=(20, 9))
        yield case("cache_attention", f"step-{kind}", problem, partial(_stepped, problem, kind))
    for kind, problem in (
        ("plain", qwen_2._replace(lengths=(1, 200))),
        ("all", small._replace(lengths=(20, 200))),
    ):
        yield case(
            "cache_attention", f"many-{kind}", problem, partial(_many_centers, problem, kind)
        )
    for problem in (qwen_2, small):
        yield case("update_cache", "every-op", problem, partial(_through_every_op, problem))
        yield case("update_cache", "odd-first-token", problem, partial(_odd_first_token, problem))
    for codec in ("fp8", "int8"):
        program = partial(_apart_from_other_requests, codec)
        yield Case("update_cache", f"apart-{codec}", program, dtypes=("float32",), asserts=True)
        for label, bounds in (("later", None), ("from-one-token", (0, 1, 2, 3, 256))):
            program = partial(_as_accurate_as_without, codec, bounds)
            yield Case(f"quantize_cache_{codec}", label, program, dtypes=("float32",), asserts=True)


def cases() -> Iterator[Case]:
    for case in _cases():
        yield case.but(label=f"shared-part-{case.label}", rule=_RULE)
