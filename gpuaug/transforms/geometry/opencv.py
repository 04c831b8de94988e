"""Resizes and warps with OpenCV's flags and conventions, for the libraries that are built on it.

Whole coordinates are pixel centres there, and nothing but INTER_AREA is antialiased.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy import ndarray

from gpuaug.plan import geometry
from gpuaug.plan.ops import Displace, Edge, Fill, Interpolation, Values, Warp
from gpuaug.plan.passes import NEAREST_BIAS
from gpuaug.plan.rows import objects
from gpuaug.samples.arrays.forms import form_of
from gpuaug.samples.tracks import Plan, Track
from gpuaug.transforms.geometry import warps

NEAREST, LINEAR, CUBIC, AREA, LANCZOS4, LINEAR_EXACT, NEAREST_EXACT = range(7)
SAMPLINGS: dict[int, Interpolation] = {
    NEAREST: "nearest", LINEAR: "bilinear", CUBIC: "bicubic", AREA: "bilinear",
    LANCZOS4: "bicubic", LINEAR_EXACT: "bilinear", NEAREST_EXACT: "nearest",
}  # fmt: skip
EDGES: dict[int, Edge] = {0: "constant", 1: "edge", 2: "symmetric", 3: "wrap", 4: "reflect"}
"""By `borderMode`."""


def has_labels(track: Track) -> bool:
    return bool(track.sources) and track.leaf._reading.mode == "labels"


def scalar(plan: Plan, value: Any) -> Values:
    """A fill as OpenCV reads it: channels that it has no number for get 0."""
    values = tuple(np.ravel(value).astype(float).tolist())
    images = [track for track in plan.tracks if track.leaf._kind == "image"]
    if not (any(values) and images):
        return (0.0,)
    channels = form_of(images[0]).channels
    return (*values, *(0.0,) * channels)[:channels]


def resize(plan: Plan, sizes: Any, interpolation: int, for_masks: int | None = None) -> None:
    """`cv2.resize` to (height, width). Masks take the flag `for_masks`, if there is one."""
    sizes = warps.for_each(plan, sizes)
    changes = (sizes != plan.sizes).any(1)
    plan, sizes = plan.where(changes), sizes[changes]
    before, after = plan.sizes[:, ::-1], sizes[:, ::-1]
    for part, track in each_track(plan):
        flag = for_masks if for_masks is not None and has_labels(track) else interpolation
        shift = _to_near_sides(before, after) if flag == NEAREST and track.sources else 0.0
        backward = geometry.scaling(len(plan), before / after, shift)
        part.add(Warp(backward, sizes, SAMPLINGS[flag], "area" if flag == AREA else None))


def _to_near_sides(before: ndarray, after: ndarray) -> ndarray:
    """The shift under which output pixel i takes floor(i * scale), as with INTER_NEAREST."""
    period = after // np.gcd(before, after)
    # Where that product should be whole, OpenCV's rounded scale may leave it just short.
    wholes = np.arange(1, (after // period).max(initial=1))[:, None, None] * period
    is_short = wholes * (1 / (after / before)) < wholes * before // after
    votes = (np.where(is_short, 1, -1) * (wholes < after)).sum(0)
    margin = np.where(votes > 0, -0.5, 0.5) / period
    return margin - NEAREST_BIAS * (abs(margin) <= NEAREST_BIAS) - 0.5 * before / after


def warp(
    plan: Plan, backward: ndarray, sizes: Any, interpolation: int, fill: Fill, border: int
) -> None:
    """`cv2.warpAffine` or `warpPerspective`, by (N, 3, 3) maps from outputs to inputs."""
    sizes, sampling = warps.for_each(plan, sizes), SAMPLINGS[interpolation]
    inward, outward = (geometry.scaling(1, shift=shift) for shift in (-0.5, 0.5))
    backward = geometry.facing_forward(outward @ backward @ inward, geometry.extent_of(sizes) / 2)
    backward = np.where(abs(backward - np.rint(backward)) < 1e-12, np.rint(backward), backward)
    for_nearest = unbiased(backward)
    for part, track in each_track(plan):
        own = for_nearest if has_labels(track) or sampling == "nearest" else backward
        warps.warp(part, own, sizes, (sampling, None), fill, EDGES[border])


def unbiased(backward: ndarray) -> ndarray:
    """The maps, shifted so that the bias of nearest sampling breaks ties and moves nothing else."""
    shifted = geometry.scaling(1, shift=NEAREST_BIAS / 256 - NEAREST_BIAS) @ backward
    return np.where(geometry.moves_whole_pixels(backward)[:, None, None], backward, shifted)


def remap(
    plan: Plan, maps: list[tuple[ndarray, ndarray]], interpolation: int, fill: Fill, border: int
) -> None:
    """`cv2.remap`, by each row's x and y of the input for each pixel of its canvas."""
    sampling, fields = SAMPLINGS[interpolation], dict[bool, ndarray]()
    for part, track in each_track(plan):
        picks = sampling == "nearest" or has_labels(track)
        if picks not in fields:
            fields[picks] = objects([_offsets(*pair, picks) for pair in maps])
        part.add(Displace(fields[picks], sampling, fill, EDGES[border]))


def _offsets(x: ndarray, y: ndarray, rounded: bool) -> ndarray:
    planes = np.array((x, y), np.float32)
    if rounded:
        np.rint(planes, out=planes)
    planes[0] -= np.arange(x.shape[1], dtype=np.float32)
    planes[1] -= np.arange(x.shape[0], dtype=np.float32)[:, None]
    return planes.transpose(1, 2, 0)


def each_track(plan: Plan) -> Iterator[tuple[Plan, Track]]:
    """Each track, with a plan that records on it alone."""
    for track in plan.tracks:
        part = copy.copy(plan)
        part.tracks = [track]
        yield part, track
