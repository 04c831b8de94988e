"""Slots 1 and 2 of a pass: the cut and the antialiased resize, for pictures of any sizes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from gpuaug.backends.taps import filter_taps
from gpuaug.device.uploads import upload_all
from gpuaug.plan.passes import CUBIC, Passes


def middles(pictures: Sequence[Tensor], passes: Passes) -> list[Tensor]:
    """Each HWC picture after slot 2, as CHW. All have a filter, or none: those keep their dtype."""
    windows = passes.window.reshape(-1, 4).astype(int).tolist()
    cuts = [
        picture.narrow(0, top, bottom - top).narrow(1, left, right - left)
        for picture, (left, top, right, bottom) in zip(pictures, windows, strict=True)
    ]
    if not passes.filter[0]:
        flips = ([1] * across + [0] * down for across, down in (passes.step < 0).tolist())
        pairs = zip(cuts, flips, strict=True)
        return [(cut.flip(axes) if axes else cut).permute(2, 0, 1) for cut, axes in pairs]
    tables = [table for at, cut in enumerate(cuts) for table in _tables(passes[at], cut.shape)]
    on_device, results = iter(upload_all(tables, pictures[0].device)), []
    for cut, ceiling in zip(
        cuts, (passes.ceiling * (passes.filter == CUBIC)).tolist(), strict=True
    ):
        rows = _weighted_rows(cut, *islice(on_device, 3))
        middle = _weighted_rows(rows.transpose(0, 1), *islice(on_device, 3)).permute(2, 1, 0)
        results.append(middle.clamp_(0, ceiling) if ceiling else middle)
    return results


def _weighted_rows(rows: Tensor, taps: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    # One gather-and-sum kernel. A matrix product would be subject to TF32, and spread any NaN.
    table = rows.to(torch.float32, memory_format=torch.contiguous_format).flatten(1)
    summed = embedding_bag(taps, table, starts, mode="sum", per_sample_weights=weights)
    return summed.unflatten(1, rows.shape[1:])


def _tables(one: Passes, cut: Sequence[int]) -> list[np.ndarray]:
    """Down and then across: the rows to read, where each output's rows start, and the weights."""
    tables = []
    for axis in zip(one.origin[::-1], one.step[::-1], map(int, one.middle), cut, strict=False):
        first, weights = filter_taps(*axis, int(one.filter))
        outputs, taps = weights.nonzero()
        starts = outputs.searchsorted(np.arange(len(first)))
        tables += [first[outputs] + taps, starts, weights[outputs, taps]]
    return tables
