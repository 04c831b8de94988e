"""Triton kernels that take a batch of uint8 pictures, of any sizes, through a whole pass.

All that they need is in one table: a record for each picture, and then the borders. It comes
twice, as int64 `whole` and as float32 `real`. Nothing is float64, which most cards run slowly.
In `whole`, coordinates count in 2**-32 of a pixel. They become float32 only as distances of a few
pixels, so a large image is as exact as a small one.
"""

from __future__ import annotations

import triton
import triton.language as tl

from gpuaug.backends.kornia import fixed_point
from gpuaug.plan import program

# Where each field of a record starts. `fused._record` writes them in this order.
SOURCE, ROW_STRIDE, CHANNELS, TARGET, HEIGHT, WIDTH = map(tl.constexpr, range(6))
NEAREST, FILTERED, CEILING, FIRST_BORDER, BORDER_COUNT = map(tl.constexpr, range(6, 11))
# An axis is: the first middle pixel's centre, their spacing, the last one's index, the cut's size.
X_AXIS, Y_AXIS, MATRIX, COLOUR, RECORD = map(tl.constexpr, (11, 15, 19, 25, 37))
# A border is a matrix, and then these.
BOUNDS, FILL, BORDER = map(tl.constexpr, (6, 10, 13))

BITS = tl.constexpr(fixed_point.BITS)
HALF = tl.constexpr(1 << fixed_point.BITS - 1)
NEAREST_BIAS = tl.constexpr(int(program.NEAREST_BIAS * 2**fixed_point.BITS))
TILE_WIDTH = tl.constexpr(32)


@triton.jit
def _count(field: tl.tensor) -> tl.tensor:
    return tl.load(field).to(tl.int32)


@triton.jit
def _fraction(position: tl.tensor) -> tl.tensor:
    return position.to(tl.uint32).to(tl.float32) * 2.0**-32


@triton.jit
def _in_pixels(distance: tl.tensor) -> tl.tensor:
    """In two halves, since converting from 64 bits would be as slow as float64."""
    whole = (distance >> BITS).to(tl.int32)
    return whole.to(tl.float32) + _fraction(distance)


@triton.jit
def _clamped(value: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, least), most)


