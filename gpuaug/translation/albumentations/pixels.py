"""Albumentations' steps on the values of pixels. Each records on all the rows that it is given.

The library clamps floats to [0, 1] after most steps, and so do these.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from gpuaug.plan.ops import ArrayForm, Cast, Colour, Op
from gpuaug.plan.rows import groups, picked
from gpuaug.plan.steps.channels import HUE, Grey, GreyToRgb, Jitter, ShiftHsv, Shuffle
from gpuaug.plan.steps.filters import Convolve, Median, blur_within
from gpuaug.plan.steps.histograms import Clahe, EqualizeHist
from gpuaug.plan.steps.jpeg import Jpeg
from gpuaug.plan.steps.noise import Erase, EraseMaps, Noise
from gpuaug.plan.steps.tones import Gamma, Invert, Levels, Posterize, Solarize
from gpuaug.samples.arrays.forms import form_of
from gpuaug.samples.tracks import Plan
from gpuaug.transforms.base import Transform
from gpuaug.transforms.geometry.opencv import each_track
from gpuaug.translation.albumentations.drawing import Drawn, Params
from gpuaug.translation.libraries import Fixed, Native, Untranslatable

Builder = Callable[[Any], Transform]

# OpenCV's 8-bit hue goes round in this many steps.
_HUES = 180


def each_image(plan: Plan) -> Iterator[tuple[Plan, ArrayForm]]:
    """A plan for each of the sample's images, for steps that depend on its type or channels."""
    return (
        (part, form_of(track)) for part, track in each_track(plan) if track.leaf._kind == "image"
    )


def _uniforms(plan: Plan, *ranges: Sequence[float]) -> ndarray:
    return np.column_stack([plan.uniform(*ends) for ends in ranges])


def _whole(plan: Plan, low: int, high: int) -> ndarray:
    return low + plan.below(high - low + 1)


