"""`PIL.ImageStat`, which takes only Pillow's own images, on a leaf's computed pixels."""

from typing import Any

import PIL.ImageStat

from gpuaug.pil import methods

__all__ = ["Stat"]


class Stat(PIL.ImageStat.Stat):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        methods.library("PIL.ImageStat").compute(super().__init__, "Stat", arguments, options)
