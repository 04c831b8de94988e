"""Folds consecutive warps into one resampling pass."""

from __future__ import annotations

from math import ceil, floor, hypot

from gpuaug.plan import geometry
from gpuaug.plan.colour import Colour, Values, recolour
from gpuaug.plan.geometry import IDENTITY, Matrix, Rect, Size, compose, magnification, reach
from gpuaug.plan.ops import Edge, Filter, Interpolation, Warp
from gpuaug.plan.program import FAR, Border, Resample

# A warp that shrinks less than this aliases too little to be worth a second blur.
_MILD_SHRINK = 0.9
# How far a filter reads, in output pixels.
_FILTER_RADIUS = {"bilinear": 1.0, "bicubic": 2.0, "gaussian": 2.5}
_TINY = 1e-7
_NO_SIDE = (-FAR, -FAR, FAR, FAR)


class Chain:
    """Warps that one `Resample` can stand for. `accepts` says whether one more fits."""

    __slots__ = (
        "antialias", "backward", "borders", "bounds", "edge", "extended", "interpolation", "labels",
        "least_scale", "narrowed", "plain", "scale", "size", "warped", "window",
    )  # fmt: skip

    def __init__(self, size: Size, labels: bool) -> None:
        self.size = size
        self.labels = labels
        self.backward = IDENTITY
        # The input pixels that crops have left, and the fractional part that is still in view.
        self.window = (0, 0, size[1], size[0])
        self.bounds: Rect = self.window
        self.interpolation: Interpolation = "exact"
        self.antialias: Filter | None = None
        self.edge: Edge = "edge"
        # Whether the picture was continued past its edge, by repeating or mirroring it.
        self.extended = False
        self.borders: list[tuple[Matrix, Rect, Values]] = []
        # Whether a step since the first border may have taken a border out of view.
        self.narrowed = False
        # Only crops, scales, flips and quarter turns so far, with nothing outside in view.
        self.plain = True
        # Whether a step resampled as, or after, the chain stopped being plain.
        self.warped = False
        # Output pixels per input pixel along the input's axes: now, and the least so far.
        self.scale = self.least_scale = (1.0, 1.0)

    def accepts(self, op: Warp) -> bool:
        """False if folding `op` in would change more than rounding and repeated blur."""
        if op.edge != "constant" and _sides_crossed(op, self.size):
            # Reflection needs the whole canvas at its own resolution.
            return self.plain and self.interpolation == "exact"
        if op.interpolation == "exact":
            return True
        if self.extended:
            # A prefilter would blur the edge pixels before they are repeated.
            return False
        if self.interpolation == "exact":
            return True
        is_alike = self.plain and op.antialias and op.antialias == self.antialias
        if not (self.labels or is_alike or self._samples_alike(op)):
            return False
        least_x, least_y = self.least_scale
        if least_x >= _MILD_SHRINK <= least_y:
            return True
        # Detail that a shrink removed must stay removed when a later step enlarges.
        if geometry.is_rigid(op.backward):
            return not self._enlarges(*self.scale)
        return not self._enlarges(*magnification(compose(self.backward, op.backward), op.size))

    def _enlarges(self, scale_x: float, scale_y: float) -> bool:
        least_x, least_y = self.least_scale
        return (least_x < _MILD_SHRINK and scale_x > 1.1 * least_x) or (
            least_y < _MILD_SHRINK and scale_y > 1.1 * least_y
        )

    def _samples_alike(self, op: Warp) -> bool:
        if op.interpolation != self.interpolation or op.interpolation == "nearest":
            return False
        scale_x, scale_y = magnification(op.backward, op.size)
        if min(scale_x, scale_y) > 1 - _TINY:
            return True
        if op.antialias != self.antialias and min(self.least_scale) < 1 - _TINY:
            return False
        # The prefilter runs along the input's axes, which a rotation has turned away.
        lopsided = max(scale_x, scale_y) > 1.5 * min(scale_x, scale_y)
        return not lopsided or geometry.is_axis_aligned(self.backward)

    def add(self, op: Warp, fill: Values) -> None:
        step, size, interpolation, _, may_look_out, _ = op
        for at, (to_frame, bounds, value) in enumerate(self.borders) if self.borders else ():
            self.borders[at] = compose(to_frame, step), bounds, value
        self.narrowed = bool(self.borders) and (
            self.narrowed or size != self.size or interpolation != "exact"
        )
        if may_look_out:
            self._look_out(op, fill)
        self.backward = step if self.backward is IDENTITY else compose(self.backward, step)
        self.size = size
        if interpolation != "exact":
            self._note_resampling(op)
        if self.plain:
            a, b, x, d, e, y = self.backward
            across, down = a * size[1] + b * size[0], d * size[1] + e * size[0]
            left, right = (x, x + across) if across > 0.0 else (x + across, x)
            top, bottom = (y, y + down) if down > 0.0 else (y + down, y)
            self.bounds = left, top, right, bottom
            if self.interpolation == "exact":
                self.window = (int(left), int(top), int(right), int(bottom))
        elif self.interpolation == "exact" and not self.extended:
            self.bounds = self.window = _within(reach(self.backward, size), 0, 0, self.window)

    def _look_out(self, op: Warp, fill: Values) -> None:
        beyond = _sides_crossed(op, self.size)
        if beyond is None:
            self.plain = self.plain and geometry.is_axis_aligned(op.backward)
        elif op.edge == "constant":
            self.plain = False
            self.borders.append((op.backward, beyond, fill))
        else:
            self.plain, self.edge, self.extended = False, op.edge, True

    def _note_resampling(self, op: Warp) -> None:
        self.scale = scale_x, scale_y = magnification(self.backward, op.size)
        least_x, least_y = self.least_scale
        if scale_x < least_x - _TINY or scale_y < least_y - _TINY:
            least_x = scale_x if scale_x < least_x else least_x
            self.least_scale = least_x, scale_y if scale_y < least_y else least_y
            self.antialias = op.antialias
        elif self.interpolation == "exact":
            self.antialias = op.antialias
        self.interpolation = op.interpolation
        self.warped = not self.plain

    def recolour(self, colour: Colour) -> None:
        for at, (to_frame, bounds, fill) in enumerate(self.borders):
            self.borders[at] = to_frame, bounds, recolour(fill, colour)

    def finish(self, colour: Colour | None, ceiling: float | None) -> Resample:
        backward, size = self.backward, self.size
        exact = self.interpolation == "exact"
        nearest = self.labels or self.interpolation == "nearest"
        filter_ = None if exact or nearest else self._filter()
        if self.plain and backward[1] == 0 and (exact or filter_):
            window, region = self._resize_only(filter_)
            return Resample(
                window, region, size, filter_, None, "nearest", "edge", size, ceiling, colour
            )
        if filter_ is None:
            window, region, middle, matrix = self._warp_only(nearest or exact)
        else:
            window, region, middle, matrix = self._resize_then_warp(filter_)
        interpolation = self.interpolation
        if nearest or exact or (filter_ and not self.warped):
            interpolation = "nearest"
        # The edge pixel that "reflect" leaves out is a mere part of one once the image has shrunk.
        edge = "symmetric" if filter_ and self.edge == "reflect" else self.edge
        borders = self._visible_borders(shrunk=filter_ is not None) if self.borders else ()
        return Resample(
            window, region, middle, filter_, matrix, interpolation, edge, size, ceiling,
            colour, borders,
        )  # fmt: skip

    def _filter(self) -> Filter | None:
        if self.warped and min(self.least_scale) >= _MILD_SHRINK:
            return None
        return self.antialias

    def _resize_only(self, filter_: Filter | None) -> tuple[tuple[int, int, int, int], Rect]:
        scale_x, _, x, _, scale_y, y = self.backward
        window = self.window
        if filter_:
            radius = _FILTER_RADIUS[filter_]
            margin_x, margin_y = radius * max(abs(scale_x), 1), radius * max(abs(scale_y), 1)
            window = _within(self.bounds, margin_x, margin_y, window)
        x -= window[0]
        y -= window[1]
        return window, (x, y, x + scale_x * self.size[1], y + scale_y * self.size[0])

    def _warp_only(self, nearest: bool) -> tuple[tuple[int, int, int, int], Rect, Size, Matrix]:
        window = self.window
        if self.edge == "edge":
            margin = 0.01 if nearest else 1.5 if self.interpolation == "bicubic" else 0.5
            window = _within(self.bounds, margin, margin, window)
            window = _within(reach(self.backward, self.size), margin, margin, window)
        left, top, right, bottom = window
        width, height = right - left, bottom - top
        matrix = compose(geometry.translation(-left, -top), self.backward)
        return window, (0, 0, width, height), (height, width), matrix

    def _resize_then_warp(
        self, filter_: Filter
    ) -> tuple[tuple[int, int, int, int], Rect, Size, Matrix]:
        scale_x, scale_y = self.scale
        bounds = self.bounds
        seen = reach(self.backward, self.size) if self.edge == "edge" else bounds
        left, step_x, width = _grid(bounds[0], bounds[2], seen[0], seen[2], scale_x, self.warped)
        top, step_y, height = _grid(bounds[1], bounds[3], seen[1], seen[3], scale_y, self.warped)
        right, bottom = left + step_x * width, top + step_y * height
        radius = _FILTER_RADIUS[filter_]
        margin_x, margin_y = (
            radius * (step_x if step_x > 1.0 else 1.0),
            radius * (step_y if step_y > 1.0 else 1.0),
        )
        window = _within((left, top, right, bottom), margin_x, margin_y, self.window)
        to_middle = (1 / step_x, 0.0, -left / step_x, 0.0, 1 / step_y, -top / step_y)
        region = (left - window[0], top - window[1], right - window[0], bottom - window[1])
        return window, region, (height, width), compose(to_middle, self.backward)

    def _visible_borders(self, shrunk: bool) -> tuple[Border, ...]:
        visible = []
        for to_frame, bounds, fill in self.borders:
            if shrunk:
                to_frame, bounds = _widened(to_frame, bounds, self.size)
            if not self.narrowed or _shows(to_frame, bounds, self.size):
                visible.append(Border(to_frame, bounds, fill))
        return tuple(visible)


