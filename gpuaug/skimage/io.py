"""`skimage.io`, with `imread` recorded."""

from __future__ import annotations

from typing import Any

from gpuaug.samples.arrays import forms
from gpuaug.samples.calls import recorder
from gpuaug.samples.leaves import Image
from gpuaug.samples.tracks import Plan
from gpuaug.skimage import color, steps

__all__ = ["imread"]
__getattr__ = steps.library("io").passes


def imread(fname: Any, as_gray: bool = False) -> Image:
    """Name a file. As in scikit-image, it keeps its channels and type, and EXIF is not applied."""
    image = Image(fname.read() if hasattr(fname, "read") else fname, mode="unchanged", orient=False)
    image._unmarked, image._stands_in = (), True
    return image._step(_imread.step(as_gray=as_gray), _revalued=bool(as_gray))


@recorder
def _imread(plan: Plan, *, as_gray: bool) -> None:
    forms.read_bits(plan)
    if as_gray and forms.current_form(plan).channels > 1:
        color.grey.record(plan, call="as_gray=True")
