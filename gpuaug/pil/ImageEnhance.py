"""`PIL.ImageEnhance`, recorded."""

from __future__ import annotations

from typing import Any

from gpuaug.pil import methods
from gpuaug.transforms import functional

__all__ = ["Brightness", "Color", "Contrast", "Sharpness"]

_library = methods.library("PIL.ImageEnhance")


class _Enhancer:
    _functional: str

    def __init__(self, image: Any) -> None:
        self.image = image

    def enhance(self, factor: float) -> Any:
        """1 leaves the image as it is."""
        image, name = self.image, type(self).__name__
        is_image = methods.is_recordable(image) and image._kind == "image"
        if is_image and factor >= 0 and image.mode in ("RGB", "L"):
            return getattr(functional, self._functional)(image, factor)
        real = _library.real(name, name)
        return _library.compute(lambda given: real(given).enhance(factor), name, (image,), {})


class Brightness(_Enhancer):
    _functional = "adjust_brightness"


class Color(_Enhancer):
    _functional = "adjust_saturation"


class Contrast(_Enhancer):
    _functional = "adjust_contrast"


class Sharpness(_Enhancer):
    _functional = "adjust_sharpness"
