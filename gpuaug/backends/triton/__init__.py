"""The host's side of the Triton kernels: which passes they take, and the launch."""

from __future__ import annotations

import threading
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from gpuaug._errors import warn_once
from gpuaug.backends.base import aim, gist, holders_of
from gpuaug.device import upload_all
from gpuaug.plan.geometry import fixed
from gpuaug.plan.passes import (
    BICUBIC,
    BILINEAR,
    CUBIC,
    EDGE,
    FILTER,
    GAUSSIAN,
    HEIGHT,
    ORIGIN,
    SOURCE,
    TARGET,
    WIDTH,
    Passes,
)
from gpuaug.plan.rows import groups, picked
from gpuaug.samples.jobs import Job

IMAGE_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.uint8)
LABEL_TYPES = (torch.int64, torch.int32, torch.int16, torch.uint8, torch.float32)
TILE, TILE_WIDTH = 256, 32

# One thread reads a pixel's whole footprint, so a huge shrink is better done in two passes.
_LARGEST_SHRINK = 32
# CUDA's limit on a grid's second axis.
_MOST_PICTURES = 65535
_TABLE_TYPES = np.dtype(np.int64), np.dtype(np.float32)
# Neither Triton's compiler nor its interpreter is meant for several threads.
_launching = threading.Lock()


class Variant(NamedTuple):
    """What a kernel is compiled for. `inputs` is 0 for labels."""

    dtype: torch.dtype
    inputs: int = 0
    outputs: int = 0
    bicubic: bool = False


class FusedPasses:
    """Runs first passes over uint8 pixels. A kernel that fails gets a note, and no more work."""

    def __init__(self, notes: list[str]) -> None:
        self._notes = notes
        self._refused: set[Variant] = set()

    def variants(self, job: Job, is_bytes: ndarray) -> dict[Variant, ndarray]:
        """The rows whose first pass each kernel can run."""
        first, labels = job.programs.first, job.programs.labels
        fits = is_bytes & (first.edge == EDGE) & (first.sampling != BICUBIC) & first.is_affine()
        fits &= np.isfinite(first.borders[2]).all((1, 2))
        is_cubic, goes_on = first.filter == CUBIC, job.programs.counts > 1
        # A bicubic middle is clamped, which cannot happen between two filters joined into one.
        fits &= ~(is_cubic & ((first.sampling == BILINEAR) | (first.ceiling == 0)))
        fits &= (first.filter != GAUSSIAN) & (abs(first.step).max(1) <= _LARGEST_SHRINK)
        traits = np.column_stack([first.inputs, first.outputs, is_cubic, goes_on]).astype(int)
        found: dict[Variant, list[int]] = {}
        for (inputs, outputs, cubic, more), at in groups(map(tuple, traits.tolist())).items():
            if labels and job.dtype in LABEL_TYPES:
                found.setdefault(Variant(job.dtype), []).extend(at)
            elif not labels and {inputs, outputs} <= {1, 3} and job.dtype in IMAGE_TYPES:
                dtype = torch.float32 if more else job.dtype
                found.setdefault(Variant(dtype, inputs, outputs, bool(cubic)), []).extend(at)
        rows = {variant: np.compress(fits[at], at) for variant, at in found.items()}
        return {v: at for v, at in rows.items() if len(at) and v not in self._refused}

    def run_first(self, job: Job, pictures: list[Tensor]) -> ndarray:
        """Returns which rows it took. Those with more passes get their results in `pictures`."""
        is_done = np.zeros(len(job), bool)
        is_bytes = np.array([picture.dtype is torch.uint8 for picture in pictures])
        for variant, at in self.variants(job, is_bytes).items():
            try:
                for start in range(0, len(at), _MOST_PICTURES):
                    _run(variant, job, part := at[start : start + _MOST_PICTURES], pictures)
                    is_done[part] = True
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Each is compiled at first use, by tools that may fail.
                self._refused.add(variant)
                note = f"The fused Triton kernel failed, so torch does its work: {gist(error)}"
                self._notes.append(note)
                warn_once(note, key="Triton failed")
        return is_done


def _run(variant: Variant, job: Job, at: ndarray, pictures: list[Tensor]) -> None:
    passes, sources = job.programs.passes[at, 0], picked(pictures, at)
    passes.values[:, SOURCE:TARGET] = [(s.data_ptr(), *s.shape, *s.stride()) for s in sources]
    limits = passes.values[:, [SOURCE + WIDTH, SOURCE + HEIGHT]]
    # The kernels trust these numbers with raw memory.
    assert ((passes.window[:, 0] >= 0) & (passes.window[:, 1] <= limits)).all()
    holders, unfinished = holders_of(job, job.rows[at]), (job.programs.counts[at] > 1).nonzero()[0]
    for number in unfinished.tolist():
        shape = 1, int(passes.outputs[number]), *passes.size[number].astype(int).tolist()
        holders[number] = torch.empty(shape, dtype=variant.dtype, device=sources[0].device)
    aim(passes, holders, job.rows[at])
    _launch(variant, passes, holders[0])
    for number in unfinished.tolist():
        pictures[at[number]] = holders[number][0].permute(1, 2, 0)


def _launch(variant: Variant, passes: Passes, like: Tensor) -> None:
    from gpuaug.backends.triton import kernels

    whole = Passes(np.nan_to_num(passes.values).clip(-(2.0**63), 2.0**62), passes.room)
    for coordinates in (whole.values[:, ORIGIN:FILTER], *whole.borders[:2]):
        coordinates[...] = fixed(coordinates)
    tables = upload_all([whole.values, passes.values], like.device, _TABLE_TYPES)
    tiles = int(np.ceil(passes.size / (TILE // TILE_WIDTH, TILE_WIDTH)).prod(1).max())
    arguments, grid = (*tables, passes.values.shape[1], like), (tiles, len(passes))
    with _launching:
        if variant.inputs:
            kernels.images[grid](*arguments, *variant[1:], TILE)
        else:
            kernels.labels[grid](*arguments, TILE)
