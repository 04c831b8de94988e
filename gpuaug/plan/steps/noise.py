"""Noise that is a hash of a seed and a position, and so the same on every device; and erasing."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from numpy import float32, ndarray, uint32
from torch import Tensor

from gpuaug._errors import Misuse
from gpuaug._jit import helper, kernel
from gpuaug.plan.ops import PixelOp, Values, per_channel
from gpuaug.plan.steps import ONE, beside, clamped

# Odd, with well-spread bits, and within int32. Products wrap around.
MULTIPLIERS = (0x61C88647, 0x21F0AAAD, 0x735A2D97)
_FIRST, _SECOND, _THIRD = map(uint32, MULTIPLIERS)


@dataclass(frozen=True)
class Noise(PixelOp):
    """Add Gaussian noise that `seeds` decide. `mean` and `sigma` are shares of the range."""

    seeds: ndarray
    mean: float
    sigma: float
    clip: bool

    @property
    def keeps_unit_range(self) -> bool:
        return self.clip

    needs_white = keeps_unit_range

    def bind(self, channels: int, peak: int | None) -> PixelOp:
        return replace(self, clip=True) if peak else self

    def in_torch(self, pixels: Tensor) -> Tensor:
        noise = _normal(pixels, beside(pixels, *keys(self.seeds)))
        noisy = noise.mul_(self.sigma).add_(self.mean).add_(pixels)
        return noisy.clamp_(0, 1) if self.clip else noisy

    def on_host(self, image: ndarray, row: int) -> ndarray:
        words, spread = map(uint32, keys(self.seeds[row])), map(float32, (self.mean, self.sigma))
        _add_noise(image.ravel(), *words, quantiles(), *spread, self.clip)
        return image


@dataclass(frozen=True)
class Erase(PixelOp):
    """Paint `windows` (left, top, right, bottom) with `values`, or with standard normal noise.

    `clip` keeps that noise in [0, 1], as an unsigned type needs.
    """

    windows: ndarray
    values: Values | None
    seeds: ndarray
    clip: bool = False

    @property
    def keeps_unit_range(self) -> bool:
        return self.clip if self.values is None else all(0 <= v <= 1 for v in self.values)

    def bind(self, channels: int, peak: int | None) -> PixelOp:
        if self.values is None:
            return replace(self, clip=peak is not None)
        per_channel(self.values, channels, "RandomErasing's value")
        if peak and not all(0 <= value <= peak for value in self.values):
            raise Misuse(
                f"RandomErasing's value {self.values} is outside 0 to {peak}, the image's range at "
                "that step. Give it in those units, or erase after Normalize."
            )
        return replace(self, values=tuple(value / (peak or 1) for value in self.values))

    def in_torch(self, pixels: Tensor) -> Tensor:
        paints = keys(self.seeds) if self.values is None else [[self.values] * len(pixels)]
        window, paint = beside(pixels, self.windows, *paints).tensor_split([4], dim=1)
        if self.values is None:
            paint = _normal(pixels, paint).clamp_(0, 1) if self.clip else _normal(pixels, paint)
        left, top, right, bottom = window.split(1, dim=1)
        y = torch.arange(pixels.shape[2], device=pixels.device).view(-1, 1)
        x = torch.arange(pixels.shape[3], device=pixels.device)
        return torch.where(((top <= y) & (y < bottom)) & ((left <= x) & (x < right)), paint, pixels)

    def on_host(self, image: ndarray, row: int) -> ndarray:
        left, top, right, bottom = window = tuple(self.windows[row].tolist())
        if self.values is None:
            _paint_noise(image, window, *map(uint32, keys(self.seeds[row])), quantiles(), self.clip)
        else:
            image[:, top:bottom, left:right] = np.array(self.values, float32)[:, None, None]
        return image


def keys(seeds: ndarray) -> tuple[ndarray, ndarray]:
    """Two keys of 24 bits, which float32 parameters carry exactly."""
    return seeds & 0xFFFFFF, seeds >> 24 & 0xFFFFFF


def _quantile(ranks: Tensor) -> Tensor:
    """The standard normal value for each of the 65536 equally likely ranks from -32768."""
    return ranks.float().add_(0.5).mul_(2.0**-15).erfinv_().mul_(math.sqrt(2))


def _normal(pixels: Tensor, keys: Tensor) -> Tensor:
    shape, (first, second) = pixels.shape[1:], keys.int().split(1, dim=1)
    counter = torch.arange(math.prod(shape), dtype=torch.int32, device=pixels.device).view(shape)
    state = counter * MULTIPLIERS[0] + first
    state = state.bitwise_xor_((state >> 16).bitwise_and_(0xFFFF)).mul_(MULTIPLIERS[1])
    state = state.bitwise_xor_(second)
    state = state.bitwise_xor_((state >> 15).bitwise_and_(0x1FFFF)).mul_(MULTIPLIERS[2])
    return _quantile(state >> 16)


@cache
def quantiles() -> ndarray:
    """Indexed by a rank's 16 bits, read as unsigned."""
    return _quantile(torch.from_numpy(np.arange(2**16, dtype=np.uint16).view(np.int16))).numpy()


@helper
def _rank(counter: int, first: uint32, second: uint32) -> uint32:
    state = uint32(uint32(counter) * _FIRST + first)
    state = uint32(uint32(uint32(state ^ state >> uint32(16)) * _SECOND) ^ second)
    return uint32(uint32(state ^ state >> uint32(15)) * _THIRD) >> uint32(16)


@kernel
def _add_noise(
    values: ndarray, first: uint32, second: uint32, quantiles: ndarray, mean: float32,
    sigma: float32, clip: bool,
) -> None:  # fmt: skip
    for at in range(len(values)):
        noisy = quantiles[_rank(at, first, second)] * sigma + mean + values[at]
        values[at] = clamped(noisy, ONE) if clip else noisy


@kernel
def _paint_noise(
    out: ndarray, window: tuple[int, ...], first: uint32, second: uint32, quantiles: ndarray,
    clip: bool,
) -> None:  # fmt: skip
    channels, height, width = out.shape
    for channel in range(channels):
        for y in range(window[1], min(window[3], height)):
            for x in range(window[0], min(window[2], width)):
                value = quantiles[_rank((channel * height + y) * width + x, first, second)]
                out[channel, y, x] = clamped(value, ONE) if clip else value
