"""Steps that map each channel's values on their own."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy import float32, int32, ndarray
from torch import Tensor

from gpuaug._errors import Misuse
from gpuaug._jit import inlined, kernel
from gpuaug.plan.ops import Colour, PixelOp, Tonal, per_channel
from gpuaug.plan.steps import ONE, ZERO, beside, check_grey_or_rgb, clamped, flat, rescale

_INVERSION = Colour((-1.0,), (1.0,))
_INFINITY, _ROOT_OF_HALF = float32(np.inf), float32(0.5**0.5).view(int32)
_LOG_SERIES = tuple(float32(2 / math.log(2) / k) for k in (7, 5, 3, 1))
_EXP_SERIES = tuple(float32(math.log(2) ** k / math.factorial(k)) for k in range(6, -1, -1))


@dataclass(frozen=True)
class Quantize(PixelOp):
    """Clamp to [0, 1] and round down to a multiple of 1 / `peak`, as a cast to unsigned does."""

    peak: int
    scaled: bool = True

    @property
    def gain(self) -> float:
        # A scaled cast gives each level an equal share of [0, 1]. A plain one truncates, with
        # slack so that a whole value survives the division by `peak`.
        return self.peak + 0.999 if self.scaled else self.peak * (1 + 1e-6)

    def in_torch(self, pixels: Tensor) -> Tensor:
        return (pixels * self.gain).floor_().clamp_(0, self.peak).mul_(1 / self.peak)

    def on_host(self, image: ndarray, row: int) -> ndarray:
        return stepped(image, self.gain, 0, self.peak, 1 / self.peak)


@dataclass(frozen=True)
class Posterize(Tonal):
    """Keep the highest `bits` of each value."""

    bits: ndarray
    peak: int | None = None

    def bind(self, channels: int, peak: int | None) -> PixelOp:
        return Posterize(self.bits, peak)

    def as_colours(self, channels: int) -> list[tuple[ndarray | bool, Colour]]:
        return [(self.bits >= self.peak.bit_length(), Colour((1.0,)))] if self.peak else []

    def staircase(self, bits: ndarray) -> tuple[ndarray, ...]:
        levels = 2.0**bits
        if self.peak is None:
            return levels, 0 * levels, levels - 1, 1 / levels
        width = np.maximum((self.peak + 1) // levels, 1)
        return self.peak / width, 0.5 / width, levels - 1, width / self.peak

    def in_torch(self, pixels: Tensor) -> Tensor:
        gain, lift, top, rise = beside(pixels, *self.staircase(self.bits)).split(1, 1)
        return torch.addcmul(lift, pixels, gain).floor_().clamp_min_(0).clamp_max_(top).mul_(rise)

    def on_host(self, image: ndarray, row: int) -> ndarray:
        return stepped(image, *self.staircase(self.bits[row]))


def stepped(image: ndarray, *staircase: float | ndarray) -> ndarray:
    """`clamp(floor(x * gain + lift), 0, top) * rise` in place, given those four."""
    _climb(image.ravel(), *map(float32, staircase))
    return image


def as_bytes(image: ndarray) -> ndarray:
    """The nearest of 256 levels, for another library's kernel. It overwrites `image`."""
    with np.errstate(invalid="ignore"):
        return stepped(image, 255, 0.5, 255, 1).astype(np.uint8)


def from_bytes(planes: Iterable[ndarray], image: ndarray) -> ndarray:
    for plane, target in zip(planes, image, strict=True):
        np.multiply(plane, float32(1 / 255), out=target)
    return image


def nearest_levels(pixels: Tensor) -> Tensor:
    """`as_bytes` in torch, as floats. A NaN is black, since it may become an index."""
    return (pixels * 255).add_(0.5).nan_to_num_().floor_().clamp_(0, 255)


@kernel
def _climb(values: ndarray, gain: float32, lift: float32, top: float32, rise: float32) -> None:
    for at in range(len(values)):
        values[at] = clamped(np.floor(values[at] * gain + lift), top) * rise


@dataclass(frozen=True)
class Invert(Tonal):
    def as_colours(self, channels: int) -> list[tuple[ndarray | bool, Colour]]:
        return [(True, _INVERSION)]

    def in_torch(self, pixels: Tensor) -> Tensor:
        return 1 - pixels


