"""Steps that look at a pixel's neighbours."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.nn import functional

from gpuaug.backends.pixels.parameters import columns, upload
from gpuaug.plan.pixel_ops import Blur, Sharpen


def blur(pixels: torch.Tensor, ops: Sequence[Blur]) -> torch.Tensor:
    from kornia.filters import filter2d_separable

    taps = upload([op.taps(op.width) + op.taps(op.height) for op in ops], pixels)
    across, down = taps.split((ops[0].width, ops[0].height), dim=1)
    return filter2d_separable(pixels.contiguous(), across, down, border_type="reflect")


def sharpen(pixels: torch.Tensor, ops: Sequence[Sharpen]) -> torch.Tensor:
    if min(pixels.shape[2:]) < 3:
        return pixels.clone()
    (pull,) = columns([[op.pull] for op in ops], pixels)
    inner = pixels.narrow(2, 1, pixels.shape[2] - 2).narrow(3, 1, pixels.shape[3] - 2)
    change = functional.avg_pool2d(pixels, 3, stride=1).sub_(inner).mul_(pull)
    return functional.pad(change, (1, 1, 1, 1)).add_(pixels).clamp_(0, 1)
