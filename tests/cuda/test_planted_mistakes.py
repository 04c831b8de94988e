"""Each mistake here must be on the stand-in's ledger, whether or not its error was swallowed."""

import contextlib
import os
import re
import subprocess
import sys

import pytest
import torch

import gpuaug
from gpuaug import device
from gpuaug import transforms as T
from gpuaug.backends import cpu, kornia
from gpuaug.backends import triton as launch
from gpuaug.loader import pipeline
from gpuaug.plan.steps.function import Call

pytestmark = [pytest.mark.gpu, pytest.mark.standin]
pytest.importorskip("triton", minversion="3.6")


def train(photos, backend="kornia"):
    level = torch.ones((), device="cuda")
    steps = [T.CenterCrop(24), T.ToTensor()]
    steps += [T.Lambda(lambda image: image * level)] * (backend != "cpu")
    with gpuaug.DataLoader(photos, 1, transform=T.Compose(steps), backend=backend) as loader:
        for _ in range(2):
            for batch in loader:
                batch.sum()


def around(module, name, change):
    real = getattr(module, name)
    return module, name, lambda *arguments: change(real, *arguments)


def free_the_upload(run_rounds, job, use_triton):
    """The kernel is left with addresses alone."""
    job.sources[:] = map(Address, job.sources)
    fused = launch.Round(job, 0, job.sources)
    fused.add_passes(job.rows)
    with contextlib.suppress(launch.LaunchFailed):
        fused.launch()
    raise RuntimeError("nothing else can work on an address")


class Address:
    def __init__(self, pixels):
        address, strides = pixels.data_ptr(), pixels.stride()
        self.data_ptr, self.stride = lambda: address, lambda: strides
        self.shape, self.dtype, self.device = pixels.shape, pixels.dtype, pixels.device
        self.itemsize = pixels.itemsize


def overwrite_the_staged(to_device, staged, device):
    sent = to_device(staged, device)
    staged.add_(1)
    return sent


def share_through_dlpack(pool, images, target):
    target.view(-1).copy_(torch.from_dlpack(images.as_tensor()).view(-1))


class Unwaited(contextlib.nullcontext):
    def synchronize(self):
        pass


MISTAKES = {
    "no wait for our stream": ((device, "_end_of", Unwaited), "A race"),
    "no wait for the user's": ((pipeline, "queued_work", lambda _: []), "A race"),
    "no record_stream": ((device.DeviceStream, "hand_over", lambda *_: None), "freed buffer may"),
    "pinned memory reused": (around(device, "to_device", overwrite_the_staged), "pinned memory"),
    "an upload freed early": (around(kornia, "run_rounds", free_the_upload), "in a freed buffer"),
    "tables on the host": (
        (launch, "upload_all", lambda *_: [torch.ones(1, 1)] * 2),
        "Mixed devices",
    ),
    "a tensor on the host": (
        around(Call, "run", lambda run, op, x: run(op, x * torch.ones(1))),
        "Mixed devices",
    ),
    "another card": (
        around(Call, "run", lambda run, op, x: x + torch.ones(1, device="cuda:1")),
        "Mixed devices",
    ),
    "item()": (around(Call, "run", lambda run, op, x: x * x.max().item()), "hidden"),
    "a selection": (around(Call, "run", lambda r, _, x: x + x[x > 0].sum()), "hidden"),
    "a download": (around(Call, "run", lambda r, _, x: x.cpu().cuda()), "blocking"),
    "synchronize()": ((launch, "_launch", lambda *_: torch.cuda.synchronize()), "whole device"),
}


def faults_of(card, *arguments):
    with contextlib.suppress(RuntimeError):
        train(*arguments)
    found, card.faults[:] = " ".join(card.faults), []
    return found


def test_the_run_is_sound_without_a_mistake(photos, backend_name, card):
    train(photos, backend_name)
    assert card.launches


@pytest.mark.filterwarnings("ignore::gpuaug.GpuaugWarning")
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_caught(photos, name, card, monkeypatch):
    patch, words = MISTAKES[name]
    monkeypatch.setattr(*patch)
    assert words in faults_of(card, photos)


def test_an_upload_from_pageable_memory_is_caught(photos, card, monkeypatch):
    monkeypatch.setattr(cpu, "staging", lambda shape, dtype, _: torch.empty(shape, dtype=dtype))
    assert "pageable" in faults_of(card, photos, "cpu")


def test_sharing_dalis_output_is_caught(photos, card, monkeypatch):
    pool = pytest.importorskip("gpuaug.backends.dali.pool")
    monkeypatch.setattr(pool.PipelinePool, "copy", share_through_dlpack)
    assert "DALI synchronises" in faults_of(card, photos, "dali")


SWALLOWED = """
import contextlib, pytest, torch

@pytest.mark.gpu
@pytest.mark.standin
def test_it():
    with contextlib.suppress(RuntimeError):
        torch.ones(2, device="cuda") + torch.ones(2)
"""


def test_a_swallowed_fault_fails_its_test(tmp_path, pytestconfig):
    (tmp_path / "test_it.py").write_text(SWALLOWED)
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", tmp_path]
    environment = {**os.environ, "PYTHONPATH": ""}
    ended = subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, capture_output=True)
    assert re.search(rb"Mixed devices.*1 passed.* 1 error", ended.stdout, re.DOTALL)


def test_a_swallowed_fault_fails_a_child_process():
    ended = subprocess.run([sys.executable, "-c", SWALLOWED + "test_it()"], capture_output=True)
    assert ended.returncode
    assert b"Mixed devices" in ended.stderr
