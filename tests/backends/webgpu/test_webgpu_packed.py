"""Packed sequences and the caller's pages on webgpu: their dispatches, and a device's limits."""

from itertools import accumulate

import numpy as np
import pytest
from devices import dispatches_of, private_backend

from anyattn.conformance import cases, check
from anyattn.conformance.case import call
from anyattn.conformance.suites.block_tables import Paged
from anyattn.conformance.suites.packed import Batch

HEAD = 32, 32


@pytest.fixture(scope="module")
def cramped():
    """Bindings of 64 KiB, little work a dispatch, a GPU's many splits, and no subgroups."""
    be, device = private_backend(subgroups=False, max_storage_buffer_binding_size=2**16)
    device.limits = device.limits._replace(work=2**22, workgroups=1024)
    return be


def packed(label, batch, **options):
    return call("attention", label, *batch.inputs(), **batch.bounds(), return_lse=True, **options)


# Every slot and token that no sequence owns holds NaN.
PAST_A_BINDING = [
    packed(
        "mixed", Batch((1, 300, 0, 2, 40, 1), (1500, 420, 7, 0, 30, 90), 6, 2, HEAD), causal=True
    ),
    packed("window", Batch((200, 1, 90), (900, 700, 90), 2, 1, HEAD), window=(300, 5)),
    Paged((3,) * 9 + (2000, 5), 1, (1, 20, 0) * 3 + (1, 2), 2, 1, (8, 8)).case("long-lines"),
    Paged((900, 0, 333), 16, 1, head=HEAD).case("decode"),
    Paged((900, 70, 333), 5, (1, 70, 20), head=HEAD).case("mixed", causal=True),
    Paged((700, 90), 600, (1, 30), head=HEAD).case("page-past-a-binding", causal=True),
    Paged((700, 90), 48, 20, head=HEAD, layout="packed").case("prefill", causal=True),
    next(case for case in cases() if case.label.startswith("step-mixed") and "int8" in case.label),
]


@pytest.mark.parametrize("case", PAST_A_BINDING, ids=lambda case: case.label)
def test_work_is_split_to_fit_small_bindings(cramped, case):
    check(cramped, case.but(dtypes=("float32",)))


class Recorder:
    """The dispatches of packed calls with 8 query heads on 2 KV heads, which are never run."""

    def __init__(self, **limits):
        self.be, self.device = private_backend()
        self.device.has_teams, self.device.limits = True, self.device.limits._replace(**limits)
        self.one = self.be.full((64,), 1)

    def dispatches(self, queries, keys):
        dispatches = []
        self.device.run = lambda program, _: dispatches.extend(dispatches_of(program))
        q = self.be.expand(self.one, (1, 8, sum(queries), 64))
        k = self.be.expand(self.one, (1, 2, sum(keys), 64))
        bounds_q, bounds_k = ([0, *accumulate(x)] for x in (queries, keys))
        self.be.attention(q, k, k, causal=True, cu_seqlens_q=bounds_q, cu_seqlens_k=bounds_k)
        return dispatches


def param(dispatch, name):
    """One of a dispatch's parameters that is a single unsigned integer."""
    after = len(dispatch.shader.params) - dispatch.shader.params.index(name)
    return dispatch.shader.packer.unpack_from(dispatch.params)[-after]


def workgroups(dispatches, name):
    return sum(param(x, "groups") for x in dispatches if x.shader.name == f"attention_{name}")


@pytest.mark.parametrize("count", [1, 10, 300])
def test_five_dispatches_serve_any_number_of_sequences_without_padding(count):
    dispatches = Recorder(workgroups=1).dispatches(
        [160] + [1, 0, 20] * count, [200] + [900, 9, 20] * count
    )
    names = [x.shader.name.removeprefix("attention_") for x in dispatches]
    assert names == ["decode", "finish", "pack", "flash", "finish"]
    assert workgroups(dispatches, "decode") == 2 * count
    assert workgroups(dispatches, "flash") == 2 * (10 + 2 * count)


def test_only_the_long_sequence_has_its_keys_split():
    dispatches = Recorder(workgroups=1024).dispatches([1] * 64, [8192] + [16] * 63)
    assert workgroups(dispatches, "decode") == 2 * (8192 // 128 + 63)


def test_no_dispatch_exceeds_its_work_and_no_invocation_its_keys():
    recorder = Recorder(work=2**30, workgroups=1)
    dispatches = recorder.dispatches([3000, 1, 1], [9000, 50_000, 5])
    assert max(x.work for x in dispatches) <= 2**30 < sum(x.work for x in dispatches)
    assert max(param(x, "keys") for x in dispatches if "keys" in x.shader.params) == 4096
    assert workgroups(dispatches, "decode") == 2 * (-(-50_000 // 4096) + 1)


def test_keys_past_one_invocation_are_resumed():
    be, device = private_backend(subgroups=False)
    device.limits = device.limits._replace(workgroups=1)
    case = packed("resumed", Batch((1, 20, 1), (9000, 4500, 3), 1, 1, HEAD), causal=True)
    check(be.as_strict(), case.but(dtypes=("float32",)))


def test_layers_share_their_tables(monkeypatch):
    """Each layer's pages start elsewhere in one array, and the table is too large for the arena."""
    be, device = private_backend()
    device.has_teams = True
    pool, q = be.full((20 * 4, 1, 2, 8), 1), be.full((1, 1, 31, 8), 1)
    options = {"cu_seqlens_q": [0, 1, 31], "kv_lengths": [6000, 40]}
    table, uploads, upload = np.zeros((2, 3000), int), [], device.upload
    monkeypatch.setattr(device, "run", lambda program, operands: None)
    monkeypatch.setattr(device, "upload", lambda *given: uploads.append(1) or upload(*given))
    for layer in range(20):
        pages = be.slice(pool, 0, 4 * layer, 4 * layer + 4)
        be.attention(q, pages, pages, block_table=table, **options)
    assert len(uploads) == 3  # The sequences, and a schedule for each shader.
