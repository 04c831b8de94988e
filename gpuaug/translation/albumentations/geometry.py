"""Records Albumentations' geometry, from the parameters that it has drawn."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
from numpy import ndarray

from gpuaug._errors import BadSample
from gpuaug.plan import geometry, ops
from gpuaug.plan.ops import Fill
from gpuaug.plan.rows import groups
from gpuaug.samples.maps import Mask, Masks
from gpuaug.samples.tracks import Plan
from gpuaug.transforms.base import Transform
from gpuaug.transforms.geometry import opencv, warps
from gpuaug.transforms.geometry.masks import reduced_masks
from gpuaug.translation.albumentations.drawing import Drawn, Params
from gpuaug.translation.libraries import Fixed, Untranslatable

_SIDES = ("pad_left", "pad_top", "pad_right", "pad_bottom")
# EXIF's codes for the square's symmetries, and for each number of quarter turns.
_SYMMETRIES = {"e": 1, "h": 2, "r180": 3, "v": 4, "t": 5, "r270": 6, "hvt": 7, "r90": 8}
_QUARTER_TURNS = np.array([1, 8, 3, 6])
_SAMPLES_PER_SIGMA = 12


def _column(params: Params, *names: str) -> ndarray:
    return np.array(list(map(itemgetter(*names), params)))


def _fill(plan: Plan, image: Any, mask: Any, spreads: bool = True) -> Fill:
    """The library `spreads` a lone number over the channels, but only in pads and affine warps."""
    values = (image,) if spreads and isinstance(image, float) else opencv.scalar(plan, image)
    return Fill(values, float(np.ravel(mask or 0)[0]))


def _pad(plan: Plan, sides: ndarray, border: int, fill: Fill) -> None:
    pads = np.flatnonzero(sides.any(1))
    warps.pad(plan.where(pads), sides[pads, :2], sides[pads, 2:], fill, opencv.EDGES[border])


def _cut(plan: Plan, boxes: ndarray) -> None:
    low, high = boxes[:, :2], boxes[:, 2:]
    if ((low < 0) | (high <= low) | (high > plan.sizes[:, ::-1]) | (low % 1 != 0)).any():
        raise BadSample(
            f"the crop {tuple(boxes[0].tolist())} (x_min, y_min, x_max, y_max) is not whole pixels "
            f"of an image of size {plan.size} (height, width). Crop less, or pad or resize first.",
            plan.source,
        )
    plan.add(ops.crop(low, (high - low)[:, ::-1].astype(int)))


def _resize(plan: Plan, step: Any, sizes: Any) -> None:
    sizes = warps.for_each(plan, sizes)
    averages = (sizes < plan.sizes).any(1) & bool(getattr(step, "area_for_downscale", None))
    for rows, flag in ((averages, opencv.AREA), (~averages, step.interpolation)):
        if rows.any():
            opencv.resize(plan.where(rows), sizes[rows], flag, step.mask_interpolation)


def _warp(plan: Plan, step: Any, forward: ndarray, sizes: ndarray, spreads: bool = True) -> None:
    fill = _fill(plan, step.fill, step.fill_mask, spreads)
    opencv.warp(plan, np.linalg.inv(forward), sizes, step.interpolation, fill, step.border_mode)


def pad(plan: Plan, step: Any, params: Params) -> None:
    _pad(plan, _column(params, *_SIDES), step.border_mode, _fill(plan, step.fill, step.fill_mask))


def crop(plan: Plan, step: Any, params: Params) -> None:
    if any(pads := [row.get("pad_params") for row in params]):
        pad(plan, step, [sides or dict.fromkeys(_SIDES, 0) for sides in pads])
    _cut(plan, _column(params, "crop_coords"))


def resize(plan: Plan, step: Any, params: Params) -> None:
    _resize(plan, step, getattr(step, "size", None) or (step.height, step.width))


def resized_crop(plan: Plan, step: Any, params: Params) -> None:
    crop(plan, step, params)
    resize(plan, step, params)


def crop_and_pad(plan: Plan, step: Any, params: Params) -> None:
    sizes = plan.sizes
    _cut(plan, np.array([row["crop_params"] or (0, 0, *row["shape"][::-1]) for row in params]))
    sides = np.array([row["pad_params"] or (0, 0, 0, 0) for row in params])[:, (2, 0, 3, 1)]
    for fills, rows in groups((row["fill"], row["fill_mask"]) for row in params).items():
        _pad(plan.where(np.array(rows)), sides[rows], step.border_mode, _fill(plan, *fills))
    if step.keep_size:
        _resize(plan, step, sizes)


def scale(plan: Plan, step: Any, params: Params) -> None:
    rounded = np.floor if hasattr(step, "scale_limit") else np.rint
    _resize(plan, step, np.maximum(rounded(plan.sizes * _column(params, "scale")[:, None]), 1))


def turn(plan: Plan, step: Any, params: Params) -> None:
    plan.add(ops.orientation(_QUARTER_TURNS[_column(params, "factor")], plan.sizes))


def symmetry(plan: Plan, step: Any, params: Params, element: str | None = None) -> None:
    codes = np.array([_SYMMETRIES[element or row["group_element"]] for row in params])
    plan.add(ops.orientation(codes, plan.sizes))


def rotate(plan: Plan, step: Any, params: Params) -> None:
    _warp(plan, step, _column(params, "matrix"), plan.sizes)
    if step.crop_border:
        _cut(plan, _column(params, "x_min", "y_min", "x_max", "y_max"))


def affine(plan: Plan, step: Any, params: Params) -> None:
    forward = _column(params, "matrix")
    # The library leaves the canvas alone under the identity, even if it is to fit the output.
    moves = (abs(forward - np.eye(3)) > 1e-8).any((1, 2))
    _warp(plan.where(moves), step, forward[moves], _column(params, "output_shape")[moves])


def perspective(plan: Plan, step: Any, params: Params) -> None:
    drawn = _column(params, "max_height", "max_width")
    sizes = plan.sizes if step.keep_size else drawn
    forward = geometry.scaling(len(plan), (sizes / drawn)[:, ::-1]) @ _column(params, "matrix")
    _warp(plan, step, forward, sizes, spreads=False)


def distort(plan: Plan, step: Any, params: Params) -> None:
    maps = [(row["map_x"], row["map_y"]) for row in params]
    fill = _fill(plan, step.fill, step.fill_mask, spreads=False)
    opencv.remap(plan, maps, step.interpolation, fill, step.border_mode)


class _Distortion(Drawn):
    _is_costly = True


class _Elastic(_Distortion):
    def _draw(self, step: Any, shape: tuple[int, ...], seen: dict[str, Any]) -> dict[str, Any]:
        """The library's wide blur of noise outweighs all else, and a coarse grid will do."""
        import cv2

        if step.approximate or step.sigma < 2 * _SAMPLES_PER_SIGMA:
            return super()._draw(step, shape, seen)
        (height, width), generator = shape, step.random_generator
        tall = (2 - step.same_dxdy) * height  # It blurs the two fields as one picture.
        if step.noise_distribution == "gaussian":
            noise = generator.standard_normal((tall, width), np.float32)
            noise /= max(noise.max(), -noise.min())
        else:
            noise = generator.uniform(-1, 1, (tall, width)).astype(np.float32)
        cell = int(step.sigma / _SAMPLES_PER_SIGMA)
        reach = cell * int(4 * step.sigma / cell)
        padded = np.pad(noise, [(reach, reach + -side % cell) for side in noise.shape], "edge")
        coarse = cv2.resize(padded, None, None, 1 / cell, 1 / cell, opencv.AREA)
        coarse = cv2.GaussianBlur(coarse, (0, 0), step.sigma / cell) * step.alpha
        fields = cv2.resize(coarse, padded.shape[::-1])[reach:, reach:][:tall, :width]
        x, y = (np.arange(side, dtype=np.float32) for side in (width, height))
        return {
            "shape": shape,
            "map_x": fields[:height] + x,
            "map_y": fields[-height:] + y[:, None],
        }


