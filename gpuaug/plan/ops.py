"""The operations that a plan lists. Each is literal: all its random numbers are already drawn."""

from __future__ import annotations

from collections.abc import Hashable
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from gpuaug.plan.colour import Colour, Values
from gpuaug.plan.geometry import Matrix, Rect, Size

Interpolation = Literal["exact", "nearest", "bilinear", "bicubic"]
"""The first is for maps that move whole pixels."""

Filter = Literal["bilinear", "bicubic", "gaussian"]
"""Antialiasing: Pillow's two filters, or scikit-image's blur followed by bilinear sampling."""

Edge = Literal["constant", "edge", "reflect", "symmetric", "wrap"]
"""What lies outside a canvas, by `numpy.pad`'s names."""


class Fill(NamedTuple):
    """What each kind of leaf shows outside the canvas. None leaves it to the leaf's own fill."""

    image: Values = (0.0,)
    mask: float | None = None
    depth: float | None = None


class Warp(NamedTuple):
    """Geometry: the output's point p shows the input's point `backward(p)`.

    `fill` is None for a crop, resize, flip or quarter turn, which never looks outside its input.
    """

    backward: Matrix
    size: Size
    interpolation: Interpolation = "exact"
    antialias: Filter | None = None
    fill: Fill | None = None
    edge: Edge = "constant"


class Displace(NamedTuple):
    """Elastic geometry: the output's pixel (x, y) shows the input `offsets[y, x]` pixels away.

    `offsets` is float32 (H, W, 2), in (x, y) order. In a fused program `fill.image` holds the
    leaf's own fill, one value per channel, in the units of the pixels at that step.
    """

    offsets: np.ndarray
    interpolation: Interpolation
    fill: Fill


class Cast(NamedTuple):
    """A change of value type: to the unsigned type whose largest value is `peak`, or to float.

    With `scale`, the old type's range maps to the new one's. Without it, values are kept.
    """

    peak: int | None
    scale: bool


class DropSmallBoxes(NamedTuple):
    min_size: float
    min_area: float


class DropOffCentreBoxes(NamedTuple):
    """Drop the boxes whose centres are not strictly inside `within`."""

    within: Rect


class Barrier(NamedTuple):
    """Ends a pass, so that the next step's filter sees the canvas exactly as it stands."""


class Form(NamedTuple):
    """How NumPy code sees a leaf at this point. It changes no pixel.

    `axes` has a letter for each dimension: H, W, C, and 1 for an added one. A value is `gain`
    times the stored one plus `shift`, which lets a fill be given to a mask in stored units.
    """

    axes: str
    channels: int
    dtype: np.dtype
    gain: float = 1.0
    shift: float = 0.0


class PixelOp:
    """A step on images alone that is not linear, so that a backend runs it as a pass of its own.

    Its kernel sees float32 pixels: unsigned ones divided by their type's peak, floats as they are.
    """

    keeps_unit_range: ClassVar[bool] = True
    """Whether values in [0, 1] are sure to stay there."""

    def bind(self, channels: int, peak: int | None) -> PixelOp | None:
        """This step for one image, or None if it does nothing to it. `peak` is None for floats.

        The place to convert parameters from the leaf's units, and to raise `BadSample`.
        """
        return self

    def channels_after(self, channels: int) -> int:
        return channels

    def as_colour(self, channels: int) -> Colour | None:
        """The linear map that equals this step on values in [0, 1], if no clamp can act there."""
        return None

    def group_key(self) -> Hashable:
        """Steps with equal keys can run as one batched call, each with its own parameters."""
        return type(self).__name__


class Quantize(PixelOp):
    """Clamp to [0, 1] and round down to a multiple of 1 / `peak`, as a cast to unsigned does."""

    def __init__(self, peak: int, scaled: bool = True) -> None:
        self.peak = peak
        # A scaled cast gives each level an equal share of [0, 1]. A plain one truncates, with
        # slack so that a whole value survives the division by `peak`.
        self.gain = peak + 0.999 if scaled else peak * (1 + 1e-6)

    def group_key(self) -> Hashable:
        return Quantize, self.gain


Op = (
    Warp | Displace | Colour | Cast | PixelOp | DropSmallBoxes | DropOffCentreBoxes | Barrier | Form
)
"""A `Colour` here is arithmetic in the leaf's own units, and its result is float."""

TO_UNIT_FLOAT = Cast(None, scale=True)


def crop(top: int, left: int, size: Size) -> Warp:
    """A crop that lies wholly inside its input."""
    return Warp((1.0, 0.0, float(left), 0.0, 1.0, float(top)), size)


def orientation(code: int, stored: Size) -> Warp:
    """The step that turns a stored image upright, for an EXIF orientation from 2 to 8."""
    height, width = stored
    backward = {
        2: (-1, 0, width, 0, 1, 0),
        3: (-1, 0, width, 0, -1, height),
        4: (1, 0, 0, 0, -1, height),
        5: (0, 1, 0, 1, 0, 0),
        6: (0, 1, 0, -1, 0, height),
        7: (0, -1, width, -1, 0, height),
        8: (0, -1, width, 1, 0, 0),
    }[code]
    return Warp(backward, stored if code < 5 else (width, height))
