"""Flips, rotation, zoom and other affine maps."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpuaug._errors import Misuse
from gpuaug.plan import geometry
from gpuaug.plan.draws import Draws
from gpuaug.plan.geometry import Matrix, Size
from gpuaug.plan.ops import Edge, Fill, Warp
from gpuaug.samples.tracks import Plan
from gpuaug.transforms import arguments, warps
from gpuaug.transforms.arguments import BILINEAR, FillArgument, InterpolationMode
from gpuaug.transforms.base import Transform


class RandomHorizontalFlip(Transform):
    """Mirror left to right with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = arguments.probability("p", p)

    def _extend(self, plan: Plan, draws: Draws) -> None:
        if draws.random() < self.p:
            plan.warp(Warp((-1.0, 0.0, float(plan.size[1]), 0.0, 1.0, 0.0), plan.size))


class RandomVerticalFlip(Transform):
    """Mirror top to bottom with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = arguments.probability("p", p)

    def _extend(self, plan: Plan, draws: Draws) -> None:
        if draws.random() < self.p:
            plan.warp(Warp((1.0, 0.0, 0.0, 0.0, -1.0, float(plan.size[0])), plan.size))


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

    def _extend(self, plan: Plan, draws: Draws) -> None:
        forward = np.array(self.matrix(plan.size, draws.numpy()), dtype=float)
        if forward.shape == (3, 3) and not forward[2, :2].any() and forward[2, 2]:
            forward = forward[:2] / forward[2, 2]
        square = forward[:, :2] if forward.shape == (2, 3) else forward
        shaped = forward.shape in ((2, 3), (3, 3))
        if not (shaped and np.isfinite(forward).all() and np.linalg.det(square)):
            raise Misuse(
                f"{type(self).__name__}.matrix gave {forward.tolist()}. It must give a finite, "
                "invertible 2x3 or 3x3 matrix."
            )
        matrix = tuple(forward.ravel().tolist())
        backward = geometry.invert(matrix)
        if len(backward) == 9:
            centre = geometry.apply(matrix, plan.size[1] / 2, plan.size[0] / 2)
            backward = warps.facing_forward(backward, centre)
        self._warp(plan, backward, arguments.size(self.output_size(plan.size)))

    def _warp(self, plan: Plan, backward: Matrix, size: Size) -> None:
        warps.warp(plan, backward, size, self._sampling, self._fill, self._edge)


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

    def _extend(self, plan: Plan, draws: Draws) -> None:
        size = plan.size
        angle = -draws.uniform(*self.degrees)
        backward = warps.affine_backward(size, angle=angle, center=self.center)
        if self.expand:
            backward, size = warps.expanded(backward, size)
        self._warp(plan, backward, size)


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

    def _extend(self, plan: Plan, draws: Draws) -> None:
        backward = warps.affine_backward(plan.size, scale=draws.uniform(*self.scale))
        self._warp(plan, backward, plan.size)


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

    def _extend(self, plan: Plan, draws: Draws) -> None:
        across, down = self.translate[0] * plan.size[1], self.translate[1] * plan.size[0]
        backward = warps.affine_backward(
            plan.size,
            angle=draws.uniform(*self.degrees),
            translate=(round(draws.uniform(-across, across)), round(draws.uniform(-down, down))),
            scale=draws.uniform(*self.scale),
            shear=(draws.uniform(*self.shear[:2]), draws.uniform(*self.shear[2:])),
            center=self.center,
        )
        self._warp(plan, backward, plan.size)
