"""Saved caches open whole on any backend and in any later release, and bad files are refused."""

import json
import os
import pickle
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from helpers import ROOT, script
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import anyattn

# Written by each format's first release, from the functions below. Never write these files again.
FIXTURES = {
    (version, codec): ROOT / f"tests/data/format-{version}-{codec}.safetensors"
    for version in (1, 2, 3)
    for codec in ("plain", "fp8", "int8")
}
SHARED, CENTERS = (
    {version: ROOT / f"tests/data/format-{version}-{name}.safetensors" for version in (2, 3)}
    for name in ("layers", "centers")
)
NOTES = {"model": "two layers", "prompt": "Grüße"}
TOKENS = np.arange(2 * 2 * 12 * 4, dtype=np.float32).reshape(2, 2, 12, 4) - 90


def history(be, codec):
    """A ragged, windowed, evicted bfloat16 cache, with entropies and one more waiting."""
    cache = be.create_cache(2, 2, 50, 4, dtype="bfloat16", value_dim=3, window_size=8)
    k, v = be.asarray(TOKENS), be.asarray(-TOKENS[..., :3])
    be.update_cache(cache, be.slice(k, 2, 0, 10), be.slice(v, 2, 0, 10), lengths=[10, 4])
    be.update_cache(cache, be.slice(k, 2, 10), be.slice(v, 2, 10), lengths=[2, 1])
    be.set_cache_entropy(cache, np.tile(np.arange(8) / 4, (2, 1)), [5, 1])
    be.evict_cache(cache, np.tile(np.arange(9) % 2, (2, 1)), 6, keep_first=1, keep_recent=2)
    if codec != "plain":
        getattr(be, f"quantize_cache_{codec}")(cache)
    return cache


def layered_tokens(layer, positions):
    return (np.asarray(positions, np.float32) + 1000 * layer).reshape(1, 1, -1, 1)


def take_step(be, caches, counts):
    with be.cache_step(caches, counts) as step:
        for layer in range(2):
            k = layered_tokens(layer, step.positions)
            step.attention(*map(be.asarray, (k, k, -k)), layer=layer)


def shared_history(be):
    """Three rows of two layers that share a prompt, of whose first page a window has left part."""
    cache = be.create_cache(1, 1, 500, 1, num_layers=2, window_size=130)
    take_step(be, cache, 140)
    be.reorder_cache(cache, [0, 0, 0])
    take_step(be, cache, [3, 1, 2])
    return cache


def centered_keys(layer):
    keys = np.arange(2 * 20 * 16, dtype=np.float32).reshape(2, 1, 20, 16) % 7 - 3
    keys[..., 5] += 300 * layer
    return keys


def centered_history(be):
    """Two rows of two layers. The keys of the second layer have a large shared part."""
    cache = be.create_cache(2, 1, 99, 16, num_layers=2, codec="int8", max_bytes=2**15)
    with be.cache_step(cache, 20) as step:
        for layer in range(2):
            k = centered_keys(layer).reshape(1, 1, 40, 16)
            step.attention(k, k, -k, layer=layer)
    return cache


def assert_holds_centered_keys(be, cache):
    for layer in range(2):
        k = be.to_numpy(be.get_cache(cache, layer=layer)[0])
        np.testing.assert_allclose(k[:, :, :20], centered_keys(layer), atol=0.03)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("backend", ["cpu", "boxed"])
def test_centers_open_whole_and_go_on(request, backend, version, tmp_path):
    be = request.getfixturevalue(backend)
    other = be.create_cache(1, 1, 99, 16, num_layers=2, codec="int8")
    cache = be.load_cache(CENTERS[version], pool_of=other)
    with be.cache_step(cache, 1) as step:
        for layer in range(2):
            k = be.asarray(centered_keys(layer)[:, :, 0].reshape(1, 1, 2, 16))
            step.attention(k, k, k, layer=layer)
    be.save_cache(cache, tmp_path / "again")
    for each in (cache, be.load_cache(tmp_path / "again")):
        assert_holds_centered_keys(be, each)
        latest = be.to_numpy(be.get_cache(each, layer=1)[0])[:, :, 20]
        np.testing.assert_allclose(latest, centered_keys(1)[:, :, 0], atol=0.03)


def test_a_pickle_that_holds_files_of_format_2_opens_whole(cpu):
    for cache in pickle.loads((ROOT / "tests/data/format-2-clones.pickle").read_bytes()):
        assert_holds_centered_keys(cpu, cache)


