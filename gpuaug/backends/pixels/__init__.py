"""The kernels of the steps on pixel values, which all three backends share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from types import ModuleType
from typing import Any

import torch

from gpuaug.backends.pixels import colour, filters, functions, jpeg, noise, tones
from gpuaug.plan import pixel_ops
from gpuaug.plan.ops import PixelOp, Quantize

KERNELS: dict[type[PixelOp], Callable[[torch.Tensor, Any], torch.Tensor]] = {
    Quantize: tones.quantize,
    pixel_ops.Autocontrast: tones.autocontrast,
    pixel_ops.Blur: filters.blur,
    pixel_ops.Call: functions.call,
    pixel_ops.Equalize: tones.equalize,
    pixel_ops.Erase: noise.erase,
    pixel_ops.Grey: colour.grey,
    pixel_ops.Invert: tones.invert,
    pixel_ops.Jitter: colour.jitter,
    pixel_ops.Jpeg: jpeg.round_trip,
    pixel_ops.Noise: noise.add_noise,
    pixel_ops.Posterize: tones.posterize,
    pixel_ops.Reorder: colour.reorder,
    pixel_ops.Sharpen: filters.sharpen,
    pixel_ops.Solarize: tones.solarize,
}


def run_pixel_op(pixels: torch.Tensor, ops: Sequence[PixelOp]) -> torch.Tensor:
    """New (B, C', H, W) float32 pixels: row b of `pixels` after `ops[b]`, on their own device.

    The ops are bound and have equal `group_key()`. Nothing here waits for the device.
    """
    result = _host().run(pixels, ops) if pixels.is_cpu else None
    return run_in_torch(pixels, ops) if result is None else result


@cache
def _host() -> ModuleType:
    from gpuaug.backends.pixels import host

    return host


def run_in_torch(pixels: torch.Tensor, ops: Sequence[PixelOp]) -> torch.Tensor:
    """The path that runs on any device."""
    kernel, device_type = KERNELS[type(ops[0])], pixels.device.type
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        with torch.autocast(device_type, enabled=False):
            return kernel(pixels, ops)
    return kernel(pixels, ops)
