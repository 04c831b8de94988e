"""Moves a table's boxes and points through its operations, on the host.

They come as one array, with the row that owns each. Inside, N shapes of K points each are one
(2, K, N) array, since NumPy is quick along a long last axis.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy import ndarray

from gpuaug.plan import geometry
from gpuaug.plan.ops import ClipBoxes, Displace, DropOffCentreBoxes, DropSmallBoxes, Op, Ops, Warp
from gpuaug.plan.rows import Rows

TINY = 1e-6
_POINTS_PER_BENT_SIDE = 16
_CORNERS = np.array([[0, 2, 2, 0], [1, 1, 3, 3]])


def move_points(
    points: ndarray, owners: ndarray, sizes: ndarray, ops: Ops
) -> tuple[ndarray, ndarray, ndarray]:
    """The (N, 2) points moved, which never left the canvas, and which rows were mirrored."""
    shapes, in_view = points.T[:, None].copy(), np.ones(len(points), bool)
    mirrored = np.zeros(len(sizes), bool)
    for rows, op, takes, canvas in steps(ops, owners, sizes):
        if type(op) is Warp:
            mirrored[rows] ^= _determinants(op) < 0
        elif type(op) is not Displace:
            continue
        shapes = stepped(shapes, owners, rows, op, len(sizes))
        in_view &= ((shapes[:, 0] >= -TINY) & (shapes[:, 0] <= canvas + TINY)).all(0) | ~takes
    return shapes[:, 0].T, in_view, mirrored


def move_boxes(
    boxes: ndarray, owners: ndarray, sizes: ndarray, ops: Ops, clips: bool = True
) -> tuple[ndarray, ndarray]:
    """The (N, 4) xyxy boxes moved, and which of them are to be kept.

    Each box is followed as a polygon, so that it stays tight through any number of rotations.
    """
    # A box that came with no area is the user's to keep, as long as it is on the canvas.
    flat = (boxes[:, 0] == boxes[:, 2]) | (boxes[:, 1] == boxes[:, 3])
    upright = np.ones(len(sizes), bool)
    canvas = geometry.extent_of(sizes).T.take(owners, 1)
    outlines, keep = boxes.T[_CORNERS], np.ones(len(boxes), bool)
    if clips:
        outlines, keep = clipped(outlines, canvas, flat, upright[owners])
    for rows, op, takes, canvas in steps(ops, owners, sizes):
        if type(op) is DropSmallBoxes:
            keep &= op.spares(_sides(outlines) + TINY) | ~takes
        elif type(op) is DropOffCentreBoxes:
            centres = (outlines.max(1) + outlines.min(1)) / 2
            keep &= op.spares(centres, rows.searchsorted(owners)) | ~takes
        elif type(op) is Warp or type(op) is Displace:
            upright[rows] &= type(op) is Warp and geometry.is_axis_aligned(op.backward)
            if type(op) is Displace:
                outlines = _subdivided(outlines, takes)
            outlines = stepped(outlines, owners, rows, op, len(sizes))
        if type(op) is ClipBoxes or (clips and isinstance(op, Warp | Displace)):
            cut, visible = clipped(outlines, canvas, flat, upright[owners])
            length = max(cut.shape[1], outlines.shape[1])
            outlines = (
                cut if clips else np.where(takes, _padded(cut, length), _padded(outlines, length))
            )
            keep &= visible | ~takes
    return np.concatenate([outlines.min(1), outlines.max(1)]).T.copy(), keep


def area_gains(
    boxes: ndarray, moved: ndarray, owners: ndarray, sizes: ndarray, ops: Ops, was_cut: bool
) -> ndarray:
    """Each object's change of area: the geometry's scale, times the share left unclipped.

    `moved` is what became of `boxes`, in a table that began with `sizes`.
    """
    backward, scale = geometry.identity(len(sizes)), np.ones(len(sizes))
    for rows, op in ops:
        if type(op) is Warp:
            backward[rows] = backward[rows] @ op.backward
            scale[rows] /= abs(_determinants(op))
    if boxes.shape[1] == 8:
        return scale[owners] * shares_left(boxes, owners, sizes, ops, was_cut)
    whole = _sides(mapped(boxes.T[_CORNERS], _forward(backward, owners))).prod(0)
    left = box_areas(moved)
    return scale[owners] * np.divide(left, whole, out=np.ones(len(boxes)), where=whole > left)


def shares_left(
    boxes: ndarray, owners: ndarray, sizes: ndarray, ops: Ops, was_cut: bool
) -> ndarray:
    """How much of each box's area has stayed on every canvas. They are (N, 4) xyxy, or (N, 8).

    With `was_cut`, what lies outside the first canvas has been counted before.
    """
    outlines, shares, none = _outlines(boxes), np.ones(len(boxes)), np.zeros(len(boxes), bool)
    if was_cut:
        outlines, _ = clipped(outlines, geometry.extent_of(sizes).T.take(owners, 1), none, none)
    for rows, op, _, canvas in steps([(np.arange(len(sizes)), ClipBoxes()), *ops], owners, sizes):
        if type(op) is Warp or type(op) is Displace:
            outlines = stepped(outlines, owners, rows, op, len(sizes))
        whole = abs(areas(outlines))
        outlines, _ = clipped(outlines, canvas, none, none)
        shares *= np.divide(abs(areas(outlines)), whole, np.ones(len(boxes)), where=whole > TINY)
    return shares


def _outlines(boxes: ndarray) -> ndarray:
    return boxes.T[_CORNERS] if boxes.shape[1] == 4 else boxes.reshape(-1, 4, 2).T.copy()


def box_areas(boxes: ndarray) -> ndarray:
    return abs(areas(_outlines(boxes)))


def areas(outlines: ndarray) -> ndarray:
    """Each is positive if its points go round clockwise, as seen in a picture."""
    x, y = outlines - outlines[:, :1]
    return (x[:-1] * y[1:] - x[1:] * y[:-1]).sum(0) / 2


def steps(ops: Ops, owners: ndarray, sizes: ndarray) -> Iterator[tuple[Rows, Op, ndarray, ndarray]]:
    """Each operation on geometry, which shapes take it, and their (2, N) canvases after it."""
    extents = geometry.extent_of(sizes).T
    for rows, op in ops:
        if type(op) in (Warp, Displace, ClipBoxes, DropSmallBoxes, DropOffCentreBoxes):
            takes = np.zeros(len(sizes), bool)
            takes[rows] = True
            if type(op) is Warp:
                extents[::-1, rows] = op.sizes.T
            yield rows, op, takes[owners], extents.take(owners, 1)


def mapped(shapes: ndarray, forward: ndarray) -> ndarray:
    """The shapes under the matrices `forward`, which is (2 or 3, 3, 1 or N)."""
    moved = np.einsum("ijn,jkn->ikn", forward[:, :2], shapes) + forward[:, 2:]
    # A point past the horizon goes far away in its own direction, and is clipped there.
    return moved if len(moved) == 2 else moved[:2] / np.maximum(moved[2], TINY)


def clipped(
    outlines: ndarray, canvas: ndarray, flat: ndarray, upright: ndarray
) -> tuple[ndarray, ndarray]:
    """The outlines cut to `canvas`, which is (2, N) widths and heights, and which still show.

    `flat` ones need no area to show. Clamping is enough to cut the `upright` rectangles.
    """
    clamped = np.minimum(np.maximum(outlines, 0.0), canvas[:, None])
    crossing = (np.abs(clamped - outlines) > TINY).any((0, 1))
    if not crossing.any():
        return clamped, ~crossing
    touching = ((outlines.max(1) >= 0) & (outlines.min(1) <= canvas)).all(0)
    if len(rows := (crossing & ~upright).nonzero()[0]):
        cut, counts = _cut(outlines.take(rows, 2), canvas.take(rows, 1))
        length = max(cut.shape[1], outlines.shape[1] if len(rows) < len(crossing) else 1)
        # Of an outline that is wholly outside, the canvas's nearest point to its first is left.
        cut = np.where(counts, _padded(cut, length), clamped[:, :1].take(rows, 2))
        clamped = _padded(clamped, length)
        clamped[:, :, rows], touching[rows] = cut, counts
    return clamped, ~crossing | (touching & ((_sides(clamped) > TINY).all(0) | flat))


def _cut(polygons: ndarray, canvas: ndarray) -> tuple[ndarray, ndarray]:
    """Sutherland-Hodgman clipping: the polygons, and how many points each has before padding."""
    counts = np.full(polygons.shape[2], polygons.shape[1])
    for axis, is_far in ((0, False), (1, False), (0, True), (1, True)):
        depths = canvas[axis] - polygons[axis] if is_far else polygons[axis]
        if depths.min() < 0:
            polygons, counts = _cut_at_side(polygons, counts, depths)
    return polygons, counts


def _cut_at_side(ends: ndarray, counts: ndarray, depths: ndarray) -> tuple[ndarray, ndarray]:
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


def _padded(outlines: ndarray, length: int) -> ndarray:
    return outlines.take(np.arange(length), 1, mode="clip")


def _sides(outlines: ndarray) -> ndarray:
    return outlines.max(1) - outlines.min(1)


def _forward(backward: ndarray, owners: ndarray) -> ndarray:
    """Each shape's matrix, as `mapped` takes them."""
    rows = 3 if geometry.is_tilted(backward).any() else 2
    return np.linalg.inv(backward)[:, :rows].transpose(1, 2, 0).take(owners, 2)


