"""Fits first passes to pixels that were decoded in part, or at a lower resolution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from gpuaug.plan import geometry
from gpuaug.plan.passes import CUBIC, NEAREST, TRIANGLE, Passes

# A JPEG decoder's own scaling is a box filter, which aliases. Leaving at least this much of the
# shrink to the real filter keeps the result close to that of a full decode.
_SHRINK_LEFT_TO_FILTER = 1.5
_REDUCTIONS = np.array([2, 4, 8])


def coarsest_reductions(passes: Passes) -> ndarray:
    """By how much (1, 2, 4 or 8) a decoder may shrink each pass's input."""
    can_reduce = (passes.filter == TRIANGLE) | (passes.filter == CUBIC)
    spare = np.minimum(*abs(passes.step).T) * can_reduce / _SHRINK_LEFT_TO_FILTER
    return 1 << _REDUCTIONS.searchsorted(spare, "right")


def fit_to_patches(passes: Passes, placings: ndarray, pixels: Sequence[Any], labels: bool) -> None:
    """A placing is (left, top, step_x, step_y), as in the `Patch` of those HWC pixels."""
    passes.window -= placings[:, None, :2]
    if not np.count_nonzero(placings[:, 2:] - 1):
        return
    at = (placings[:, 2:] != 1).any(1)
    coarse, steps = passes[at], placings[at, 2:]
    limits = np.array([picture.shape[:2] for picture in pixels])[at, ::-1]
    low, high = (coarse.window / steps[:, None]).transpose(1, 0, 2)
    first = np.rint(low).clip(0, limits - 1)
    last = np.maximum(np.minimum(np.rint(high), limits), first + 1)
    coarse.window = np.stack([first, last], 1)
    coarse.origin = low - first + coarse.origin / steps
    coarse.step /= steps
    if labels:  # They must not be blended, so the matrix takes the change of scale.
        coarse.matrix = geometry.scaling(len(coarse), coarse.step, coarse.origin) @ coarse.matrix
        coarse.origin, coarse.step, coarse.middle = 0, 1, (last - first)[:, ::-1]
        coarse.sampling = NEAREST
    else:
        coarse.filter = np.maximum(coarse.filter, TRIANGLE)
    passes.values[at] = coarse.values
