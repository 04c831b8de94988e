"""Slots 3 and 5 of a pass: sampling through a matrix, and painting what lies outside."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.nn.functional import grid_sample

from gpuaug.device.uploads import upload
from gpuaug.plan import geometry, sampling
from gpuaug.plan.fixed_point import BITS, fixed
from gpuaug.plan.geometry import FAR, HORIZON, OUTWARD
from gpuaug.plan.passes import EDGES, NEAREST, NEAREST_BIAS, SAMPLINGS, Passes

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