def _determinants(op: Warp) -> ndarray:
    return geometry.determinant(geometry.linear_part(op.backward, geometry.extent_of(op.sizes)))


def stepped(
    shapes: ndarray, owners: ndarray, rows: Rows, op: Warp | Displace, count: int
) -> ndarray:
    if isinstance(op, Warp):
        backward = geometry.identity(count)
        backward[rows] = op.backward
        return mapped(shapes, _forward(backward, owners))
    for row, field in zip(rows, op.offsets, strict=True):
        # The field is given at the destination, so the destination is found by iteration.
        own = slice(*owners.searchsorted([row, row + 1]))
        moved = start = shapes[:, :, own]
        for _ in range(24):
            moved = 0.5 * (moved + start - _field_at(field, moved))
        shapes[:, :, own] = moved
    return shapes


def _field_at(field: ndarray, shapes: ndarray) -> ndarray:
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


def _subdivided(outlines: ndarray, chosen: ndarray) -> ndarray:
    """The outlines, with points along the sides of the `chosen` ones that have few.

    Points that only pad an outline do not count, or else its neighbours would decide for it.
    """
    is_new = (abs(outlines - np.roll(outlines, 1, axis=1)) > TINY).any(0)
    (at,) = (chosen & (is_new.sum(0) < 4 * _POINTS_PER_BENT_SIDE)).nonzero()
    if not len(at):
        return outlines
    corners = np.maximum(is_new[:, at].sum(0), 1)
    order = np.argsort(~is_new[:, at], 0, kind="stable")
    order = np.take_along_axis(order, np.minimum(np.arange(corners.max())[:, None], corners - 1), 0)
    starts = outlines[:, order, at]
    along = np.linspace(0, 1, _POINTS_PER_BENT_SIDE, endpoint=False)[:, None]
    sides = np.roll(starts, -1, axis=1) - starts
    points = (starts[:, :, None] + along * sides[:, :, None]).reshape(2, -1, len(at))
    length = max(points.shape[1], outlines.shape[1])
    outlines = _padded(outlines, length)
    outlines[:, :, at] = _padded(points, length)
    return outlines
