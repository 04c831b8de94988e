"""The operations that a plan lists. Each is literal: all its random numbers are already drawn.

Each stands for some rows of a table, and its arrays have an entry for each of those.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from gpuaug._errors import Misuse
from gpuaug.plan import geometry
from gpuaug.plan.rows import Rows

Interpolation = Literal["exact", "nearest", "bilinear", "bicubic"]
"""The first is for maps that move whole pixels."""

Filter = Literal["bilinear", "bicubic", "lanczos", "gaussian", "area"]
"""Antialiasing: Pillow's three filters, scikit-image's blur followed by bilinear sampling, or
OpenCV's mean over the area that each output pixel covers."""

Edge = Literal["constant", "edge", "reflect", "symmetric", "wrap"]
"""What lies outside a canvas, by `numpy.pad`'s names."""

Values = tuple[float, ...]


class Fill(NamedTuple):
    """What each kind of leaf shows outside the canvas. None leaves it to the leaf's own fill."""

    image: Values = (0.0,)
    mask: float | ndarray | None = None
    depth: float | ndarray | None = None


class Warp(NamedTuple):
    """Geometry: the output's point p shows the input's point `backward(p)`.

    `fill` is None for a crop, resize, flip or quarter turn, which never looks outside its input.
    """

    backward: ndarray
    sizes: ndarray
    interpolation: Interpolation = "exact"
    antialias: Filter | None = None
    fill: Fill | None = None
    edge: Edge = "constant"


class Displace(NamedTuple):
    """Elastic geometry: the output's pixel (x, y) shows the input `offsets[y, x]` pixels away.

    Each of `offsets` is float32 (H, W, 2), in (x, y) order.
    """

    offsets: ndarray
    interpolation: Interpolation
    fill: Fill
    edge: Edge = "constant"


class Colour(NamedTuple):
    """Arithmetic in the leaf's own units, with a float result. It costs no pass of its own.

    `out[c] = scale[c] * mixed[c] + offset[c]`, where `mixed` is `mix @ pixel` or the pixel. One
    scale or offset stands for all channels.
    """

    scale: Values | ndarray
    offset: Values | ndarray = (0.0,)
    mix: tuple[Values, ...] | ndarray | None = None

    def channels_after(self, channels: int) -> int:
        return channels if self.mix is None else np.shape(self.mix)[-2]


class Cast(NamedTuple):
    """A change of value type: to the unsigned type whose largest value is `peak`, or to float.

    With `scale`, the old type's range maps to the new one's. Without it, values are kept.
    """

    peak: int | None
    scale: bool


class Doubt(NamedTuple):
    """Warn with `message` if the pixels are still whole numbers of NumPy's `kind`."""

    kind: Literal["u", "i"]
    message: str


class ClipBoxes(NamedTuple):
    """For boxes that are not clipped at every step."""


class DropSmallBoxes(NamedTuple):
    min_size: float
    min_area: float

    def spares(self, sides: ndarray) -> ndarray:
        return (sides.min(0) >= self.min_size) & (sides.prod(0) >= self.min_area)


class DropOffCentreBoxes(NamedTuple):
    """Drop the boxes whose centres are not strictly inside the rectangles `within`."""

    within: ndarray

    def spares(self, centres: ndarray, positions: ndarray) -> ndarray:
        low, high = self.within.take(positions, 0, mode="clip").transpose(1, 2, 0)
        return ((low < centres) & (centres < high)).all(0)


class Barrier(NamedTuple):
    """Ends a pass, so that the next step's filter sees the canvas exactly as it stands."""


class ArrayForm(NamedTuple):
    """How NumPy code sees a leaf at this point. It changes no pixel.

    `axes` has a letter for each dimension: H, W, C, and 1 for an added one. A value is `gain`
    times the stored one plus `shift`, which lets a fill be given to a mask in stored units.
    """

    axes: str
    channels: int
    dtype: np.dtype
    gain: float | ndarray = 1.0
    shift: float | ndarray = 0.0


class Present(NamedTuple):
    """Changes no pixel. From here on, a step with no translation is given images as `kind`."""

    kind: Literal["pil", "array", "tensor"]


