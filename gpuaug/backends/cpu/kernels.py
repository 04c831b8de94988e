"""Runs a table of passes outside the GIL, each from end to end and straight into the batch."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gpuaug._jit import helper, kernel
from gpuaug.backends.cpu import samplers
from gpuaug.backends.cpu.borders import is_affine, is_inside, mapped, paint, shown_span, spans
from gpuaug.backends.cpu.layout import (
    Packed,
    Pixels,
    border_at,
    cut,
    flipped,
    pixels_at,
    pointer,
    saturated,
    size_of,
)
from gpuaug.backends.cpu.resize import resize
from gpuaug.backends.cpu.samplers import ENTRY_BYTES, LANES, folded
from gpuaug.plan.geometry import FAR
from gpuaug.plan.passes import (
    BICUBIC,
    BORDER_COUNT,
    CAPACITY,
    COPY,
    EDGE,
    EDGE_MODE,
    FILL,
    FILTER,
    MATRIX,
    MIDDLE,
    MIXED,
    NEAREST_BIAS,
    SAMPLING,
    SOURCE,
    STEP,
    TAIL,
    TARGET,
)

_U8, _F32 = np.uint8(0), np.float32(0)


@kernel
def resample_rgb(table: np.ndarray, to_uint8: bool) -> np.ndarray:
    """The usual case: uint8 RGB, copied or warped as `samplers.warp_rgb` can. Gives the rest."""
    is_left = np.empty(len(table), np.bool_)
    for row in range(len(table)):
        packed = pointer(table[row].ctypes.data, 0.0)
        is_left[row] = not _is_usual(packed)
        if not is_left[row]:
            _resample(packed, _middle(packed, 1), _scratch(packed), to_uint8, _U8, None)
    return is_left


@kernel
def resample_any(table: np.ndarray, to_uint8: bool, like: Any) -> None:
    """For pixels of the type of `like`: uint8 or float32."""
    for row in range(len(table)):
        packed = pointer(table[row].ctypes.data, 0.0)
        _resample(packed, _middle(packed, size_of(like)), _scratch(packed), to_uint8, like, True)


@helper
def _is_usual(packed: Packed) -> bool:
    source, height, width = (
        pixels_at(packed, SOURCE),
        packed[MIDDLE],
        packed[MIDDLE + 1],
    )
    if source.pixel_stride != 3 or source.channel_stride != 1:
        return False
    return packed[SAMPLING] == COPY or (
        is_affine(packed, MATRIX)
        and packed[SAMPLING] != BICUBIC
        and packed[EDGE_MODE] == EDGE
        and height > 1 < width
        and packed[TARGET + 2] >= LANES
        # It counts bytes in 32 bits, and walks the image forwards.
        and height * max(3 * width, abs(source.row_stride)) < 2**31
        and (packed[FILTER] != 0 or min(packed[STEP], packed[STEP + 1], source.row_stride) > 0)
    )


@helper
def _middle(packed: Packed, item_size: int) -> np.ndarray:
    values = packed[MIDDLE] * packed[MIDDLE + 1] * packed[SOURCE + 3] if packed[FILTER] else 0.0
    return np.empty(int(values) * item_size // 4 + 1, np.float32)


@helper
def _scratch(packed: Packed) -> np.ndarray:
    """Room for the gains, a row of planes before and after the mix, and the RGB warp's table."""
    inputs, outputs, width = (
        packed[SOURCE + 3],
        packed[TARGET + 3],
        packed[TARGET + 2],
    )
    table = (width / LANES + 1) * ENTRY_BYTES / 4
    return np.empty(int(2 * inputs + (inputs + outputs) * width + table), np.float32)


@helper
def _resample(
    packed: Packed,
    middle: np.ndarray,
    scratch: np.ndarray,
    to_uint8: bool,
    like: Any,
    general: Any,
) -> None:
    """Numba compiles only the branch that the type of `general`, None or not, leaves open."""
    source, target = cut(packed), pixels_at(packed, TARGET)
    source = resize(source, packed, middle, like) if packed[FILTER] else flipped(source, packed)
    inputs, outputs, width = source.channels, target.channels, target.width
    mixed, border_count = packed[MIXED] != 0, int(packed[BORDER_COUNT])
    offsets = TAIL + int(packed[CAPACITY])
    gains = np.int64(scratch.ctypes.data)
    unmixed = gains + 8 * inputs
    for channel in range(inputs):
        pointer(gains, _F32)[channel] = 1.0 if mixed else packed[TAIL + channel]
        pointer(gains, _F32)[inputs + channel] = 0.0 if mixed else packed[offsets + channel]
    table = unmixed + 4 * (inputs + outputs) * width
    in_place = target.pixel_stride == 4 and not to_uint8
    for y in range(target.height):
        out = target.address + y * target.row_stride
        row, stride = (
            (out, target.channel_stride) if in_place else (unmixed + 4 * inputs * width, 4 * width)
        )
        sampled, sampled_stride = (unmixed, 4 * width) if mixed else (row, stride)
        start, stop = shown_span(packed, y, width)
        if general is None:
            if packed[SAMPLING] == COPY:
                samplers.copy_rgb(source, y, sampled, sampled_stride, gains)
            else:
                samplers.warp_rgb(
                    source, packed, start, stop, y, sampled, sampled_stride, gains, table
                )
        elif packed[SAMPLING] == COPY:
            samplers.copy_any(source, y, sampled, sampled_stride, gains, like)
        else:
            samplers.warp_any(source, packed, start, stop, y, sampled, sampled_stride, gains, like)
        if mixed:
            _mix(packed, inputs, outputs, width, unmixed, row, stride)
        for border in range(border_count):
            paint(packed, border_at(packed, border), outputs, y, width, row, stride)
        if to_uint8:
            _store(row, target, out, _U8)
        elif not in_place:
            _store(row, target, out, _F32)