def test_saving_keeps_the_metadata_unless_it_is_given(cpu, tmp_path):
    path = tmp_path / "cache"
    cpu.save_cache(cpu.load_cache(SHARED[2]), path)
    cpu.save_cache(cpu.load_cache(path), path)
    assert cpu.load_cache(path).metadata == NOTES
    cpu.save_cache(cpu.load_cache(path), path, metadata={})
    assert cpu.load_cache(path).metadata == {}


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("backend", ["cpu", "boxed"])
def test_layers_shared_pages_and_metadata_open_whole(request, backend, version):
    be = request.getfixturevalue(backend)
    cache = be.load_cache(SHARED[version])
    assert cache.metadata == be.clone_cache(cache).metadata == NOTES
    assert cache.nbytes == cache.reserved_bytes == (2 + 3) * 64 * 2 * 2 * 4
    assert load_file(SHARED[3])["layers.1.keys"].shape == ((128 - 11) + 15 + 13 + 14, 1, 1)
    take_step(be, cache, [0, 2, 1])
    for layer in range(2):
        k, v = map(be.to_numpy, be.get_cache(cache, layer=layer))
        for row, first in enumerate((11, 12, 13)):
            held = layered_tokens(layer, range(first, 143))[0]
            np.testing.assert_array_equal(k[row, :, : 143 - first], held)
            np.testing.assert_array_equal(v[row, :, : 143 - first], -held)


def test_a_cache_loads_into_a_pool_and_shares_its_steps(cpu):
    root = cpu.create_cache(1, 1, 500, 1, num_layers=2, window_size=130, max_bytes=8 * 1024)
    loaded = cpu.load_cache(SHARED[3], pool_of=root)
    assert root.free_tokens == 3 * 64 and root.metadata == {}
    with pytest.raises(anyattn.OutOfMemoryError, match="max_bytes"):
        cpu.load_cache(SHARED[3], pool_of=root)
    take_step(cpu, [root, loaded], 1)
    assert loaded.next_positions.tolist() == [144, 142, 143] and root.free_tokens == 2 * 64
    del loaded
    assert root.free_tokens == 7 * 64


@pytest.mark.parametrize(
    "change", [{"num_layers": 3}, {"value_dim": 2}, {"dtype": "float16"}, {"codec": "int8"}]
)
def test_a_pool_of_another_form_is_refused(cpu, change):
    other = cpu.create_cache(1, 1, 500, 1, **{"num_layers": 2, **change})
    with pytest.raises(anyattn.ArgumentError, match=f"has {next(iter(change))} .* pool_of"):
        cpu.load_cache(SHARED[3], pool_of=other)


def test_saving_and_loading_work_in_pieces(cpu, tmp_path):
    cache = cpu.create_cache(1, 8, 2**20, 128)
    k = np.arange(16_000, dtype=np.float32)[:, None] + np.arange(8, dtype=np.float32)[:, None, None]
    cpu.update_cache(cache, *[np.broadcast_to(k, (1, 8, 16_000, 128))] * 2)
    tracemalloc.start()
    try:
        cpu.save_cache(cache, tmp_path / "cache")
        assert tracemalloc.get_traced_memory()[1] < cache.nbytes / 4
        loaded = cpu.load_cache(tmp_path / "cache")
        assert tracemalloc.get_traced_memory()[1] < cache.nbytes * 5 / 4
    finally:
        tracemalloc.stop()
    assert (cpu.get_cache(loaded)[1] == k).all()


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("backend", ["cpu", "boxed"])
@pytest.mark.parametrize(("codec", "error"), [("plain", 0), ("fp8", 2**-4), ("int8", 2**-6)])
def test_each_format_opens_whole(request, version, backend, codec, error):
    be = request.getfixturevalue(backend)
    cache = be.load_cache(FIXTURES[version, codec])
    assert cache.positions.tolist() == [[3, 4, 6, 8, 10, 11], [0, 1, 2, 3, 4, -1]]
    assert cache.next_positions.tolist() == [12, 5]
    expected = np.zeros((2, 2, 6, 4))
    expected[0], expected[1, :, :5] = (
        TOKENS[0][:, cache.positions[0]],
        TOKENS[1][:, [0, 1, 2, 3, 10]],
    )
    k, v = (be.to_numpy(x).astype(float) for x in be.get_cache(cache))
    np.testing.assert_allclose(k, expected, rtol=error)
    np.testing.assert_allclose(v, -expected[..., :3], rtol=error)

    out = be.to_numpy(be.cache_attention(be.full((2, 2, 2, 4), 0), cache))
    np.testing.assert_allclose(out[0, :, 1], v[0, :, 1:].mean(1), rtol=1e-2)  # The window hides 3.
    assert (out[1, :, 1] == 0).all()  # The last update was ragged.
    with pytest.raises(ValueError, match="dropped"):
        be.truncate_cache(cache, [9, 5])
    be.update_cache(cache, be.full((2, 2, 1, 4), 1), be.full((2, 2, 1, 3), 1))
    np.testing.assert_array_equal(
        cache.entropy, [[0.25, 0.75, 1.25, 1.5, 1.75, np.nan], [np.nan, 0, 0.25, 0.5, 0.75, 1]]
    )
    with pytest.raises(ValueError, match="max_seq_len is 50"):
        be.update_cache(cache, be.full((2, 2, 50, 4), 1), be.full((2, 2, 50, 3), 1))


