"""Steps that map each channel's values on their own."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gpuaug.backends.pixels.parameters import columns
from gpuaug.plan.ops import Quantize
from gpuaug.plan.pixel_ops import Autocontrast, Equalize, Invert, Posterize, Solarize


def quantize(pixels: torch.Tensor, ops: Sequence[Quantize]) -> torch.Tensor:
    op = ops[0]
    return (pixels * op.gain).floor_().clamp_(0, op.peak).mul_(1 / op.peak)


def invert(pixels: torch.Tensor, ops: Sequence[Invert]) -> torch.Tensor:
    return 1 - pixels


def solarize(pixels: torch.Tensor, ops: Sequence[Solarize]) -> torch.Tensor:
    (threshold,) = columns([[op.threshold] for op in ops], pixels)
    return torch.where(pixels >= threshold, 1 - pixels, pixels)


def posterize(pixels: torch.Tensor, ops: Sequence[Posterize]) -> torch.Tensor:
    gain, lift, top, rise = columns([op.staircase() for op in ops], pixels)
    return torch.addcmul(lift, pixels, gain).floor_().clamp_min_(0).clamp_max_(top).mul_(rise)


def autocontrast(pixels: torch.Tensor, ops: Sequence[Autocontrast]) -> torch.Tensor:
    least = pixels.amin((2, 3), keepdim=True)
    spread = pixels.amax((2, 3), keepdim=True) - least
    flat = spread <= Autocontrast.FLAT
    return (pixels - least.masked_fill(flat, 0)).div_(spread.masked_fill(flat, 1)).clamp_(0, 1)


def equalize(pixels: torch.Tensor, ops: Sequence[Equalize]) -> torch.Tensor:
    gain, lift = columns([(op.gain, op.lift) for op in ops], pixels)
    # A NaN would become an index that trips an assertion on the device.
    levels = torch.addcmul(lift, pixels, gain).nan_to_num_().clamp_(0, 255).long().flatten(2)
    counts = torch.zeros((*levels.shape[:2], 256), dtype=torch.int32, device=pixels.device)
    counts.scatter_add_(2, levels, counts.new_ones(()).expand_as(levels))
    below = counts.cumsum(2) - counts
    step = below.gather(2, levels.amax(2, keepdim=True)) // 255
    table = ((below + step // 2) // step.clamp_min(1)).clamp_max(255)
    table = torch.where(step > 0, table, torch.arange(256, device=pixels.device))
    return (table.float() * (1 / 255)).gather(2, levels).view(pixels.shape)
