"""Runs programs in torch a step at a time, with the samples whose steps are alike in one batch."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuaug._errors import BadSample
from gpuaug.backends import outputs, sampling
from gpuaug.backends.kornia.resize import middles
from gpuaug.backends.kornia.warp import paint, picks_pixels, warp
from gpuaug.backends.pixels import run_pixel_op
from gpuaug.device.uploads import upload
from gpuaug.plan.colour import Colour
from gpuaug.plan.ops import Displace
from gpuaug.plan.pixel_ops import Call
from gpuaug.plan.program import Resample, Step
from gpuaug.samples.jobs import Job

# Output pixels in one batched call, which bound its temporaries. The CPU's should stay in cache.
_PIXELS_AT_ONCE = 2**22
_PIXELS_AT_ONCE_ON_CPU = 2**18
# torch can store these types, but do little else with them.
_STORAGE_ONLY = (torch.uint16, torch.uint32, torch.uint64)


class Underway(NamedTuple):
    """A row's job, its (C, H, W) pixels on the device, and the steps that they have yet to take."""

    row: int
    job: Job
    pixels: Tensor
    steps: tuple[Step, ...]


def run_rounds(samples: Sequence[Underway]) -> dict[int, BadSample]:
    """Take every sample through its steps and into its job's place. Returns the failed rows."""
    failures: dict[int, BadSample] = {}
    while samples:
        unfinished = []
        for group in _groups(samples):
            try:
                results = _run_step(group)
            except BadSample as problem:
                failures |= {sample.row: problem for sample in group}
                continue
            if len(group[0].steps) == 1:
                outputs.write([sample.job for sample in group], results)
            else:
                unfinished += [
                    Underway(row, job, pixels, steps[1:])
                    for (row, job, _, steps), pixels in zip(group, results.unbind(), strict=True)
                ]
        samples = sorted(unfinished, key=itemgetter(0))
    return failures


def _groups(samples: Sequence[Underway]) -> Iterator[list[Underway]]:
    groups: dict[Hashable, list[Underway]] = {}
    for sample in samples:
        _, job, pixels, steps = sample
        kind = job.column, job.dtype, job.program.labels, len(steps) == 1, pixels.dtype
        groups.setdefault((kind, _likeness(steps[0], pixels)), []).append(sample)
    for group in groups.values():
        pixels, step = group[0].pixels, group[0].steps[0]
        height, width = step.size if isinstance(step, Resample) else pixels.shape[1:]
        most = _PIXELS_AT_ONCE_ON_CPU if pixels.device.type == "cpu" else _PIXELS_AT_ONCE
        count = max(1, most // (height * width * -(-len(pixels) // 4)))
        if isinstance(step, Call):  # A user's function may fail, and must fail only its sample.
            count = 1
        for start in range(0, len(group), count):
            yield group[start : start + count]


def _likeness(step: Step, pixels: Tensor) -> Hashable:
    if isinstance(step, Displace):
        return Displace, step.interpolation, pixels.shape
    if not isinstance(step, Resample):
        return step.group_key(), pixels.shape
    colour = step.colour and (len(step.colour.scale), step.colour.mix is None)
    # Affine maps are kept apart from perspective ones, which are computed less exactly.
    matrices = len(step.matrix or ()), any(len(border.to_frame) == 9 for border in step.borders)
    slot_3 = step.interpolation, picks_pixels(step), step.edge, step.ceiling, matrices
    return len(pixels), step.size, step.filter is None, slot_3, colour


def _run_step(group: Sequence[Underway]) -> Tensor:
    pictures = [sample.pixels for sample in group]
    steps: list[Any] = [sample.steps[0] for sample in group]
    if isinstance(steps[0], Resample):
        job = group[0].job
        label_type = torch.int64 if job.dtype in _STORAGE_ONLY else job.dtype
        return _resample(pictures, steps, label_type if job.program.labels else torch.float32)
    if isinstance(steps[0], Displace):
        return sampling.displace(torch.stack(pictures), steps)
    return run_pixel_op(torch.stack(pictures), steps)


def _resample(pictures: Sequence[Tensor], steps: Sequence[Resample], dtype: torch.dtype) -> Tensor:
    finite = not pictures[0].is_floating_point()
    resized = middles(pictures, steps)
    pixels = (warp(resized, steps, finite) if steps[0].matrix else torch.stack(resized)).to(dtype)
    colours = [step.colour for step in steps if step.colour]
    if colours:
        pixels = _recolour(pixels, colours)
    paint(pixels, steps, finite)
    return pixels


def _recolour(pixels: Tensor, colours: Sequence[Colour]) -> Tensor:
    if colours[0].mix is None:
        table = upload([colour[:2] for colour in colours], np.float32, pixels.device)
        scale, offset = table[:, :, :, None, None].unbind(1)
        return pixels.mul_(scale).add_(offset)
    table = upload([colour.as_matrix() for colour in colours], np.float32, pixels.device)
    *weights, mixed = table[:, :, :, None, None].unbind(2)
    # A matrix product would be subject to the user's TF32 setting.
    for weight, plane in zip(weights, pixels.split(1, dim=1), strict=True):
        mixed = torch.addcmul(mixed, weight, plane)
    return mixed
