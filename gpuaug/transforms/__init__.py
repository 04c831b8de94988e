"""torchvision v2's transforms, recorded per sample and run a batch at a time."""

from gpuaug.transforms.arguments import InterpolationMode
from gpuaug.transforms.base import Transform
from gpuaug.transforms.colour.adjustments import (
    RGB,
    ColorJitter,
    Grayscale,
    RandomAdjustSharpness,
    RandomAutocontrast,
    RandomChannelPermutation,
    RandomEqualize,
    RandomGrayscale,
    RandomInvert,
    RandomPhotometricDistort,
    RandomPosterize,
    RandomSolarize,
)
from gpuaug.transforms.colour.custom import Lambda
from gpuaug.transforms.colour.noise import JPEG, GaussianBlur, GaussianNoise, RandomErasing
from gpuaug.transforms.colour.values import (
    ConvertImageDtype,
    Normalize,
    PILToTensor,
    ToDtype,
    ToImage,
    ToPureTensor,
    ToTensor,
)
from gpuaug.transforms.containers import Compose, RandomApply, RandomChoice, RandomOrder, Views
from gpuaug.transforms.geometry.affine import (
    Geometric,
    RandomAffine,
    RandomHorizontalFlip,
    RandomRotation,
    RandomVerticalFlip,
    RandomZoom,
)
from gpuaug.transforms.geometry.crops import (
    CenterCrop,
    RandomCrop,
    RandomIoUCrop,
    RandomResizedCrop,
    SanitizeBoundingBoxes,
)
from gpuaug.transforms.geometry.distortions import ElasticTransform, RandomPerspective
from gpuaug.transforms.geometry.sizing import (
    Letterbox,
    Pad,
    RandomResize,
    RandomShortestSize,
    RandomZoomOut,
    Resize,
    ScaleJitter,
)
from gpuaug.transforms.mixing.mixers import CutMix, MixUp, Mosaic
from gpuaug.transforms.policies import (
    AutoAugment,
    AutoAugmentPolicy,
    RandAugment,
    TrivialAugmentWide,
)

__all__ = [
    "JPEG",
    "RGB",
    "AutoAugment",
    "AutoAugmentPolicy",
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "ConvertImageDtype",
    "CutMix",
    "ElasticTransform",
    "GaussianBlur",
    "GaussianNoise",
    "Geometric",
    "Grayscale",
    "InterpolationMode",
    "Lambda",
    "Letterbox",
    "MixUp",
    "Mosaic",
    "Normalize",
    "PILToTensor",
    "Pad",
    "RandAugment",
    "RandomAdjustSharpness",
    "RandomAffine",
    "RandomApply",
    "RandomAutocontrast",
    "RandomChannelPermutation",
    "RandomChoice",
    "RandomCrop",
    "RandomEqualize",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomInvert",
    "RandomIoUCrop",
    "RandomOrder",
    "RandomPerspective",
    "RandomPhotometricDistort",
    "RandomPosterize",
    "RandomResize",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomShortestSize",
    "RandomSolarize",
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
    "TrivialAugmentWide",
    "Views",
]
