"""The host's side of the Triton kernels: which passes they take, their table, and the launch."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from gpuaug.backends.kornia.fixed_point import fixed, from_first_centre
from gpuaug.backends.outputs import Task
from gpuaug.device.uploads import send, upload_all
from gpuaug.plan.colour import Colour
from gpuaug.plan.geometry import IDENTITY
from gpuaug.plan.program import Resample
from gpuaug.samples.jobs import Job

IMAGE_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.uint8)
LABEL_TYPES = (torch.int64, torch.int32, torch.int16, torch.uint8, torch.float32)
TILE, _TILE_WIDTH = 256, 32

# One thread reads a pixel's whole footprint, so a huge shrink is better done in two passes.
_LARGEST_SHRINK = 32
# CUDA's limit on a grid's second axis.
_MOST_PICTURES = 65535
_NO_COLOUR = (0.0,) * 12
_TABLE_TYPES = np.dtype(np.int64), np.dtype(np.float32)
# Neither Triton's compiler nor its interpreter is meant for several threads.
_launching = threading.Lock()


class Form(NamedTuple):
    """What a kernel is compiled for. `inputs` is 0 for labels."""

    dtype: torch.dtype
    inputs: int = 0
    outputs: int = 0
    bicubic: bool = False


def form_of(job: Job, step: Resample, channels: int) -> Form | None:
    """The kernel that can run `step` on uint8 pixels of `channels`, if there is one."""
    matrix, colour, program = step.matrix, step.colour, job.program
    if step.edge != "edge" or (matrix and len(matrix) == 9) or step.interpolation == "bicubic":
        return None
    for border in step.borders:
        if len(border.to_frame) == 9 or not math.isfinite(sum(border.fill)):
            return None
    if program.labels:
        return _form(job.dtype) if job.dtype in LABEL_TYPES else None
    dtype = job.dtype if len(program.steps) == 1 else torch.float32
    if colour is None or not {channels, len(colour.scale)} <= {1, 3} or dtype not in IMAGE_TYPES:
        return None
    bicubic = step.filter == "bicubic"
    if step.filter:
        x0, y0, x1, y1 = step.region
        shrink = max(abs(y1 - y0) / step.middle[0], abs(x1 - x0) / step.middle[1])
        # A bicubic middle is clamped, which cannot happen between two filters joined into one.
        clamps_midway = bicubic and (step.interpolation == "bilinear" or step.ceiling is None)
        if step.filter == "gaussian" or clamps_midway or shrink > _LARGEST_SHRINK:
            return None
    return _form(dtype, channels, len(colour.scale), bicubic)


_form = lru_cache(maxsize=None)(Form)


def sort_by_form(tasks: Sequence[Task]) -> tuple[dict[Form, list[Task]], list[Task]]:
    """The tasks whose first pass a kernel can run, and the others."""
    forms: dict[Form, list[Task]] = {}
    others = []
    for task in tasks:
        _, job, pixels, first = task
        if isinstance(pixels, np.ndarray):
            readable = pixels.dtype == np.uint8
        else:
            readable = pixels.dtype is torch.uint8 and pixels.is_contiguous()
        if readable and (form := form_of(job, first, pixels.shape[2])):
            forms.setdefault(form, []).append(task)
        else:
            others.append(task)
    return forms, others


def run_first_pass(
    form: Form, tasks: Sequence[Task], device: torch.device, memory_format: torch.memory_format
) -> list[tuple[Task, torch.Tensor]]:
    """Run the tasks' first pass, into the job's place if it is also the last.

    Returns the tasks that have more steps, each with its (C, H, W) result.
    """
    sources, _uploaded = _sources(tasks, device)
    layout = memory_format if form.inputs else torch.contiguous_format
    unfinished, places = [], []
    for task, source in zip(tasks, sources, strict=True):
        job = task.job
        if len(job.program.steps) == 1:
            batch, row = job.batch, job.row
        else:
            shape, row = (1, form.outputs or job.program.channels, *task.first.size), 0
            batch = torch.empty(shape, dtype=form.dtype, device=device, memory_format=layout)
            unfinished.append((task, batch[0]))
        places.append((*source, batch.data_ptr() + row * batch.stride(0) * form.dtype.itemsize))
    steps = [task.first for task in tasks]
    for start in range(0, len(tasks), _MOST_PICTURES):
        part = slice(start, start + _MOST_PICTURES)
        _launch(form, steps[part], places[part], batch, layout == torch.channels_last)
    return unfinished


def _sources(
    tasks: Sequence[Task], device: torch.device
) -> tuple[list[tuple[int, int, int]], torch.Tensor | None]:
    """Each cut's address, row stride and channels; and the upload to hold until the launch."""
    cuts = [task.cut() for task in tasks if isinstance(task.pixels, np.ndarray)]
    uploaded, starts = send(cuts, device) if cuts else (None, [])
    base, offsets = 0 if uploaded is None else uploaded.data_ptr(), iter(starts)
    sources = []
    for _, _, pixels, first in tasks:
        left, top, right, _ = first.window
        _, width, channels = pixels.shape
        if isinstance(pixels, np.ndarray):
            sources.append((base + next(offsets), (right - left) * channels, channels))
        else:
            address = pixels.data_ptr() + (top * width + left) * channels
            sources.append((address, width * channels, channels))
    return sources, uploaded


