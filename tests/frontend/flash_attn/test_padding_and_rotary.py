"""`bert_padding` and `layers.rotary`, against loops and complex products."""

import pytest
import torch
from torch.testing import assert_close

import anyattn
from anyattn.flash_attn import bert_padding, flash_attn_varlen_qkvpacked_func
from anyattn.flash_attn.layers import rotary

ANGLES = torch.arange(12.0)[:, None] * 1e4 ** -(torch.arange(3) / 3)
TABLES = ANGLES.cos(), ANGLES.sin()


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_same_with_gradients(found, right, x):
    assert_close(found, right)
    assert_close(*(torch.autograd.grad(y, x, normal(*y.shape)) for y in (found, right)))


def test_a_padded_batch_goes_through_packed_attention_and_back():
    qkv, mask = normal(2, 4, 3, 2, 8).requires_grad_(), torch.tensor([[0, 1, 1, 1], [1, 0, 1, 0]])
    tokens, indices, bounds, longest, used = bert_padding.unpad_input(qkv, mask)
    assert (indices.tolist(), bounds.tolist(), used.tolist()) == (
        [1, 2, 3, 4, 6],
        [0, 3, 5],
        [3, 2],
    )
    assert longest == 3 and bounds.dtype == used.dtype == torch.int32
    out = flash_attn_varlen_qkvpacked_func(tokens, bounds, longest)
    right = torch.nn.functional.scaled_dot_product_attention(
        *qkv.permute(2, 0, 3, 1, 4), mask[:, None, None] > 0
    )
    right = right.transpose(1, 2) * mask[..., None, None]
    assert_same_with_gradients(bert_padding.pad_input(out, indices, 2, 4), right, qkv)


def test_unused_tokens_and_several_sequences_in_a_line():
    x = torch.arange(8).view(2, 4)
    mask, unused = torch.tensor([[[1, 1, 0, 0], [1, 0, 0, 0]], [[0, 0, 1, 0], [0, 0, 0, 0]]]) > 0
    found = [torch.as_tensor(y).tolist() for y in bert_padding.unpad_input(x, mask, unused)]
    assert found == [[0, 1, 2, 4], [0, 1, 2, 4], [0, 3, 4], 3, [2, 1]]
    lengths = torch.tensor([[1, 2, 0, 0], [2, 0, 0, 0]])
    found = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert [torch.as_tensor(y).tolist() for y in found[1:]] == [[0, 1, 2, 4, 5], [0, 1, 3, 5], 2]
    with pytest.raises(anyattn.ArgumentError, match="first two axes"):
        bert_padding.unpad_input(x, mask[:, :3])


def turned(x, positions, interleaved=False, factors=1.0):
    """x `[..., H, D]` with its first 6 entries rotated."""
    order = torch.arange(6) if interleaved else torch.tensor([0, 3, 1, 4, 2, 5])
    pairs = torch.complex(x[..., order[::2]], x[..., order[1::2]])
    turns = (factors * (1j * ANGLES).exp())[positions].unsqueeze(-2)
    return x.index_copy(-1, order, torch.view_as_real(pairs * turns).flatten(-2))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("offsets", [2, torch.tensor([7, 0], dtype=torch.int32)])
