"""tv_tensors with a shape and no values, which note the functionals that are called on them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuaug.samples.annotations import Boxes, Keypoints
from gpuaug.samples.arrays.forms import form_of
from gpuaug.samples.leaves import Image
from gpuaug.samples.tracks import Track, outline

_LEAF = "_gpuaug_blank"


class Outline(NamedTuple):
    """A leaf's kind of tv_tensor, and its canvas."""

    kind: str
    size: tuple[int, int]
    channels: int = 1
    dtype: np.dtype = np.dtype(np.uint8)

    def tensor(self, leaf: Image | None = None) -> torch.Tensor:
        from torchvision import tv_tensors

        blank = np.zeros((), self.dtype)
        shapes = {"Image": (self.channels, *self.size), "Mask": self.size, "KeyPoints": (1, 2)}
        shape, dtype = shapes.get(self.kind, (1, 4)), torch.from_numpy(blank).dtype
        options: Any = {"canvas_size": self.size} if shape in ((1, 2), (1, 4)) else {}
        options |= {"format": "XYXY"} if self.kind == "BoundingBoxes" else {}
        values = torch.empty(shape, dtype=dtype, device="meta")
        tensor = getattr(tv_tensors, self.kind)(values, **options)
        if leaf is None:
            leaf = Image(np.broadcast_to(blank, (*self.size, self.channels)), channel_axis=-1)
        setattr(tensor, _LEAF, (leaf, tensor._version))
        return tensor


def outlines(track: Track, kind: str | None = None) -> list[Outline]:
    kinds = {Image: "Image", Boxes: "BoundingBoxes", Keypoints: "KeyPoints"}
    kind = kind or kinds.get(type(track.leaf), "Mask")
    form = form_of(track)[1:3] if kind == "Image" else ()
    return [Outline(kind, (height, width), *form) for height, width in track.sizes.tolist()]


def is_hollow(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(value, _LEAF)


def _leaf_of(tensor: Any) -> Image:
    leaf, version = getattr(tensor, _LEAF)
    if tensor._version != version:
        raise ValueError("it was changed in place")
    return leaf


def after(function: Callable[[Any], Any], tensor: Any) -> Any:
    """The result of a functional of one argument."""
    result = function(_leaf_of(tensor))
    if not isinstance(result, Image):
        return result
    return outlines(outline(result), type(tensor).__name__)[0].tensor(result)


def steps_of(tensor: Any) -> list[Any]:
    """What was recorded on the way to a hollow tensor. It raises for any other value."""
    leaf, steps = _leaf_of(tensor), list[Any]()
    while leaf._history:
        steps.insert(0, leaf._history.recording.step)
        (leaf,) = leaf._history.recording.inputs
    return steps
