"""The examples run real models, and agree with transformers and torch."""

import logging
import re
import shutil
import sys
from itertools import islice

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import ROOT, load, part, python, script
from PIL import Image

generate, classify = load("examples/generate.py"), load("examples/classify.py")
PROMPT = "The capital of France is"


@pytest.fixture(autouse=True)
def on_cpu_even_beside_a_gpu(monkeypatch):
    monkeypatch.setenv("ANYATTN_BACKEND", "cpu")


def greedy(model, tokens, count):
    """With no stop at an end-of-text token, and none of a generation config's extras."""
    tokens = torch.tensor([tokens])
    with torch.no_grad():
        for _ in range(count):
            tokens = torch.cat([tokens, model(tokens).logits[:, -1:].argmax(-1)], 1)
    return tokens[0, -count:].tolist()


@pytest.fixture(scope="module")
def smollm():
    folder = generate.model_folder(generate.DEFAULT_MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = tokenizer(PROMPT).input_ids
    return folder, tokenizer, prompt, greedy(model, prompt, 32)


def test_32_greedy_tokens_equal_transformers_on_the_simd_kernels(cpu, smollm, caplog):
    folder, _, prompt, expected = smollm
    with caplog.at_level(logging.DEBUG, "anyattn"):
        assert list(islice(generate.Llama(cpu, folder).generate(prompt), 32)) == expected
    assert {text for text in caplog.messages if "attention" in text} == {
        "cpu.cache_attention runs on simd"
    }


def test_the_generate_command_needs_no_torch(smollm, tmp_path):
    _, tokenizer, _, expected = smollm
    (tmp_path / "torch.py").write_text("raise ImportError('no torch here')")
    done = python(ROOT / "examples/generate.py", PROMPT, PYTHONPATH=tmp_path)
    assert done.stdout == PROMPT + tokenizer.decode(expected) + "\n"
    assert "simd attention" in done.stderr and "tokens/s" in done.stderr


@pytest.mark.parametrize(("codec", "size"), [("int8", 0.7), ("int4", 1.1)])
def test_generating_on_a_quantized_cache_within_a_budget(smollm, codec, size):
    _, tokenizer, _, expected = smollm
    done = python(ROOT / "examples/generate.py", "--kv-cache", codec, "--kv-budget", 24, PROMPT)
    assert done.stdout.startswith(PROMPT + tokenizer.decode(expected[:3]))
    assert "simd attention" in done.stderr
    assert 21 <= int(re.search(rf"holds (\d+) tokens in {size} MiB", done.stderr)[1]) <= 24


def test_speculative_decoding_gives_the_greedy_tokens(cpu, smollm, monkeypatch):
    folder, tokenizer, _, _ = smollm
    monkeypatch.setitem(sys.modules, "generate", generate)
    model = generate.Llama(cpu, folder)
    speculator = load("examples/speculative.py").Speculator(model)
    prompt = tokenizer("def add(a, b):\n    return a + b\n\ndef subtract(a, b):").input_ids
    assert list(islice(speculator.generate(prompt), 48)) == list(islice(model.generate(prompt), 48))
    assert speculator.accepted > 8 and speculator.passes < 40


def test_the_speculative_command(smollm):
    _, tokenizer, _, expected = smollm
    done = python(ROOT / "examples/speculative.py", PROMPT)
    assert done.stdout == PROMPT + tokenizer.decode(expected) + "\n"


LOGITS = """
    import hashlib, sys, numpy as np, anyattn
    from generate import DEFAULT_MODEL, Llama, model_folder

    be, rng = anyattn.get_backend("cpu"), np.random.default_rng(0)
    model = Llama(be, model_folder(DEFAULT_MODEL), invariant=True)
    prompt, later = (rng.integers(99, 9999, size=n).tolist() for n in (530, 4))

    def show(hidden):
        print(hashlib.sha256(model.logits(hidden).tobytes()).hexdigest())

    def read(chunk):
        cache = model.new_cache("bfloat16")
        for start in range(0, len(prompt), chunk):
            hidden = model.step([prompt[start : start + chunk]], [cache])
        return cache, hidden[:, -1:]

    def decoded(cache, last):
        return np.concatenate([last, *(model.step([[x]], [cache]) for x in later)], 1)

    cache, last = read(512)
    show(decoded(be.clone_cache(cache), last))
    if sys.argv[1:]:
        for chunk in 7, 1:
            show(decoded(*read(chunk)))

        others, among = [be.clone_cache(cache) for _ in range(16)], [last]
        for index, other in enumerate(others[1:]):
            be.truncate_cache(other, 35 * index)
        for token in later:
            tokens = [[token], *(prompt[: 1 + 8 * (index % 3)] for index in range(15))]
            among.append(model.step(tokens[::-1], others[::-1])[:, -1:])
        show(np.concatenate(among, 1))

        guessed = model.step([later[:2] + [5, 6, 7]], [cache])[:, :2]
        be.truncate_cache(cache, len(prompt) + 2)
        show(np.concatenate([last, guessed, model.step([later[2:]], [cache])], 1))
"""


def test_invariant_logits_keep_their_bits_in_any_chunks_batch_or_threads(smollm):
    """With one thread, the prompt also comes in chunks, among 15 others, and with speculation."""
    options = {"cwd": ROOT / "examples"}
    digests = script(LOGITS, "every way", ANYATTN_NUM_THREADS=1, **options).split()
    digests += [script(LOGITS, ANYATTN_NUM_THREADS=n, **options).strip() for n in (2, 5)]
    assert len(digests) == 7 and len(set(digests)) == 1


@pytest.fixture
def serving(monkeypatch):
    monkeypatch.setitem(sys.modules, "generate", generate)
    return load("examples/continuous_batching.py")


@pytest.fixture
def tiny(cpu, tmp_path):
    random_model("llama", {}).save_pretrained(tmp_path)
    return generate.Llama(cpu, tmp_path)


@pytest.mark.parametrize(("pages", "is_short"), [(64, False), (9, True)])
def test_each_served_request_gets_the_tokens_that_it_gives_alone(serving, tiny, pages, is_short):
    rng, page_bytes = np.random.default_rng(0), 64 * 2 * 2 * 2 * 16 * 4
    system, *prompts = (rng.integers(99, size=n).tolist() for n in (70, 3, 140, 20, 1, 45, 9))
    requests = [serving.Request(x, 1 + (200 - len(x)) * 3 // 4 * (len(x) != 9)) for x in prompts]
    server = serving.Server(serving.CompiledModel(tiny), system, pages * page_bytes, ends=[])
    free = server.root.free_tokens
    server.serve(requests)
    for x in requests:
        assert x.answer == list(islice(tiny.generate(system + x.prompt), x.max_tokens))
    assert (server.preemptions > 0) == is_short
    server.prefixes.clear()
    assert server.root.free_tokens == free and server.root.reserved_bytes == pages * page_bytes


def test_any_transformers_model_is_served_and_reuses_prefixes(serving, tmp_path):
    model = random_model("lfm2", {"layer_types": ["conv", "full_attention"]})
    model.save_pretrained(tmp_path)
    server = serving.Server(serving.TransformersModel(tmp_path, "float32"), [7, 8], 2**20, ends=[])
    for prompts in [[3, 4, 5], [9]], [[3, 4, 5, 6, 7]]:
        requests = [serving.Request(prompt, 4) for prompt in prompts]
        server.serve(requests)
        assert [x.answer for x in requests] == [greedy(model, [7, 8, *x], 4) for x in prompts]
    assert server.reused_tokens == 3


def test_a_float16_cache_takes_half_the_memory_for_the_same_tokens(tiny):
    half, whole = tiny.new_cache("float16"), tiny.new_cache()
    ours, right = (list(islice(tiny.generate([5, 6, 7], x), 4)) for x in (half, whole))
    assert ours == right and 2 * half.nbytes == whole.nbytes


def test_a_budget_keeps_a_long_chat_within_the_models_positions(cpu, tmp_path):
    # One layer's keys depend only on their own tokens, so the kept text alone has the same ones.
    random_model("llama", {"num_hidden_layers": 1}).save_pretrained(tmp_path)
    model, rng = generate.Llama(cpu, tmp_path), np.random.default_rng(0)
    cache, kept = model.new_cache(), np.zeros(0, int)
    for turn in rng.integers(99, size=(6, 300)):  # From the second on, each would pass its 512.
        text, alone = np.append(kept, turn), model.new_cache()
        right = next(model.generate(text.tolist(), alone))
        assert next(model.generate(turn.tolist(), cache, budget=32)) == right
        held = cache.positions[0]
        np.testing.assert_allclose(
            cpu.get_cache(cache)[0], cpu.get_cache(alone)[0][:, :, held], atol=1e-3
        )
        assert np.isfinite(cache.entropy[0, 1:]).all()
        kept = text[held]


def test_the_serving_command():
    script = ROOT / "examples/continuous_batching.py"
    text = python(script, "--requests", 3, "--max-tokens", 10).stdout
    assert "Paris" in text and "tokens/s" in text and "time to first token" in text
    assert "Paris" in python(script, "--requests", 3, "--max-tokens", 10, "--transformers").stdout
    assert "Traceback" not in python(script, "--memory", 1, status=1).stderr


def test_the_quality_benchmark_runs():
    table = python(ROOT / "examples/cache_quality.py", "--trials", 1, "--same-wording").stdout
    full, recent = (
        re.search(rf"{name} \|.*?\| ([\d, ]+) \|", table)[1]
        for name in ("full cache", "keep recent, 25%")
    )
    assert full.startswith("1, 1") and recent.startswith("0, 0, 0")


def test_the_codecs_benchmark_runs():
    sizes = "--trials", 1, "--tokens", 64, "--context", 128
    table = python(ROOT / "examples/codec_quality.py", *sizes).stdout
    none, int8, int4 = (
        float(re.search(rf"\| {x} \| ([\d.]+)", table)[1]) for x in ("none", "int8", "int4")
    )
    assert none == 0 < int8 < int4 < 0.02


def random_model(family, extra):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, vocab_size=99, hidden_size=64, intermediate_size=32, num_attention_heads=4,
        num_key_value_heads=2, max_position_embeddings=512, **{"num_hidden_layers": 2} | extra,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    return model


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


@pytest.mark.parametrize(
    ("family", "extra"),
    [
        ("llama", {"rope_parameters": LLAMA3_ROPE}),
        ("mistral", {"sliding_window": 5}),
        ("qwen2", {}),
    ],
)
def test_the_rest_of_the_family(cpu, tmp_path, family, extra):
    model = random_model(family, extra)
    model.save_pretrained(tmp_path)
    prompt = list(range(3, 20))
    assert list(islice(generate.Llama(cpu, tmp_path).generate(prompt), 12)) == greedy(
        model, prompt, 12
    )


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    """The example plug-in, installed as an outside package."""
    folder = tmp_path_factory.mktemp("plugin")
    shutil.copytree(ROOT / "examples/plugin", folder / "source")
    python("-m", "pip", "install", "--no-deps", "--target", folder / "site", folder / "source")
    return {"PYTHONPATH": folder / "site"}


def test_the_plugin_is_short_and_passes_the_kit(plugin):
    assert len((ROOT / "examples/plugin/anyattn_boxed.py").read_text().splitlines()) < 150
    assert " 0 failed" in python("-m", "anyattn", "conformance", "boxed", *part(3), **plugin).stdout


def test_the_plugin_runs_generate_unchanged(plugin, smollm):
    _, tokenizer, _, expected = smollm
    done = python(ROOT / "examples/generate.py", "--backend", "boxed", PROMPT, **plugin)
    assert done.stdout == PROMPT + tokenizer.decode(expected) + "\n"
    assert "[boxed, fallback attention]" in done.stderr


def torch_resnet18(weights, x):
    def conv_norm(x, conv, norm, stride, padding):
        x = F.conv2d(x, weights[f"{conv}.weight"], None, stride, padding)
        return F.batch_norm(
            x, *(weights[f"{norm}.{n}"] for n in ("running_mean", "running_var", "weight", "bias"))
        )

    x = F.max_pool2d(F.relu(conv_norm(x, "conv1", "bn1", 2, 3)), 3, 2, 1)
    for name in (f"layer{layer}.{block}" for layer in (1, 2, 3, 4) for block in (0, 1)):
        shrinks = f"{name}.downsample.0.weight" in weights
        y = F.relu(conv_norm(x, f"{name}.conv1", f"{name}.bn1", 1 + shrinks, 1))
        y = conv_norm(y, f"{name}.conv2", f"{name}.bn2", 1, 1)
        x = F.relu(
            y
            + (conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", 2, 0) if shrinks else x)
        )
    return F.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


@pytest.fixture
def picture(tmp_path):
    Image.effect_mandelbrot((400, 300), (-2, -1, 1, 1), 50).save(tmp_path / "picture.png")
    return tmp_path / "picture.png"


@pytest.mark.parametrize("path", ["blas", "fallback"])
def test_resnet_logits_match_torch(cpu, picture, path):
    model = classify.ResNet(cpu.using(path), classify.DEFAULT_MODEL)
    pixels = model.pixels(picture)
    weights = {name: torch.from_numpy(x) for name, x in model.weights.items()}
    expected = torch_resnet18(weights, torch.from_numpy(pixels)).numpy()
    np.testing.assert_allclose(model.logits(pixels), expected, atol=1e-4)


def test_the_classify_command(cpu, picture):
    model = classify.ResNet(cpu, classify.DEFAULT_MODEL)
    best = model.labels()[model.logits(model.pixels(picture)).argmax()]
    lines = python(ROOT / "examples/classify.py", picture).stdout.splitlines()
    assert len(lines) == 5 and lines[0].endswith(best)
    error = python(ROOT / "examples/classify.py", picture.with_name("absent.png"), status=1).stderr
    assert "absent.png" in error and "Traceback" not in error


def test_training_learns_to_copy(tmp_path):
    text = python(ROOT / "examples/train.py", "--steps", 50, "--dot", tmp_path / "tape.dot").stdout
    assert float(re.search(r"([\d.]+)% of fresh tokens", text)[1]) > 99
    assert "attention\\ncausal=True" in (tmp_path / "tape.dot").read_text()


def test_the_plugin_trains_as_cpu_does(plugin):
    args = ROOT / "examples/train.py", "--steps", 10, "--backend"
    texts = python(*args, "boxed", **plugin).stdout, python(*args, "cpu").stdout
    ours, right = (list(map(float, re.findall(r"loss ([\d.]+)", text))) for text in texts)
    assert len(ours) == 2 and ours == pytest.approx(right, abs=2e-3)
