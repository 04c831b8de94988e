"""The Triton kernels give the CPU backend's pixels."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from gpuaug import GpuaugWarning
from gpuaug.backends import triton as launch
from gpuaug.backends.kornia import KorniaBackend
from gpuaug.plan.ops import Colour, Fill
from gpuaug.plan.rows import take
from gpuaug.plan.steps.channels import Jitter, ShiftHsv
from gpuaug.plan.steps.filters import Blur
from gpuaug.plan.steps.tones import Autocontrast, Quantize
from tests.backends import programs
from tests.backends.pixels.examples import GROUPS, LEFT_TO_TORCH
from tests.backends.programs import (
    crop,
    image_job,
    mask_job,
    orientation,
    random_jobs,
    rendered,
    resize,
    rotate,
    warp,
)

pytest.importorskip("triton", minversion="3.6")
pytestmark = pytest.mark.gpu

SIZE, SMALL = (45, 70), (18, 37)
PIXELS = np.random.default_rng(0).integers(0, 256, (*SIZE, 3), np.uint8)
SHRINK_AND_TURN = [crop(2, 3, (40, 60)), resize((40, 60), SMALL), rotate(SMALL, 25)]


def with_triton(layout=torch.channels_last):
    return KorniaBackend(torch.device("cuda", 0), layout, use_triton=True)


def compare(make_jobs, tolerance, layout=torch.channels_last):
    backend, jobs = with_triton(layout), make_jobs()
    routes = [stage for job in jobs for stage in backend.route(job)[1:]]
    assert all("Triton" in runner for stage, runner in routes if stage != "Displacement")
    found = rendered(backend, jobs)
    assert backend.notes == []
    for ours, theirs in zip(found, programs.reference(make_jobs()), strict=True):
        assert ours.dtype == theirs.dtype
        assert_close(ours.double(), theirs.double(), atol=tolerance, rtol=0)


def test_images():
    def jobs():
        grey = PIXELS[:, :, :1].copy()
        return [
            image_job(PIXELS, [resize(SIZE, SMALL, "bicubic"), orientation(3, SMALL)]),
            image_job(PIXELS, [rotate(SIZE, 40, "nearest")]),
            image_job(PIXELS, [resize(SIZE, SMALL), Colour((1.0,), (2.0,), ((0.3, 0.6, 0.1),))]),
            image_job(grey, [rotate(SIZE, 9), Colour((1.0,), (0.0,), ((1.0,), (0.5,), (0.2,)))]),
            image_job(grey, [crop(0, 0, (1, 1)), resize((1, 1), (3, 3))]),
            image_job(PIXELS, [crop(1, 1, SMALL), Quantize(255), orientation(5, SMALL)]),
            image_job(PIXELS, [resize(SIZE, (45, 3), "bicubic")]),
            *random_jobs("uint8", 10, kinds=programs.AFFINE, plain=True),
        ]

    # The CPU rounds to whole levels after each resize, of which a program may have two.
    compare(jobs, tolerance=1.01, layout=torch.contiguous_format)


def test_masks():
    def jobs():
        ripple = programs.random_op(np.random.default_rng(0), "elastic", SMALL, plain=True)
        fills = {torch.int64: 2**24 + 1, torch.int16: -100, torch.float32: 0.5}
        return [
            *(mask_job(PIXELS, SHRINK_AND_TURN, dtype, None) for dtype in launch.LABEL_TYPES),
            *(mask_job(PIXELS, [rotate(SIZE, 30, fill=Fill(mask=v))], t) for t, v in fills.items()),
            mask_job(PIXELS, [*SHRINK_AND_TURN, ripple]),
            *random_jobs("mask", 12, kinds=programs.AFFINE),
        ]

    compare(jobs, tolerance=0)


@pytest.mark.parametrize("dtype", [np.uint16, np.int16, np.float16, np.float32])
def test_each_type_of_source(dtype):
    pixels = (PIXELS * 100.0 - 9000 * (dtype != np.uint16)).astype(dtype)
    cubic = [resize(SIZE, SMALL, "bicubic")]
    # In units a hundred times smaller than a level.
    compare(lambda: [image_job(pixels, ops) for ops in (SHRINK_AND_TURN, cubic)], tolerance=0.1)


def test_a_hole_in_a_depth_map_spreads_no_further_than_on_the_cpu():
    depths = PIXELS[..., :1].astype(np.float32)
    depths[20, 30] = np.nan

    def jobs():
        plans = [crop(3, 4, (30, 40))], [rotate(SIZE, 30, fill=Fill())]
        return [mask_job(depths, ops, torch.float32, None, np.nan, labels=False) for ops in plans]

    for ours, theirs in zip(
        rendered(with_triton(), jobs()), programs.reference(jobs()), strict=True
    ):
        assert_close(ours, theirs, atol=0.01, rtol=0, equal_nan=True)


def test_a_nan_and_a_vanishing_blur_give_the_cpus_result():
    pixels = PIXELS[:9, :9] / np.float32(255)
    holed = np.where(pixels == pixels[4, 4, 0], np.float32("nan"), pixels)

    def jobs():
        blur = Blur(3, 3, np.array([1e-30]))
        return [image_job(holed, [Autocontrast()]), image_job(pixels, [blur])]

    assert_close(rendered(with_triton(), jobs()), programs.reference(jobs()), equal_nan=True)


def test_perspective_and_mirrored_edges():
    smooth = programs.picture(np.random.default_rng(0), SIZE)
    tilts = (0.004, -0.003), (-0.02, 0.0)  # The second sees the horizon.
    plans = [
        [warp((1.1, 0.1, -2, -0.1, 1, 1, *t), SIZE, "bilinear", None, programs.FILL)] for t in tilts
    ]
    for edge in ("reflect", "symmetric"):
        plans += [
            [rotate(SIZE, 25, how, zoom, edge)] for how, zoom in (("bilinear", 0.3), ("nearest", 1))
        ]
    compare(lambda: [image_job(smooth, ops) for ops in plans], tolerance=1.01)
    compare(lambda: [mask_job(PIXELS[..., :1].copy(), ops) for ops in plans], tolerance=0)


@pytest.mark.parametrize("channels", [3, 1])
def test_every_step_in_one_launch(channels, card):
    """Values overshoot [0, 1], and a side is no multiple of a tile's."""
    pixels = (PIXELS[:29, :37, :channels] ** 2.0 / 50000 - 0.1).astype(np.float32)
    fused = {name: step for name, step in GROUPS.items() if name not in LEFT_TO_TORCH}
    steps = [take(step, [row]) for step in fused.values() for row in range(2)]
    if channels == 1:
        steps = [
            step.bind(1, None) if isinstance(step, Jitter | ShiftHsv) else step for step in steps
        ]
        steps = [step for step in steps if np.size(getattr(step, "offsets", 0)) < 3]
        steps = [step for step in steps if len(getattr(step, "values", None) or ()) < 3]

    def jobs():
        lasts = (np.zeros((29, 37, step.channels_after(channels)), np.float32) for step in steps)
        pairs = zip(steps, lasts, strict=True)
        return [programs.followed_by(image_job(pixels), step, image_job(x)) for step, x in pairs]

    compare(jobs, tolerance=2e-5)
    assert card is None or (card.count("triton steps"), card.count("triton statistics")) == (2, 1)


