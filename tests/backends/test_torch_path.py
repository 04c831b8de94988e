"""The torch path uses nothing that MPS lacks, or that the user's TF32 setting would change."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpuaug.backends.kornia import KorniaBackend, rounds
from gpuaug.plan.ops import Displace, PixelOp
from gpuaug.plan.passes import Resample, Step
from tests.backends.pixels.examples import GROUPS, REPLACED_BY_BIND
from tests.backends.programs import image_job, random_jobs, run

# The first waits for the device, and the others are subject to TF32.
_FORBIDDEN = {"_linalg_check_errors", "mm", "bmm", "addmm", "baddbmm"}


class Strict(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        assert name not in _FORBIDDEN, f"{name} is forbidden"
        result = function(*args, **(kwargs or {}))
        for value in tree_leaves(result):
            if isinstance(value, torch.Tensor) and not value.is_cpu:
                assert value.dtype != torch.float64, f"{name} gives float64, which MPS lacks"
        return result


def run_strictly(jobs):
    with Strict():
        backend = KorniaBackend(torch.device("meta"), torch.channels_last)
        assert run(backend, [[job] for job in jobs]) == {}
    assert all(job.batch.is_meta for job in jobs)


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


def test_geometry():
    run_strictly(geometric_jobs())


@pytest.mark.parametrize("name", GROUPS)
def test_pixel_steps(name):
    run_strictly([with_step(op) for op in GROUPS[name]])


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
    ("mistake", "message"),
    [
        (lambda x: torch.linalg.inv(x), "_linalg_check_errors"),
        (lambda x: x @ x, "bmm"),
        (lambda x: x.double().float(), "float64"),
    ],
)
def test_a_planted_mistake_is_caught(monkeypatch, mistake, message):
    monkeypatch.setattr(rounds, "run_pixel_op", lambda pixels, ops: mistake(pixels))
    with pytest.raises(AssertionError, match=message):
        run_strictly([with_step(GROUPS["invert"][0])])
