"""The functionals that move pixels. Masks, boxes and points take them too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from gpuaug._errors import BadSample
from gpuaug.plan import geometry, ops
from gpuaug.plan.ops import Displace, Fill, Values
from gpuaug.plan.rows import common, objects
from gpuaug.samples.arrays.forms import fill_of, form_of, holds_indices, turn
from gpuaug.samples.calls import NotRecordable, recorder
from gpuaug.samples.maps import Mask, Masks
from gpuaug.samples.sources import as_array
from gpuaug.samples.tracks import Plan
from gpuaug.transforms import arguments, conversion
from gpuaug.transforms.arguments import BILINEAR, InterpolationMode
from gpuaug.transforms.functional.dispatch import on_leaves
from gpuaug.transforms.geometry import opencv, sizing, warps
from gpuaug.transforms.geometry.crops import CenterCrop
from gpuaug.transforms.geometry.multicrop import FiveCrop, TenCrop

Mode = InterpolationMode | int
Numbers = Sequence[float]
Paint = float | Numbers | None
NEAREST = InterpolationMode.NEAREST


def _values(fill: Any) -> Values | None:
    return None if fill is None else arguments.numbers("fill", fill)


def _fill(plan: Plan, values: Values | None) -> Fill:
    """Here, unlike in the classes, a fill is a mask's too."""
    return fill_of(plan, values) if plan.tracks[0].sources else Fill()


def _is_pillows(plan: Plan) -> bool:
    """Whether torchvision would have had a PIL image. None has its channels first."""
    track = plan.tracks[0]
    is_tensor = not track.sources or common([k == "tensor" for k in conversion._kinds(track)])
    return not is_tensor and form_of(track).axes[0] == "H"


def _whole(*values: Any) -> tuple[int, ...]:
    return tuple(round(float(value)) for value in values)


@on_leaves
def horizontal_flip(inpt: Any) -> Any:
    return turn(inpt, ops.LEFT_TO_RIGHT)


@on_leaves
def vertical_flip(inpt: Any) -> Any:
    return turn(inpt, ops.TOP_TO_BOTTOM)


@on_leaves
def resize(
    inpt: Any, size: int | Sequence[int] | None, interpolation: Mode = BILINEAR,
    max_size: int | None = None, antialias: bool | None = True,
) -> Any:  # fmt: skip
    if isinstance(inpt, Mask | Masks) and _name(interpolation) != "nearest-exact":
        interpolation = NEAREST
    if _name(interpolation) in ("box", "hamming", 4, 5):
        raise NotRecordable(f"interpolation={interpolation}")
    step = sizing.Resize(size, interpolation, max_size, antialias)
    if None in step.size:
        return inpt._then(step)
    return _resize(inpt, step.size, max_size=max_size, mode=_name(interpolation), smooth=antialias)


def _name(interpolation: Any) -> Any:
    return getattr(interpolation, "value", interpolation)


@recorder
def _resize(plan: Plan, sizes: ndarray, max_size: Any, mode: Any, smooth: Any) -> None:
    if sizes.shape[1] == 1:
        sizes = sizing._with_short_side(plan.sizes, sizes[:, 0], max_size)
    if _is_pillows(plan):
        mode = "nearest" if holds_indices(plan.tracks[0]) else mode
        warps.resize_as_pillow(plan, sizes, arguments.sampling(mode))  # It always antialiases.
    elif mode in ("nearest", 0):  # On tensors, torch repeats OpenCV's shift by half a pixel.
        opencv.resize(plan, sizes, opencv.NEAREST)
    else:
        warps.resize(plan, sizes, arguments.sampling(mode, bool(smooth)))


@on_leaves
def crop(inpt: Any, top: int, left: int, height: int, width: int) -> Any:
    return _crop(inpt, _whole(left, top), arguments.size(_whole(height, width), "(height, width)"))


@recorder
def _crop(plan: Plan, corners: ndarray, sizes: ndarray) -> None:
    """It may reach outside the image, and so is a padding that is mostly negative."""
    warps.pad(plan, -corners, corners + (sizes - plan.sizes)[:, ::-1], _fill(plan, None))


@on_leaves
def center_crop(inpt: Any, output_size: int | Sequence[int]) -> Any:
    return inpt._then(CenterCrop(output_size))


@on_leaves
def resized_crop(
    inpt: Any, top: int, left: int, height: int, width: int, size: int | Sequence[int],
    interpolation: Mode = BILINEAR, antialias: bool | None = True,
) -> Any:  # fmt: skip
    return resize(crop(inpt, top, left, height, width), size, interpolation, antialias=antialias)


@on_leaves
def five_crop(inpt: Any, size: int | Sequence[int]) -> tuple[Any, ...]:
    return tuple(map(inpt._then, FiveCrop(size).transforms))


@on_leaves
def ten_crop(inpt: Any, size: int | Sequence[int], vertical_flip: bool = False) -> tuple[Any, ...]:
    return tuple(map(inpt._then, TenCrop(size, vertical_flip).transforms))


