"""Flips, rotation, zoom and other affine maps."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpuaug._errors import Misuse
from gpuaug.plan import geometry
from gpuaug.plan.ops import LEFT_TO_RIGHT, TOP_TO_BOTTOM, Edge, Fill, Op, orientation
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
        self._sampling = arguments.sampling(interpolation)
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


def _point(name: str, value: Sequence[float] | None) -> tuple[float, ...] | None:
    point = None if value is None else arguments.numbers(name, value)
    if point is not None and len(point) != 2:
        raise ValueError(f"{name} must be (x, y), not {value!r}.")
    return point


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
        self.expand, self.center = expand, _point("center", center)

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
        self.degrees, self.center = arguments.angles("degrees", degrees), _point("center", center)
        shares = _point("translate", translate) or (0.0, 0.0)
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
