"""torchvision's functionals, v1 and v2. They record on leaves, and are its own on all else.

Any other name is torchvision's, and computes the pixels of a leaf that it is given.
"""

from gpuaug.transforms.arguments import InterpolationMode as InterpolationMode
from gpuaug.transforms.functional import geometry, values
from gpuaug.transforms.functional.dispatch import RECORDED, TORCHVISION

globals().update(RECORDED)
hflip, vflip, elastic_transform = geometry.horizontal_flip, geometry.vertical_flip, geometry.elastic
to_grayscale, get_image_num_channels = values.rgb_to_grayscale, values.get_num_channels

__getattr__ = TORCHVISION.passes
