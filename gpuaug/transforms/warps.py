"""Builds the `Warp` for each elementary piece of geometry."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.plan import geometry
from gpuaug.plan.geometry import Matrix, Size
from gpuaug.plan.ops import Edge, Fill, Filter, Interpolation, Warp
from gpuaug.samples.tracks import Plan

Sampling = tuple[Interpolation, Filter | None]
Point = Sequence[float]


def resize(plan: Plan, size: Size, sampling: Sampling) -> None:
    height, width = plan.size
    if size != plan.size:
        backward = (width / size[1], 0.0, 0.0, 0.0, height / size[0], 0.0)
        plan.warp(Warp(backward, size, sampling[0], sampling[1]))


def pad(plan: Plan, sides: Sequence[int], fill: Fill, edge: Edge = "constant") -> None:
    left, top, right, bottom = sides
    size = (plan.size[0] + top + bottom, plan.size[1] + left + right)
    if min(size) < 1:
        raise BadSample(
            f"padding {tuple(sides)} leaves nothing of size {plan.size} (height, width). Remove "
            "less, or resize first.",
            plan.source,
        )
    plan.warp(Warp(geometry.translation(-left, -top), size, "exact", None, fill, edge))


def warp(
    plan: Plan, backward: Matrix, size: Size, sampling: Sampling, fill: Fill, edge: Edge
) -> None:
    """Any map from the output to the present canvas."""
    if geometry.moves_whole_pixels(backward):
        sampling = ("exact", None)
    plan.warp(Warp(backward, size, sampling[0], sampling[1], fill, edge))


def affine_backward(
    size: Size,
    *,
    angle: float = 0.0,
    translate: Point = (0.0, 0.0),
    scale: float = 1.0,
    shear: Point = (0.0, 0.0),
    center: Point | None = None,
) -> Matrix:
    """The output-to-input map of torchvision's `affine`, whose `angle` turns clockwise."""
    cos, sin = geometry.cos_sin(angle)
    a, b, d, e = cos / scale, sin / scale, -sin / scale, cos / scale
    if shear[0] or shear[1]:
        along_x, along_y = math.tan(math.radians(shear[0])), math.tan(math.radians(shear[1]))
        d, e = d + along_y * a, e + along_y * b
        a, b = a + along_x * d, b + along_x * e
    x, y = (size[1] / 2, size[0] / 2) if center is None else center
    moved_x, moved_y = x + translate[0], y + translate[1]
    return (a, b, x - a * moved_x - b * moved_y, d, e, y - d * moved_x - e * moved_y)


def expanded(backward: Matrix, size: Size) -> tuple[Matrix, Size]:
    """A rotation's map and size on a canvas that holds the whole image, as torchvision sizes it."""
    height, width = size
    a, b, _, d, e, _ = backward
    span_x, span_y = abs(a) * width + abs(d) * height, abs(b) * width + abs(e) * height
    if a and b:
        span_x, span_y = _whole_span(width / 2, span_x), _whole_span(height / 2, span_y)
    x, y = span_x / 2, span_y / 2
    matrix = (a, b, width / 2 - a * x - b * y, d, e, height / 2 - d * x - e * y)
    return matrix, (round(span_y), round(span_x))


def _whole_span(middle: float, span: float) -> int:
    return math.ceil(middle + span / 2 - 1e-4) - math.floor(middle - span / 2 + 1e-4)


def perspective_backward(starts: Sequence[Point], ends: Sequence[Point]) -> Matrix:
    """The map that takes each of four `ends` back to its start."""
    rows = []
    for (u, v), (x, y) in zip(starts, ends, strict=True):
        rows += [[x, y, 1, 0, 0, 0, -u * x, -u * y], [0, 0, 0, x, y, 1, -v * x, -v * y]]
    solution = np.linalg.solve(np.array(rows, dtype=float), np.ravel(starts))
    return facing_forward((*solution.tolist(), 1.0), np.mean(ends, axis=0).tolist())


def facing_forward(backward: Matrix, inside: Point) -> Matrix:
    """The same perspective map, scaled so that its divisor is 1 at a point of the picture."""
    divisor = backward[6] * inside[0] + backward[7] * inside[1] + backward[8]
    return tuple(value / divisor for value in backward)
