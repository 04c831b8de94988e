"""Turns torchvision's transforms, v1 or v2, into gpuaug's."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from gpuaug import transforms as ours
from gpuaug._errors import warn_once
from gpuaug.plan.ops import Cast, ClipBoxes, Op, Present
from gpuaug.samples.annotations import Boxes
from gpuaug.samples.columns import CLIPPED_ANYWAY
from gpuaug.samples.tracks import Plan
from gpuaug.transforms.base import Transform
from gpuaug.translation.foreign import Foreign, is_torchvisions_own

_CONTAINERS = ("Compose", "RandomApply", "RandomChoice", "RandomOrder")
# Where torchvision keeps an argument under another name, or in another form.
_STORED_OTHERWISE: dict[tuple[str, str], Callable[[Any], Any]] = {
    ("CutMix", "labels_getter"): lambda step: _labels_getter(step),
    ("MixUp", "labels_getter"): lambda step: _labels_getter(step),
    ("RandomCrop", "padding"): lambda step: _crop_padding(step),
    ("RandomErasing", "value"): lambda step: "random" if step.value is None else step.value,
    ("RandomIoUCrop", "sampler_options"): lambda step: step.options,
}


def translate(step: Any) -> Transform:
    """The transform that does what `step` does. With no translation, `step` runs as it is."""
    _refuse_what_cannot_run(step)
    kind = type(step)
    if kind is torch.nn.Sequential or kind is torch.nn.Identity:
        return ours.Compose(step if kind is torch.nn.Sequential else ())
    if not is_torchvisions_own(kind):
        return Foreign(step, "has no translation")
    name = kind.__name__
    if name in _REWRITTEN:
        return _REWRITTEN[name](step)
    # torchvision's Lambda may move pixels, which gpuaug's must not.
    if name == "Lambda" or name not in ours.__all__ or name == "Transform":
        return Foreign(step, "has no translation")
    try:
        return getattr(ours, name)(**_arguments(step))
    except (AttributeError, TypeError, ValueError) as error:
        if name in (*_CONTAINERS, "SanitizeBoundingBoxes", "CutMix", "MixUp"):
            raise
        return Foreign(step, f"cannot be translated ({str(error).rstrip('.')})")


def _refuse_what_cannot_run(step: Any) -> None:
    name = type(step).__name__
    if isinstance(step, type):
        raise TypeError(f"{step.__name__} is a class. Make a transform of it: {step.__name__}().")
    if not callable(step):
        raise TypeError(f"A transform must be callable, unlike {step!r}. Put a list in Compose.")
    if any(base.__module__.startswith("albumentations.") for base in type(step).__mro__):
        raise TypeError(
            f"Albumentations' {name} cannot be translated. Rewrite it with gpuaug.transforms, by "
            "the table in docs/migrate-albumentations.md."
        )
    if name in ("FiveCrop", "TenCrop") and is_torchvisions_own(type(step)):
        raise TypeError(
            f"{name} makes several images of one. Use gpuaug.transforms.Views, with a transform "
            "for each crop, or crop the finished batch in batch_transform=."
        )


def _arguments(step: Any) -> dict[str, Any]:
    """Every argument of `step`'s constructor, so that none can be lost in silence."""
    name = type(step).__name__
    return {
        key: read(step) if (read := _STORED_OTHERWISE.get((name, key))) else getattr(step, key)
        for key in _parameters(type(step))
    }


def _parameters(kind: type) -> list[str]:
    parameters = inspect.signature(kind).parameters.values()
    return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _crop_padding(step: Any) -> Any:
    if step.padding is None or ".v2." not in type(step).__module__:
        return step.padding
    left, right, top, bottom = step.padding
    return left, top, right, bottom


def _labels_getter(step: Any) -> Any:
    getter = step._labels_getter
    return "default" if getter.__module__ == "torchvision.transforms.v2._utils" else getter


def _classification_preset(step: Any) -> Transform:
    """What `weights.transforms()` gives for torchvision's classifiers."""
    resize = ours.Resize(step.resize_size, step.interpolation, antialias=step.antialias)
    normalize = ours.Normalize(step.mean, step.std)
    return ours.Compose([resize, ours.CenterCrop(step.crop_size), ours.ToTensor(), normalize])


class _Fixed(Transform):
    def __init__(self, *ops: Op) -> None:
        self.ops = ops

    def _extend(self, plan: Plan) -> None:
        plan.add(*self.ops)


def _set_clamping_mode(step: Any) -> Transform:
    if step.clamping_mode is None:
        warn_once(CLIPPED_ANYWAY)
    return _Fixed()


def _to_pil_image(step: Any) -> Transform:
    if step.mode in (None, "L", "RGB", "RGBA"):
        return _Fixed(Cast(255, scale=True), Present("pil"))
    return Foreign(step, f"has no translation for mode {step.mode!r}")


class _ConvertBoxes(Transform):
    def __init__(self, format: Any) -> None:
        self.format = Boxes((), format=format)._format

    def _extend(self, plan: Plan) -> None:
        for track in plan.tracks:
            for row in plan.rows if isinstance(track.leaf, Boxes) else ():
                track.leaves[row] = boxes = track.leaves[row]._copy()
                boxes._format = self.format


_REWRITTEN: dict[str, Callable[[Any], Transform]] = {
    "ClampBoundingBoxes": lambda step: _Fixed(ClipBoxes()),
    "ConvertBoundingBoxFormat": lambda step: _ConvertBoxes(step.format),
    "Identity": lambda step: ours.Compose(()),
    "ImageClassification": _classification_preset,
    "ObjectDetection": lambda step: ours.ToTensor(),
    "SetClampingMode": _set_clamping_mode,
    "ToPILImage": _to_pil_image,
}
