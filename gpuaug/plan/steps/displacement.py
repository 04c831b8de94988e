"""Elastic geometry, which runs between passes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpuaug.device import upload
from gpuaug.plan import sampling
from gpuaug.plan.ops import Interpolation, PixelOp
from gpuaug.plan.passes import NEAREST_BIAS


@dataclass(frozen=True)
class Displacement(PixelOp):
    """`fills` are in the pixels' units. Under "nearest" those keep their values, of any dtype."""

    offsets: np.ndarray
    interpolation: Interpolation
    fills: np.ndarray

    def in_torch(self, pixels: Tensor) -> Tensor:
        (height, width), device = pixels.shape[2:], pixels.device
        offsets = upload(np.stack(list(self.offsets)), np.float32, device)
        fill = sampling.fills_like(pixels, self.fills)
        columns = torch.arange(width, dtype=torch.int64, device=device)
        rows = torch.arange(height, dtype=torch.int64, device=device)[:, None]
        if self.interpolation in ("nearest", "exact"):
            # Rounding the offset alone keeps float error from growing with the image.
            moves = sampling.floor_to_index(offsets + (0.5 + NEAREST_BIAS))
            x, y = columns + moves[..., 0], rows + moves[..., 1]
            inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
            return torch.where(inside[:, None], sampling.pick(pixels, x, y, "edge"), fill)
        x, y = offsets[..., 0] + columns + 0.5, offsets[..., 1] + rows + 0.5
        share = sampling.share_between(x, 0, width) * sampling.share_between(y, 0, height)
        samples = sampling.interpolate(pixels, x, y, self.interpolation, "edge")
        return sampling.blend(samples, fill, share[:, None])
