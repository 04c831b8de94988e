"""`PIL.ImageOps`, with its padding, flips and turns recorded."""

from __future__ import annotations

from typing import Any

import PIL.Image

from gpuaug.pil import methods, steps
from gpuaug.samples.calls import NotRecordable
from gpuaug.transforms import arguments

__all__ = ["exif_transpose", "expand", "flip", "grayscale", "mirror"]

_library = methods.library("PIL.ImageOps")
__getattr__ = _library.passes


def _recordable(image: Any) -> methods.PillowMethods:
    if not methods.is_recordable(image):
        raise NotRecordable
    return methods.PillowMethods(image)


@_library.records
def expand(image: Any, border: Any = 0, fill: Any = None) -> Any:
    """Pad all sides, (left and right, top and bottom), or (left, top, right, bottom)."""
    sides = arguments.padding(border)
    return _recordable(image).after(steps.expand.step(sides[:2], sides[2:], colour=fill))


@_library.records
def mirror(image: Any) -> Any:
    """Left to right."""
    return _recordable(image).transpose(PIL.Image.Transpose.FLIP_LEFT_RIGHT)


@_library.records
def flip(image: Any) -> Any:
    """Top to bottom."""
    return _recordable(image).transpose(PIL.Image.Transpose.FLIP_TOP_BOTTOM)


@_library.records
def grayscale(image: Any) -> Any:
    """`image.convert("L")`."""
    return _recordable(image).convert("L")


@_library.records
def exif_transpose(image: Any, *, in_place: bool = False) -> Any:
    """Turn a file that was just opened upright."""
    if not _recordable(image).is_fresh or image._kind != "image":
        raise NotRecordable("an image that other steps have changed")
    upright = methods.opened(image._source, image._reading.mode, orient=True)
    if not in_place:
        return upright
    image.__dict__ = upright.__dict__
    return None