def _odd_sides(plan: Plan, step: Any) -> ndarray:
    low, high = (max(side // 2, 1) for side in step.blur_limit)
    return 2 * _whole(plan, low, max(low, high)) + 1


def _clamp(plan: Plan) -> Op:
    """It costs nothing where the values are known to lie in the range."""
    return Levels(np.ones((len(plan), 1)), np.zeros((len(plan), 1)))


def _brightness_contrast(plan: Plan, step: Any) -> None:
    scales = 1 + _uniforms(plan, step.contrast_limit)
    offsets = _uniforms(plan, step.brightness_limit)
    if step.ensure_safe_range:
        rises = scales > 0
        offsets = offsets.clip(np.where(rises, 0, -np.inf), 1)
        scales = np.where(rises, np.minimum(scales, 1 - offsets), np.maximum(scales, -offsets))
    plan.add(Levels(scales, offsets, by_mean=not step.brightness_by_max))


def _build_brightness_contrast(step: Any) -> Transform:
    if step.ensure_safe_range and not step.brightness_by_max:
        raise Untranslatable("ensure_safe_range with brightness_by_max=False")
    return Native(_brightness_contrast, step)


def _hue_saturation_value(plan: Plan, step: Any) -> None:
    shifts = _uniforms(plan, step.hue_shift_limit, step.sat_shift_limit, step.val_shift_limit)
    shifts[:, 0] = np.floor(shifts[:, 0])
    plan.add(ShiftHsv(np.trunc(shifts) / (_HUES, 255, 255)))


def _colour_jitter(plan: Plan, step: Any) -> None:
    drawn = _uniforms(plan, step.brightness, step.contrast, step.saturation, step.hue)
    kinds = _uniforms(plan, *[(0, 1)] * 4).argsort(1)
    factors = np.take_along_axis(drawn, kinds, 1)
    in_bytes = np.where(kinds == HUE, np.floor(factors * _HUES) / _HUES, factors)
    for image, form in each_image(plan):
        image.add(Jitter(kinds, in_bytes if form.dtype == np.uint8 else factors))


def _rgb_shift(plan: Plan, step: Any) -> None:
    shifts = _uniforms(plan, *step.noise_params["ranges"])
    for image, form in each_image(plan):
        offsets = np.trunc(shifts * 255) / 255 if form.dtype == np.uint8 else shifts
        image.add(Levels(np.ones((len(plan), 1)), offsets[:, : form.channels]))


def _gamma(plan: Plan, step: Any) -> None:
    plan.add(Gamma(plan.uniform(*step.gamma_limit) / 100, np.ones(len(plan))))


def _clahe(plan: Plan, step: Any) -> None:
    plan.add(Clahe(plan.uniform(*step.clip_limit), *step.tile_grid_size))


def _box_blur(plan: Plan, step: Any) -> None:
    plan.add(blur_within(_odd_sides(plan, step) // 2, np.full(len(plan), np.inf)))


def _gaussian_blur(plan: Plan, step: Any) -> None:
    sigmas, sides = plan.uniform(*step.sigma_limit), _whole(plan, *step.blur_limit)
    radii = np.where(sides, sides // 2, (3.5 * sigmas).astype(int))
    plan.add(blur_within(radii, sigmas.clip(1e-6)), _clamp(plan))


def _median_blur(plan: Plan, step: Any) -> None:
    plan.add(Median(_odd_sides(plan, step)))


def _convolve(key: str, plan: Plan, step: Any, params: Params) -> None:
    kernels = [drawn[key] for drawn in params]
    for alike in groups(map(len, kernels)).values():
        plan.where(np.array(alike)).add(Convolve(np.stack(picked(kernels, alike))))


def _gauss_noise(plan: Plan, step: Any) -> None:
    seeds, means, sigmas = plan.seeds(), *_uniforms(plan, step.mean_range, step.std_range).T
    for image, form in each_image(plan):
        levels = 255 if form.dtype == np.uint8 else 0
        image.add(Noise(seeds, means, sigmas, True, shared=not step.per_channel, levels=levels))


def _compression(plan: Plan, step: Any) -> None:
    # The library hands its RGB to OpenCV, which takes it for BGR.
    plan.add(Jpeg(_whole(plan, *step.quality_range), bgr=True, floats=True))


def _dropout(plan: Plan, step: Any, params: Params) -> None:
    holes = [np.reshape(drawn["holes"], (-1, 4)) for drawn in params]
    counts = np.array(list(map(len, holes)), int)
    windows = np.zeros((len(plan), counts.max(initial=0), 4), int)
    for own, given in zip(windows, holes, strict=True):
        own[: len(given)] = given
    if step.fill == "random_uniform":
        for at in range(windows.shape[1]):
            part = plan.where(counts > at)
            part.add(Erase(windows[counts > at, at], None, part.seeds(), uniform=True, solid=True))
    plan, windows = plan.where(counts > 0), windows[counts > 0]
    if step.fill != "random_uniform":
        values = None if step.fill == "random" else tuple(np.ravel(step.fill).tolist())
        plan.add(Erase(windows, values, plan.seeds(), uniform=values is None))
    if step.fill_mask is not None:
        plan.add(EraseMaps(windows, tuple(np.ravel(step.fill_mask).tolist()), plan.seeds()))


def _build_dropout(step: Any) -> Transform:
    if step.fill in ("inpaint_telea", "inpaint_ns"):
        raise Untranslatable(f"fill={step.fill!r}")
    return Drawn(_dropout, step)


def _to_grey(step: Any) -> Transform:
    shares = (1 / 3,) * 3 if step.method == "average" else (0.299, 0.587, 0.114)
    # An image that is grey already keeps its one channel.
    return Fixed(Grey(1 if step.num_output_channels == 1 else None, shares))


def _solarize(plan: Plan, step: Any) -> None:
    plan.add(Solarize(plan.uniform(*step.threshold_range), relative=True), _clamp(plan))


def _build_posterize(step: Any) -> Transform:
    if isinstance(step.num_bits, list):
        raise Untranslatable("num_bits for each channel")
    return Native(_posterize, step)


def _posterize(plan: Plan, step: Any) -> None:
    plan.add(Posterize(_whole(plan, *step.num_bits)))


def _shuffle(plan: Plan, step: Any) -> None:
    plan.add(Shuffle(plan.seeds()))


def _to_float(plan: Plan, step: Any) -> None:
    for image, form in each_image(plan):
        if form.dtype.kind in "ui":
            white = step.max_value or np.iinfo(form.dtype).max
            image.add(Cast(None, scale=False), Colour((1 / white,)))


def _from_float(step: Any) -> Transform:
    if np.dtype(step.dtype).kind == "f":
        return Fixed()
    peak = int(np.iinfo(step.dtype).max)
    if step.max_value in (None, peak):
        return Fixed(Cast(peak, scale=True))
    return Fixed(Colour((step.max_value,), (0.5,)), Cast(peak, scale=False))


def _only(builder: Builder, **translatable: tuple[Any, ...]) -> Builder:
    """`builder`, for steps whose options are among these."""

    def checked(step: Any) -> Transform:
        for name, choices in translatable.items():
            if isinstance(value := getattr(step, name), ndarray) or value not in choices:
                raise Untranslatable(f"{name}={value!r}" if np.isscalar(value) else f"its {name}")
        return builder(step)

    return checked


def _convolution(key: str) -> Builder:
    return partial(Drawn, partial(_convolve, key))


STEPS: dict[str, Builder] = {
    "RandomBrightnessContrast": _build_brightness_contrast,
    "HueSaturationValue": partial(Native, _hue_saturation_value),
    "ColorJitter": partial(Native, _colour_jitter),
    "RGBShift": partial(Native, _rgb_shift),
    "RandomGamma": partial(Native, _gamma),
    "CLAHE": partial(Native, _clahe),
    # The library's Gaussian sharpening subtracts uint8 pixels, which wrap around.
    "Sharpen": _only(_convolution("sharpening_matrix"), method=("kernel",)),
    "Emboss": _convolution("emboss_matrix"),
    "Blur": partial(Native, _box_blur),
    "GaussianBlur": partial(Native, _gaussian_blur),
    "MotionBlur": _convolution("kernel"),
    "MedianBlur": partial(Native, _median_blur),
    "GaussNoise": _only(partial(Native, _gauss_noise), noise_scale_factor=(1,)),
    "ImageCompression": _only(partial(Native, _compression), compression_type=("jpeg",)),
    **dict.fromkeys(("CoarseDropout", "Erasing", "GridDropout", "XYMasking"), _build_dropout),
    "ToGray": _only(_to_grey, method=("weighted_average", "average"), num_output_channels=(1, 3)),
    "ToRGB": _only(lambda _: Fixed(GreyToRgb()), num_output_channels=(3,)),
    "InvertImg": lambda _: Fixed(Invert()),
    "Equalize": _only(
        lambda _: Fixed(EqualizeHist()), mode=("cv",), by_channels=(True,), mask=(None,)
    ),
    "Solarize": partial(Native, _solarize),
    "Posterize": _build_posterize,
    "ChannelShuffle": partial(Native, _shuffle),
    "ToFloat": partial(Native, _to_float),
    "FromFloat": _from_float,
}
