"""Changes of colour and tone. They act on images alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral

from gpuaug.plan import pixel_ops
from gpuaug.plan.draws import Draws
from gpuaug.plan.ops import PixelOp
from gpuaug.plan.pixel_ops import Adjustment
from gpuaug.samples.tracks import Plan
from gpuaug.transforms import arguments
from gpuaug.transforms.base import Transform

Interval = tuple[float, float]
Strength = float | Sequence[float] | None

_ADJUSTMENTS: tuple[Adjustment, ...] = ("brightness", "contrast", "saturation", "hue")


def _factors(name: Adjustment, value: Strength) -> Interval | None:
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
            _factors, _ADJUSTMENTS, (brightness, contrast, saturation, hue)
        )

    def _extend(self, plan: Plan, draws: Draws) -> None:
        steps = [(n, draws.uniform(*ends)) for n in _ADJUSTMENTS if (ends := getattr(self, n))]
        if steps:
            plan.ops.append(pixel_ops.Jitter(tuple(sorted(steps, key=lambda _: draws.random()))))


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
            _factors, _ADJUSTMENTS, (brightness, contrast, saturation, hue)
        )
        self.p = arguments.probability("p", p)

    def _extend(self, plan: Plan, draws: Draws) -> None:
        steps = [
            (name, draws.uniform(*ends))
            for name in _ADJUSTMENTS
            if (ends := getattr(self, name)) and draws.random() < self.p
        ]
        if draws.random() < 0.5:
            steps.sort(key=lambda step: step[0] == "contrast")
        if steps:
            plan.ops.append(pixel_ops.Jitter(tuple(steps)))
        if draws.random() < self.p:
            plan.ops.append(pixel_ops.Shuffle(draws.seed()))


class Grayscale(Transform):
    """Luminance, in one channel or three equal ones."""

    def __init__(self, num_output_channels: int = 1) -> None:
        if num_output_channels not in (1, 3):
            raise ValueError(f"num_output_channels must be 1 or 3, not {num_output_channels!r}.")
        self.num_output_channels = num_output_channels

    def _extend(self, plan: Plan, draws: Draws) -> None:
        plan.ops.append(pixel_ops.Grey(int(self.num_output_channels)))


class RGB(Transform):
    """Repeat a grey image's channel three times, and leave a colour image as it is."""

    def _extend(self, plan: Plan, draws: Draws) -> None:
        plan.ops.append(pixel_ops.GreyToRgb())


class RandomChannelPermutation(Transform):
    """Put the channels in a random order."""

    def _extend(self, plan: Plan, draws: Draws) -> None:
        plan.ops.append(pixel_ops.Shuffle(draws.seed()))


class _Sometimes(Transform):
    def __init__(self, op: PixelOp, p: float) -> None:
        self._op, self.p = op, arguments.probability("p", p)

    def _extend(self, plan: Plan, draws: Draws) -> None:
        if draws.random() < self.p:
            plan.ops.append(self._op)


class RandomGrayscale(_Sometimes):
    """With probability `p`, put the luminance in every channel."""

    def __init__(self, p: float = 0.1) -> None:
        super().__init__(pixel_ops.Grey(None), p)


class RandomInvert(_Sometimes):
    """With probability `p`, subtract each value from white."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__(pixel_ops.Invert(), p)


class RandomAutocontrast(_Sometimes):
    """With probability `p`, stretch each channel from black to white."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__(pixel_ops.Autocontrast(), p)


class RandomEqualize(_Sometimes):
    """With probability `p`, flatten each channel's histogram of 256 levels."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__(pixel_ops.Equalize(), p)


class RandomPosterize(_Sometimes):
    """With probability `p`, keep only the highest `bits` of each value."""

    def __init__(self, bits: int, p: float = 0.5) -> None:
        if not isinstance(bits, Integral) or not 0 <= bits <= 8:
            raise ValueError(f"bits must be a whole number from 0 to 8, not {bits!r}.")
        self.bits = int(bits)
        super().__init__(pixel_ops.Posterize(self.bits), p)


class RandomSolarize(_Sometimes):
    """With probability `p`, invert the values from `threshold` up, in the image's own units."""

    def __init__(self, threshold: float, p: float = 0.5) -> None:
        if not math.isfinite(threshold):
            raise ValueError(f"threshold must be finite, not {threshold!r}.")
        self.threshold = float(threshold)
        super().__init__(pixel_ops.Solarize(self.threshold), p)


class RandomAdjustSharpness(_Sometimes):
    """With probability `p`, blur (0), keep (1) or sharpen (above 1) by `sharpness_factor`."""

    def __init__(self, sharpness_factor: float, p: float = 0.5) -> None:
        if not 0 <= sharpness_factor < math.inf:
            raise ValueError(f"sharpness_factor must be 0 or more, not {sharpness_factor!r}.")
        self.sharpness_factor = float(sharpness_factor)
        super().__init__(pixel_ops.Sharpen(self.sharpness_factor), p)
