"""torchvision's functionals, v1 and v2. They record on leaves, and are its own on all else.

Any other name is torchvision's, and computes the pixels of a leaf that it is given.
"""

# ruff: noqa: F401

from gpuaug.transforms.arguments import InterpolationMode
from gpuaug.transforms.functional.dispatch import TORCHVISION
from gpuaug.transforms.functional.geometry import (
    affine,
    center_crop,
    crop,
    elastic,
    five_crop,
    horizontal_flip,
    pad,
    perspective,
    resize,
    resized_crop,
    rotate,
    ten_crop,
    vertical_flip,
)
from gpuaug.transforms.functional.values import (
    _is_pil_image,
    adjust_brightness,
    adjust_contrast,
    adjust_gamma,
    adjust_hue,
    adjust_saturation,
    adjust_sharpness,
    autocontrast,
    convert_image_dtype,
    equalize,
    erase,
    gaussian_blur,
    gaussian_noise,
    get_dimensions,
    get_image_size,
    get_num_channels,
    get_size,
    grayscale_to_rgb,
    invert,
    jpeg,
    normalize,
    permute_channels,
    pil_to_tensor,
    posterize,
    rgb_to_grayscale,
    solarize,
    to_dtype,
    to_image,
    to_pil_image,
    to_tensor,
)

hflip, vflip, elastic_transform = horizontal_flip, vertical_flip, elastic
to_grayscale, get_image_num_channels = rgb_to_grayscale, get_num_channels

__getattr__ = TORCHVISION.passes
