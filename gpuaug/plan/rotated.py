"""Moves rotated boxes through a table's operations, with torchvision's results at each step.

N boxes are a (4, N) array of complex corners x + iy, whose first side is the width.
"""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from gpuaug.plan import geometry, points
from gpuaug.plan.ops import ClipBoxes, Displace, DropOffCentreBoxes, DropSmallBoxes, Ops, Warp
from gpuaug.plan.points import TINY

_UNIT_SQUARE = np.array([0, 1, 1 + 1j, 1j])[:, None]


def corners_of(boxes: ndarray, centred: bool) -> ndarray:
    """The (N, 8) corners of rows of (x, y, width, height, degrees anticlockwise)."""
    x, y, width, height, degrees = boxes.T
    square = _UNIT_SQUARE - centred * (0.5 + 0.5j)
    along = np.exp(-1j * np.radians(degrees))
    return _rows(x + 1j * y + along * (square.real * width + 1j * square.imag * height))


def with_angles(boxes: ndarray, centred: bool) -> ndarray:
    """The inverse of `corners_of`."""
    corners = _corners(boxes)
    corners = np.where(points.areas(_planes(corners)) < -TINY, corners[::-1], corners)
    point = (corners[0] + corners[2]) / 2 if centred else corners[0]
    sides, degrees = abs(np.diff(corners[:3], axis=0)), np.angle(_along(corners).conj(), deg=True)
    return np.column_stack([point.real, point.imag, *sides, degrees + 0.0])


def move_rotated_boxes(
    boxes: ndarray, owners: ndarray, sizes: ndarray, ops: Ops, clips: bool = True
) -> tuple[ndarray, ndarray]:
    """The (N, 8) boxes moved, and which of them are to be kept."""
    corners, keep = _corners(boxes), np.ones(len(boxes), bool)
    if clips:
        corners, keep = _trimmed(corners, geometry.extent_of(sizes).T.take(owners, 1))
    for rows, op, takes, canvas in points.steps(ops, owners, sizes):
        if type(op) is DropSmallBoxes:
            sides, planes = abs(np.diff(corners[:3], axis=0)) + TINY, _planes(corners)
            is_inside = ((planes >= -TINY) & (planes <= canvas[:, None] + TINY)).all((0, 1))
            keep &= (is_inside & op.spares(sides)) | ~takes
        elif type(op) is DropOffCentreBoxes:
            keep &= op.spares(_planes(corners).mean(1), rows.searchsorted(owners)) | ~takes
        elif type(op) is Warp or type(op) is Displace:
            x, y = points.stepped(_planes(corners), owners, rows, op, len(sizes))
            # A mirror image is renumbered, so that its corners go round as they did before.
            is_mirrored = points.areas(np.array([x, y])) * points.areas(_planes(corners)) < 0
            corners = np.where(is_mirrored, (x + 1j * y)[[1, 0, 3, 2]], x + 1j * y)
            if op.interpolation != "exact":
                corners = np.where(takes, _squared(corners), corners)
        if type(op) is ClipBoxes or (clips and isinstance(op, Warp | Displace)):
            trimmed, visible = _trimmed(corners, canvas)
            corners = np.where(takes, trimmed, corners)
            keep &= visible | ~takes
    return _rows(corners), keep


def _squared(corners: ndarray) -> ndarray:
    """For each parallelogram, the rectangle with its centre and the line of its longer side."""
    width, height = corners[1] - corners[0], corners[3] - corners[0]
    opening = np.angle(height) - np.angle(width)
    # The longer side gains the other's overhang. As in torchvision, it loses that where an obtuse
    # corner spans the angle of 180 degrees.
    overhang, upright = np.cos(opening) * np.where(opening > np.pi / 2, -1, 1), np.sin(opening)
    is_tall = abs(height) > abs(width)
    along = np.exp(1j * np.where(is_tall, np.angle(height) - np.pi / 2, np.angle(width)))
    short, long = np.sort(abs(np.array([width, height])), 0)
    sides = long + short * overhang, short * upright
    across, down = np.where(is_tall, sides[::-1], sides)
    square = _UNIT_SQUARE - (0.5 + 0.5j)
    return (corners[0] + corners[2]) / 2 + along * (square.real * across + 1j * square.imag * down)


def _trimmed(corners: ndarray, canvas: ndarray) -> tuple[ndarray, ndarray]:
    """The least boxes, at the same angles, that hold what is on the canvas; and which show."""
    planes = _planes(corners)
    crossing = ((planes < -TINY) | (planes > canvas[:, None] + TINY)).any((0, 1))
    is_flat = abs(points.areas(planes)) < TINY
    (x, y), visible = points.clipped(planes, canvas, is_flat, np.zeros_like(is_flat))
    along = _along(corners)
    turned = (x + 1j * y) / along
    square = np.where(points.areas(planes) < 0, _UNIT_SQUARE[::-1], _UNIT_SQUARE)
    across = turned.real.min(0) + square.real * np.ptp(turned.real, 0)
    down = turned.imag.min(0) + square.imag * np.ptp(turned.imag, 0)
    return np.where(crossing, along * (across + 1j * down), corners), visible


def _along(corners: ndarray) -> ndarray:
    """The direction of each width, which for a box with none is square to its height."""
    width, height = corners[1] - corners[0], corners[3] - corners[0]
    return np.exp(1j * np.angle(np.where(abs(width) > TINY, width, -1j * height)))


def _corners(boxes: ndarray) -> ndarray:
    return (boxes[:, ::2] + 1j * boxes[:, 1::2]).T


def _planes(corners: ndarray) -> ndarray:
    return np.array([corners.real, corners.imag])


def _rows(corners: ndarray) -> ndarray:
    return _planes(corners).T.reshape(-1, 8)
