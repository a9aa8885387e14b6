"""Paged and quantised attention at real models' sizes, on pages that lie out of order."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from math import nan
from typing import Any

from ..case import Case
from ..inputs import NearCodes, Normal, Session
from ..oracle import Oracle
from .model_sizes import GROUPS, MASKINGS, Problem, crossed, tiered

_PAGE = 64
_CODECS = None, "int8", "fp8"


def _ballast(s: Session, cache: Any, problem: Problem, tokens: int) -> Any:
    """A clone that holds pages of the cache's pool, and leaves NaN in them once it is cleared."""
    clone = s.be.clone_cache(cache)
    if not isinstance(s.be, Oracle):  # It has no pool.
        shapes = ((len(cache.lengths), problem.kv_heads, tokens, dim) for dim in problem.head)
        s.be.update_cache(clone, *(s.be.full(shape, nan, s.dtype) for shape in shapes))
    return clone


def _attend(problem: Problem, shares: tuple[float, ...], parts: int, s: Session) -> Any:
    """Each row holds its share of the keys, appended in parts that land in ever lower pages."""
    be, (queries, keys), (head_dim, value_dim) = s.be, problem.lengths, problem.head
    batch, heads = len(shares), problem.kv_heads
    cache = be.create_cache(batch, heads, keys, head_dim, dtype=s.dtype, value_dim=value_dim)
    if problem.codec:
        getattr(be, f"quantize_cache_{problem.codec}")(cache)
    ballast = [
        _ballast(s, cache, problem, max(_PAGE, keys // parts // batch)) for _ in range(parts)
    ]
    for start, stop in pairwise(keys * part // parts for part in range(parts + 1)):
        shapes = [(batch, heads, stop - start, dim) for dim in problem.head]
        specs = (NearCodes(x, problem.codec) if problem.codec else Normal(x) for x in shapes)
        lengths = [int((stop - start) * share) for share in shares]
        be.update_cache(cache, *map(s, specs), lengths=lengths)
        be.clear_cache(ballast.pop())
    q = s(Normal((batch, heads * problem.group, queries, head_dim), 2, layout="swapped"))
    return be.cache_attention(q, cache, return_lse=problem.lse, **problem.options)


def _case(kind: str, problem: Problem, shares: tuple[float, ...] = (1,), parts: int = 3) -> Case:
    program = partial(_attend, problem, shares, parts)
    return Case("cache_attention", f"model-{kind}-{problem}", program)


def _decode() -> Iterator[Case]:
    factors: dict[str, Any] = {
        "group": GROUPS,
        "codec": _CODECS,
        "masking": MASKINGS[:2],
        "lse": (False, True),
    }
    short = factors | {"lengths": [(1, 256), (1, 199), (2, 150)], "group": (4, 5, 6)}
    yield from tiered(crossed(short, kv_heads=2), "quick", partial(_case, "decode"))
    long = crossed({"lengths": [(1, 2048), (1, 1301), (4, 700)], **factors})
    yield from tiered(long, "full", partial(_case, "long-decode", shares=(0.3, 1), parts=5))

    llama_3 = Problem((128, 128), 4, (1, 150), kv_heads=8)
    models = [
        llama_3,
        llama_3._replace(dtype="bfloat16"),
        llama_3._replace(dtype="bfloat16", codec="fp8"),
        llama_3._replace(dtype="float16", codec="int8"),
    ]
    yield from tiered(models, "quick", partial(_case, "llama-3"))


def _many_pages() -> Iterator[Case]:
    """Enough that keys are split, and that neither a page's number nor their count fits a byte."""
    scattered = partial(_case, "scattered", parts=7)
    long = [
        Problem((64, 64), 4, (1, 300 * _PAGE + 9)),
        Problem((64, 64), 2, (1, 260 * _PAGE), "window", codec="int8"),
    ]
    yield from tiered(long, "quick", scattered)
    ragged = [
        Problem((128, 128), 4, (1, 1100), dtype="bfloat16", codec="fp8"),
        Problem((64, 64), 7, (1, 1100), "window", codec="int8", lse=True),
    ]
    yield from tiered(ragged, "quick", partial(scattered, shares=(0.2, 1)))
    longest = [
        Problem((128, 128), 4, (1, 400 * _PAGE), dtype="bfloat16", codec="int8"),
        Problem((128, 128), 8, (1, 300 * _PAGE - 1), "window", "float16", codec="fp8"),
        Problem((64, 64), 2, (20, 300 * _PAGE + 9), "window", "bfloat16", lse=True),
    ]
    yield from tiered(longest, "full", scattered)


def _prefill() -> Iterator[Case]:
    """A chunk of a prompt, after those that the cache holds already."""
    models = [
        Problem((64, 64), 7, (19, 150), "window", codec="int8"),
        Problem((80, 80), 1, (70, 199), dtype="float16"),
        Problem((96, 96), 3, (17, 150), "window", "bfloat16", lse=True),
        Problem((128, 128), 4, (32, 256), dtype="bfloat16", codec="fp8"),
        Problem((128, 128), 2, (70, 150), kv_heads=2),
        Problem((192, 128), 1, (40, 150), dtype="bfloat16"),
        Problem((256, 256), 2, (17, 150), "window", "float16"),
    ]
    yield from tiered(models, "quick", partial(_case, "prefill"))
    factors: dict[str, Any] = {
        "group": (1, 4, 7),
        "lengths": [(64, 256), (45, 333)],
        "codec": _CODECS,
        "masking": MASKINGS[:2],
    }
    yield from tiered(crossed(factors), "full", partial(_case, "long-prefill"))


def cases() -> Iterator[Case]:
    for group in (_decode, _many_pages, _prefill):
        yield from group()
