"""The steps that change an image's values and leave its pixels where they are.

Each has torchvision's meaning. Unsigned pixels are not rounded between steps, so a step that
tells levels apart takes the nearest one.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, Literal

from gpuaug._errors import Misuse
from gpuaug.plan import colour as colours
from gpuaug.plan.colour import Colour, Values
from gpuaug.plan.ops import PixelOp

LUMA = (0.2989, 0.587, 0.114)
"""The shares of red, green and blue in grey."""

Adjustment = Literal["brightness", "contrast", "saturation", "hue"]
Form = Literal["pil", "array", "tensor"]


def _check_grey_or_rgb(name: str, channels: int) -> None:
    if channels not in (1, 3):
        raise Misuse(
            f"{name} needs 1 or 3 channels, but the image has {channels}. Load it with "
            "gpuaug.Image(..., mode='RGB'), or use a Lambda that knows those channels."
        )


@dataclass(frozen=True)
class Jitter(PixelOp):
    """Adjustments with their factors, in order and each at most once, clamped one by one.

    They are one step so that samples which drew different orders still run as one batch.
    """

    steps: tuple[tuple[Adjustment, float], ...]

    def bind(self, channels: int, peak: int | None) -> PixelOp | None:
        _check_grey_or_rgb("A change of brightness, contrast, saturation or hue", channels)
        if channels == 3:
            return self
        steps = tuple(step for step in self.steps if step[0] in ("brightness", "contrast"))
        return Jitter(steps) if steps else None

    def as_colour(self, channels: int) -> Colour | None:
        if any(name in ("contrast", "hue") or factor > 1 for name, factor in self.steps):
            return None
        factors = dict(self.steps)
        scale, kept = factors.get("brightness", 1.0), factors.get("saturation", 1.0)
        if kept == 1:
            return Colour((scale,))
        mix = tuple(
            tuple((1 - kept) * share + kept * (row == at) for at, share in enumerate(LUMA))
            for row in range(3)
        )
        return Colour((scale,), mix=mix)


@dataclass(frozen=True)
class Grey(PixelOp):
    """Luminance, repeated in `channels`; None keeps the image's number of channels."""

    channels: int | None

    def bind(self, channels: int, peak: int | None) -> PixelOp | None:
        _check_grey_or_rgb("Grayscale", channels)
        wanted = self.channels or channels
        return Grey(wanted) if channels == 3 else Reorder((0,) * 3) if wanted == 3 else None

    def channels_after(self, channels: int) -> int:
        return self.channels or channels

    def as_colour(self, channels: int) -> Colour | None:
        return Colour((1.0,), mix=(LUMA,) * self.channels_after(channels))

    def group_key(self) -> Hashable:
        return Grey, self.channels


@dataclass(frozen=True)
class Reorder(PixelOp):
    """The output's channel c is the input's channel `sources[c]`."""

    sources: tuple[int, ...]

    def channels_after(self, channels: int) -> int:
        return len(self.sources)

    def as_colour(self, channels: int) -> Colour | None:
        mix = tuple(tuple(float(at == source) for at in range(channels)) for source in self.sources)
        return Colour((1.0,), mix=mix)

    def group_key(self) -> Hashable:
        return Reorder, len(self.sources)


@dataclass(frozen=True)
class Shuffle(PixelOp):
    """A permutation of however many channels there are. It reaches a backend as a `Reorder`."""

    seed: int

    def bind(self, channels: int, peak: int | None) -> PixelOp | None:
        return Reorder(tuple(random.Random(self.seed).sample(range(channels), channels)))


@dataclass(frozen=True)
class GreyToRgb(PixelOp):
    """Three channels for an image with one. It reaches a backend as a `Reorder`."""

    def bind(self, channels: int, peak: int | None) -> PixelOp | None:
        if channels < 3:
            _check_grey_or_rgb("RGB", channels)
        return Reorder((0,) * 3) if channels == 1 else None


@dataclass(frozen=True)
class Solarize(PixelOp):
    """Invert the values from `threshold` up: in the leaf's units, or a share of its range."""

    threshold: float
    relative: bool = False

    def bind(self, channels: int, peak: int | None) -> PixelOp | None:
        white = peak or 1
        threshold = self.threshold * white if self.relative else self.threshold
        if threshold > white:
            raise Misuse(
                f"RandomSolarize's threshold {threshold} is above {white}, which is white at that "
                "step. Give it in the image's units: up to 255 for uint8, and up to 1 for floats."
            )
        # The slack keeps a share that stands for a whole level from rounding up to the next.
        return Solarize((math.ceil(threshold - 1e-6) - 0.5) / peak if peak else threshold, True)

    def as_colour(self, channels: int) -> Colour | None:
        return Colour((-1.0,), (1.0,)) if self.threshold <= 0 else None


@dataclass(frozen=True)
class Invert(PixelOp):
    def as_colour(self, channels: int) -> Colour | None:
        return Colour((-1.0,), (1.0,))


