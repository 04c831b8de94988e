"""`PIL.ImageEnhance`, recorded."""

from __future__ import annotations

from typing import Any

from gpuaug.pil import methods, steps
from gpuaug.plan.steps import channels

__all__ = ["Brightness", "Color", "Contrast", "Sharpness"]

_library = methods.library("PIL.ImageEnhance")


class _Enhancer:
    _kind: int | None

    def __init__(self, image: Any) -> None:
        self.image = image

    def enhance(self, factor: float) -> Any:
        """1 leaves the image as it is."""
        image, name = self.image, type(self).__name__
        if methods.is_recordable(image) and image._kind == "image" and image.mode in ("RGB", "L"):
            step = steps.enhance.step(float(factor), kind=self._kind)
            return methods.PillowMethods(image).after(step, _is_inexact=True)
        real = _library.real(name, name)
        return _library.compute(lambda given: real(given).enhance(factor), name, (image,), {})


class Brightness(_Enhancer):
    _kind = channels.BRIGHTNESS


class Color(_Enhancer):
    _kind = channels.SATURATION


class Contrast(_Enhancer):
    _kind = channels.CONTRAST


class Sharpness(_Enhancer):
    _kind = None
