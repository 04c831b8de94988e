"""The functionals that change an image's values or type, and those that ask about it."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from gpuaug._errors import Misuse
from gpuaug.plan.fuse import peak_of
from gpuaug.plan.ops import Cast, Colour, PixelOp
from gpuaug.plan.steps import channels, filters, tones
from gpuaug.plan.steps.jpeg import Jpeg
from gpuaug.plan.steps.noise import Erase
from gpuaug.samples.arrays.forms import current_form, present
from gpuaug.samples.calls import NotRecordable, recorder
from gpuaug.samples.leaves import Image
from gpuaug.samples.maps import Map, Mask
from gpuaug.samples.sources import as_array
from gpuaug.samples.tracks import Plan, Recorder, outline
from gpuaug.transforms import arguments
from gpuaug.transforms.colour import adjustments, noise, values
from gpuaug.transforms.functional.dispatch import as_pil, dimensions, on_images, on_leaves


@recorder
def _change_values(plan: Plan, *amounts: ndarray, step: type[PixelOp], **options: Any) -> None:
    plan.add(step(*amounts, **options))


def _changed(image: Image, step: Recorder) -> Image:
    """A mask that is later made of it must have these values, and not those of its file."""
    return image._step(step, _dialect=image._dialect, _is_inexact=True)


def _adjust(image: Image, *amounts: Any, **options: Any) -> Image:
    return _changed(image, _change_values.step(*amounts, **options))


def _within(name: str, value: Any, least: float = 0, most: float = math.inf) -> float:
    if not least <= (number := float(value)) <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value!r}.")
    return number


def _jitter(inpt: Image, kind: int, factor: Any, *bounds: float) -> Image:
    factor = _within(f"{channels.ADJUSTMENTS[kind]}_factor", factor, *bounds)
    return _adjust(inpt, (kind,), (factor,), step=channels.Jitter)


@on_images
def adjust_brightness(inpt: Any, brightness_factor: float) -> Any:
    return _jitter(inpt, channels.BRIGHTNESS, brightness_factor)


@on_images
def adjust_contrast(inpt: Any, contrast_factor: float) -> Any:
    return _jitter(inpt, channels.CONTRAST, contrast_factor)


@on_images
def adjust_saturation(inpt: Any, saturation_factor: float) -> Any:
    return _jitter(inpt, channels.SATURATION, saturation_factor)


@on_images
def adjust_hue(inpt: Any, hue_factor: float) -> Any:
    return _jitter(inpt, channels.HUE, hue_factor, -0.5, 0.5)


@on_images
def adjust_sharpness(inpt: Any, sharpness_factor: float) -> Any:
    return _adjust(inpt, _within("sharpness_factor", sharpness_factor), step=filters.Sharpen)


@on_images
def adjust_gamma(inpt: Any, gamma: float, gain: float = 1) -> Any:
    return _adjust(inpt, _within("gamma", gamma), float(gain), step=tones.Gamma, clip=True)


@on_images
def posterize(inpt: Any, bits: int) -> Any:
    return _adjust(inpt, arguments.whole("bits", operator.index(bits), 0, 8), step=tones.Posterize)


@on_images
def solarize(inpt: Any, threshold: float) -> Any:
    return _adjust(inpt, float(threshold), step=tones.Solarize)


@on_images
def autocontrast(inpt: Any) -> Any:
    return _adjust(inpt, step=tones.Autocontrast)


@on_images
def equalize(inpt: Any) -> Any:
    return _adjust(inpt, step=tones.Equalize)


@on_images
def invert(inpt: Any) -> Any:
    return _adjust(inpt, step=tones.Invert)


@on_images
def jpeg(image: Any, quality: int) -> Any:
    return _adjust(image, arguments.whole("quality", quality, 1, 100), step=Jpeg)


@on_images
def rgb_to_grayscale(inpt: Any, num_output_channels: int = 1) -> Any:
    if inpt._dialect and inpt._reading.part and inpt.mode in ("P", "CMYK"):
        inpt = inpt.convert("RGB")
    return _changed(inpt, adjustments.Grayscale(num_output_channels))


@on_images
def grayscale_to_rgb(inpt: Any) -> Any:
    return inpt._then(adjustments.RGB())


@on_images
def permute_channels(inpt: Any, permutation: Sequence[int]) -> Any:
    return _changed(inpt, _permute_channels.step(tuple(map(int, permutation))))


@recorder
def _permute_channels(plan: Plan, orders: ndarray) -> None:
    form = current_form(plan)
    if orders.shape[1] != form.channels or not np.isin(orders, range(form.channels)).all():
        raise Misuse(f"{orders[0]} is no order of {form.channels} channel(s).", plan.source)
    mixes = np.eye(form.channels)[orders]
    plan.add(Colour((1.0,), mix=mixes), Cast(peak_of(form.dtype), scale=False), form)


@on_images
def gaussian_blur(
    inpt: Any, kernel_size: int | Sequence[int], sigma: float | Sequence[float] | None = None
) -> Any:
    sides = noise.GaussianBlur(kernel_size).kernel_size
    sigmas = arguments.numbers(
        "sigma", [0.15 * s + 0.35 for s in sides] if sigma is None else sigma
    )
    if len(sigmas) > 2 or min(sigmas) <= 0:
        raise ValueError(f"sigma must be one or two numbers above 0, not {sigma!r}.")
    if sigmas[0] == sigmas[-1]:
        return _changed(inpt, _blur.step(sigmas[0], kernel_size=sides))
    across = _blur(inpt, sigmas[0], kernel_size=(sides[0], 1))
    return _changed(across, _blur.step(sigmas[1], kernel_size=(1, sides[1])))


@recorder
def _blur(plan: Plan, sigmas: ndarray, kernel_size: tuple[int, int]) -> None:
    noise.blur(plan, kernel_size, sigmas)


@on_images
def gaussian_noise(inpt: Any, mean: float = 0.0, sigma: float = 0.1, clip: bool = True) -> Any:
    return noise.GaussianNoise(mean, sigma, clip)(inpt)._with(_is_inexact=True)


@on_images
def erase(inpt: Any, i: int, j: int, h: int, w: int, v: Any, inplace: bool = False) -> Any:
    if v is inpt:  # As `RandomErasing.get_params` gives when it finds no window.
        return inpt
    if math.prod((paint := as_array(v)).shape[-2:]) > 1 or min(i, j) < 0:
        raise NotRecordable("a value for each pixel, or a negative corner")
    window, colour = tuple(map(int, (j, i, j + w, i + h))), arguments.numbers("v", paint)
    return _result(inpt, _changed(inpt, _erase.step(window, colour=colour)), inplace)


@recorder
def _erase(plan: Plan, windows: ndarray, colour: tuple[float, ...]) -> None:
    plan.add(Erase(windows, colour, np.zeros(len(plan), int)))


@on_images
def normalize(inpt: Any, mean: Sequence[float], std: Sequence[float], inplace: bool = False) -> Any:
    leaf = inpt._step(values.Normalize(mean, std), _floating=True, _revalued=True)
    return _result(inpt, leaf, inplace)


def _result(inpt: Image, leaf: Image, inplace: bool) -> Image:
    if inplace:
        inpt.__dict__ = leaf.__dict__
    return inpt if inplace else leaf


@on_leaves
def to_dtype(inpt: Any, dtype: torch.dtype = torch.float32, scale: bool = False) -> Any:
    if not isinstance(inpt, Image):
        return inpt.to(dtype) if isinstance(inpt, Mask) else inpt
    if not (dtype.is_floating_point or dtype in (torch.uint8, torch.uint16)):
        if scale:
            raise NotRecordable(f"{dtype}")
        return inpt.to(dtype)
    step = _to_dtype.step(dtype=dtype, scale=scale)
    return inpt._step(step, _floating=dtype.is_floating_point)


@recorder
def _to_dtype(plan: Plan, dtype: torch.dtype, scale: bool | None) -> None:
    """A `scale` of None scales only bytes, as `to_tensor` does."""
    before = current_form(plan)
    scale = before.dtype == np.uint8 if scale is None else scale
    values.ToDtype(dtype, scale)._extend(plan)
    if scale:  # A later step's fill is in the new units, and a mask needs it in the old.
        gain = (peak_of((form := current_form(plan)).dtype) or 1) / (peak_of(before.dtype) or 1)
        plan.add(form._replace(gain=before.gain * gain, shift=before.shift * gain))


@on_images
def convert_image_dtype(image: Any, dtype: torch.dtype = torch.float32) -> Any:
    return to_dtype(image, dtype, scale=True)


@on_leaves
def to_tensor(pic: Any) -> Any:
    if isinstance(pic, Image):
        step = _to_dtype.step(dtype=torch.float32, scale=None)
        return pil_to_tensor(pic._step(step, _floating=True))
    if not isinstance(pic, Map) or pic._reading.remap or pic._reading.threshold is not None:
        return pil_to_tensor(pic)
    header = outline(pic := pil_to_tensor(pic)).sources[0].header
    if not (pic._is_bytes and (header.dtype == np.uint8 or pic.dtype == np.uint8)):
        return pic
    return pic.float() if header.one_bit else pic.float() / 255


@on_leaves
def pil_to_tensor(pic: Any) -> Any:
    if isinstance(pic, Image):
        return pic._step(present.step(kind="tensor", lays_out=True), _rearranged=True)
    if not isinstance(pic, Map):
        return pic
    axes = pic._form().axes if pic._rearranged else pic._axes
    pic = pic._step(present.step(kind="tensor"))
    return pic[None] if axes == "HW" else pic.transpose(2, 0, 1) if axes[0] == "H" else pic


@on_leaves
def to_image(inpt: Any) -> Any:
    return pil_to_tensor(inpt)


@on_leaves
def to_pil_image(pic: Any, mode: str | None = None) -> Any:
    if mode not in (None, "L", "RGB", "RGBA") or not isinstance(pic, Image | Map):
        raise NotRecordable(f"mode {mode!r}")
    if isinstance(pic, Mask) and pic.dtype.kind == "f":
        pic = (pic * 255).byte()
    image = to_dtype(pic, torch.uint8, scale=True) if isinstance(pic, Image) else pic.squeeze()
    return as_pil(image)


@on_leaves
def get_dimensions(inpt: Any) -> list[int]:
    """Channels, height and width. It reads the file's header, and so waits for storage."""
    return dimensions(inpt)


@on_leaves
def get_size(inpt: Any) -> list[int]:
    return dimensions(inpt)[1:]


@on_leaves
def get_image_size(img: Any) -> list[int]:
    """(width, height), unlike `get_size`."""
    return dimensions(img)[:0:-1]


@on_leaves
def get_num_channels(inpt: Any) -> int:
    return dimensions(inpt)[0]


@on_leaves
def _is_pil_image(img: Any) -> bool:
    """Code that asks this has one other branch, for a `torch.Tensor`, which a leaf never is."""
    return True
