"""`skimage.filters`, with `gaussian` recorded."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import ndarray

from gpuaug.plan.ops import Colour
from gpuaug.plan.steps.filters import blur_within
from gpuaug.samples.calls import NotRecordable, recorder
from gpuaug.samples.tracks import Plan
from gpuaug.skimage import steps

__all__ = ["gaussian"]

# SciPy's names for what lies outside, as numpy.pad has them.
_EDGES = {"nearest": "edge", "mirror": "reflect"}
_library = steps.library("filters")
__getattr__ = _library.passes


@_library.records
def gaussian(
    image: Any, sigma: Any = 1.0, *, mode: str = "nearest", cval: float = 0,
    preserve_range: bool = False, truncate: float = 4.0, channel_axis: int | None = None,
    out: Any = None,
) -> Any:  # fmt: skip
    """A Gaussian blur, as floats. With no `channel_axis` it blurs across the channels too."""
    if np.ndim(sigma) or sigma < 0 or mode not in _EDGES or out is not None:
        raise NotRecordable("that sigma, mode or out")
    is_turned = steps.as_image(image)._rearranged and image._form().axes[:2] != "HW"
    if is_turned or channel_axis not in (None, -1, 2):
        raise NotRecordable("these axes")
    options: Any = {"mode": mode, "preserve_range": preserve_range, "mixes": channel_axis is None}
    step = _gaussian.step(sigma, int(truncate * sigma + 0.5), **options)
    return image._step(step, _floating=True, _is_inexact=True)


@recorder
def _gaussian(
    plan: Plan, sigmas: ndarray, radii: ndarray, *, mode: str, preserve_range: bool, mixes: bool
) -> None:
    form, sigmas = steps.as_float(plan, preserve_range), np.maximum(sigmas, 1e-6)
    plan.add(blur_within(radii, sigmas, repeats_edge=mode == "nearest"))
    if mixes and form.channels > 1:
        offsets = np.arange(-radii.max(), radii.max() + 1)
        taps = np.exp(-0.5 * (offsets / sigmas[:, None]) ** 2) * (abs(offsets) <= radii[:, None])
        edge: Any = _EDGES[mode]
        continued = np.pad(np.eye(form.channels), ((radii.max(),), (0,)), edge)
        windows = np.lib.stride_tricks.sliding_window_view(continued, len(offsets), 0)
        mix = np.einsum("nk,oik->noi", taps / taps.sum(1, keepdims=True), windows)
        plan.add(Colour((1.0,), mix=mix), form)
