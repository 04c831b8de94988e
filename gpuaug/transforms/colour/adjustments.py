"""Changes of colour and tone, and a user's own function of pixels. They act on images alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from gpuaug.plan.ops import PixelOp
from gpuaug.plan.steps.channels import ADJUSTMENTS, CONTRAST, IDLE, Grey, GreyToRgb, Jitter, Shuffle
from gpuaug.plan.steps.filters import Sharpen
from gpuaug.plan.steps.function import Call, Portable
from gpuaug.plan.steps.tones import Autocontrast, Equalize, Invert, Posterize, Solarize
from gpuaug.samples.tracks import Plan
from gpuaug.transforms import arguments
from gpuaug.transforms.base import Sometimes, Transform

Interval = tuple[float, float]
Strength = float | Sequence[float] | None


def _factors(name: str, value: Strength) -> Interval | None:
    """The interval to draw from, or None if it holds only the factor that changes nothing."""
    if value is None:
        return None
    neutral, least, most = (0.0, -0.5, 0.5) if name == "hue" else (1.0, 0.0, math.inf)
    ends = arguments.numbers(name, value)
    if len(ends) == 1:
        if ends[0] < 0:
            raise ValueError(f"{name} must not be negative as a single number, but is {value!r}.")
        ends = max(neutral - ends[0], least), neutral + ends[0]
    low, high = arguments.interval(name, ends)
    if low < least or high > most:
        raise ValueError(f"{name} must stay between {least} and {most}, not {value!r}.")
    return None if low == high == neutral else (low, high)


class ColorJitter(Transform):
    """Change brightness, contrast, saturation and hue, in a random order.

    Each is the (low, high) of its factor, or the most that the factor strays from no change.
    Hue is in turns, from -0.5 to 0.5.
    """

    def __init__(
        self,
        brightness: Strength = None,
        contrast: Strength = None,
        saturation: Strength = None,
        hue: Strength = None,
    ) -> None:
        self.brightness, self.contrast, self.saturation, self.hue = map(
            _factors, ADJUSTMENTS, (brightness, contrast, saturation, hue)
        )

    def _extend(self, plan: Plan) -> None:
        if intervals := _intervals(self):
            factors = np.transpose([plan.uniform(*ends) for ends in intervals.values()])
            order = np.transpose([plan.random() for _ in intervals]).argsort(kind="stable")
            plan.add(Jitter(np.take([*intervals], order), np.take_along_axis(factors, order, 1)))


def _intervals(transform: Transform) -> dict[int, Interval]:
    """By kind of adjustment, for those that change anything."""
    given = (getattr(transform, name) for name in ADJUSTMENTS)
    return {kind: ends for kind, ends in enumerate(given) if ends}


class RandomPhotometricDistort(Transform):
    """SSD's colour changes and a permutation of the channels, each with probability `p`."""

    def __init__(
        self,
        brightness: Interval = (0.875, 1.125),
        contrast: Interval = (0.5, 1.5),
        saturation: Interval = (0.5, 1.5),
        hue: Interval = (-0.05, 0.05),
        p: float = 0.5,
    ) -> None:
        self.brightness, self.contrast, self.saturation, self.hue = map(
            _factors, ADJUSTMENTS, (brightness, contrast, saturation, hue)
        )
        self.p = arguments.probability("p", p)

    def _extend(self, plan: Plan) -> None:
        kinds, factors = np.full((len(plan), 4), IDLE), np.ones((len(plan), 4))
        for kind, ends in _intervals(self).items():
            takes = plan.random() < self.p
            kinds[takes, kind], factors[takes, kind] = kind, plan.where(takes).uniform(*ends)
        is_late = plan.random() < 0.5
        for values in (kinds, factors):  # Contrast then comes last.
            values[is_late, CONTRAST:] = np.roll(values[is_late, CONTRAST:], -1, 1)
        changes = (kinds != IDLE).any(1)
        plan.where(changes).add(Jitter(kinds[changes], factors[changes]))
        chosen = plan.sometimes(self.p)
        chosen.add(Shuffle(chosen.seeds()))


