"""Runs the torch path on tensors that hold no data, where a mistake on CUDA would show too."""

import contextlib

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpuaug.backends import lane, transfer
from gpuaug.backends.kornia import KorniaBackend, rounds
from gpuaug.backends.outputs import Outputs
from gpuaug.plan.ops import Displace, PixelOp
from gpuaug.plan.program import Resample, Step
from tests.backends.pixels.examples import GROUPS, REPLACED_BY_BIND
from tests.backends.programs import image_job, random_jobs

# These run under both modes, but wait for the device, or depend on the user's TF32 setting.
_FORBIDDEN = {"_linalg_check_errors", "mm", "bmm", "addmm", "baddbmm"}


class Strict(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        assert name not in _FORBIDDEN, f"{name} is forbidden"
        result = function(*args, **(kwargs or {}))
        for value in tree_leaves(result):
            if isinstance(value, torch.Tensor) and value.device.type != "cpu":
                assert value.dtype != torch.float64, f"{name} gives float64, which MPS lacks"
        return result


@pytest.fixture
def run_without_data(monkeypatch):
    """Runs jobs on "meta" or on fake "cuda". Uploads are stood in for: pinning needs a driver."""
    real_send = transfer.send

    def send(arrays, device, dtypes=None):
        with torch.utils._python_dispatch._disable_current_modes():
            memory, starts = real_send(arrays, torch.device("cpu"), dtypes)
        return torch.empty(len(memory), dtype=torch.uint8, device=device), starts

    monkeypatch.setattr(transfer, "send", send)

    def run(jobs, where, layout=torch.contiguous_format):
        device = torch.device("cuda:0" if where == "cuda" else where)
        backend = KorniaBackend(device, layout)
        tasks = [backend.prepare(row, job) for row, job in enumerate(jobs)]
        fake = FakeTensorMode() if where == "cuda" else contextlib.nullcontext()
        # Under fake tensors, cuDNN is asked for its version, which needs a driver.
        with torch.backends.cudnn.flags(enabled=False), fake, Strict():
            assert backend.run(tasks, Outputs(len(jobs), device, layout)) == {}
        assert all(job.batch.device == device for job in jobs)

    return run


def with_step(op):
    job = image_job(np.zeros((16, 16, 3), np.uint8))
    channels = op.channels_after(3)
    last = image_job(np.zeros((16, 16, channels), np.float32)).first
    job.program = job.program._replace(steps=(job.first, op, last), channels=channels)
    return job


def geometric_jobs():
    kinds = "uint8", "float", "mask"
    return [job for seed, kind in enumerate(kinds) for job in random_jobs(kind, 16, seed)]


def descendants(kind):
    return {found for child in kind.__subclasses__() for found in (child, *descendants(child))}


@pytest.mark.parametrize("where", ["cuda", "meta"])
def test_geometry_stays_on_the_device(run_without_data, where):
    run_without_data(geometric_jobs(), where, torch.channels_last)


@pytest.mark.parametrize("where", ["cuda", "meta"])
@pytest.mark.parametrize("name", GROUPS)
def test_pixel_steps_stay_on_the_device(run_without_data, name, where):
    run_without_data([with_step(op) for op in GROUPS[name]], where)


def test_the_checks_cover_every_kind_of_step():
    assert set(Step.__args__) == {Resample, PixelOp, Displace}
    ours = {kind for kind in descendants(PixelOp) if kind.__module__.startswith("gpuaug")}
    assert ours == {type(op) for group in GROUPS.values() for op in group} | REPLACED_BY_BIND
    steps = [step for job in geometric_jobs() for step in job.program.steps]
    passes = [step for step in steps if isinstance(step, Resample)]
    interpolations = {"nearest", "bilinear", "bicubic"}
    assert {step.interpolation for step in steps if isinstance(step, Displace)} == interpolations
    assert {step.interpolation for step in passes if step.matrix} == interpolations
    assert {step.edge for step in passes} == {"edge", "reflect", "symmetric", "wrap"}
    assert {step.filter for step in passes} == {None, "bilinear", "bicubic", "gaussian"}
    assert {len(step.matrix or ()) for step in passes if step.borders} == {6, 9}
    assert any(step.colour and step.colour.mix for step in passes)


@pytest.mark.parametrize(
    ("mistake", "where", "message"),
    [
        (lambda x: x * torch.ones(1, 1, 1, 1), "cuda", "device"),
        (lambda x: x * x.max().item(), "cuda", "_local_scalar_dense"),
        (lambda x: x + x[x > 0].sum(), "meta", "nonzero"),
        (lambda x: x.cpu().to(x.device), "meta", "Cannot copy out of meta"),
        (lambda x: torch.linalg.inv(x), "meta", "_linalg_check_errors"),
        (lambda x: x @ x, "meta", "bmm"),
        (lambda x: x.double().float(), "meta", "float64"),
    ],
)
def test_a_planted_mistake_is_caught(run_without_data, monkeypatch, mistake, where, message):
    monkeypatch.setattr(rounds, "run_pixel_op", lambda pixels, ops: mistake(pixels))
    with pytest.raises((RuntimeError, AssertionError), match=message):
        run_without_data([with_step(GROUPS["invert"][0])], where)


def test_a_lane_waits_for_its_own_stream_even_after_an_error(monkeypatch):
    """With no driver, only the order of the calls can be checked."""
    calls = []

    @contextlib.contextmanager
    def on_stream(stream):
        calls.append(f"enter {stream}")
        try:
            yield
        finally:
            calls.append(f"leave {stream}")

    class Event:
        def __init__(self, blocking):
            self.record = lambda stream: calls.append(f"record {stream}")
            self.synchronize = lambda: calls.append("wait")

    monkeypatch.setattr(torch.cuda, "Stream", lambda device, priority: "ours")
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    with pytest.raises(KeyError), lane.Lane(torch.device("cuda:0")).working():
        raise KeyError
    assert calls == ["enter ours", "record ours", "wait", "leave ours"]
