"""Moves boxes and points through a plan's operations, on the host.

Inside, N shapes of K points each are one (2, K, N) array, since NumPy is quick along a long last
axis. `mapped` and `clipped` take a matrix and a canvas for all the shapes, or one for each.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from gpuaug.plan import geometry
from gpuaug.plan.geometry import Matrix, Size
from gpuaug.plan.ops import Displace, DropOffCentreBoxes, DropSmallBoxes, Op, Warp

_TINY = 1e-6
_POINTS_PER_BENT_SIDE = 16
_CORNERS = np.array([[0, 2, 2, 0], [1, 1, 3, 3]])


def move_points(points: np.ndarray, ops: Iterable[Op]) -> tuple[np.ndarray, np.ndarray, bool]:
    """The (..., 2) points moved, which of them never left the canvas, and whether it mirrored."""
    shapes = points.reshape(-1, 1, 2).T.copy()
    in_view = np.ones(shapes.shape[1:], dtype=bool)
    mirrored = False
    for op in ops:
        if type(op) is Warp:
            mirrored ^= _determinant(op) < 0
        elif type(op) is not Displace:
            continue
        shapes, canvas = _moved(shapes, op)
        in_view &= ((shapes >= -_TINY) & (shapes <= canvas[:, None] + _TINY)).all(0)
    return shapes.T.reshape(points.shape), in_view.reshape(points.shape[:-1]), mirrored


def move_boxes(boxes: np.ndarray, size: Size, ops: Iterable[Op]) -> tuple[np.ndarray, np.ndarray]:
    """The (N, 4) xyxy boxes moved and clipped, and which of them are to be kept.

    Each box is followed as a polygon, so that it stays tight through any number of rotations.
    """
    # A box that came with no area is the user's to keep, as long as it is on the canvas.
    flat = (boxes[:, 0] == boxes[:, 2]) | (boxes[:, 1] == boxes[:, 3])
    upright = True
    outlines, keep = clipped(boxes.T[_CORNERS], _canvas(size), flat, upright)
    for op in ops:
        if type(op) is DropSmallBoxes:
            sides = _sides(outlines) + _TINY
            keep &= (sides.min(0) >= op.min_size) & (sides.prod(0) >= op.min_area)
        elif type(op) is DropOffCentreBoxes:
            left, top, right, bottom = op.within
            x, y = (outlines.max(1) + outlines.min(1)) / 2
            keep &= (left < x) & (x < right) & (top < y) & (y < bottom)
        elif type(op) is Warp or type(op) is Displace:
            upright = upright and type(op) is Warp and geometry.is_axis_aligned(op.backward)
            outlines = _subdivided(outlines) if type(op) is Displace else outlines
            outlines, visible = clipped(*_moved(outlines, op), flat, upright)
            keep &= visible
    return np.concatenate([outlines.min(1), outlines.max(1)]).T.copy(), keep


def area_gains(boxes: np.ndarray, moved: np.ndarray, ops: Iterable[Op]) -> np.ndarray:
    """Each object's change of area: the geometry's scale, times the share left unclipped.

    `moved` is what `move_boxes` made of `boxes`.
    """
    forward, scale = geometry.IDENTITY, 1.0
    for op in ops:
        if type(op) is Warp:
            forward = geometry.compose(geometry.invert(op.backward), forward)
            scale /= abs(_determinant(op))
    whole = _sides(mapped(boxes.T[_CORNERS], _as_array(forward))).prod(0)
    left = (moved[:, 2] - moved[:, 0]) * (moved[:, 3] - moved[:, 1])
    return scale * np.divide(left, whole, out=np.ones(len(boxes)), where=whole > left)


def mapped(shapes: np.ndarray, forward: np.ndarray) -> np.ndarray:
    """The shapes under the matrices `forward`, which is (2 or 3, 3, 1 or N)."""
    moved = np.einsum("ijn,jkn->ikn", forward[:, :2], shapes) + forward[:, 2:]
    # A point past the horizon goes far away in its own direction, and is clipped there.
    return moved if len(moved) == 2 else moved[:2] / np.maximum(moved[2], _TINY)


def clipped(
    outlines: np.ndarray, canvas: np.ndarray, flat: np.ndarray, upright: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The outlines cut to `canvas`, which is (2, 1 or N) widths and heights, and which still show.

    `flat` ones need no area to show. If all are `upright` rectangles, clamping cuts them.
    """
    clamped = np.minimum(np.maximum(outlines, 0.0), canvas[:, None])
    crossing = (np.abs(clamped - outlines) > _TINY).any((0, 1))
    rows = crossing.nonzero()[0]
    if not len(rows):
        return clamped, ~crossing
    if upright:
        touching = ((outlines.max(1) >= 0) & (outlines.min(1) <= canvas)).all(0)
    else:
        cut, counts = _cut(outlines.take(rows, 2), canvas.take(rows, 1, mode="clip"))
        length = max(cut.shape[1], outlines.shape[1] if len(rows) < len(crossing) else 1)
        # Of an outline that is wholly outside, the canvas's nearest point to its first is left.
        cut = np.where(counts, _padded(cut, length), clamped[:, :1].take(rows, 2))
        clamped, touching = _padded(clamped, length), ~crossing
        clamped[:, :, rows], touching[rows] = cut, counts
    return clamped, ~crossing | (touching & ((_sides(clamped) > _TINY).all(0) | flat))


