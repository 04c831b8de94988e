"""The workloads. Each ends in `Normalize`, as float32, and all but `eval` flip.

| Name | Input | Steps |
|---|---|---|
| `photos` | ImageNet's JPEGs | random resized crop, rotation |
| `eval` | the same | resize, centre crop |
| `streets` | 2048x1024 PNGs and masks | rotation, zoom, random crop |
| `camera` | 12-megapixel JPEGs | as `photos` |
| `small` | JPEGs with a short side of 160 | random resized crop |
| `small-cached` | JPEGs of 192x192, decoded beforehand | the same |
| `tiny` | arrays of 32x32 in memory | random crop after padding |
| `tiny-step` | the same | the same, behind a training step that holds the GIL |
| `simclr` | as `photos` | two views: random resized crop, jitter, grey, blur |
| `randaugment` | as `photos` | random resized crop, `RandAugment`, erasing |
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpuaug._machine import usable_cores
from gpuaug.bench.workloads import PHOTO_BATCH_SIZE, Case

EVAL_SIDE = 256
STREET_DEGREES = 10
STREET_ZOOM = (0.5, 2.0)
TINY_PADDING = 4
STEP_SECONDS = 0.08
# SimCLR's published recipe, at the half strength that MoCo v2 made usual.
JITTER, JITTER_P = (0.4, 0.4, 0.4, 0.1), 0.8
GREY_P = 0.2
BLUR_KERNEL, BLUR_SIGMA, BLUR_P = 23, (0.1, 2.0), 0.5


class Workload(NamedTuple):
    """`inputs` is the kind of file that `benchmarks.inputs` makes. The rest are `Case`'s."""

    inputs: str
    size: tuple[int, int]
    batch_size: int
    outputs: tuple[str, ...] = ("images",)
    step: Callable[[Sequence[Any]], None] | None = None


def python_step(batch: Sequence[Any]) -> None:
    """Runs bytecode, as a step that is bound by its launches does.

    It counts its own thread's time, so whatever takes the GIL from it makes it last longer.
    """
    end = time.thread_time() + STEP_SECONDS
    while time.thread_time() < end:
        pass


WORKLOADS = {
    "photos": Workload("photos", (224, 224), PHOTO_BATCH_SIZE),
    "eval": Workload("photos", (224, 224), 32),
    "streets": Workload("streets", (512, 1024), 4, ("images", "masks")),
    "camera": Workload("camera", (224, 224), 8),
    "small": Workload("small", (160, 160), 64),
    "small-cached": Workload("squares", (160, 160), 64),
    "tiny": Workload("arrays", (32, 32), 256),
    "tiny-step": Workload("arrays", (32, 32), 256, step=python_step),
    "simclr": Workload("photos", (224, 224), 32, ("images", "images")),
    "randaugment": Workload("photos", (224, 224), 32),
}


def case_of(
    workload: str,
    samples: Sequence[Sequence[str]],
    batch_size: int | None = None,
    cores: int | None = None,
) -> Case:
    """By default, with the workload's batch size and every core."""
    _, size, usual_batch_size, outputs, step = WORKLOADS[workload]
    batch_size, cores = batch_size or usual_batch_size, cores or usable_cores()
    return Case(workload, samples, batch_size, cores, size, outputs, step)


def takes_arrays(case: Case) -> bool:
    """Its one file then holds every sample, as an (N, H, W, 3) array."""
    return WORKLOADS[case.workload].inputs == "arrays"


def eval_size(height: int, width: int) -> tuple[int, int]:
    """The size whose shorter side is `EVAL_SIDE`."""
    shorter = min(height, width)
    return EVAL_SIDE * height // shorter, EVAL_SIDE * width // shorter
