"""Folds consecutive warps into one resampling pass, for every row of a table at once."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy import ndarray

from gpuaug.plan import geometry
from gpuaug.plan.geometry import FAR, OUTWARD, extent_of, magnification, reach
from gpuaug.plan.ops import Warp
from gpuaug.plan.passes import (
    COPY,
    EDGE,
    EDGES,
    FILTERS,
    NEAREST,
    NO_FILTER,
    REFLECT,
    SAMPLINGS,
    SYMMETRIC,
    Passes,
    Room,
)

# A warp that shrinks less than this aliases too little to be worth a second blur.
_MILD_SHRINK = 0.9
# How far each filter reads, in output pixels; and how far each sampling does, in input pixels.
_FILTER_RADIUS = np.array([0.0, 1.0, 2.0, 3.0, 2.5, 1.0])
_SAMPLING_RADIUS = np.array([0.01, 0.01, 0.5, 1.5])
_TINY = 1e-7
_FAR_CORNER = np.array([[0.0], [1.0]])


@dataclass
class Chains:
    """For each row, warps that one pass can stand for. `accepts` says whether one more fits."""

    extent: ndarray
    backward: ndarray
    window: ndarray
    """The input pixels that crops have left."""
    bounds: ndarray
    """The fractional part of those that is still in view."""
    sampling: ndarray
    antialias: ndarray
    edge: ndarray
    extended: ndarray
    """Whether the picture was continued past its edge, by repeating or mirroring it."""
    plain: ndarray
    """Only crops, scales, flips and quarter turns so far, with nothing outside in view."""
    warped: ndarray
    """Whether a step resampled as, or after, the chain stopped being plain."""
    scale: ndarray
    """Output pixels per input pixel along the input's axes."""
    least_scale: ndarray
    has_border: ndarray
    """This and the next two have a column for each of the table's warps that has a fill."""
    to_frame: ndarray
    frame: ndarray

    @classmethod
    def starting_at(cls, extent: ndarray, borders: int) -> Chains:
        count, whole = len(extent), extent[:, None] * _FAR_CORNER
        sampling, antialias, edge = np.zeros((3, count), int)
        scale, least_scale = np.ones((2, count, 2))
        return cls(
            extent, geometry.identity(count), whole, whole.copy(), sampling, antialias, edge,
            np.zeros(count, bool), np.ones(count, bool), np.zeros(count, bool),
            scale, least_scale, np.zeros((count, borders), bool),
            np.zeros((count, borders, 3, 3)), np.zeros((count, borders, 2, 2)),
        )  # fmt: skip

    def accepts(self, op: Warp, labels: bool) -> ndarray:
        """False where folding `op` in would change more than rounding and repeated blur."""
        is_exact = self.sampling == COPY
        if op.interpolation == "exact":
            fits = np.ones(len(is_exact), bool)
        else:
            # A prefilter would blur the edge pixels before they are repeated.
            fits = ~self.extended
            if not is_exact.all():
                fits &= is_exact | self._resamples_again(op, labels)
        if op.edge == "constant":
            return fits
        # Reflection needs the whole canvas at its own resolution.
        return np.where(_sides_crossed(op, self.extent).any((1, 2)), self.plain & is_exact, fits)

    def _resamples_again(self, op: Warp, labels: bool) -> ndarray:
        extent = extent_of(op.sizes)
        has_same_filter = self.antialias == FILTERS.index(op.antialias)
        fits = (self.plain & has_same_filter & (op.antialias is not None)) | labels
        if op.interpolation != "nearest" and not fits.all():
            fits |= self._samples_alike(op, magnification(op.backward, extent), has_same_filter)
        has_shrunk = self.least_scale < _MILD_SHRINK
        if has_shrunk.any():
            # Detail that a shrink removed must stay removed when a later step enlarges.
            scale = magnification(self.backward @ op.backward, extent)
            fits &= ~(has_shrunk & (scale > 1.1 * self.least_scale)).any(1)
        return fits

    def _samples_alike(self, op: Warp, scale: ndarray, has_same_filter: ndarray) -> ndarray:
        least, most = np.minimum(*scale.T), np.maximum(*scale.T)
        can_filter = has_same_filter | (np.minimum(*self.least_scale.T) >= 1 - _TINY)
        # The prefilter runs along the input's axes, which a rotation has turned away.
        can_filter &= (most <= 1.5 * least) | geometry.is_axis_aligned(self.backward)
        is_same = self.sampling == SAMPLINGS.index(op.interpolation)
        return is_same & ((least > 1 - _TINY) | can_filter)

    def add(self, op: Warp, antialias: ndarray | int, border: int) -> None:
        """`border` is the column for `op`, if it has a fill."""
        if self.has_border.size:
            self.to_frame = self.to_frame @ op.backward[:, None]
        if op.fill is not None:
            self._look_out(op, border)
        self.backward, self.extent = self.backward @ op.backward, extent_of(op.sizes)
        if op.interpolation != "exact":
            self._note_resampling(op, antialias)
        cuts = (self.sampling == COPY) & ~self.extended
        if np.count_nonzero(self.plain | cuts):
            seen = reach(self.backward, self.extent)
            np.copyto(self.bounds, seen, where=self.plain[:, None, None])
            if np.count_nonzero(cuts):
                np.copyto(self.window, _within(seen, 0.0, self.window), where=cuts[:, None, None])
                np.copyto(self.bounds, self.window, where=cuts[:, None, None])

    def _look_out(self, op: Warp, border: int) -> None:
        crossed = _sides_crossed(op, self.extent)
        looks_out = crossed.any((1, 2))
        self.plain &= ~looks_out & geometry.is_axis_aligned(op.backward)
        if op.edge == "constant":
            self.has_border[:, border], self.to_frame[:, border] = looks_out, op.backward
            sides = self.extent[:, None] * _FAR_CORNER
            self.frame[:, border] = np.where(crossed, sides, FAR * OUTWARD)
        else:
            self.edge[looks_out] = EDGES.index(op.edge)
            self.extended |= looks_out

    def _note_resampling(self, op: Warp, antialias: ndarray | int) -> None:
        self.scale = magnification(self.backward, self.extent)
        shrinks = np.logical_or(*(self.scale < self.least_scale - _TINY).T)
        np.minimum(self.least_scale, self.scale, out=self.least_scale, where=shrinks[:, None])
        np.copyto(self.antialias, antialias, where=shrinks | (self.sampling == COPY))
        self.sampling[:] = SAMPLINGS.index(op.interpolation)
        self.warped = ~self.plain

    def finish(self, labels: bool, room: Room, fills: ndarray) -> Passes:
        """Slots 1 to 3 and 5 of each chain's pass. `fills` has a column for each border."""
        passes, is_exact = Passes.zeros((len(self.plain),), room), self.sampling == COPY
        picks = (self.sampling <= NEAREST) | labels
        is_mild = self.warped & (np.minimum(*self.least_scale.T) >= _MILD_SHRINK)
        filters = self.antialias * ~(picks | is_mild)
        is_filtered = filters != NO_FILTER
        resizes = self.plain & (self.backward[:, 0, 1] == 0) & (is_exact | is_filtered)
        sampling = np.where(picks | (is_filtered & ~self.warped), NEAREST, self.sampling)
        passes.size, passes.filter = self.extent[:, ::-1], filters
        passes.sampling = sampling * ~resizes
        # The edge pixel that "reflect" leaves out is a mere part of one once the image has shrunk.
        passes.edge = np.where(is_filtered & (self.edge == REFLECT), SYMMETRIC, self.edge)
        for lay_out, chosen in (
            (self._resize_only, resizes),
            (self._warp_only, ~resizes & ~is_filtered),
            (self._resize_then_warp, ~resizes & is_filtered),
        ):
            if np.count_nonzero(chosen):
                self._place(passes, chosen, *lay_out(filters, sampling))
        if self.has_border.any():
            self._place_borders(passes, is_filtered, fills)
        return passes

    def _place(
        self, passes: Passes, at: ndarray, window: ndarray, start: ndarray, step: ndarray,
        counts: ndarray,
    ) -> None:  # fmt: skip
        """Give the passes `at` a middle of `counts` pixels from the input's point `start`."""
        matrix = geometry.scaling(len(at), 1 / step, -start / step) @ self.backward
        matrix[passes.sampling == COPY] = geometry.identity(1)
        pairs, matrices = at[:, None], at[:, None, None]
        np.copyto(passes.window, window, where=matrices)
        np.copyto(passes.matrix, matrix, where=matrices)
        np.copyto(passes.origin, start - window[:, 0], where=pairs)
        np.copyto(passes.step, step, where=pairs)
        np.copyto(passes.middle, counts[:, ::-1], where=pairs)

    def _resize_only(self, filters: ndarray, _: ndarray) -> tuple[ndarray, ...]:
        step = self.backward[:, (0, 1), (0, 1)]
        step[step == 0] = 1  # In rows that another method is for.
        window = _within(self.bounds, _filter_margin(filters, step), self.window)
        return window, self.backward[:, :2, 2], step, self.extent

    def _warp_only(self, _: ndarray, sampling: ndarray) -> tuple[ndarray, ...]:
        margin = _SAMPLING_RADIUS[sampling][:, None, None]
        window = _within(self.bounds, margin, self.window)
        window = _within(reach(self.backward, self.extent), margin, window)
        window = np.where((self.edge == EDGE)[:, None, None], window, self.window)
        return window, window[:, 0], np.ones_like(self.extent), window[:, 1] - window[:, 0]

    def _resize_then_warp(self, filters: ndarray, _: ndarray) -> tuple[ndarray, ...]:
        """The middle's pixels tile the bounds as the unfused resize's would, where in view."""
        is_kept = self.warped[:, None] & (self.scale >= _MILD_SHRINK)
        whole = np.ceil(self.bounds * OUTWARD - _TINY) * OUTWARD
        bounds = np.where(is_kept[:, None], whole, self.bounds)
        start, span = bounds[:, 0], np.maximum(bounds[:, 1] - bounds[:, 0], _TINY)
        counts = np.maximum(np.rint(span * np.where(is_kept, 1.0, self.scale)), 1)
        step = span / counts
        seen = np.where(
            (self.edge == EDGE)[:, None, None], reach(self.backward, self.extent), bounds
        )
        cells = _within((seen - start[:, None]) / step[:, None], 2.0, counts[:, None] * _FAR_CORNER)
        region = start[:, None] + cells * step[:, None]
        window = _within(region, _filter_margin(filters, step), self.window)
        return window, region[:, 0], step, cells[:, 1] - cells[:, 0]

    def _place_borders(self, passes: Passes, has_shrunk: ndarray, fills: ndarray) -> None:
        rows, _ = at = self.has_border.nonzero()
        to_frame, frame, extent = self.to_frame[at], self.frame[at], self.extent[rows]
        if np.count_nonzero(has_shrunk):
            # An edge one frame pixel wide would be jagged then: make it one output pixel.
            linear = geometry.linear_part(to_frame, extent)
            widths = np.hypot(linear[:, :, 0], linear[:, :, 1])
            widths[(widths < 1 + _TINY) | ~has_shrunk[rows, None]] = 1
            to_frame[:, :2] /= widths[:, :, None]
            frame /= widths[:, None]
        clearance = (frame - reach(to_frame, extent, 0.5)) * OUTWARD
        shows = (clearance < 0.5 - _TINY).any((1, 2))
        rows = rows[shows]
        places = rows, np.arange(len(rows)) - rows.searchsorted(rows)
        for field, values in zip(passes.borders, (to_frame, frame, fills[at]), strict=True):
            field[places] = values[shows]
        passes.border_count = np.bincount(rows, minlength=len(passes))


