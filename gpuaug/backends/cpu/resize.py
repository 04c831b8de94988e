"""The antialiased resize: down the columns first, which vectorises along whole rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuaug._jit import helper
from gpuaug.backends.cpu.layout import (
    Packed,
    Pixels,
    add_weighted,
    pointer,
    saturated,
    size_of,
    store_quad,
    zero_quad,
)
from gpuaug.backends.taps import filter_taps
from gpuaug.plan.passes import CEILING, CUBIC, FILTER, LANCZOS, MIDDLE, ORIGIN, STEP

_F32 = np.float32(0)
# Rows that cross the horizontal filter together, sharing its weights and loop.
_BAND = 4


@helper
def resize(source: Pixels, packed: Packed, middle: np.ndarray, like: Any) -> Pixels:
    """Resize interleaved `source` into the bytes of `middle`, in the type of `like`."""
    height, width, channels = int(packed[MIDDLE]), int(packed[MIDDLE + 1]), source.channels
    code, item = int(packed[FILTER]), size_of(like)
    columns = filter_taps(packed[ORIGIN], packed[STEP], width, source.width, code)
    rows = filter_taps(packed[ORIGIN + 1], packed[STEP + 1], height, source.height, code)
    target = Pixels(
        int(np.int64(middle.ctypes.data)), height, width, channels,
        width * channels * item, channels * item, item,
    )  # fmt: skip
    # Quads overhang the last pixel by up to three lanes.
    tall = np.empty((_BAND, source.width * channels + 4), np.float32)
    wide = np.empty((_BAND, width * channels + 4), np.float32)
    _resize_bands(source, target, rows[0], rows[1], columns[0], columns[1], tall, wide, like)
    if item > 1 and packed[CEILING] and code in (CUBIC, LANCZOS):  # uint8 saturates by itself.
        ceiling = np.float32(packed[CEILING])
        for i in range(height * width * channels):
            middle[i] = min(max(middle[i], _F32), ceiling)
    return target


@helper
def _resize_bands(
    source: Pixels,
    target: Pixels,
    first_rows: np.ndarray,
    row_weights: np.ndarray,
    first_columns: np.ndarray,
    column_weights: np.ndarray,
    tall: np.ndarray,
    wide: np.ndarray,
    like: Any,
) -> None:
    # Left as they came, unused lanes could hold denormals, which are very slow.
    blank = pointer(tall.ctypes.data, _F32)
    for i in range(tall.size):
        blank[i] = 0
    for top in range(0, target.height, _BAND):
        band = min(_BAND, target.height - top)
        for row in range(band):
            _blend_rows(
                source.address + first_rows[top + row] * source.row_stride,
                source.row_stride,
                np.int64(row_weights.ctypes.data) + (top + row) * row_weights.strides[0],
                row_weights.shape[1],
                np.int64(tall.ctypes.data) + row * tall.strides[0],
                source.width * source.channels,
                like,
            )
        _blend_columns(tall, wide, first_columns, column_weights, source.channels)
        for row in range(band):
            blended = pointer(np.int64(wide.ctypes.data) + row * wide.strides[0], _F32)
            out = pointer(target.address + (top + row) * target.row_stride, like)
            for i in range(target.width * target.channels):
                out[i] = saturated(blended[i], like)


@helper
def _blend_rows(
    address: int, stride: int, weights_at: int, taps: int, out_at: int, count: int, like: Any
) -> None:
    weights, out = pointer(weights_at, _F32), pointer(out_at, _F32)
    last = taps - 1
    for k in range(0, taps, 4):
        # Past the last tap, the last row comes again with no weight.
        a, wa = pointer(address + k * stride, like), weights[k]
        b = pointer(address + min(k + 1, last) * stride, like)
        c = pointer(address + min(k + 2, last) * stride, like)
        d = pointer(address + min(k + 3, last) * stride, like)
        wb = weights[k + 1] if k + 1 < taps else _F32
        wc = weights[k + 2] if k + 2 < taps else _F32
        wd = weights[k + 3] if k + 3 < taps else _F32
        if k > 0 and wa == wb == wc == wd == 0:
            continue
        for i in range(count):
            total = wa * np.float32(a[i]) + wb * np.float32(b[i])
            total = total + wc * np.float32(c[i]) + wd * np.float32(d[i])
            out[i] = total + out[i] if k else total


@helper
def _blend_columns(
    tall: np.ndarray, wide: np.ndarray, first: np.ndarray, weights: np.ndarray, channels: int
) -> None:
    width, taps = weights.shape
    starts, weight = pointer(first.ctypes.data, np.int32(0)), pointer(weights.ctypes.data, _F32)
    source, target = np.int64(tall.ctypes.data), np.int64(wide.ctypes.data)
    down, below, pixel = tall.strides[0], wide.strides[0], 4 * channels
    # Last lanes first and left to right, so that each overhang is overwritten by the right values.
    for lane in range(16 * ((channels - 1) // 4), -1, -16):
        for x in range(width):
            at, first_tap, zero = source + starts[x] * pixel + lane, x * taps, zero_quad()
            sums = _add_tap((zero, zero, zero, zero), at, down, weight[first_tap])
            # Most filters have no more than four taps, which is too few to pay for a loop.
            if taps > 1:
                sums = _add_tap(sums, at + pixel, down, weight[first_tap + 1])
            if taps > 2:
                sums = _add_tap(sums, at + 2 * pixel, down, weight[first_tap + 2])
            if taps > 3:
                sums = _add_tap(sums, at + 3 * pixel, down, weight[first_tap + 3])
            for k in range(4, taps):
                sums = _add_tap(sums, at + k * pixel, down, weight[first_tap + k])
            at = target + x * pixel + lane
            store_quad(at, sums[0])
            store_quad(at + below, sums[1])
            store_quad(at + 2 * below, sums[2])
            store_quad(at + 3 * below, sums[3])


@helper
def _add_tap(sums: Any, at: int, down: int, weight: float) -> Any:
    a, b = add_weighted(sums[0], at, weight), add_weighted(sums[1], at + down, weight)
    c = add_weighted(sums[2], at + 2 * down, weight)
    return a, b, c, add_weighted(sums[3], at + 3 * down, weight)
