"""What a server asks for: sequences of unlike lengths in one call, and decode from its pages."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ..backend_api import Backend
from .peers import Prepared
from .timing import Measurement, Setup, race
from .workloads import Answer, Host, Workload

PAGE_SIZES = 16, 256


class _Way(NamedTuple):
    """Some calls of attention, and what turns their results into each sequence's output."""

    attend: Callable[[], list[Any]]
    by_sequence: Callable[[list[Any]], list[Host]]


class _Requests:
    """Causal sequences, and the ways to attend over them. Laying out the inputs is never timed."""

    def __init__(self, be: Backend[Any], work: Workload) -> None:
        self.be = be
        lengths = work.lengths or ((work.queries, work.keys),) * work.batch
        self.queries, self.keys = (np.array(x) for x in zip(*lengths, strict=True))
        self.q_bounds, self.k_bounds = np.cumsum([(0, 0), *lengths], 0).T
        whole = work._replace(batch=1, queries=self.q_bounds[-1], keys=self.k_bounds[-1])
        self.joined = q, k, v = whole.inputs()
        self.q_spans = [slice(*span) for span in pairwise(self.q_bounds)]
        self.k_spans = [slice(*span) for span in pairwise(self.k_bounds)]
        self.apart = [
            (q[:, :, queries], k[:, :, keys], v[:, :, keys])
            for queries, keys in zip(self.q_spans, self.k_spans, strict=True)
        ]

    def packed(self) -> _Way:
        return self._joined(cu_seqlens_q=self.q_bounds, cu_seqlens_k=self.k_bounds, causal=True)

    def masking(self) -> _Way:
        mask = np.zeros((self.q_bounds[-1], self.k_bounds[-1]), bool)
        for queries, keys in zip(self.q_spans, self.k_spans, strict=True):
            rows, columns = mask[queries, keys].shape
            mask[queries, keys] = np.tri(rows, columns, columns - rows, bool)
        return self._joined(mask=self.be.asarray(mask))

    def looping(self) -> _Way:
        be = self.be
        calls = [[be.asarray(x.copy()) for x in inputs] for inputs in self.apart]
        return _Way(
            lambda: [be.attention(*inputs, causal=True) for inputs in calls],
            lambda outs: [be.to_numpy(out) for out in outs],
        )

    def padding(self) -> _Way:
        be = self.be
        q, k, v = (be.asarray(_padded(parts)) for parts in zip(*self.apart, strict=True))
        lengths: dict[str, Any] = {"q_lengths": self.queries, "kv_lengths": self.keys}
        return _Way(
            lambda: [be.attention(q, k, v, causal=True, **lengths)],
            lambda outs: [
                line[None, :, :count]
                for line, count in zip(be.to_numpy(outs[0]), self.queries, strict=True)
            ],
        )

    def _joined(self, **options: Any) -> _Way:
        be = self.be
        q, k, v = map(be.asarray, self.joined)
        return _Way(
            lambda: [be.attention(q, k, v, **options)],
            lambda outs: np.split(be.to_numpy(outs[0]), self.q_bounds[1:-1], 2),
        )


def _padded(parts: tuple[Host, ...]) -> Host:
    _, heads, _, dim = parts[0].shape
    batch = np.zeros((len(parts), heads, max(x.shape[2] for x in parts), dim), parts[0].dtype)
    for line, part in zip(batch, parts, strict=True):
        line[:, : part.shape[2]] = part[0]
    return batch


def packed(bench: Setup, work: Workload) -> Measurement:
    be, requests = bench.backend, _Requests(bench.backend, work)
    ways = {
        "packed": requests.packed(),
        "looping": requests.looping(),
        "padding": requests.padding(),
        "masking": requests.masking(),
    }
    sampled = np.unique(np.linspace(0, len(requests.apart) - 1, 4).astype(int))
    answers = {n: Answer(*requests.apart[n], causal=True) for n in sampled}
    for name, way in ways.items():
        outputs = way.by_sequence(way.attend())
        for n, answer in answers.items():
            answer.check("anyattn" if name == "packed" else name, outputs[n])
    seconds = race({name: _waited(be, way.attend) for name, way in ways.items()}, bench.rounds)
    ours, *others = seconds.values()
    return Measurement(seconds, {"speed": min(others) / ours})


def _waited(be: Backend[Any], attend: Callable[[], list[Any]]) -> Prepared:
    return lambda: be.synchronize(attend()[-1])


def _in_pages(x: Host, table: Host, size: int, heads_first: bool) -> Host:
    """x `[B, H, S, D]` as `[pages, H, size, D]`, or else with the heads of each token together."""
    batch, heads, keys, dim = x.shape
    shape = (heads, size) if heads_first else (size, heads)
    pool = np.zeros((table.size, *shape, dim), x.dtype)
    by_token = pool.swapaxes(1, 2) if heads_first else pool
    page, slot = np.divmod(np.arange(keys), size)
    for line in range(batch):
        by_token[table[line, page], slot] = x[line].swapaxes(0, 1)
    return pool


def block_table(bench: Setup, work: Workload) -> Measurement:
    """The pages are shuffled. HSD is `[pages, H, size, D]`, and SHD is `[pages, size, H, D]`."""
    be, inputs = bench.backend, work.inputs()
    q, answer = be.asarray(inputs[0]), Answer(*inputs, causal=True)

    def checked(k: Any, v: Any, **options: Any) -> Prepared:
        answer.check("anyattn", be.to_numpy(be.attention(q, k, v, causal=True, **options)))
        return lambda: be.synchronize(be.attention(q, k, v, causal=True, **options))

    contenders = {"contiguous": checked(*map(be.asarray, inputs[1:]))}
    for size in PAGE_SIZES:
        count = work.batch * -(-work.keys // size)
        table = np.random.default_rng(0).permutation(count).reshape(work.batch, -1)
        options = {
            "block_table": table.astype(np.int32),
            "kv_lengths": np.full(work.batch, work.keys),
        }
        for layout in ("HSD", "SHD"):
            pools = [be.asarray(_in_pages(x, table, size, layout == "HSD")) for x in inputs[1:]]
            if layout == "SHD":
                pools = [be.transpose(x, 1, 2) for x in pools]
            contenders[f"{size} {layout}"] = checked(*pools, **options)
    seconds = race(contenders, bench.rounds)
    contiguous, *paged = seconds.values()
    return Measurement(seconds, {"least speed": contiguous / max(paged)})
