"""How the kernels find pictures in a row of the table of passes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gpuaug._jit import helper, kernel
from gpuaug.plan.passes import CAPACITY, FILL, FIRST_BORDER, SOURCE, STEP, WINDOW

Packed = Any
"""Inside a kernel, a pass is a bare pointer, which needs no counting of references."""


class Pixels(NamedTuple):
    """Where an image lies in memory. Strides are in bytes."""

    address: int
    height: int
    width: int
    channels: int
    row_stride: int
    pixel_stride: int
    channel_stride: int


def _describe(pixels: np.ndarray, table: np.ndarray, row: int, at: int) -> None:
    """Write an HWC array's `Pixels` into a pass. Python takes ten times as long to find them."""
    table[row, at] = pixels.ctypes.data
    for axis in range(3):
        table[row, at + 1 + axis] = pixels.shape[axis]
        table[row, at + 4 + axis] = pixels.strides[axis]


describe = kernel(_describe, nogil=False)


@helper
def pixels_at(packed: Packed, at: int) -> Pixels:
    return Pixels(
        int(packed[at]), int(packed[at + 1]), int(packed[at + 2]), int(packed[at + 3]),
        int(packed[at + 4]), int(packed[at + 5]), int(packed[at + 6]),
    )  # fmt: skip


@helper
def cut(packed: Packed) -> Pixels:
    """The source's window."""
    address, height, width, channels, row_stride, pixel_stride, plane = pixels_at(packed, SOURCE)
    left, top = int(packed[WINDOW]), int(packed[WINDOW + 1])
    right, bottom = int(packed[WINDOW + 2]), int(packed[WINDOW + 3])
    # From here on, these numbers are trusted with raw memory.
    if not (0 <= left < right <= width and 0 <= top < bottom <= height):
        raise AssertionError("a pass's window is outside its pixels")
    address += top * row_stride + left * pixel_stride
    return Pixels(address, bottom - top, right - left, channels, row_stride, pixel_stride, plane)


@helper
def flipped(source: Pixels, packed: Packed) -> Pixels:
    """The whole cut, turned as its steps say. For passes with no filter."""
    address, height, width, channels, row_stride, pixel_stride, channel_stride = source
    if packed[STEP] < 0:
        address += (width - 1) * pixel_stride
        pixel_stride = -pixel_stride
    if packed[STEP + 1] < 0:
        address += (height - 1) * row_stride
        row_stride = -row_stride
    return Pixels(address, height, width, channels, row_stride, pixel_stride, channel_stride)


@helper
def border_at(packed: Packed, number: int) -> int:
    return int(packed[FIRST_BORDER] + number * (FILL + packed[CAPACITY]))
