"""The corners and the centre of an image, as views of it for testing."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.plan.ops import LEFT_TO_RIGHT, TOP_TO_BOTTOM, crop, orientation
from gpuaug.samples.tracks import Plan
from gpuaug.transforms import arguments
from gpuaug.transforms.base import Transform
from gpuaug.transforms.containers import Views
from gpuaug.transforms.geometry import warps

_PLACES = ((0, 0), (1, 0), (0, 1), (1, 1), (0.5, 0.5))


class _CropAt(Transform):
    """`place` is the share of the spare (width, height) that lies before the crop."""

    def __init__(self, size: tuple[int, int], place: tuple[float, float], flip: int = 0) -> None:
        self.size, self.place, self.flip = size, place, flip

    def _extend(self, plan: Plan) -> None:
        if (plan.sizes < self.size).any():
            raise BadSample(
                f"crops of size {self.size} are larger than the image, which is {plan.size} "
                "(height, width) at that step. Resize first.",
                plan.source,
            )
        if self.flip:
            plan.add(orientation(self.flip, plan.sizes))
        corners = np.rint((plan.sizes - self.size)[:, ::-1] * self.place)
        plan.add(crop(corners, warps.for_each(plan, self.size)))


class FiveCrop(Views):
    """Five views: top left, top right, bottom left, bottom right and centre.

    Later steps act on each. `torch.stack(views, 1)` makes (B, 5, C, H, W) of a batch's tuple.
    """

    def __init__(self, size: int | Sequence[int]) -> None:
        super().__init__(*(_CropAt(arguments.size(size), place) for place in _PLACES))


class TenCrop(Views):
    """The views of `FiveCrop`, and then those of the image flipped."""

    def __init__(self, size: int | Sequence[int], vertical_flip: bool = False) -> None:
        flips = 0, TOP_TO_BOTTOM if vertical_flip else LEFT_TO_RIGHT
        super().__init__(*(_CropAt(arguments.size(size), at, f) for f in flips for at in _PLACES))
