"""Triton kernels that take a batch of uint8 pictures, of any sizes, through a whole pass.

All that they need is in one float64 table, which holds addresses exactly too: a record for each
picture, and then the borders. Coordinates stay float64 until they are relative to a pixel, so that
they pick the same pixels as on the CPU.
"""

from __future__ import annotations

import triton
import triton.language as tl

from gpuaug.plan import program

# Where each field of a record starts. `fused._record` writes them in this order.
SOURCE, ROW_STRIDE, CHANNELS, TARGET, HEIGHT, WIDTH = map(tl.constexpr, range(6))
NEAREST, FILTERED, CEILING, FIRST_BORDER, BORDER_COUNT = map(tl.constexpr, range(6, 11))
# An axis is: the region's start, a middle pixel's size, the middle's pixels, and the cut's.
X_AXIS, Y_AXIS, MATRIX, COLOUR, RECORD = map(tl.constexpr, (11, 15, 19, 25, 37))
# A border is a matrix, and then these.
BOUNDS, FILL, BORDER = map(tl.constexpr, (6, 10, 13))

NEAREST_BIAS = tl.constexpr(program.NEAREST_BIAS)
TILE_WIDTH = tl.constexpr(32)


@triton.jit
def _whole(field: tl.tensor) -> tl.tensor:
    return tl.load(field).to(tl.int32)


@triton.jit
def _single(field: tl.tensor) -> tl.tensor:
    return tl.load(field).to(tl.float32)