@dataclass(frozen=True)
class Solarize(Tonal):
    """Invert the values from `thresholds` up: in the leaf's units, or a share of its range.

    Given `additions`, which are shares of the range, it raises the lower values by them instead.
    """

    thresholds: ndarray
    relative: bool = False
    additions: ndarray | None = None

    def bind(self, channels: int, peak: int | None) -> PixelOp:
        white = peak or 1
        thresholds = self.thresholds * white if self.relative else self.thresholds
        if thresholds.max() > white:
            raise Misuse(
                f"RandomSolarize's threshold {thresholds.max()} is above {white}, which is white "
                "at that step. Give it in the image's units: up to 255 for uint8, and up to 1 for "
                "floats."
            )
        # The slack keeps a share that stands for a whole level from rounding up to the next.
        shares = (np.ceil(thresholds - 1e-6) - 0.5) / peak if peak else thresholds
        return Solarize(shares, True, self.additions)

    def as_colours(self, channels: int) -> list[tuple[ndarray | bool, Colour]]:
        return [(self.thresholds <= 0, _INVERSION)] if self.additions is None else []

    def in_torch(self, pixels: Tensor) -> Tensor:
        if self.additions is None:
            return torch.where(pixels >= beside(pixels, self.thresholds), 1 - pixels, pixels)
        threshold, addition = beside(pixels, self.thresholds, self.additions).split(1, 1)
        return torch.where(pixels >= threshold, pixels, (pixels + addition).clamp_(0, 1))

    def on_host(self, image: ndarray, row: int) -> ndarray:
        addition = None if self.additions is None else float32(self.additions[row])
        _solarize(image.ravel(), float32(self.thresholds[row]), addition)
        return image


@kernel
def _solarize(values: ndarray, threshold: float32, addition: float32 | None) -> None:
    for at in range(len(values)):
        value = values[at]
        if addition is None:
            values[at] = ONE - value if value >= threshold else value
        else:
            values[at] = value if value >= threshold else clamped(value + addition, ONE)


@dataclass(frozen=True)
class Levels(Tonal):
    """`x * scale + offset`, clamped to [0, 1]. Both are (N, 1), or have a column for each channel.

    With `by_mean`, the offsets are shares of the image's mean.
    """

    scales: ndarray
    offsets: ndarray
    by_mean: bool = False

    def bind(self, channels: int, peak: int | None) -> PixelOp:
        per_channel(self.offsets, channels, "A shift of levels")
        return self

    def as_colours(self, channels: int) -> list[tuple[ndarray | bool, Colour]]:
        ends = np.hstack([self.offsets, self.scales + self.offsets])
        fits: ndarray = np.all((ends >= 0) & (ends <= 1), axis=1)
        return [] if self.by_mean else [(fits, Colour(self.scales, self.offsets))]

    def in_torch(self, pixels: Tensor) -> Tensor:
        given = beside(pixels, self.scales, self.offsets)
        scale, offset = given.tensor_split([self.scales.shape[1]], dim=1)
        if self.by_mean:
            offset = offset * pixels.mean((1, 2, 3), keepdim=True)
        return torch.addcmul(offset, pixels, scale).clamp_(0, 1)

    def on_host(self, image: ndarray, row: int) -> ndarray:
        line = np.empty((2, len(image)), float32)
        with np.errstate(invalid="ignore"):
            line[0], line[1] = self.scales[row], self.offsets[row]
            line[1] *= image.mean() if self.by_mean else 1
        _rescale(flat(image), *line)
        return image


@kernel
def _rescale(planes: ndarray, scales: ndarray, offsets: ndarray) -> None:
    for channel in range(len(planes)):
        rescale(planes[channel], scales[channel], offsets[channel])


@dataclass(frozen=True)
class Gamma(Tonal):
    """`gain * x**gamma`, with black for what is below it. `clip` stops it at white."""

    gammas: ndarray
    gains: ndarray
    clip: bool = False

    @property
    def keeps_unit_range(self) -> bool:
        return self.clip or bool((self.gains <= 1).all())

    @property
    def curve(self) -> tuple[ndarray, ...]:
        """The gamma, the gain, the least base and the greatest result. Zero to the 0 is 1."""
        top = np.full(len(self.gains), 1.0 if self.clip else np.inf)
        return self.gammas, self.gains, np.where(self.gammas == 0, 1.0, 0.0), top

    def bind(self, channels: int, peak: int | None) -> PixelOp:
        return replace(self, clip=True) if peak else self

    def in_torch(self, pixels: Tensor) -> Tensor:
        gamma, gain, least, top = beside(pixels, *self.curve).split(1, 1)
        return pixels.clamp_min(least).pow_(gamma).mul_(gain).clamp_max_(top)

    def on_host(self, image: ndarray, row: int) -> ndarray:
        _apply_gamma(image.ravel(), *(float32(column[row]) for column in self.curve))
        return image


