"""Steps that bring an image's values into a range, in whatever units they have."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from numpy import ndarray
from torch import Tensor

from gpuaug.plan.ops import PixelOp
from gpuaug.plan.steps import beside

STATISTICS = ("min", "max", "mean", "std")
_IN_TORCH: Any = torch.amin, torch.amax, torch.mean, partial(torch.std, correction=0)


@dataclass(frozen=True)
class Clamp(PixelOp):
    """`bounds` has each row's least and greatest value, which may be infinite."""

    bounds: ndarray

    @property
    def keeps_unit_range(self) -> bool:
        return bool(((self.bounds[:, 0] <= 1) & (self.bounds[:, 1] >= 0)).all())

    def bind(self, channels: int, peak: int | None) -> PixelOp:
        return Clamp(self.bounds / (peak or 1))

    def in_torch(self, pixels: Tensor) -> Tensor:
        return pixels.clamp(*beside(pixels, self.bounds).split(1, 1))


@dataclass(frozen=True)
class Standardize(PixelOp):
    """`(x - shift) / divisor`, each a weighted sum of the image's own `STATISTICS` and of 1.

    `weights` is (N, 2, 5). The statistics are those of each channel if `by_channel`.
    """

    weights: ndarray
    by_channel: bool

    @property
    def keeps_unit_range(self) -> bool:
        return False

    def in_torch(self, pixels: Tensor) -> Tensor:
        weights = beside(pixels, self.weights.reshape(-1, 10)).unflatten(1, (2, 5)).unbind(2)
        sums, axes = weights[-1][:, :, None], (2, 3) if self.by_channel else (1, 2, 3)
        for at, statistic in enumerate(_IN_TORCH):
            if self.weights[..., at].any():
                found = statistic(pixels, axes, keepdim=True)
                sums = sums + weights[at][:, :, None] * found[:, None]
        return (pixels - sums[:, 0]).div_(sums[:, 1])
