"""How one `Resample` is handed to a kernel: as a single array of float64, which is quick to build
and gives every call the same type.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gpuaug._jit import helper
from gpuaug.backends.taps import FILTER_CODES
from gpuaug.plan.geometry import projective
from gpuaug.plan.program import Resample

COPY, NEAREST, BILINEAR, BICUBIC = range(4)
EDGE, REFLECT, SYMMETRIC, WRAP = range(4)
_SAMPLINGS = {"exact": NEAREST, "nearest": NEAREST, "bilinear": BILINEAR, "bicubic": BICUBIC}
_EDGES = {"edge": EDGE, "reflect": REFLECT, "symmetric": SYMMETRIC, "wrap": WRAP}

# Where each part starts. From TAIL come the scales, the offsets, the mix if any, and the borders.
SOURCE, TARGET, REGION, MIDDLE, MATRIX = 0, 7, 14, 18, 20
FILTER, SAMPLING, EDGE_MODE, CEILING, MIXED, BORDER_COUNT, TAIL = range(29, 36)
# Within a border, after its matrix.
BOUNDS, FILL = 9, 13


Packed = Any
"""Inside a kernel, the array is a bare pointer, which needs no counting of references."""


class Pixels(NamedTuple):
    """Where an image lies in memory. Strides are in bytes."""

    address: int
    height: int
    width: int
    channels: int
    row_stride: int
    pixel_stride: int
    channel_stride: int


def pack(pixels: np.ndarray, step: Resample, target: Pixels) -> np.ndarray:
    """Describe a pass over HWC `pixels`, which the caller must keep alive while it runs."""
    left, top, right, bottom = step.window
    height, width, channels = pixels.shape
    # The kernels trust these numbers with raw memory.
    if not (0 <= left < right <= width and 0 <= top < bottom <= height):
        raise AssertionError(f"window {step.window} is outside pixels of shape {pixels.shape}")
    strides, colour, matrix = pixels.strides, step.colour, step.matrix
    address = pixels.ctypes.data + top * strides[0] + left * strides[1]
    values = [
        address, bottom - top, right - left, channels, *strides,
        *target, *step.region, *step.middle,
        *(projective(matrix) if matrix else (1, 0, 0, 0, 1, 0, 0, 0, 1)),
        FILTER_CODES[step.filter], _SAMPLINGS[step.interpolation] if matrix else COPY,
        _EDGES[step.edge], step.ceiling or 0, bool(colour and colour.mix), len(step.borders),
    ]  # fmt: skip
    if colour:
        values += colour.scale
        values += colour.offset
        for row in colour.mix or ():
            values += row
    for border in step.borders:
        values += (*projective(border.to_frame), *border.bounds, *border.fill)
    return np.array(values, np.float64)


@helper
def pixels_at(packed: Packed, at: int) -> Pixels:
    return Pixels(
        int(packed[at]), int(packed[at + 1]), int(packed[at + 2]), int(packed[at + 3]),
        int(packed[at + 4]), int(packed[at + 5]), int(packed[at + 6]),
    )  # fmt: skip


@helper
def flipped(source: Pixels, packed: Packed) -> Pixels:
    """The whole cut, turned as its region says. For passes with no filter."""
    address, height, width, channels, row_stride, pixel_stride, channel_stride = source
    if packed[REGION + 2] < packed[REGION]:
        address += (width - 1) * pixel_stride
        pixel_stride = -pixel_stride
    if packed[REGION + 3] < packed[REGION + 1]:
        address += (height - 1) * row_stride
        row_stride = -row_stride
    return Pixels(address, height, width, channels, row_stride, pixel_stride, channel_stride)
