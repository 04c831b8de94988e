"""Pillow, with the calls that datasets make recorded instead of computed.

`Image.open` gives a `gpuaug.Image` with Pillow's methods and meanings, which also acts as the array
that `numpy.array` would make of it. Any other name is Pillow's own, and works on computed pixels.
"""

import importlib
from typing import Any

from gpuaug.pil import Image, ImageEnhance, ImageOps, ImageStat

__all__ = ["Image", "ImageEnhance", "ImageOps", "ImageStat"]


def __getattr__(name: str) -> Any:
    pillow = importlib.import_module("PIL")
    if name.startswith("_") or hasattr(pillow, name):
        return getattr(pillow, name)
    return importlib.import_module(f"PIL.{name}")
