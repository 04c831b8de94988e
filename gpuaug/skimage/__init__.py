"""scikit-image's `imread`, `rotate`, `rescale`, `resize` and `warp`, recorded instead of computed.

Each takes scikit-image's arguments and gives a `gpuaug.Image`, which slices, transposes and does
arithmetic like the array it stands for. An option that cannot be recorded is handed to
scikit-image itself, with a warning. `io` and `transform` hold the same functions.
"""

from gpuaug.skimage import io, transform
from gpuaug.skimage.io import imread
from gpuaug.skimage.transform import rescale, resize, rotate, warp

__all__ = ["imread", "io", "rescale", "resize", "rotate", "transform", "warp"]
