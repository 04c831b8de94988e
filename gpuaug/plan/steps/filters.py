"""Steps that look at a pixel's neighbours."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from numpy import float32, ndarray
from torch import Tensor
from torch.nn import functional

from gpuaug._jit import helper, kernel
from gpuaug.device import upload
from gpuaug.plan.ops import PixelOp, Tonal
from gpuaug.plan.steps import ONE, beside, check_grey_or_rgb, clamped
from gpuaug.plan.steps.tones import as_bytes, from_bytes, nearest_levels

_NEGLIGIBLE_TAP = 2e-7
# Values that are summed while they stay in the nearest cache.
_RUN = 2048


@dataclass(frozen=True)
class Blur(PixelOp):
    """A Gaussian blur with reflected borders, in a window whose sides are odd.

    `radii` narrow the window for each row. An infinite sigma makes it a box blur.
    """

    width: int
    height: int
    sigmas: ndarray
    radii: ndarray | None = None
    repeats_edge: bool = False

    def _taps(self, rows: int | slice) -> list[ndarray]:
        """Across, and down."""
        offsets = (abs(np.arange(count) - count // 2) for count in (self.width, self.height))
        radii = np.inf if self.radii is None else self.radii[rows, None]
        weights = (
            np.exp(-0.5 * (at / self.sigmas[rows, None]) ** 2) * (at <= radii) for at in offsets
        )
        return [taps / taps.sum(-1, keepdims=True) for taps in weights]

    def in_torch(self, pixels: Tensor) -> Tensor:
        from kornia.filters import filter2d_separable

        taps = beside(pixels, *self._taps(slice(None))).flatten(1)
        across, down = taps.split((self.width, self.height), dim=1)
        margins = (self.height // 2,) * 2, (self.width // 2,) * 2
        return filter2d_separable(
            extended(pixels, *margins, self.repeats_edge), across, down, padding="valid"
        )

    def on_host(self, image: ndarray, row: int) -> ndarray:
        across, down = map(_outward, self._taps(row))
        _blur(image, across, down, self.repeats_edge)
        return image


def pillow_blur(deviations: ndarray) -> Blur:
    """Pillow's `GaussianBlur`, whose box blurs spread a pixel by exactly its `radius`."""
    # The taps of a narrow Gaussian spread less than its sigma says, so solve for three taps.
    variances = deviations.clip(1e-3, 0.55) ** 2
    narrow = np.sqrt(-0.5 / np.log(variances / (2 - 2 * variances)))
    return blur_within(np.ceil(3 * deviations), np.maximum(narrow, deviations), repeats_edge=True)


def blur_within(radii: ndarray, sigmas: ndarray, repeats_edge: bool = False) -> Blur:
    side = 2 * int(radii.max(initial=0)) + 1
    return Blur(side, side, sigmas, radii, repeats_edge)