def test_whole_pixel_moves_are_exact():
    compare(lambda: [image_job(PIXELS, [crop(3, 4, SMALL), orientation(7, SMALL)])], tolerance=0)


@pytest.mark.parametrize("dtype", launch.IMAGE_TYPES, ids=str)
def test_each_output_type(dtype):
    # uint8 and bfloat16 may round the CPU's half level to a whole one.
    compare(lambda: [image_job(PIXELS, SHRINK_AND_TURN, dtype)], tolerance=1)


def test_the_far_end_of_a_very_wide_image_is_as_exact_as_the_near_one():
    """There, float32 coordinates are 0.002 apart, which on this noise is up to half a level."""
    width, shift = 30000, 0.3
    pixels = np.random.default_rng(0).integers(0, 256, (1, width, 1), np.uint8)
    step = warp((0.9999, 0, shift, 0, 1, 0), (1, width), "bilinear")
    (found,) = rendered(with_triton(), [image_job(pixels, [step])])
    centres = np.arange(width) + 0.5
    expected = np.interp(0.9999 * centres + shift, centres, pixels.ravel())
    assert np.abs(found.numpy().ravel() - expected).max() < 0.005


def test_torch_takes_over_where_a_kernel_cannot_launch(monkeypatch):
    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(launch, "_launch", no_compiler)
    backend, pixels = with_triton(), np.full((4, 4, 3), 9, np.uint8)
    with pytest.warns(GpuaugWarning, match="C compiler"):
        first = rendered(backend, [image_job(pixels)])
    assert (torch.stack(first + rendered(backend, [image_job(pixels)])) == 9).all()
    assert len(backend.notes) == 1
    assert backend.route(image_job(pixels))[1] == ("resample", "torch on cuda:0")


def test_a_full_card_is_not_blamed_on_the_kernel(monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(launch, "_launch", exhausted)
    with pytest.raises(torch.OutOfMemoryError):
        rendered(with_triton(), [image_job(PIXELS)])
