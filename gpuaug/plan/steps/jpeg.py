"""The losses of a JPEG round trip, in the integer arithmetic that libjpeg uses by default.

Entropy coding loses nothing and is left out. The rest gives libjpeg's pixels exactly.
"""

from __future__ import annotations

import io
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch

from gpuaug._errors import Misuse
from gpuaug.device import upload
from gpuaug.plan.ops import PixelOp
from gpuaug.plan.steps import check_grey_or_rgb
from gpuaug.plan.steps.tones import as_bytes, from_bytes

_LONGEST_SIDE = 65500
# The tables of the JPEG standard's annex K, which stand for quality 50.
_LUMA_STEPS = (
    16, 11, 10, 16, 24, 40, 51, 61,      12, 12, 14, 19, 26, 58, 60, 55,
    14, 13, 16, 24, 40, 57, 69, 56,      14, 17, 22, 29, 51, 87, 80, 62,
    18, 22, 37, 56, 68, 109, 103, 77,    24, 35, 55, 64, 81, 104, 113, 92,
    49, 64, 78, 87, 103, 121, 120, 101,  72, 92, 95, 98, 112, 100, 103, 99,
)  # fmt: skip
_CHROMA_STEPS = (
    17, 18, 24, 47, 99, 99, 99, 99,      18, 21, 26, 66, 99, 99, 99, 99,
    24, 26, 56, 99, 99, 99, 99, 99,      47, 66, 99, 99, 99, 99, 99, 99,
    *(99,) * 32,
)  # fmt: skip
# The 8-point DCT in 13-bit fixed point, rounded as libjpeg's butterflies round it.
_DCT = (
    8192, 8192, 8192, 8192, 8192, 8192, 8192, 8192,
    11363, 9633, 6437, 2260, -2260, -6437, -9633, -11363,
    10703, 4433, -4433, -10703, -10703, -4433, 4433, 10703,
    9633, -2259, -11362, -6436, 6436, 11362, 2259, -9633,
    8192, -8192, -8192, 8192, 8192, -8192, -8192, 8192,
    6437, -11362, 2261, 9633, -9633, -2261, 11362, -6437,
    4433, -10704, 10704, -4433, -4433, 10704, -10704, 4433,
    2260, -6436, 9633, -11363, 11363, -9633, 6436, -2260,
)  # fmt: skip
_HALF = 1 << 15


@dataclass(frozen=True)
class Jpeg(PixelOp):
    """What libjpeg's encoder and decoder make of an image, with chroma halved both ways.

    With `bgr`, it takes the first channel for blue, as OpenCV does. `floats` admits those too.
    """

    qualities: np.ndarray
    bgr: bool = False
    floats: bool = False

    def bind(self, channels: int, peak: int | None) -> PixelOp:
        check_grey_or_rgb("JPEG", channels)
        if peak != 255 and not (self.floats and peak is None):
            raise Misuse(
                "JPEG needs uint8 pixels. Put it before ToTensor, ToDtype and Normalize, or after "
                "ToDtype(torch.uint8, scale=True)."
            )
        return self

    def in_torch(self, pixels: torch.Tensor) -> torch.Tensor:
        if self.bgr:
            return _round_trip(pixels.flip(1), self.qualities.tolist()).flip(1)
        return _round_trip(pixels, self.qualities.tolist())

    def on_host(self, image: np.ndarray, row: int) -> np.ndarray | None:
        import PIL.Image

        if max(image.shape) > _LONGEST_SIDE:
            return None
        order = slice(None, None, -1 if self.bgr else 1)
        bands, file = list(map(PIL.Image.fromarray, as_bytes(image)[order])), io.BytesIO()
        picture = PIL.Image.merge("RGB", bands) if len(bands) == 3 else bands[0]
        picture.save(file, "JPEG", quality=int(self.qualities[row]))
        decoded = PIL.Image.open(file, formats=["JPEG"]).split()
        return from_bytes(map(np.asarray, decoded[order]), image)


