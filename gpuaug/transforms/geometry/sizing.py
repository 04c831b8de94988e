"""Transforms that resize or pad the whole image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from gpuaug.plan.geometry import pairs
from gpuaug.samples.tracks import Plan
from gpuaug.transforms import arguments
from gpuaug.transforms.arguments import BILINEAR, FillArgument, InterpolationMode
from gpuaug.transforms.base import Transform
from gpuaug.transforms.geometry import warps


def _with_short_side(sizes: ndarray, short: int | ndarray, max_size: int | None = None) -> ndarray:
    long = (short * sizes.max(1) / sizes.min(1)).astype(int)
    if max_size is not None:
        shorter = np.maximum(1, (max_size * short / long).astype(int))
        short, long = np.where(long > max_size, shorter, short), np.minimum(long, max_size)
    return _lying_like(sizes, short, long)


def _lying_like(sizes: ndarray, short: int | ndarray, long: int | ndarray) -> ndarray:
    is_tall = sizes[:, 1] <= sizes[:, 0]
    return pairs(np.where(is_tall, long, short), np.where(is_tall, short, long))


def _scaled(sizes: ndarray, factors: ndarray) -> ndarray:
    return np.maximum(1, (sizes * factors[:, None]).astype(int))


class Resize(Transform):
    """Resize to (height, width), or so that the shorter side is `size` and the longer at most
    `max_size`. None for one side, as in `(32, None)`, keeps the aspect ratio.
    """

    def __init__(
        self,
        size: int | Sequence[int | None] | None,
        interpolation: InterpolationMode | int = BILINEAR,
        max_size: int | None = None,
        antialias: bool | None = True,
    ) -> None:
        sides = list(size) if isinstance(size, Sequence) else [size]
        self.size = [s if s is None else arguments.positive_int("size", s) for s in sides]
        self.max_size = max_size and arguments.positive_int("max_size", max_size)
        if len(sides) not in (1, 2) or not (any(sides) or (max_size and len(sides) == 1)):
            raise ValueError(f"size must be a number or (height, width), not {size!r}.")
        if max_size is not None and (len(sides) == 2 or max_size <= (sides[0] or 0)):
            raise ValueError(f"max_size {max_size} goes with one smaller size, not {size!r}.")
        self._sampling = arguments.sampling(interpolation, antialias)

    def _extend(self, plan: Plan) -> None:
        warps.resize(plan, self._targets(plan.sizes), self._sampling)

    def _targets(self, sizes: ndarray) -> Any:
        if len(self.size) == 1:
            if self.size[0] is not None:
                return _with_short_side(sizes, self.size[0], self.max_size)
            assert self.max_size is not None
            short = np.maximum(1, (self.max_size * sizes.min(1) / sizes.max(1)).astype(int))
            return _lying_like(sizes, short, self.max_size)
        if None not in self.size:
            return self.size
        given = int(self.size[0] is None)
        return np.maximum(1, np.rint(self.size[given] * sizes / sizes[:, given, None]))


class RandomResize(Transform):
    """Resize so that the shorter side is drawn from [min_size, max_size)."""

    def __init__(
        self,
        min_size: int,
        max_size: int,
        interpolation: InterpolationMode | int = BILINEAR,
        antialias: bool | None = True,
    ) -> None:
        self.min_size = arguments.positive_int("min_size", min_size)
        self.max_size = arguments.positive_int("max_size", max_size)
        if max_size < min_size:
            raise ValueError(f"max_size {max_size} is less than min_size {min_size}.")
        self._sampling = arguments.sampling(interpolation, antialias)

    def _extend(self, plan: Plan) -> None:
        short = self.min_size + plan.below(self.max_size - self.min_size)
        warps.resize(plan, _with_short_side(plan.sizes, short), self._sampling)


class RandomShortestSize(Transform):
    """Resize so that the shorter side is one of `min_size`, and the longer at most `max_size`."""

    def __init__(
        self,
        min_size: Sequence[int] | int,
        max_size: int | None = None,
        interpolation: InterpolationMode | int = BILINEAR,
        antialias: bool | None = True,
    ) -> None:
        sides = list(min_size) if isinstance(min_size, Sequence) else [min_size]
        self.min_size = [arguments.positive_int("min_size", side) for side in sides or [0]]
        self.max_size = max_size and arguments.positive_int("max_size", max_size)
        self._sampling = arguments.sampling(interpolation, antialias)

    def _extend(self, plan: Plan) -> None:
        factor = np.take(self.min_size, plan.below(len(self.min_size))) / plan.sizes.min(1)
        if self.max_size:
            factor = np.minimum(factor, self.max_size / plan.sizes.max(1))
        warps.resize(plan, _scaled(plan.sizes, factor), self._sampling)


class ScaleJitter(Transform):
    """Resize to fit `target_size`, times a factor from `scale_range`.

    As in torchvision, the image's height is fitted to `target_size[1]` and its width to
    `target_size[0]`.
    """

    def __init__(
        self,
        target_size: tuple[int, int],
        scale_range: tuple[float, float] = (0.1, 2.0),
        interpolation: InterpolationMode | int = BILINEAR,
        antialias: bool | None = True,
    ) -> None:
        self.target_size = arguments.size(target_size, "target_size")
        self.scale_range = arguments.interval("scale_range", scale_range, above=0)
        self._sampling = arguments.sampling(interpolation, antialias)

    def _extend(self, plan: Plan) -> None:
        fit = (self.target_size[::-1] / plan.sizes).min(1)
        factor = fit * plan.uniform(*self.scale_range)
        warps.resize(plan, _scaled(plan.sizes, factor), self._sampling)


class Letterbox(Transform):
    """Resize to fit inside `size` with the aspect ratio kept, then centre on a canvas of `fill`."""

    def __init__(
        self,
        size: int | Sequence[int],
        fill: FillArgument = 0,
        interpolation: InterpolationMode | int = BILINEAR,
        antialias: bool | None = True,
    ) -> None:
        self.size, self._fill = arguments.size(size), arguments.fill(fill)
        self._sampling = arguments.sampling(interpolation, antialias)

    def _extend(self, plan: Plan) -> None:
        fits = (self.size / plan.sizes).min(1, keepdims=True)
        warps.resize(plan, np.maximum(1, np.rint(plan.sizes * fits)), self._sampling)
        spare = (self.size - plan.sizes)[:, ::-1]
        warps.pad(plan, spare // 2, spare - spare // 2, self._fill)


class Pad(Transform):
    """Pad all sides, (left and right, top and bottom), or (left, top, right, bottom)."""

    def __init__(
        self, padding: int | Sequence[int], fill: FillArgument = 0, padding_mode: str = "constant"
    ) -> None:
        self.padding, self._fill = arguments.padding(padding), arguments.fill(fill)
        self.padding_mode = arguments.edge(padding_mode)

    def _extend(self, plan: Plan) -> None:
        warps.pad(plan, self.padding[:2], self.padding[2:], self._fill, self.padding_mode)


class PadToSize(Transform):
    """Pad at the right and bottom, where the image is smaller than `size`."""

    def __init__(self, size: int | Sequence[int], fill: FillArgument = 0) -> None:
        self.size, self._fill = arguments.size(size), arguments.fill(fill)

    def _extend(self, plan: Plan) -> None:
        lacking = np.maximum(self.size - plan.sizes, 0)[:, ::-1]
        if (is_small := lacking.any(1)).any():
            warps.pad(plan.where(is_small), 0, lacking[is_small], self._fill)


class RandomZoomOut(Transform):
    """With probability `p`, place the image anywhere on a canvas `side_range` times its size."""

    def __init__(
        self, fill: FillArgument = 0, side_range: Sequence[float] = (1.0, 4.0), p: float = 0.5
    ) -> None:
        self._fill = arguments.fill(fill)
        self.side_range = arguments.interval("side_range", side_range)
        if self.side_range[0] < 1:
            raise ValueError(f"side_range must start at 1 or more, not {side_range!r}.")
        self.p = arguments.probability("p", p)

    def _extend(self, plan: Plan) -> None:
        plan = plan.sometimes(self.p)
        spare = (_scaled(plan.sizes, plan.uniform(*self.side_range)) - plan.sizes)[:, ::-1]
        before = pairs(plan.below(spare[:, 0]), plan.below(spare[:, 1]))
        warps.pad(plan, before, spare - before, self._fill)
