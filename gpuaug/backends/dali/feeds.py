"""Says how much of a pass DALI can do, and puts passes into its operators' terms."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import ndarray
from nvidia.dali import types

from gpuaug.backends.dali.graph import Variant
from gpuaug.plan import geometry
from gpuaug.plan.passes import BICUBIC, BILINEAR, CUBIC, EDGE, GAUSSIAN
from gpuaug.samples.jobs import Job

# DALI subtracts a mean and then divides, which is inexact where the mean dwarfs the pixels.
_LARGEST_MEAN = 2.0**14
# Where a filter overhangs the cut, DALI repeats the edge and Pillow leaves those taps out. That
# changes the outermost pixels by a few levels, which in a tiny picture are most of it.
_SMALLEST_MIDDLE = 16


def can_resample(job: Job) -> ndarray:
    """The rows whose first pass DALI can take uint8 pixels through, and give the CPU's picture."""
    first = job.programs.first
    scale, offset = abs(first.scale), abs(first.offset)
    is_plain = (offset < _LARGEST_MEAN * scale) & (_LARGEST_MEAN * scale < 1e30)
    is_unused = np.arange(first.room.channels) >= first.outputs[:, None]
    fits = (is_plain | is_unused).all(1) & (first.mixed == 0) & (first.filter != GAUSSIAN)
    fits &= (first.filter == 0) | (first.middle.min(1) >= _SMALLEST_MIDDLE)
    fits &= ~geometry.is_tilted(first.matrix) & (first.edge == EDGE) & (first.sampling != BICUBIC)
    # DALI's own nearest sampling breaks ties otherwise, and whole pixels need none.
    fits &= (first.sampling == BILINEAR) | geometry.moves_whole_pixels(first.matrix)
    return fits & (not job.programs.labels)


def feeds(variant: Variant, job: Job) -> dict[str, Any]:
    """A batch for each input of the variant's graph. DALI counts y before x, but in matrices."""
    first = job.programs.first
    starts, ends = first.window[:, :, ::-1].astype(np.int32).transpose(1, 0, 2)
    inputs: dict[str, Any] = {}
    if variant.encoded:
        inputs["files"] = [np.frombuffer(source.encoded, np.uint8) for source in job.sources]
        inputs["window_start"], inputs["window_end"] = starts, ends
    else:
        cuts = zip(job.sources, starts, ends, strict=True)
        inputs["pixels"] = [np.ascontiguousarray(p[a[0] : b[0], a[1] : b[1]]) for p, a, b in cuts]
    if variant.reach != "cut":
        origin, channels = first.origin[:, ::-1], int(first.outputs[0])
        scale, offset = first.scale[:, :channels], first.offset[:, :channels]
        filters = np.where(first.filter == CUBIC, int(types.INTERP_CUBIC), int(types.INTERP_LINEAR))
        inputs |= {
            "region_start": origin,
            "region_end": origin + first.step[:, ::-1] * first.middle,
        }
        inputs |= {"middle": first.middle, "mean": -offset / scale, "std": 1 / scale}
        inputs["filter"] = filters.astype(np.int32)
    if variant.reach == "warp":
        inputs |= {"matrix": first.matrix[:, :2], "size": first.size}
    return {
        name: batch
        if isinstance(batch, list)
        else np.ascontiguousarray(batch, np.float32 if batch.dtype == float else None)
        for name, batch in inputs.items()
    }
