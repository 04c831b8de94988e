"""scikit-image's calls as recorded steps. Its pixel centres are whole numbers, ours halves."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from gpuaug._errors import Misuse
from gpuaug.plan import geometry
from gpuaug.plan.geometry import extent_of, scaling
from gpuaug.plan.ops import TO_UNIT_FLOAT, ArrayForm, Barrier, Cast, Colour, Edge, Fill, Warp
from gpuaug.plan.rows import common
from gpuaug.samples.arrays.forms import current_form, fill_of
from gpuaug.samples.calls import Library, NotRecordable, recorder
from gpuaug.samples.leaves import Image
from gpuaug.samples.tracks import Plan
from gpuaug.transforms.geometry import opencv, warps

FLOAT64 = np.dtype(np.float64)


def library(module: str) -> Library:
    return Library(f"skimage.{module}".strip("."), take=Image._from_result)


def as_image(image: Any) -> Image:
    """Anything else goes to scikit-image itself."""
    if not isinstance(image, Image):
        raise NotRecordable
    return image


class Options(NamedTuple):
    """The arguments that all of scikit-image's warps share. `order` is 0, 1 or None."""

    order: int | None
    mode: Edge
    cval: float
    preserve_range: bool

    def begin(self, plan: Plan) -> tuple[ArrayForm, Fill, bool]:
        """Convert values as scikit-image does. Gives their form, the fill, and whether to blend."""
        form = current_form(plan)
        blends = form.dtype != bool if self.order is None else self.order > 0
        if blends:
            form = as_float(plan, self.preserve_range)
        fill = fill_of(plan, (self.cval,))
        return form, fill._replace(mask=_label_for(plan, fill.mask)), blends


def as_float(plan: Plan, preserve_range: bool = False) -> ArrayForm:
    if (form := current_form(plan)).dtype.kind == "f":
        return form
    gain, shift = 1.0, 0.0
    if preserve_range or form.dtype == bool:
        plan.add(Cast(None, scale=False))
    elif form.dtype.kind == "i":
        span = 2.0 ** (8 * form.dtype.itemsize) - 1
        gain, shift = 2 / span, 1 / span
        plan.add(Colour((gain,), (shift,)))
    else:
        gain = 1 / (2.0 ** (8 * form.dtype.itemsize) - 1)
        plan.add(TO_UNIT_FLOAT)
    form = ArrayForm(form.axes, form.channels, FLOAT64, form.gain * gain, form.shift * gain + shift)
    plan.add(form)
    return form


def _label_for(plan: Plan, labels: Any) -> ndarray:
    """`cval` is a value of the picture, so a mask's threshold and remap act on it too."""
    reading = plan.tracks[0].leaf._reading
    if reading.threshold is not None:
        labels = (labels > reading.threshold).astype(float)
    if reading.remap:
        remap = dict(reading.remap)
        labels = np.array([remap.get(id_, remap.get((id_,) * 3, id_)) for id_ in labels.tolist()])
    return labels


@recorder
def warp(plan: Plan, backward: ndarray, sizes: ndarray | None, *, options: Options) -> None:
    """`backward` is 3x3, in scikit-image's coordinates."""
    sizes = plan.sizes if sizes is None else sizes
    _, fill, blends = options.begin(plan)
    backward = scaling(1, shift=0.5) @ (backward @ scaling(1, shift=-0.5))
    backward = geometry.facing_forward(backward, extent_of(sizes) / 2)
    backward = backward if blends else opencv.unbiased(backward)
    warps.warp(
        plan, backward, sizes, ("bilinear" if blends else "nearest", None), fill, options.mode
    )


@recorder
def rotate(
    plan: Plan, angles: ndarray, centres: ndarray | None, *, resize: bool, options: Options
) -> None:
    sizes, last = plan.sizes, extent_of(plan.sizes) - 1
    centres = last / 2 if centres is None else centres
    backward = warps.affine_backward(sizes, angle=-angles, center=centres)
    if resize:
        low, high = geometry.reach(np.linalg.inv(backward), last).transpose(1, 0, 2)
        sizes = np.rint(high - low + 1).astype(int)[:, ::-1]
        backward = backward @ scaling(len(plan), shift=low)
    warp.record(plan, backward, sizes, options=options)


@recorder
def resize(plan: Plan, shapes: ndarray, *, anti_aliasing: bool | None, options: Options) -> None:
    form, fill, blends = options.begin(plan)
    if (shapes[:, 2:] != form.channels).any():
        raise Misuse(
            f"resizing from {form.channels} channel(s) to {shapes[0, 2]} is not supported. "
            "Give rescale channel_axis=-1, or give resize just (height, width).",
            plan.source,
        )
    sizes, before = shapes[:, :2], plan.sizes
    if not blends:
        warps.resize(plan, sizes, ("nearest", None))
    elif options.mode == "reflect" and anti_aliasing is not False:
        warps.resize(plan, sizes, ("bilinear", "gaussian"))
    elif common((sizes != before).any(1).tolist()):
        shrinks = common(np.asarray((sizes < before).any(1)).tolist())
        if options.mode == "reflect" and not shrinks:
            warps.resize(plan, sizes, ("bilinear", "gaussian"))
        else:
            _resize_with_margin(
                plan, sizes, shrinks and anti_aliasing is not False, fill, options.mode
            )
    plan.add(form._replace(axes="HWC" if shapes.shape[1] == 3 else form.axes))


def _resize_with_margin(plan: Plan, sizes: ndarray, blurs: bool, fill: Fill, mode: Edge) -> None:
    """For the modes that the filter does not know: lay what lies outside around the image."""
    steps = (plan.sizes / sizes)[:, ::-1]
    if not blurs:
        plan.add(Warp(scaling(len(plan), steps), sizes, "bilinear", None, fill, mode))
        return
    margins = np.ceil(2 * steps).astype(int) + 1
    warps.pad(plan, margins, margins, fill, mode)
    plan.add(Barrier(), Warp(scaling(len(plan), steps, margins), sizes, "bilinear", "gaussian"))


@recorder
def rescale(plan: Plan, scales: ndarray, *, channel_axis: int | None, **options: Any) -> None:
    form, sides = current_form(plan), plan.sizes
    has_channels = len(form.axes) == 3
    if has_channels and channel_axis is None:
        sides = np.column_stack([sides, np.full(len(plan), form.channels)])
    fits = scales.shape[1] in (1, sides.shape[1])
    if not fits or not (has_channels or channel_axis is None):
        raise Misuse(
            f"rescale was given {scales.shape[1]} scale(s) and channel_axis={channel_axis} for an "
            f"image with the axes {form.axes}. Give channel_axis=-1 for colour and None for grey, "
            "with one scale or one for each spatial axis.",
            plan.source,
        )
    resize.record(plan, np.maximum(np.rint(sides * scales), 1).astype(int), **options)
