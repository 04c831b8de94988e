"""scikit-image's geometry as recorded steps. Its pixel centres are whole numbers, ours halves."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from gpuaug._errors import Misuse
from gpuaug.plan import geometry
from gpuaug.plan.geometry import Size, extent_of, scaling
from gpuaug.plan.ops import TO_UNIT_FLOAT, ArrayForm, Barrier, Cast, Colour, Edge, Fill, Warp
from gpuaug.plan.rows import common
from gpuaug.samples.arrays.forms import current_form
from gpuaug.samples.tracks import Plan
from gpuaug.transforms.geometry import warps

_FLOAT64 = np.dtype(np.float64)
_LUMINANCE = (0.2125, 0.7154, 0.0721)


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
            form = _as_float(plan, form, self.preserve_range)
        stored = np.zeros(len(plan))
        np.divide(self.cval - form.shift, form.gain, out=stored, where=form.gain != 0)
        return form, Fill((self.cval,), _label_for(plan, stored), stored), blends


def _as_float(plan: Plan, form: ArrayForm, preserve_range: bool) -> ArrayForm:
    if form.dtype.kind == "f":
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
    form = ArrayForm(
        form.axes, form.channels, _FLOAT64, form.gain * gain, form.shift * gain + shift
    )
    plan.add(form)
    return form


def _label_for(plan: Plan, stored: ndarray) -> ndarray:
    """`cval` is a value of the picture, so a mask's threshold and remap act on it too."""
    reading = getattr(plan.tracks[0].leaf, "_reading", None)
    labels = np.where(
        np.isclose(stored, np.rint(stored), rtol=0, atol=1e-3), np.rint(stored), stored
    )
    if reading is not None and reading.threshold is not None:
        labels = (labels > reading.threshold).astype(float)
    if reading is not None and reading.remap:
        remap = dict(reading.remap)
        labels = np.array([remap.get(id_, remap.get((id_,) * 3, id_)) for id_ in labels.tolist()])
    return labels


class Read(NamedTuple):
    """What `imread` does beyond decoding."""

    as_gray: bool

    def _replay(self, plan: Plan, steps: Sequence[Read]) -> None:
        if common([source.header.one_bit for source in plan.tracks[0].sources]):
            plan.add(Cast(1, scale=True), ArrayForm("HW", 1, np.dtype(bool)))
        if not self.as_gray or (form := current_form(plan)).channels == 1:
            return
        if form.channels != 3:
            raise Misuse(
                f"as_gray=True is not supported for an image with {form.channels} channels. Use "
                "gpuaug.Image(path, mode='L'), which drops transparency.",
                plan.source,
            )
        form = _as_float(plan, form, preserve_range=False)
        plan.add(Colour((1.0,), mix=(_LUMINANCE,)), form._replace(axes="HW", channels=1))


class Homography(NamedTuple):
    """`backward` is 3x3, in scikit-image's coordinates."""

    backward: ndarray
    shape: Size | None
    options: Options

    def _likeness(self) -> Hashable:
        return self.shape is None, repr(self.options)

    def _replay(self, plan: Plan, steps: Sequence[Homography]) -> None:
        sizes = plan.sizes if self.shape is None else np.array([step.shape for step in steps])
        _warp(plan, np.array([step.backward for step in steps]), sizes, self.options)


def _warp(plan: Plan, backward: ndarray, sizes: ndarray, options: Options) -> None:
    _, fill, blends = options.begin(plan)
    backward = scaling(1, shift=0.5) @ (backward @ scaling(1, shift=-0.5))
    backward = geometry.facing_forward(backward, extent_of(sizes) / 2)
    warps.warp(
        plan, backward, sizes, ("bilinear" if blends else "nearest", None), fill, options.mode
    )


class Rotate(NamedTuple):
    angle: float
    resize: bool
    center: tuple[float, ...] | None
    options: Options

    def _likeness(self) -> Hashable:
        return self.resize, not self.center, repr(self.options)

    def _replay(self, plan: Plan, steps: Sequence[Rotate]) -> None:
        sizes, last = plan.sizes, extent_of(plan.sizes) - 1
        centres = np.array([step.center for step in steps]) if self.center else last / 2
        angles = -np.array([step.angle for step in steps])
        backward = warps.affine_backward(sizes, angle=angles, center=centres)
        if self.resize:
            low, high = geometry.reach(np.linalg.inv(backward), last).transpose(1, 0, 2)
            sizes = np.rint(high - low + 1).astype(int)[:, ::-1]
            backward = backward @ scaling(len(plan), shift=low)
        _warp(plan, backward, sizes, self.options)


class Resize(NamedTuple):
    shape: tuple[int, ...]
    anti_aliasing: bool | None
    options: Options

    def _likeness(self) -> Hashable:
        return self.shape[2:], self.anti_aliasing, repr(self.options)

    def _replay(self, plan: Plan, steps: Sequence[Resize]) -> None:
        _resize(plan, np.array([step.shape for step in steps]), self.anti_aliasing, self.options)


def _resize(plan: Plan, shapes: ndarray, anti_aliasing: bool | None, options: Options) -> None:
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


class Rescale(NamedTuple):
    scale: tuple[float, ...]
    channel_axis: Any
    anti_aliasing: bool | None
    options: Options

    def _likeness(self) -> Hashable:
        return len(self.scale), self.channel_axis, self.anti_aliasing, repr(self.options)

    def _replay(self, plan: Plan, steps: Sequence[Rescale]) -> None:
        form, sides = current_form(plan), plan.sizes
        has_channels = form.axes == "HWC"
        if has_channels and self.channel_axis is None:
            sides = np.column_stack([sides, np.full(len(plan), form.channels)])
        fits = len(self.scale) in (1, sides.shape[1])
        if not fits or not (has_channels or self.channel_axis is None):
            raise Misuse(
                f"rescale was given {len(self.scale)} scale(s) and channel_axis="
                f"{self.channel_axis} for an image with the axes {form.axes}. Give channel_axis=-1 "
                "for colour and None for grey, with one scale or one for each spatial axis.",
                plan.source,
            )
        shapes = np.maximum(np.rint(sides * [step.scale for step in steps]), 1).astype(int)
        _resize(plan, shapes, self.anti_aliasing, self.options)
