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
from gpuaug.plan.steps import ONE, beside, clamped, flat

# Odd, with well-spread bits, and within int32. Products wrap around.
MULTIPLIERS = (0x61C88647, 0x21F0AAAD, 0x735A2D97)
_FIRST, _SECOND, _THIRD = map(uint32, MULTIPLIERS)
# Each takes a byte a pixel on the device.
_WINDOWS_AT_ONCE = 16


@dataclass(frozen=True)
class Noise(PixelOp):
    """Add Gaussian noise that `seeds` decide. `mean` and `sigma` are shares of the range.

    `shared` noise is the same in all channels. With `levels`, it is rounded toward zero, to a
    multiple of 1 / `levels`.
    """

    seeds: ndarray
    mean: float | ndarray
    sigma: float | ndarray
    clip: bool
    shared: bool = False
    levels: int = 0

    @property
    def spread(self) -> list[ndarray]:
        """Each row's mean and sigma."""
        return [np.full(len(self.seeds), each) for each in (self.mean, self.sigma)]

    @property
    def keeps_unit_range(self) -> bool:
        return self.clip

    needs_white = keeps_unit_range

    def bind(self, channels: int, peak: int | None) -> PixelOp:
        return replace(self, clip=True) if peak else self

    def in_torch(self, pixels: Tensor) -> Tensor:
        words, mean, sigma = beside(pixels, *keys(self.seeds), *self.spread).split((2, 1, 1), 1)
        noise = _normal(_ranks(pixels.narrow(1, 0, 1) if self.shared else pixels, words))
        noise.mul_(sigma).add_(mean)
        noisy = pixels + (noise.mul_(self.levels).trunc_() / self.levels if self.levels else noise)
        return noisy.clamp_(0, 1) if self.clip else noisy

    def on_host(self, image: ndarray, row: int) -> ndarray:
        first, second = map(uint32, keys(self.seeds[row]))
        mean, sigma, levels = map(float32, (*(each[row] for each in self.spread), self.levels))
        for values in flat(image) if self.shared else [image.ravel()]:
            _add_noise(values, first, second, quantiles(), mean, sigma, levels, self.clip)
        return image


@dataclass(frozen=True)
class Erase(PixelOp):
    """Paint `windows` (left, top, right, bottom) with `values`, or with standard normal noise.

    A row has one window, or they are (N, K, 4). `clip` keeps the noise in [0, 1], as an unsigned
    type needs. `uniform` noise is uniform in that range; `solid` noise has one value a channel.
    """

    windows: ndarray
    values: Values | None
    seeds: ndarray
    clip: bool = False
    uniform: bool = False
    solid: bool = False

    @property
    def keeps_unit_range(self) -> bool:
        if self.values is None:
            return self.clip or self.uniform
        return all(0 <= value <= 1 for value in self.values)

    def bind(self, channels: int, peak: int | None) -> PixelOp | None:
        if self.values is None:
            return replace(self, clip=peak is not None)
        per_channel(self.values, channels, "The value to erase with")
        if peak and not all(0 <= value <= peak for value in self.values):
            raise Misuse(
                f"The value to erase with, {self.values}, is outside 0 to {peak}, the image's "
                "range at that step. Give it in those units, or erase after Normalize."
            )
        return replace(self, values=tuple(value / (peak or 1) for value in self.values))

    def in_torch(self, pixels: Tensor) -> Tensor:
        paints = keys(self.seeds) if self.values is None else [[self.values] * len(pixels)]
        sides = self.windows.reshape(len(pixels), -1)
        windows, paint = beside(pixels, sides, *paints).tensor_split([sides.shape[1]], dim=1)
        if self.values is None:
            ranks = _ranks(pixels.narrow(2, 0, 1).narrow(3, 0, 1) if self.solid else pixels, paint)
            paint = _uniform(ranks) if self.uniform else _normal(ranks)
            paint = paint.clamp_(0, 1) if self.clip else paint
        y = torch.arange(pixels.shape[2], device=pixels.device).view(-1, 1)
        x = torch.arange(pixels.shape[3], device=pixels.device)
        for some in windows.unflatten(1, (-1, 4)).split(_WINDOWS_AT_ONCE, 1):
            left, top, right, bottom = some.unbind(2)
            inside = ((top <= y) & (y < bottom)) & ((left <= x) & (x < right))
            pixels = torch.where(inside.any(1, keepdim=True), paint.to(pixels.dtype), pixels)
        return pixels

    def on_host(self, image: ndarray, row: int) -> ndarray:
        colour = np.resize(np.array(self.values or 0, float32), (len(image), 1, 1))
        if self.values is None:
            noise = *map(uint32, keys(self.seeds[row])), quantiles(self.uniform), self.clip
            _paint_noise(colour, (0, 0, 1, 1), *noise)
        for left, top, right, bottom in self.windows[row].reshape(-1, 4).tolist():
            if self.values is None and not self.solid:
                _paint_noise(image, (left, top, right, bottom), *noise)
            else:
                image[:, top:bottom, left:right] = colour
        return image


@dataclass(frozen=True)
class EraseMaps(Erase):
    """Paint (N, K, 4) windows of masks and depth maps with `values`. Images pass by."""

    def bind(self, channels: int, peak: int | None) -> PixelOp | None:
        return None


def keys(seeds: ndarray) -> tuple[ndarray, ndarray]:
    """Two keys of 24 bits, which float32 parameters carry exactly."""
    return seeds & 0xFFFFFF, seeds >> 24 & 0xFFFFFF


def _normal(ranks: Tensor) -> Tensor:
    """The standard normal value for each of the 65536 equally likely ranks from -32768."""
    return ranks.float().add_(0.5).mul_(2.0**-15).erfinv_().mul_(math.sqrt(2))


def _uniform(ranks: Tensor) -> Tensor:
    return ranks.float().add_(2**15 + 0.5).mul_(2.0**-16)


def _ranks(pixels: Tensor, keys: Tensor) -> Tensor:
    shape, (first, second) = pixels.shape[1:], keys.int().split(1, dim=1)
    counter = torch.arange(math.prod(shape), dtype=torch.int32, device=pixels.device).view(shape)
    state = counter * MULTIPLIERS[0] + first
    state = state.bitwise_xor_((state >> 16).bitwise_and_(0xFFFF)).mul_(MULTIPLIERS[1])
    state = state.bitwise_xor_(second)
    state = state.bitwise_xor_((state >> 15).bitwise_and_(0x1FFFF)).mul_(MULTIPLIERS[2])
    return state >> 16


@cache
def quantiles(uniform: bool = False) -> ndarray:
    """Indexed by a rank's 16 bits, read as unsigned."""
    ranks = torch.from_numpy(np.arange(2**16, dtype=np.uint16).view(np.int16))
    return (_uniform(ranks) if uniform else _normal(ranks)).numpy()


@helper
def _rank(counter: int, first: uint32, second: uint32) -> uint32:
    state = uint32(uint32(counter) * _FIRST + first)
    state = uint32(uint32(uint32(state ^ state >> uint32(16)) * _SECOND) ^ second)
    return uint32(uint32(state ^ state >> uint32(15)) * _THIRD) >> uint32(16)


@kernel
def _add_noise(
    values: ndarray, first: uint32, second: uint32, quantiles: ndarray, mean: float32,
    sigma: float32, levels: float32, clip: bool,
) -> None:  # fmt: skip
    for at in range(len(values)):
        noise = quantiles[_rank(at, first, second)] * sigma + mean
        noisy = values[at] + (np.trunc(noise * levels) / levels if levels else noise)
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
