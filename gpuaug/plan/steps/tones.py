"""Steps that map each channel's values on their own."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy import float32, ndarray
from torch import Tensor

from gpuaug._errors import Misuse
from gpuaug._jit import kernel
from gpuaug.plan.ops import Colour, PixelOp, Tonal
from gpuaug.plan.steps import ONE, ZERO, beside, check_grey_or_rgb, clamped, flat, runs

_INVERSION = Colour((-1.0,), (1.0,))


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
    """Invert the values from `thresholds` up: in the leaf's units, or a share of its range."""

    thresholds: ndarray
    relative: bool = False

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
        return Solarize((np.ceil(thresholds - 1e-6) - 0.5) / peak if peak else thresholds, True)

    def as_colours(self, channels: int) -> list[tuple[ndarray | bool, Colour]]:
        return [(self.thresholds <= 0, _INVERSION)]

    def in_torch(self, pixels: Tensor) -> Tensor:
        return torch.where(pixels >= beside(pixels, self.thresholds), 1 - pixels, pixels)

    def on_host(self, image: ndarray, row: int) -> ndarray:
        _solarize(image.ravel(), float32(self.thresholds[row]))
        return image


@kernel
def _solarize(values: ndarray, threshold: float32) -> None:
    for at in range(len(values)):
        value = values[at]
        values[at] = ONE - value if value >= threshold else value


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
        gamma, gain, least, top = (float32(column[row]) for column in self.curve)
        with np.errstate(all="ignore"):
            for run in runs(image):
                # NumPy vectorises these two, and not its power.
                np.log(np.maximum(run, least, out=run), out=run)
                np.exp(np.multiply(run, gamma, out=run), out=run)
                if gain != 1 or self.clip:
                    np.minimum(np.multiply(run, gain, out=run), top, out=run)
        return image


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
