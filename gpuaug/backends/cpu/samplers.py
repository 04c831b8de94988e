"""Samples one output row into float32 planes, scaled and offset per channel.

`row` is the address of the first plane, and `gains` that of the float32 scales, then offsets.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gpuaug._jit import helper
from gpuaug.backends.cpu import layout
from gpuaug.backends.cpu.borders import mapped
from gpuaug.backends.cpu.intrinsics import byte_of, load_word, pointer, size_of
from gpuaug.backends.cpu.layout import CEILING, EDGE_MODE, MATRIX, SAMPLING, Pixels
from gpuaug.plan.program import FAR, NEAREST_BIAS

_U8, _I32, _F32 = np.uint8(0), np.int32(0), np.float32(0)
RUN = 256
"""Pixels that the RGB sampler takes at a time, so that its tables stay in the first-level cache."""
RUN_TABLES = 7


@helper
def copy_rgb(source: Pixels, y: int, row: int, plane_stride: int, gains: int) -> None:
    """For interleaved uint8 RGB, which may be flipped."""
    gain, width = pointer(gains, _F32), source.width
    r, g, b = _planes(row, plane_stride)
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
def _planes(row: int, plane_stride: int) -> tuple[Any, Any, Any]:
    second, third = row + plane_stride, row + 2 * plane_stride
    return pointer(row, _F32), pointer(second, _F32), pointer(third, _F32)


@helper
def warp_rgb(
    source: Pixels,
    packed: np.ndarray,
    x: int,
    count: int,
    y: int,
    row: int,
    plane_stride: int,
    gains: int,
    tables: int,
) -> None:
    """`count` <= RUN pixels of an affine warp of interleaved uint8 RGB, at least 2 by 2.

    Only the fetching is scalar. The loops before and after it vectorise.
    """
    _locate(source, packed, x, count, y, tables)
    words = pointer(tables, _I32)
    upper, lower = source.address, source.address + source.row_stride
    for i in range(count):
        # The right-hand pixel is fetched a byte early, so that nothing past it is touched.
        at = words[i]
        words[3 * RUN + i], words[4 * RUN + i] = load_word(upper + at), load_word(upper + at + 2)
        words[5 * RUN + i], words[6 * RUN + i] = load_word(lower + at), load_word(lower + at + 2)
    shares, gain = pointer(tables, _F32), pointer(gains, _F32)
    r, g, b = _planes(row + 4 * x, plane_stride)
    sr, sg, sb, r0, g0, b0 = gain[0], gain[1], gain[2], gain[3], gain[4], gain[5]
    for i in range(count):
        across, down = shares[RUN + i], shares[2 * RUN + i]
        corners = words[3 * RUN + i], words[4 * RUN + i], words[5 * RUN + i], words[6 * RUN + i]
        r[i] = _blended(corners, 0, across, down) * sr + r0
        g[i] = _blended(corners, 1, across, down) * sg + g0
        b[i] = _blended(corners, 2, across, down) * sb + b0


@helper
def _locate(source: Pixels, packed: np.ndarray, x: int, count: int, y: int, tables: int) -> None:
    """Fill the tables of each pixel's byte offset, and its shares across and down."""
    offsets, shares = pointer(tables, _I32), pointer(tables, _F32)
    nearest = packed[SAMPLING] == layout.NEAREST
    shift = NEAREST_BIAS if nearest else -0.5
    u, v = mapped(packed, MATRIX, x, y)
    u0, du = np.float32(u + shift), np.float32(packed[MATRIX])
    v0, dv = np.float32(v + shift), np.float32(packed[MATRIX + 3])
    last_u, last_v = np.float32(source.width - 1), np.float32(source.height - 1)
    one, stride = np.float32(1), np.int32(source.row_stride)
    for i in range(count):
        step = np.float32(np.int32(i))
        at_u, at_v = u0 + du * step, v0 + dv * step
        at_u, at_v = at_u if at_u > _F32 else _F32, at_v if at_v > _F32 else _F32
        at_u, at_v = at_u if at_u < last_u else last_u, at_v if at_v < last_v else last_v
        whole_u, whole_v = np.floor(at_u), np.floor(at_v)
        left = whole_u if whole_u < last_u else last_u - one
        top = whole_v if whole_v < last_v else last_v - one
        offsets[i] = np.int32(top) * stride + np.int32(left) * np.int32(3)
        shares[RUN + i] = (whole_u if nearest else at_u) - left
        shares[2 * RUN + i] = (whole_v if nearest else at_v) - top


@helper
def _blended(corners: Any, channel: int, across: float, down: float) -> float:
    a, b = byte_of(corners[0], channel), byte_of(corners[1], channel + 1)
    c, d = byte_of(corners[2], channel), byte_of(corners[3], channel + 1)
    upper, lower = a + (b - a) * across, c + (d - c) * across
    return upper + (lower - upper) * down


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
    packed: np.ndarray,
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
    taps = 1 if sampling == layout.NEAREST else 2 if sampling == layout.BILINEAR else 4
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
    if edge == layout.EDGE or count == 1:
        return 0 if index < 0 else count - 1
    if edge == layout.WRAP:
        return index % count
    period = 2 * count - (2 if edge == layout.REFLECT else 0)
    index %= period
    return index if index < count else period - index - (edge == layout.SYMMETRIC)
