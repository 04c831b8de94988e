"""MixUp and CutMix in one Triton launch, for a batch that came through Triton's kernels."""

from __future__ import annotations

import numpy as np
import torch
import triton
import triton.language as tl

from gpuaug.device import launching, upload

BLOCK = 1024


def with_previous(planes: torch.Tensor, windows: np.ndarray, shares: np.ndarray) -> torch.Tensor:
    """Inside its (left, top, right, bottom) window, each sample gets a share of the one before."""
    is_interleaved = planes.ndim == 4 and planes.stride(1) == 1 < planes.shape[1]
    layout = torch.channels_last if is_interleaved else torch.contiguous_format
    planes, size = planes.contiguous(memory_format=layout), planes[0].numel()
    result = torch.empty_like(planes)
    sides = size, *planes.shape[-2:], planes.shape[1] if is_interleaved else 1
    with torch.cuda.device(planes.device), launching:
        table = upload(np.column_stack([windows, shares]), np.float32, planes.device)
        mix[-(-size // BLOCK), len(planes)](planes, result, table, len(planes), *sides, BLOCK)
    return result


@triton.jit(do_not_specialize=["count", "size", "height", "width", "step"])
def mix(
    source: tl.tensor, target: tl.tensor, table: tl.tensor, count: tl.tensor, size: tl.tensor,
    height: tl.tensor, width: tl.tensor, step: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, at = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, y, given = at // step % width, at // step // width % height, table + 5 * row
    inside = (x >= tl.load(given)) & (y >= tl.load(given + 1)) & (at < size)
    inside &= (x < tl.load(given + 2)) & (y < tl.load(given + 3))
    own, share = tl.load(source + row * size + at, at < size), tl.load(given + 4)
    other = tl.load(source + (row + count - 1) % count * size + at, inside)
    # Ids are only ever pasted, and must not pass through float32.
    if own.dtype.is_floating() or own.dtype == tl.uint8:
        blend = own.to(tl.float32) + (other.to(tl.float32) - own.to(tl.float32)) * share
        if own.dtype == tl.uint8:
            blend = tl.floor(blend + 0.5)
        other = tl.where(share == 1, other, blend.to(own.dtype))
    tl.store(target + row * size + at, tl.where(inside, other, own), at < size)
