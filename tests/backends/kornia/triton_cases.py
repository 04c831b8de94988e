"""Compares the Triton kernels with the CPU backend: on a card or, as a script, interpreted."""

import numpy as np
import torch
from torch.testing import assert_close

from gpuaug.backends.kornia import KorniaBackend, fused
from gpuaug.plan.colour import Colour
from gpuaug.plan.ops import Quantize, crop, orientation
from gpuaug.storage.types import Patch
from tests.backends import programs
from tests.backends.programs import image_job, mask_job, random_jobs, resize, rotate

SIZE, SMALL = (45, 70), (18, 37)
PIXELS = np.random.default_rng(0).integers(0, 256, (*SIZE, 3), np.uint8)
SHRINK_AND_TURN = [crop(2, 3, (40, 60)), resize((40, 60), SMALL), rotate(SMALL, 25)]


def chosen_images():
    grey = PIXELS[:, :, :1].copy()
    return [
        image_job(PIXELS, [resize(SIZE, SMALL, "bicubic"), orientation(3, SMALL)]),
        image_job(PIXELS, [rotate(SIZE, 40, "nearest")]),
        image_job(PIXELS, [resize(SIZE, SMALL), Colour((1.0,), (2.0,), ((0.3, 0.6, 0.1),))]),
        image_job(grey, [rotate(SIZE, 9), Colour((1.0,), (0.0,), ((1.0,), (0.5,), (0.2,)))]),
        image_job(grey, [crop(0, 0, (1, 1)), resize((1, 1), (3, 3))]),
        image_job(PIXELS, [crop(1, 1, SMALL), Quantize(255), orientation(5, SMALL)]),
        *random_jobs("uint8", 10, kinds=programs.AFFINE, plain=True),
    ]


def chosen_masks():
    ripple = programs.random_op(np.random.default_rng(0), "elastic", SMALL, plain=True)
    return [
        *(mask_job(PIXELS, SHRINK_AND_TURN, dtype, None) for dtype in fused.LABEL_TYPES),
        mask_job(PIXELS, [*SHRINK_AND_TURN, ripple]),
        *random_jobs("mask", 12, kinds=programs.AFFINE),
    ]


def compare(backend, make_jobs, tolerance):
    jobs = make_jobs()
    assert all("Triton" in backend.route(job)[1][1] for job in jobs)
    found = programs.rendered(backend, jobs)
    assert backend.notes == []
    for ours, theirs in zip(found, programs.reference(make_jobs()), strict=True):
        assert ours.dtype == theirs.dtype
        assert_close(ours.float(), theirs.float(), atol=tolerance, rtol=0)


def compare_with_cpu(device):
    planar = KorniaBackend(device, torch.contiguous_format, use_triton=True)
    interleaved = KorniaBackend(device, torch.channels_last, use_triton=True)
    # The CPU rounds to whole levels after each resize, of which a program may have two.
    compare(planar, chosen_images, tolerance=1.01)
    compare(interleaved, chosen_masks, tolerance=0)
    whole_pixels = [crop(3, 4, SMALL), orientation(7, SMALL)]
    compare(interleaved, lambda: [image_job(PIXELS, whole_pixels)], tolerance=0)
    for dtype in fused.IMAGE_TYPES:  # uint8 and bfloat16 may round that half level to a whole one.
        compare(interleaved, lambda t=dtype: [image_job(PIXELS, SHRINK_AND_TURN, t)], tolerance=1)
    compare_from_device_cache(planar)


def compare_from_device_cache(backend):
    """Only the table is uploaded, in one copy, and the whole batch is one launch."""
    cached = torch.from_numpy(PIXELS).to(backend.device)
    plans = [SHRINK_AND_TURN, [crop(9, 11, SMALL)], [resize(SIZE, SMALL)]]
    jobs = [image_job(PIXELS, plan) for plan in plans]
    for job in jobs:
        job.source = type("Cached", (), {"encoded": None, "patch": lambda *_: Patch(cached)})()
    uploads, upload, send = [], fused.upload, fused.send
    fused.upload = lambda table, *rest: uploads.append(len(table)) or upload(table, *rest)
    fused.send = None
    try:
        found = programs.rendered(backend, jobs)
    finally:
        fused.upload, fused.send = upload, send
    assert (len(uploads), backend.notes) == (1, [])
    expected = programs.reference([image_job(PIXELS, plan) for plan in plans])
    assert_close(found, expected, atol=0.51, rtol=0)


if __name__ == "__main__":
    fused.TILE = 1024  # The interpreter's time goes by the number of tiles.
    compare_with_cpu(torch.device("cpu"))
