"""`PIL.Image`, with `open` recorded."""

from __future__ import annotations

from typing import Any

import PIL.Image

from gpuaug.pil import methods
from gpuaug.samples import leaves
from gpuaug.samples.calls import NotRecordable
from gpuaug.samples.maps import Map

__all__ = ["Image", "fromarray", "new", "open"]

_library = methods.library("PIL.Image")
__getattr__ = _library.passes


class _OfEitherKind(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, PIL.Image.Image) or methods.is_pillows(value)


class Image(PIL.Image.Image, metaclass=_OfEitherKind):
    """For `isinstance`, which it passes for Pillow's images and for the leaves that stand in."""


def open(fp: Any, mode: str = "r", formats: Any = None) -> Any:
    """Name a file, which is not read here. As in Pillow, EXIF orientation is not applied."""
    return methods.opened(fp.read() if hasattr(fp, "read") else fp)


@_library.records
def fromarray(obj: Any, mode: str | None = None) -> Any:
    """Give a leaf Pillow's methods again, or make one of an array."""
    if not isinstance(obj, leaves.Image | Map):
        return methods.leaf_of(PIL.Image.fromarray(obj, *[mode] * bool(mode)))
    leaf, axes = obj._with(_dialect=methods.PillowMethods), obj._form().axes
    if axes not in ("HW", "HWC") or mode not in (None, leaf.mode):
        raise NotRecordable("that mode or those axes")
    return leaf


def new(mode: str, size: Any, color: Any = 0) -> Any:
    """A leaf, so that others can be pasted into it."""
    return methods.leaf_of(PIL.Image.new(mode, size, color))
