"""Turns Hugging Face's image processors into transforms that can also be called as they are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from gpuaug import transforms as ours
from gpuaug._errors import BadSample, Misuse
from gpuaug.plan.ops import Colour, Fill, crop
from gpuaug.plan.steps.channels import GreyToRgb
from gpuaug.samples.arrays import forms, formulas
from gpuaug.samples.calls import Library
from gpuaug.samples.leaves import Image
from gpuaug.samples.maps import Mask
from gpuaug.samples.tracks import Plan
from gpuaug.transforms.arguments import BILINEAR
from gpuaug.transforms.base import Transform
from gpuaug.transforms.geometry import warps
from gpuaug.translation.foreign import Foreign
from gpuaug.translation.libraries import Fixed, Native, Untranslatable, translate

# Those that resize, crop, rescale and normalize in the usual way.
MODELS = ("Bit", "Blip", "CLIP", "DeiT", "DINOv3ViT", "MobileNetV1", "Segformer", "Siglip", "ViT")
_IGNORED = 255


class _StandIn(Transform):
    """Answers for its `_processor` in all else, as in `.size` and `.save_pretrained`."""

    _processor: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._processor, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name.startswith("_") or name == "name"
        super().__setattr__(name, value) if is_own else setattr(self._processor, name, value)

    def preprocess(self, *arguments: Any, **options: Any) -> Any:
        return self(*arguments, **options)


class untranslated(_StandIn, Foreign):
    """Any other processor. As a step it takes one image; called, it takes what it always does."""

    @property
    def _processor(self) -> Any:  # type: ignore[override]
        return self._step.function

    @staticmethod
    def _call(step: Any, given: Sequence[Any]) -> Sequence[Any]:
        return [step(images=given[0], return_tensors="pt")["pixel_values"][0]]

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return Library("transformers").compute(self._processor, self.name, arguments, options)


class _Processor(_StandIn):
    def __init__(self, processor: Any) -> None:
        name, options = type(processor).__name__, processor.to_dict()
        self._processor, self._variants = processor, dict[str, Transform]()
        self._settings = repr(vars(processor))
        self._takes_maps = name.startswith("Segformer")
        self._converts = options.get("do_convert_rgb")
        if options.get("do_pad"):
            raise Untranslatable("do_pad")
        steps: list[Transform] = []
        if self._takes_maps and options.get("do_reduce_labels"):
            steps.append(Native(_reduce_labels, processor))
        if options.get("do_resize"):
            steps.append(_resize(dict(processor.size), processor.resample))
        if options.get("do_center_crop") and not self._takes_maps:
            steps.append(Native(partial(_center_crop, dict(processor.crop_size)), processor))
        if self._converts:
            steps.append(Native(_to_rgb, processor))
        # It multiplies whatever it is given, so floats in [0, 1] are scaled a second time.
        scale = processor.rescale_factor if options.get("do_rescale") else 1.0
        steps += [Fixed(Colour((scale,))), ours.ToImage()]
        if options.get("do_normalize"):
            steps.append(ours.Normalize(processor.image_mean, processor.image_std))
        self._steps = ours.Compose(steps)

    def _extend(self, plan: Plan) -> None:
        (self._variant({}) or self._steps)._extend(plan)

    def _replay(self, plan: Plan, steps: Sequence[Transform]) -> None:
        self._steps._extend(plan)
        if isinstance(plan.tracks[0].leaf, Image):
            plan.add(forms.current_form(plan)._replace(axes="CHW"))

    def __call__(  # type: ignore[override]
        self, images: Any, segmentation_maps: Any = None, return_tensors: Any = None, **options: Any
    ) -> Any:
        from transformers import BatchFeature

        if variant := self._variant({k: v for k, v in options.items() if v is not None}):
            maps = () if segmentation_maps is None else (segmentation_maps,)
            return variant(images, *maps, return_tensors=return_tensors)
        results = {"pixel_values": _each(images, self._image, return_tensors)}
        if segmentation_maps is not None:
            if not self._takes_maps:
                raise Misuse(
                    f"{self!r} takes no segmentation_maps. To have masks follow its geometry, "
                    "return them as gpuaug.Mask and pass it as the loader's transform=."
                )
            results["labels"] = _each(segmentation_maps, self._labels, return_tensors)
        return BatchFeature(results)

    def _variant(self, options: dict[str, Any]) -> Any:
        """Another translation, if a call has options or the processor has been changed since."""
        settings = repr(vars(self._processor))
        if settings == self._settings and not options:
            return None
        if (key := settings + repr(options)) not in self._variants:
            if unknown := [name for name in options if not hasattr(self._processor, name)]:
                raise Misuse(f"{self!r} has no option {unknown}. Leave it out of the call.")
            self._variants[key] = translate(type(self._processor)(**self.to_dict() | options))
        return self._variants[key]

    def _image(self, image: Any) -> Image:
        axis = None
        if isinstance(image, np.ndarray | torch.Tensor) and image.ndim == 3:
            layout = getattr(self._processor, "input_data_format", None)
            axis = 0 if (layout == "channels_first" if layout else len(image) in (1, 3, 4)) else -1
        elif self._converts and isinstance(mode := getattr(image, "mode", None), str):
            if "A" in mode:  # What shows through differs from one release to the next.
                (pixels,) = untranslated(self._processor)(image, return_tensors="pt").pixel_values
                return Image(pixels)
            image = image if mode == "RGB" else image.convert("RGB")
        return self._record([Image(image, channel_axis=axis)])[0]

    def _labels(self, ids: Any) -> Mask:
        return self._record([Mask(ids).long()])[0]

    def __repr__(self) -> str:
        return type(self._processor).__name__


def _each(given: Any, record: Callable[[Any], Any], stacks: Any) -> Any:
    """A list of leaves or, in place of a stack of one, that leaf with a first axis."""
    is_stack = isinstance(given, np.ndarray | torch.Tensor) and given.ndim == 4
    leaves = list(map(record, given if is_stack or isinstance(given, list | tuple) else [given]))
    return leaves[0][None] if stacks and len(leaves) == 1 else leaves


def _to_rgb(plan: Plan, processor: Any) -> None:
    for track in (track for track in plan.tracks if isinstance(track.leaf, Image)):
        if track.leaf._reading.part and any(each.header.has_palette for each in track.sources):
            raise BadSample(
                f"{type(processor).__name__} was given a palette's indices. Call .convert('RGB') "
                "on the image, or return gpuaug.Image(path).",
                plan.source,
            )
    plan.add(GreyToRgb())


def _resize(size: dict[str, int], resample: Any) -> Transform:
    if set(size) not in ({"height", "width"}, {"shortest_edge"}):
        raise Untranslatable(f"size={size}")
    sides = size.get("shortest_edge") or (size["height"], size["width"])
    try:
        return ours.Resize(sides, BILINEAR if resample is None else resample)
    except ValueError as error:
        raise Untranslatable(error) from error


def _center_crop(size: dict[str, int], plan: Plan, processor: Any) -> None:
    sizes = warps.for_each(plan, (size["height"], size["width"]))
    # Where padding is odd, those built on torchvision put the extra pixel last, and others first.
    backend = getattr(processor, "backend", None)
    is_last = backend == "torchvision" or type(processor).__name__.endswith("Fast")
    spare = (plan.sizes - sizes)[:, ::-1]
    before = (np.trunc if is_last else np.floor)(spare / 2)
    fits = (spare >= 0).all(1)
    warps.pad(plan.where(~fits), -before[~fits], (before - spare)[~fits], Fill())
    plan.where(fits).add(crop(before[fits], sizes[fits]))


def _reduce_labels(plan: Plan, _: Any) -> None:
    formulas.relabel(plan, formulas.Formula().then(_reduced))


def _reduced(ids: np.ndarray) -> np.ndarray:
    return np.where((ids == 0) | (ids == _IGNORED), _IGNORED, ids - 1)


# Pillow's processors end in Pil from transformers 5 on, and torchvision's in Fast before it.
STEPS = {f"{m}ImageProcessor{kind}": _Processor for m in MODELS for kind in ("", "Fast", "Pil")}
