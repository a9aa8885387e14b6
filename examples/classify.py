"""Classifies an image with ResNet-18, on anyattn's public API.

python examples/classify.py photo.jpg
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import anyattn

DEFAULT_MODEL = "timm/resnet18.a1_in1k"
LABELS = "microsoft/resnet-50"  # timm's files don't name ImageNet's classes; this config does.
BLOCKS = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3)}
Array = Any  # whatever the backend's arrays are


def model_file(model: str, name: str) -> Path:
    return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))


class ResNet:
    def __init__(self, be: anyattn.Backend[Array], model: str) -> None:
        self.be = be
        self.config = json.loads(model_file(model, "config.json").read_text())
        if self.config.get("architecture") not in BLOCKS:
            raise ValueError(f"{model} must be timm's {' or '.join(BLOCKS)}")
        weights = load_file(model_file(model, "model.safetensors"))
        self.weights = {name: be.asarray(x, "float32") for name, x in weights.items()}

    def pixels(self, path: str) -> Any:
        """The image as the model was trained to see it, `[1, 3, size, size]`."""
        recipe = self.config["pretrained_cfg"]
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file).convert("RGB")
        side = min(image.size) * recipe["crop_pct"]
        left, top = (image.width - side) / 2, (image.height - side) / 2
        size = recipe["input_size"][-1]
        centre = image.resize(
            (size, size), Image.Resampling.BICUBIC, (left, top, left + side, top + side)
        )
        scaled = (np.asarray(centre) / 255 - recipe["mean"]) / recipe["std"]
        return scaled.transpose(2, 0, 1)[None].astype(np.float32)

    def conv_norm(self, x: Array, conv: str, norm: str, stride: int = 1) -> Array:
        be, weight = self.be, self.weights[f"{conv}.weight"]
        x = be.conv2d(x, weight, stride=stride, padding=be.shape(weight)[-1] // 2)
        parts = "running_mean", "running_var", "weight", "bias"
        return be.batch_norm(x, *(self.weights[f"{norm}.{part}"] for part in parts))

    def block(self, x: Array, name: str, stride: int) -> Array:
        be = self.be
        y = be.relu(self.conv_norm(x, f"{name}.conv1", f"{name}.bn1", stride))
        y = self.conv_norm(y, f"{name}.conv2", f"{name}.bn2")
        if stride > 1:
            x = self.conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return be.relu(be.add(x, y))

    def logits(self, images: Array) -> Array:
        """`[N, 3, H, W]` gives `[N, classes]`."""
        be = self.be
        x = be.max_pool2d(be.relu(self.conv_norm(images, "conv1", "bn1", 2)), 3, 2, 1)
        for layer, count in enumerate(BLOCKS[self.config["architecture"]], 1):
            for index in range(count):
                x = self.block(x, f"layer{layer}.{index}", 2 if layer > 1 and index == 0 else 1)
        return be.linear(be.mean(x, (2, 3)), self.weights["fc.weight"], self.weights["fc.bias"])

    def labels(self) -> list[str]:
        count = self.config["num_classes"]
        if "label_names" in self.config or count != 1000:
            return list(self.config.get("label_names", map(str, range(count))))
        names = json.loads(model_file(LABELS, "config.json").read_text())["id2label"]
        return [names[str(index)] for index in range(count)]


def run(args: argparse.Namespace) -> None:
    be = anyattn.get_backend(args.backend)
    model = ResNet(be, args.model)
    probabilities = be.softmax(model.logits(be.asarray(model.pixels(args.image))))
    labels = model.labels()
    best, classes = (be.to_numpy(x)[0] for x in be.topk(probabilities, min(5, len(labels))))
    for probability, index in zip(best, classes, strict=True):
        print(f"{probability:6.1%}  {labels[index]}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Name what an image shows.")
    parser.add_argument("image")
    parser.add_argument("--backend", metavar="NAME", help="default: the best usable one")
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, metavar="ID_OR_FOLDER", help="default: %(default)s"
    )
    try:
        run(parser.parse_args())
    except (anyattn.AnyAttnError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
