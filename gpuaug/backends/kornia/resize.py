"""Slots 1 and 2 of a pass: the cut and the antialiased resize, for pictures of any sizes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from gpuaug.backends.taps import filter_taps
from gpuaug.device.uploads import upload_all
from gpuaug.plan.program import Resample


def middles(pictures: Sequence[Tensor], steps: Sequence[Resample]) -> list[Tensor]:
    """Each (C, H, W) picture after slot 2. One with no filter keeps its dtype."""
    tables = [table for step in steps if step.filter for table in _tables(step)]
    on_device = iter(upload_all(tables, pictures[0].device))
    results = []
    for picture, step in zip(pictures, steps, strict=True):
        left, top, right, bottom = step.window
        cut = picture.narrow(1, top, bottom - top).narrow(2, left, right - left)
        if step.filter:
            down, across = ([next(on_device) for _ in range(3)] for _ in range(2))
            results.append(_filtered(cut, step, down, across))
        else:
            x0, y0, x1, y1 = step.region
            flipped = [axis for axis, swapped in ((1, y0 > y1), (2, x0 > x1)) if swapped]
            results.append(cut.flip(flipped) if flipped else cut)
    return results


def _filtered(cut: Tensor, step: Resample, down: list[Tensor], across: list[Tensor]) -> Tensor:
    rows = _weighted_rows(cut.permute(1, 2, 0), *down)
    middle = _weighted_rows(rows.transpose(0, 1), *across).permute(2, 1, 0)
    if step.filter == "bicubic" and step.ceiling is not None:
        middle.clamp_(0, step.ceiling)
    return middle


def _weighted_rows(rows: Tensor, taps: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    # One gather-and-sum kernel. A matrix product would be subject to TF32, and spread any NaN.
    table = rows.to(torch.float32, memory_format=torch.contiguous_format).flatten(1)
    summed = embedding_bag(taps, table, starts, mode="sum", per_sample_weights=weights)
    return summed.unflatten(1, rows.shape[1:])


def _tables(step: Resample) -> list[np.ndarray]:
    """Down and then across: the rows to read, where each output's rows start, and the weights."""
    assert step.filter
    left, top, right, bottom = step.window
    x0, y0, x1, y1 = step.region
    tables = []
    for axis in ((y0, y1, step.middle[0], bottom - top), (x0, x1, step.middle[1], right - left)):
        first, weights = filter_taps(*axis, step.filter)
        outputs, taps = weights.nonzero()
        starts = outputs.searchsorted(np.arange(len(first)))
        tables += [first[outputs] + taps, starts, weights[outputs, taps]]
    return tables