def _shows(to_frame: Matrix, bounds: Rect, size: Size) -> bool:
    (left, top, right, bottom), seen = bounds, reach(to_frame, size, 0.5)
    return min(seen[0] - left, seen[1] - top, right - seen[2], bottom - seen[3]) < 0.5 - _TINY


def _widened(to_frame: Matrix, bounds: Rect, size: Size) -> tuple[Matrix, Rect]:
    """After a shrink, an edge one frame pixel wide would be jagged: make it one output pixel."""
    a, b, d, e = geometry.linear_part(to_frame, size)
    x, y = hypot(a, b), hypot(d, e)
    if x < 1 + _TINY > y:
        return to_frame, bounds
    (left, top, right, bottom), x, y = bounds, max(x, 1.0), max(y, 1.0)
    to_frame = compose((1 / x, 0.0, 0.0, 0.0, 1 / y, 0.0), to_frame)
    return to_frame, (left / x, top / y, right / x, bottom / y)


def _sides_crossed(op: Warp, canvas: Size) -> Rect | None:
    """The canvas's bounds, with `FAR` for each side that `op` stays within; None if all are."""
    left, top, right, bottom = reach(op.backward, op.size, 0.5)
    height, width = canvas
    # As a resize does, an enlargement may sample the outer half of the edge pixels with no fill.
    slack = 0.5 - _TINY
    is_near = left > 0.0 < top and right < width and bottom < height
    if is_near and op.edge == "constant" and op.antialias:
        outer = reach(op.backward, op.size)
        if min(outer[0], outer[1], width - outer[2], height - outer[3]) > -_TINY:
            return None
    sides = (
        0.0 if left < slack else -FAR,
        0.0 if top < slack else -FAR,
        width if right > width - slack else FAR,
        height if bottom > height - slack else FAR,
    )
    return None if sides == _NO_SIDE else sides


