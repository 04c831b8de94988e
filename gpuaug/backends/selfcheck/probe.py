"""The self-check's subprocess: `python -m gpuaug.backends.selfcheck.probe DEVICE PASSED PATH...`.

PASSED lists, with commas, the paths that an earlier process has found sound.
"""

from __future__ import annotations

import faulthandler
import json
import sys
from collections.abc import Collection, Sequence
from functools import cache

import numpy as np
import torch

from gpuaug.backends.base import Backend, gist
from gpuaug.backends.kornia import KorniaBackend
from gpuaug.backends.routes import open_route
from gpuaug.backends.selfcheck import trial
from gpuaug.backends.selfcheck.timing import time_routes
from gpuaug.backends.selfcheck.verdicts import MARK, TIMING, Verdict
from gpuaug.plan.geometry import Size, affine, scaling
from gpuaug.plan.ops import Displace, Fill, Op, Warp, crop, orientation
from gpuaug.plan.rows import objects
from gpuaug.plan.steps.channels import BRIGHTNESS, CONTRAST, HUE, Jitter
from gpuaug.plan.steps.filters import Blur, Sharpen
from gpuaug.plan.steps.noise import Noise
from gpuaug.plan.steps.tones import Autocontrast, Equalize
from gpuaug.samples.jobs import Job, Results

_SIZE = (32, 64)
_FILL = Fill((40.0,), mask=255)
_CPU = torch.device("cpu")
_LONGEST_TIMING_SECONDS = 120
# DALI's output is the batch only when nvJPEG takes every file. The second batch is mixed.
_BATCHES: Sequence[Sequence[tuple[str, Size, str, str, dict[str, int]]]] = (
    (
        ("a 4:2:0 JPEG", (120, 171), "RGB", "JPEG", {"subsampling": 2}),
        ("a grey JPEG", (110, 165), "L", "JPEG", {}),
        # nvJPEG takes another way through a file of over a million pixels.
        ("a large JPEG", (1000, 1100), "RGB", "JPEG", {}),
    ),
    (
        ("a PNG", (105, 155), "RGB", "PNG", {}),
        ("a 4:4:4 JPEG", (133, 160), "RGB", "JPEG", {"subsampling": 0}),
        ("a progressive JPEG", (101, 152), "RGB", "JPEG", {"progressive": True}),
    ),
)


def main(device_name: str, earlier: str, *paths: str) -> None:
    device, passed = torch.device(device_name), earlier.split(",")
    for path in paths:
        verdict = timed(device, passed) if path == TIMING else check(path, device, passed)
        print(f"\n{MARK}{json.dumps(verdict)}", flush=True)
        if verdict.status != "ok":
            return
        passed.append(path)


def check(path: str, device: torch.device, passed: Collection[str] = ()) -> Verdict:
    # Where torch on the CPU is itself on trial, the compiled kernels are the judge.
    expected = _expected("cpu" if (path, device) == ("kornia", _CPU) else "kornia")
    worst = 0.0
    try:
        for layout in (torch.contiguous_format, torch.channels_last):
            found = _render(_backend(path, device, layout, passed))
            worst = max(worst, *map(trial.difference, found, expected))
    except trial.Mismatch as mismatch:
        return Verdict(path, "failed", str(mismatch))
    except Exception as error:
        return Verdict(path, "undecided" if trial.is_busy(error) else "failed", gist(error))
    return Verdict(path, "ok", f"within a mean of {worst:.2f}/255 of the CPU's result")


def timed(device: torch.device, passed: Collection[str]) -> Verdict:
    # A hang then ends as a crash, which is remembered, and no later run waits for it.
    faulthandler.dump_traceback_later(_LONGEST_TIMING_SECONDS, exit=True, file=sys.__stderr__ or 2)
    try:
        return Verdict(TIMING, "ok", "", time_routes(device, passed))
    except Exception as error:
        return Verdict(TIMING, "undecided" if trial.is_busy(error) else "ok", gist(error))
    finally:
        faulthandler.cancel_dump_traceback_later()


def _backend(
    path: str, device: torch.device, layout: torch.memory_format, passed: Collection[str]
) -> Backend:
    if path == "triton":
        import triton

        if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
            raise trial.Mismatch(f"Triton {triton.__version__} is too old")
    # DALI hands over to whatever it would in a loader.
    use_triton = path == "triton" or (path == "dali" and "triton" in passed)
    host_decoded = KorniaBackend(device, layout, use_triton)
    if path == "dali" and layout == torch.channels_last and not use_triton:
        from gpuaug.backends.dali import DaliBackend

        return DaliBackend(device, layout, host_decoded, takes_pixels=True)  # As when it is named.
    return open_route(path, host_decoded)


@cache
def _expected(path: str) -> list[trial.Picture]:
    return _render(_backend(path, _CPU, torch.contiguous_format, ()))


def _render(backend: Backend) -> list[trial.Picture]:
    try:
        return [picture for files in _files() for picture in trial.render(backend, _jobs(files))]
    finally:
        backend.close()


def _jobs(files: list[tuple[str, Size, bytes, bytes]]) -> list[Job]:
    (names, sizes, pictures, masks), results = zip(*files, strict=True), Results(len(files))
    return [
        trial.job_of(list(zip(names, data, strict=True)), ops, results, column + kind, bool(kind))
        for column, ops in _plans(np.array(sizes)).items()
        for kind, data in (("", pictures), (" mask", masks))
        if not (kind and column in ("recoloured", "retouched"))
    ]


def _plans(sizes: np.ndarray) -> dict[str, Sequence[Op]]:
    count, (height, width) = len(sizes), _SIZE
    outputs = np.full((count, 2), _SIZE)
    # No more of a shrink than a decoder may leave undone, so that all decode the same pixels.
    window = crop(sizes[:, ::-1] - (151, 71), np.full((count, 2), (70, 150)))
    resize = Warp(scaling(count, (150 / width, 70 / height)), outputs, "bilinear", "bilinear")
    cos, sin = np.cos(0.4), np.sin(0.4)
    turn = Warp(affine(count, cos, -sin, 12, sin, cos, -10), outputs, "bilinear", "bilinear", _FILL)
    tilt = Warp(affine(count, 1, 0.1, -3, 0, 1, 1, 0.002, 0.001), outputs, "bilinear", None, _FILL)
    ripple = np.sin(np.arange(height * width * 2, dtype=np.float32)).reshape(*_SIZE, 2)
    jitter = Jitter(
        np.array([(CONTRAST, HUE, BRIGHTNESS)] * count), np.array([(0.8, 0.2, 1.1)] * count)
    )
    halves, grain = np.full(count, 0.5), Noise(np.arange(count), 0.0, 0.1, True)
    return {
        "resized": [window, resize, orientation(2, outputs)],
        "rotated": [window, resize, turn],
        "distorted": [window, tilt, Displace(objects([ripple] * count), "bilinear", _FILL)],
        "recoloured": [window, resize, jitter, Autocontrast(), Equalize()],
        "retouched": [window, resize, Blur(5, 3, halves), Sharpen(4 * halves), grain],
    }


@cache
def _files() -> list[list[tuple[str, Size, bytes, bytes]]]:
    return [
        [
            (name, size, trial.encode(trial.waves(size), mode, format, **options), _mask(size))
            for name, size, mode, format, options in files
        ]
        for files in _BATCHES
    ]


def _mask(size: Size) -> bytes:
    y, x = np.ogrid[: size[0], : size[1]]
    return trial.encode((x // 7 + y // 5) % 19, "L", "PNG")


if __name__ == "__main__":
    main(*sys.argv[1:])
