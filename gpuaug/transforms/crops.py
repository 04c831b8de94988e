"""Transforms that keep a part of the image."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuaug._errors import BadSample, Misuse
from gpuaug.plan.draws import Draws
from gpuaug.plan.geometry import Size
from gpuaug.plan.ops import DropOffCentreBoxes, DropSmallBoxes, Fill, crop
from gpuaug.samples.tracks import Plan
from gpuaug.transforms import arguments, warps
from gpuaug.transforms.arguments import BILINEAR, FillArgument, InterpolationMode
from gpuaug.transforms.base import Transform


class CenterCrop(Transform):
    """Keep the centre. As in torchvision, an image smaller than `size` is padded first."""

    def __init__(self, size: int | Sequence[int]) -> None:
        self.size = arguments.size(size)

    def _extend(self, plan: Plan, draws: Draws) -> None:
        down, across = self.size[0] - plan.size[0], self.size[1] - plan.size[1]
        if down > 0 or across > 0:
            down, across = max(down, 0), max(across, 0)
            warps.pad(plan, (across // 2, down // 2, (across + 1) // 2, (down + 1) // 2), Fill())
        height, width = plan.size
        top, left = round((height - self.size[0]) / 2), round((width - self.size[1]) / 2)
        plan.warp(crop(top, left, self.size))


class RandomCrop(Transform):
    """Keep a window of `size` at a random place, after `padding` if any is given."""

    def __init__(
        self,
        size: int | Sequence[int],
        padding: int | Sequence[int] | None = None,
        pad_if_needed: bool = False,
        fill: FillArgument = 0,
        padding_mode: str = "constant",
    ) -> None:
        self.size = arguments.size(size)
        self.padding = arguments.padding(0 if padding is None else padding)
        self.pad_if_needed, self._fill = pad_if_needed, arguments.fill(fill)
        self.padding_mode = arguments.edge(padding_mode)

    def _extend(self, plan: Plan, draws: Draws) -> None:
        left, top, right, bottom = self.padding
        down = max(0, self.size[0] - plan.size[0] - top - bottom)
        across = max(0, self.size[1] - plan.size[1] - left - right)
        if (down or across) and not self.pad_if_needed:
            raise BadSample(
                f"RandomCrop's size {self.size} is larger than the image, which is {plan.size} "
                "(height, width) at that step. Pass pad_if_needed=True, or resize first.",
                plan.source,
            )
        sides = (left + across, top + down, right + across, bottom + down)
        if any(sides):
            warps.pad(plan, sides, self._fill, self.padding_mode)
        top = draws.below(plan.size[0] - self.size[0] + 1)
        plan.warp(crop(top, draws.below(plan.size[1] - self.size[1] + 1), self.size))


class RandomResizedCrop(Transform):
    """Crop a share `scale` of the area with a width-to-height `ratio`, and resize it to `size`."""

    def __init__(
        self,
        size: int | Sequence[int],
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        interpolation: InterpolationMode | int = BILINEAR,
        antialias: bool | None = True,
    ) -> None:
        self.size, self.scale = arguments.size(size), arguments.interval("scale", scale)
        self.ratio = arguments.interval("ratio", ratio, above=0)
        if self.scale[0] < 0:
            raise ValueError(f"scale must not be negative, but is {scale!r}.")
        self._log_ratio = math.log(self.ratio[0]), math.log(self.ratio[1])
        self._sampling = arguments.sampling(interpolation, antialias)

    def _extend(self, plan: Plan, draws: Draws) -> None:
        (height, width), (least, most), (narrowest, widest) = plan.size, self.scale, self._log_ratio
        for _ in range(10):
            area = height * width * draws.uniform(least, most)
            ratio = math.exp(draws.uniform(narrowest, widest))
            tall, wide = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < wide <= width and 0 < tall <= height:
                top, left = draws.below(height - tall + 1), draws.below(width - wide + 1)
                break
        else:
            tall, wide = self._largest_fit(plan.size)
            top, left = (height - tall) // 2, (width - wide) // 2
        plan.warp(crop(top, left, (tall, wide)))
        warps.resize(plan, self.size, self._sampling)

    def _largest_fit(self, size: Size) -> Size:
        height, width = size
        if width / height < self.ratio[0]:
            return max(1, round(width / self.ratio[0])), width
        return height, max(1, min(width, round(height * self.ratio[1])))


class RandomIoUCrop(Transform):
    """SSD's crop, which overlaps some box by a drawn amount. The sample must have `Boxes`.

    Boxes whose centres fall outside the crop are dropped. A sample with no box is left whole.
    """

    _MOST_ROUNDS = 100

    def __init__(
        self,
        min_scale: float = 0.3,
        max_scale: float = 1.0,
        min_aspect_ratio: float = 0.5,
        max_aspect_ratio: float = 2.0,
        sampler_options: Sequence[float] | None = None,
        trials: int = 40,
    ) -> None:
        self.scale = arguments.interval("(min_scale, max_scale)", (min_scale, max_scale), above=0)
        if max_scale > 1:
            raise ValueError(f"max_scale must be at most 1, not {max_scale!r}.")
        self.aspect_ratio = arguments.interval("aspect ratio", (min_aspect_ratio, max_aspect_ratio))
        usual = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0)
        self.options = arguments.numbers("sampler_options", sampler_options or usual)
        self.trials = arguments.positive_int("trials", trials)

    def _extend(self, plan: Plan, draws: Draws) -> None:
        boxes = plan.boxes()
        if boxes is None:
            raise Misuse("RandomIoUCrop needs boxes. Return gpuaug.Boxes(...) beside the image.")
        generator = draws.numpy()
        for _ in range(self._MOST_ROUNDS if len(boxes) else 0):
            least_overlap = self.options[draws.below(len(self.options))]
            if least_overlap >= 1:
                return
            windows = self._windows(plan.size, generator)
            fitting = np.flatnonzero(_best_overlap(windows, boxes) >= least_overlap)
            if len(fitting):
                left, top, right, bottom = windows[fitting[0]].tolist()
                plan.ops.append(DropOffCentreBoxes((left, top, right, bottom)))
                plan.warp(crop(top, left, (bottom - top, right - left)))
                return

    def _windows(self, size: Size, generator: np.random.Generator) -> np.ndarray:
        """The xyxy windows of one round of trials whose aspect ratio is allowed."""
        canvas = np.array(size[::-1])
        sides = (canvas * generator.uniform(*self.scale, (self.trials, 2))).astype(int)
        sides = sides[(sides > 0).all(1)]
        ratio = sides[:, 0] / sides[:, 1]
        sides = sides[(self.aspect_ratio[0] <= ratio) & (ratio <= self.aspect_ratio[1])]
        corners = ((canvas - sides) * generator.random(sides.shape)).astype(int)
        return np.concatenate([corners, corners + sides], axis=1)


def _best_overlap(windows: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Each window's greatest IoU with a box centred in it, or -1 if there is none."""
    low, high = windows[:, None, :2], windows[:, None, 2:]
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    centred = ((low < centres) & (centres < high)).all(-1)
    shared = (np.minimum(high, boxes[:, 2:]) - np.maximum(low, boxes[:, :2])).clip(0).prod(-1)
    union = (high - low).prod(-1) + (boxes[:, 2:] - boxes[:, :2]).prod(-1) - shared
    return np.where(centred, shared / union, -1).max(-1)


class SanitizeBoundingBoxes(Transform):
    """Drop boxes with a side under `min_size` or an area under `min_area`, with their fields.

    The rows that go with a box are named by `Boxes(fields=...)`, not by `labels_getter`.
    """

    def __init__(
        self, min_size: float = 1.0, min_area: float = 1.0, labels_getter: Any = "default"
    ) -> None:
        if labels_getter not in ("default", "labels", None):
            raise ValueError(
                "labels_getter is not supported. Leave it out, and name the entries that have a "
                "row for each box in gpuaug.Boxes(fields=(...))."
            )
        if min_size < 0 or min_area < 0:
            raise ValueError(f"min_size {min_size} and min_area {min_area} must not be negative.")
        self.min_size, self.min_area = min_size, min_area

    def _extend(self, plan: Plan, draws: Draws) -> None:
        plan.ops.append(DropSmallBoxes(self.min_size, self.min_area))
