"""Builds the `Warp` for each elementary piece of geometry."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import ndarray

from gpuaug._errors import BadSample
from gpuaug.plan import geometry
from gpuaug.plan.ops import Edge, Fill, Filter, Interpolation, Warp
from gpuaug.plan.passes import NEAREST_BIAS
from gpuaug.samples.tracks import Plan

Sampling = tuple[Interpolation, Filter | None]


def for_each(plan: Plan, pair: Any) -> ndarray:
    """A pair of whole numbers for each row, from one for all."""
    return np.full((len(plan), 2), pair, int)


def resize(plan: Plan, sizes: Any, sampling: Sampling) -> None:
    sizes, before = for_each(plan, sizes), plan.sizes
    changes = np.logical_or(*(sizes != before).T)
    backward = geometry.scaling(len(plan), (before / sizes)[:, ::-1])
    plan.where(changes).add(Warp(backward[changes], sizes[changes], *sampling))


def resize_as_pillow(
    plan: Plan, sizes: ndarray, sampling: Sampling, boxes: ndarray | None = None
) -> None:
    """Of the fractional xyxy `boxes`, or the whole. Nearest sampling breaks ties Pillow's way."""
    extents, is_nearest = sizes[:, ::-1], sampling[0] == "nearest"
    if boxes is None and not is_nearest:
        return resize(plan, sizes, sampling)
    starts, stops = (0 * extents, plan.sizes[:, ::-1]) if boxes is None else np.hsplit(boxes, 2)
    steps = (stops - starts) / extents
    if is_nearest:
        starts = starts - 1.5 * NEAREST_BIAS * _ties_fall_short(starts, steps, extents)
    plan.add(Warp(geometry.scaling(len(plan), steps, starts), sizes, *sampling))


def _ties_fall_short(starts: ndarray, steps: ndarray, counts: ndarray) -> ndarray:
    """Pillow adds up its steps, so samples on a pixel's edge mostly stay before it, or pass it."""
    indices = np.arange(counts.max())[:, None, None]
    summed = np.where(indices, steps, starts + steps / 2).cumsum(0)
    is_tie = (abs(summed - np.rint(summed)) < 1e-9) & (indices < counts)
    return (np.where(summed < np.rint(summed), 1, -1) * is_tie).sum(0) > 0


def pad(plan: Plan, before: Any, after: Any, fill: Fill, edge: Edge = "constant") -> None:
    """`before` is the padding at the (left, top), and `after` at the (right, bottom)."""
    before, after = for_each(plan, before), for_each(plan, after)
    sizes = plan.sizes + (before + after)[:, ::-1]
    if (sizes < 1).any():
        raise BadSample(
            f"padding {(*before[0].tolist(), *after[0].tolist())} leaves nothing of size "
            f"{plan.size} (height, width). Remove less, or resize first.",
            plan.source,
        )
    plan.add(Warp(geometry.scaling(len(plan), shift=-before), sizes, "exact", None, fill, edge))


def warp(
    plan: Plan, backward: ndarray, sizes: ndarray, sampling: Sampling, fill: Fill, edge: Edge
) -> None:
    """Any maps from the outputs to the present canvases."""
    if (is_exact := geometry.moves_whole_pixels(backward)).any():
        plan.where(is_exact).add(
            Warp(backward[is_exact], sizes[is_exact], "exact", None, fill, edge)
        )
        plan, backward, sizes = plan.where(~is_exact), backward[~is_exact], sizes[~is_exact]
    plan.add(Warp(backward, sizes, *sampling, fill, edge))


def anywhere(plan: Plan, sizes: ndarray) -> ndarray:
    """Random corners for windows of `sizes` on the canvases."""
    down, across = (plan.sizes - sizes + 1).T
    top = plan.below(down)
    return geometry.pairs(plan.below(across), top)


