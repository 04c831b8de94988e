"""Geometry that is not affine."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpuaug.plan.draws import Draws
from gpuaug.plan.ops import Displace
from gpuaug.samples.tracks import Plan
from gpuaug.transforms import arguments, warps
from gpuaug.transforms.affine import Geometric
from gpuaug.transforms.arguments import BILINEAR, FillArgument, InterpolationMode
from gpuaug.transforms.base import Transform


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

    def _extend(self, plan: Plan, draws: Draws) -> None:
        if draws.random() >= self.p or min(plan.size) < 2:
            return
        down, across = (int(self.distortion_scale * (side // 2)) + 1 for side in plan.size)
        right, bottom = plan.size[1] - 1, plan.size[0] - 1
        starts = [(0, 0), (right, 0), (right, bottom), (0, bottom)]
        for _ in range(10):
            ends = [(abs(x - draws.below(across)), abs(y - draws.below(down))) for x, y in starts]
            if _is_convex(ends):  # Otherwise the picture would fold through the horizon.
                self._warp(plan, warps.perspective_backward(starts, ends), plan.size)
                return


def _is_convex(corners: list[tuple[int, int]]) -> bool:
    triples = ((corners[at - 2], corners[at - 1], corners[at]) for at in range(4))
    return all((b[0] - a[0]) * (c[1] - b[1]) > (b[1] - a[1]) * (c[0] - b[0]) for a, b, c in triples)


class ElasticTransform(Transform):
    """Displace pixels by noise that is smoothed by `sigma` and scaled by `alpha`, each (x, y)."""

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

    def _extend(self, plan: Plan, draws: Draws) -> None:
        noise = draws.numpy().random((2, *plan.size), dtype=np.float32) * 2 - 1
        planes = [
            # torchvision's alpha is in grid units, in which the image is 2 wide.
            _smoothed(plane, self.sigma, int(4 * sigma + 0.5)) * (alpha / 2)
            for plane, alpha, sigma in zip(noise, self.alpha, self.sigma, strict=True)
        ]
        plan.ops.append(Displace(np.stack(planes, axis=-1), self._interpolation, self._fill))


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
