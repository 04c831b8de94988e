"""Transforms that resize or pad the whole image."""

from __future__ import annotations

from collections.abc import Sequence

from gpuaug.plan.draws import Draws
from gpuaug.plan.geometry import Size
from gpuaug.samples.tracks import Plan
from gpuaug.transforms import arguments, warps
from gpuaug.transforms.arguments import BILINEAR, FillArgument, InterpolationMode
from gpuaug.transforms.base import Transform


def _with_short_side(size: Size, short: int, max_size: int | None = None) -> Size:
    long = int(short * max(size) / min(size))
    if max_size is not None and long > max_size:
        short, long = max(1, int(max_size * short / long)), max_size
    return (long, short) if size[1] <= size[0] else (short, long)


def _scaled(size: Size, factor: float) -> Size:
    return max(1, int(size[0] * factor)), max(1, int(size[1] * factor))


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

    def _extend(self, plan: Plan, draws: Draws) -> None:
        warps.resize(plan, self._target(plan.size), self._sampling)

    def _target(self, size: Size) -> Size:
        if len(self.size) == 1:
            if self.size[0] is not None:
                return _with_short_side(size, self.size[0], self.max_size)
            assert self.max_size is not None
            short = max(1, int(self.max_size * min(size) / max(size)))
            return (self.max_size, short) if size[1] <= size[0] else (short, self.max_size)
        height, width = self.size
        if height is None:
            assert width is not None
            return max(1, round(width * size[0] / size[1])), width
        return height, width or max(1, round(height * size[1] / size[0]))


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

    def _extend(self, plan: Plan, draws: Draws) -> None:
        short = self.min_size + draws.below(self.max_size - self.min_size)
        warps.resize(plan, _with_short_side(plan.size, short), self._sampling)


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

    def _extend(self, plan: Plan, draws: Draws) -> None:
        factor = self.min_size[draws.below(len(self.min_size))] / min(plan.size)
        if self.max_size:
            factor = min(factor, self.max_size / max(plan.size))
        warps.resize(plan, _scaled(plan.size, factor), self._sampling)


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

    def _extend(self, plan: Plan, draws: Draws) -> None:
        fit = min(self.target_size[1] / plan.size[0], self.target_size[0] / plan.size[1])
        factor = fit * draws.uniform(*self.scale_range)
        warps.resize(plan, _scaled(plan.size, factor), self._sampling)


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

    def _extend(self, plan: Plan, draws: Draws) -> None:
        fit = min(self.size[0] / plan.size[0], self.size[1] / plan.size[1])
        height, width = (max(1, round(side * fit)) for side in plan.size)
        warps.resize(plan, (height, width), self._sampling)
        down, across = self.size[0] - height, self.size[1] - width
        sides = (across // 2, down // 2, across - across // 2, down - down // 2)
        warps.pad(plan, sides, self._fill)


class Pad(Transform):
    """Pad all sides, (left and right, top and bottom), or (left, top, right, bottom)."""

    def __init__(
        self, padding: int | Sequence[int], fill: FillArgument = 0, padding_mode: str = "constant"
    ) -> None:
        self.padding, self._fill = arguments.padding(padding), arguments.fill(fill)
        self.padding_mode = arguments.edge(padding_mode)

    def _extend(self, plan: Plan, draws: Draws) -> None:
        warps.pad(plan, self.padding, self._fill, self.padding_mode)


class RandomZoomOut(Transform):
    """With probability `p`, place the image anywhere on a canvas `side_range` times its size."""

    def __init__(
        self, fill: FillArgument = 0, side_range: Sequence[float] = (1.0, 4.0), p: float = 0.5
    ) -> None:
        self._fill, self.side_range = (
            arguments.fill(fill),
            arguments.interval("side_range", side_range),
        )
        if self.side_range[0] < 1:
            raise ValueError(f"side_range must start at 1 or more, not {side_range!r}.")
        self.p = arguments.probability("p", p)

    def _extend(self, plan: Plan, draws: Draws) -> None:
        if draws.random() >= self.p:
            return
        factor = draws.uniform(*self.side_range)
        down, across = (int(side * factor) - side for side in plan.size)
        left, top = draws.below(across), draws.below(down)
        warps.pad(plan, (left, top, across - left, down - top), self._fill)
