"""Noise that is a hash of a seed and a position, and so the same on every device."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from gpuaug.backends.pixels.parameters import columns, upload
from gpuaug.plan.pixel_ops import Erase, Noise

# Odd, with well-spread bits, and within int32. Products wrap around.
MULTIPLIERS = (0x61C88647, 0x21F0AAAD, 0x735A2D97)


def keys_of(seed: int) -> tuple[int, int]:
    """Two keys of 24 bits, which float32 parameters carry exactly."""
    return seed & 0xFFFFFF, seed >> 24 & 0xFFFFFF


def quantile(ranks: torch.Tensor) -> torch.Tensor:
    """The standard normal value for each of the 65536 equally likely ranks from -32768."""
    return ranks.float().add_(0.5).mul_(2.0**-15).erfinv_().mul_(math.sqrt(2))


def _normal(pixels: torch.Tensor, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    shape = pixels.shape[1:]
    counter = torch.arange(math.prod(shape), dtype=torch.int32, device=pixels.device).view(shape)
    state = counter * MULTIPLIERS[0] + first.int()
    state = state.bitwise_xor_((state >> 16).bitwise_and_(0xFFFF)).mul_(MULTIPLIERS[1])
    state = state.bitwise_xor_(second.int())
    state = state.bitwise_xor_((state >> 15).bitwise_and_(0x1FFFF)).mul_(MULTIPLIERS[2])
    return quantile(state >> 16)


def add_noise(pixels: torch.Tensor, ops: Sequence[Noise]) -> torch.Tensor:
    mean, sigma, *keys = columns([(op.mean, op.sigma, *keys_of(op.seed)) for op in ops], pixels)
    noisy = _normal(pixels, *keys).mul_(sigma).add_(mean).add_(pixels)
    return noisy.clamp_(0, 1) if ops[0].clip else noisy


def erase(pixels: torch.Tensor, ops: Sequence[Erase]) -> torch.Tensor:
    table = upload([(*op.window, *(op.values or keys_of(op.seed))) for op in ops], pixels)
    window, paint = table.view(len(ops), -1, 1, 1).tensor_split([4], dim=1)
    if ops[0].values is None:
        paint = _normal(pixels, *paint.split(1, dim=1))
        paint = paint.clamp_(0, 1) if ops[0].clip else paint
    left, top, right, bottom = window.split(1, dim=1)
    y = torch.arange(pixels.shape[2], device=pixels.device).view(-1, 1)
    x = torch.arange(pixels.shape[3], device=pixels.device)
    return torch.where(((top <= y) & (y < bottom)) & ((left <= x) & (x < right)), paint, pixels)
