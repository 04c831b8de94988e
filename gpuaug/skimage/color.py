"""`skimage.color`, with `rgb2gray` and `gray2rgb` recorded."""

from __future__ import annotations

from typing import Any

from gpuaug._errors import Misuse
from gpuaug.samples.arrays import forms
from gpuaug.samples.calls import NotRecordable, recorder
from gpuaug.samples.tracks import Plan
from gpuaug.skimage import steps

__all__ = ["gray2rgb", "rgb2gray"]

_LUMINANCE = (0.2125, 0.7154, 0.0721)
_library = steps.library("color")
__getattr__ = _library.passes


@_library.records
def rgb2gray(rgb: Any, *, channel_axis: int = -1) -> Any:
    """Luminance, as floats."""
    if channel_axis not in (-1, 2):
        raise NotRecordable(f"channel_axis={channel_axis}")
    return steps.as_image(rgb)._step(grey.step(call="rgb2gray"), _floating=True, _revalued=True)


@recorder
def grey(plan: Plan, *, call: str) -> None:
    if (form := steps.as_float(plan)).axes != "HWC" or form.channels != 3:
        raise Misuse(
            f"{call} is not supported for an image with {form.channels} channels and the axes "
            f"{form.axes}. Use gpuaug.Image(path, mode='L'), which drops transparency.",
            plan.source,
        )
    forms.make_grey(plan, _LUMINANCE)


@_library.records
def gray2rgb(image: Any, *, channel_axis: int = -1) -> Any:
    """Three equal channels."""
    if channel_axis not in (-1, 2) or steps.as_image(image).ndim != 2:
        raise NotRecordable("these axes")
    return image._step(_gray2rgb.step())


@recorder
def _gray2rgb(plan: Plan) -> None:
    forms.choose_channels(plan, (0, 0, 0))
