"""Blur, noise, compression and erasing. They act on images alone."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.plan.steps.filters import Blur
from gpuaug.plan.steps.jpeg import Jpeg
from gpuaug.plan.steps.noise import Erase, Noise
from gpuaug.samples.tracks import Plan
from gpuaug.transforms import arguments
from gpuaug.transforms.base import Transform
from gpuaug.transforms.geometry import warps


def _one_or_two(name: str, value: float | Sequence[float]) -> tuple[float, float]:
    ends = arguments.numbers(name, value)
    return arguments.interval(name, ends * 2 if len(ends) == 1 else ends, above=0)


class GaussianBlur(Transform):
    """Blur by a drawn `sigma`. As in torchvision, a pair for `kernel_size` is (width, height)."""

    def __init__(
        self, kernel_size: int | Sequence[int], sigma: float | Sequence[float] = (0.1, 2.0)
    ) -> None:
        self.kernel_size = arguments.size(kernel_size, "kernel_size")
        if not all(side % 2 for side in self.kernel_size):
            raise ValueError(f"kernel_size must be odd, not {kernel_size!r}.")
        self.sigma = _one_or_two("sigma", sigma)

    def _extend(self, plan: Plan) -> None:
        blur(plan, self.kernel_size, plan.uniform(*self.sigma))


def blur(plan: Plan, kernel_size: tuple[int, int], sigmas: np.ndarray) -> None:
    width, height = kernel_size
    if (plan.sizes <= (height // 2, width // 2)).any():
        raise BadSample(
            f"GaussianBlur's kernel_size {kernel_size} is too large for the image, which is "
            f"{plan.size} (height, width) at that step. Resize first, or use a smaller one.",
            plan.source,
        )
    plan.add(Blur(width, height, sigmas))


class GaussianNoise(Transform):
    """Add noise whose `mean` and `sigma` are shares of white, whatever the image's type.

    `clip` keeps floats in [0, 1]. Unsigned pixels are always clipped, and never wrap around.
    """

    def __init__(self, mean: float = 0.0, sigma: float = 0.1, clip: bool = True) -> None:
        if not (math.isfinite(mean) and 0 <= sigma < math.inf):
            raise ValueError(f"mean {mean!r} must be finite, and sigma {sigma!r} 0 or more.")
        self.mean, self.sigma, self.clip = float(mean), float(sigma), bool(clip)

    def _extend(self, plan: Plan) -> None:
        plan.add(Noise(plan.seeds(), self.mean, self.sigma, self.clip))


class JPEG(Transform):
    """Compress and decompress uint8 pixels at `quality`, or one drawn from (low, high)."""

    def __init__(self, quality: int | Sequence[int]) -> None:
        low, high = _one_or_two("quality", quality)
        if low % 1 or high % 1 or high > 100 or isinstance(quality, bool):
            raise ValueError(f"quality must be whole numbers from 1 to 100, not {quality!r}.")
        self.quality = int(low), int(high)

    def _extend(self, plan: Plan) -> None:
        low, high = self.quality
        plan.add(Jpeg(low + plan.below(high - low + 1)))


class RandomErasing(Transform):
    """With probability `p`, paint a share `scale` of the area with a height-to-width `ratio`.

    `value` is in the image's units at that step, or "random" for standard normal noise.
    """

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: float | Sequence[float] | str = 0.0,
        inplace: bool = False,
    ) -> None:
        self.p, self.scale = arguments.probability("p", p), arguments.interval("scale", scale)
        for share in self.scale:
            arguments.probability("scale", share)
        self.ratio = arguments.interval("ratio", ratio, above=0)
        if isinstance(value, str) and value != "random":
            raise ValueError(f"value must be numbers or 'random', not {value!r}.")
        self.value = None if isinstance(value, str) else arguments.numbers("value", value)
        self._log_ratio = math.log(self.ratio[0]), math.log(self.ratio[1])

    def _extend(self, plan: Plan) -> None:
        plan = plan.sometimes(self.p)
        found, sizes, corners = warps.random_windows(
            plan, self.scale, self._log_ratio, plan.sizes - 1, is_tall=True
        )
        windows, plan = np.hstack([corners, corners + sizes[:, ::-1]])[found], plan.where(found)
        plan.add(Erase(windows, self.value, plan.seeds()))
