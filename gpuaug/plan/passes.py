"""What fusion makes of a plan, and what every backend runs: one table of passes.

A pass is one row of float64, which holds addresses exactly too. The kernels read it as it stands.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from gpuaug.plan import geometry
from gpuaug.plan.geometry import is_tilted
from gpuaug.plan.ops import PixelOp

NEAREST_BIAS = 2.0**-12
"""Added to coordinates before `floor`, so that float error cannot break ties two ways."""

FILTERS = (None, "bilinear", "bicubic", "lanczos", "gaussian", "area")
NO_FILTER, TRIANGLE, CUBIC, LANCZOS, GAUSSIAN, AREA = range(6)
"""The code of each of Pillow's filters is also its radius, in output pixels."""
SAMPLINGS = ("exact", "nearest", "bilinear", "bicubic")
COPY, NEAREST, BILINEAR, BICUBIC = range(4)
EDGES = ("edge", "reflect", "symmetric", "wrap")
EDGE, REFLECT, SYMMETRIC, WRAP = range(4)

# A picture in memory: where it starts, its shape, and its strides in bytes.
ADDRESS, HEIGHT, WIDTH, CHANNELS, ROW_STRIDE, PIXEL_STRIDE, CHANNEL_STRIDE = range(7)
# Where each field of a pass starts.
SOURCE, TARGET, WINDOW, MIDDLE, ORIGIN, STEP, MATRIX = 0, 7, 14, 18, 20, 22, 24
FILTER, SAMPLING, EDGE_MODE, CEILING, MIXED, BORDER_COUNT, THEN, THEN_ROW = range(33, 41)
# From TAIL come the scales and offsets, with room for CAPACITY channels each, then any mix.
CAPACITY, FIRST_BORDER, TAIL = range(41, 44)
# A border is a matrix, and then these.
BOUNDS, FILL = 9, 13


class _Field:
    def __init__(self, start: int, *shape: int) -> None:
        stop = start + int(np.prod(shape))
        self._at, self._shape = (..., slice(start, stop) if shape else start), shape

    def __get__(self, passes: Passes, _: object) -> ndarray:
        values = passes.values[self._at]
        return values.reshape(values.shape[:-1] + self._shape) if len(self._shape) > 1 else values

    def __set__(self, passes: Passes, values: Any) -> None:
        self.__get__(passes, None)[...] = values


class Room(NamedTuple):
    """What the passes of one table have room for."""

    channels: int
    mixes: bool
    borders: int

    @property
    def first_border(self) -> int:
        return TAIL + self.channels * (2 + self.channels * self.mixes)


