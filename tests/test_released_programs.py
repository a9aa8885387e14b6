"""The first release's examples, plug-in and guide's kernel run unchanged on today's code."""

import json
import os
import re
import sys
import tomllib

import numpy as np
import pytest
import torch
import transformers
from helpers import python, python_blocks, released_files
from PIL import Image
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

PROMPT, NEW_TOKENS = "one fish two fish one", 12
WORDS = ["one", "two", "fish", *(f"w{i}" for i in range(29))]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The released files, with the plug-in as if installed and the guide's code as guide.py."""
    folder, files = tmp_path_factory.mktemp("release"), released_files()
    project = tomllib.loads(files["examples/plugin/pyproject.toml"])["project"]
    entries = (f"{name} = {x}" for name, x in project["entry-points"]["anyattn.backends"].items())
    files |= {
        "site/anyattn_boxed.py": files["examples/plugin/anyattn_boxed.py"],
        "site/guide.py": "\n".join(python_blocks(files["docs/new-backend.md"])),
        "site/boxed-0.dist-info/METADATA": "Metadata-Version: 2.1\nName: boxed\nVersion: 0\n",
        "site/boxed-0.dist-info/entry_points.txt": "\n".join(["[anyattn.backends]", *entries]),
    }
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    return folder


@pytest.fixture
def run(release, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(release / "site"), prepend=os.pathsep)
    monkeypatch.setenv("ANYATTN_BACKEND", "cpu")
    return lambda *args, **environment: python(*args, cwd=release, **environment)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """The folder of a tiny model, and the words with which transformers continues the prompt."""
    folder = tmp_path_factory.mktemp("llama")
    tokenizer = Tokenizer(models.WordLevel({x: i for i, x in enumerate(WORDS)}, unk_token="w0"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), hidden_size=64, intermediate_size=32, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2, eos_token_id=None, initializer_range=0.2,
    )  # fmt: skip
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained(folder)
    tokens = torch.tensor([tokenizer.encode(PROMPT).ids])
    with torch.no_grad():
        for _ in range(NEW_TOKENS):
            tokens = torch.cat([tokens, model(tokens).logits[:, -1:].argmax(-1)], 1)
    return folder, [WORDS[token] for token in tokens[0]]


@pytest.mark.parametrize(
    "command", ["generate.py", "generate.py --backend=boxed", "speculative.py"]
)
def test_generation_gives_the_words_of_transformers(run, llama, command):
    folder, words = llama
    args = "--model", folder, "--max-tokens", NEW_TOKENS, PROMPT
    assert run(*f"examples/{command}".split(), *args).stdout.split() == words


def test_generation_on_a_quantised_cache_within_a_budget(run, llama):
    folder, words = llama
    args = "--model", folder, "--kv-cache=int8", "--kv-budget=16", "--max-tokens=20", PROMPT
    done = run("examples/generate.py", *args)
    assert done.stdout.split()[:8] == words[:8]
    assert 14 <= int(re.search(r"holds (\d+) tokens", done.stderr)[1]) <= 16


def test_the_quality_benchmark(run, llama, tmp_path):
    (tmp_path / "text").write_text(" ".join(np.random.default_rng(0).choice(WORDS, 600)))
    args = "--model", llama[0], "--trials=1", "--text", tmp_path / "text"
    table = run("examples/cache_quality.py", *args).stdout
    int8, fp8 = map(float, re.findall(r"\| (?:int8|fp8) \| (\d\.\d{4}) ", table))
    assert 0 <= int8 < fp8 < 0.1  # Divergences from the full cache, in nats.


def save_tiny_resnet(folder, width=4, classes=7):
    rng = np.random.default_rng(0)
    weights = {"fc.weight": rng.normal(size=(classes, width)), "fc.bias": np.zeros(classes)}

    def add(conv, norm, channels=width, size=3):
        weights[f"{conv}.weight"] = rng.normal(0, 0.15, (width, channels, size, size))
        for part in ("running_var", "weight"):
            weights[f"{norm}.{part}"] = rng.uniform(0.5, 1, width)
        for part in ("running_mean", "bias"):
            weights[f"{norm}.{part}"] = rng.normal(0, 0.1, width)

    add("conv1", "bn1", channels=3, size=7)
    for block in (f"layer{layer}.{index}" for layer in (1, 2, 3, 4) for index in (0, 1)):
        add(f"{block}.conv1", f"{block}.bn1")
        add(f"{block}.conv2", f"{block}.bn2")
        add(f"{block}.downsample.0", f"{block}.downsample.1", size=1)
    save_file(weights, folder / "model.safetensors")
    recipe = {"crop_pct": 1, "input_size": [3, 64, 64], "mean": 0.5, "std": 0.25}
    config = {"architecture": "resnet18", "num_classes": classes, "pretrained_cfg": recipe}
    (folder / "config.json").write_text(json.dumps(config))


def test_classification_is_the_same_on_cpu_and_on_the_plugin(run, tmp_path):
    save_tiny_resnet(tmp_path)
    Image.effect_mandelbrot((80, 70), (-2, -1, 1, 1), 50).save(tmp_path / "picture.png")
    args = "examples/classify.py", tmp_path / "picture.png", "--model", tmp_path, "--backend"
    on_cpu, on_plugin = (run(*args, name).stdout.splitlines() for name in ("cpu", "boxed"))
    assert len(on_cpu) == 5 and on_cpu == on_plugin


def test_training_lowers_the_loss(run):
    first, last = re.findall(r"loss ([\d.]+)", run("examples/train.py", "--steps=10").stdout)
    assert float(last) < float(first)


def test_the_ring_agrees_with_one_process(run):
    launch = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    args = "examples/ring.py", "--tokens=64", "--rounds=1", "--backward", "--compare"
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    assert "the same result" in run(*launch, "--nproc-per-node=2", *args, **loopback).stdout


def kit_runs(run, *args):
    """The command fails if any run does."""
    return json.loads(run("-m", "anyattn", "conformance", *args, "--jobs=1", "--json").stdout)[
        "runs"
    ]


def test_the_plugin_passes_the_smoke_tier(run):
    assert {x["status"] for x in kit_runs(run, "boxed", "--smoke")} == {"passed"}


def test_the_guides_kernel_passes_at_real_sizes(run):
    runs = kit_runs(run, "guide:create", "--kernel=fused", "-k", "ops/attention/model-")
    assert any(x["status"] == "passed" for x in runs)


def test_the_guides_backend_gains_the_options_that_came_after_it(run):
    runs = kit_runs(run, "guide:create", "-k", "ops/attention/packed")
    assert {x["status"] for x in runs if x["kernel"] == "fallback" and x["dtype"] == "float32"} == {
        "passed"
    }
