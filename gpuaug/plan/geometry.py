"""Maps of the plane, as (N, 3, 3) matrices with one for each row of a table.

Points are (x, y), and pixel i covers [i, i + 1). A size is (height, width) in whole numbers, and
an extent is the same as the point (width, height). A rectangle is its least and greatest point.
"""

from __future__ import annotations

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

Size = tuple[int, int]

FAR = 1e9
"""Stands for a side that is not there."""

HORIZON = 1e-9
"""Under perspective, a point whose divisor is no more than this lies outside every border."""

OUTWARD = np.array([[-1.0], [1.0]])
"""Times a margin, what grows a rectangle."""

_IDENTITY = np.eye(3)[None]
_CORNERS = np.array([[-1.0, -1.0, 1.0, 1.0], [-1.0, 1.0, -1.0, 1.0]])


def identity(count: int) -> ndarray:
    return _IDENTITY.repeat(count, 0)


def affine(count: int, *entries: ArrayLike) -> ndarray:
    """From their first entries, row by row. Each is for all the matrices, or for each."""
    matrices = identity(count)
    flat = matrices.reshape(count, 9)
    for at, entry in enumerate(entries):
        flat[:, at] = entry
    return matrices


def scaling(count: int, scale: ArrayLike = 1.0, shift: ArrayLike = 0.0) -> ndarray:
    """The maps of p to `scale * p + shift`."""
    matrices = identity(count)
    flat = matrices.reshape(count, 9)
    flat[:, 0:5:4], flat[:, 2:6:3] = scale, shift
    return matrices


def pairs(first: ArrayLike, second: ArrayLike) -> ndarray:
    return np.array((first, second)).T


def extent_of(sizes: ndarray) -> ndarray:
    return sizes[:, ::-1].astype(float)


def is_tilted(matrices: ndarray) -> ndarray:
    """Which are perspective maps."""
    return np.logical_or(matrices[..., 2, 0], matrices[..., 2, 1])


def _any_tilted(matrices: ndarray) -> bool:
    return bool(np.count_nonzero(matrices[:, 2, :2]))


def applied(matrices: ndarray, points: ndarray) -> ndarray:
    moved = (matrices[:, :, :2] @ points[..., None])[..., 0] + matrices[:, :, 2]
    return moved[:, :2] / moved[:, 2:]


def reach(matrices: ndarray, extents: ndarray, inset: float = 0.0) -> ndarray:
    """The rectangles around canvases once mapped. An `inset` of 0.5 bounds their pixel centres."""
    linear, half = matrices[:, :2, :2], 0.5 * extents[:, :, None]
    centre = linear @ half + matrices[:, :2, 2:]
    rects = (centre + abs(linear) @ (half - inset) * OUTWARD.T).transpose(0, 2, 1)
    if _any_tilted(matrices):
        at = is_tilted(matrices)
        tilted = matrices[at]
        corners = tilted[:, :, :2] @ (half[at] + (half[at] - inset) * _CORNERS) + tilted[:, :, 2:]
        points = corners[:, :2] / np.maximum(corners[:, 2:], HORIZON)
        sees_horizon = (corners[:, 2] <= HORIZON).any(1)[:, None, None]
        bounds = np.stack([points.min(2), points.max(2)], 1)
        rects[at] = np.where(sees_horizon, FAR * OUTWARD, bounds)
    return rects


def linear_part(matrices: ndarray, extents: ndarray) -> ndarray:
    """The (N, 2, 2) Jacobians; under perspective, at each canvas's centre."""
    if not _any_tilted(matrices):
        return matrices[:, :2, :2]
    tilt, centres = matrices[:, 2:, :2], extents / 2
    divisor = tilt @ centres[..., None] + matrices[:, 2:, 2:]
    return (matrices[:, :2, :2] - applied(matrices, centres)[..., None] * tilt) / divisor


def determinant(linear: ndarray) -> ndarray:
    return linear[:, 0, 0] * linear[:, 1, 1] - linear[:, 0, 1] * linear[:, 1, 0]


def magnification(backward: ndarray, extents: ndarray) -> ndarray:
    """Output pixels per input pixel along the input's x and y, for output-to-input maps."""
    linear = linear_part(backward, extents)
    return np.hypot(linear[:, ::-1, 0], linear[:, ::-1, 1]) / abs(determinant(linear))[:, None]


def is_axis_aligned(matrices: ndarray) -> ndarray:
    """Which only crop, scale, flip and make quarter turns."""
    m = matrices
    slants = np.logical_or(m[:, 0, 1], m[:, 1, 0]) & np.logical_or(m[:, 0, 0], m[:, 1, 1])
    return ~(slants | is_tilted(m))


def moves_whole_pixels(matrices: ndarray) -> ndarray:
    is_whole = (matrices == np.rint(matrices)).all((1, 2))
    if not is_whole.any():
        return is_whole
    has_unit_steps = (abs(matrices[:, :2, :2]).sum(2) == 1).all(1)
    return is_whole & has_unit_steps & is_axis_aligned(matrices)


def facing_forward(backward: ndarray, inside: ndarray) -> ndarray:
    """The same perspective maps, scaled so that their divisors are 1 at points of the picture."""
    return backward / (backward[:, 2:, :2] @ inside[..., None] + backward[:, 2:, 2:])


BITS = 32
"""Devices count coordinates as int64, in 2**-32 of a pixel. float32 would pick other pixels of a
wide image than the CPU does, MPS has no float64, and most cards run that slowly."""
_LARGEST = 2.0**29


def fixed(values: np.ndarray) -> np.ndarray:
    """Whole numbers that are still float64, since an upload converts them."""
    return np.rint(values.clip(-_LARGEST, _LARGEST) * 2.0**BITS)
