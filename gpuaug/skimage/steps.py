"""scikit-image's geometry as recorded steps. Its pixel centres are whole numbers, ours halves."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from gpuaug._errors import Misuse
from gpuaug.plan import geometry
from gpuaug.plan.colour import Colour
from gpuaug.plan.draws import Draws
from gpuaug.plan.geometry import Matrix, Size
from gpuaug.plan.ops import TO_UNIT_FLOAT, Barrier, Cast, Edge, Fill, Form, Warp
from gpuaug.samples.forms import current_form
from gpuaug.samples.tracks import Plan
from gpuaug.transforms import warps

_FLOAT64 = np.dtype(np.float64)
_LUMINANCE = (0.2125, 0.7154, 0.0721)


class Options(NamedTuple):
    """The arguments that all of scikit-image's warps share. `order` is 0, 1 or None."""

    order: int | None
    mode: Edge
    cval: float
    preserve_range: bool

    def begin(self, plan: Plan) -> tuple[Form, Fill, bool]:
        """Convert values as scikit-image does. Gives their form, the fill, and whether to blend."""
        form = current_form(plan)
        blends = form.dtype != bool if self.order is None else self.order > 0
        if blends:
            form = _as_float(plan, form, self.preserve_range)
        stored = (self.cval - form.shift) / form.gain if form.gain else 0.0
        return form, Fill((self.cval,), _label_for(plan, stored), stored), blends


def _as_float(plan: Plan, form: Form, preserve_range: bool) -> Form:
    if form.dtype.kind == "f":
        return form
    gain, shift = 1.0, 0.0
    if preserve_range or form.dtype == bool:
        plan.ops.append(Cast(None, scale=False))
    elif form.dtype.kind == "i":
        span = 2.0 ** (8 * form.dtype.itemsize) - 1
        gain, shift = 2 / span, 1 / span
        plan.ops.append(Colour((gain,), (shift,)))
    else:
        gain = 1 / (2.0 ** (8 * form.dtype.itemsize) - 1)
        plan.ops.append(TO_UNIT_FLOAT)
    form = Form(form.axes, form.channels, _FLOAT64, form.gain * gain, form.shift * gain + shift)
    plan.ops.append(form)
    return form


def _label_for(plan: Plan, stored: float) -> float:
    """`cval` is a value of the picture, so a mask's threshold and remap act on it too."""
    reading = getattr(plan.tracks[0].leaf, "_reading", None)
    label = (
        round(stored) if math.isfinite(stored) and abs(stored - round(stored)) < 1e-3 else stored
    )
    if reading is not None and reading.threshold is not None:
        label = int(label > reading.threshold)
    if reading is not None and reading.remap:
        remap = dict(reading.remap)
        label = remap.get(label, remap.get((label,) * 3, label))
    return label


class Read(NamedTuple):
    """What `imread` does beyond decoding."""

    as_gray: bool

    def _extend(self, plan: Plan, draws: Draws) -> None:
        opened = plan.tracks[0].opened
        if opened is not None and opened.header.one_bit:
            plan.ops += (Cast(1, scale=True), Form("HW", 1, np.dtype(bool)))
        if not self.as_gray or (form := current_form(plan)).channels == 1:
            return
        if form.channels != 3:
            raise Misuse(
                f"as_gray=True is not supported for an image with {form.channels} channels. Use "
                "gpuaug.Image(path, mode='L'), which drops transparency.",
                plan.source,
            )
        form = _as_float(plan, form, preserve_range=False)
        plan.ops += (Colour((1.0,), mix=(_LUMINANCE,)), form._replace(axes="HW", channels=1))


class Homography(NamedTuple):
    """`backward` is in scikit-image's coordinates."""

    backward: Matrix
    shape: Size | None
    options: Options

    def _extend(self, plan: Plan, draws: Draws) -> None:
        _, fill, blends = self.options.begin(plan)
        size = self.shape or plan.size
        from_centres = geometry.compose(self.backward, geometry.translation(-0.5, -0.5))
        backward = geometry.compose(geometry.translation(0.5, 0.5), from_centres)
        if len(backward) == 9:
            backward = warps.facing_forward(backward, (size[1] / 2, size[0] / 2))
        sampling: warps.Sampling = ("bilinear" if blends else "nearest", None)
        warps.warp(plan, backward, size, sampling, fill, self.options.mode)