def _cut(polygons: np.ndarray, canvas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sutherland-Hodgman clipping: the polygons, and how many points each has before padding."""
    counts = np.full(polygons.shape[2], polygons.shape[1])
    for axis, is_far in ((0, False), (1, False), (0, True), (1, True)):
        depths = canvas[axis] - polygons[axis] if is_far else polygons[axis]
        if depths.min() < 0:
            polygons, counts = _cut_at_side(polygons, counts, depths)
    return polygons, counts


def _cut_at_side(
    ends: np.ndarray, counts: np.ndarray, depths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The parts of polygons whose (K, N) `depths` behind a line are not negative."""
    length, count = depths.shape
    before = np.arange(-1, length - 1)
    starts, start_depths = ends.take(before, 1), depths.take(before, 0)
    # Each edge gives the point at which it crosses the line, if it does, and then its end.
    given = np.empty((2, length, count), bool)
    crosses = np.not_equal(start_depths < 0, depths < 0, out=given[0])
    np.logical_and(depths >= 0, before[:, None] + 1 < counts, out=given[1])
    shares = start_depths / np.where(crosses, start_depths - depths, 1.0)
    points = np.concatenate([starts + shares * (ends - starts), ends], axis=1)
    counts = given.sum((0, 1))
    polygon, edge, is_end = given.T.nonzero()
    if not len(polygon):
        return ends[:, :1], counts
    places = (is_end * length + edge) * count + polygon
    # Shorter polygons repeat their last point.
    last = counts.cumsum() - 1
    order = np.minimum(np.arange(1, counts.max() + 1)[:, None] + (last - counts), last)
    return points.reshape(2, -1).take(places.take(order), 1), counts


def _padded(outlines: np.ndarray, length: int) -> np.ndarray:
    return outlines.take(np.arange(length), 1, mode="clip")


def _sides(outlines: np.ndarray) -> np.ndarray:
    return outlines.max(1) - outlines.min(1)


def _canvas(size: Size) -> np.ndarray:
    return np.array(size[::-1], float)[:, None]


def _as_array(matrix: Matrix) -> np.ndarray:
    return np.array(matrix).reshape(-1, 3, 1)


def _determinant(op: Warp) -> float:
    a, b, d, e = geometry.linear_part(op.backward, op.size)
    return a * e - b * d


def _moved(shapes: np.ndarray, op: Warp | Displace) -> tuple[np.ndarray, np.ndarray]:
    """The shapes after `op`, and its canvas."""
    if isinstance(op, Warp):
        return mapped(shapes, _as_array(geometry.invert(op.backward))), _canvas(op.size)
    # The field is given at the destination, so the destination is found by iteration.
    moved = shapes
    for _ in range(24):
        moved = 0.5 * (moved + shapes - _field_at(op.offsets, moved))
    return moved, _canvas((op.offsets.shape[0], op.offsets.shape[1]))


def _field_at(field: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    last = np.array([field.shape[1] - 1, field.shape[0] - 1])[:, None, None]
    at = np.fmin(np.fmax(shapes - 0.5, 0.0), last)  # These two take NaN for missing.
    low = at.astype(int)
    across, down = at - low
    high = np.minimum(low + 1, last)
    upper, lower = (
        field.T[:, low[0], row] * (1 - across) + field.T[:, high[0], row] * across
        for row in (low[1], high[1])
    )
    return upper * (1 - down) + lower * down


def _subdivided(outlines: np.ndarray) -> np.ndarray:
    _, corners, count = outlines.shape
    if corners >= 4 * _POINTS_PER_BENT_SIDE:
        return outlines
    along = np.linspace(0, 1, _POINTS_PER_BENT_SIDE, endpoint=False)[:, None]
    sides = np.roll(outlines, -1, axis=1) - outlines
    points = outlines[:, :, None] + along * sides[:, :, None]
    return points.reshape(2, corners * _POINTS_PER_BENT_SIDE, count)
