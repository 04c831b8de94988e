"""Runs one job's program on the calling thread."""

from __future__ import annotations

import time

import numpy as np
import torch

from gpuaug.backends.cpu.kernels import resample_any, resample_rgb
from gpuaug.backends.cpu.labels import resample_labels
from gpuaug.backends.cpu.layout import Pixels, pack
from gpuaug.backends.cpu.rgb import LANES
from gpuaug.backends.pixels import run_pixel_op
from gpuaug.backends.sampling import displace
from gpuaug.plan.ops import Displace
from gpuaug.plan.program import Resample, Step
from gpuaug.samples.jobs import Job

_UINT8, _FLOAT32, _INT64 = np.dtype(np.uint8), np.dtype(np.float32), np.dtype(np.int64)
_LIKE = {dtype: dtype.type(0) for dtype in (_UINT8, _FLOAT32, _INT64)}
_WRITABLE_IMAGES: dict[torch.dtype, np.dtype] = {torch.float32: _FLOAT32, torch.uint8: _UINT8}
_WRITABLE_LABELS: dict[torch.dtype, np.dtype] = {
    torch.int64: _INT64,
    torch.uint8: _UINT8,
    torch.float32: _FLOAT32,
}


def render(job: Job, target: Pixels) -> float:
    """Write the job's output to `target`, its row of `job.batch`. Returns the seconds decoding."""
    began = time.perf_counter()
    pixels, step = job.load()
    decoding = time.perf_counter() - began
    program = job.program
    if not program.channels:
        return decoding
    if not isinstance(pixels, np.ndarray):
        pixels = pixels.cpu().numpy()
    if len(program.steps) > 1:
        pixels, step = _all_but_last(pixels, (step, *program.steps[1:]))
    dtype = (_WRITABLE_LABELS if program.labels else _WRITABLE_IMAGES).get(job.dtype)
    if dtype is None:
        job.batch[job.row].copy_(_into_new_planes(pixels, step)[0])
    else:
        _resample(pixels, step, target, dtype)
    return decoding


def _all_but_last(pixels: np.ndarray, steps: tuple[Step, ...]) -> tuple[np.ndarray, Resample]:
    """The HWC input of the last step, and that step."""
    *earlier, last = steps
    for step in earlier:
        if isinstance(step, Resample):
            planes = _into_new_planes(pixels, step)
        elif isinstance(step, Displace):
            planes = displace(planes, [step])
        else:
            planes = run_pixel_op(planes, [step])
        pixels = planes[0].numpy().transpose(1, 2, 0)
    assert isinstance(last, Resample)
    return pixels, last


def _into_new_planes(pixels: np.ndarray, step: Resample) -> torch.Tensor:
    whole = step.colour is None and pixels.dtype.kind != "f"
    channels = len(step.colour.scale) if step.colour else pixels.shape[2]
    planes = np.empty((1, channels, *step.size), _INT64 if whole else _FLOAT32)
    _, plane, row, pixel = planes.strides
    _resample(
        pixels,
        step,
        Pixels(planes.ctypes.data, *step.size, channels, row, pixel, plane),
        planes.dtype,
    )
    return torch.from_numpy(planes)


def _resample(pixels: np.ndarray, step: Resample, target: Pixels, dtype: np.dtype) -> None:
    labels = step.colour is None
    if pixels.dtype not in _LIKE or (pixels.dtype == _INT64 and not labels):
        wide = _INT64 if labels and pixels.dtype.kind != "f" else _FLOAT32
        pixels, step = _cut(pixels, step, wide)
    interleaved = pixels.strides[1] == pixels.shape[2] * pixels.itemsize
    if step.filter and not interleaved:
        pixels, step = _cut(pixels, step, pixels.dtype)
    packed = pack(pixels, step, target)
    if labels:
        resample_labels(packed, _LIKE[pixels.dtype], _LIKE[dtype])
    elif interleaved and _suits_rgb_kernel(pixels, step):
        resample_rgb(packed, dtype == _UINT8)
    else:
        resample_any(packed, dtype == _UINT8, _LIKE[pixels.dtype])


def _cut(pixels: np.ndarray, step: Resample, dtype: np.dtype) -> tuple[np.ndarray, Resample]:
    """The window alone, as contiguous `dtype`."""
    left, top, right, bottom = step.window
    cut = np.array(pixels[top:bottom, left:right], dtype, order="C")
    return cut, step._replace(window=(0, 0, right - left, bottom - top))


def _suits_rgb_kernel(pixels: np.ndarray, step: Resample) -> bool:
    if pixels.dtype != _UINT8 or pixels.strides[1:] != (3, 1):
        return False
    if step.matrix is None:
        return True
    height, width = step.middle
    return (
        len(step.matrix) == 6
        and step.interpolation != "bicubic"
        and step.edge == "edge"
        and height > 1 < width
        and step.size[1] >= LANES
        # It counts bytes in 32 bits, and walks the image forwards.
        and height * max(3 * width, abs(pixels.strides[0])) < 2**31
        and (step.filter is not None or _runs_forwards(pixels, step))
    )


def _runs_forwards(pixels: np.ndarray, step: Resample) -> bool:
    left, top, right, bottom = step.region
    return left < right and top < bottom and pixels.strides[0] > 0
