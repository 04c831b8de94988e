"""torchvision v2's transforms, recorded per sample and run a batch at a time."""

from gpuaug.transforms.affine import (
    Geometric,
    RandomAffine,
    RandomHorizontalFlip,
    RandomRotation,
    RandomVerticalFlip,
    RandomZoom,
)
from gpuaug.transforms.arguments import InterpolationMode
from gpuaug.transforms.base import Transform
from gpuaug.transforms.containers import Compose, RandomApply, RandomChoice, RandomOrder, Views
from gpuaug.transforms.crops import (
    CenterCrop,
    RandomCrop,
    RandomIoUCrop,
    RandomResizedCrop,
    SanitizeBoundingBoxes,
)
from gpuaug.transforms.distortions import ElasticTransform, RandomPerspective
from gpuaug.transforms.sizing import (
    Letterbox,
    Pad,
    RandomResize,
    RandomShortestSize,
    RandomZoomOut,
    Resize,
    ScaleJitter,
)
from gpuaug.transforms.values import (
    ConvertImageDtype,
    Normalize,
    PILToTensor,
    ToDtype,
    ToImage,
    ToPureTensor,
    ToTensor,
)

__all__ = [
    "CenterCrop",
    "Compose",
    "ConvertImageDtype",
    "ElasticTransform",
    "Geometric",
    "InterpolationMode",
    "Letterbox",
    "Normalize",
    "PILToTensor",
    "Pad",
    "RandomAffine",
    "RandomApply",
    "RandomChoice",
    "RandomCrop",
    "RandomHorizontalFlip",
    "RandomIoUCrop",
    "RandomOrder",
    "RandomPerspective",
    "RandomResize",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomShortestSize",
    "RandomVerticalFlip",
    "RandomZoom",
    "RandomZoomOut",
    "Resize",
    "SanitizeBoundingBoxes",
    "ScaleJitter",
    "ToDtype",
    "ToImage",
    "ToPureTensor",
    "ToTensor",
    "Transform",
    "Views",
]
