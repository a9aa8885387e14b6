"""The ring across real processes. ring_ranks.py holds what each rank does and checks."""

import sys

import pytest
import torch
from helpers import ROOT, python

import anyattn
from anyattn import distributed

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": 1}


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_results_equal_one_process_and_faults_reach_every_rank(ranks):
    python(ROOT / "tests/frontend/distributed/ring_ranks.py", "results", ranks, **LOOPBACK)


def test_after_one_ranks_error_the_next_call_is_right_or_the_group_is_refused():
    python(ROOT / "tests/frontend/distributed/ring_ranks.py", "in-step", 3, **LOOPBACK)


def test_a_dead_or_frozen_rank_gives_the_others_an_error():
    python(ROOT / "tests/frontend/distributed/ring_ranks.py", "lost", 3, **LOOPBACK)


def test_the_example_under_torchrun():
    launch = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    args = ROOT / "examples/ring.py", "--tokens=1024", "--rounds=1", "--backward", "--compare"
    text = python(*launch, "--nproc-per-node=2", *args, **LOOPBACK).stdout
    assert "0.8 MiB of K and V each" in text and "the same result" in text


def test_without_a_group_the_error_says_what_to_call():
    with pytest.raises(anyattn.ArgumentError, match="init_process_group"):
        distributed.shard(torch.ones(1, 1, 4, 2))
