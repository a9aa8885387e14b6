"""Models of other libraries, with random weights, give the same results under the patch."""

import logging
import sys
from unittest import mock

import diffusers
import pytest
import torch
from torch.testing import assert_close

from anyattn.torch import patch


def from_timm(name):
    """timm wants torchvision for its data, and that can't load beside every build of torch."""
    parts = "", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets"
    parts += ".models", ".models.feature_extraction"
    stand_ins = {f"torchvision{part}": mock.MagicMock() for part in parts}
    sys.modules.update(stand_ins)
    try:
        with mock.patch.object(sys, "path", [f"{sys.prefix}/timm", *sys.path]):
            import timm
    finally:
        for module in [x for x in sys.modules if x.split(".")[0] == "torchvision"]:
            del sys.modules[module]
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 1, "num_heads": 2}
    model, x = timm.create_model(name, **sizes), torch.randn(2, 3, 32, 32)
    return model, lambda: model(x)


def vit():
    return from_timm("vit_tiny_patch16_224")


def beit():
    """It has a learned bias."""
    return from_timm("beit_base_patch16_224")


def unet():
    """It has cross-attention, with a mask."""
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(16,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=12,
        attention_head_dim=2,
    )
    x, text, mask = torch.randn(2, 4, 8, 8), torch.randn(2, 7, 12), torch.rand(2, 7) > 0.3
    return model, lambda: model(x, 10, text, encoder_attention_mask=mask).sample


def dit():
    model = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=8, num_layers=1, sample_size=8, norm_num_groups=4
    )
    x, steps = torch.randn(2, 4, 8, 8), torch.tensor([3, 5])
    return model, lambda: model(x, steps, steps).sample


@pytest.mark.parametrize("build", [vit, beit, unet, dit])
def test_results_and_gradients_are_torchs(build, caplog):
    torch.manual_seed(0)
    model, run = build()
    weights = list(model.eval().parameters())

    def results():
        with torch.inference_mode():
            out = run()
        return out, torch.autograd.grad(run().sin().mean(), weights, materialize_grads=True)

    right = results()
    with patch(), caplog.at_level(logging.DEBUG, "anyattn"):
        assert_close(results(), right)
    assert {"cpu.attention runs on simd", "cpu.attention_vjp runs on simd"} == {
        text for text in caplog.messages if "attention" in text
    }
