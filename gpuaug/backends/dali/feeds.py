"""Says how much of a pass DALI can do, and puts passes into its operators' terms."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from nvidia.dali import types

from gpuaug.backends.dali.graph import Reach, Variant
from gpuaug.backends.outputs import Task
from gpuaug.plan.colour import Colour, Values
from gpuaug.plan.geometry import IDENTITY, moves_whole_pixels
from gpuaug.plan.program import Resample

_LINEAR, _CUBIC = int(types.INTERP_LINEAR), int(types.INTERP_CUBIC)
_FILTERS = {None: _LINEAR, "bilinear": _LINEAR, "bicubic": _CUBIC}
# DALI subtracts a mean and then divides, which is inexact where the mean dwarfs the pixels.
_LARGEST_MEAN = 2.0**14
# Where a filter overhangs the cut, DALI repeats the edge and Pillow leaves those taps out. That
# changes the outermost pixels by a few levels, which in a tiny picture are most of it.
_SMALLEST_MIDDLE = 16


def reach_of(step: Resample) -> Reach:
    """How far DALI can take uint8 pixels through `step`, and give the CPU's picture."""
    if step.filter not in _FILTERS or step.colour is None or not _mean_and_std(step.colour):
        return "cut"
    if step.filter and min(step.middle) < _SMALLEST_MIDDLE:
        return "cut"
    matrix = step.matrix
    if matrix is None:
        return "resize"
    if len(matrix) == 9 or step.edge != "edge" or step.interpolation == "bicubic":
        return "cut"
    # DALI's own nearest sampling breaks ties otherwise, and whole pixels need none.
    return "warp" if step.interpolation == "bilinear" or moves_whole_pixels(matrix) else "cut"


def feeds(variant: Variant, tasks: Sequence[Task]) -> dict[str, Any]:
    """A batch for each input of the variant's graph. DALI counts y before x, but in matrices."""
    steps = [task.first for task in tasks]
    inputs: dict[str, Any] = {}
    if variant.encoded:
        windows = np.array([step.window for step in steps], np.int32)
        inputs["files"] = [
            np.frombuffer(task.job.source.encoded or b"", np.uint8) for task in tasks
        ]
        inputs["window_start"], inputs["window_end"] = windows[:, [1, 0]], windows[:, [3, 2]]
    else:
        inputs["pixels"] = [np.ascontiguousarray(task.cut()) for task in tasks]
    if variant.reach != "cut":
        regions = np.array([step.region for step in steps], np.float32)
        inputs["region_start"], inputs["region_end"] = regions[:, [1, 0]], regions[:, [3, 2]]
        inputs["middle"] = np.array([step.middle for step in steps], np.float32)
        inputs["filter"] = np.array([_FILTERS[step.filter] for step in steps], np.int32)
        colours = np.array([_mean_and_std(step.colour) for step in steps], np.float32)
        inputs["mean"], inputs["std"] = colours[:, 0], colours[:, 1]
    if variant.reach == "warp":
        matrices = [step.matrix or IDENTITY for step in steps]
        inputs["matrix"] = np.array(matrices, np.float32).reshape(-1, 2, 3)
        inputs["size"] = np.array([step.size for step in steps], np.float32)
    return {
        name: batch if isinstance(batch, list) else np.ascontiguousarray(batch)
        for name, batch in inputs.items()
    }


@lru_cache(maxsize=256)
def _mean_and_std(colour: Colour) -> tuple[Values, Values] | None:
    if colour.mix is not None:
        return None
    pairs = list(zip(colour.scale, colour.offset, strict=True))
    if not all(abs(offset) < _LARGEST_MEAN * abs(scale) < 1e30 for scale, offset in pairs):
        return None
    return tuple(-offset / scale for scale, offset in pairs), tuple(1 / s for s in colour.scale)
