"""Attention over pages that the caller owns, of any size and layout."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..case import Case, call
from ..inputs import Input, Normal, Seed
from .model_sizes import KERNEL_DTYPES

_RULE = "Key j is slot j % page_size of page table[j // page_size], and nothing else is read."
_JUNK = -1, 2**31 - 1, 0
"""What a table may hold past a sequence's last page."""


class Paged(NamedTuple):
    """Sequences in shuffled pages. `queries` is one count, or each one's if q is packed."""

    keys: Sequence[int]
    page_size: int
    queries: int | Sequence[int] = 1
    q_heads: int = 4
    kv_heads: int = 2
    head: tuple[int, int] = (16, 16)
    layout: str = "swapped"  # As FlashAttention and vLLM keep them, [pages, page_size, H, D].

    @property
    def counts(self) -> list[int]:
        return [-(-keys // self.page_size) for keys in self.keys]

    def table(self) -> NDArray[np.int64]:
        """Page 0 belongs to no sequence."""
        pages = iter(np.random.default_rng(0).permutation(sum(self.counts)) + 1)
        table = np.resize(_JUNK, (len(self.keys), max(self.counts, default=0) + 1))
        for line, count in zip(table, self.counts, strict=True):
            line[:count] = [next(pages) for _ in range(count)]
        return table

    def case(self, label: str, op: str = "attention", **options: Any) -> Case:
        if isinstance(self.queries, int):
            q_shape = len(self.keys), self.q_heads, self.queries, self.head[0]
        else:
            q_shape = 1, self.q_heads, sum(self.queries) + 2, self.head[0]
            options["cu_seqlens_q"] = [0, *accumulate(self.queries)]
        pools = [PagePool(self, dim, layout=self.layout) for dim in self.head]
        arrays = Normal(q_shape, layout="swapped"), *pools[: 1 if op == "attention_mass" else 2]
        options |= {"block_table": self.table(), "kv_lengths": list(self.keys)}
        case = call(op, f"table-{label}", *arrays, **options)
        return case.but(rule=_RULE)


@dataclass(frozen=True)
class PagePool(Input):
    """Gaussian noise in the slots that hold a key, and NaN in all others."""

    paged: Paged
    dim: int

    def values(self, seed: Seed, dtype: str) -> Any:
        paged, size = self.paged, self.paged.page_size
        is_held = np.zeros((sum(paged.counts) + 1, size), bool)
        for line, keys in zip(paged.table(), paged.keys, strict=True):
            is_held[line[np.arange(keys) // size], np.arange(keys) % size] = True
        noise = Normal((len(is_held), paged.kv_heads, size, self.dim)).values(seed, dtype)
        return np.where(is_held[:, None, :, None], noise, np.nan)


def _sizes_and_layouts() -> Iterator[Case]:
    keys = 150, 0, 64, 17
    sizes = (5, "packed"), (48, "transposed"), (64, "swapped"), (100, "reversed")
    for index, (size, layout) in enumerate(sizes):
        dtypes = "float32", KERNEL_DTYPES[2 - index % 2]
        for kind, queries in (("decode", 1), ("prefill", 20), ("mixed", (1, 2, 40, 0))):
            paged = Paged(keys, size, queries, layout=layout)
            case = paged.case(f"{kind}-{size}-{layout}", causal=True, return_lse=index % 2 == 0)
            yield case.but(dtypes=dtypes)
    llama = Paged((5000, 900), 16, 1, 32, 8, (128, 128))
    yield llama.case("llama-3", causal=True).but(dtypes=("float32", "bfloat16"), tier="full")


def _special_tables() -> Iterator[Case]:
    yield Paged((0, 0), 16).case("no-keys", return_lse=True)
    yield Paged((150, 3, 70), 16, 9).case("variant", "grouped_query_attention", num_kv_groups=2)
    # Two sequences that share their first page, as after a common prompt.
    x, q = Normal((3, 2, 8, 16)), Normal((2, 4, 1, 16))
    shared = {"block_table": [[2, 0], [2, 1]], "kv_lengths": [16, 11]}
    yield call("attention", "table-shared", q, x, x, **shared).but(rule=_RULE)


def _refusals() -> Iterator[Case]:
    q, x = Normal((1, 2, 1, 8)), Normal((3, 2, 4, 8))
    good = {"block_table": [[2, 0]], "kv_lengths": [5]}
    wrong: dict[str, tuple[dict[str, Any], type[Exception], str]] = {
        "past-the-pool": ({"block_table": [[2, 3]]}, IndexError, "block_table"),
        "negative": ({"block_table": [[-1, 0]]}, IndexError, "block_table"),
        "beyond-int32": ({"block_table": [[2**32, 0]]}, IndexError, "block_table"),
        "floats": ({"block_table": [[2.0, 0.0]]}, TypeError, "block_table"),
        "flat": ({"block_table": [2, 0]}, ValueError, "block_table"),
        "other-count": ({"block_table": [[2, 0], [1, 0]]}, ValueError, "block_table"),
        "too-short": ({"kv_lengths": [9]}, ValueError, "kv_lengths"),
        "no-lengths": ({"kv_lengths": None}, ValueError, "kv_lengths"),
        "cu_seqlens_k": ({"cu_seqlens_k": [0, 1]}, ValueError, "cu_seqlens_k"),
    }
    for label, (options, error, word) in wrong.items():
        yield call("attention", f"table-{label}", q, x, x, **good | options).refused(error, word)
    fewer = Normal((2, 2, 4, 8))
    yield call("attention", "table-fewer-v", q, x, fewer, **good).refused(ValueError, "v has shape")
    yield call("attention_jvp", "table", q, x, x, q, x, x, **good).refused(TypeError, "block_table")


def cases() -> Iterator[Case]:
    for group in (_sizes_and_layouts, _special_tables):
        yield from group()
    yield from _refusals()