@on_leaves
def pad(
    inpt: Any, padding: int | Sequence[int], fill: Paint = None,
    padding_mode: str = "constant",
) -> Any:  # fmt: skip
    edge = arguments.edge(padding_mode)
    return _pad(inpt, arguments.padding(padding), fill=_values(fill), edge=edge)


@recorder
def _pad(plan: Plan, sides: ndarray, fill: Any, edge: ops.Edge) -> None:
    warps.pad(plan, sides[:, :2], sides[:, 2:], _fill(plan, fill), edge)


def _warping(interpolation: Mode, fill: Paint) -> dict[str, Any]:
    """torchvision's warps do not antialias."""
    sampling = arguments.warp_sampling(interpolation, antialias=False)
    return {"sampling": sampling, "fill": _values(fill)}


def _warp(plan: Plan, backward: ndarray, sizes: ndarray, sampling: Any, fill: Any) -> None:
    if _is_pillows(plan) and holds_indices(plan.tracks[0]):
        sampling = arguments.warp_sampling(NEAREST, antialias=False)
    warps.warp(plan, backward, sizes, sampling, _fill(plan, fill), "constant")


@on_leaves
def rotate(
    inpt: Any, angle: float, interpolation: Mode = NEAREST, expand: bool = False,
    center: Numbers | None = None, fill: Paint = None,
) -> Any:  # fmt: skip
    center = arguments.point("center", center)
    return _rotate(inpt, float(angle), center, expand=expand, **_warping(interpolation, fill))


@recorder
def _rotate(plan: Plan, angles: ndarray, centres: Any, expand: bool, **warping: Any) -> None:
    backward = warps.affine_backward(plan.sizes, angle=-angles, center=centres)
    sizes = warps.expanded(backward, plan.sizes)[1] if expand else plan.sizes
    # The canvas grows alike on all sides, wherever the centre of the turn is.
    grown = geometry.scaling(len(plan), shift=(plan.sizes - sizes)[:, ::-1] / 2)
    _warp(plan, backward @ grown, sizes, **warping)


@on_leaves
def affine(
    inpt: Any, angle: float, translate: Numbers, scale: float, shear: float | Numbers,
    interpolation: Mode = NEAREST, fill: Paint = None, center: Numbers | None = None,
) -> Any:  # fmt: skip
    if not scale > 0:
        raise ValueError(f"scale must be above 0, not {scale!r}.")
    shears = arguments.numbers("shear", shear)
    if len(shears) == 1:  # In a list, it is for both axes.
        shears += shears if isinstance(shear, Sequence) else (0.0,)
    points = map(arguments.point, ("translate", "shear", "center"), (translate, shears, center))
    return _affine(inpt, float(angle), float(scale), *points, **_warping(interpolation, fill))


@recorder
def _affine(
    plan: Plan, angles: ndarray, scales: ndarray, shifts: ndarray, shears: Any, centres: Any,
    **warping: Any,
) -> None:  # fmt: skip
    backward = warps.affine_backward(
        plan.sizes, angle=angles, translate=shifts, scale=scales, shear=shears.T, center=centres
    )
    _warp(plan, backward, plan.sizes, **warping)


@on_leaves
def perspective(
    inpt: Any, startpoints: Sequence[Numbers] | None, endpoints: Sequence[Numbers] | None,
    interpolation: Mode = BILINEAR, fill: Paint = None, coefficients: Numbers | None = None,
) -> Any:  # fmt: skip
    by_points = coefficients is None
    given = np.array((startpoints, endpoints) if by_points else coefficients, object)
    if given.shape != ((2, 4, 2) if by_points else (8,)) or (startpoints is None) == by_points:
        raise ValueError("Give four (x, y) startpoints and endpoints, or else eight coefficients.")
    return _perspective(inpt, given.astype(float), **_warping(interpolation, fill))


@recorder
def _perspective(plan: Plan, given: ndarray, **warping: Any) -> None:
    if given.ndim > 2:
        backward = warps.perspective_backward(given[:, 0], given[:, 1])
    else:
        matrices = geometry.affine(len(plan), *given.T)
        backward = geometry.facing_forward(matrices, geometry.extent_of(plan.sizes) / 2)
    _warp(plan, backward, plan.sizes, **warping)


@on_leaves
def elastic(
    inpt: Any, displacement: Any, interpolation: Mode = BILINEAR, fill: Paint = None
) -> Any:
    sampling = arguments.warp_sampling(interpolation)[0]
    field = np.array(as_array(displacement), np.float32)
    return _elastic(inpt, field, interpolation=sampling, fill=_values(fill))


@recorder
def _elastic(plan: Plan, fields: ndarray, interpolation: ops.Interpolation, fill: Any) -> None:
    if fields.shape[1:] != (1, *plan.size, 2) or (plan.sizes != plan.size).any():
        raise BadSample(
            f"elastic's displacement has shape {fields.shape[1:]}, but the image needs "
            f"{(1, *plan.size, 2)}. Draw it for the size at that step.",
            plan.source,
        )
    # It is in grid units, in which the image is 2 wide.
    offsets = fields[:, 0] * np.array(plan.size[::-1], np.float32) / 2
    plan.add(Displace(objects(list(offsets)), interpolation, _fill(plan, fill)))
