"""The steps that change an image's values and leave its pixels where they are.

Each is one `PixelOp`, with its parameters, its form in torch and its kernel for the CPU. The
kernels' loops are written so that they vectorise.

Each step has torchvision's meaning. Unsigned pixels are not rounded between steps, so one that
tells levels apart takes the nearest.
"""

from __future__ import annotations

import numpy as np
from numpy import float32
from numpy.typing import ArrayLike
from torch import Tensor

from gpuaug._errors import Misuse
from gpuaug._jit import helper
from gpuaug.device import upload

ZERO, ONE = float32(0), float32(1)


def check_grey_or_rgb(name: str, channels: int) -> None:
    if channels not in (1, 3):
        raise Misuse(
            f"{name} needs 1 or 3 channels, but the image has {channels}. Load it with "
            "gpuaug.Image(..., mode='RGB'), or use a Lambda that knows those channels."
        )


def beside(pixels: Tensor, *columns: ArrayLike) -> Tensor:
    """Each row's parameters as (B, N, 1, 1) float32 on the pixels' device, after one upload."""
    return upload(np.column_stack(columns), np.float32, pixels.device)[:, :, None, None]


def flat(planes: np.ndarray) -> np.ndarray:
    return planes.reshape(len(planes), -1)


@helper
def clamped(value: float32, top: float32) -> float32:
    value = ZERO if value < ZERO else value
    return top if value > top else value


@helper
def rescale(values: np.ndarray, gain: float32, offset: float32) -> None:
    for at in range(len(values)):
        values[at] = clamped(values[at] * gain + offset, ONE)