@pytest.mark.parametrize("codec", ["plain", "fp8", "int8"])
def test_today_writes_format_3(cpu, codec, tmp_path):
    cpu.save_cache(history(cpu, codec), tmp_path / "new")
    assert (tmp_path / "new").read_bytes() == FIXTURES[3, codec].read_bytes()


def test_today_writes_layers_shared_pages_and_centers_as_format_3_did(cpu, tmp_path):
    cpu.save_cache(shared_history(cpu), tmp_path / "new", metadata=NOTES)
    assert (tmp_path / "new").read_bytes() == SHARED[3].read_bytes()
    cpu.save_cache(centered_history(cpu), tmp_path / "new")
    assert (tmp_path / "new").read_bytes() == CENTERS[3].read_bytes()


def test_float64_is_not_silently_rounded(cpu, boxed, tmp_path):
    cpu.save_cache(cpu.create_cache(1, 1, 9, 4, dtype="float64"), tmp_path / "wide")
    with pytest.raises(ValueError, match="float64"):
        boxed.load_cache(tmp_path / "wide")


def test_a_failed_save_leaves_the_old_file_and_no_litter(cpu, tmp_path, monkeypatch):
    target = tmp_path / "cache"
    target.write_bytes(b"old")

    def disk_full(descriptor):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", disk_full)
        cpu.save_cache(history(cpu, "fp8"), target)
    assert list(tmp_path.iterdir()) == [target] and target.read_bytes() == b"old"
    with pytest.raises(FileNotFoundError, match="absent"):
        cpu.save_cache(history(cpu, "fp8"), tmp_path / "absent/cache")
    with pytest.raises(FileNotFoundError, match="absent"):
        cpu.load_cache(tmp_path / "absent")


def test_a_saved_file_has_the_permissions_of_any_other(cpu, tmp_path):
    (tmp_path / "other").touch()
    (tmp_path / "private").touch(0o600)
    for name in ("new", "private"):
        cpu.save_cache(history(cpu, "plain"), tmp_path / name)
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}
    assert modes["new"] == modes["other"] and modes["private"] == 0o600


@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_truncation_and_every_flipped_byte_is_refused_or_harmless(cpu, version, tmp_path):
    whole, path = FIXTURES[version, "int8"].read_bytes(), tmp_path / "cache"
    right = cpu.get_cache(cpu.load_cache(FIXTURES[version, "int8"]))[0]
    for place in range(len(whole)):
        path.write_bytes(whole[:place])
        with pytest.raises(anyattn.ArgumentError, match="truncated"):
            cpu.load_cache(path)
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        try:
            cache = cpu.load_cache(path)
        except anyattn.ArgumentError:
            continue
        np.testing.assert_array_equal(cpu.get_cache(cache)[0], right)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format": "pt"}, "no cache that save_cache wrote"),
        ({"version": "4"}, "needs a newer anyattn"),
        ({"codec": "int4"}, "codec is 'int4'"),
        ({"codec": None}, "key_scales"),
        ({"dtype": ["float32"]}, "dtype"),
        ({"max_seq_len": 5}, "max_seq_len"),
        ({"window_size": None}, "window_floors"),
        ({"last_tokens": 1}, "last_lengths"),
        ({"lengths": np.array([2**62, 5])}, "lengths"),
        ({"lengths": np.array([6, 4])}, "add up"),
        ({"next_positions": np.array([11, 5])}, "positions"),
        ({"positions": np.zeros(11, np.int64)}, "must rise"),
        ({"entropy": np.zeros(10, np.float32)}, "entropy"),
        ({"values": np.zeros((2, 11, 3), np.float32)}, "values"),
        ({"keys": np.zeros(3, np.uint8)}, "rank"),
        ({"extra": np.zeros(1)}, "extra"),
    ],
    ids=lambda x: x if isinstance(x, str) else next(iter(x)),
)
@pytest.mark.parametrize("version", [1, 2])
def test_a_wrong_file_is_refused_with_the_cause_even_if_its_checksum_fits(
    cpu, tmp_path, version, change, words
):
    write_changed(FIXTURES[version, "int8"], change, tmp_path / "cache")
    with pytest.raises(anyattn.ArgumentError, match=words):
        cpu.load_cache(tmp_path / "cache")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"starts": np.array([11, 11, 64])}, "starts"),
        ({"starts": np.array([11, 11, 12])}, "add up"),
        ({"page_table": np.array([0, 1, 2, 0, 1, 3, 0, 1])}, "page_table doesn't fit"),
        ({"page_table": np.array([0, 1, 2, 0, 1, 3, 0, 1, 2**40])}, "every page"),
        ({"page_table": np.array([0, 1, 2, 0, 1, 3, 0, -1, 4])}, "every page"),
        ({"page_table": np.array([0, 1, 2, 0, 1, 3, 0, 0, 4])}, "same page twice"),
        ({"metadata": {"tokens": 3}}, "metadata"),
    ],
)
@pytest.mark.parametrize("version", [2, 3])
def test_wrong_pages_are_refused_with_the_cause(cpu, tmp_path, version, change, words):
    write_changed(SHARED[version], change, tmp_path / "cache")
    with pytest.raises(anyattn.ArgumentError, match=words):
        cpu.load_cache(tmp_path / "cache")