class Rotate(NamedTuple):
    angle: float
    resize: bool
    center: tuple[float, ...] | None
    options: Options

    def _extend(self, plan: Plan, draws: Draws) -> None:
        height, width = plan.size
        center = self.center or (width / 2 - 0.5, height / 2 - 0.5)
        backward, size = warps.affine_backward(plan.size, angle=-self.angle, center=center), None
        if self.resize:
            left, top, right, bottom = geometry.reach(
                geometry.invert(backward), (height - 1, width - 1)
            )
            size = (round(bottom - top + 1), round(right - left + 1))
            backward = geometry.compose(backward, geometry.translation(left, top))
        Homography(backward, size, self.options)._extend(plan, draws)


class Resize(NamedTuple):
    shape: tuple[int, ...]
    anti_aliasing: bool | None
    options: Options

    def _extend(self, plan: Plan, draws: Draws) -> None:
        form, fill, blends = self.options.begin(plan)
        if self.shape[2:] not in ((), (form.channels,)):
            raise Misuse(
                f"resizing from {form.channels} channel(s) to {self.shape[2]} is not supported. "
                "Give rescale channel_axis=-1, or give resize just (height, width).",
                plan.source,
            )
        size, mode = (self.shape[0], self.shape[1]), self.options.mode
        shrinks = size[0] < plan.size[0] or size[1] < plan.size[1]
        blurs = shrinks and self.anti_aliasing is not False
        if not blends:
            warps.resize(plan, size, ("nearest", None))
        elif mode == "reflect" and (blurs or not shrinks):
            warps.resize(plan, size, ("bilinear", "gaussian"))
        elif size != plan.size:
            _resize_with_margin(plan, size, blurs, fill, mode)
        plan.ops.append(form._replace(axes="HWC" if len(self.shape) == 3 else form.axes))


def _resize_with_margin(plan: Plan, size: Size, blurs: bool, fill: Fill, mode: Edge) -> None:
    """For the modes that the filter does not know: lay what lies outside around the image."""
    step_x, step_y = plan.size[1] / size[1], plan.size[0] / size[0]
    if not blurs:
        plan.warp(Warp((step_x, 0.0, 0.0, 0.0, step_y, 0.0), size, "bilinear", None, fill, mode))
        return
    across, down = math.ceil(2 * step_x) + 1, math.ceil(2 * step_y) + 1
    warps.pad(plan, (across, down, across, down), fill, mode)
    plan.ops.append(Barrier())
    plan.warp(Warp((step_x, 0.0, across, 0.0, step_y, down), size, "bilinear", "gaussian"))


class Rescale(NamedTuple):
    scale: tuple[float, ...]
    channel_axis: Any
    anti_aliasing: bool | None
    options: Options

    def _extend(self, plan: Plan, draws: Draws) -> None:
        form = current_form(plan)
        has_channels = form.axes == "HWC"
        sides = (*plan.size, form.channels)[: 2 + (has_channels and self.channel_axis is None)]
        if len(self.scale) not in (1, len(sides)) or not (
            has_channels or self.channel_axis is None
        ):
            raise Misuse(
                f"rescale was given {len(self.scale)} scale(s) and channel_axis="
                f"{self.channel_axis} for an image with the axes {form.axes}. Give channel_axis=-1 "
                "for colour and None for grey, with one scale or one for each spatial axis.",
                plan.source,
            )
        scales = self.scale * (len(sides) // len(self.scale))
        shape = tuple(max(round(s * side), 1) for s, side in zip(scales, sides, strict=True))
        Resize(shape, self.anti_aliasing, self.options)._extend(plan, draws)
