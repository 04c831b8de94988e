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
from gpuaug.transforms.colour import (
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
from gpuaug.transforms.containers import Compose, RandomApply, RandomChoice, RandomOrder, Views
from gpuaug.transforms.crops import (
    CenterCrop,
    RandomCrop,
    RandomIoUCrop,
    RandomResizedCrop,
    SanitizeBoundingBoxes,
)
from gpuaug.transforms.custom import Lambda
from gpuaug.transforms.distortions import ElasticTransform, RandomPerspective
from gpuaug.transforms.mixing import CutMix, MixUp, Mosaic
from gpuaug.transforms.noise import JPEG, GaussianBlur, GaussianNoise, RandomErasing
from gpuaug.transforms.policies import (
    AutoAugment,
    AutoAugmentPolicy,
    RandAugment,
    TrivialAugmentWide,
)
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
