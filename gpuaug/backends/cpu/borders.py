"""Paints fills row by row. A border is convex, so it cuts each row at no more than two places."""

from __future__ import annotations

import math

import numpy as np

from gpuaug._jit import helper
from gpuaug.backends.cpu.layout import Packed, border_at, pointer
from gpuaug.plan.geometry import FAR, HORIZON
from gpuaug.plan.passes import BORDER_COUNT, BOUNDS, FILL, NEAREST, NEAREST_BIAS, SAMPLING

_F32 = np.float32(0)


@helper
def mapped(packed: Packed, at: int, x: int, y: int) -> tuple[float, float]:
    """Where the matrix at `at` takes a pixel's centre; far away, if past the horizon."""
    cx, cy = x + 0.5, y + 0.5
    w = packed[at + 6] * cx + packed[at + 7] * cy + packed[at + 8]
    if w <= HORIZON:
        return -2 * FAR, -2 * FAR
    u = packed[at] * cx + packed[at + 1] * cy + packed[at + 2]
    v = packed[at + 3] * cx + packed[at + 4] * cy + packed[at + 5]
    return u / w, v / w


@helper
def is_affine(packed: Packed, at: int) -> bool:
    return packed[at + 6] == 0 and packed[at + 7] == 0 and packed[at + 8] == 1


@helper
def span(packed: Packed, at: int, y: int, width: int, inset: float) -> tuple[int, int]:
    """The pixels of row y whose centres lie at least `inset` inside the border at `at`.

    Under perspective it gives the safe answer: none for a positive inset, and else all.
    """
    if not is_affine(packed, at):
        return 0, 0 if inset > 0 else width
    start, stop = 0.0, float(width)
    for axis in range(2):
        slope = packed[at + 3 * axis]
        first = 0.5 * slope + packed[at + 3 * axis + 1] * (y + 0.5) + packed[at + 3 * axis + 2]
        low = packed[at + BOUNDS + axis] + inset - first
        high = packed[at + BOUNDS + axis + 2] - inset - first
        if low > high or (slope == 0 and not low <= 0 <= high):
            return 0, 0
        if slope != 0:
            start = max(start, (low if slope > 0 else high) / slope)
            stop = min(stop, (high if slope > 0 else low) / slope + 1)
    if stop <= start:
        return 0, 0
    return math.ceil(start), max(math.ceil(start), math.floor(stop))


@helper
def shown_span(packed: Packed, y: int, width: int) -> tuple[int, int]:
    """The pixels of row y that no border covers wholly."""
    start, stop = 0, width
    for border in range(int(packed[BORDER_COUNT])):
        first, last = span(packed, border_at(packed, border), y, width, -0.5)
        start, stop = max(start, first), min(stop, last)
    return start, max(start, stop)


@helper
def spans(packed: Packed, at: int, y: int, width: int) -> tuple[int, int, int, int]:
    """Where row y begins to show, is clear of the border, meets it again, and is covered."""
    start, stop = span(packed, at, y, width, -0.5)
    first, last = span(packed, at, y, width, 0.5)
    return (start, stop, stop, stop) if first == last else (start, first, last, stop)


@helper
def is_inside(packed: Packed, at: int, x: int, y: int) -> bool:
    (u, v), sides = mapped(packed, at, x, y), at + BOUNDS
    across = packed[sides] <= u + NEAREST_BIAS < packed[sides + 2]
    return across and packed[sides + 1] <= v + NEAREST_BIAS < packed[sides + 3]


@helper
def paint(
    packed: Packed, at: int, channels: int, y: int, width: int, row: int, plane_stride: int
) -> None:
    """Paint the border at `at` onto row y, whose float32 planes start at the address `row`."""
    start, clear_start, clear_stop, stop = spans(packed, at, y, width)
    left, top = packed[at + BOUNDS], packed[at + BOUNDS + 1]
    right, bottom = packed[at + BOUNDS + 2], packed[at + BOUNDS + 3]
    for side in range(2):
        for channel in range(channels):
            plane = pointer(row + channel * plane_stride + (4 * stop if side else 0), _F32)
            fill = np.float32(packed[at + FILL + channel])
            for x in range(width - stop if side else start):
                plane[x] = fill
        for x in range(clear_stop if side else start, stop if side else clear_start):
            u, v = mapped(packed, at, x, y)
            share = min(max(min(u - left, right - u) + 0.5, 0.0), 1.0)
            share *= min(max(min(v - top, bottom - v) + 0.5, 0.0), 1.0)
            if packed[SAMPLING] <= NEAREST:
                share = 1.0 if is_inside(packed, at, x, y) else 0.0
            for channel in range(channels if share < 1 else 0):
                plane = pointer(row + channel * plane_stride, _F32)
                fill = packed[at + FILL + channel]
                plane[x] = share * plane[x] + (1 - share) * fill if share > 0 else fill
