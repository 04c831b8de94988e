"""Computes one leaf at once, on the CPU, for `np.asarray(leaf)` and steps that need pixels."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from gpuaug.plan.colour import Colour
from gpuaug.plan.ops import Cast
from gpuaug.plan.program import Program
from gpuaug.samples.annotations import Boxes, Keypoints
from gpuaug.samples.jobs import Job, make_job
from gpuaug.samples.leaves import Image, Mask, Masks
from gpuaug.samples.tracks import Plan, Track

_UNSIGNED = {1: np.bool_, 2**8 - 1: np.uint8, 2**16 - 1: np.uint16, 2**32 - 1: np.uint32}

_render: Callable[[Job], torch.Tensor]


def use_renderer(render: Callable[[Job], torch.Tensor]) -> None:
    """Say what runs a job on the CPU. Backends lie above this layer, so it cannot import one."""
    global _render
    _render = render


def compute(track: Track) -> np.ndarray:
    """A leaf's values in its own type and units: HW or HWC pixels, NHW masks, or coordinates."""
    leaf = track.leaf
    if isinstance(leaf, Boxes | Keypoints):
        (track,) = Plan([track]).tracks
        if isinstance(leaf, Keypoints):
            return leaf._moved(track.start, track.ops)
        # No box is dropped, since the rows that would have to go with it are not known here.
        return leaf._as_given(leaf._moved(track.start, track.ops)[0], track.size)
    job = make_job(track, torch.float32, "own")
    dtype = dtype_of(track, job.program)
    if isinstance(leaf, Image) and dtype == np.uint8:
        job.dtype = torch.uint8
    rendered = _render(job)
    planes = (rendered.float() if rendered.dtype == torch.bfloat16 else rendered).numpy()
    if isinstance(leaf, Masks):
        return planes
    if isinstance(leaf, Image) and dtype.kind != "f" and planes.dtype.kind == "f":
        planes = np.rint(planes)
    pixels = planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0)
    return np.array(pixels, dtype=dtype if isinstance(leaf, Image) else None, order="C")


def dtype_of(track: Track, program: Program) -> np.dtype:
    """The type of an image's values after its operations."""
    assert track.opened is not None
    if not any(type(op) is Cast or type(op) is Colour for op in track.ops):
        return track.opened.dtype
    return np.dtype(_UNSIGNED.get(program.peak or 0, np.float32))


def shape_of(track: Track) -> tuple[int, ...]:
    channels = make_job(track, torch.float32, "own").program.channels
    if isinstance(track.leaf, Masks):
        return (channels, *track.size)
    return track.size if channels == 1 or isinstance(track.leaf, Mask) else (*track.size, channels)
