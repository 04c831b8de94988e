"""Elastic geometry, which runs between passes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from numpy import float32, ndarray
from torch import Tensor

from gpuaug._jit import helper, kernel
from gpuaug.device import upload
from gpuaug.plan import sampling
from gpuaug.plan.ops import Edge, Interpolation, PixelOp
from gpuaug.plan.passes import NEAREST_BIAS

_HALF = 0.5 + NEAREST_BIAS


@dataclass(frozen=True)
class Displacement(PixelOp):
    """`fills` are in the pixels' units. Under "nearest" those keep their values, of any dtype."""

    offsets: ndarray
    interpolation: Interpolation
    fills: ndarray
    edge: Edge = "constant"

    def in_torch(self, pixels: Tensor) -> Tensor:
        (height, width), device = pixels.shape[2:], pixels.device
        offsets = upload(np.stack(list(self.offsets)), np.float32, device)
        fill = sampling.fills_like(pixels, self.fills)
        columns = torch.arange(width, dtype=torch.int64, device=device)
        rows = torch.arange(height, dtype=torch.int64, device=device)[:, None]
        edge = "edge" if self.edge == "constant" else self.edge
        if self.interpolation in ("nearest", "exact"):
            # Rounding the offset alone keeps float error from growing with the image.
            moves = sampling.floor_to_index(offsets + _HALF)
            x, y = columns + moves[..., 0], rows + moves[..., 1]
            samples = sampling.pick(pixels, x, y, edge)
            inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
            return samples if edge == self.edge else torch.where(inside[:, None], samples, fill)
        x, y = offsets[..., 0] + columns + 0.5, offsets[..., 1] + rows + 0.5
        samples = sampling.interpolate(pixels, x, y, self.interpolation, edge)
        share = sampling.share_between(x, 0, width) * sampling.share_between(y, 0, height)
        return samples if edge == self.edge else sampling.blend(samples, fill, share[:, None])

    def on_host(self, image: ndarray, row: int) -> ndarray | None:
        offsets = np.ascontiguousarray(self.offsets[row].transpose(2, 0, 1), float32)
        reach = 1 if self.edge == "constant" else int(max(offsets.max(), -offsets.min())) + 2
        if self.interpolation == "bicubic" or reach > max(image.shape[1:]):
            return None
        # With a margin around the picture, the kernel knows nothing of edges.
        padded = np.pad(image, ((0, 0), (reach, reach), (reach, reach)), self.edge)
        if self.edge == "constant":
            fills = self.fills[row, : len(image), None, None]
            padded[:, :: padded.shape[1] - 1] = padded[:, :, :: padded.shape[2] - 1] = fills
        (_blend if self.interpolation == "bilinear" else _pick)(
            padded, offsets, out := np.empty_like(image)
        )
        return out


@helper
def _within(position: float32, last: int) -> float32:
    return min(position, float32(last)) if position > 0 else float32(0)  # NaN too is outside.


@kernel
def _pick(padded: ndarray, offsets: ndarray, out: ndarray) -> None:
    channels, height, width = padded.shape
    reach = (height - out.shape[1]) // 2
    for y in range(out.shape[1]):
        for x in range(out.shape[2]):
            u = np.floor(offsets[0, y, x] + float32(_HALF)) + float32(x + reach)
            v = np.floor(offsets[1, y, x] + float32(_HALF)) + float32(y + reach)
            left, top = np.uint32(_within(u, width - 1)), np.uint32(_within(v, height - 1))
            for channel in range(channels):
                out[channel, y, x] = padded[channel, top, left]


@kernel
def _blend(padded: ndarray, offsets: ndarray, out: ndarray) -> None:
    channels, height, width = padded.shape
    reach, count = (height - out.shape[1]) // 2, out.shape[2]
    places, shares = np.empty((3, count), np.uint64), np.empty((2, count), float32)
    for y in range(out.shape[1]):
        for x in range(count):
            u = _within(offsets[0, y, x] + float32(x + reach), width - 1)
            v = _within(offsets[1, y, x] + float32(y + reach), height - 1)
            left, top = np.int32(u), np.int32(v)
            shares[0, x], shares[1, x] = u - float32(left), v - float32(top)
            # A neighbour of no weight is not read: it may be NaN, or lie past the margin.
            places[0, x], places[1, x], places[2, x] = (
                top * width + left,
                u > left,
                (v > top) * width,
            )
        for channel in range(channels):
            plane, line = padded[channel].reshape(-1), out[channel, y]
            for x in range(count):
                at, right, down = places[0, x], places[1, x], places[2, x]
                upper = plane[at] + (plane[at + right] - plane[at]) * shares[0, x]
                lower = (
                    plane[at + down] + (plane[at + down + right] - plane[at + down]) * shares[0, x]
                )
                line[x] = upper + (lower - upper) * shares[1, x]