@triton.jit
def _tile(record: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The columns and rows of this program's output pixels, and which of them exist."""
    height, width = _whole(record + HEIGHT), _whole(record + WIDTH)
    across = (width + TILE_WIDTH - 1) // TILE_WIDTH
    lane = tl.arange(0, TILE)
    x = tl.program_id(0) % across * TILE_WIDTH + lane % TILE_WIDTH
    y = tl.program_id(0) // across * (TILE // TILE_WIDTH) + lane // TILE_WIDTH
    return x, y, (x < width) & (y < height)


@triton.jit
def _mapped(matrix: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tuple:
    centre_x, centre_y = x.to(tl.float64) + 0.5, y.to(tl.float64) + 0.5
    u = tl.load(matrix) * centre_x + tl.load(matrix + 1) * centre_y + tl.load(matrix + 2)
    v = tl.load(matrix + 3) * centre_x + tl.load(matrix + 4) * centre_y + tl.load(matrix + 5)
    return u, v


@triton.jit
def _share(border: tl.tensor, x: tl.tensor, y: tl.tensor, nearest: tl.tensor) -> tl.tensor:
    """The picture's share of each pixel, as `Border` defines it."""
    u, v = _mapped(border, x, y)
    left = (u - tl.load(border + BOUNDS)).to(tl.float32)
    top = (v - tl.load(border + BOUNDS + 1)).to(tl.float32)
    right = (tl.load(border + BOUNDS + 2) - u).to(tl.float32)
    bottom = (tl.load(border + BOUNDS + 3) - v).to(tl.float32)
    inside = (tl.minimum(left, top) >= -NEAREST_BIAS) & (tl.minimum(right, bottom) > NEAREST_BIAS)
    across = tl.minimum(tl.maximum(tl.minimum(left, right) + 0.5, 0.0), 1.0)
    down = tl.minimum(tl.maximum(tl.minimum(top, bottom) + 0.5, 0.0), 1.0)
    return tl.where(nearest, inside.to(tl.float32), across * down)


@triton.jit
def _middle_pixel(axis: tl.tensor, position: tl.tensor, nearest: tl.tensor) -> tl.tuple:
    """The centre, in the cut, of the first middle pixel sampled, and the next one's weight."""
    shifted = tl.where(nearest, position + NEAREST_BIAS, position - 0.5)
    at = tl.minimum(tl.maximum(shifted, 0.0), tl.load(axis + 2) - 1)
    pixel = tl.floor(at)
    centre = tl.load(axis) + (pixel + 0.5) * tl.load(axis + 1)
    return centre, tl.where(nearest, 0.0, (at - pixel).to(tl.float32))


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
    Returns the run's first pixel and its length, and the filters' terms for `_weight`.
    """
    step, limit = tl.load(axis + 1), tl.load(axis + 3)
    centre, share = _middle_pixel(axis, position, nearest)
    other = tl.where(nearest, centre, tl.minimum(tl.maximum(centre + step, 0.0), limit))
    centre = tl.minimum(tl.maximum(centre, 0.0), limit)
    width = tl.maximum(tl.abs(step), 1.0)
    radius = width * (2 if BICUBIC else 1)
    span = tl.where(nearest, 2 * radius, 2 * radius + tl.abs(step))
    count = tl.ceil(span).to(tl.int32) - (filtered == 0).to(tl.int32)
    start = tl.floor(tl.minimum(centre, other) - radius + 0.5)
    first, narrowing = start.to(tl.int32), 1 / width.to(tl.float32)
    offset, other_offset = (
        (start + 0.5 - centre).to(tl.float32),
        (start + 0.5 - other).to(tl.float32),
    )
    total, other_total = tl.zeros_like(offset), tl.zeros_like(offset)
    k = 0
    while k < count:
        in_cut = (first + k >= 0) & (first + k < limit.to(tl.int32))
        total += tl.where(in_cut, _filter(offset + k, narrowing, BICUBIC), 0.0)
        other_total += tl.where(in_cut, _filter(other_offset + k, narrowing, BICUBIC), 0.0)
        k += 1
    gain, other_gain = (1 - share) / total, share / tl.maximum(other_total, 0.001)
    return first, count, (narrowing, offset, gain, other_offset, other_gain)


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
    nearest, filtered = _whole(record + NEAREST) != 0, _whole(record + FILTERED)
    u, v = _mapped(record + MATRIX, x, y)
    left, columns, across = _taps(record + X_AXIS, u, nearest, filtered, BICUBIC)
    top, rows, down = _taps(record + Y_AXIS, v, nearest, filtered, BICUBIC)
    width, height = _whole(record + X_AXIS + 3), _whole(record + Y_AXIS + 3)
    source = tl.load(record + SOURCE).to(tl.int64).to(tl.pointer_type(tl.uint8))
    row_stride = tl.load(record + ROW_STRIDE).to(tl.int64)
    red = tl.zeros(x.shape, tl.float32)
    green, blue = red, red
    j = 0
    while j < rows:
        row_weight = _weight(down, j, BICUBIC)
        row_in_cut = exists & (top + j >= 0) & (top + j < height)
        row = source + (top + j) * row_stride
        k = 0
        while k < columns:
            in_cut = row_in_cut & (left + k >= 0) & (left + k < width)
            weight, pixel = row_weight * _weight(across, k, BICUBIC), row + (left + k) * INPUTS
            red += weight * tl.load(pixel, in_cut, other=0).to(tl.float32)
            if INPUTS == 3:
                green += weight * tl.load(pixel + 1, in_cut, other=0).to(tl.float32)
                blue += weight * tl.load(pixel + 2, in_cut, other=0).to(tl.float32)
            k += 1
        j += 1
    if BICUBIC:
        ceiling = _single(record + CEILING)
        red = tl.minimum(tl.maximum(red, 0.0), ceiling)
        green = tl.minimum(tl.maximum(green, 0.0), ceiling)
        blue = tl.minimum(tl.maximum(blue, 0.0), ceiling)
    return red, green, blue


@triton.jit
def _recoloured(weights: tl.tensor, red: tl.tensor, green: tl.tensor, blue: tl.tensor) -> tl.tensor:
    mixed = _single(weights) * red + _single(weights + 1) * green + _single(weights + 2) * blue
    return mixed + _single(weights + 3)


@triton.jit
def _painted(value: tl.tensor, fill: tl.tensor, share: tl.tensor) -> tl.tensor:
    return tl.where(share < 1, share * value + (1 - share) * _single(fill), value)


@triton.jit
def _store(pointer: tl.tensor, value: tl.tensor, exists: tl.tensor) -> None:
    if pointer.dtype.element_ty == tl.uint8:
        value = tl.minimum(tl.maximum(tl.floor(value + 0.5), 0.0), 255.0)
    tl.store(pointer, value.to(pointer.dtype.element_ty), exists)


@triton.jit
def images(
    table: tl.tensor,
    like: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BICUBIC: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Slots 1 to 5 for one or three channels, into outputs of the dtype of `like`."""
    record = table + tl.program_id(1) * RECORD
    x, y, exists = _tile(record, TILE)
    r, g, b = _sampled(record, x, y, exists, INPUTS, BICUBIC)
    red = _recoloured(record + COLOUR, r, g, b)
    green = _recoloured(record + COLOUR + 4, r, g, b)
    blue = _recoloured(record + COLOUR + 8, r, g, b)
    at, end = _borders(record)
    while at < end:
        share = _share(table + at, x, y, _whole(record + NEAREST) != 0)
        red = _painted(red, table + at + FILL, share)
        green = _painted(green, table + at + FILL + 1, share)
        blue = _painted(blue, table + at + FILL + 2, share)
        at += BORDER
    target, pixel, plane = _target(record, like, x, y)
    if CHANNELS_LAST:
        pixel, plane = pixel * OUTPUTS, 1
    _store(target + pixel, red, exists)
    if OUTPUTS == 3:
        _store(target + pixel + plane, green, exists)
        _store(target + pixel + 2 * plane, blue, exists)


@triton.jit
def labels(table: tl.tensor, like: tl.tensor, TILE: tl.constexpr) -> None:
    """The nearest id in each of any number of channels, or a fill, into planar outputs."""
    record = table + tl.program_id(1) * RECORD
    x, y, exists = _tile(record, TILE)
    u, v = _mapped(record + MATRIX, x, y)
    nearest = _whole(record + NEAREST) != 0
    column, _ = _middle_pixel(record + X_AXIS, u, nearest)
    row, _ = _middle_pixel(record + Y_AXIS, v, nearest)
    channels = _whole(record + CHANNELS)
    source = tl.load(record + SOURCE).to(tl.int64).to(tl.pointer_type(tl.uint8))
    source += row.to(tl.int32) * tl.load(record + ROW_STRIDE).to(tl.int64)
    source += column.to(tl.int32) * channels
    shown, fill = exists, tl.zeros([TILE], like.dtype.element_ty)
    at, end = _borders(record)
    while at < end:
        inside = _share(table + at, x, y, nearest) > 0
        shown &= inside
        fill = tl.where(inside, fill, tl.load(table + at + FILL).to(like.dtype.element_ty))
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
    first = tl.num_programs(1) * RECORD + _whole(record + FIRST_BORDER)
    return first, first + _whole(record + BORDER_COUNT) * BORDER


@triton.jit
def _target(record: tl.tensor, like: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tuple:
    """The output's address, each pixel's place in a plane of it, and the size of a plane."""
    width = _whole(record + WIDTH).to(tl.int64)
    address = tl.load(record + TARGET).to(tl.int64).to(tl.pointer_type(like.dtype.element_ty))
    return address, y * width + x, _whole(record + HEIGHT) * width
