"""The same steps for CPU tensors, where a chain of eager torch calls is many times slower.

Each function reads one C-contiguous (C, H, W) image and writes `out`, which has its shape.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import PIL.Image
import torch
from numpy import float32

from gpuaug.backends.pixels import host_kernels as kernels
from gpuaug.backends.pixels.colour import blend_of
from gpuaug.backends.pixels.noise import keys_of, quantile
from gpuaug.plan import pixel_ops
from gpuaug.plan.ops import PixelOp, Quantize

Array = np.ndarray

_NEGLIGIBLE_TAP = 1e-8
_LONGEST_JPEG_SIDE = 65500


def run(pixels: torch.Tensor, ops: Sequence[PixelOp]) -> torch.Tensor | None:
    """The result of `run_pixel_op`, or None if torch must compute it."""
    function = _FUNCTIONS.get(type(ops[0]))
    if function is None or (function is _jpeg and max(pixels.shape) > _LONGEST_JPEG_SIDE):
        return None
    images = np.ascontiguousarray(pixels.numpy())
    out = np.empty_like(images)
    for image, target, op in zip(images, out, ops, strict=True):
        function(image, target, op)
    return torch.from_numpy(out)


def _flat(planes: Array) -> Array:
    return planes.reshape(len(planes), -1)


def _jitter(image: Array, out: Array, op: pixel_ops.Jitter) -> None:
    steps = [
        (factor, 0, 0, 1) if name == "hue" else blend_of(name, factor) for name, factor in op.steps
    ]
    np.copyto(out, image)
    kernels.jitter(_flat(out), np.array(steps, float32))


def _quantize(image: Array, out: Array, op: Quantize) -> None:
    kernels.staircase(image.ravel(), out.ravel(), *map(float32, (op.gain, 0, op.peak, 1 / op.peak)))


def _posterize(image: Array, out: Array, op: pixel_ops.Posterize) -> None:
    kernels.staircase(image.ravel(), out.ravel(), *map(float32, op.staircase()))


def _solarize(image: Array, out: Array, op: pixel_ops.Solarize) -> None:
    kernels.solarize(image.ravel(), out.ravel(), float32(op.threshold))


def _autocontrast(image: Array, out: Array, op: pixel_ops.Autocontrast) -> None:
    planes = _flat(image)
    least = planes.min(1)
    spread = planes.max(1) - least
    flat = spread <= op.FLAT
    least[flat], spread[flat] = 0, 1
    kernels.stretch(planes, _flat(out), least, spread)


def _equalize(image: Array, out: Array, op: pixel_ops.Equalize) -> None:
    kernels.equalize(_flat(image), _flat(out), float32(op.gain), float32(op.lift))


def _blur(image: Array, out: Array, op: pixel_ops.Blur) -> None:
    across, down = (
        np.array([tap for tap in op.taps(count) if tap > _NEGLIGIBLE_TAP], float32)
        for count in (op.width, op.height)
    )
    if len(across) // 2 >= image.shape[2] or len(down) // 2 >= image.shape[1]:
        raise ValueError(f"{op} would read outside an image of shape {image.shape}.")
    kernels.blur(image, out, across, down)


def _sharpen(image: Array, out: Array, op: pixel_ops.Sharpen) -> None:
    if min(image.shape[1:]) < 3:
        np.copyto(out, image)
    else:
        kernels.sharpen(image, out, float32(op.pull))


@cache
def _quantiles() -> Array:
    return quantile(torch.from_numpy(np.arange(2**16, dtype=np.uint16).view(np.int16))).numpy()


def _noise(image: Array, out: Array, op: pixel_ops.Noise) -> None:
    keys, mean, sigma = np.array(keys_of(op.seed), np.uint32), float32(op.mean), float32(op.sigma)
    kernels.add_noise(image.ravel(), out.ravel(), keys, _quantiles(), mean, sigma, op.clip)


def _erase(image: Array, out: Array, op: pixel_ops.Erase) -> None:
    np.copyto(out, image)
    if op.values is None:
        keys = np.array(keys_of(op.seed), np.uint32)
        kernels.paint_noise(out, np.array(op.window), keys, _quantiles(), op.clip)
    else:
        left, top, right, bottom = op.window
        out[:, top:bottom, left:right] = np.array(op.values, float32)[:, None, None]


def _jpeg(image: Array, out: Array, op: pixel_ops.Jpeg) -> None:
    kernels.staircase(image.ravel(), out.ravel(), *map(float32, (255, 0.5, 255, 1)))
    with np.errstate(invalid="ignore"):
        bands = [PIL.Image.fromarray(plane) for plane in out.astype(np.uint8)]
    file = io.BytesIO()
    picture = PIL.Image.merge("RGB", bands) if len(bands) == 3 else bands[0]
    picture.save(file, "JPEG", quality=op.quality)
    for plane, band in zip(out, PIL.Image.open(file, formats=["JPEG"]).split(), strict=True):
        np.multiply(np.asarray(band), float32(1 / 255), out=plane)


_FUNCTIONS: dict[type[PixelOp], Callable[[Array, Array, Any], None]] = {
    Quantize: _quantize,
    pixel_ops.Autocontrast: _autocontrast,
    pixel_ops.Blur: _blur,
    pixel_ops.Equalize: _equalize,
    pixel_ops.Erase: _erase,
    pixel_ops.Jitter: _jitter,
    pixel_ops.Jpeg: _jpeg,
    pixel_ops.Noise: _noise,
    pixel_ops.Posterize: _posterize,
    pixel_ops.Sharpen: _sharpen,
    pixel_ops.Solarize: _solarize,
}
