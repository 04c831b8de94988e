"""`skimage.util`, with the conversions to floats and bytes recorded."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuaug.plan.ops import Cast
from gpuaug.samples.arrays.forms import current_form
from gpuaug.samples.calls import recorder
from gpuaug.samples.tracks import Plan
from gpuaug.skimage import steps

__all__ = ["img_as_float", "img_as_float32", "img_as_ubyte"]

_library = steps.library("util")
__getattr__ = _library.passes


@_library.records
def img_as_float(image: Any, force_copy: bool = False) -> Any:
    """Unsigned values scaled to [0, 1], and signed ones to [-1, 1]."""
    return steps.as_image(image)._step(_img_as_float.step(), _floating=True)


@_library.records
def img_as_float32(image: Any, force_copy: bool = False) -> Any:
    """As `img_as_float`, in single precision."""
    return img_as_float(steps.as_image(image)).astype(np.float32)


@_library.records
def img_as_ubyte(image: Any, force_copy: bool = False) -> Any:
    """Values scaled to the range of uint8."""
    return steps.as_image(image)._step(_img_as_ubyte.step(), _floating=False)


@recorder
def _img_as_float(plan: Plan) -> None:
    steps.as_float(plan)


@recorder
def _img_as_ubyte(plan: Plan) -> None:
    if current_form(plan).dtype != np.uint8:
        form = steps.as_float(plan)
        in_levels: Any = {"gain": form.gain * 255, "shift": form.shift * 255}
        plan.add(Cast(255, scale=True), form._replace(dtype=np.dtype(np.uint8), **in_levels))
