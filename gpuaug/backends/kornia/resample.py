"""A pass's geometry in torch: the cut, the antialiased resize, the warp and the borders."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.nn.functional import embedding_bag, grid_sample

from gpuaug.backends.taps import filter_taps
from gpuaug.device import upload, upload_all
from gpuaug.plan import geometry, sampling
from gpuaug.plan.geometry import BITS, FAR, HORIZON, OUTWARD, fixed
from gpuaug.plan.passes import EDGES, NEAREST, NEAREST_BIAS, SAMPLINGS, Passes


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
    for cut, ceiling in zip(cuts, (passes.ceiling * passes.overshoots()).tolist(), strict=True):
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


Size = Sequence[int]


def warp(middles: Sequence[Tensor], passes: Passes, finite: bool) -> Tensor:
    """(B, C, *size) samples, for passes with one size, sampling, edge and kind of matrix.

    `finite` says that the pictures hold no NaN or infinity.
    """
    device, size = middles[0].device, passes.size[0].astype(int).tolist()
    interpolation = SAMPLINGS[int(passes.sampling[0])]
    edge: Any = EDGES[int(passes.edge[0])]
    if picks_pixels(passes[:1])[0]:
        return sampling.pick(middles, *_whole_points(passes.matrix, size, device), edge)
    # grid_sample spreads a NaN through a weight of zero, and on MPS may lack this padding.
    if interpolation == "bilinear" and edge == "edge" and finite and device.type != "mps":
        return _bilinear(middles, passes.matrix, size)
    x, y = _points(passes.matrix, size, device)
    samples = sampling.interpolate(middles, x, y, interpolation, edge)
    ceiling = float(passes.ceiling[0])
    return samples.clamp_(0, ceiling) if interpolation == "bicubic" and ceiling else samples


def picks_pixels(passes: Passes) -> ndarray:
    """Where slot 3 blends nothing, so that integer gathers can do it exactly."""
    return (passes.sampling <= NEAREST) | geometry.moves_whole_pixels(passes.matrix)


def paint(pixels: Tensor, passes: Passes, finite: bool) -> None:
    """Paint each pass's borders on its row of (B, C, H, W) pixels, in place."""
    for is_hard in (True, False):
        counts = passes.border_count * ((passes.sampling <= NEAREST) == is_hard)
        for layer in range(int(counts.max())):
            to_frame, bounds, fills = (field[:, layer].copy() for field in passes.borders)
            lacks = counts <= layer
            to_frame[lacks], bounds[lacks], fills[lacks] = geometry.identity(1), FAR * OUTWARD, 0
            fill = sampling.fills_like(pixels, fills)
            layout = to_frame, bounds.reshape(-1, 4), pixels.shape[2:], pixels.device
            if is_hard:
                torch.where(_inside(*layout)[:, None], pixels, fill, out=pixels)
            elif finite and np.isfinite(fills).all():
                torch.lerp(fill, pixels, _share(*layout)[:, None], out=pixels)
            else:
                pixels.copy_(sampling.blend(pixels, fill, _share(*layout)[:, None]))


def _bilinear(middles: Sequence[Tensor], matrices: ndarray, size: Size) -> Tensor:
    # grid_sample wants each picture's sides at -1 and 1.
    scales = 2 / np.array([middle.shape[:0:-1] for middle in middles])
    matrices = geometry.scaling(len(middles), scales, -1) @ matrices
    grid = torch.stack(_points(matrices, size, middles[0].device), dim=-1)
    if len({middle.shape for middle in middles}) == 1:
        pairs = [(torch.stack(list(middles)), grid)]
    else:
        pairs = [(one[None], at) for one, at in zip(middles, grid.split(1), strict=True)]
    samples = [
        grid_sample(pictures.float(), at, padding_mode="border", align_corners=False)
        for pictures, at in pairs
    ]
    return samples[0] if len(samples) == 1 else torch.cat(samples)


def _from_indices(matrices: ndarray) -> ndarray:
    """Matrices that take a pixel's index, not its centre; if affine, their first two rows."""
    return (matrices @ geometry.scaling(1, shift=0.5))[:, : 2 + geometry.is_tilted(matrices).any()]


def _points(matrices: ndarray, size: Size, device: torch.device) -> list[Tensor]:
    """Where the matrices take each pixel's centre, as (B, *size) float32 x and y."""
    x, y, *divisor = _planes(upload(_from_indices(matrices), np.float32, device), size)
    if not divisor:
        return [x, y]
    # A point beyond the horizon goes outside every border, even on a side that is FAR.
    seen = divisor[0] > HORIZON
    return [torch.where(seen, at / divisor[0], -4 * FAR) for at in (x, y)]


def _whole_points(matrices: ndarray, size: Size, device: torch.device) -> tuple[Tensor, Tensor]:
    """The pixel under each mapped centre, as int64 x and y."""
    if geometry.is_tilted(matrices).any():
        x, y = _points(matrices, size, device)
        return sampling.floor_to_index(x + NEAREST_BIAS), sampling.floor_to_index(y + NEAREST_BIAS)
    x, y = _fixed_points(matrices, size, device)
    return x >> BITS, y >> BITS


def _fixed_points(matrices: ndarray, size: Size, device: torch.device) -> list[Tensor]:
    table = _from_indices(matrices)
    table[:, :, 2] += NEAREST_BIAS
    return _planes(upload(fixed(table), np.int64, device), size)


def _planes(table: Tensor, size: Size) -> list[Tensor]:
    """For each row (a, b, c) of the matrices, a * column + b * row + c at every pixel."""
    rows, columns = (torch.arange(n, dtype=table.dtype, device=table.device) for n in size)
    a, b, c = table[:, :, :, None, None].unbind(2)
    return list((a * columns + (b * rows[:, None] + c)).unbind(1))


def _share(to_frame: ndarray, bounds: ndarray, size: Size, device: torch.device) -> Tensor:
    u, v = _points(to_frame, size, device)
    left, top, right, bottom = upload(bounds, np.float32, device)[:, :, None, None].unbind(1)
    return sampling.share_between(u, left, right).mul_(sampling.share_between(v, top, bottom))


def _inside(to_frame: ndarray, bounds: ndarray, size: Size, device: torch.device) -> Tensor:
    if geometry.is_tilted(to_frame).any():
        u, v = _points(to_frame, size, device)
        sides = upload(bounds - NEAREST_BIAS, np.float32, device)
    else:
        u, v = _fixed_points(to_frame, size, device)
        sides = upload(fixed(bounds), np.int64, device)
    left, top, right, bottom = sides[:, :, None, None].unbind(1)
    return (u >= left) & (u < right) & (v >= top) & (v < bottom)
