"""Moves boxes and points through a plan's operations, on the host."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from gpuaug.plan import geometry
from gpuaug.plan.geometry import Matrix, Size
from gpuaug.plan.ops import Displace, DropOffCentreBoxes, DropSmallBoxes, Op, Warp

_TINY = 1e-6
_POINTS_PER_BENT_SIDE = 16


def move_points(points: np.ndarray, ops: Iterable[Op]) -> tuple[np.ndarray, np.ndarray, bool]:
    """The (..., 2) points moved, which of them never left the canvas, and whether it mirrored."""
    in_view = np.ones(points.shape[:-1], dtype=bool)
    mirrored = False
    for op in ops:
        if type(op) is Warp:
            a, b, d, e = geometry.linear_part(op.backward, op.size)
            mirrored ^= a * e - b * d < 0
        elif type(op) is not Displace:
            continue
        points, (height, width) = _moved(points, op)
        in_view &= ((points >= -_TINY) & (points <= (width + _TINY, height + _TINY))).all(-1)
    return points, in_view, mirrored


def move_boxes(boxes: np.ndarray, size: Size, ops: Iterable[Op]) -> tuple[np.ndarray, np.ndarray]:
    """The (N, 4) xyxy boxes moved and clipped, and which of them are to be kept.

    Each box is followed as a polygon, so that it stays tight through any number of rotations.
    """
    # A box that came with no area is the user's to keep, as long as it is on the canvas.
    flat = (boxes[:, 2:] == boxes[:, :2]).any(-1)
    outlines = boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)
    outlines, keep = _clipped(outlines, size, flat, upright=True)
    upright = True
    for op in ops:
        if type(op) is DropSmallBoxes:
            sides = outlines.max(1) - outlines.min(1) + _TINY
            keep &= (sides.min(-1) >= op.min_size) & (sides.prod(-1) >= op.min_area)
        elif type(op) is DropOffCentreBoxes:
            centres = (outlines.max(1) + outlines.min(1)) / 2
            keep &= ((centres > op.within[:2]) & (centres < op.within[2:])).all(-1)
        elif type(op) is Warp or type(op) is Displace:
            upright = upright and type(op) is Warp and geometry.is_axis_aligned(op.backward)
            outlines, size = _moved(_subdivided(outlines) if type(op) is Displace else outlines, op)
            outlines, visible = _clipped(outlines, size, flat, upright)
            keep &= visible
    return np.concatenate([outlines.min(1), outlines.max(1)], axis=1), keep


def _moved(points: np.ndarray, op: Warp | Displace) -> tuple[np.ndarray, Size]:
    if isinstance(op, Warp):
        return _mapped(points, geometry.invert(op.backward)), op.size
    # The field is given at the destination, so the destination is found by iteration.
    moved = points
    for _ in range(24):
        moved = 0.5 * (moved + points - _field_at(op.offsets, moved))
    return moved, (op.offsets.shape[0], op.offsets.shape[1])


def _mapped(points: np.ndarray, forward: Matrix) -> np.ndarray:
    matrix = np.array(forward).reshape(-1, 3)
    mapped = points @ matrix[:, :2].T + matrix[:, 2]
    # A point past the horizon goes far away in its own direction, and is clipped there.
    return mapped if len(forward) == 6 else mapped[..., :2] / np.maximum(mapped[..., 2:], _TINY)


def _field_at(field: np.ndarray, points: np.ndarray) -> np.ndarray:
    last = np.array([field.shape[1] - 1, field.shape[0] - 1])
    at = np.clip(np.nan_to_num(points) - 0.5, 0, last)
    low = at.astype(int)
    high = np.minimum(low + 1, last)
    across, down = (at - low)[..., :1], (at - low)[..., 1:]
    upper, lower = (
        field[row, low[..., 0]] * (1 - across) + field[row, high[..., 0]] * across
        for row in (low[..., 1], high[..., 1])
    )
    return upper * (1 - down) + lower * down


def _subdivided(outlines: np.ndarray) -> np.ndarray:
    count, corners, _ = outlines.shape
    if corners >= 4 * _POINTS_PER_BENT_SIDE:
        return outlines
    along = np.linspace(0, 1, _POINTS_PER_BENT_SIDE, endpoint=False)[:, None]
    sides = np.roll(outlines, -1, axis=1) - outlines
    points = outlines[:, :, None] + along * sides[:, :, None]
    return points.reshape(count, corners * _POINTS_PER_BENT_SIDE, 2)


def _clipped(
    outlines: np.ndarray, size: Size, flat: np.ndarray, upright: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The outlines cut to the canvas, and which of them still show on it."""
    clamped = np.clip(outlines, 0, (size[1], size[0]))
    crossing = (np.abs(clamped - outlines) > _TINY).any((1, 2))
    if not crossing.any():
        return clamped, ~crossing
    touching = ((outlines.max(1) >= 0) & (outlines.min(1) <= (size[1], size[0]))).all(-1)
    if not upright:
        polygons = clamped.tolist()
        for row in np.flatnonzero(crossing):
            cut = _cut_polygon(outlines[row].tolist(), size)
            touching[row] = bool(cut)
            polygons[row] = cut or polygons[row][:1]
        most = max(map(len, polygons))
        clamped = np.array([points + points[-1:] * (most - len(points)) for points in polygons])
    has_area = (clamped.max(1) - clamped.min(1) > _TINY).all(-1)
    return clamped, ~crossing | (touching & (has_area | flat))


def _cut_polygon(points: list[list[float]], size: Size) -> list[list[float]]:
    """Sutherland-Hodgman clipping to the canvas."""
    for axis, limit, sign in ((0, 0, 1), (1, 0, 1), (0, size[1], -1), (1, size[0], -1)):
        kept = []
        for start, end in zip(points[-1:] + points[:-1], points, strict=True):
            start_depth, end_depth = sign * (start[axis] - limit), sign * (end[axis] - limit)
            if (start_depth < 0) != (end_depth < 0):
                share = start_depth / (start_depth - end_depth)
                kept.append([a + share * (b - a) for a, b in zip(start, end, strict=True)])
            if end_depth >= 0:
                kept.append(end)
        points = kept
    return points