class Passes:
    """Passes over images, each in five fixed slots.

    1. Cut the rectangle `window` from the input. Nothing outside it is ever read.
    2. Resize to the `middle` image, whose pixels start at the cut's point `origin` and are `step`
       wide, antialiased with `filter`. Taps may reach outside that region but not outside the
       cut, and a negative step flips. Integer pixels may be rounded here. With no filter, the
       middle is the whole cut, perhaps flipped.
    3. Unless `sampling` is COPY, sample the middle at `matrix(output pixel centre)`, continuing it
       beyond its sides by `edge`, to give `size`. Bicubic and Lanczos samples are clamped to
       [0, `ceiling`] here and in slot 2, unless that is 0.
    4. Make channel c `scale[c] * value + offset[c]`, where the value is `mix[c] @ pixel` if
       `mixed`, and else the pixel's own. Labels skip this.
    5. Paint the first `border_count` borders in order.

    A border is a canvas that some step looked beyond. With (u, v) = `to_frame(pixel centre)`, the
    picture's share of an output pixel is

        clamp(min(u - left, right - u) + 0.5, 0, 1) * clamp(min(v - top, bottom - v) + 0.5, 0, 1)

    and `fill` has the rest, in the units that slot 4 gives. That equals bilinear sampling of a
    canvas padded with the fill. Under NEAREST the share is 1 if left <= u + NEAREST_BIAS < right
    and likewise for v, else 0. Labels have one fill for all their channels.

    A `then` of 0 or more names the step that follows, and `then_row` this pass's row in that step.
    """

    __slots__ = ("room", "values")

    inputs, outputs = _Field(SOURCE + CHANNELS), _Field(TARGET + CHANNELS)
    size, middle = _Field(TARGET + HEIGHT, 2), _Field(MIDDLE, 2)
    window, matrix = _Field(WINDOW, 2, 2), _Field(MATRIX, 3, 3)
    origin, step, filter = _Field(ORIGIN, 2), _Field(STEP, 2), _Field(FILTER)
    sampling, edge, ceiling = _Field(SAMPLING), _Field(EDGE_MODE), _Field(CEILING)
    mixed, border_count = _Field(MIXED), _Field(BORDER_COUNT)
    then, then_row = _Field(THEN), _Field(THEN_ROW)

    def __init__(self, values: ndarray, room: Room) -> None:
        self.values, self.room = values, room

    @classmethod
    def zeros(cls, shape: tuple[int, ...], room: Room) -> Passes:
        values = np.zeros((*shape, room.first_border + room.borders * (FILL + room.channels)))
        values[..., CAPACITY:TAIL] = room.channels, room.first_border
        return cls(values, room)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Any) -> Passes:
        return Passes(self.values[index], self.room)

    def _part(self, start: int, stop: int | None, *shape: int) -> ndarray:
        return self.values[..., start:stop].reshape(*self.values.shape[:-1], *shape)

    @property
    def scale(self) -> ndarray:
        return self.values[..., TAIL : TAIL + self.room.channels]

    @property
    def offset(self) -> ndarray:
        return self.values[..., TAIL + self.room.channels : TAIL + 2 * self.room.channels]

    @property
    def mix(self) -> ndarray:
        side = self.room.channels * self.room.mixes
        return self._part(TAIL + 2 * self.room.channels, self.room.first_border, side, side)

    @property
    def borders(self) -> tuple[ndarray, ndarray, ndarray]:
        """Each border's `to_frame`, rectangle and `fill`."""
        room = self.room
        borders = self._part(room.first_border, None, room.borders, FILL + room.channels)
        shape = borders.shape[:-1]
        to_frame, bounds = borders[..., :BOUNDS], borders[..., BOUNDS:FILL]
        return to_frame.reshape(*shape, 3, 3), bounds.reshape(*shape, 2, 2), borders[..., FILL:]

    def overshoots(self) -> ndarray:
        """Which have a filter with negative weights, and so a middle that is clamped."""
        return (self.filter == CUBIC) | (self.filter == LANCZOS)

    def is_affine(self) -> ndarray:
        """Which have no perspective, in their own matrix or in a border's."""
        return ~np.logical_or(is_tilted(self.matrix), is_tilted(self.borders[0]).any(1))

    def only_copies(self) -> ndarray:
        """Which give their window as it is, as those between two steps mostly do."""
        is_still = (self.sampling == COPY) & (self.filter == NO_FILTER) & (self.step == 1).all(-1)
        is_same = ((abs(self.scale - 1) < 1e-9) & (self.offset == 0)).all(-1) & (self.mixed == 0)
        return is_still & is_same & (self.border_count == 0)

    def write_to(self, at: Any, addresses: Any, strides: Sequence[int]) -> None:
        """Point the passes `at` at (C, H, W) outputs with these strides, in bytes."""
        self.values[at, TARGET + ADDRESS] = addresses
        self.values[at, TARGET + ROW_STRIDE : WINDOW] = strides[1], strides[2], strides[0]

    def widened(self, room: Room) -> Passes:
        if room == self.room:
            return self
        wide = Passes.zeros(self.values.shape[:-1], room)
        wide.values[..., :CAPACITY] = self.values[..., :CAPACITY]
        olds, news = ((p.scale, p.offset, p.mix, *p.borders) for p in (self, wide))
        for old, new in zip(olds, news, strict=True):
            new[tuple(map(slice, old.shape))] = old
        return wide


