"""Nearest sampling of masks, outside the GIL."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gpuaug._jit import helper, kernel
from gpuaug.backends.cpu.borders import is_affine, mapped, shown_span, span
from gpuaug.backends.cpu.layout import Packed, Pixels, border_at, cut, flipped, pixels_at, pointer
from gpuaug.backends.cpu.samplers import folded
from gpuaug.plan.geometry import FAR
from gpuaug.plan.passes import (
    BORDER_COUNT,
    BOUNDS,
    EDGE,
    EDGE_MODE,
    FILL,
    MATRIX,
    NEAREST_BIAS,
    TARGET,
)

_ONE = 2.0**32


@kernel
def resample_labels(table: np.ndarray, like: Any, out_like: Any) -> None:
    """Nearest sampling from labels of the type of `like` into planes of that of `out_like`."""
    for row in range(len(table)):
        _resample(pointer(table[row].ctypes.data, 0.0), like, out_like)


@helper
def _resample(packed: Packed, like: Any, out_like: Any) -> None:
    source, target = flipped(cut(packed), packed), pixels_at(packed, TARGET)
    width, border_count = target.width, int(packed[BORDER_COUNT])
    stepping = is_affine(packed, MATRIX) and packed[EDGE_MODE] == EDGE
    for y in range(target.height):
        start, stop = shown_span(packed, y, width)
        for channel in range(target.channels):
            plane = source.address + channel * source.channel_stride
            out = target.address + channel * target.channel_stride + y * target.row_stride
            if not (
                stepping
                and _step_labels(source, plane, packed, start, stop, y, out, like, out_like)
            ):
                _gather_labels(source, plane, packed, start, stop, y, out, like, out_like)
            for border in range(border_count):
                _fill_labels(packed, border_at(packed, border), y, width, out, out_like)


@helper
def _step_labels(
    source: Pixels,
    plane: int,
    packed: Packed,
    start: int,
    stop: int,
    y: int,
    out: int,
    like: Any,
    out_like: Any,
) -> bool:
    """Walk a row in fixed point, with no clamp on its inner part. False if it has none."""
    first, last = start, stop - 1
    while first < last and not _lands_inside(source, packed, first, y):
        first += 1
    while first < last and not _lands_inside(source, packed, last, y):
        last -= 1
    if first >= last:
        return False
    _gather_labels(source, plane, packed, start, first, y, out, like, out_like)
    _gather_labels(source, plane, packed, last + 1, stop, y, out, like, out_like)
    at_u, at_v = mapped(packed, MATRIX, first, y)
    u, v = int((at_u + NEAREST_BIAS) * _ONE), int((at_v + NEAREST_BIAS) * _ONE)
    # Steps are rounded toward zero, so the walk cannot overshoot the last pixel.
    du, dv = int(packed[MATRIX] * _ONE), int(packed[MATRIX + 3] * _ONE)
    labels, down, across = pointer(out, out_like), source.row_stride, source.pixel_stride
    for x in range(first, last + 1):
        labels[x] = pointer(plane + (v >> 32) * down + (u >> 32) * across, like)[0]
        u += du
        v += dv
    return True


@helper
def _lands_inside(source: Pixels, packed: Packed, x: int, y: int) -> bool:
    u, v = mapped(packed, MATRIX, x, y)
    return 0 <= u < source.width - 2 * NEAREST_BIAS and 0 <= v < source.height - 2 * NEAREST_BIAS


@helper
def _gather_labels(
    source: Pixels,
    plane: int,
    packed: Packed,
    start: int,
    stop: int,
    y: int,
    out: int,
    like: Any,
    out_like: Any,
) -> None:
    labels, edge = pointer(out, out_like), int(packed[EDGE_MODE])
    for x in range(start, stop):
        u, v = mapped(packed, MATRIX, x, y)
        column = folded(math.floor(min(max(u + NEAREST_BIAS, -FAR), FAR)), source.width, edge)
        row = folded(math.floor(min(max(v + NEAREST_BIAS, -FAR), FAR)), source.height, edge)
        labels[x] = pointer(plane + row * source.row_stride + column * source.pixel_stride, like)[0]


@helper
def _fill_labels(packed: Packed, at: int, y: int, width: int, out: int, like: Any) -> None:
    start, stop = span(packed, at, y, width, -0.5)
    clear_start, clear_stop = span(packed, at, y, width, 0.5)
    if clear_start == clear_stop:
        clear_start = clear_stop = stop
    labels, fill = pointer(out, like), packed[at + FILL]
    for side in range(2):
        for x in range(stop if side else 0, width if side else start):
            labels[x] = fill
        for x in range(clear_stop if side else start, stop if side else clear_start):
            u, v = mapped(packed, at, x, y)
            across = packed[at + BOUNDS] <= u + NEAREST_BIAS < packed[at + BOUNDS + 2]
            if not (
                across and packed[at + BOUNDS + 1] <= v + NEAREST_BIAS < packed[at + BOUNDS + 3]
            ):
                labels[x] = fill
