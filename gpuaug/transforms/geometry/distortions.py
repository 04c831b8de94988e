"""Geometry that is not affine."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpuaug.plan.ops import Displace
from gpuaug.plan.rows import objects
from gpuaug.samples.tracks import Plan
from gpuaug.transforms import arguments
from gpuaug.transforms.arguments import BILINEAR, FillArgument, InterpolationMode
from gpuaug.transforms.base import Transform
from gpuaug.transforms.geometry import warps
from gpuaug.transforms.geometry.affine import Geometric

_CORNERS = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])


class RandomPerspective(Geometric):
    """With probability `p`, pull each corner in by up to `distortion_scale` of half the image."""

    def __init__(
        self,
        distortion_scale: float = 0.5,
        p: float = 0.5,
        interpolation: InterpolationMode | int = BILINEAR,
        fill: FillArgument = 0,
        *,
        padding_mode: str = "constant",
    ) -> None:
        super().__init__(interpolation, fill, padding_mode)
        self.distortion_scale = arguments.probability("distortion_scale", distortion_scale)
        self.p = arguments.probability("p", p)

    def _extend(self, plan: Plan) -> None:
        plan = plan.sometimes(self.p)
        plan = plan.where(plan.sizes.min(1) >= 2)
        extents = plan.sizes[:, ::-1]
        reaches = (self.distortion_scale * (extents // 2)).astype(int) + 1
        starts = (extents - 1)[:, None] * _CORNERS
        ends, found = starts.copy(), np.zeros(len(plan), bool)
        for _ in range(10):
            if not len(rows := (~found).nonzero()[0]):
                break
            pulls = [plan.where(rows).below(reaches[rows, at % 2]) for at in range(8)]
            ends[rows] = abs(starts[rows] - np.transpose(pulls).reshape(-1, 4, 2))
            found[rows] = _is_convex(ends[rows])  # Or the picture would fold through the horizon.
        if plan := plan.where(found):
            self._warp(plan, warps.perspective_backward(starts[found], ends[found]), plan.sizes)


def _is_convex(corners: np.ndarray) -> np.ndarray:
    sides = corners - np.roll(corners, 1, 1)
    before = np.roll(sides, 1, 1)
    return (before[..., 0] * sides[..., 1] > before[..., 1] * sides[..., 0]).all(1)


class ElasticTransform(Transform):
    """Displace pixels by noise that is smoothed by `sigma` and scaled by `alpha`, each (x, y)."""

    _is_costly = True

    def __init__(
        self,
        alpha: float | Sequence[float] = 50.0,
        sigma: float | Sequence[float] = 5.0,
        interpolation: InterpolationMode | int = BILINEAR,
        fill: FillArgument = 0,
    ) -> None:
        alphas, sigmas = arguments.numbers("alpha", alpha), arguments.numbers("sigma", sigma)
        if len(alphas) > 2 or len(sigmas) > 2 or min(sigmas) < 0:
            raise ValueError(
                f"alpha {alpha!r} and sigma {sigma!r} must be one or two numbers each, and sigma "
                "must not be negative."
            )
        self.alpha, self.sigma = (alphas[0], alphas[-1]), (sigmas[0], sigmas[-1])
        self._interpolation = arguments.sampling(interpolation)[0]
        self._fill = arguments.fill(fill)

    def _extend(self, plan: Plan) -> None:
        fields = list(map(self._offsets, plan.sizes.tolist(), plan.generators()))
        plan.add(Displace(objects(fields), self._interpolation, self._fill))

    def _offsets(self, size: list[int], generator: np.random.Generator) -> np.ndarray:
        noise = generator.random((2, *size), dtype=np.float32) * 2 - 1
        planes = [
            # torchvision's alpha is in grid units, in which the image is 2 wide.
            _smoothed(plane, self.sigma, int(4 * sigma + 0.5)) * (alpha / 2)
            for plane, alpha, sigma in zip(noise, self.alpha, self.sigma, strict=True)
        ]
        return np.stack(planes, axis=-1)


def _smoothed(plane: np.ndarray, sigmas: tuple[float, float], radius: int) -> np.ndarray:
    """A Gaussian blur along x, then y, with reflected borders."""
    for sigma in sigmas:
        if sigma > 0 and radius > 0:
            taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2).astype(np.float32)
            padded = np.pad(plane, ((0, 0), (radius, radius)), mode="reflect")
            # One long convolution: the padding keeps the rows apart.
            blurred = np.convolve(padded.ravel(), taps / taps.sum(), mode="same")
            plane = blurred.reshape(padded.shape)[:, radius:-radius]
        plane = plane.T
    return plane