LAYER = {
    "kind": "kv",
    "num_heads": 1,
    "head_dim": 16,
    "value_dim": 16,
    "window_size": None,
    "codec": ["int8", "int8"],
    "planes": ["keys", "values", "key_scales", "value_scales"],
}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"layers": [LAYER, {"kind": "ring"}]}, "kind 'ring' in layer 1; it needs a newer"),
        ({"layers": [LAYER, {**LAYER, "window_size": 4}]}, "sections.1"),
        ({"layers": [{**LAYER, "codec": ["int8", "int3"]}] * 2}, "'int3'.*needs a newer"),
        ({"layers": [{**LAYER, "planes": ["keys", "exact_keys"]}] * 2}, "exact_keys"),
        ({"layers": [{**LAYER, "head_dim": 8}] * 2}, "layers.0.keys"),
        ({"layers": [{**LAYER, "num_heads": "1"}] * 2}, "in layer 0, num_heads"),
        ({"layers": [LAYER]}, "layers.1"),
        ({"layers": []}, "its layers"),
        ({"layers.1.center_counts": np.array([9, -7])}, "center_counts"),
        ({"layers.1.center_positions": np.array([0, 0, 0, 1])}, "center_positions must rise"),
        ({"layers.1.key_centers": np.full((4, 1, 16), np.nan, np.float32)}, "isn't finite"),
    ],
)
def test_wrong_layers_and_centers_are_refused_with_the_cause(cpu, tmp_path, change, words):
    write_changed(CENTERS[3], change, tmp_path / "cache")
    with pytest.raises(anyattn.ArgumentError, match=words):
        cpu.load_cache(tmp_path / "cache")


def write_changed(source, change, target):
    with safe_open(source, "numpy") as file:
        metadata, tensors = file.metadata(), load_file(source)
    settings = json.loads(metadata["settings"])
    ((name, value),) = change.items()
    next(part for part in (metadata, settings, {**tensors, name: 0}) if name in part)[name] = value
    if isinstance(value, np.ndarray):
        tensors[name] = value
    metadata["settings"] = json.dumps(settings)
    data = b"".join(tensors[name].tobytes() for name in sorted(tensors))
    metadata["crc32"] = f"{zlib.crc32(metadata['settings'].encode() + data):08x}"
    save_file(tensors, target, metadata)


def test_a_header_that_claims_terabytes_allocates_nothing(cpu, tmp_path):
    header = json.dumps({"keys": {"dtype": "U8", "shape": [2**44], "data_offsets": [0, 2**44]}})
    (tmp_path / "cache").write_bytes(struct.pack("<Q", len(header)) + header.encode())
    with pytest.raises(anyattn.ArgumentError, match="truncated"):
        cpu.load_cache(tmp_path / "cache")


def test_a_path_that_cant_be_saved_to_is_named_and_left_alone(cpu, tmp_path):
    cache, pipe = cpu.create_cache(1, 1, 9, 2), tmp_path / "pipe"
    os.mkfifo(pipe)
    for use in (lambda: cpu.save_cache(cache, pipe), lambda: cpu.load_cache(pipe)):
        with pytest.raises(anyattn.ArgumentError, match="pipe"):
            use()
    with pytest.raises(FileNotFoundError) as error:
        cpu.save_cache(cache, tmp_path / "missing" / "cache")
    assert error.value.filename == str(tmp_path / "missing" / "cache")
    assert pipe.is_fifo() and os.listdir(tmp_path) == ["pipe"]


def test_the_next_save_removes_the_draft_of_one_that_was_killed(cpu, tmp_path):
    source = """
        import os, sys
        import anyattn

        be, os.fsync = anyattn.get_backend("cpu"), lambda file: os._exit(0)
        be.save_cache(be.create_cache(1, 1, 9, 2), sys.argv[1])
    """
    script(source, tmp_path / "killed")
    assert len(os.listdir(tmp_path)) == 1
    cpu.save_cache(cpu.create_cache(1, 1, 9, 2), tmp_path / "cache")
    assert os.listdir(tmp_path) == ["cache"]
