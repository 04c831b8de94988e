"""Steps that mix an image's channels."""

from __future__ import annotations

import random
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy import float32, ndarray
from torch import Tensor

from gpuaug._jit import helper, kernel
from gpuaug.device import upload
from gpuaug.plan.ops import Colour, PixelOp, Tonal, Values
from gpuaug.plan.steps import ONE, ZERO, beside, check_grey_or_rgb, clamped, flat, rescale
from gpuaug.plan.steps.tones import Levels, nearest_levels

LUMA = (0.2989, 0.587, 0.114)
"""The shares of red, green and blue in grey."""

ADJUSTMENTS = ("brightness", "contrast", "saturation", "hue")
BRIGHTNESS, CONTRAST, SATURATION, HUE, IDLE = range(5)

_RED, _GREEN, _BLUE = map(float32, LUMA)
_WHITE = float32(255)
_RUN = 2048


@dataclass(frozen=True)
class Grey(PixelOp):
    """Luminance, repeated in `channels`; None keeps the image's number of channels."""

    channels: int | None
    shares: Values = LUMA

    def bind(self, channels: int, peak: int | None) -> PixelOp | None:
        check_grey_or_rgb("Grayscale", channels)
        return None if channels == 1 == self.channels_after(channels) else self

    def channels_after(self, channels: int) -> int:
        return self.channels or channels

    def as_colours(self, channels: int) -> list[tuple[ndarray | bool, Colour]]:
        shares = self.shares if channels == 3 else (1.0,)
        return [(True, Colour((1.0,), mix=(shares,) * self.channels_after(channels)))]

    def in_torch(self, pixels: Tensor) -> Tensor:
        return weighed(pixels, self.shares).repeat(1, self.channels_after(pixels.shape[1]), 1, 1)


@dataclass(frozen=True)
class GreyToRgb(PixelOp):
    """Three channels for an image with one. It reaches a backend as a `Grey`."""

    def bind(self, channels: int, peak: int | None) -> PixelOp | None:
        if channels < 3:
            check_grey_or_rgb("RGB", channels)
        return Grey(3) if channels == 1 else None


@dataclass(frozen=True)
class Shuffle(PixelOp):
    """A permutation of however many channels there are, which each row's seed decides."""

    seeds: ndarray

    def _sources(self, channels: int) -> ndarray:
        orders = (
            random.Random(seed).sample(range(channels), channels) for seed in self.seeds.tolist()
        )
        return np.array(list(orders))

    def as_colours(self, channels: int) -> list[tuple[ndarray | bool, Colour]]:
        return [(True, Colour((1.0,), mix=np.eye(channels)[self._sources(channels)]))]

    def in_torch(self, pixels: Tensor) -> Tensor:
        sources = upload(self._sources(pixels.shape[1]), np.int64, pixels.device)
        return pixels.gather(1, sources[:, :, None, None].expand_as(pixels))