def random_windows(
    plan: Plan, shares: Any, log_ratios: Any, largest: ndarray, is_tall: bool = False
) -> tuple[ndarray, ndarray, ndarray]:
    """torchvision's ten tries at a window with a share of the area, and a ratio of its sides.

    That is width to height, or the reverse if `is_tall`. A window of no size counts only then.
    Gives which rows have found one no larger than `largest`, with its size and its corner.
    """
    areas, sizes = plan.sizes.prod(1), np.zeros((len(plan), 2), int)
    found = np.zeros(len(plan), bool)
    for _ in range(10):
        trying = plan.where(rows := (~found).nonzero()[0])
        area, ratio = areas[rows] * trying.uniform(*shares), np.exp(trying.uniform(*log_ratios))
        drawn = np.rint(np.sqrt(geometry.pairs(area / ratio, area * ratio)))
        sizes[rows] = drawn = drawn[:, ::-1] if is_tall else drawn
        found[rows] = np.logical_and(*((drawn <= largest[rows]) & ((drawn > 0) | is_tall)).T)
        if found.all():
            break
    corners = np.zeros_like(sizes)
    corners[found] = anywhere(plan.where(found), sizes[found])
    return found, sizes, corners


def affine_backward(
    sizes: ndarray,
    *,
    angle: Any = 0.0,
    translate: Any = 0.0,
    scale: Any = 1.0,
    shear: tuple[Any, Any] | None = None,
    center: Any = None,
) -> ndarray:
    """The output-to-input maps of torchvision's `affine`, whose `angle` turns clockwise."""
    turn = np.array((np.cos(np.radians(angle)), np.sin(np.radians(angle))))
    # Exact at quarter turns, so that those move whole pixels.
    cos, sin = np.where(angle % 90 == 0, np.rint(turn), turn)
    a, b, d, e = cos / scale, sin / scale, -sin / scale, cos / scale
    if shear is not None:
        along_x, along_y = (np.tan(np.radians(degrees)) for degrees in shear)
        d, e = d + along_y * a, e + along_y * b
        a, b = a + along_x * d, b + along_x * e
    centres = sizes[:, ::-1] / 2 if center is None else np.broadcast_to(center, sizes.shape)
    return _taking(geometry.affine(len(sizes), a, b, 0, d, e), centres + translate, centres)


def _taking(linear: ndarray, points: ndarray, targets: ndarray) -> ndarray:
    """The linear maps, shifted so that they take `points` to `targets`."""
    linear[:, :2, 2] = targets - linear[:, :2, 0] * points[:, :1] - linear[:, :2, 1] * points[:, 1:]
    return linear


def expanded(backward: ndarray, sizes: ndarray) -> tuple[ndarray, ndarray]:
    """Rotations' maps and sizes on canvases that hold the whole image, as in torchvision."""
    middles = sizes[:, ::-1] / 2
    halves = (abs(backward[:, :2, :2]) * middles[:, :, None]).sum(1)
    # The centre of the turn decides only how the sides are rounded.
    shifted = geometry.applied(backward, middles)
    whole = np.ceil(shifted + halves - 1e-4) - np.floor(shifted - halves + 1e-4)
    spans = np.where(backward[:, 0, :2].all(1, keepdims=True), whole, 2 * halves)
    return _taking(backward.copy(), spans / 2, middles), np.rint(spans[:, ::-1]).astype(int)


def perspective_backward(starts: ndarray, ends: ndarray) -> ndarray:
    """The maps that take each of four (N, 4, 2) `ends` back to its start."""
    equations = np.zeros((len(ends), 4, 2, 8))
    for axis in (0, 1):
        equations[:, :, axis, 3 * axis : 3 * axis + 2] = ends
        equations[:, :, axis, 3 * axis + 2] = 1
        equations[:, :, axis, 6:] = -starts[:, :, axis, None] * ends
    solutions = np.linalg.solve(equations.reshape(-1, 8, 8), starts.reshape(-1, 8, 1))
    backward = np.column_stack([solutions[..., 0], np.ones(len(ends))]).reshape(-1, 3, 3)
    return geometry.facing_forward(backward, ends.mean(1))