@helper
def _mix(
    packed: Packed, inputs: int, outputs: int, width: int, unmixed: int, row: int, stride: int
) -> None:
    room = int(packed[CAPACITY])
    for channel in range(outputs):
        plane = pointer(row + channel * stride, _F32)
        offset = np.float32(packed[TAIL + room + channel])
        for other in range(inputs):
            share = packed[TAIL + (2 + channel) * room + other] * packed[TAIL + channel]
            weight, values = np.float32(share), pointer(unmixed + 4 * other * width, _F32)
            for x in range(width):
                plane[x] = values[x] * weight + (plane[x] if other else offset)


@helper
def _store(row: int, target: Pixels, out: int, like: Any) -> None:
    planes, width = pointer(row, _F32), target.width
    step = target.pixel_stride // size_of(like)
    if step == target.channels == 3:
        values = pointer(out, like)
        for x in range(width):
            values[3 * x] = saturated(planes[x], like)
            values[3 * x + 1] = saturated(planes[width + x], like)
            values[3 * x + 2] = saturated(planes[2 * width + x], like)
        return
    for channel in range(target.channels):
        values = pointer(out + channel * target.channel_stride, like)
        for x in range(width):
            values[x * step] = saturated(planes[channel * width + x], like)


_ONE = 2.0**32


@kernel
def resample_labels(table: np.ndarray, like: Any, out_like: Any) -> None:
    """Nearest sampling from labels of the type of `like` into planes of that of `out_like`."""
    for row in range(len(table)):
        _pick_labels(pointer(table[row].ctypes.data, 0.0), like, out_like)


@helper
def _pick_labels(packed: Packed, like: Any, out_like: Any) -> None:
    source, target = flipped(cut(packed), packed), pixels_at(packed, TARGET)
    width, border_count = target.width, int(packed[BORDER_COUNT])
    stepping = is_affine(packed, MATRIX) and packed[EDGE_MODE] == EDGE
    for y in range(target.height):
        start, stop = shown_span(packed, y, width)
        for channel in range(target.channels):
            plane = source.address + channel * source.channel_stride
            out = target.address + channel * target.channel_stride + y * target.row_stride
            labels, first, last = pointer(out, out_like), stop, stop
            if stepping:
                first, last = _inner_span(source, packed, start, stop, y)
                _walk(source, plane, packed, first, last, y, labels, like)
            for side in range(2):
                for x in range(last if side else start, stop if side else first):
                    labels[x] = pointer(plane + _offset(source, packed, x, y), like)[0]
            for border in range(border_count):
                _fill_labels(packed, border_at(packed, border), y, width, labels)


@helper
def _inner_span(source: Pixels, packed: Packed, start: int, stop: int, y: int) -> tuple[int, int]:
    """The part of a row that needs no clamp."""
    while start < stop and not _lands_inside(source, packed, start, y):
        start += 1
    while start < stop and not _lands_inside(source, packed, stop - 1, y):
        stop -= 1
    return start, stop


@helper
def _walk(
    source: Pixels, plane: int, packed: Packed, start: int, stop: int, y: int, out: Any, like: Any
) -> None:
    """In fixed point. Steps are rounded toward zero, so it cannot overshoot the last pixel."""
    at_u, at_v = mapped(packed, MATRIX, start, y)
    u, v = int((at_u + NEAREST_BIAS) * _ONE), int((at_v + NEAREST_BIAS) * _ONE)
    du, dv = int(packed[MATRIX] * _ONE), int(packed[MATRIX + 3] * _ONE)
    down, across = source.row_stride, source.pixel_stride
    for x in range(start, stop):
        out[x] = pointer(plane + (v >> 32) * down + (u >> 32) * across, like)[0]
        u += du
        v += dv


@helper
def _lands_inside(source: Pixels, packed: Packed, x: int, y: int) -> bool:
    u, v = mapped(packed, MATRIX, x, y)
    return 0 <= u < source.width - 2 * NEAREST_BIAS and 0 <= v < source.height - 2 * NEAREST_BIAS


@helper
def _offset(source: Pixels, packed: Packed, x: int, y: int) -> int:
    (u, v), edge = mapped(packed, MATRIX, x, y), int(packed[EDGE_MODE])
    column = folded(math.floor(min(max(u + NEAREST_BIAS, -FAR), FAR)), source.width, edge)
    row = folded(math.floor(min(max(v + NEAREST_BIAS, -FAR), FAR)), source.height, edge)
    return row * source.row_stride + column * source.pixel_stride


@helper
def _fill_labels(packed: Packed, at: int, y: int, width: int, labels: Any) -> None:
    start, clear_start, clear_stop, stop = spans(packed, at, y, width)
    for side in range(2):
        for x in range(stop if side else 0, width if side else start):
            labels[x] = packed[at + FILL]
        for x in range(clear_stop if side else start, stop if side else clear_start):
            if not is_inside(packed, at, x, y):
                labels[x] = packed[at + FILL]
