"""The self-check's subprocess: `python -m gpuaug.backends.checks.probe DEVICE PATH...`."""

from __future__ import annotations

import io
import json
import math
import sys
from collections.abc import Sequence
from functools import cache

import numpy as np
import PIL.Image
import torch

from gpuaug.backends.base import Backend
from gpuaug.backends.checks.verdicts import MARK, Verdict
from gpuaug.backends.kornia import KorniaBackend
from gpuaug.backends.parts import gist
from gpuaug.plan.colour import Colour
from gpuaug.plan.fuse import fuse_image, fuse_map
from gpuaug.plan.geometry import Size
from gpuaug.plan.ops import Displace, Fill, Op, Warp, crop, orientation
from gpuaug.samples.jobs import Job
from gpuaug.storage.opened import EncodedImage
from gpuaug.storage.types import Reading

# What backends are promised to agree within.
_MEAN_LEVELS, _MASK_SHARE = 2.0, 0.995
_BUSY = ("out of memory", "busy or unavailable", "cudaerrormemoryallocation")
_SIZE = (48, 64)
_FILL = Fill((40.0,), mask=255)
_NORMALIZE = Colour((1 / 58, 1 / 57, 1 / 56), (-2.1, -2.0, -1.8))
_CPU = torch.device("cpu")


class Mismatch(Exception):
    """A path ran, but gave another picture than the CPU."""


def main(device_name: str, *paths: str) -> None:
    for path in paths:
        verdict = check(path, torch.device(device_name))
        print(f"\n{MARK}{json.dumps(verdict)}", flush=True)
        if verdict.status != "ok":
            return


def check(path: str, device: torch.device) -> Verdict:
    # Where torch on the CPU is itself on trial, the compiled kernels are the judge.
    expected = _expected("cpu" if (path, device) == ("kornia", _CPU) else "kornia")
    worst = 0.0
    try:
        for layout in (torch.contiguous_format, torch.channels_last):
            found = _render(_backend(path, device, layout))
            worst = max(worst, *map(_difference, found, expected))
    except Mismatch as mismatch:
        return Verdict(path, "failed", str(mismatch))
    except Exception as error:
        busy = any(words in str(error).lower() for words in _BUSY)
        return Verdict(path, "undecided" if busy else "failed", gist(error))
    return Verdict(path, "ok", f"within a mean of {worst:.2f}/255 of the CPU's result")


def _backend(path: str, device: torch.device, layout: torch.memory_format) -> Backend:
    if path == "cpu":
        from gpuaug.backends.cpu import CpuBackend

        return CpuBackend(device, layout)
    if path == "dali":
        from gpuaug.backends.dali import DaliBackend

        return DaliBackend(device, layout)
    if path == "triton":
        import triton

        if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
            raise Mismatch(f"Triton {triton.__version__} is too old")
    return KorniaBackend(device, layout, use_triton=path == "triton")


@cache
def _expected(path: str) -> list[Job]:
    return _render(_backend(path, _CPU, torch.contiguous_format))


def _render(backend: Backend) -> list[Job]:
    samples = [_jobs(*file) for file in _files()]
    work = backend.begin(len(samples))
    for row, jobs in enumerate(samples):
        work.add(row, jobs)
    for problem in work.finish().values():
        raise problem
    work.hand_over()
    backend.close()
    if backend.notes:  # It fell back, so what was to be checked did not run.
        raise Mismatch(backend.notes[0])
    return [job for jobs in samples for job in jobs]


def _difference(found: Job, expected: Job) -> float:
    """In levels of 255, or raises `Mismatch`."""
    ours, theirs = (job.batch[job.row].cpu() for job in (found, expected))
    what = f"{found.name}, {found.column},"
    if found.program.labels:
        share = (ours == theirs).float().mean().item()
        if share < _MASK_SHARE:
            raise Mismatch(f"{what} has only {share:.1%} of the CPU's ids")
        return 0.0
    levels = (ours - theirs).abs().mean().item() / min(_NORMALIZE.scale)
    if not levels <= _MEAN_LEVELS:
        raise Mismatch(f"{what} is a mean of {levels:.1f}/255 from the CPU's result")
    return levels


def _jobs(name: str, data: bytes, mask: bytes) -> list[Job]:
    jobs = []
    image, ids = (
        EncodedImage(name, data, Reading("RGB")),
        EncodedImage(name, mask, Reading("labels")),
    )
    size = image.header.height, image.header.width
    for column, ops in _plans(size).items():
        program = fuse_image([*ops, _NORMALIZE], size, 3, image.dtype)
        jobs.append(Job(image, program, torch.float32, column))
        jobs.append(Job(ids, fuse_map(ops, size, 1, 255, True), torch.int64, f"{column} mask"))
    return jobs


def _plans(size: Size) -> dict[str, Sequence[Op]]:
    height, width = _SIZE
    # No more of a shrink than a decoder may leave undone, so that all decode the same pixels.
    window = crop(size[0] - 101, size[1] - 151, (100, 150))
    resize = Warp((150 / width, 0, 0, 0, 100 / height, 0), _SIZE, "bilinear", "bilinear")
    cos, sin = math.cos(0.4), math.sin(0.4)
    turn = Warp((cos, -sin, 12, sin, cos, -10), _SIZE, "bilinear", "bilinear", _FILL)
    tilt = Warp((1, 0.1, -3, 0, 1, 1, 0.002, 0.001, 1), _SIZE, "bilinear", None, _FILL)
    ripple = np.sin(np.arange(height * width * 2, dtype=np.float32)).reshape(*_SIZE, 2)
    return {
        "resized": [window, resize, orientation(2, _SIZE)],
        "rotated": [window, resize, turn],
        "distorted": [window, tilt, Displace(ripple, "bilinear", _FILL)],
    }


@cache
def _files() -> list[tuple[str, bytes, bytes]]:
    return [
        ("a 4:2:0 JPEG", *_file((120, 171), "RGB", "JPEG", subsampling=2)),
        ("a 4:4:4 JPEG", *_file((133, 160), "RGB", "JPEG", subsampling=0)),
        ("a grey JPEG", *_file((110, 165), "L", "JPEG")),
        # nvJPEG takes another way through a file of over a million pixels.
        ("a large JPEG", *_file((1000, 1100), "RGB", "JPEG")),
        ("a PNG", *_file((105, 155), "RGB", "PNG")),
    ]


def _file(size: Size, mode: str, format: str, **options: int) -> tuple[bytes, bytes]:
    """A picture with waves short enough to show a shift of half a pixel, and its mask."""
    y, x = np.ogrid[: size[0], : size[1]]
    light = 128 + 40 * np.sin(x / 3) + 40 * np.cos(y / 4)
    planes = [light + 40 * np.sin((x + 2 * y) / 30 + 2 * channel) for channel in range(3)]
    picture, mask = io.BytesIO(), io.BytesIO()
    pixels = np.stack(planes, axis=2).astype(np.uint8)
    PIL.Image.fromarray(pixels).convert(mode).save(picture, format, **options)
    PIL.Image.fromarray(((x // 7 + y // 5) % 19).astype(np.uint8)).save(mask, "PNG")
    return picture.getvalue(), mask.getvalue()


if __name__ == "__main__":
    main(*sys.argv[1:])