def test_a_batch_and_packed_sequences(interleaved, offsets):
    x, starts = normal(2, 5, 2, 8).requires_grad_(), torch.as_tensor(offsets).expand(2)
    positions = starts[:, None] + torch.arange(5)
    found = rotary.apply_rotary_emb(x, *TABLES, interleaved, seqlen_offsets=offsets)
    assert_same_with_gradients(found, turned(x, positions, interleaved), x)
    tables = [table[positions] for table in TABLES]
    assert_close(rotary.apply_rotary_emb_torch(x, *tables, interleaved), found)
    quarter = rotary.apply_rotary_emb_torch(x, torch.zeros(4), torch.ones(4), interleaved)
    assert_close(rotary.rotate_half(x, interleaved), quarter)

    tokens, bounds = x.flatten(0, 1), torch.tensor([0, 3, 10], dtype=torch.int32)
    positions = torch.cat([starts[0] + torch.arange(3), starts[1] + torch.arange(7)])
    found = rotary.apply_rotary_emb_func(tokens, *TABLES, interleaved, False, offsets, bounds, 7)
    assert_same_with_gradients(found, turned(tokens, positions, interleaved), x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    "source", [lambda x: x[0], lambda x: (x * 1).unbind()[0], lambda x: x[0] * 1]
)
def test_in_place_on_what_autograd_tracks(source, compiles):
    def turn(leaf):
        x = source(leaf)
        return rotary.apply_rotary_emb(x, *TABLES, inplace=True), x

    torch.compiler.reset()
    leaf, other = (normal(2, 2, 5, 2, 8).requires_grad_() for _ in range(2))
    run = torch.compile(turn, backend="aot_eager", fullgraph=True) if compiles else turn
    (found, x), right = run(leaf), turned(other[0], torch.arange(5))
    assert_close((found, x), (right, right))
    pairs = (found, leaf), (right, other)
    assert_close(*(torch.autograd.grad(y, x, normal(*y.shape)) for y, x in pairs))


def test_in_place_on_what_inference_mode_made():
    with torch.inference_mode():
        x = normal(2, 5, 2, 8).bfloat16()
    right = turned(x.float(), torch.arange(5)).bfloat16()
    assert rotary.apply_rotary_emb(x, *TABLES, inplace=True) is x
    assert_close(x, right)


@pytest.mark.parametrize("scale_base", [None, 16])
def test_the_module_turns_q_and_k_in_every_stacking(scale_base):
    layer, positions = rotary.RotaryEmbedding(6, scale_base=scale_base), torch.arange(7, 12)
    layer(normal(1, 2, 3, 1, 8))  # The tables must grow.
    powers = (torch.arange(12)[:, None] - 6) / scale_base if scale_base else 0
    factors = ((torch.arange(0, 6, 2) + 0.4 * 6) / (1.4 * 6)) ** powers
    qkv = normal(2, 5, 3, 2, 8).requires_grad_()
    q, k, v = qkv.unbind(2)
    q, k = turned(q, positions, factors=factors), turned(k, positions, factors=1 / factors)
    right = torch.stack([q, k, v], 2)
    joined = layer(qkv.flatten(2, 3) * 1, seqlen_offset=7, num_heads_q=2)
    assert_close(joined, right.flatten(2, 3))
    apart = layer(qkv[:, :, 0] * 1, qkv[:, :, 1:] * 1, torch.tensor([7, 7]), max_seqlen=12)
    assert_close(apart, (right[:, :, 0], right[:, :, 1:]))
    assert_same_with_gradients(layer(qkv * 1, seqlen_offset=7), right, qkv)
    assert not layer.state_dict()


def test_a_model_cast_to_bfloat16_keeps_its_angles_at_late_positions():
    x = normal(1, 1, 3, 1, 8).bfloat16()
    layers = rotary.RotaryEmbedding(8), rotary.RotaryEmbedding(8).bfloat16()
    assert torch.equal(*(layer(x.clone(), seqlen_offset=5000) for layer in layers))


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"seqlen_offsets": 8}, "position in cos holds 12"),
        ({"seqlen_offsets": torch.tensor([0, -1])}, "position in cos holds -1"),
        ({"seqlen_offsets": torch.tensor([0, 1, 2])}, "each of the 2 sequences"),
        ({"cos": torch.ones(12, 5), "sin": torch.ones(12, 5)}, "at most 4 columns"),
        ({"cu_seqlens": torch.tensor([0, 2])}, r"\[T, H, D\]"),
    ],
)
def test_a_refused_rotation_leaves_its_tensor(wrong, words):
    x = normal(2, 5, 2, 8)
    with pytest.raises(anyattn.AnyAttnError, match=words):
        rotary.apply_rotary_emb(x, **{"cos": TABLES[0], "sin": TABLES[1]} | wrong, inplace=True)
    assert torch.equal(x, normal(2, 5, 2, 8))