class _NearObjects(Drawn):
    _reads_targets = True


class _NearMask(Drawn):
    _is_costly = True

    def _seen(self, plan: Plan) -> Params:
        parts = [(part, t.leaf) for part, t in opencv.each_track(plan) if isinstance(t.leaf, Mask)]
        listed = [part for part, leaf in parts if hasattr(leaf, "_is_listed")]
        if parts and parts[0][0] not in listed:
            return [{"mask": mask} for mask in _masks(parts[0][0], Mask)]
        if listed:
            rows = zip(*(_masks(part, Mask) for part in listed), strict=True)
            return [{"masks": masks} for masks in rows]
        return [{"masks": masks} for masks in _masks(plan, Masks)] or super()._seen(plan)


def _masks(plan: Plan, kind: type) -> list[ndarray]:
    """As the library has them, and unreduced, since an object of one pixel must be found too."""
    masks = reduced_masks(plan, int(plan.sizes.max()), kinds=kind) or []
    return [np.moveaxis(mask, 0, 2) if kind is Mask and mask.ndim == 3 else mask for mask in masks]


def _built(record: Any, step: Any, kind: type[Drawn] = Drawn) -> Transform:
    blends = opencv.SAMPLINGS[getattr(step, "mask_interpolation", opencv.NEAREST)] != "nearest"
    if blends or getattr(step, "area_for_downscale", None) == "image_mask":
        raise Untranslatable("it blends the values of masks")
    # CropAndPad draws from a pair.
    if record is not crop_and_pad and len(np.unique(getattr(step, "fill_mask", 0))) > 1:
        raise Untranslatable("a fill_mask for each channel")
    return kind(record, step)


def _rows(record: Any, names: str, kind: type[Drawn] = Drawn) -> dict[str, Any]:
    return dict.fromkeys(names.split(), partial(_built, record, kind=kind))


STEPS: dict[str, Callable[[Any], Transform]] = {
    "NoOp": lambda step: Fixed(),
    **_rows(partial(symmetry, element="h"), "HorizontalFlip"),
    **_rows(partial(symmetry, element="v"), "VerticalFlip"),
    **_rows(partial(symmetry, element="t"), "Transpose"),
    **_rows(symmetry, "D4 SquareSymmetry"),
    **_rows(turn, "RandomRotate90"),
    **_rows(pad, "Pad PadIfNeeded"),
    **_rows(crop, "CenterCrop Crop RandomCrop RandomCropFromBorders"),
    **_rows(crop, "AtLeastOneBBoxRandomCrop BBoxSafeRandomCrop RandomCropNearBBox", _NearObjects),
    **_rows(crop, "CropNonEmptyMaskIfExists", _NearMask),
    **_rows(crop_and_pad, "CropAndPad"),
    **_rows(resized_crop, "RandomResizedCrop RandomSizedCrop"),
    **_rows(resized_crop, "RandomSizedBBoxSafeCrop", _NearObjects),
    **_rows(resize, "Resize"),
    **_rows(scale, "LongestMaxSize RandomScale SmallestMaxSize"),
    **_rows(rotate, "Rotate"),
    **_rows(affine, "Affine SafeRotate ShiftScaleRotate"),
    **_rows(perspective, "Perspective"),
    **_rows(distort, "ElasticTransform", _Elastic),
    **_rows(
        distort, "GridDistortion OpticalDistortion PiecewiseAffine ThinPlateSpline", _Distortion
    ),
}