def _sides_crossed(op: Warp, canvas: ndarray) -> ndarray:
    """Which sides of the canvas `op` looks beyond, laid out as a rectangle."""
    extent, sides = extent_of(op.sizes), canvas[:, None] * _FAR_CORNER
    clearance = (sides - reach(op.backward, extent, 0.5)) * OUTWARD
    crossed = clearance < 0.5 - _TINY
    if op.edge == "constant" and op.antialias and (is_near := (clearance > 0).all((1, 2))).any():
        # As a resize does, an enlargement may sample the edge pixels' outer half with no fill.
        is_inside = ((sides - reach(op.backward, extent)) * OUTWARD > -_TINY).all((1, 2))
        crossed[is_near & is_inside] = False
    return crossed


def _filter_margin(filters: ndarray, step: ndarray) -> ndarray:
    return _FILTER_RADIUS[filters][:, None, None] * np.maximum(abs(step), 1)[:, None]


def _within(rects: ndarray, margin: ndarray | float, windows: ndarray) -> ndarray:
    """The whole pixels of `windows` that `rects` and their margins touch; at least one."""
    whole = np.ceil(rects * OUTWARD + margin) * OUTWARD
    low, high = whole[:, 0], whole[:, 1]
    np.minimum(np.maximum(low, windows[:, 0]), windows[:, 1] - 1, out=low)
    np.minimum(np.maximum(high, low + 1), windows[:, 1], out=high)
    return whole