@triton.jit
def _tile(record: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The columns and rows of this program's output pixels, and which of them exist."""
    height, width = _count(record + HEIGHT), _count(record + WIDTH)
    across = (width + TILE_WIDTH - 1) // TILE_WIDTH
    lane = tl.arange(0, TILE)
    x = tl.program_id(0) % across * TILE_WIDTH + lane % TILE_WIDTH
    y = tl.program_id(0) // across * (TILE // TILE_WIDTH) + lane // TILE_WIDTH
    return x.to(tl.int64), y.to(tl.int64), (x < width) & (y < height)


@triton.jit
def _mapped(matrix: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tuple:
    """Where the centres of these pixels go."""
    u = tl.load(matrix) * x + tl.load(matrix + 1) * y + tl.load(matrix + 2)
    v = tl.load(matrix + 3) * x + tl.load(matrix + 4) * y + tl.load(matrix + 5)
    return u, v


@triton.jit
def _share_along(bounds: tl.tensor, at: tl.tensor, nearest: tl.tensor) -> tl.tensor:
    before, after = at - tl.load(bounds), tl.load(bounds + 2) - at
    inside = (before >= -NEAREST_BIAS) & (after > NEAREST_BIAS)
    share = _clamped(_in_pixels(tl.minimum(before, after) + HALF), 0.0, 1.0)
    return tl.where(nearest, inside.to(tl.float32), share)


@triton.jit
def _share(border: tl.tensor, x: tl.tensor, y: tl.tensor, nearest: tl.tensor) -> tl.tensor:
    """The picture's share of each pixel, as `Border` defines it."""
    u, v = _mapped(border, x, y)
    return _share_along(border + BOUNDS, u, nearest) * _share_along(border + BOUNDS + 1, v, nearest)


@triton.jit
def _middle_pixel(axis: tl.tensor, position: tl.tensor, nearest: tl.tensor) -> tl.tuple:
    """The centre, in the cut, of the first middle pixel sampled, and the next one's weight."""
    at = _clamped(tl.where(nearest, position + NEAREST_BIAS, position - HALF), 0, tl.load(axis + 2))
    centre = tl.load(axis) + (at >> BITS) * tl.load(axis + 1)
    return centre, tl.where(nearest, 0.0, _fraction(at))


@triton.jit
def _filter(offset: tl.tensor, narrowing: tl.tensor, BICUBIC: tl.constexpr) -> tl.tensor:
    distance = tl.abs(offset) * narrowing
    if BICUBIC:
        near = (1.5 * distance - 2.5) * distance * distance + 1
        far = ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
        weight = tl.where(distance < 1, near, tl.where(distance < 2, far, 0.0))
    else:
        weight = tl.maximum(1 - distance, 0.0)
    return weight


@triton.jit
def _taps(
    axis: tl.tensor,
    position: tl.tensor,
    nearest: tl.tensor,
    filtered: tl.tensor,
    BICUBIC: tl.constexpr,
) -> tl.tuple:
    """One axis of a sample of the middle, as weights on a run of the cut's pixels.

    The sample blends two middle pixels, each a filtered sum, so the weights are two filters.
    Returns the run's first pixel and its length, the cut's size, and the terms for `_weight`.
    """
    step, limit = tl.load(axis + 1), tl.load(axis + 3)
    centre, share = _middle_pixel(axis, position, nearest)
    other = _clamped(tl.where(nearest, centre, centre + step), 0, limit)
    centre = _clamped(centre, 0, limit)
    radius = tl.maximum(tl.abs(step), 2 * HALF) * (2 if BICUBIC else 1)
    span = tl.where(nearest, 2 * radius, 2 * radius + tl.abs(step))
    count = ((span - 1) >> BITS).to(tl.int32) + filtered
    start = (tl.minimum(centre, other) - radius + HALF) >> BITS
    first, size = start.to(tl.int32), (limit >> BITS).to(tl.int32)
    narrowing = 1 / tl.maximum(tl.abs(_in_pixels(step)), 1.0)
    first_centre = (start << BITS) + HALF
    offset, other_offset = _in_pixels(first_centre - centre), _in_pixels(first_centre - other)
    total, other_total = tl.zeros_like(offset), tl.zeros_like(offset)
    k = 0
    while k < count:
        in_cut = (first + k >= 0) & (first + k < size)
        total += tl.where(in_cut, _filter(offset + k, narrowing, BICUBIC), 0.0)
        other_total += tl.where(in_cut, _filter(other_offset + k, narrowing, BICUBIC), 0.0)
        k += 1
    gain, other_gain = (1 - share) / total, share / tl.maximum(other_total, 0.001)
    return first, count, size, (narrowing, offset, gain, other_offset, other_gain)


@triton.jit
def _weight(terms: tl.tuple, k: tl.tensor, BICUBIC: tl.constexpr) -> tl.tensor:
    narrowing, offset, gain, other_offset, other_gain = terms
    weight = gain * _filter(offset + k, narrowing, BICUBIC)
    return weight + other_gain * _filter(other_offset + k, narrowing, BICUBIC)


@triton.jit
def _sampled(
    record: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    exists: tl.tensor,
    INPUTS: tl.constexpr,
    BICUBIC: tl.constexpr,
) -> tl.tuple:
    """Slots 1 to 3, as three planes, of which those beyond `INPUTS` are zero."""
    nearest, filtered = _count(record + NEAREST) != 0, _count(record + FILTERED)
    u, v = _mapped(record + MATRIX, x, y)
    left, columns, width, across = _taps(record + X_AXIS, u, nearest, filtered, BICUBIC)
    top, rows, height, down = _taps(record + Y_AXIS, v, nearest, filtered, BICUBIC)
    row_stride = tl.load(record + ROW_STRIDE)
    row = tl.load(record + SOURCE).to(tl.pointer_type(tl.uint8)) + top * row_stride
    red = tl.zeros(x.shape, tl.float32)
    green, blue = red, red
    j = 0
    while j < rows:
        row_weight = _weight(down, j, BICUBIC)
        row_in_cut = exists & (top + j >= 0) & (top + j < height)
        k = 0
        while k < columns:
            in_cut = row_in_cut & (left + k >= 0) & (left + k < width)
            weight, pixel = row_weight * _weight(across, k, BICUBIC), row + (left + k) * INPUTS
            red += weight * tl.load(pixel, in_cut, other=0).to(tl.float32)
            if INPUTS == 3:
                green += weight * tl.load(pixel + 1, in_cut, other=0).to(tl.float32)
                blue += weight * tl.load(pixel + 2, in_cut, other=0).to(tl.float32)
            k += 1
        row += row_stride
        j += 1
    return red, green, blue


@triton.jit
def _recoloured(weights: tl.tensor, red: tl.tensor, green: tl.tensor, blue: tl.tensor) -> tl.tensor:
    mixed = tl.load(weights) * red + tl.load(weights + 1) * green + tl.load(weights + 2) * blue
    return mixed + tl.load(weights + 3)


@triton.jit
def _painted(value: tl.tensor, fill: tl.tensor, share: tl.tensor) -> tl.tensor:
    return tl.where(share < 1, share * value + (1 - share) * tl.load(fill), value)


@triton.jit
def _store(pointer: tl.tensor, value: tl.tensor, exists: tl.tensor) -> None:
    if pointer.dtype.element_ty == tl.uint8:
        value = _clamped(tl.floor(value + 0.5), 0.0, 255.0)
    tl.store(pointer, value.to(pointer.dtype.element_ty), exists)


@triton.jit
def images(
    whole: tl.tensor,
    real: tl.tensor,
    like: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BICUBIC: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Slots 1 to 5 for one or three channels, into outputs of the dtype of `like`."""
    record, reals = whole + tl.program_id(1) * RECORD, real + tl.program_id(1) * RECORD
    x, y, exists = _tile(record, TILE)
    r, g, b = _sampled(record, x, y, exists, INPUTS, BICUBIC)
    if BICUBIC:
        most = tl.load(reals + CEILING)
        r, g, b = _clamped(r, 0.0, most), _clamped(g, 0.0, most), _clamped(b, 0.0, most)
    red = _recoloured(reals + COLOUR, r, g, b)
    green = _recoloured(reals + COLOUR + 4, r, g, b)
    blue = _recoloured(reals + COLOUR + 8, r, g, b)
    at, end = _borders(record)
    while at < end:
        share = _share(whole + at, x, y, _count(record + NEAREST) != 0)
        red = _painted(red, real + at + FILL, share)
        green = _painted(green, real + at + FILL + 1, share)
        blue = _painted(blue, real + at + FILL + 2, share)
        at += BORDER
    target, pixel, plane = _target(record, like, x, y)
    if CHANNELS_LAST:
        pixel, plane = pixel * OUTPUTS, 1
    _store(target + pixel, red, exists)
    if OUTPUTS == 3:
        _store(target + pixel + plane, green, exists)
        _store(target + pixel + 2 * plane, blue, exists)


@triton.jit
def labels(whole: tl.tensor, real: tl.tensor, like: tl.tensor, TILE: tl.constexpr) -> None:
    """The nearest id in each of any number of channels, or a fill, into planar outputs."""
    record = whole + tl.program_id(1) * RECORD
    x, y, exists = _tile(record, TILE)
    u, v = _mapped(record + MATRIX, x, y)
    nearest = _count(record + NEAREST) != 0
    column, _ = _middle_pixel(record + X_AXIS, u, nearest)
    row, _ = _middle_pixel(record + Y_AXIS, v, nearest)
    channels = _count(record + CHANNELS)
    source = tl.load(record + SOURCE).to(tl.pointer_type(tl.uint8))
    source += (row >> BITS) * tl.load(record + ROW_STRIDE) + (column >> BITS) * channels
    fills = real if like.dtype.element_ty == tl.float32 else whole
    shown, fill = exists, tl.zeros([TILE], like.dtype.element_ty)
    at, end = _borders(record)
    while at < end:
        inside = _share(whole + at, x, y, nearest) > 0
        shown &= inside
        fill = tl.where(inside, fill, tl.load(fills + at + FILL).to(like.dtype.element_ty))
        at += BORDER
    target, pixel, plane = _target(record, like, x, y)
    channel = 0
    while channel < channels:
        found = tl.load(source + channel, shown, other=0).to(like.dtype.element_ty)
        tl.store(target + pixel + channel * plane, tl.where(shown, found, fill), exists)
        channel += 1


@triton.jit
def _borders(record: tl.tensor) -> tl.tuple:
    """Where in the table this picture's borders start and end. They follow all the records."""
    first = tl.num_programs(1) * RECORD + _count(record + FIRST_BORDER) * BORDER
    return first, first + _count(record + BORDER_COUNT) * BORDER


@triton.jit
def _target(record: tl.tensor, like: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tuple:
    """The output's address, each pixel's place in a plane of it, and the size of a plane."""
    width = tl.load(record + WIDTH)
    address = tl.load(record + TARGET).to(tl.pointer_type(like.dtype.element_ty))
    return address, y * width + x, tl.load(record + HEIGHT) * width
