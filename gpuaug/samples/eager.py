"""Computes one leaf at once, on the CPU, for `np.asarray(leaf)` and steps that need pixels."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from gpuaug.plan.colour import then, unchanged
from gpuaug.plan.fuse import fuse_map
from gpuaug.plan.ops import Op, PixelOp
from gpuaug.plan.program import Resample
from gpuaug.samples.annotations import Boxes, Keypoints
from gpuaug.samples.forms import arranged, form_of
from gpuaug.samples.jobs import Job, make_job
from gpuaug.samples.leaves import Image, Masks
from gpuaug.samples.tracks import Plan, Track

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
    if not isinstance(leaf, Image):
        rendered = _render(job)
        planes = (rendered.float() if rendered.dtype == torch.bfloat16 else rendered).numpy()
        return planes if isinstance(leaf, Masks) else planes[0]
    form = form_of(track)
    if form.dtype == np.uint8:
        job.dtype = torch.uint8
    planes = _render(job).numpy()
    if form.dtype.kind != "f" and planes.dtype.kind == "f":
        planes = np.rint(planes)
    return np.array(arranged(planes, form.axes), dtype=form.dtype, order="C")


def shape_of(track: Track) -> tuple[int, ...]:
    if isinstance(track.leaf, Masks):
        assert track.opened is not None
        return (track.opened.channels, *track.size)
    if not isinstance(track.leaf, Image):
        return track.size
    form = form_of(track)
    sides = {"H": track.size[0], "W": track.size[1], "C": form.channels, "1": 1}
    return tuple(sides[axis] for axis in form.axes)


def as_labels(track: Track) -> np.ndarray | None:
    """An image's values with nearest sampling, or None if its steps leave them as stored."""
    assert track.opened is not None
    linear_only: list[Op] = [op for op in track.ops if not isinstance(op, PixelOp)]
    job = make_job(track._replace(ops=linear_only), torch.float32, "own")
    values = unchanged(track.opened.channels)
    for step in job.program.steps:
        if isinstance(step, Resample) and step.colour:
            values = then(values, step.colour)
    matrix = values.as_matrix()
    if len(matrix) == track.opened.channels and np.allclose(matrix, np.eye(*matrix.shape)):
        return None
    program = fuse_map(track.ops, track.start, track.opened.channels, 0, labels=True)
    stored = _render(Job(track.opened, program, torch.float32)).numpy().transpose(1, 2, 0)
    labels = stored @ matrix[:, :-1].T + matrix[:, -1]
    whole = np.rint(labels)
    labels = np.where(np.abs(labels - whole) < 1e-4, whole, labels)
    return labels if form_of(track).dtype.kind == "f" else labels.astype(np.int64)
