"""Masks that travel as ranges, against transformers' dense ones."""

import copy
from unittest import mock

import pytest
import torch
from shrunk_architectures import build, small_config
from small_models import DECODERS, DOCUMENTS, MASKS, TOKENS, close, pair
from transformers import AttentionMaskInterface
from transformers import masking_utils as theirs

from anyattn.transformers import PagedCache
from anyattn.transformers.range_mask import RangeMask
from anyattn.transformers.ranges import Ranges

CAUSAL, WINDOW = theirs.causal_mask_function, theirs.sliding_window_causal_mask_function(4)
CHUNKS = theirs.chunked_causal_mask_function(5, torch.tensor([0, 3, 9]))
IMAGES = torch.tensor([[-1, -1, 0, 0, 0, -1, 1, 1, 2, 2, 2, -1, -1, -1]] * 3)
HOLES = MASKS["left"] * (torch.arange(14) != 10) * torch.tensor([[1], [1], [0]])
PADDINGS = {"absent": None, "holes": HOLES, "both": MASKS["left"] * MASKS["right"]} | MASKS


def packed(function, positions=DOCUMENTS):
    documents = theirs.packed_sequence_mask_function(theirs.find_packed_sequence_indices(DOCUMENTS))
    remapped = theirs.remap_positions_for_packed_sequence(function, positions)
    return theirs.and_masks(remapped, documents)


RUNS = {
    "causal": CAUSAL,
    "window": WINDOW,
    "chunks": CHUNKS,
    "bidirectional": theirs.bidirectional_mask_function,
    "two-sided window": theirs.sliding_window_bidirectional_mask_function(3),
    "images": theirs.or_masks(WINDOW, theirs.blockwise_overlay(IMAGES)),
    "documents": packed(CAUSAL),
    "documents in a window": packed(WINDOW),
    "documents in chunks": packed(CHUNKS),
    "bidirectional documents": packed(theirs.bidirectional_mask_function),
}
OTHERS = {
    "a function of the user's": theirs.and_masks(CAUSAL, lambda b, h, q, k: (q - k) % 2 == 0),
    "a document in two parts": theirs.packed_sequence_mask_function(IMAGES),
    "an image in two parts": theirs.or_masks(CAUSAL, theirs.blockwise_overlay(DOCUMENTS)),
    "shuffled positions": packed(CAUSAL, DOCUMENTS * 5 % 7),
    "an empty window": theirs.sliding_window_causal_mask_function(0),
}


def both_masks(function, padding=None, queries=14, keys=14, q_offset=0, kv_offset=0):
    options = {
        "batch_size": 3, "q_length": queries, "kv_length": keys, "q_offset": q_offset,
        "kv_offset": kv_offset, "mask_function": function, "allow_is_causal_skip": False,
        "attention_mask": None if padding is None else padding.bool(),
    }  # fmt: skip
    ours = AttentionMaskInterface()["anyattn"](config=pair("llama")[0].config, **options)
    return ours, theirs.sdpa_mask(**options)


@pytest.fixture
def no_dense_mask():
    def last_row_only(ranges, first_query=0):
        assert first_query == -1, "a dense mask was made"
        return dense(ranges, first_query)

    dense = Ranges.dense
    with mock.patch.object(Ranges, "dense", last_row_only):
        yield


@pytest.mark.parametrize("kind", RUNS)
def test_the_ranges_are_transformers_mask(kind):
    for padding in PADDINGS.values():
        # A whole prompt, its last part, a window's keys, and a static cache's spare slots.
        for sizes in (14, 14), (5, 14, 9), (5, 8, 9, 6), (4, 14, torch.tensor(3)):
            ours, right = both_masks(RUNS[kind], padding, *sizes)
            assert ours.ranges is not None and ours.shape == right.shape
            assert (ours.ranges.is_real is not None) == (padding is HOLES) or sizes[1] == 8
            assert torch.equal(ours, right)


def test_cross_attention_has_ranges_with_more_queries_than_keys():
    ours, right = both_masks(theirs.bidirectional_mask_function, MASKS["right"], queries=40)
    assert ours.ranges is not None and torch.equal(ours, right)


@pytest.mark.parametrize("kind", OTHERS)
def test_any_other_mask_is_dense(kind):
    ours, right = both_masks(OTHERS[kind], MASKS["left"])
    assert type(ours) is torch.Tensor and torch.equal(ours, right)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_model_may_edit_its_mask_through_a_view(mode):
    def hide_a_key(layer, args, kwargs):
        kwargs["attention_mask"][..., 12].zero_()

    ours, eager = pair("llama")
    with mode(), ours.model.layers[0].register_forward_pre_hook(hide_a_key, with_kwargs=True):
        logits = ours(TOKENS, attention_mask=MASKS["left"]).logits
    real = MASKS["left"].bool() & (torch.arange(14) != 12)
    close(logits[real], eager(TOKENS, attention_mask=real).logits[real])


def test_a_mask_can_be_printed_and_converted():
    ours, right = both_masks(WINDOW)
    assert ours.tolist() == right.tolist() and (ours.numpy() == right.numpy()).all()
    assert "True" in repr(ours) and torch.equal(copy.deepcopy(ours), right)


@pytest.mark.parametrize("padding", ["left", "right", "holes"])
@pytest.mark.parametrize("name", [*DECODERS, "bert"])
@torch.no_grad()
def test_padding_and_windows_need_no_dense_mask(name, padding, no_dense_mask):
    (ours, eager), mask = pair(name), PADDINGS[padding]
    right = eager(TOKENS, attention_mask=mask).logits[mask.bool()]
    close(ours(TOKENS, attention_mask=mask).logits[mask.bool()], right)
    if name != "bert":
        cache = PagedCache(ours)
        parts = [
            ours(TOKENS[:, start:stop], attention_mask=mask[:, :stop], cache=cache).logits
            for start, stop in ((0, 8), (8, 11), (11, 14))
        ]
        close(torch.cat(parts, 1)[mask.bool()], right)


@pytest.mark.parametrize("name", DECODERS)
def test_packed_documents_need_no_dense_mask(name, no_dense_mask):
    results = []
    for model in pair(name):
        logits = model(TOKENS, position_ids=DOCUMENTS, use_cache=False).logits
        results.append((logits, torch.autograd.grad(logits.sin().mean(), [*model.parameters()])))
    close(*results)
    close(results[0][0][0, 6:], pair(name)[1](TOKENS[:1, 6:]).logits[0])


def test_a_long_mask_takes_linear_memory():
    ours = AttentionMaskInterface()["anyattn"](
        config=pair("llama")[0].config, batch_size=1, q_length=2**17, kv_length=2**17,
        mask_function=WINDOW, local_size=4,
    )  # fmt: skip
    assert isinstance(ours, RangeMask) and ours.ranges.starts[0, -1] == 2**17 - 4


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@torch.no_grad()
def test_a_compiled_layer_takes_the_mask(backend):
    config, mask = small_config("llama/causal"), MASKS["left"]
    ours, eager = (build("llama/causal", config, kind) for kind in ("anyattn", "eager"))
    ours.model.layers[1].compile(fullgraph=True, backend=backend)
    for each in mask, mask.flip(0):
        logits = (m(TOKENS, attention_mask=each, use_cache=False).logits for m in (ours, eager))
        close(*(x[each.bool()] for x in logits))
