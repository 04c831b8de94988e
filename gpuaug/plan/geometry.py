"""Matrices as plain tuples, which are many times quicker than arrays at this size.

This runs for every sample, so it keeps to floats and spares calls, even to `abs`.

Points are (x, y), sizes are (height, width), and pixel i covers [i, i + 1).
"""

from __future__ import annotations

import math

Matrix = tuple[float, ...]
"""Row by row: six numbers for an affine map, nine for a perspective one."""

Size = tuple[int, int]

Rect = tuple[float, float, float, float]
"""Left, top, right, bottom."""

IDENTITY: Matrix = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)


def translation(x: float, y: float) -> Matrix:
    return (1.0, 0.0, float(x), 0.0, 1.0, float(y))


def cos_sin(degrees: float) -> tuple[float, float]:
    """Exact at quarter turns, so that those move whole pixels."""
    if degrees % 90 == 0:
        return ((1.0, 0.0), (0.0, 1.0), (-1.0, 0.0), (0.0, -1.0))[int(degrees // 90) % 4]
    radians = math.radians(degrees)
    return math.cos(radians), math.sin(radians)


def projective(matrix: Matrix) -> Matrix:
    """The same map as nine numbers."""
    return matrix if len(matrix) == 9 else (*matrix, 0.0, 0.0, 1.0)


def compose(outer: Matrix, inner: Matrix) -> Matrix:
    """The map that applies `inner`, then `outer`."""
    if len(outer) + len(inner) > 12:
        left, right = projective(outer), projective(inner)
        return tuple(
            left[row] * right[col] + left[row + 1] * right[col + 3] + left[row + 2] * right[col + 6]
            for row in (0, 3, 6)
            for col in (0, 1, 2)
        )
    a, b, c, d, e, f = outer
    g, h, i, j, k, m = inner
    return (
        a * g + b * j, a * h + b * k, a * i + b * m + c,
        d * g + e * j, d * h + e * k, d * i + e * m + f,
    )  # fmt: skip


def invert(matrix: Matrix) -> Matrix:
    """Raises ZeroDivisionError for a map that flattens the plane."""
    a, b, c, d, e, f, g, h, i = projective(matrix)
    adjugate = (
        e * i - f * h, c * h - b * i, b * f - c * e,
        f * g - d * i, a * i - c * g, c * d - a * f,
        d * h - e * g, b * g - a * h, a * e - b * d,
    )  # fmt: skip
    determinant = a * adjugate[0] + b * adjugate[3] + c * adjugate[6]
    return tuple(value / determinant for value in adjugate[: len(matrix)])


def apply(matrix: Matrix, x: float, y: float) -> tuple[float, float]:
    a, b, c, d, e, f, g, h, i = projective(matrix)
    w = g * x + h * y + i
    return (a * x + b * y + c) / w, (d * x + e * y + f) / w


def reach(matrix: Matrix, size: Size, inset: float = 0.0) -> Rect:
    """The bounds of a canvas once mapped. An `inset` of 0.5 bounds its pixel centres."""
    height, width = size
    if len(matrix) == 9:
        corners = [(x, y) for x in (inset, width - inset) for y in (inset, height - inset)]
        if min(matrix[6] * x + matrix[7] * y + matrix[8] for x, y in corners) <= 1e-9:
            return (-1e9, -1e9, 1e9, 1e9)  # The horizon is in view.
        xs, ys = zip(*(apply(matrix, x, y) for x, y in corners), strict=True)
        return min(xs), min(ys), max(xs), max(ys)
    a, b, c, d, e, f = matrix
    half_x, half_y = width / 2, height / 2
    x, y = a * half_x + b * half_y + c, d * half_x + e * half_y + f
    half_x -= inset
    half_y -= inset
    span_x = (a if a > 0.0 else -a) * half_x + (b if b > 0.0 else -b) * half_y
    span_y = (d if d > 0.0 else -d) * half_x + (e if e > 0.0 else -e) * half_y
    return x - span_x, y - span_y, x + span_x, y + span_y


def linear_part(matrix: Matrix, size: Size) -> tuple[float, float, float, float]:
    """The map's Jacobian, row by row; under perspective, at the canvas's centre."""
    if len(matrix) == 6:
        return matrix[0], matrix[1], matrix[3], matrix[4]
    a, b, _, d, e, _, g, h, i = matrix
    w = g * size[1] / 2 + h * size[0] / 2 + i
    x, y = apply(matrix, size[1] / 2, size[0] / 2)
    return (a - g * x) / w, (b - h * x) / w, (d - g * y) / w, (e - h * y) / w


def magnification(backward: Matrix, size: Size) -> tuple[float, float]:
    """Output pixels per input pixel along the input's x and y, for an output-to-input map."""
    if len(backward) == 6:
        a, b, _, d, e, _ = backward
    else:
        a, b, d, e = linear_part(backward, size)
    area = abs(a * e - b * d)
    return math.hypot(e, d) / area, math.hypot(a, b) / area


def is_axis_aligned(matrix: Matrix) -> bool:
    """Whether the map only crops, scales, flips and makes quarter turns."""
    return len(matrix) == 6 and not ((matrix[1] or matrix[3]) and (matrix[0] or matrix[4]))


def is_rigid(matrix: Matrix) -> bool:
    """Whether the map only turns and shifts."""
    a, b, _, d, e = matrix[:5]
    return len(matrix) == 6 and a == e and b == -d and 0.9999999 < a * a + b * b < 1.0000001


def moves_whole_pixels(matrix: Matrix) -> bool:
    if matrix[0] % 1.0 or not is_axis_aligned(matrix):
        return False
    a, b, c, d, e, f = matrix
    return abs(a + b) == 1 == abs(d + e) and c % 1 == 0 == f % 1