@dataclass(frozen=True)
class Jitter(Tonal):
    """(N, K) `kinds` of adjustment with their `factors`: each at most once, clamped one by one.

    They are one step so that samples which drew different orders still run as one batch.
    """

    kinds: ndarray
    factors: ndarray

    def bind(self, channels: int, peak: int | None) -> PixelOp:
        check_grey_or_rgb("A change of brightness, contrast, saturation or hue", channels)
        if channels == 3:
            return self
        return Jitter(np.where(self.kinds < SATURATION, self.kinds, IDLE), self.factors)

    def as_colours(self, channels: int) -> list[tuple[ndarray | bool, Colour]]:
        kinds, factors = self.kinds, self.factors
        is_linear = (((kinds % 2 == 0) & (factors <= 1)) | (kinds == IDLE)).all(1)
        if not is_linear.any():
            return []
        scale, kept = (np.where(kinds == k, factors, 1).prod(1) for k in (BRIGHTNESS, SATURATION))
        mix = (1 - kept)[:, None, None] * LUMA + kept[:, None, None] * np.eye(3)
        return [
            (is_linear & (kept == 1), Colour(scale[:, None])),
            (is_linear & (kept != 1), Colour(scale[:, None], mix=mix)),
        ]

    def on_host(self, image: ndarray, row: int) -> ndarray:
        _jitter(flat(image), self.kinds[row].astype(np.int64), self.factors[row].astype(float32))
        return image

    def in_torch(self, pixels: Tensor) -> Tensor:
        """Every order fits the same slots: some blends, one turn of hue, and some more blends."""
        is_hue = self.kinds == HUE
        is_late = is_hue.cumsum(1) > 0
        early, late = (self._blends(part & ~is_hue) for part in (~is_late, is_late))
        turns, is_turned = (self.factors * is_hue).sum(1), is_hue.any(1)
        turn, turned, *shares = beside(pixels, turns, is_turned, *early, *late).split(1, 1)
        for at, blends in enumerate(early):
            pixels = _blend_in_torch(pixels, blends, shares[4 * at : 4 * at + 4])
        if is_turned.all():
            pixels = _turn_in_torch(pixels, turn)
        elif is_turned.any():
            pixels = torch.where(turned > 0, _turn_in_torch(pixels, turn), pixels)
        for at, blends in enumerate(late, len(early)):
            pixels = _blend_in_torch(pixels, blends, shares[4 * at : 4 * at + 4])
        return pixels if shares or is_turned.any() else pixels.clone()

    def _blends(self, chosen: ndarray) -> ndarray:
        """(K, N, 4): the shares of the pixel, its grey and the mean grey; and the least result."""
        chosen = chosen & (self.kinds != IDLE)
        blends = np.tile((1.0, 0.0, 0.0, -np.inf), (chosen.sum(1).max(), len(chosen), 1))
        own, kinds = self.factors[chosen], self.kinds[chosen]
        shares = own, (1 - own) * (kinds == SATURATION), (1 - own) * (kinds == CONTRAST), 0 * own
        blends[chosen.cumsum(1)[chosen] - 1, chosen.nonzero()[0]] = np.column_stack(shares)
        return blends


def _blend_in_torch(pixels: Tensor, blends: ndarray, shares: list[Tensor]) -> Tensor:
    own, of_grey, of_mean, least = shares
    if blends[:, 1:3].any():
        luminance = weighed(pixels)
        rest = torch.addcmul(luminance.mean((2, 3), keepdim=True) * of_mean, luminance, of_grey)
        blended = torch.addcmul(rest, pixels, own)
    else:
        blended = pixels * own
    return blended.clamp_(least, 1 - least)


def weighed(pixels: Tensor, shares: Values = LUMA) -> Tensor:
    """One channel: by default the luminance."""
    if pixels.shape[1] == 1:
        return pixels
    red, green, blue = pixels.split(1, dim=1)
    return (red * shares[0]).add_(green, alpha=shares[1]).add_(blue, alpha=shares[2])


def _turn_in_torch(pixels: Tensor, turn: Tensor) -> Tensor:
    """A turn in HSV keeps each pixel's least and greatest values, so it needs no round trip."""
    red, green, blue = pixels.split(1, dim=1)
    least, most = torch.aminmax(pixels, dim=1, keepdim=True)
    spread = most - least
    not_red = torch.where(most == green, blue - red + 2 * spread, red - green + 4 * spread)
    sixths = torch.where(most == red, green - blue, not_red) / spread.clamp_min(1e-20)
    primaries = torch.arange(3, device=pixels.device).view(1, 3, 1, 1) * 2
    # A channel is at its greatest within one sixth of its primary, and least beyond two.
    from_opposite = (sixths + (6 * turn - primaries)).remainder_(6).sub_(3).abs_()
    return torch.addcmul(least, spread, from_opposite.sub_(1).clamp_(0, 1)).clamp_(0, 1)


@kernel
def _jitter(planes: ndarray, kinds: ndarray, factors: ndarray) -> None:
    """Each run of pixels takes all that it can while it is in the nearest cache."""
    contrast, mean = len(kinds), 0.0
    for at in range(len(kinds)):
        contrast = at if kinds[at] == CONTRAST else contrast
    # Contrast needs the mean of what comes before it, and so begins a second sweep.
    for first, last in ((0, contrast), (contrast, len(kinds))):
        grey = float32(mean / planes.shape[1])
        for start in range(0, planes.shape[1] if first < len(kinds) else 0, _RUN):
            run = slice(start, start + _RUN)
            for at in range(first, last):
                kind, factor = kinds[at], factors[at]
                if kind == HUE:
                    _turn(planes[0, run], planes[1, run], planes[2, run], factor)
                elif kind == SATURATION:
                    _saturate(planes[0, run], planes[1, run], planes[2, run], factor)
                offset = grey * (ONE - factor) if kind == CONTRAST else float32(0)
                for channel in range(len(planes) if kind < SATURATION else 0):
                    rescale(planes[channel, run], factor, offset)
            for channel in range(len(planes) if last < len(kinds) else 0):
                mean += _sum(planes[channel, run]) * (LUMA[channel] if len(planes) == 3 else 1.0)


