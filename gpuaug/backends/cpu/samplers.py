"""Samples one output row into float32 planes, scaled and offset per channel.

`row` is the address of the first plane, and `gains` that of the float32 scales, then offsets.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gpuaug._jit import helper
from gpuaug.backends.cpu.borders import mapped
from gpuaug.backends.cpu.intrinsics import pointer, size_of
from gpuaug.backends.cpu.layout import Packed, Pixels
from gpuaug.backends.cpu.rgb import ENTRY_BYTES, LANES, blend_eight, locate_eight
from gpuaug.plan import passes
from gpuaug.plan.geometry import FAR
from gpuaug.plan.passes import CEILING, EDGE_MODE, MATRIX, NEAREST_BIAS, SAMPLING

_U8, _F32 = np.uint8(0), np.float32(0)


@helper
def copy_rgb(source: Pixels, y: int, row: int, plane_stride: int, gains: int) -> None:
    """For interleaved uint8 RGB, which may be flipped."""
    gain, width = pointer(gains, _F32), source.width
    r, g = pointer(row, _F32), pointer(row + plane_stride, _F32)
    b = pointer(row + 2 * plane_stride, _F32)
    sr, sg, sb, r0, g0, b0 = gain[0], gain[1], gain[2], gain[3], gain[4], gain[5]
    pixels = pointer(source.address + y * source.row_stride, _U8)
    if source.pixel_stride > 0:
        for x in range(width):
            r[x] = np.float32(pixels[3 * x]) * sr + r0
            g[x] = np.float32(pixels[3 * x + 1]) * sg + g0
            b[x] = np.float32(pixels[3 * x + 2]) * sb + b0
    else:
        for x in range(width):
            r[x] = np.float32(pixels[-3 * x]) * sr + r0
            g[x] = np.float32(pixels[1 - 3 * x]) * sg + g0
            b[x] = np.float32(pixels[2 - 3 * x]) * sb + b0


@helper
def warp_rgb(
    source: Pixels,
    packed: Packed,
    start: int,
    stop: int,
    y: int,
    row: int,
    plane_stride: int,
    gains: int,
    table: int,
) -> None:
    """At least the pixels from `start` to `stop` of an affine warp of interleaved uint8 RGB."""
    nearest = packed[SAMPLING] == passes.NEAREST
    shift = NEAREST_BIAS if nearest else -0.5
    du, dv = packed[MATRIX], packed[MATRIX + 3]
    u = 0.5 * du + packed[MATRIX + 1] * (y + 0.5) + packed[MATRIX + 2] + shift
    v = 0.5 * dv + packed[MATRIX + 4] * (y + 0.5) + packed[MATRIX + 5] + shift
    pixels = source.address, source.row_stride, source.width, source.height
    gain, step = pointer(gains, _F32), (np.float32(du), np.float32(dv))
    colour = gain[0], gain[1], gain[2], gain[3], gain[4], gain[5]
    blocks, last = (stop - start + LANES - 1) // LANES, max(stop - LANES, 0)
    # Two loops, since as one its chain of dependent steps is too long for the processor to overlap.
    for block in range(blocks):
        x = min(start + block * LANES, last)  # The last block overlaps the one before it.
        first = np.float32(u + du * x), np.float32(v + dv * x)
        locate_eight(pixels, first, step, nearest, table + block * ENTRY_BYTES)
    for block in range(blocks):
        at = row + 4 * min(start + block * LANES, last)
        planes = at, at + plane_stride, at + 2 * plane_stride
        blend_eight(pixels, table + block * ENTRY_BYTES, colour, planes)


@helper
def copy_any(source: Pixels, y: int, row: int, plane_stride: int, gains: int, like: Any) -> None:
    gain, step = pointer(gains, _F32), source.pixel_stride // size_of(like)
    for channel in range(source.channels):
        start = source.address + y * source.row_stride + channel * source.channel_stride
        pixels, plane = pointer(start, like), pointer(row + channel * plane_stride, _F32)
        scale, offset = gain[channel], gain[source.channels + channel]
        for x in range(source.width):
            plane[x] = np.float32(pixels[x * step]) * scale + offset


@helper
def warp_any(
    source: Pixels,
    packed: Packed,
    start: int,
    stop: int,
    y: int,
    row: int,
    plane_stride: int,
    gains: int,
    like: Any,
) -> None:
    """Any matrix, interpolation, edge and channel count."""
    gain, sampling, edge = pointer(gains, _F32), int(packed[SAMPLING]), int(packed[EDGE_MODE])
    taps = 1 if sampling == passes.NEAREST else 2 if sampling == passes.BILINEAR else 4
    shift = NEAREST_BIAS if taps == 1 else -0.5
    ceiling = packed[CEILING]
    for x in range(start, stop):
        u, v = mapped(packed, MATRIX, x, y)
        u, v = min(max(u + shift, -FAR), FAR), min(max(v + shift, -FAR), FAR)
        left, top = math.floor(u), math.floor(v)
        across, down = _tap_weights(u - left, taps), _tap_weights(v - top, taps)
        columns = _tap_offsets(left, taps, source.width, edge, source.pixel_stride)
        rows = _tap_offsets(top, taps, source.height, edge, source.row_stride)
        for channel in range(source.channels):
            address, total = source.address + channel * source.channel_stride, 0.0
            for j in range(taps):
                for i in range(taps):
                    weight = down[j] * across[i]
                    if weight != 0:  # A neighbouring NaN must not spread through no weight.
                        total += weight * pointer(address + rows[j] + columns[i], like)[0]
            if ceiling:
                total = min(max(total, 0.0), ceiling)
            value = np.float32(total) * gain[channel] + gain[source.channels + channel]
            pointer(row + channel * plane_stride, _F32)[x] = value


@helper
def _tap_weights(t: float, taps: int) -> tuple[float, float, float, float]:
    if taps < 4:
        return (1.0, 0.0, 0.0, 0.0) if taps == 1 else (1 - t, t, 0.0, 0.0)
    # The cubic of torch's grid_sample.
    s = 1 - t
    before, after = -0.75 * t * s * s, -0.75 * s * t * t
    return before, (1.25 * t - 2.25) * t * t + 1, (1.25 * s - 2.25) * s * s + 1, after


@helper
def _tap_offsets(at: int, taps: int, count: int, edge: int, stride: int) -> tuple[int, ...]:
    if taps < 4:
        return folded(at, count, edge) * stride, folded(at + 1, count, edge) * stride, 0, 0
    return (
        folded(at - 1, count, edge) * stride, folded(at, count, edge) * stride,
        folded(at + 1, count, edge) * stride, folded(at + 2, count, edge) * stride,
    )  # fmt: skip


@helper
def folded(index: int, count: int, edge: int) -> int:
    """The pixel that stands for `index`, which may lie outside range(count)."""
    if 0 <= index < count:
        return index
    if edge == passes.EDGE or count == 1:
        return 0 if index < 0 else count - 1
    if edge == passes.WRAP:
        return index % count
    period = 2 * count - (2 if edge == passes.REFLECT else 0)
    index %= period
    return index if index < count else period - index - (edge == passes.SYMMETRIC)