@dataclass(frozen=True)
class PixelOp:
    """A step on images alone that is not linear, and so ends a pass. See `plan.steps`.

    It sees float32 pixels: unsigned ones divided by their type's peak, floats as they are.
    Signed ones are divided too if the step `needs_white`.
    """

    @property
    def needs_white(self) -> bool:
        return False

    @property
    def keeps_unit_range(self) -> bool:
        """Whether values in [0, 1] are sure to stay there."""
        return True

    def bind(self, channels: int, peak: int | None) -> PixelOp | None:
        """This step for such images, or None if it does nothing to them. Floats have no `peak`.

        The place to convert parameters from the leaf's units, and to refuse the images.
        """
        return self

    def channels_after(self, channels: int) -> int:
        return channels

    def as_colours(self, channels: int) -> list[tuple[ndarray | bool, Colour]]:
        """Which rows equal a linear map on values in [0, 1], with no clamp, and that map."""
        return []

    def in_torch(self, pixels: Tensor) -> Tensor:
        """New (B, C', H, W) pixels, on any device and with no wait for it."""
        raise NotImplementedError

    def on_host(self, image: ndarray, row: int) -> ndarray | None:
        """One row's result from its C-contiguous (C, H, W) image, which it may overwrite.

        None leaves it to `in_torch`, whose chain of calls is many times slower on the CPU.
        """
        return None

    def run(self, pixels: Tensor) -> Tensor:
        """As `in_torch`, by the quicker way. On the CPU it may overwrite contiguous `pixels`."""
        if pixels.is_cpu:
            results: list[Any] = [
                self.on_host(image, row) for row, image in enumerate(pixels.contiguous().numpy())
            ]
            if results[0] is not None:
                return torch.from_numpy(np.stack(results))
        return self.in_torch(pixels)


@dataclass(frozen=True)
class Tonal(PixelOp):
    """A step that is defined between black and white."""

    @property
    def needs_white(self) -> bool:
        return True


Op = (
    Warp | Displace | Colour | Cast | PixelOp | DropSmallBoxes | DropOffCentreBoxes | Barrier
    | ArrayForm | Present | Doubt | ClipBoxes
)  # fmt: skip

Ops = list[tuple[Rows, Op]]
"""A table's operations in order, each with the rows that take it."""

TO_UNIT_FLOAT = Cast(None, scale=True)

LEFT_TO_RIGHT, TOP_TO_BOTTOM, TRANSPOSED = 2, 4, 5
# For each EXIF orientation from 0, the linear part of the map that turns the stored image upright.
_TURNS = np.array([
    (1, 0, 0, 1), (1, 0, 0, 1), (-1, 0, 0, 1), (-1, 0, 0, -1), (1, 0, 0, -1),
    (0, 1, 1, 0), (0, 1, -1, 0), (0, -1, -1, 0), (0, -1, 1, 0),
]).reshape(9, 2, 2)  # fmt: skip


def crop(corners: ndarray, sizes: ndarray) -> Warp:
    """Crops at the points `corners` that lie wholly inside their inputs."""
    return Warp(geometry.scaling(len(sizes), shift=corners), sizes)


def orientation(codes: ndarray | int, sizes: ndarray) -> Warp:
    """The flips and quarter turns that EXIF's codes stand for."""
    backward = geometry.identity(len(sizes))
    backward[:, :2, :2] = _TURNS[codes]
    backward[:, :2, 2] = (_TURNS[codes].sum(-1) < 0) * sizes[:, ::-1]
    return Warp(backward, np.where(backward[:, :1, 0], sizes, sizes[:, ::-1]))


def per_channel(values: Values | ndarray, channels: int, what: str) -> ndarray:
    """`values` as an array that broadcasts over the channels."""
    array = np.asarray(values, float)
    if array.shape[-1] not in (1, channels):
        raise Misuse(
            f"{what} has {array.shape[-1]} values, but the image has {channels} channel(s) there. "
            "Give one value, or one for each channel, or set the image's mode."
        )
    return array