@dataclass(frozen=True)
class Posterize(PixelOp):
    """Keep the highest `bits` of each value."""

    bits: int
    peak: int | None = None

    def bind(self, channels: int, peak: int | None) -> PixelOp | None:
        return None if peak and self.bits >= peak.bit_length() else Posterize(self.bits, peak)

    def staircase(self) -> tuple[float, float, float, float]:
        """(gain, lift, top, rise): the output is `clamp(floor(x * gain + lift), 0, top) * rise`."""
        levels = 1 << self.bits
        if self.peak is None:
            return levels, 0.0, levels - 1, 1 / levels
        width = (self.peak + 1) // levels
        return self.peak / width, 0.5 / width, levels - 1, width / self.peak


@dataclass(frozen=True)
class Autocontrast(PixelOp):
    """Stretch each channel to [0, 1], unless it is flat."""

    # Resampling leaves a flat image uneven by a rounding error, which must not be stretched.
    FLAT = 1e-5

    def bind(self, channels: int, peak: int | None) -> PixelOp | None:
        _check_grey_or_rgb("Autocontrast", channels)
        return self


@dataclass(frozen=True)
class Equalize(PixelOp):
    """Pillow's equalization of each channel, over the 256 levels `floor(x * gain + lift)`."""

    gain: float = 255.999
    lift: float = 0.0

    def bind(self, channels: int, peak: int | None) -> PixelOp | None:
        if peak is None or peak == 1:
            return self
        width = (peak + 1) / 256
        return Equalize(peak / width, 0.5 / width)


@dataclass(frozen=True)
class Sharpen(PixelOp):
    """Move away from a 3x3 blur by `factor`, with 1 for no change. The outermost pixels stay."""

    factor: float

    @property
    def pull(self) -> float:
        """The share of the way to the 3x3 mean. Pillow's blur weighs the centre 5, the rest 1."""
        return (1 - self.factor) * 9 / 13

    def bind(self, channels: int, peak: int | None) -> PixelOp | None:
        _check_grey_or_rgb("A change of sharpness", channels)
        return self


@dataclass(frozen=True)
class Blur(PixelOp):
    """A Gaussian blur with reflected borders, in a window whose sides are odd."""

    width: int
    height: int
    sigma: float

    def taps(self, count: int) -> list[float]:
        weights = [math.exp(-0.5 * ((at - count // 2) / self.sigma) ** 2) for at in range(count)]
        total = sum(weights)
        return [weight / total for weight in weights]

    def group_key(self) -> Hashable:
        return Blur, self.width, self.height


@dataclass(frozen=True)
class Noise(PixelOp):
    """Add Gaussian noise that `seed` decides. `mean` and `sigma` are shares of the range."""

    seed: int
    mean: float
    sigma: float
    clip: bool

    @property
    def keeps_unit_range(self) -> bool:  # type: ignore[override]
        return self.clip

    def bind(self, channels: int, peak: int | None) -> PixelOp | None:
        return replace(self, clip=True) if peak else self

    def group_key(self) -> Hashable:
        return Noise, self.clip


@dataclass(frozen=True)
class Erase(PixelOp):
    """Paint `window` (left, top, right, bottom) with `values`, or with standard normal noise.

    `clip` keeps that noise in [0, 1], as an unsigned type needs.
    """

    window: tuple[int, int, int, int]
    values: Values | None
    seed: int = 0
    clip: bool = False

    @property
    def keeps_unit_range(self) -> bool:  # type: ignore[override]
        return self.clip if self.values is None else all(0 <= v <= 1 for v in self.values)

    def bind(self, channels: int, peak: int | None) -> PixelOp | None:
        if self.values is None:
            return replace(self, clip=peak is not None)
        values = colours.per_channel(self.values, channels, "RandomErasing's value")
        if peak and not all(0 <= value <= peak for value in values):
            raise Misuse(
                f"RandomErasing's value {self.values} is outside 0 to {peak}, the image's range at "
                "that step. Give it in those units, or erase after Normalize."
            )
        return replace(self, values=tuple(value / (peak or 1) for value in values))

    def group_key(self) -> Hashable:
        return Erase, self.values is None, self.clip


@dataclass(frozen=True)
class Jpeg(PixelOp):
    """What libjpeg's encoder and decoder make of an image, with chroma halved both ways."""

    quality: int

    def bind(self, channels: int, peak: int | None) -> PixelOp | None:
        _check_grey_or_rgb("JPEG", channels)
        if peak != 255:
            raise Misuse(
                "JPEG needs uint8 pixels. Put it before ToTensor, ToDtype and Normalize, or after "
                "ToDtype(torch.uint8, scale=True)."
            )
        return self


@dataclass(frozen=True)
class Call(PixelOp):
    """A user's function of one CHW tensor. `key` decides `gpuaug.rng()` inside it."""

    function: Callable[[Any], Any]
    key: bytes = b""
    source: str | None = None
    peak: int | None = None

    keeps_unit_range = False

    def bind(self, channels: int, peak: int | None) -> PixelOp | None:
        return replace(self, peak=peak)


@dataclass(frozen=True)
class Present(PixelOp):
    """Changes no pixel. From here on, a step with no translation is given images in `form`."""

    form: Form

    def bind(self, channels: int, peak: int | None) -> PixelOp | None:
        return None
