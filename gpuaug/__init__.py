"""Decode and augment images on the GPU, behind PyTorch's DataLoader interface.

The names here are public, with those in `transforms`, `datasets`, `skimage`, `pil` and `cv2`. Every
other module is private.
"""

from gpuaug import cv2 as cv2  # Not in `__all__`, where it would hide the user's own.
from gpuaug import datasets, pil, skimage, transforms
from gpuaug._errors import GpuaugWarning, SampleError, StallError
from gpuaug.codecs.limits import limits
from gpuaug.datasets.tiles import Stitcher
from gpuaug.diagnosis import diagnose, preview, profile, show
from gpuaug.loader import DataLoader
from gpuaug.plan.draws import rng
from gpuaug.samples.annotations import Boxes, Keypoints
from gpuaug.samples.collate import pad_collate
from gpuaug.samples.geometry import Geometry
from gpuaug.samples.leaves import Group, Image
from gpuaug.samples.maps import Depth, Mask, Masks
from gpuaug.storage import Cache
from gpuaug.translation.libraries import translate

__version__ = "0.3.0"

__all__ = [
    "Boxes",
    "Cache",
    "DataLoader",
    "Depth",
    "Geometry",
    "GpuaugWarning",
    "Group",
    "Image",
    "Keypoints",
    "Mask",
    "Masks",
    "SampleError",
    "StallError",
    "Stitcher",
    "datasets",
    "diagnose",
    "limits",
    "pad_collate",
    "pil",
    "preview",
    "profile",
    "rng",
    "show",
    "skimage",
    "transforms",
    "translate",
]
