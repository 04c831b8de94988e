"""Pillow's calls as recorded steps. Its coordinates are ours: pixel i covers [i, i + 1)."""

from __future__ import annotations

from typing import Any

import numpy as np
import PIL.Image
from numpy import ndarray

from gpuaug.plan import geometry
from gpuaug.plan.ops import Cast, Fill, Present
from gpuaug.plan.ops import crop as cut
from gpuaug.plan.rows import common
from gpuaug.plan.steps.filters import pillow_blur
from gpuaug.samples.arrays import forms
from gpuaug.samples.calls import recorder
from gpuaug.samples.tracks import Plan, Track
from gpuaug.transforms.geometry import opencv, warps

_MODES = {"?": "1", "H": "I;16", "f": "F", "d": "F"}
_NEAREST: warps.Sampling = ("nearest", None)


def mode_of(track: Track) -> str:
    form, leaf = forms.form_of(track), track.leaf
    if forms.holds_indices(track):
        return "P"
    if form.dtype != np.uint8:
        return _MODES.get(form.dtype.char, "I" if leaf._kind == "image" else "L")
    is_jpeg = track.sources[0].header.format == "JPEG"
    return ("L", "LA", "RGB", "CMYK" if is_jpeg else "RGBA")[form.channels - 1]


@recorder
def open(plan: Plan, *, is_converted: bool) -> None:
    plan.add(Present("pil"))
    if not is_converted:
        forms.read_bits(plan)
    if forms.current_form(plan).dtype.char not in "B?":
        # Pillow reads deep colour as its high bytes, and clips deep greys when it converts them.
        is_colour = common([source.header.channels > 1 for source in plan.tracks[0].sources])
        plan.add(*[Cast(255, scale=is_colour)] * (is_colour or is_converted))


@recorder
def convert(plan: Plan, *, mode: str) -> None:
    form = forms.current_form(plan)
    if mode == "L" and form.channels > 2:
        forms.make_grey(plan)
    else:
        forms.choose_channels(plan, ((0, 1, 2) if form.channels > 2 else (0, 0, 0))[: len(mode)])


def _fill(plan: Plan, colour: Any) -> Fill:
    """Pillow itself knows what a number, a tuple or a name means in each mode."""
    if colour is None:
        return forms.fill_of(plan, None)
    mode = mode_of(plan.tracks[0])
    if mode in ("1", "L", "P") and not isinstance(colour, str):  # A mask's fill may be any id.
        return forms.fill_of(plan, (float(np.ravel(colour)[0]),))
    values = np.ravel(np.asarray(PIL.Image.new(mode, (1, 1), colour)))
    return forms.fill_of(plan, tuple(values.astype(float).tolist()))


def _sampling(plan: Plan, wanted: warps.Sampling) -> warps.Sampling:
    return _NEAREST if wanted != _NEAREST and mode_of(plan.tracks[0]) in ("1", "P") else wanted


@recorder
def resize(
    plan: Plan, extents: ndarray, boxes: ndarray | None, *, sampling: warps.Sampling
) -> None:
    warps.resize_as_pillow(plan, extents[:, ::-1], _sampling(plan, sampling), boxes)


@recorder
def crop(plan: Plan, boxes: ndarray) -> None:
    before, after = -boxes[:, :2], boxes[:, 2:] - plan.sizes[:, ::-1]
    if (np.maximum(before, after) > 0).any():
        warps.pad(plan, before, after, _fill(plan, None))
    else:
        plan.add(cut(-before, (boxes[:, 2:] + before)[:, ::-1]))


@recorder
def expand(plan: Plan, before: ndarray, after: ndarray, *, colour: Any) -> None:
    warps.pad(plan, before, after, _fill(plan, colour))


@recorder
def transform(
    plan: Plan, backward: ndarray, extents: ndarray, *, sampling: warps.Sampling, colour: Any
) -> None:
    sampling, backward = _sampling(plan, sampling), geometry.facing_forward(backward, extents / 2)
    backward = opencv.unbiased(backward) if sampling == _NEAREST else backward
    warps.warp(plan, backward, extents[:, ::-1], sampling, _fill(plan, colour), "constant")


@recorder
def rotate(
    plan: Plan, angles: ndarray, centres: ndarray | None, shifts: ndarray, *, expand: bool,
    **options: Any,
) -> None:  # fmt: skip
    extents = plan.sizes[:, ::-1]
    backward = warps.affine_backward(plan.sizes, angle=-angles, translate=shifts, center=centres)
    if expand:
        low, high = geometry.reach(backward, extents).round(9).transpose(1, 0, 2)
        is_quarter = (angles % 90 == 0) & (centres is None) & ~shifts.any(1)
        spans = np.where(is_quarter[:, None], np.rint(high - low), np.ceil(high) - np.floor(low))
        backward = backward @ geometry.scaling(len(plan), shift=(extents - spans) / 2)
        extents = spans.astype(int)
    transform.record(plan, backward, extents, **options)


@recorder
def blur(plan: Plan, radii: ndarray) -> None:
    plan.add(pillow_blur(radii.astype(float)))
