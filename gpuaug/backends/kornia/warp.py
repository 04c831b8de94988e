"""Slots 3 and 5 of a pass: sampling through a matrix, and painting what lies outside."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from gpuaug.backends import sampling
from gpuaug.backends.kornia.fixed_point import BITS, fixed, from_first_centre
from gpuaug.device.uploads import upload
from gpuaug.plan.geometry import IDENTITY, Matrix, Size, moves_whole_pixels, projective
from gpuaug.plan.program import FAR, HORIZON, NEAREST_BIAS, Border, Resample


def warp(middles: Sequence[Tensor], steps: Sequence[Resample], finite: bool) -> Tensor:
    """(B, C, *size) samples, for steps with one size, interpolation, edge and kind of matrix.

    `finite` says that the pictures hold no NaN or infinity.
    """
    step, device = steps[0], middles[0].device
    matrices = [step.matrix or IDENTITY for step in steps]
    if picks_pixels(step):
        x, y = _whole_points(matrices, step.size, device)
        return sampling.pick(middles, x, y, step.edge)
    # grid_sample spreads a NaN through a weight of zero, and on MPS may lack this padding.
    if step.interpolation == "bilinear" and step.edge == "edge" and finite and device.type != "mps":
        return _bilinear(middles, matrices, step.size)
    x, y = _points(matrices, step.size, device)
    samples = sampling.interpolate(middles, x, y, step.interpolation, step.edge)
    if step.interpolation == "bicubic" and step.ceiling is not None:
        samples.clamp_(0, step.ceiling)
    return samples


def picks_pixels(step: Resample) -> bool:
    """Whether slot 3 blends nothing, so that integer gathers can do it exactly."""
    return _is_nearest(step) or moves_whole_pixels(step.matrix or IDENTITY)


def paint(pixels: Tensor, steps: Sequence[Resample], finite: bool) -> None:
    """Paint each step's borders on its row of (B, C, H, W) pixels, in place."""
    nothing = Border(IDENTITY, (-FAR, -FAR, FAR, FAR), (0.0,) * pixels.shape[1])
    for hard in (True, False):
        stacks = [step.borders if _is_nearest(step) == hard else () for step in steps]
        for borders in zip_longest(*stacks, fillvalue=nothing):
            _paint_layer(pixels, borders, hard, finite)


def _is_nearest(step: Resample) -> bool:
    return step.interpolation in ("nearest", "exact")


def _paint_layer(pixels: Tensor, borders: Sequence[Border], hard: bool, finite: bool) -> None:
    size = pixels.shape[2], pixels.shape[3]
    fills = [border.fill for border in borders]
    fill = sampling.fills_like(pixels, fills)
    if hard:
        torch.where(_inside(borders, size, pixels.device)[:, None], pixels, fill, out=pixels)
        return
    share = _share(borders, size, pixels.device)[:, None]
    if finite and math.isfinite(sum(map(sum, fills))):
        torch.lerp(fill, pixels, share, out=pixels)
    else:
        pixels.copy_(sampling.blend(pixels, fill, share))


def _bilinear(middles: Sequence[Tensor], matrices: Sequence[Matrix], size: Size) -> Tensor:
    device = middles[0].device
    # grid_sample wants each picture's sides at -1 and 1.
    table = np.array([projective(matrix) for matrix in matrices]).reshape(-1, 3, 3)
    scales = 2 / np.array([middle.shape[:0:-1] for middle in middles])
    table[:, :2] = table[:, :2] * scales[:, :, None] - table[:, 2:]
    kept = max(map(len, matrices))
    grid = torch.stack(_points(table.reshape(-1, 9)[:, :kept].tolist(), size, device), dim=-1)
    if len({middle.shape for middle in middles}) == 1:
        pairs = [(torch.stack(list(middles)), grid)]
    else:
        pairs = [(one[None], at) for one, at in zip(middles, grid.split(1), strict=True)]
    samples = [
        grid_sample(pictures.float(), at, padding_mode="border", align_corners=False)
        for pictures, at in pairs
    ]
    return samples[0] if len(samples) == 1 else torch.cat(samples)


def _points(matrices: Sequence[Matrix], size: Size, device: torch.device) -> tuple[Tensor, Tensor]:
    """Where the matrices take each pixel's centre, as (B, *size) float32 x and y."""
    rows = 3 if max(map(len, matrices)) == 9 else 2
    table = from_first_centre([projective(matrix)[: 3 * rows] for matrix in matrices])
    x, y, *divisor = _planes(upload(table, np.float32, device), size)
    if not divisor:
        return x, y
    # A point beyond the horizon goes outside every border, even on a side that is FAR.
    seen = divisor[0] > HORIZON
    x, y = (torch.where(seen, at / divisor[0], -4 * FAR) for at in (x, y))
    return x, y


def _whole_points(
    matrices: Sequence[Matrix], size: Size, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The pixel under each mapped centre, as int64 x and y."""
    if max(map(len, matrices)) == 9:
        x, y = _points(matrices, size, device)
        return sampling.floor_to_index(x + NEAREST_BIAS), sampling.floor_to_index(y + NEAREST_BIAS)
    x, y = _fixed_points(matrices, size, device)
    return x >> BITS, y >> BITS


def _fixed_points(matrices: Sequence[Matrix], size: Size, device: torch.device) -> list[Tensor]:
    table = from_first_centre(matrices)
    table[:, :, 2] += NEAREST_BIAS
    return _planes(upload(fixed(table), np.int64, device), size)


def _planes(table: Tensor, size: Size) -> list[Tensor]:
    """For each row (a, b, c) of the matrices, a * column + b * row + c at every pixel."""
    rows, columns = (torch.arange(n, dtype=table.dtype, device=table.device) for n in size)
    a, b, c = table[:, :, :, None, None].unbind(2)
    return list((a * columns + (b * rows[:, None] + c)).unbind(1))


def _share(borders: Sequence[Border], size: Size, device: torch.device) -> Tensor:
    u, v = _points([border.to_frame for border in borders], size, device)
    bounds = upload([border.bounds for border in borders], np.float32, device)
    left, top, right, bottom = bounds[:, :, None, None].unbind(1)
    return sampling.share_between(u, left, right).mul_(sampling.share_between(v, top, bottom))


def _inside(borders: Sequence[Border], size: Size, device: torch.device) -> Tensor:
    matrices = [border.to_frame for border in borders]
    table = np.array([border.bounds for border in borders], np.float64)
    if max(map(len, matrices)) == 9:
        u, v = _points(matrices, size, device)
        bounds = upload(table - NEAREST_BIAS, np.float32, device)
    else:
        u, v = _fixed_points(matrices, size, device)
        bounds = upload(fixed(table), np.int64, device)
    left, top, right, bottom = bounds[:, :, None, None].unbind(1)
    return (u >= left) & (u < right) & (v >= top) & (v < bottom)