def _launch(
    form: Form,
    steps: Sequence[Resample],
    places: Sequence[tuple[int, ...]],
    like: torch.Tensor,
    channels_last: bool,
) -> None:
    from gpuaug.backends.kornia import kernels

    whole, real = upload_all(_tables(steps, places), like.device, _TABLE_TYPES)
    tiles = max(
        -(-height // (TILE // _TILE_WIDTH)) * -(-width // _TILE_WIDTH)
        for height, width in {step.size for step in steps}
    )
    grid = tiles, len(steps)
    with _launching:
        if form.inputs:
            kernels.images[grid](whole, real, like, *form[1:], channels_last, TILE)
        else:
            kernels.labels[grid](whole, real, like, TILE)


def _tables(steps: Sequence[Resample], places: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
    """The kernels' table with its coordinates in fixed point, and as it is."""
    from gpuaug.backends.kornia.kernels import BORDER, BOUNDS, COLOUR, FILL, MATRIX, RECORD, X_AXIS

    rows: list[float] = []
    sides: list[float] = []
    for step, place in zip(steps, places, strict=True):
        rows += _record(step, place, len(sides) // BORDER.value)
        for to_frame, bounds, fill in step.borders:
            sides += (*to_frame, *bounds, *(fill * 3)[:3])
    real = np.array(rows + sides, np.float64)
    whole = np.nan_to_num(real).clip(-(2.0**63), 2.0**62)
    records = whole[: len(rows)].reshape(-1, RECORD.value)
    borders = whole[len(rows) :].reshape(-1, BORDER.value)
    for matrices in (records[:, MATRIX.value : COLOUR.value], borders[:, : BOUNDS.value]):
        matrices[:] = from_first_centre(matrices).reshape(-1, 6)
    for coordinates in (records[:, X_AXIS.value : COLOUR.value], borders[:, : FILL.value]):
        coordinates[:] = fixed(coordinates)
    return [whole, real]


def _record(step: Resample, place: tuple[int, ...], first_border: int) -> tuple[float, ...]:
    """One picture's entry in the table, with the fields that `kernels` names."""
    left, top, right, bottom = step.window
    x0, y0, x1, y1 = step.region
    height, width = step.middle
    across, down = (x1 - x0) / width, (y1 - y0) / height
    return (
        *place, *step.size,
        step.interpolation != "bilinear", step.filter is not None, step.ceiling or 0,
        first_border, len(step.borders),
        x0 + across / 2, across, width - 1, right - left,
        y0 + down / 2, down, height - 1, bottom - top,
        *(step.matrix or IDENTITY),
        *(_colour_rows(step.colour) if step.colour else _NO_COLOUR),
    )  # fmt: skip


@lru_cache(maxsize=256)
def _colour_rows(colour: Colour) -> tuple[float, ...]:
    """The colour map as three rows of three weights and an offset."""
    matrix, rows = colour.as_matrix(), np.zeros((3, 4))
    rows[: len(matrix), : matrix.shape[1] - 1] = matrix[:, :-1]
    rows[: len(matrix), 3] = matrix[:, -1]
    return tuple(rows.ravel().tolist())