class Grayscale(Transform):
    """Luminance, in one channel or three equal ones."""

    def __init__(self, num_output_channels: int = 1) -> None:
        if num_output_channels not in (1, 3):
            raise ValueError(f"num_output_channels must be 1 or 3, not {num_output_channels!r}.")
        self.num_output_channels = num_output_channels

    def _extend(self, plan: Plan) -> None:
        plan.add(Grey(int(self.num_output_channels)))


class RGB(Transform):
    """Repeat a grey image's channel three times, and leave a colour image as it is."""

    def _extend(self, plan: Plan) -> None:
        plan.add(GreyToRgb())


class RandomChannelPermutation(Transform):
    """Put the channels in a random order."""

    def _extend(self, plan: Plan) -> None:
        plan.add(Shuffle(plan.seeds()))


class RandomGrayscale(Sometimes):
    """With probability `p`, put the luminance in every channel."""

    def __init__(self, p: float = 0.1) -> None:
        super().__init__(p)

    def _op(self, chosen: Plan) -> PixelOp:
        return Grey(None)


class RandomInvert(Sometimes):
    """With probability `p`, subtract each value from white."""

    def _op(self, chosen: Plan) -> PixelOp:
        return Invert()


class RandomAutocontrast(Sometimes):
    """With probability `p`, stretch each channel from black to white."""

    def _op(self, chosen: Plan) -> PixelOp:
        return Autocontrast()


class RandomEqualize(Sometimes):
    """With probability `p`, flatten each channel's histogram of 256 levels."""

    def _op(self, chosen: Plan) -> PixelOp:
        return Equalize()


class RandomPosterize(Sometimes):
    """With probability `p`, keep only the highest `bits` of each value."""

    def __init__(self, bits: int, p: float = 0.5) -> None:
        self.bits = arguments.whole("bits", bits, 0, 8)
        super().__init__(p)

    def _op(self, chosen: Plan) -> PixelOp:
        return Posterize(np.full(len(chosen), self.bits))


class RandomSolarize(Sometimes):
    """With probability `p`, invert the values from `threshold` up, in the image's own units."""

    def __init__(self, threshold: float, p: float = 0.5) -> None:
        if not math.isfinite(threshold):
            raise ValueError(f"threshold must be finite, not {threshold!r}.")
        self.threshold = float(threshold)
        super().__init__(p)

    def _op(self, chosen: Plan) -> PixelOp:
        return Solarize(np.full(len(chosen), self.threshold))


class RandomAdjustSharpness(Sometimes):
    """With probability `p`, blur (0), keep (1) or sharpen (above 1) by `sharpness_factor`."""

    def __init__(self, sharpness_factor: float, p: float = 0.5) -> None:
        if not 0 <= sharpness_factor < math.inf:
            raise ValueError(f"sharpness_factor must be 0 or more, not {sharpness_factor!r}.")
        self.sharpness_factor = float(sharpness_factor)
        super().__init__(p)

    def _op(self, chosen: Plan) -> PixelOp:
        return Sharpen(np.full(len(chosen), self.sharpness_factor))


class Lambda(Transform):
    """Run `function` on each image, on the device. Masks, boxes and points pass by.

    It takes a (C, H, W) tensor in the image's type and units at that step, which it may change in
    place, and returns one of the same shape and type. It must not move pixels: derive geometry
    from `Geometric`. Inside it, `gpuaug.rng()` follows the loader's seed.
    """

    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        if not callable(function):
            raise TypeError(f"Lambda takes a function of one tensor, not {function!r}.")
        self.function = Portable(function)

    def _extend(self, plan: Plan) -> None:
        plan.add(Call(self.function, plan.seeds()))
