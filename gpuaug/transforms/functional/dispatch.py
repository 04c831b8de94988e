"""Has a functional record on a leaf, and be torchvision's own on anything else."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gpuaug._errors import Misuse
from gpuaug.samples import nest
from gpuaug.samples.annotations import Annotation
from gpuaug.samples.arrays.forms import form_of, present
from gpuaug.samples.calls import Library, NotRecordable, say_computed
from gpuaug.samples.leaves import Image, Leaf, PixelLeaf
from gpuaug.samples.maps import Map
from gpuaug.samples.sources import as_array, is_pil_image
from gpuaug.samples.tracks import outline
from gpuaug.transforms import conversion
from gpuaug.transforms.arguments import InterpolationMode
from gpuaug.transforms.functional import hollow

_V1 = Library("torchvision.transforms.functional")
CLASSES_V2 = Library("torchvision.transforms.v2")
CLASSES_V1 = Library("torchvision.transforms.transforms")
# v2 takes all that v1 does, but warns that these are deprecated, or lacks them.
_FROM_V1 = ("to_tensor", "get_image_size", "_is_pil_image")
_NAMES_OF_THE_INPUT = ("img", "inpt", "image", "tensor", "pic")


class _Torchvision(Library):
    def real(self, name: str, use: str) -> Any:
        return _V1.real(name, use) if name in _FROM_V1 else super().real(name, use)

    def compute(self, function: Any, use: str, arguments: Any, options: Any) -> Any:
        def theirs(value: Any) -> Any:
            if isinstance(value, InterpolationMode):
                return _V1.real("InterpolationMode", use)(value.value)
            if isinstance(value, PixelLeaf):
                say_computed(use)
            return conversion.presented(*conversion.to_give(value._track(), False, arrays=False))

        given, named = nest.replace((arguments, options), Leaf | InterpolationMode, theirs)
        result = function(*given, **named)
        is_picture = is_pil_image(result) or getattr(result, "ndim", 0) == 3
        if not (arguments and isinstance(leaf := arguments[0], Image) and is_picture):
            return result
        # A leaf again, since the other samples of its batch may have skipped this call.
        axes = "HWC"[: np.ndim(result)] if is_pil_image(result) else "CHW"
        new = leaf._holding(as_array(result), axes)
        new = as_pil(new) if is_pil_image(result) else present(new, kind="tensor", lays_out=True)
        leaf.__dict__ = new.__dict__ if result is given[0] else leaf.__dict__
        return new


TORCHVISION = _Torchvision("torchvision.transforms.v2.functional")
RECORDED: dict[str, Callable[..., Any]] = {}
"""The functionals that `on_leaves` and `on_images` have made, by name."""


def as_pil(leaf: Any) -> Any:
    # A call to a layer above this one: Pillow's stand-in is made of transforms.
    from gpuaug.pil.methods import PillowMethods

    return leaf._step(present.step(kind="pil", lays_out=True), _dialect=PillowMethods)


def _records_on(kind: type, function: Callable[..., Any]) -> Callable[..., Any]:
    @TORCHVISION.records
    @functools.wraps(function)
    def record(inpt: Any, /, *arguments: Any, **options: Any) -> Any:
        if isinstance(inpt, Map) and kind is Image:  # Such as `invert`, or `erase`.
            axes = inpt._form().axes
            image = Image._from_array(inpt._lent(f"{function.__name__} of a map"), axes)
            result = function(image, *arguments, **options)
            new = inpt._holding(result._array(), axes)._with(_dialect=inpt._dialect)
            inpt.__dict__ = new.__dict__ if result is image else inpt.__dict__
            return new
        if not isinstance(inpt, kind):
            raise NotRecordable(f"a {type(inpt).__name__}")
        if isinstance(inpt, Annotation) and not (inpt._canvas or inpt._history):
            raise Misuse(
                f"{function.__name__} needs to know the canvas of {inpt!r}. Give it a tv_tensor, "
                "which has a canvas_size, or use a transform on it and its image together."
            )
        return function(inpt, *arguments, **options)

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        inputs = [options.pop(name) for name in _NAMES_OF_THE_INPUT if name in options]
        inpt, *rest = *inputs, *arguments
        if hollow.is_hollow(inpt):
            return hollow.after(lambda leaf: function(leaf, *rest, **options), inpt)
        return record(inpt, *rest, **options)

    RECORDED[function.__name__] = call
    return call


def get_params_of(name: str) -> Any:
    """The static method of torchvision's class, which needs only a leaf's shape."""

    def get_params(*arguments: Any, **options: Any) -> Any:
        leaves: dict[int, Leaf] = {}

        def shaped_like(leaf: Leaf) -> torch.Tensor:
            leaves[id(tensor := torch.empty(()).expand(dimensions(leaf)))] = leaf
            return tensor

        given, named = nest.replace((arguments, options), Leaf, shaped_like)
        drawn = CLASSES_V1.real(name, f"{name}.get_params").get_params(*given, **named)
        return nest.replace(drawn, torch.Tensor, lambda tensor: leaves.get(id(tensor), tensor))

    return staticmethod(get_params)


def dimensions(leaf: Any) -> list[int]:
    track = outline(leaf)
    stack = leaf._row_count() if leaf._kind == "masks" else 1
    return [form_of(track).channels if isinstance(leaf, Image) else stack, *track.sizes[0].tolist()]


on_leaves = functools.partial(_records_on, Leaf)
on_images = functools.partial(_records_on, Image)