def _within(
    rect: Rect, margin_x: float, margin_y: float, window: tuple[int, int, int, int]
) -> tuple[int, int, int, int]:
    """The whole pixels of `window` that `rect` and its margin touch; at least one."""
    least_x, least_y, most_x, most_y = window
    left, top = floor(rect[0] - margin_x), floor(rect[1] - margin_y)
    right, bottom = ceil(rect[2] + margin_x), ceil(rect[3] + margin_y)
    left = least_x if left < least_x else left if left < most_x else most_x - 1
    top = least_y if top < least_y else top if top < most_y else most_y - 1
    right = most_x if right > most_x else right if right > left else left + 1
    bottom = most_y if bottom > most_y else bottom if bottom > top else top + 1
    return left, top, right, bottom


def _grid(
    start: float, stop: float, seen_start: float, seen_stop: float, scale: float, warped: bool
) -> tuple[float, float, int]:
    """One axis of the middle image: its origin, pixel size and pixel count, in input pixels.

    Its pixels tile [start, stop] as the unfused resize's would, but only those in view are kept.
    """
    if warped and scale >= _MILD_SHRINK:
        start, stop, scale = floor(start + _TINY), ceil(stop - _TINY), 1.0
    count = round((stop - start) * scale) or 1
    step = (stop - start) / count
    if seen_start <= start and stop <= seen_stop:
        return start, step, count
    first = min(max(floor((seen_start - start) / step) - 2, 0), count - 1)
    last = max(min(ceil((seen_stop - start) / step) + 2, count), first + 1)
    return start + first * step, step, last - first
