"""The gated delta rule for a few tokens, and the causal convolution.

Every number is `opaque`, and no address need be aligned, so only dtypes and tiles make variants.
`table` is a `sequence_table`, or null for a plain batch.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .tiles import revealed


class Strides(NamedTuple):
    """Along a tensor's axes, in elements. Each is `opaque`."""

    first: Any
    second: Any
    third: Any
    fourth: Any


@triton.jit
def _sequence(
    table: tl.tensor, n: tl.tensor, tokens: tl.tensor, has_table: tl.tensor, has_state: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    row, is_listed, zero = table + n * 5, revealed(has_table) != 0, n * 0
    return (
        tl.load(row, is_listed, n),
        tl.load(row + 1, is_listed, zero),
        tl.load(row + 2, is_listed, revealed(tokens)),
        tl.load(row + 3, is_listed, tl.where(revealed(has_state) != 0, n, zero - 1)),
        tl.load(row + 4, is_listed, n),
    )


@triton.jit
def _at(
    data: tl.tensor, by: Strides, a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor
) -> tl.tensor:
    outer = a * revealed(by.first) + b * revealed(by.second)
    return data + outer + c * revealed(by.third) + d * revealed(by.fourth)


@triton.jit
def _normalized(x: tl.tensor, normalize: tl.tensor) -> tl.tensor:
    return x / tl.where(revealed(normalize) != 0, tl.sqrt(tl.sum(x * x, 0) + 1e-6), 1.0)


@triton.jit(
    do_not_specialize_on_alignment=("q", "k", "v", "g", "beta", "state", "last", "out", "table")
)
def delta_rule(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, g: tl.tensor, beta: tl.tensor,
    state: tl.tensor, last: tl.tensor, out: tl.tensor,
    q_by: Strides, k_by: Strides, v_by: Strides, g_by: Strides, beta_by: Strides,
    state_by: Strides, last_by: Strides, out_by: Strides,
    table: tl.tensor, has_table: tl.tensor, has_state: tl.tensor, tokens: tl.tensor,
    heads: tl.tensor, group: tl.tensor, key_dim: tl.tensor, value_dim: tl.tensor,
    normalize: tl.tensor, scale: tl.tensor, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program keeps some columns of one head's state in registers. A gate on each head has a
    stride of 0 between channels.
    """
    program = tl.program_id(0).to(tl.int64)
    n, head = program // revealed(heads), program % revealed(heads)
    key_head = head // revealed(group)
    line, start, length, read, write = _sequence(table, n, tokens, has_table, has_state)
    row, column = tl.arange(0, KEYS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_row, is_column = row < revealed(key_dim), column < revealed(value_dim)
    inside = is_row[:, None] & is_column[None, :]
    first = _at(state, state_by, read, head, row[:, None], column[None, :])
    held = tl.load(first, inside & (read >= 0), 0.0)
    for token in range(start, start + length):
        query = tl.load(_at(q, q_by, line, key_head, token, row), is_row, 0.0).to(tl.float32)
        key = tl.load(_at(k, k_by, line, key_head, token, row), is_row, 0.0).to(tl.float32)
        value = tl.load(_at(v, v_by, line, head, token, column), is_column, 0.0).to(tl.float32)
        gates = tl.load(_at(g, g_by, line, head, token, row), is_row, 0.0).to(tl.float32)
        rate = tl.load(_at(beta, beta_by, line, head, token, 0)).to(tl.float32)
        query, key = _normalized(query, normalize) * scale, _normalized(key, normalize)
        held *= tl.exp(gates)[:, None]
        update = rate * (value - tl.sum(held * key[:, None], 0))
        held += key[:, None] * update[None, :]
        result = tl.sum(held * query[:, None], 0)
        tl.store(_at(out, out_by, line, head, token, column), result, is_column)
    final = _at(last, last_by, write, head, row[:, None], column[None, :])
    tl.store(final, held, inside & (write >= 0))


@triton.jit
def _places(
    tokens: tl.tensor,
    token_stride: tl.tensor,
    rows: tl.tensor,
    row_stride: tl.tensor,
    place: tl.tensor,
    held: tl.tensor,
    is_wanted: tl.tensor,
    has_rows: tl.tensor,
) -> tl.tensor:
    """A sequence's places are the `held` rows of its state, and then its tokens."""
    new = tl.load(tokens + (place - held) * token_stride, is_wanted & (place >= held), 0.0)
    old = tl.load(rows + place * row_stride, is_wanted & (place < held) & has_rows, 0.0)
    return tl.where(place < held, old.to(tl.float32).to(new.dtype), new).to(tl.float32)


@triton.jit(do_not_specialize_on_alignment=("x", "weight", "bias", "state", "last", "out", "table"))
def causal_conv(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    state: tl.tensor, last: tl.tensor, out: tl.tensor,
    x_by: Strides, weight_by: Strides, bias_by: Strides,
    state_by: Strides, last_by: Strides, out_by: Strides,
    table: tl.tensor, has_table: tl.tensor, has_state: tl.tensor, tokens: tl.tensor,
    tiles: tl.tensor, channels: tl.tensor, width: tl.tensor, has_bias: tl.tensor, silu: tl.tensor,
    TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """A program gives a tile of a sequence's outputs, and the same tile of its last state."""
    program, held = tl.program_id(0).to(tl.int64), revealed(width) - 1
    n, first = program // revealed(tiles), program % revealed(tiles) * TOKENS
    line, start, length, read, write = _sequence(table, n, tokens, has_table, has_state)
    if first < tl.maximum(length, held):
        index = first + tl.arange(0, TOKENS)[:, None]
        channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
        is_channel = channel < revealed(channels)
        new, new_by = _at(x, x_by, line, start, channel, 0), revealed(x_by.second)
        old, old_by = _at(state, state_by, read, 0, channel, 0), revealed(state_by.second)
        is_token, is_biased = is_channel & (index < length), is_channel & (revealed(has_bias) != 0)
        sums = tl.full([TOKENS, CHANNELS], 0, tl.float32)
        sums += tl.load(_at(bias, bias_by, channel, 0, 0, 0), is_biased, 0.0).to(tl.float32)
        for tap in range(held + 1):
            taps = tl.load(_at(weight, weight_by, channel, tap, 0, 0), is_channel, 0.0)
            seen = _places(new, new_by, old, old_by, index + tap, held, is_token, read >= 0)
            sums += seen * taps.to(tl.float32)
        sums = tl.where(revealed(silu) != 0, sums / (1 + tl.exp(-sums)), sums)
        tl.store(_at(out, out_by, line, start + index, channel, 0), sums, is_token)
        is_kept = is_channel & (index < held) & (write >= 0)
        kept = _places(new, new_by, old, old_by, index + length, held, is_kept, read >= 0)
        tl.store(_at(last, last_by, write, index, channel, 0), kept, is_kept)
