"""The batched backends give the CPU backend's pixels for the same programs."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from gpuaug.codecs.types import Patch
from gpuaug.plan.ops import Colour, Fill
from gpuaug.plan.passes import NEAREST_BIAS
from tests.backends import programs
from tests.backends.pixels.examples import EXAMPLES
from tests.backends.programs import (
    crop,
    encoded,
    followed_by,
    holder,
    image_job,
    mask_job,
    orientation,
    picture,
    random_jobs,
    reference,
    rendered,
    resize,
    rotate,
    warp,
)

RNG = np.random.default_rng
SIZE = (40, 56)


def both(backend, make_jobs):
    return zip(rendered(backend, make_jobs()), reference(make_jobs()), strict=True)


@pytest.mark.parametrize("kind", ["uint8", "jpeg", "float"])
def test_random_programs_give_the_same_images(open_batched, kind):
    backend = open_batched()
    for case, (found, expected) in enumerate(both(backend, lambda: random_jobs(kind, 120))):
        difference = (found - expected).abs()
        # The CPU rounds integer pixels after a resize, and DALI after a warp too. Its resize also
        # repeats the edge where the others leave taps out, and nvJPEG has its own transform.
        rounds_alike = kind == "float" or backend.name == "kornia"
        assert difference.mean() < (0.01 if kind == "float" else 0.5 if rounds_alike else 1), case
        # Nearest sampling may break a rare tie the other way.
        assert (difference > (1.6 if rounds_alike else 8)).float().mean() < 0.002, case


def test_random_programs_give_the_same_masks(open_batched):
    for found, expected in both(open_batched(), lambda: random_jobs("mask", 150)):
        # Only perspective maps are computed in float32, which may break a rare tie otherwise.
        assert (found != expected).float().mean() < 0.002


def test_affine_masks_are_equal_even_when_very_wide(open_batched):
    ids = RNG(0).integers(0, 255, (6, 30000, 1), np.uint8)
    ops = [resize((6, 30000), (9, 22500)), rotate((9, 22500), 0.01)]
    ((found, expected),) = both(open_batched(), lambda: [mask_job(ids, ops)])
    y, x = np.mgrid[:9, :22500] + 0.5
    points = np.tensordot(mask_job(ids, ops).programs.first.matrix[0, :2], [x, y, x**0], 1)
    points += NEAREST_BIAS
    # The CPU walks a row in steps of 2**-32 of a pixel, and Triton computes each point afresh. They
    # may part within that drift of a pixel's side. float32 would be 200 times further off.
    clear = (np.abs(points - points.round()) > 22500 * 2.0**-32).all(0)
    assert clear.mean() > 0.99
    assert np.array_equal(found[0].numpy()[clear], expected[0].numpy()[clear])


@pytest.mark.parametrize("code", range(2, 9))
def test_whole_pixel_moves_are_exact(open_batched, code):
    pixels = RNG(code).integers(0, 256, (*SIZE, 3), np.uint8)
    ops = [crop(3, 5, (30, 41)), orientation(code, (30, 41))]
    pad = warp((1, 0, -2, 0, 1, -1), (50, 50), fill=Fill((7.0,)))
    make = lambda: [image_job(pixels, ops), image_job(pixels, [*ops, pad])]  # noqa: E731
    for found, expected in both(open_batched(), make):
        assert torch.equal(found, expected)


def test_soft_and_hard_borders_share_a_batch(open_batched):
    pixels = picture(RNG(0), SIZE)
    shift = warp((1, 0, -4, 0, 1, 3), SIZE, fill=programs.FILL)
    plans = [[], [rotate(SIZE, 20)], [shift], [rotate(SIZE, -50), shift]]
    for found, expected in both(open_batched(), lambda: [image_job(pixels, p) for p in plans]):
        assert_close(found, expected, atol=1, rtol=0)  # DALI rounds after its warp.


@pytest.mark.parametrize("op", EXAMPLES, ids=lambda op: type(op).__name__)
def test_each_pixel_step_runs_between_passes(open_batched, op):
    def make():
        job = image_job(picture(RNG(0), SIZE), [crop(1, 2, (32, 48)), Colour((1 / 255,))])
        channels = op.channels_after(3)
        last = image_job(np.zeros((32, 48, channels), "f"), [orientation(6, (32, 48))])
        return [followed_by(job, op, last)]

    ((found, expected),) = both(open_batched(), make)
    assert (found - expected).abs().mean() < 1 / 255  # Steps that round may tip either way.


@pytest.mark.parametrize("channels", [1, 2, 4, 7])
@pytest.mark.parametrize("dtype", ["u1", "u2", ">u2", "u4", "i1", "i2", "i8", "f2", "f8", "?"])
def test_any_channels_and_source_type(open_batched, dtype, channels):
    pixels = (picture(RNG(0), SIZE, channels) // (128 if dtype == "?" else 2)).astype(dtype)
    pixels.flags.writeable = False
    ops = [crop(2, 3, (30, 44)), rotate((30, 44), 25)]
    ((found, expected),) = both(open_batched(), lambda: [image_job(pixels, ops)])
    assert_close(found, expected, atol=0.51 if dtype == "u1" else 0.01, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.uint8, torch.float32])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_column_is_one_tensor_in_row_order(open_batched, dtype, layout):
    def make():
        files = [encoded(picture(RNG(row), SIZE), subsampling=0) for row in range(5)]
        return [image_job(file, [rotate(SIZE, 30)], dtype) for file in files]

    jobs = make()
    rendered(open_batched(layout), jobs)
    batch = holder(jobs[0])
    assert [holder(job) is batch for job in jobs] == [True] * 5
    assert batch.dtype == dtype
    assert batch.is_contiguous(memory_format=layout)
    # bfloat16 steps by one above 128, on top of a level of rounding and one of nvJPEG's.
    assert_close(batch.cpu().float(), torch.stack(reference(make())).float(), atol=3, rtol=0)


@pytest.mark.parametrize(
    ("source", "dtype", "largest"),
    [("u2", torch.int64, 65535), ("i8", torch.int64, 2**53 + 1), ("u4", torch.int64, 2**32 - 1),
     ("u2", torch.uint16, 65535), ("u1", torch.float32, 254), ("?", torch.uint8, 1)],
)  # fmt: skip
def test_labels_keep_every_id(open_batched, source, dtype, largest):
    ids = np.full((*SIZE, 1), largest, source)
    ripple = programs.random_op(RNG(0), "elastic", SIZE, plain=True)
    (found,) = rendered(open_batched(), [mask_job(ids, [rotate(SIZE, 17), ripple], dtype)])
    assert found.dtype == dtype
    assert set(found.flatten().tolist()) == {largest, 255}


def test_no_instance_masks_give_an_empty_stack(open_batched):
    job = mask_job(np.zeros((*SIZE, 0), np.uint8), [rotate(SIZE, 17)], torch.uint8, column=None)
    (found,) = rendered(open_batched(torch.channels_last), [job])
    assert found.shape == (0, *SIZE)


@pytest.mark.parametrize("fill", [0.0, float("nan")])
@pytest.mark.parametrize(
    "op",
    [crop(1, 1, (30, 30)), resize(SIZE, (17, 23)), resize(SIZE, (70, 90), "bicubic"),
     rotate(SIZE, 33, fill=Fill()), warp((1, 0, 0.5, 0, 1, 0), SIZE, "bilinear", None, Fill())],
)  # fmt: skip
def test_nan_spreads_no_further_than_on_the_cpu(open_batched, op, fill):
    depth = np.ones((*SIZE, 1), np.float32)
    depth[20, 20] = np.nan

    def make():
        return [mask_job(depth, [op], torch.float32, None, fill, labels=False)]

    ((found, expected),) = both(open_batched(), make)
    assert found.isnan().any()
    assert not (found.isnan() & ~expected.isnan()).any()


def test_pixels_already_on_the_device_are_read_and_left_alone(open_batched):
    backend, pixels = open_batched(), picture(RNG(0), SIZE)
    cached = torch.from_numpy(pixels.copy()).to(backend.device)
    plans = [[crop(4, 6, (20, 30)), Colour((2.0,))], [resize(SIZE, (20, 30))]]
    jobs = [image_job(pixels, plan) for plan in plans]
    for job in jobs:
        job.sources[0] = type("Cached", (), {"encoded": None, "patch": lambda *_: Patch(cached)})()
    expected = reference([image_job(pixels, plan) for plan in plans])
    assert_close(rendered(backend, jobs), expected, atol=0.51, rtol=0)  # The CPU rounds.
    assert np.array_equal(cached.cpu(), pixels)


def test_the_callers_torch_modes_change_nothing(open_batched):
    backend = open_batched()
    plain = rendered(backend, random_jobs("uint8", 30))
    jobs = random_jobs("uint8", 30)
    torch.set_default_dtype(torch.float64)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.device("meta"), torch.inference_mode(), torch.autocast(backend.device.type):
            programs.run(backend, [[job] for job in jobs])
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")
    assert_close([programs.output(job) for job in jobs], plain, atol=0, rtol=0)
    assert not any(holder(job).is_inference() for job in jobs)