@kernel
def _apply_gamma(
    values: ndarray, gamma: float32, gain: float32, least: float32, top: float32
) -> None:
    for at in range(len(values)):
        base = least if values[at] < least else values[at]
        power = _exp2(_log2(base) * gamma) if ZERO < base < _INFINITY else base
        values[at] = clamped(power * gain, top)


@inlined
def _log2(value: float32) -> float32:
    """This and `_exp2` are series that vectorise, which the C library's calls do not."""
    bits = float32(value).view(int32)
    exponent = int32(bits - _ROOT_OF_HALF) >> 23
    mantissa = int32(bits - (exponent << 23)).view(float32)
    ratio, total = (mantissa - ONE) / (mantissa + ONE), ZERO
    for term in _LOG_SERIES:
        total = total * (ratio * ratio) + term
    return float32(exponent) + total * ratio


@inlined
def _exp2(value: float32) -> float32:
    exponent, total = clamped(np.floor(value + float32(127.5)), float32(255)), ZERO
    for term in _EXP_SERIES:
        total = total * (value - (exponent - float32(127))) + term
    return total * int32(int32(exponent) << 23).view(float32)


@dataclass(frozen=True)
class Autocontrast(Tonal):
    """Stretch each channel to [0, 1], unless it is flat."""

    # Resampling leaves a flat image uneven by a rounding error, which must not be stretched.
    FLAT = 1e-5

    def bind(self, channels: int, peak: int | None) -> PixelOp:
        check_grey_or_rgb("Autocontrast", channels)
        return self

    def in_torch(self, pixels: Tensor) -> Tensor:
        least = pixels.amin((2, 3), keepdim=True)
        spread = pixels.amax((2, 3), keepdim=True) - least
        is_flat = spread <= self.FLAT
        stretched = (pixels - least.masked_fill(is_flat, 0)).div_(spread.masked_fill(is_flat, 1))
        return stretched.clamp_(0, 1)

    def on_host(self, image: ndarray, row: int) -> ndarray:
        least = flat(image).min(1)
        spread = flat(image).max(1) - least
        is_flat = spread <= self.FLAT
        least[is_flat], spread[is_flat] = 0, 1
        _stretch(flat(image), least, spread)
        return image


@kernel
def _stretch(planes: ndarray, leasts: ndarray, spreads: ndarray) -> None:
    for channel in range(len(planes)):
        values, least, spread = planes[channel], leasts[channel], spreads[channel]
        for at in range(len(values)):
            values[at] = clamped((values[at] - least) / spread, ONE)


@dataclass(frozen=True)
class Equalize(Tonal):
    """Pillow's equalization of each channel, over the 256 levels `floor(x * gain + lift)`."""

    gain: float = 255.999
    lift: float = 0.0

    def bind(self, channels: int, peak: int | None) -> PixelOp:
        if peak is None or peak == 1:
            return self
        width = (peak + 1) / 256
        return Equalize(peak / width, 0.5 / width)

    def in_torch(self, pixels: Tensor) -> Tensor:
        from kornia.enhance import equalize

        # A NaN would become an index that trips an assertion on the device.
        levels = (pixels * self.gain).add_(self.lift).nan_to_num_().clamp_(0, 255).floor_()
        return equalize(levels.mul_(1 / 255))

    def on_host(self, image: ndarray, row: int) -> ndarray:
        _equalize(flat(image), float32(self.gain), float32(self.lift))
        return image


@kernel
def _equalize(planes: ndarray, gain: float32, lift: float32) -> None:
    levels, table = np.empty(planes.shape[1], np.uint8), np.empty(256, float32)
    for channel in range(len(planes)):
        values, counts = planes[channel], np.zeros(256, np.int64)
        for at in range(len(values)):
            level = values[at] * gain + lift
            levels[at] = np.int32(clamped(level, float32(255)) if level > ZERO else ZERO)
        for level in levels:
            counts[level] += 1
        step, below = (len(values) - counts[levels.max()]) // 255, 0
        for level in range(256):
            mapped = min((below + step // 2) // step, 255) if step else level
            table[level] = float32(mapped) * float32(1 / 255)
            below += counts[level]
        for at in range(len(values)):
            values[at] = table[levels[at]]