def _outward(taps: ndarray) -> ndarray:
    """An even number of the taps from the centre on, with the centre's halved."""
    half = taps[len(taps) // 2 :].astype(float32)
    half[0] /= 2
    half = half[half > _NEGLIGIBLE_TAP]
    return np.append(half, float32(0)) if len(half) % 2 else half


@helper
def _inside(position: int, length: int, repeats_edge: bool) -> int:
    if repeats_edge or length == 1:
        return min(max(position, 0), length - 1)
    return length - 1 - abs(length - 1 - position % (2 * length - 2))


def extended(
    pixels: Tensor, down: tuple[int, int], across: tuple[int, int], repeats_edge: bool = False
) -> Tensor:
    """With margins before and after, reflected by default. They may be wider than the image."""
    if repeats_edge or max(*down, *across) < min(pixels.shape[2:]):
        return functional.pad(
            pixels.contiguous(), across + down, "replicate" if repeats_edge else "reflect"
        )
    for dim, (before, after) in ((2, down), (3, across)):
        last = pixels.shape[dim] - 1
        positions = torch.arange(-before, last + 1 + after, device=pixels.device)
        pixels = pixels.index_select(dim, last - (positions % max(2 * last, 1) - last).abs_())
    return pixels.contiguous()


@helper
def _convolve(values: ndarray, out: ndarray, taps: ndarray, stride: int) -> None:
    """Symmetric taps, `stride` apart. Four go together, since storing a sum takes the time."""
    reach = (len(taps) - 1) * stride
    for start in range(0, len(values) - 2 * reach, _RUN):
        total = out[start : min(start + _RUN, len(values) - 2 * reach)]
        total[:] = 0
        for k in range(0, len(taps), 2):
            # A tap of no weight must not bring in a NaN.
            centre, near, far = start + reach, k * stride, (k + 1 if taps[k + 1] else k) * stride
            a, b = values[centre - near :], values[centre + near :]
            c, d, inner, outer = (
                values[centre - far :],
                values[centre + far :],
                taps[k],
                taps[k + 1],
            )
            for at in range(len(total)):
                total[at] += (a[at] + b[at]) * inner + (c[at] + d[at]) * outer


@kernel
def _blur(planes: ndarray, across: ndarray, down: ndarray, repeats_edge: bool) -> None:
    """In place. A plane with its margins is one long line, whose loops vectorise well."""
    channels, height, width = planes.shape
    left, top = len(across) - 1, len(down) - 1
    padded = np.empty((height + 2 * top, width + 2 * left), float32)
    line, between = padded.reshape(-1), np.empty(height * padded.shape[1], float32)
    for channel in range(channels):
        for y in range(len(padded)):
            source, middle = (
                planes[channel, _inside(y - top, height, repeats_edge)],
                padded[y, left:],
            )
            for x in range(width):
                middle[x] = source[x]
            for x in range(1, left + 1):
                padded[y, left - x] = source[_inside(-x, width, repeats_edge)]
                middle[width - 1 + x] = source[_inside(width - 1 + x, width, repeats_edge)]
        _convolve(line, between, down, padded.shape[1])
        _convolve(between, line, across, 1)
        for y in range(height):
            blurred, target = padded[y], planes[channel, y]
            for x in range(width):
                target[x] = blurred[x]


@dataclass(frozen=True)
class Sharpen(Tonal):
    """Move away from a 3x3 blur by `factors`, with 1 for no change. The outermost pixels stay."""

    factors: ndarray

    @property
    def pulls(self) -> ndarray:
        """The share of the way to the 3x3 mean. Pillow's blur weighs the centre 5, the rest 1."""
        return (1 - self.factors) * 9 / 13

    def bind(self, channels: int, peak: int | None) -> PixelOp:
        check_grey_or_rgb("A change of sharpness", channels)
        return self

    def in_torch(self, pixels: Tensor) -> Tensor:
        if min(pixels.shape[2:]) < 3:
            return pixels.clone()
        inner = pixels.narrow(2, 1, pixels.shape[2] - 2).narrow(3, 1, pixels.shape[3] - 2)
        change = functional.avg_pool2d(pixels, 3, stride=1).sub_(inner)
        change.mul_(beside(pixels, self.pulls))
        return functional.pad(change, (1, 1, 1, 1)).add_(pixels).clamp_(0, 1)

    def on_host(self, image: ndarray, row: int) -> ndarray:
        if min(image.shape[1:]) < 3:
            return image
        _sharpen(image, out := np.empty_like(image), float32(self.pulls[row]))
        return out


@kernel
def _sharpen(planes: ndarray, out: ndarray, pull: float32) -> None:
    channels, height, width = planes.shape
    sums = np.empty(width, float32)
    for channel in range(channels):
        for y in range(height):
            row, target = planes[channel, y], out[channel, y]
            for x in range(width):
                target[x] = clamped(row[x], ONE)
            if 0 < y < height - 1:
                above, below = planes[channel, y - 1], planes[channel, y + 1]
                for x in range(width):
                    sums[x] = above[x] + row[x] + below[x]
                for x in range(width - 2):
                    mean, value = (sums[x] + sums[x + 1] + sums[x + 2]) / float32(9), row[x + 1]
                    target[x + 1] = clamped(value + (mean - value) * pull, ONE)


@dataclass(frozen=True)
class Convolve(Tonal):
    """Correlate with (N, K, K) `kernels`, with reflected borders, and clamp. It needs OpenCV."""

    kernels: ndarray

    def in_torch(self, pixels: Tensor) -> Tensor:
        from kornia.filters import filter2d

        margins = (self.kernels.shape[1] // 2,) * 2
        kernels = upload(self.kernels, np.float32, pixels.device)
        return filter2d(extended(pixels, margins, margins), kernels, padding="valid").clamp_(0, 1)

    def on_host(self, image: ndarray, row: int) -> ndarray:
        import cv2

        out = np.empty_like(image)
        for plane, target in zip(image, out, strict=True):
            cv2.filter2D(plane, -1, self.kernels[row].astype(float32), target)
            np.clip(target, 0, 1, out=target)
        return out


@dataclass(frozen=True)
class Median(Tonal):
    """The median of 256 levels in a square of odd `sides`, with edges repeated. It needs OpenCV."""

    sides: ndarray

    def in_torch(self, pixels: Tensor) -> Tensor:
        """Bit by bit. kornia's takes torch's median, which raises in deterministic mode on CUDA."""
        medians = []
        for levels, side in zip(nearest_levels(pixels), self.sides.tolist(), strict=True):
            padded = functional.pad(levels, (side // 2,) * 4, "replicate").byte()
            windows = padded.unfold(1, side, 1).unfold(2, side, 1).permute(3, 4, 0, 1, 2)
            median = torch.zeros_like(levels, dtype=torch.uint8)
            for bit in (128, 64, 32, 16, 8, 4, 2, 1):
                above = (windows >= median + bit).sum((0, 1), dtype=torch.int16)
                median.add_(above > side * side // 2, alpha=bit)
            medians.append(median)
        return torch.stack(medians).float().mul_(1 / 255)

    def on_host(self, image: ndarray, row: int) -> ndarray:
        import cv2

        side = int(self.sides[row])
        return from_bytes((cv2.medianBlur(plane, side) for plane in as_bytes(image)), image)
