"""scikit-image, with the calls that datasets make recorded instead of computed.

Each takes scikit-image's arguments and gives a `gpuaug.Image`, which slices, transposes and does
arithmetic like the array it stands for. Any other name, and any option that cannot be recorded, is
handed to scikit-image itself, with a warning.
"""

import sys

from gpuaug.skimage import color, exposure, filters, io, steps, transform, util
from gpuaug.skimage.io import imread
from gpuaug.skimage.transform import rescale, resize, rotate, warp
from gpuaug.skimage.util import img_as_float, img_as_float32, img_as_ubyte

__all__ = [
    "color", "exposure", "filters", "img_as_float", "img_as_float32", "img_as_ubyte", "imread",
    "io", "rescale", "resize", "rotate", "transform", "util", "warp",
]  # fmt: skip

_library = steps.library("")
__getattr__ = _library.passes

for _name in ("data", "draw", "feature", "measure", "morphology", "restoration", "segmentation"):
    globals()[_name] = sys.modules[f"{__name__}.{_name}"] = _library.submodule(_name)
