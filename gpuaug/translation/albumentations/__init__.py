"""Turns Albumentations 2.0's transforms into gpuaug's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpuaug.plan.ops import Colour, Present, Values
from gpuaug.samples.arrays.forms import form_of
from gpuaug.samples.tracks import Plan
from gpuaug.transforms.base import Transform
from gpuaug.transforms.geometry import opencv
from gpuaug.translation.albumentations import containers, geometry, pixels
from gpuaug.translation.albumentations.foreign import AsItIs
from gpuaug.translation.albumentations.step import Step
from gpuaug.translation.libraries import Native, Untranslatable


def _normalize(step: Any) -> Transform:
    if step.normalization != "standard":
        raise Untranslatable(f"normalization={step.normalization!r}")
    mean, deviation = np.broadcast_arrays(np.ravel(step.mean), np.ravel(step.std))
    scale = 1 / (deviation * step.max_pixel_value)
    return Native(partial(_scale, tuple(scale.tolist()), tuple((-mean / deviation).tolist())), step)


def _scale(scales: Values, offsets: Values, plan: Plan, step: Any) -> None:
    """The library gives a grey image the first channel's values."""
    for image, form in pixels.each_image(plan):
        count = 1 if form.channels == 1 else None
        image.add(Colour(scales[:count], offsets[:count]))


def _to_tensor(plan: Plan, step: Any) -> None:
    """A batch has its channels first anyway. This is for the code that goes on in `__getitem__`."""
    for part, track in opencv.each_track(plan):
        is_image = track.leaf._kind == "image"
        if is_image or (track.leaf._kind == "map" and step.transpose_mask):
            form = form_of(track)
            others = form.axes.replace("H", "").replace("W", "") or "1" * is_image
            part.add(form._replace(axes=others + "HW"), Present("tensor"))


def _built(build: Callable[[Any], Transform], step: Any) -> Transform:
    return Step(step, build(step))


_BODIES: dict[str, Callable[[Any], Transform]] = {
    **containers.STEPS,
    **geometry.STEPS,
    **pixels.STEPS,
    "Normalize": _normalize,
    "ToTensorV2": partial(Native, _to_tensor),
}
STEPS = {name: partial(_built, build) for name, build in _BODIES.items()}
untranslated = partial(_built, AsItIs)