@partial(helper, fastmath={"reassoc"})
def _sum(values: ndarray) -> float32:
    total = float32(0)
    for at in range(len(values)):
        total += values[at]
    return total


@helper
def _saturate(reds: ndarray, greens: ndarray, blues: ndarray, own: float32) -> None:
    for at in range(len(reds)):
        red, green, blue = reds[at], greens[at], blues[at]
        grey = (red * _RED + green * _GREEN + blue * _BLUE) * (ONE - own)
        reds[at] = clamped(red * own + grey, ONE)
        greens[at] = clamped(green * own + grey, ONE)
        blues[at] = clamped(blue * own + grey, ONE)


@helper
def _channel(sixths: float32, least: float32, spread: float32) -> float32:
    wrapped = sixths - float32(6) * np.floor(sixths * float32(1 / 6))
    return clamped(least + spread * clamped(abs(wrapped - float32(3)) - ONE, ONE), ONE)


@helper
def _extremes(red: float32, green: float32, blue: float32) -> tuple[float32, float32]:
    most, least = (red if red > green else green), (red if red < green else green)
    return (least if least < blue else blue), (most if most > blue else blue)


@helper
def _turn(reds: ndarray, greens: ndarray, blues: ndarray, turn: float32) -> None:
    for at in range(len(reds)):
        red, green, blue = reds[at], greens[at], blues[at]
        least, most = _extremes(red, green, blue)
        spread = most - least
        as_green, as_blue = blue - red + float32(2) * spread, red - green + float32(4) * spread
        angle = as_green if most == green else as_blue
        angle = green - blue if most == red else angle
        sixths = angle / (spread + float32(1e-20)) + float32(6) * turn
        reds[at] = _channel(sixths, least, spread)
        greens[at] = _channel(sixths - float32(2), least, spread)
        blues[at] = _channel(sixths - float32(4), least, spread)


@dataclass(frozen=True)
class ShiftHsv(Tonal):
    """Add (N, 3) `shifts` to hue, saturation and value, which run from 0 to 1. Grey stays grey.

    RGB pixels are taken to the nearest of 256 levels first, which says what counts as grey.
    """

    shifts: ndarray

    def bind(self, channels: int, peak: int | None) -> PixelOp:
        check_grey_or_rgb("A shift of hue, saturation or value", channels)
        return self if channels == 3 else Levels(np.ones((len(self.shifts), 1)), self.shifts[:, 2:])

    def in_torch(self, pixels: Tensor) -> Tensor:
        turn, saturation, value = beside(pixels, self.shifts).split(1, 1)
        levels = nearest_levels(pixels)
        least, most = torch.aminmax(levels, dim=1, keepdim=True)
        spread, value = most - least, (most / 255 + value).clamp_(0, 1)
        saturation = (spread / most.clamp_min(1) + saturation).clamp_(0, 1)
        return _turn_in_torch(
            (levels - most).mul_(saturation / spread.clamp_min(1)).add_(1) * value, turn
        )

    def on_host(self, image: ndarray, row: int) -> ndarray:
        _shift_hsv(flat(image), *self.shifts[row].astype(float32))
        return image


@helper
def _level(value: float32) -> float32:
    return clamped(np.floor(value * _WHITE + float32(0.5)), _WHITE)


@kernel
def _shift_hsv(planes: ndarray, turn: float32, saturation: float32, value: float32) -> None:
    for start in range(0, planes.shape[1], _RUN):
        run = slice(start, start + _RUN)
        reds, greens, blues = planes[0, run], planes[1, run], planes[2, run]
        for at in range(len(reds)):
            red, green, blue = _level(reds[at]), _level(greens[at]), _level(blues[at])
            least, most = _extremes(red, green, blue)
            spread, top = most - least, clamped(most * float32(1 / 255) + value, ONE)
            gain = top * clamped(spread / most + saturation, ONE) / spread if spread > 0 else ZERO
            reds[at], greens[at] = top + (red - most) * gain, top + (green - most) * gain
            blues[at] = top + (blue - most) * gain
        _turn(reds, greens, blues, turn)
