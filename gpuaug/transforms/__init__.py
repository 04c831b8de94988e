"""torchvision v2's transforms, recorded per sample and run a batch at a time."""

import sys as _sys
from typing import Any as _Any

from gpuaug.transforms import functional as functional
from gpuaug.transforms.arguments import InterpolationMode
from gpuaug.transforms.base import Transform
from gpuaug.transforms.colour.adjustments import (
    RGB,
    ColorJitter,
    Grayscale,
    Lambda,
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
from gpuaug.transforms.functional import dispatch as _dispatch
from gpuaug.transforms.geometry.affine import (
    ElasticTransform,
    Geometric,
    RandomAffine,
    RandomHorizontalFlip,
    RandomPerspective,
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
from gpuaug.transforms.geometry.multicrop import FiveCrop, TenCrop
from gpuaug.transforms.geometry.sizing import (
    Letterbox,
    Pad,
    PadToSize,
    RandomResize,
    RandomShortestSize,
    RandomZoomOut,
    Resize,
    ScaleJitter,
)
from gpuaug.transforms.mixing.mixers import CutMix, MixUp, Mosaic
from gpuaug.transforms.policies import (
    AugMix,
    AutoAugment,
    AutoAugmentPolicy,
    RandAugment,
    TrivialAugmentWide,
)

__all__ = [
    "JPEG", "RGB", "AugMix", "AutoAugment", "AutoAugmentPolicy", "CenterCrop", "ColorJitter",
    "Compose", "ConvertImageDtype", "CutMix", "ElasticTransform", "FiveCrop", "GaussianBlur",
    "GaussianNoise", "Geometric", "Grayscale", "InterpolationMode", "Lambda", "Letterbox", "MixUp",
    "Mosaic", "Normalize", "PILToTensor", "Pad", "PadToSize", "RandAugment",
    "RandomAdjustSharpness", "RandomAffine", "RandomApply", "RandomAutocontrast",
    "RandomChannelPermutation", "RandomChoice", "RandomCrop", "RandomEqualize", "RandomErasing",
    "RandomGrayscale", "RandomHorizontalFlip", "RandomInvert", "RandomIoUCrop", "RandomOrder",
    "RandomPerspective", "RandomPhotometricDistort", "RandomPosterize", "RandomResize",
    "RandomResizedCrop", "RandomRotation", "RandomShortestSize", "RandomSolarize",
    "RandomVerticalFlip", "RandomZoom", "RandomZoomOut", "Resize", "SanitizeBoundingBoxes",
    "ScaleJitter", "TenCrop", "ToDtype", "ToImage", "ToPureTensor", "ToTensor", "Transform",
    "TrivialAugmentWide", "Views",
]  # fmt: skip

for _kind in (
    ColorJitter, ElasticTransform, GaussianBlur, RandomAffine, RandomCrop, RandomErasing,
    RandomPerspective, RandomResizedCrop, RandomRotation,
):  # fmt: skip
    _kind.get_params = _dispatch.get_params_of(_kind.__name__)  # type: ignore[union-attr]

# So that changing "torchvision" to "gpuaug" is all that an import needs.
v2 = transforms = _sys.modules[f"{__name__}.v2"] = _sys.modules[__name__]
_sys.modules[f"{__name__}.v2.functional"] = functional


def __getattr__(name: str) -> _Any:
    """torchvision's other classes, which a container translates, and helpers for your own."""
    if name == "_setup_size":
        return _dispatch.CLASSES_V1.real(name, name)
    if name in ("ClampBoundingBoxes", "ConvertBoundingBoxFormat", "Identity", "ToPILImage"):
        kind = _dispatch.CLASSES_V2.real(name, name)  # Translated at once, to take leaves.
        return lambda *arguments, **options: Compose([kind(*arguments, **options)])
    if name[0].isupper() or name.startswith(("_utils", "query_", "has_a", "get_")):
        return _dispatch.CLASSES_V2.real(name, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
