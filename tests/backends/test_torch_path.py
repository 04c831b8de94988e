"""The torch path uses nothing that MPS lacks, or that the user's TF32 setting would change."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpuaug.backends.kornia import KorniaBackend
from gpuaug.plan.ops import PixelOp
from gpuaug.plan.passes import EDGES, FILTERS, SAMPLINGS, Programs
from gpuaug.plan.rows import take
from gpuaug.plan.steps.displacement import Displacement
from gpuaug.plan.steps.mixture import Accumulate
from gpuaug.plan.steps.tones import Invert
from tests.backends.pixels.examples import GROUPS, REPLACED_BY_BIND
from tests.backends.programs import followed_by, holder, image_job, random_jobs, resize, run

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
    assert all(holder(job).is_meta for job in jobs)


def with_step(op):
    job = image_job(np.zeros((16, 16, 3), np.uint8))
    channels = op.channels_after(3)
    return followed_by(job, op, image_job(np.zeros((16, 16, channels), np.float32)))


def geometric_jobs():
    kinds = "uint8", "float", "mask"
    drawn = [job for seed, kind in enumerate(kinds) for job in random_jobs(kind, 16, seed)]
    picture = np.zeros((16, 16, 3), np.uint8)
    return drawn + [image_job(picture, [resize((16, 16), (7, 9), name)]) for name in FILTERS[1:]]


def descendants(kind):
    return {found for child in kind.__subclasses__() for found in (child, *descendants(child))}


def test_geometry():
    run_strictly(geometric_jobs())


@pytest.mark.parametrize("name", GROUPS)
def test_pixel_steps(name):
    run_strictly([with_step(take(GROUPS[name], [row])) for row in range(2)])


def test_mixtures():
    ops = [Accumulate(np.array([0.5]), is_last) for is_last in (False, False, True)]
    run_strictly([image_job(np.zeros((16, 16, 3), np.uint8), ops)])


def test_the_checks_cover_every_kind_of_step():
    ours = {
        kind for kind in descendants(PixelOp) if kind.__module__.startswith("gpuaug.plan.steps")
    }
    assert ours == {*map(type, GROUPS.values()), *REPLACED_BY_BIND, Displacement, Accumulate}
    programs = Programs.joined([job.programs for job in geometric_jobs()])
    passes = programs.passes[np.arange(programs.counts.max()) < programs.counts[:, None]]
    moves = [step for step in programs.steps if isinstance(step, Displacement)]
    assert {step.interpolation for step in moves} == {"nearest", "bilinear", "bicubic"}
    assert set(passes.sampling) == set(range(len(SAMPLINGS)))
    assert set(passes.edge) == set(range(len(EDGES)))
    assert set(passes.filter) == set(range(len(FILTERS)))
    assert set(passes[passes.border_count > 0].is_affine()) == {True, False}
    assert passes.mixed.any()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: torch.linalg.inv(x), "_linalg_check_errors"),
        (lambda x: x @ x, "bmm"),
        (lambda x: x.double().float(), "float64"),
    ],
)
def test_a_planted_mistake_is_caught(monkeypatch, mistake, message):
    monkeypatch.setattr(Invert, "in_torch", lambda _, pixels: mistake(pixels))
    with pytest.raises(AssertionError, match=message):
        run_strictly([with_step(Invert())])
