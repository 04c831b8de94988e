"""Turns torchvision's transforms, v1 or v2, into gpuaug's."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuaug import transforms as ours
from gpuaug._errors import warn_once
from gpuaug.plan.ops import Cast, ClipBoxes, DropSmallBoxes, Present
from gpuaug.samples.annotations import Boxes, Keypoints, MovedBoxes
from gpuaug.samples.columns import CLIPPED_ANYWAY, Column, Table
from gpuaug.samples.maps import Masks
from gpuaug.samples.planning import kept_rows
from gpuaug.samples.tracks import Plan, outline, rerooted
from gpuaug.transforms.base import Transform
from gpuaug.translation.libraries import Fixed, Untranslatable

_CONTAINERS = ("RandomApply", "RandomChoice", "RandomOrder")
# Where torchvision keeps an argument under another name, or in another form.
_STORED_OTHERWISE: dict[tuple[str, str], Callable[[Any], Any]] = {
    ("CutMix", "labels_getter"): lambda step: _labels_getter(step),
    ("MixUp", "labels_getter"): lambda step: _labels_getter(step),
    ("RandomCrop", "padding"): lambda step: _crop_padding(step),
    ("RandomErasing", "value"): lambda step: "random" if step.value is None else step.value,
    ("RandomIoUCrop", "sampler_options"): lambda step: step.options,
}


def _namesake(step: Any) -> Transform:
    name = type(step).__name__
    try:
        return getattr(ours, name)(**_arguments(step))
    except (AttributeError, TypeError, ValueError) as error:
        if name in (*_CONTAINERS, "SanitizeBoundingBoxes", "CutMix", "MixUp"):
            raise
        raise Untranslatable(error) from error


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


def _set_clamping_mode(step: Any) -> Transform:
    if step.clamping_mode is None:
        warn_once(CLIPPED_ANYWAY)
    return Fixed()


def _to_pil_image(step: Any) -> Transform:
    if step.mode in (None, "L", "RGB", "RGBA"):
        return Fixed(Cast(255, scale=True), Present("pil"))
    raise Untranslatable(f"mode {step.mode!r}")


class _ConvertBoxes(Transform):
    def __init__(self, format: Any) -> None:
        self.format = Boxes((), format=format)._format

    def _extend(self, plan: Plan) -> None:
        for track in plan.tracks:
            for row in plan.rows if isinstance(track.leaf, Boxes) else ():
                track.leaves[row] = track.leaves[row]._in_format(self.format)


class _Pipeline(ours.Compose):
    """Called in `__getitem__`, it gives back boxes that came as tv_tensors as real ones."""

    def __call__(self, *inputs: Any) -> Any:
        table = Table([super().__call__(*inputs)], [0], implicit=False, recording=True)
        real: dict[Column, Any] = {}
        for column in table.leaves:
            if isinstance(column.leaf, Boxes) and column.leaf._canvas:
                real |= _real_boxes(column)
        return table.nest.sample(0, lambda column: real.get(column, column.values[0]))


def _real_boxes(column: Column) -> dict[Column, Any]:
    """As in torchvision, a box that is lost has no size, until it is sanitized with its fields."""
    from torchvision.tv_tensors import BoundingBoxes

    track = outline(column.leaf)
    moved, real = MovedBoxes(track), {}
    (boxes,) = track.leaf._as_given(moved, track.sizes)
    boxes[~moved.keep] = 0
    if any(type(op) is DropSmallBoxes for _, op in track.ops):
        column.adopt_labels()
        boxes, picks = boxes[moved.keep], track.leaf._rows_of(moved.keep)
        real = {field: _picked(field.values[0], picks) for _, field in column.fields}
    options = {"format": track.leaf._format, "canvas_size": tuple(track.sizes[0].tolist())}
    return {**real, column: BoundingBoxes(boxes, **options)}


def _picked(field: Any, picks: np.ndarray) -> Any:
    if isinstance(field, Masks):
        return Masks(kept) if isinstance(kept := field[picks], np.ndarray) else kept
    if not isinstance(field, Keypoints):
        return kept_rows(field, picks)
    root = field._with(_points=field._points[picks], _history=None)
    return root._with_history(rerooted(field._history, root))


STEPS: dict[str, Callable[[Any], Transform]] = {
    # torchvision's Lambda may move pixels, which gpuaug's must not.
    **dict.fromkeys(set(ours.__all__) - {"Lambda", "Transform"}, _namesake),
    "Compose": lambda step: _Pipeline(step.transforms),
    "Sequential": ours.Compose,
    "ClampBoundingBoxes": lambda step: Fixed(ClipBoxes()),
    "ConvertBoundingBoxFormat": lambda step: _ConvertBoxes(step.format),
    "Identity": lambda step: ours.Compose(()),
    "ImageClassification": _classification_preset,
    "ObjectDetection": lambda step: ours.ToTensor(),
    "SetClampingMode": _set_clamping_mode,
    "ToPILImage": _to_pil_image,
}