@lru_cache(maxsize=100)
def _tables(quality: int) -> tuple[int, ...]:
    percent = 5000 // quality if quality < 50 else 200 - 2 * quality
    steps = ((step * percent + 50) // 100 for step in _LUMA_STEPS + _CHROMA_STEPS)
    return (*(min(max(step, 1), 255) for step in steps), *_DCT)


def _round_trip(pixels: torch.Tensor, qualities: list[int]) -> torch.Tensor:
    tables = upload(list(map(_tables, qualities)), np.int32, pixels.device)
    luma_steps, chroma_steps, dct = tables.view(len(pixels), 3, 1, 1, 1, 8, 8).unbind(1)
    levels = (pixels * 255).round_().clamp_(0, 255).int()
    if pixels.shape[1] == 1:
        return _coded(levels, luma_steps, dct).float().mul_(1 / 255)
    height, width = pixels.shape[2:]
    luma, chroma = _to_ycbcr(levels)
    chroma = _coded(_halved(chroma), chroma_steps, dct).narrow(3, 0, (width + 1) // 2)
    chroma = _doubled(chroma).narrow(2, 0, height).narrow(3, 0, width)
    return _to_rgb(_coded(luma, luma_steps, dct), chroma).float().mul_(1 / 255)


def _to_ycbcr(levels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    red, green, blue = levels.split(1, dim=1)
    luma = (19595 * red + 38470 * green + 7471 * blue + _HALF) >> 16
    blueness = _HALF * blue - 11059 * red - 21709 * green
    redness = _HALF * red - 27439 * green - 5329 * blue
    return luma, (torch.cat([blueness, redness], 1) + ((128 << 16) + _HALF - 1)) >> 16


def _to_rgb(luma: torch.Tensor, chroma: torch.Tensor) -> torch.Tensor:
    blueness, redness = (chroma - 128).split(1, dim=1)
    changes = [91881 * redness, -22554 * blueness - 46802 * redness, 116130 * blueness]
    return (((torch.cat(changes, 1) + _HALF) >> 16) + luma).clamp_(0, 255)


def _continued(planes: torch.Tensor, dim: int, start: int, stop: int) -> torch.Tensor:
    """Positions `start` to `stop` along `dim`, with the ends repeated where they run out."""
    if (start, stop) == (0, planes.shape[dim]):
        return planes
    positions = torch.arange(start, stop, device=planes.device).clamp_(0, planes.shape[dim] - 1)
    return planes.index_select(dim, positions)


def _padded(planes: torch.Tensor, down: int, across: int) -> torch.Tensor:
    """With sides that are multiples of `down` and `across`."""
    height, width = planes.shape[2:]
    return _continued(
        _continued(planes, 2, 0, height + -height % down), 3, 0, width + -width % across
    )


def _halved(chroma: torch.Tensor) -> torch.Tensor:
    quads = _padded(chroma, 2, 16).unflatten(3, (-1, 2)).unflatten(2, (-1, 2))
    sums = quads.sum((3, 5), dtype=torch.int32)
    # Ties round down and up in alternate columns.
    bias = 1 + torch.arange(sums.shape[3], dtype=torch.int32, device=sums.device) % 2
    return (sums + bias) >> 2


def _doubled(chroma: torch.Tensor) -> torch.Tensor:
    """Bilinear, but libjpeg only repeats the samples of a plane under three wide."""
    if chroma.shape[3] < 3:
        return chroma.repeat_interleave(2, dim=2).repeat_interleave(2, dim=3)
    for dim, biases in ((2, (0, 0)), (3, (8, 7))):
        halves = [
            3 * chroma + _continued(chroma, dim, side, chroma.shape[dim] + side) + bias
            for side, bias in zip((-1, 1), biases, strict=True)
        ]
        chroma = torch.stack(halves, dim + 1).flatten(dim, dim + 1)
    return chroma >> 4


def _coded(planes: torch.Tensor, steps: torch.Tensor, dct: torch.Tensor) -> torch.Tensor:
    """Planes after their 8x8 blocks' coefficients are rounded to multiples of `steps`."""
    height, width = planes.shape[2:]
    blocks = (_padded(planes, 8, 8) - 128).unflatten(3, (-1, 8)).unflatten(2, (-1, 8))
    blocks = blocks.transpose(3, 4)
    eightfold = _product(dct, _product(blocks, dct.mT, 11), 15)
    kept = (eightfold.abs() + 4 * steps) // (8 * steps) * steps * eightfold.sign()
    blocks = _product(_product(dct.mT, kept, 11), dct, 18).add_(128).clamp_(0, 255)
    return blocks.transpose(3, 4).flatten(4).flatten(2, 3).narrow(2, 0, height).narrow(3, 0, width)


def _product(left: torch.Tensor, right: torch.Tensor, shift: int) -> torch.Tensor:
    """`left @ right / 2**shift`, rounded. Devices have no matrix product of integers."""
    (column, row), *terms = zip(left.split(1, dim=-1), right.split(1, dim=-2), strict=True)
    total = column * row
    for column, row in terms:
        total.addcmul_(column, row)
    return total.add_(1 << shift - 1) >> shift
