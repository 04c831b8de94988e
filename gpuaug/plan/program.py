"""What fusion makes of a plan, and what every backend runs."""

from __future__ import annotations

from typing import NamedTuple

from gpuaug.plan.colour import Colour, Values
from gpuaug.plan.geometry import Matrix, Rect, Size
from gpuaug.plan.ops import Displace, Edge, Filter, Interpolation, PixelOp

FAR = 1e9
"""The bound of a border's side that no step looked beyond."""

NEAREST_BIAS = 2.0**-12
"""Added to coordinates before `floor`, so that float error cannot break ties two ways."""

HORIZON = 1e-9
"""Under perspective, a point whose divisor is no more than this lies outside every border."""


class Border(NamedTuple):
    """A canvas that some step looked beyond, and the fill that shows there.

    With (u, v) = `to_frame(output pixel centre)`, the picture's share of an output pixel is

        clamp(min(u - left, right - u) + 0.5, 0, 1) * clamp(min(v - top, bottom - v) + 0.5, 0, 1)

    and `fill` has the rest. That equals bilinear sampling of a canvas padded with the fill. Under
    "nearest" the share is 1 if left <= u + NEAREST_BIAS < right and likewise for v, else 0.
    """

    to_frame: Matrix
    bounds: Rect
    fill: Values


class Resample(NamedTuple):
    """One pass over an image, in five fixed slots.

    1. Cut `window` (left, top, right, bottom) from the input. Nothing outside it is ever read.
    2. Resize the fractional `region` of that cut to `middle`, antialiased with `filter`, whose
       taps may reach outside the region but not outside the cut. A region whose ends are swapped
       flips. Integer pixels may be rounded here. With no filter, the region is the whole cut
       (perhaps flipped) and `middle` is its size.
    3. If there is a `matrix`, sample the middle at `matrix(output pixel centre)` with
       `interpolation`, continuing it beyond its sides by `edge`, to give `size`. Bicubic samples
       are clamped to [0, `ceiling`] here and in slot 2, if there is a ceiling.
    4. Apply `colour`, which is None for labels.
    5. Paint `borders` in order. Their fills are in the units that `colour` gives.
    """

    window: tuple[int, int, int, int]
    region: Rect
    middle: Size
    filter: Filter | None
    matrix: Matrix | None
    interpolation: Interpolation
    edge: Edge
    size: Size
    ceiling: float | None = None
    colour: Colour | None = None
    borders: tuple[Border, ...] = ()


Step = Resample | PixelOp | Displace


class Program(NamedTuple):
    """Steps from stored pixels to a (`channels`, *`size`) output, led and ended by a `Resample`.

    Between steps an image is float32. Labels keep their values, and are sampled with "nearest"
    only. An integer output takes the last step's values rounded to nearest. `peak` is the
    largest value of the image's type after its last operation, or None if that type is float.
    """

    steps: tuple[Step, ...]
    channels: int
    size: Size
    labels: bool
    peak: int | None = None
