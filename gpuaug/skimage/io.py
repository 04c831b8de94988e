"""`skimage.io.imread`."""

from __future__ import annotations

from typing import Any

from gpuaug.samples.leaves import Image
from gpuaug.skimage import steps

__all__ = ["imread"]


def imread(fname: Any, as_gray: bool = False) -> Image:
    """Name a file. As in scikit-image, it keeps its channels and type, and EXIF is not applied."""
    image = Image(fname.read() if hasattr(fname, "read") else fname, mode="unchanged", orient=False)
    image._unmarked = ()
    return image._step(steps.Read(as_gray), _from_skimage=True, _revalued=bool(as_gray))