class Programs(NamedTuple):
    """For each row, the way from its stored pixels to its output: `counts` of its `passes`.

    Between passes an image is float32. Labels keep their values, and are sampled with NEAREST
    only. An integer output takes the last pass's values rounded to nearest.
    """

    passes: Passes
    counts: ndarray
    steps: Sequence[PixelOp]
    labels: bool

    @property
    def first(self) -> Passes:
        return self.passes[:, 0]

    @property
    def shapes(self) -> ndarray:
        """Each output's channels, height and width."""
        last = self.passes.values[np.arange(len(self.counts)), self.counts - 1]
        return last[:, [TARGET + CHANNELS, TARGET + HEIGHT, TARGET + WIDTH]].astype(int)

    def colour_map(self) -> tuple[ndarray, ndarray]:
        """The weights and offsets that all the first row's passes make of a pixel's channels."""
        passes = self.passes[0, : self.counts[0]]
        inputs = int(passes.inputs[0])
        weights, offset = np.eye(passes.room.channels, inputs), np.zeros(passes.room.channels)
        for at in range(len(passes)):
            mix = passes.mix[at] if passes.mixed[at] else np.eye(len(offset))
            mix = mix * passes.scale[at, :, None]
            weights, offset = mix @ weights, mix @ offset + passes.offset[at]
        return weights[: int(passes.outputs[-1])], offset[: int(passes.outputs[-1])]

    def take(self, positions: ndarray) -> Programs:
        return Programs(self.passes[positions], self.counts[positions], self.steps, self.labels)

    @classmethod
    def joined(cls, parts: Sequence[Programs]) -> Programs:
        room = Room._make(map(max, zip(*(part.passes.room for part in parts), strict=True)))
        counts = np.concatenate([part.counts for part in parts])
        passes = Passes.zeros((len(counts), counts.max()), room)
        steps: list[PixelOp] = []
        firsts: dict[int, int] = {}
        start = 0
        for part in parts:
            if id(part.steps) not in firsts:  # Parts of one table share its steps.
                firsts[id(part.steps)] = len(steps)
                steps += part.steps
            own = passes[start : (start := start + len(part.counts)), : part.counts.max()]
            own.values[:] = part.passes[:, : part.counts.max()].widened(room).values
            own.then += firsts[id(part.steps)] * (own.then >= 0)
        return cls(passes, counts, steps, parts[0].labels)


# A JPEG decoder's own scaling is a box filter, which aliases. Leaving at least this much of the
# shrink to the real filter keeps the result close to that of a full decode.
_SHRINK_LEFT_TO_FILTER = 1.5
_REDUCTIONS = np.array([2, 4, 8])


def coarsest_reductions(passes: Passes) -> ndarray:
    """By how much (1, 2, 4 or 8) a decoder may shrink each pass's input."""
    can_reduce = (passes.filter != NO_FILTER) & (passes.filter != GAUSSIAN)
    spare = np.minimum(*abs(passes.step).T) * can_reduce / _SHRINK_LEFT_TO_FILTER
    return 1 << _REDUCTIONS.searchsorted(spare, "right")


def fit_to_patches(passes: Passes, placings: ndarray, sizes: Iterable[Any], labels: bool) -> None:
    """For partial or coarse decodes. A placing is (left, top, step_x, step_y), as in a `Patch`."""
    passes.window -= placings[:, None, :2]
    if not np.count_nonzero(placings[:, 2:] - 1):
        return
    at = (placings[:, 2:] != 1).any(1)
    coarse, steps = passes[at], placings[at, 2:]
    limits = np.array(list(sizes))[at, ::-1]
    low, high = (coarse.window / steps[:, None]).transpose(1, 0, 2)
    first = np.rint(low).clip(0, limits - 1)
    last = np.maximum(np.minimum(np.rint(high), limits), first + 1)
    coarse.window = np.stack([first, last], 1)
    coarse.origin = low - first + coarse.origin / steps
    coarse.step /= steps
    if labels:  # They must not be blended, so the matrix takes the change of scale.
        coarse.matrix = geometry.scaling(len(coarse), coarse.step, coarse.origin) @ coarse.matrix
        coarse.origin, coarse.step, coarse.middle = 0, 1, (last - first)[:, ::-1]
        coarse.sampling = NEAREST
    else:
        coarse.filter = np.maximum(coarse.filter, TRIANGLE)
    passes.values[at] = coarse.values
