"""Two gloo ranks under torchrun, on loopback, and the arithmetic of shards."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DistributedSampler

import gpuaug
from gpuaug._machine import usable_cores
from tests.loader.helpers import AUGMENT, Noise, run

TRAINERS = pytest.mark.parametrize(
    ("trainer", "samples", "steps"), [("torch", 20, 2), ("accelerate", 32, 4), ("lightning", 32, 4)]
)


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    program = [f"--master-port={port}", "-m", "tests.integrations.programs", str(folder)]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    subprocess.run(
        [sys.executable, "-m", *launch, *program],
        cwd=Path(__file__).parents[2],
        env=os.environ | loopback | {"GPUAUG_THREADS": "", "CUDA_VISIBLE_DEVICES": ""},
        check=True,
    )
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


def indices(epoch):
    return [index for step in epoch for index in step["indices"]]


@TRAINERS
def test_augmented_batches_are_sharded_once(reports, trainer, samples, steps):
    for first, second in zip(*(report[trainer] for report in reports), strict=True):
        assert len(first) == len(second) == steps
        assert sorted(indices(first) + indices(second)) == list(range(samples))
        assert {tuple(step["shape"][1:]) for step in first + second} == {(3, 8, 8)}


@pytest.mark.parametrize("trainer", ["torch", "accelerate", "lightning"])
def test_each_rank_and_epoch_has_its_own_draws_and_order(reports, trainer):
    epochs = [epoch for report in reports for epoch in report[trainer]]
    assert len({tuple(step["sum"] for step in epoch) for epoch in epochs}) == 4
    assert indices(epochs[0]) != indices(epochs[1])


def test_the_cores_are_shared_out(reports):
    assert [report["threads"] for report in reports] == [max(1, min(32, usable_cores() // 2))] * 2


def test_uneven_shards_take_equal_steps():
    shards = [DistributedSampler(range(26), 4, rank) for rank in range(4)]
    loaders = [gpuaug.DataLoader(Noise(26), 6, sampler=one, transform=AUGMENT) for one in shards]
    assert [[len(images) for images, _, _ in loader] for loader in loaders] == [[6, 1]] * 4


def test_a_strided_range_counts_each_validation_sample_once():
    loaders = [gpuaug.DataLoader(Noise(10), 2, sampler=range(rank, 10, 4)) for rank in range(4)]
    counted = torch.cat([indices for loader in loaders for _, indices, _ in loader])
    assert sorted(counted.tolist()) == list(range(10))


def test_a_forgotten_set_epoch_is_pointed_out():
    loader = gpuaug.DataLoader(range(8), sampler=DistributedSampler(range(8), 2, 0))
    first = run(loader)
    with pytest.warns(gpuaug.GpuaugWarning, match="set_epoch"):
        assert run(loader) == first
