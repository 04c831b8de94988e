"""OpenCV's equalizations, over 256 levels. On the CPU they need that library."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from gpuaug.plan.ops import PixelOp, Tonal
from gpuaug.plan.steps import beside, check_grey_or_rgb
from gpuaug.plan.steps.channels import weighed
from gpuaug.plan.steps.filters import extended
from gpuaug.plan.steps.tones import as_bytes, from_bytes, nearest_levels

# From linear sRGB to CIE's XYZ, as shares of white's.
_TO_XYZ = np.array(
    [(0.433953, 0.376219, 0.189828), (0.212671, 0.71516, 0.072169), (0.017758, 0.109477, 0.872765)]
)


def _histograms(levels: Tensor) -> Tensor:
    """Along the last dimension. Unlike `bincount`, it does not wait for the device."""
    counts = levels.new_zeros((*levels.shape[:-1], 256), dtype=torch.int32)
    return counts.scatter_add_(-1, levels.long(), torch.ones_like(levels, dtype=torch.int32))


@dataclass(frozen=True)
class EqualizeHist(Tonal):
    """Each channel's darkest level becomes black, and the rest are spread by their counts."""

    def in_torch(self, pixels: Tensor) -> Tensor:
        levels = nearest_levels(pixels).flatten(2).long()
        below = _histograms(levels).cumsum(2).gather(2, levels)
        below -= below.amin(2, keepdim=True)
        most = below.amax(2, keepdim=True)
        spread = (below * (torch.full_like(most, 255) / most)).round_()
        return torch.where(most > 0, spread, levels).mul_(1 / 255).view(pixels.shape)

    def on_host(self, image: ndarray, row: int) -> ndarray:
        import cv2

        return from_bytes(map(cv2.equalizeHist, as_bytes(image)), image)


@dataclass(frozen=True)
class Clahe(Tonal):
    """Equalize lightness in tiles, `across` by `down`, and blend between their centres.

    No level counts for more than `limits` times the mean count.
    """

    limits: ndarray
    across: int
    down: int

    def bind(self, channels: int, peak: int | None) -> PixelOp:
        check_grey_or_rgb("CLAHE", channels)
        return self

    def on_host(self, image: ndarray, row: int) -> ndarray:
        import cv2

        equalized = cv2.createCLAHE(float(self.limits[row]), (self.across, self.down)).apply
        if len(image) == 1:
            return from_bytes(map(equalized, as_bytes(image)), image)
        lab = cv2.cvtColor(cv2.merge(list(as_bytes(image))), cv2.COLOR_RGB2LAB)
        cv2.insertChannel(equalized(cv2.extractChannel(lab, 0)), lab, 0)
        return from_bytes(cv2.split(cv2.cvtColor(lab, cv2.COLOR_LAB2RGB)), image)

    def in_torch(self, pixels: Tensor) -> Tensor:
        """kornia's own has other tiles than OpenCV's, and one limit for a batch."""
        levels = nearest_levels(pixels).contiguous()
        if pixels.shape[1] == 1:
            return self._equalized(levels).mul_(1 / 255)
        lightness, a, b = _to_lab(levels / 255)
        return _from_lab(self._equalized(nearest_levels(lightness)) / 255, a.round_(), b.round_())

    def _equalized(self, levels: Tensor) -> Tensor:
        (height, width), padded = levels.shape[2:], levels
        if height % self.down or width % self.across:  # OpenCV then pads both.
            margins = (0, self.down - height % self.down), (0, self.across - width % self.across)
            padded = extended(levels, *margins)
        tiles = padded.unflatten(3, (self.across, -1)).unflatten(2, (self.down, -1)).transpose(3, 4)
        tables, levels = self._tables(tiles.flatten(4).squeeze(1)).flatten(1), levels.long()
        sides = zip((height, width), tiles.shape[4:], (self.down, self.across), strict=True)
        (rows, down), ((left, right), across) = (_between(*side, levels.device) for side in sides)

        def looked_up(row: Tensor, column: Tensor) -> Tensor:
            places = levels + (row[:, None] * self.across + column) * 256
            return tables.gather(1, places.flatten(1)).view(levels.shape)

        upper, lower = (looked_up(row, left).lerp_(looked_up(row, right), across) for row in rows)
        return upper.lerp_(lower, down[:, None]).round_()

    def _tables(self, tiles: Tensor) -> Tensor:
        """What the limit cuts off is shared by all levels, and its remainder at even intervals."""
        area, levels = tiles.shape[-1], torch.arange(256, device=tiles.device)
        most = beside(tiles, (self.limits * area // 256).clip(1, area)).int()
        counts = _histograms(tiles).clamp_max_(most)
        excess = area - counts.sum(3, keepdim=True)
        interval = 256 // (excess % 256).clamp_min(1)
        spread = (levels + 1) * (excess // 256) + (levels // interval + 1).clamp_max(excess % 256)
        return ((counts.cumsum(3) + spread) * (255 / area)).round_()


def _between(
    length: int, tile: int, tiles: int, device: torch.device
) -> tuple[list[Tensor], Tensor]:
    """The tiles before and after each pixel along a side, and its share of the way between."""
    places = torch.arange(length, device=device) * (1 / tile) - 0.5
    before = places.floor()
    return [(before + step).clamp_(0, tiles - 1).long() for step in (0, 1)], places - before


def _to_lab(pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With lightness from 0 to 1. kornia's conversions wait for the device."""
    linear = torch.where(pixels > 0.04045, ((pixels + 0.055) / 1.055) ** 2.4, pixels / 12.92)
    # With OpenCV's roundings, also of 1.16 to 296 / 255, since equalizing would magnify them.
    xyz = (
        _mixed(linear.mul_(2040).round_(), np.rint(_TO_XYZ * 4096) / 4096).add_(0.5).floor_() / 2040
    )
    x, y, z = torch.where(xyz > 0.008856, xyz ** (1 / 3), xyz * 7.787 + 4 / 29).split(1, 1)
    return y * (296 / 255) - 0.16, (x - y) * 500, (y - z) * 200


def _from_lab(lightness: Tensor, a: Tensor, b: Tensor) -> Tensor:
    y = (lightness + 0.16) / 1.16
    roots = torch.cat([y + a / 500, y, y - b / 200], 1)
    xyz = torch.where(roots > 6 / 29, roots**3, (roots - 4 / 29) / 7.787)
    linear = _mixed(xyz, np.linalg.inv(_TO_XYZ)).clamp_(0, 1)
    return torch.where(linear > 0.0031308, linear ** (1 / 2.4) * 1.055 - 0.055, linear * 12.92)


def _mixed(pixels: Tensor, matrix: ndarray) -> Tensor:
    return torch.cat([weighed(pixels, shares) for shares in matrix.tolist()], 1)
