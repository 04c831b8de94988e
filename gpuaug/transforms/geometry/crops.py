"""Transforms that keep a part of the image."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuaug._errors import BadSample, Misuse
from gpuaug.plan.geometry import Size, pairs
from gpuaug.plan.ops import DropOffCentreBoxes, DropSmallBoxes, Fill, crop
from gpuaug.samples.annotations import Boxes, MovedBoxes
from gpuaug.samples.tracks import Plan
from gpuaug.transforms import arguments
from gpuaug.transforms.arguments import BILINEAR, FillArgument, InterpolationMode
from gpuaug.transforms.base import Transform
from gpuaug.transforms.geometry import warps
from gpuaug.transforms.geometry.masks import reduced_masks

_UNLABELLED = 255
# A grid this fine finds a share to about one part in a hundred.
_SHARE_SIDE = 96


class CenterCrop(Transform):
    """Keep the centre. As in torchvision, an image smaller than `size` is padded first."""

    def __init__(self, size: int | Sequence[int]) -> None:
        self.size = arguments.size(size)

    def _extend(self, plan: Plan) -> None:
        lacking = np.maximum(self.size - plan.sizes, 0)[:, ::-1]
        if (is_small := lacking.any(1)).any():
            lacking = lacking[is_small]
            warps.pad(plan.where(is_small), lacking // 2, (lacking + 1) // 2, Fill())
        corners = np.rint((plan.sizes - self.size) / 2)[:, ::-1]
        plan.add(crop(corners, warps.for_each(plan, self.size)))


class RandomCrop(Transform):
    """Keep a window of `size` at a random place, after `padding` if any is given.

    The place is drawn again, up to ten times, while one class of the sample's first `Mask` covers
    more than `max_class_share` of the window's labelled pixels, which are all but id 255.
    """

    _MOST_REDRAWS = 10

    def __init__(
        self,
        size: int | Sequence[int],
        padding: int | Sequence[int] | None = None,
        pad_if_needed: bool = False,
        fill: FillArgument = 0,
        padding_mode: str = "constant",
        *,
        max_class_share: float | None = None,
    ) -> None:
        self.size = arguments.size(size)
        self.padding = arguments.padding(0 if padding is None else padding)
        self.pad_if_needed, self._fill = pad_if_needed, arguments.fill(fill)
        self.padding_mode = arguments.edge(padding_mode)
        if max_class_share is not None and not 0 < max_class_share <= 1:
            raise ValueError(f"max_class_share must be in (0, 1] or None, not {max_class_share!r}.")
        self.max_class_share, self._is_costly = max_class_share, max_class_share is not None

    def _extend(self, plan: Plan) -> None:
        before, after = np.array(self.padding).reshape(2, 2)
        lacking = np.maximum((self.size - plan.sizes)[:, ::-1] - before - after, 0)
        if not self.pad_if_needed and lacking.any():
            raise BadSample(
                f"RandomCrop's size {self.size} is larger than the image, which is {plan.size} "
                "(height, width) at that step. Pass pad_if_needed=True, or put PadToSize or a "
                "resize before it.",
                plan.source,
            )
        before, after = before + lacking, after + lacking
        if (pads := np.logical_or(before, after).any(1)).any():
            warps.pad(plan.where(pads), before[pads], after[pads], self._fill, self.padding_mode)
        sizes = warps.for_each(plan, self.size)
        corners = warps.anywhere(plan, sizes)
        if self.max_class_share is not None:
            self._redraw(plan, corners, sizes, self.max_class_share)
        plan.add(crop(corners, sizes))

    def _redraw(self, plan: Plan, corners: np.ndarray, sizes: np.ndarray, most: float) -> None:
        rows = np.arange(len(plan))
        for _ in range(self._MOST_REDRAWS):
            masks = reduced_masks(plan.where(rows), _SHARE_SIDE, crop(corners[rows], sizes[rows]))
            if masks is None:
                raise Misuse(
                    "RandomCrop's max_class_share needs class ids. Give it a gpuaug.Mask together "
                    "with the image."
                )
            can_move = (plan.sizes > sizes)[rows].any(1)
            rows = rows[can_move & (np.array(list(map(_largest_share, masks))) > most)]
            if not len(rows):
                break
            corners[rows] = warps.anywhere(plan.where(rows), sizes[rows])


def _largest_share(mask: np.ndarray) -> float:
    """Of the labelled pixels, or 1 if there are none. Several channels have a class each."""
    is_labelled = mask != _UNLABELLED
    if mask.ndim == 3 and len(mask) > 1:
        is_labelled &= mask != 0
        counts, total = is_labelled.sum((1, 2)), is_labelled.any(0).sum()
    else:
        counts, total = np.unique(mask[is_labelled], return_counts=True)[1], is_labelled.sum()
    return counts.max() / total if total else 1.0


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

    def _extend(self, plan: Plan) -> None:
        canvases = plan.sizes
        found, sizes, corners = warps.random_windows(plan, self.scale, self._log_ratio, canvases)
        if not found.all():
            sizes[~found] = self._largest_fits(canvases[~found])
            corners[~found] = (canvases - sizes)[~found, ::-1] // 2
        plan.add(crop(corners, sizes))
        warps.resize(plan, self.size, self._sampling)

    def _largest_fits(self, canvases: np.ndarray) -> np.ndarray:
        (heights, widths), (narrowest, widest) = canvases.T, self.ratio
        of_narrow = pairs(np.rint(widths / narrowest), widths)
        of_others = pairs(heights, np.minimum(widths, np.rint(heights * widest)))
        return np.where((widths / heights < narrowest)[:, None], of_narrow, of_others).clip(1)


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

    def _extend(self, plan: Plan) -> None:
        boxes, generators = _boxes_of(plan), plan.generators()
        sizes, windows = plan.sizes.tolist(), np.zeros((len(plan), 4), int)
        is_open = np.array([len(own) > 0 for own in boxes])
        for _ in range(self._MOST_ROUNDS):
            if not len(rows := is_open.nonzero()[0]):
                break
            for row, option in zip(rows, plan.where(rows).below(len(self.options)), strict=True):
                if (least_overlap := self.options[option]) < 1:
                    tried = self._windows(sizes[row], generators[row])
                    fitting = tried[_best_overlap(tried, boxes[row]) >= least_overlap]
                    if not len(fitting):
                        continue
                    windows[row] = fitting[0]
                is_open[row] = False
        crops = np.flatnonzero(windows.any(1))
        rects = windows[crops].reshape(-1, 2, 2)
        cut = crop(rects[:, 0], (rects[:, 1] - rects[:, 0])[:, ::-1])
        plan.where(crops).add(DropOffCentreBoxes(rects), cut)

    def _windows(self, size: Size, generator: np.random.Generator) -> np.ndarray:
        """The xyxy windows of one round of trials whose aspect ratio is allowed."""
        canvas = np.array(size[::-1])
        sides = (canvas * generator.uniform(*self.scale, (self.trials, 2))).astype(int)
        sides = sides[(sides > 0).all(1)]
        ratio = sides[:, 0] / sides[:, 1]
        sides = sides[(self.aspect_ratio[0] <= ratio) & (ratio <= self.aspect_ratio[1])]
        corners = ((canvas - sides) * generator.random(sides.shape)).astype(int)
        return np.concatenate([corners, corners + sides], axis=1)


def _boxes_of(plan: Plan) -> list[np.ndarray]:
    """Each row's (N, 4) xyxy boxes that are now on its canvas."""
    columns = [MovedBoxes(t.take(plan.rows)) for t in plan.tracks if isinstance(t.leaf, Boxes)]
    if not columns:
        raise Misuse("RandomIoUCrop needs boxes. Return gpuaug.Boxes(...) beside the image.")
    kept = (map(np.ndarray.__getitem__, c.split(c.bounds), c.split(c.keep)) for c in columns)
    return [np.concatenate(own) for own in zip(*kept, strict=True)]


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

    def _extend(self, plan: Plan) -> None:
        plan.add(DropSmallBoxes(self.min_size, self.min_area))
