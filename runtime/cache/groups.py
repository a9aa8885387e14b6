"""Cuts a batch into groups of sequences, each of which is one padded call.

That is needed where a step has a mask or a bias, which no kernel takes beside packed queries. It is
also done where one long sequence would pad the tables of many short ones.
"""

from itertools import pairwise
from typing import Any

from ...backend_api.calls import AttentionCall
from ...backend_api.primitives import AllPrimitives
from ...fallback.attention.parts import options_within
from ...fallback.expr import Expr, concat

_ENTRIES_WORTH_CUTTING = 2**18
_MOST_PADDING = 4
"""How many times its sequences' own entries a table may be."""


def _is_compact(count: int, widest: int, total: int) -> bool:
    return count * widest <= max(_ENTRIES_WORTH_CUTTING, _MOST_PADDING * total)


def groups_of(call: AttentionCall, widths: list[int]) -> list[range] | None:
    """`widths` has the entries that each sequence needs in a table. None means: leave it whole."""
    bounds = call.cu_seqlens_q
    has_mask = bounds is not None and (call.mask is not None or call.bias is not None)
    if not has_mask and _is_compact(len(widths), max(widths, default=0), sum(widths)):
        return None
    counts = [1] * len(widths) if bounds is None else (bounds[1:] - bounds[:-1]).tolist()
    starts, widest, total = [0], 0, 0
    for index, width in enumerate(widths):
        widest, total = max(widest, width), total + width
        first = starts[-1]
        if counts[index] != counts[first] or not _is_compact(index + 1 - first, widest, total):
            starts.append(index)
            widest = total = width
    return [range(*x) for x in pairwise([*starts, len(widths)]) if counts[x[0]]]


def _unpacked(x: Expr, sequences: int) -> Any:
    """`[1, H, T, D]` as `[sequences, H, T / sequences, D]`."""
    _, heads, tokens, dim = x.shape
    return x.reshape(heads, sequences, tokens // sequences, dim).swap(0, 1).data


def call_of_group(p: AllPrimitives, call: AttentionCall, group: range, keys: int) -> AttentionCall:
    """`call` isn't placed yet. `keys` is the length of the group's longest sequence."""
    own, q = options_within(p, call, range(keys), group), Expr(p, call.q)
    for name in ("q_offset", "q_lengths", "kv_lengths"):
        if (integers := getattr(call, name)) is not None:
            own[name] = integers[group.start : group.stop]
    sizes = call.sizes._replace(batch=len(group), keys=keys)
    if (bounds := call.cu_seqlens_q) is None:
        return call._replace(q=q.slice(0, group).data, sizes=sizes, **own)
    tokens = range(bounds[group.start], bounds[group.stop])
    for name in own.keys() & {"mask", "bias", "extra_bias", "key_indices"}:
        if p.shape(own[name])[2] > 1:
            own[name] = _unpacked(q.wrap(own[name]), len(group))
    if "key_range" in own:
        own["key_range"] = own["key_range"].reshape(2, len(group), -1)
    sizes = sizes._replace(queries=len(tokens) // len(group))
    return call._replace(
        q=_unpacked(q.slice(2, tokens), len(group)), sizes=sizes, cu_seqlens_q=None, **own
    )


def joined_results(p: AllPrimitives, call: AttentionCall, results: list[Any]) -> tuple[Any, Any]:
    """The output and lse of `call`, from those of its groups."""

    def packed(x: Expr) -> Expr:
        sequences, heads, queries, *rest = x.shape
        return x.swap(0, 1).reshape(1, heads, sequences * queries, *rest)

    def joined(side: int) -> Any:
        parts = [Expr(p, result[side]) for result in results]
        if call.cu_seqlens_q is None:
            return concat(parts, 0).data
        return concat([*map(packed, parts)], 2).data

    return joined(0), joined(1) if call.return_lse else None
