"""Flips, rotation, zoom and other affine maps; and perspective and elastic distortion."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpuaug._errors import Misuse
from gpuaug.plan import geometry
from gpuaug.plan.ops import LEFT_TO_RIGHT, TOP_TO_BOTTOM, Displace, Edge, Fill, Op, orientation
from gpuaug.plan.rows import objects
from gpuaug.samples.tracks import Plan
from gpuaug.transforms import arguments
from gpuaug.transforms.arguments import BILINEAR, FillArgument, InterpolationMode
from gpuaug.transforms.base import Sometimes, Transform
from gpuaug.transforms.geometry import warps


class RandomHorizontalFlip(Sometimes):
    """Mirror left to right with probability `p`."""

    def _op(self, chosen: Plan) -> Op:
        return orientation(LEFT_TO_RIGHT, chosen.sizes)


class RandomVerticalFlip(Sometimes):
    """Mirror top to bottom with probability `p`."""

    def _op(self, chosen: Plan) -> Op:
        return orientation(TOP_TO_BOTTOM, chosen.sizes)


class Geometric(Transform):
    """The base of your own geometry. Define `matrix`, and it fuses with the steps around it.

    Masks, boxes and points follow. `padding_mode` says what shows outside the image: "constant"
    for `fill`, "edge", "reflect" or "symmetric".
    """

    # Defaults for a subclass whose __init__ does not call this one.
    _sampling: warps.Sampling = ("bilinear", "bilinear")
    _fill = Fill()
    _edge: Edge = "constant"

    def __init__(
        self,
        interpolation: InterpolationMode | int = BILINEAR,
        fill: FillArgument = 0,
        padding_mode: str = "constant",
    ) -> None:
        self._sampling = arguments.warp_sampling(interpolation)
        self._fill, self._edge = arguments.fill(fill), arguments.edge(padding_mode)

    def matrix(self, size: tuple[int, int], rng: np.random.Generator) -> object:
        """The 2x3 or 3x3 matrix that takes input points (x, y) to output points.

        `size` is the input's (height, width), and pixel i covers [i, i + 1).
        """
        raise NotImplementedError(f"{type(self).__name__} must define matrix(size, rng).")

    def output_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """The output's (height, width); by default, the input's."""
        return size

    def _extend(self, plan: Plan) -> None:
        sizes = [(height, width) for height, width in plan.sizes.tolist()]
        forward = np.array(list(map(self._checked_matrix, sizes, plan.generators())))
        centres = geometry.applied(forward, plan.sizes[:, ::-1] / 2)
        backward = geometry.facing_forward(np.linalg.inv(forward), centres)
        self._warp(plan, backward, np.array([arguments.size(self.output_size(s)) for s in sizes]))

    def _checked_matrix(self, size: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
        given = np.array(self.matrix(size, rng), dtype=float)
        forward = np.vstack([given, (0, 0, 1)]) if given.shape == (2, 3) else given
        if not (forward.shape == (3, 3) and np.isfinite(forward).all() and np.linalg.det(forward)):
            raise Misuse(
                f"{type(self).__name__}.matrix gave {given.tolist()}. It must give a finite, "
                "invertible 2x3 or 3x3 matrix."
            )
        return forward

    def _warp(self, plan: Plan, backward: np.ndarray, sizes: np.ndarray) -> None:
        warps.warp(plan, backward, sizes, self._sampling, self._fill, self._edge)


class RandomRotation(Geometric):
    """Turn anticlockwise by an angle from `degrees`. `expand` grows the canvas to hold it all."""

    def __init__(
        self,
        degrees: float | Sequence[float],
        interpolation: InterpolationMode | int = BILINEAR,
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: FillArgument = 0,
        *,
        padding_mode: str = "constant",
    ) -> None:
        super().__init__(interpolation, fill, padding_mode)
        self.degrees = arguments.angles("degrees", degrees)
        self.expand, self.center = expand, arguments.point("center", center)

    def _extend(self, plan: Plan) -> None:
        sizes = plan.sizes
        backward = warps.affine_backward(
            sizes, angle=-plan.uniform(*self.degrees), center=self.center
        )
        if self.expand:
            backward, sizes = warps.expanded(backward, sizes)
        self._warp(plan, backward, sizes)


class RandomZoom(Geometric):
    """Zoom about the centre by a factor from `scale`, above 1 enlarging. The canvas stays."""

    def __init__(
        self,
        scale: float | Sequence[float],
        interpolation: InterpolationMode | int = BILINEAR,
        fill: FillArgument = 0,
        *,
        padding_mode: str = "constant",
    ) -> None:
        super().__init__(interpolation, fill, padding_mode)
        ends = arguments.numbers("scale", scale)
        self.scale = arguments.interval("scale", ends * 2 if len(ends) == 1 else ends, above=0)

    def _extend(self, plan: Plan) -> None:
        backward = warps.affine_backward(plan.sizes, scale=plan.uniform(*self.scale))
        self._warp(plan, backward, plan.sizes)


class RandomAffine(Geometric):
    """Rotate, shift by up to the fractions `translate` of (width, height), scale and shear.

    As in torchvision's `RandomAffine`, and unlike in `RandomRotation`, `degrees` turn clockwise.
    """

    def __init__(
        self,
        degrees: float | Sequence[float],
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: float | Sequence[float] | None = None,
        interpolation: InterpolationMode | int = BILINEAR,
        fill: FillArgument = 0,
        center: Sequence[float] | None = None,
        *,
        padding_mode: str = "constant",
    ) -> None:
        super().__init__(interpolation, fill, padding_mode)
        self.degrees = arguments.angles("degrees", degrees)
        self.center = arguments.point("center", center)
        shares = arguments.point("translate", translate) or (0.0, 0.0)
        self.translate = tuple(arguments.probability("translate", share) for share in shares)
        self.scale = arguments.interval("scale", (1, 1) if scale is None else scale, above=0)
        shears = arguments.numbers("shear", 0 if shear is None else shear)
        self.shear = (
            *arguments.angles("shear", shears[:2]),
            *arguments.interval("shear", shears[2:] or (0, 0)),
        )

    def _extend(self, plan: Plan) -> None:
        across, down = (plan.sizes[:, ::-1] * self.translate).T
        backward = warps.affine_backward(
            plan.sizes,
            angle=plan.uniform(*self.degrees),
            translate=np.rint(
                geometry.pairs(plan.uniform(-across, across), plan.uniform(-down, down))
            ),
            scale=plan.uniform(*self.scale),
            shear=(plan.uniform(*self.shear[:2]), plan.uniform(*self.shear[2:])),
            center=self.center,
        )
        self._warp(plan, backward, plan.sizes)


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
        self._interpolation = arguments.warp_sampling(interpolation)[0]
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
