"""flex_attention and create_block_mask against torch's own, and against a dense computation."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention as flex

import anyattn
import anyattn.torch as ours

B, H, L, S = 2, 4, 70, 150


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).requires_grad_()


def qkv(kv_heads=H, kv_batch=B):
    return normal(B, H, L, 16), *(normal(kv_batch, kv_heads, S, 16, seed=n) for n in (1, 2))


def dense(q, k, v, score_mod=None, mask=None):
    """The output, the lse and the largest scores. It runs the mod under torch's vmap."""
    k, v = (x.repeat_interleave(H // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / 4
    if score_mod:
        for axis in 4, 3, 2, 1:
            score_mod = torch.vmap(
                score_mod, (0, *(0 if n == axis else None for n in (1, 2, 3, 4)))
            )
        scores = score_mod(scores, *map(torch.arange, scores.shape)).float()
    scores = scores if mask is None else scores.masked_fill(~mask, -math.inf)
    return scores.softmax(-1).nan_to_num() @ v, scores.logsumexp(-1), scores.amax(-1)


def assert_same(got, wanted, leaves):
    torch.testing.assert_close(got, wanted, atol=2e-5, rtol=1e-4)
    seed = normal(*got.shape, seed=9).detach()
    pair = (torch.autograd.grad(x, leaves, seed, materialize_grads=True) for x in (got, wanted))
    torch.testing.assert_close(*pair, atol=1e-4, rtol=1e-3)


TABLE, GATES, SCALAR = normal(H, 33), normal(B, H, S), normal()
DOCUMENTS = torch.arange(S) // 40


def t5(score, b, h, i, j):
    far = (i - j).abs()
    coarse = 8 + (torch.log(far.float().clamp(min=1) / 7.9) / math.log(16.1) * 8).to(torch.long)
    return score + TABLE[h, torch.where(far < 8, far, torch.min(coarse, torch.full_like(far, 15)))]


SCORE_MODS = {
    "t5": t5,
    "alibi": lambda x, b, h, i, j: x + torch.exp2(-((h + 1) * 8.0 / H)) * (j - i),
    "softcap": lambda x, b, h, i, j: SCALAR * torch.tanh(x / SCALAR),
    "chained": lambda x, b, h, i, j: x + F.logsigmoid(GATES[b][h][j]) - GATES[b, h, i].exp() / 9,
    "gelu": lambda x, b, h, i, j: F.gelu(x) + F.gelu(x, approximate="tanh") + x.relu() + F.silu(x),
    "div": lambda x, b, h, i, j: (
        x
        + torch.div(i - j, 7, rounding_mode="trunc") % 3
        + torch.div(i - j, 5, rounding_mode="floor").fmod(2).to(x.dtype)
    ),
    "hiding": lambda x, b, h, i, j: torch.where(DOCUMENTS[i] == DOCUMENTS[j], x, -float("inf")),
    "made": lambda x, b, h, i, j: x * x.new_ones(()) + torch.tensor(0.5) * (i > j) - SCALAR.exp(),
}


@pytest.mark.parametrize("name", SCORE_MODS)
def test_score_mods_and_the_gradients_of_what_they_close_over(name):
    inputs, mod = qkv(2), SCORE_MODS[name]
    out = ours.flex_attention(*inputs, mod, enable_gqa=True, kernel_options={"BLOCK_M": 1})
    assert_same(out, dense(*inputs, mod)[0], [*inputs, TABLE, GATES, SCALAR])


def causal(b, h, i, j):
    return i + 60 >= j


MASK_MODS = {
    "causal": causal,
    "joined": flex.or_masks(
        flex.and_masks(causal, lambda b, h, i, j: DOCUMENTS[i] == DOCUMENTS[j]),
        lambda b, h, i, j: (j < 3 + b) * (h != 1),
    ),
    "empty rows": lambda b, h, i, j: torch.logical_and(i % 9 != 0, ~(j >= 100)),
}


@pytest.mark.parametrize("name", MASK_MODS)
@pytest.mark.parametrize("block", [32, (16, 64)])
def test_block_masks_are_torchs_and_hide_what_their_mods_do(name, block, monkeypatch):
    monkeypatch.setattr("anyattn.torch.flex._PAIRS_AT_ONCE", 2048)
    arguments = MASK_MODS[name], B, H, L, S, "cpu", block
    mask, theirs = ours.create_block_mask(*arguments), flex.create_block_mask(*arguments)
    for x, y in zip(mask.as_tuple(), theirs.as_tuple(), strict=True):
        assert (x.dtype == y.dtype and torch.equal(x, y)) if torch.is_tensor(x) else x == y
    inputs, shown = qkv(kv_batch=1), flex.create_mask(*arguments[:6])
    out, aux = ours.flex_attention(*inputs, t5, mask, return_aux=flex.AuxRequest(True, True))
    wanted, lse, largest = dense(*inputs, t5, shown)
    torch.testing.assert_close((out, *aux), (wanted, lse, largest), atol=2e-5, rtol=1e-4)
    assert aux.lse.requires_grad and not aux.max_scores.requires_grad
    if name != "empty rows":  # There the dense gradients are NaN.
        assert_same(out + aux.lse[..., None], wanted + lse[..., None], [*inputs, TABLE])


def test_the_lists_count_and_full_blocks_skip_the_mod():
    def lists(counts, indices):
        return torch.tensor([[counts]], dtype=torch.int32), torch.tensor(
            [[indices]], dtype=torch.int32
        )

    partial, full = lists([2, 0], [[2, 0, 1], [1, 1, 1]]), lists([0, 1], [[1, 2, 0], [2, 0, 0]])
    mask = flex.BlockMask.from_kv_blocks(*partial, *full, 64, lambda b, h, i, j: j % 2 == 0, (L, S))
    mask.kv_indices[0, 0, 0, 2] = -77
    shown = torch.zeros(L, S, dtype=torch.bool)
    shown[:64, :64:2] = shown[:64, 128::2] = shown[64:, 128:] = True
    inputs = qkv()
    assert_same(
        ours.flex_attention(*inputs, block_mask=mask), dense(*inputs, None, shown)[0], inputs
    )


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_it_compiles_into_one_graph(backend):
    inputs, mask = qkv(), ours.create_block_mask(MASK_MODS["joined"], B, H, L, S, "cpu", 32)

    def attend(q, k, v):
        return ours.flex_attention(q * 2, k, v, t5, mask)

    compiled = torch.compile(attend, backend=backend, fullgraph=True)
    assert_same(compiled(*inputs), attend(*inputs), [*inputs, TABLE])


def test_a_new_number_in_the_closure_is_seen_and_the_backward_pass_keeps_the_old():
    inputs, state = qkv(), {"slope": 0.1}

    def tilted(score, b, h, i, j):
        return score * state["slope"] + j / 99

    for attend in ours.flex_attention, torch.compile(ours.flex_attention, backend="aot_eager"):
        for state["slope"] in 0.1, 0.7, 1.3:
            out, wanted = attend(*inputs, tilted), dense(*inputs, tilted)[0]
            state["slope"] = 5
            assert_same(out, wanted, inputs)


def test_attention_takes_mod_arrays_in_both_modes():
    def mod(score, b, h, i, j, table):
        return score + table[h, anyattn.mods.clamp(i - j, -2, 2)]

    def attend(q, k, v, table):
        return ours.attention(q, k, v, score_mod=mod, mod_arrays=(table,), causal=True)

    inputs = [x.detach().double().requires_grad_() for x in (*normal(3, 1, 2, 5, 3), normal(2, 5))]
    assert torch.autograd.gradcheck(attend, inputs, check_forward_ad=True)
    (gradient,) = torch.autograd.grad(attend(*inputs).sum(), inputs[0], create_graph=True)
    with pytest.raises(anyattn.ArgumentError, match="second derivative"):
        gradient.sum().backward()


@pytest.mark.parametrize(
    ("mod", "error", "word"),
    [
        (lambda x, b, h, i, j: torch.sin(x), anyattn.ArgumentTypeError, "sin"),
        (lambda x, b, h, i, j: x + TABLE[h].sum(), anyattn.ArgumentTypeError, "sum"),
        (lambda x, b, h, i, j: x if i > j else 0, anyattn.ArgumentTypeError, "where"),
        (lambda x, b, h, i, j: x + TABLE[h, j], anyattn.OutOfRangeError, "j = 33"),
    ],
)
def test_a_bad_mod_is_refused_by_name(mod, error, word):
    with pytest.raises(error, match=word):
        ours.flex_attention(*qkv(), mod)


def test_what_torch_refuses_is_refused():
    with pytest.raises(ValueError, match="enable_gqa"):
        ours.flex_attention(*qkv(2))
    with pytest.raises(ValueError, match="made for 70 queries and 151"):
        ours.flex_attention(
            *qkv(), block_mask=ours.create_block_mask(causal, 1, 1, L, S + 1, "cpu")
        )


def test_merged_parts_and_the_mass_equal_those_of_the_whole():
    q, k, v = inputs = qkv()
    parts = [
        ours.attention(q, k[:, :, part], v[:, :, part], causal=True, q_offset=at, return_lse=True)
        for part, at in ((slice(40), 0), (slice(40, None), -40))
    ]
    out, lse = ours.merge_attention(*parts[0], *parts[1])
    wanted, wanted_lse, _ = dense(*inputs, None, torch.ones(L, S, dtype=torch.bool).tril())
    assert_same(out + lse[..., None], wanted + wanted_lse[..., None], inputs)
    weights = dense(q, k, torch.eye(S).expand(B, H, S, S), t5)[0]
    mass = ours.attention_mass(q, k, score_mod=t5, q_offset=0)
    torch.testing.assert_close(mass, weights.sum(2).detach())
