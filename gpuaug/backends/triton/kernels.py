"""Triton kernels that take a batch of uint8 pictures, of any sizes, through a whole pass.

They read the table of passes, which comes twice: as int64 `whole` and as float32 `real`. Nothing
is float64, which most cards run slowly. In `whole`, coordinates count in 2**-32 of a pixel. They
become float32 only as distances of a few pixels, so a large image is as exact as a small one.
"""

from __future__ import annotations

import triton
import triton.language as tl

from gpuaug.backends.triton import TILE_WIDTH as _TILE_WIDTH
from gpuaug.plan import geometry, passes


def _constants(names: str) -> list[tl.constexpr]:
    return [tl.constexpr(getattr(passes, name)) for name in names.split()]


HEIGHT, WIDTH, CHANNELS = _constants("HEIGHT WIDTH CHANNELS")
ROW_STRIDE, PIXEL_STRIDE, CHANNEL_STRIDE = _constants("ROW_STRIDE PIXEL_STRIDE CHANNEL_STRIDE")
SOURCE, TARGET, WINDOW, MIDDLE, ORIGIN, STEP = _constants("SOURCE TARGET WINDOW MIDDLE ORIGIN STEP")
MATRIX, FILTER, SAMPLING, NEAREST, CEILING = _constants("MATRIX FILTER SAMPLING NEAREST CEILING")
MIXED, CAPACITY, TAIL = _constants("MIXED CAPACITY TAIL")
BORDER_COUNT, FIRST_BORDER, BOUNDS, FILL = _constants("BORDER_COUNT FIRST_BORDER BOUNDS FILL")

BITS = tl.constexpr(geometry.BITS)
HALF = tl.constexpr(1 << geometry.BITS - 1)
NEAREST_BIAS = tl.constexpr(int(passes.NEAREST_BIAS * 2**geometry.BITS))
TILE_WIDTH = tl.constexpr(_TILE_WIDTH)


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
    height, width = _count(record + TARGET + HEIGHT), _count(record + TARGET + WIDTH)
    across = (width + TILE_WIDTH - 1) // TILE_WIDTH
    lane = tl.arange(0, TILE)
    x = tl.program_id(0) % across * TILE_WIDTH + lane % TILE_WIDTH
    y = tl.program_id(0) // across * (TILE // TILE_WIDTH) + lane // TILE_WIDTH
    return x.to(tl.int64), y.to(tl.int64), (x < width) & (y < height)


@triton.jit
def _mapped(matrix: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tuple:
    """Where the centres of these pixels go."""
    a, b, d, e = tl.load(matrix), tl.load(matrix + 1), tl.load(matrix + 3), tl.load(matrix + 4)
    u = a * x + b * y + (tl.load(matrix + 2) + (a + b >> 1))
    v = d * x + e * y + (tl.load(matrix + 5) + (d + e >> 1))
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
def _middle_pixel(
    record: tl.tensor, AXIS: tl.constexpr, position: tl.tensor, nearest: tl.tensor
) -> tl.tuple:
    """The centre, in the cut, of the first middle pixel sampled, and the next one's weight."""
    step, last = tl.load(record + STEP + AXIS), tl.load(record + MIDDLE + 1 - AXIS) - 1
    at = _clamped(tl.where(nearest, position + NEAREST_BIAS, position - HALF), 0, last << BITS)
    centre = tl.load(record + ORIGIN + AXIS) + (step >> 1) + (at >> BITS) * step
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
    record: tl.tensor,
    AXIS: tl.constexpr,
    position: tl.tensor,
    nearest: tl.tensor,
    BICUBIC: tl.constexpr,
) -> tl.tuple:
    """One axis of a sample of the middle, as weights on a run of the cut's pixels.

    The sample blends two middle pixels, each a filtered sum, so the weights are two filters.
    Returns the run's first pixel and its length, the cut's size, and the terms for `_weight`.
    """
    size = _count(record + WINDOW + 2 + AXIS) - _count(record + WINDOW + AXIS)
    step, limit = tl.load(record + STEP + AXIS), size.to(tl.int64) << BITS
    centre, share = _middle_pixel(record, AXIS, position, nearest)
    other = _clamped(tl.where(nearest, centre, centre + step), 0, limit)
    centre = _clamped(centre, 0, limit)
    radius = tl.maximum(tl.abs(step), 2 * HALF) * (2 if BICUBIC else 1)
    span = tl.where(nearest, 2 * radius, 2 * radius + tl.abs(step))
    count = ((span - 1) >> BITS).to(tl.int32) + (_count(record + FILTER) != 0).to(tl.int32)
    start = (tl.minimum(centre, other) - radius + HALF) >> BITS
    first = start.to(tl.int32)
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
    nearest = _count(record + SAMPLING) <= NEAREST
    u, v = _mapped(record + MATRIX, x, y)
    left, columns, width, across = _taps(record, 0, u, nearest, BICUBIC)
    top, rows, height, down = _taps(record, 1, v, nearest, BICUBIC)
    row = _source(record, left, top)
    row_stride = tl.load(record + SOURCE + ROW_STRIDE)
    plane = tl.load(record + SOURCE + CHANNEL_STRIDE)
    pixel_stride = tl.load(record + SOURCE + PIXEL_STRIDE)
    red = tl.zeros(x.shape, tl.float32)
    green, blue = red, red
    j = 0
    while j < rows:
        row_weight = _weight(down, j, BICUBIC)
        row_in_cut = exists & (top + j >= 0) & (top + j < height)
        k, pixel = 0, row
        while k < columns:
            in_cut = row_in_cut & (left + k >= 0) & (left + k < width)
            weight = row_weight * _weight(across, k, BICUBIC)
            red += weight * tl.load(pixel, in_cut, other=0).to(tl.float32)
            if INPUTS == 3:
                green += weight * tl.load(pixel + plane, in_cut, other=0).to(tl.float32)
                blue += weight * tl.load(pixel + 2 * plane, in_cut, other=0).to(tl.float32)
            pixel += pixel_stride
            k += 1
        row += row_stride
        j += 1
    return red, green, blue


@triton.jit
def _recoloured(
    reals: tl.tensor, room: tl.tensor, planes: tl.tuple, CHANNEL: tl.constexpr, INPUTS: tl.constexpr
) -> tl.tensor:
    value = planes[CHANNEL]
    if tl.load(reals + MIXED) != 0:
        weights = reals + TAIL + (2 + CHANNEL) * room
        value = tl.load(weights) * planes[0]
        if INPUTS == 3:
            value += tl.load(weights + 1) * planes[1] + tl.load(weights + 2) * planes[2]
    return value * tl.load(reals + TAIL + CHANNEL) + tl.load(reals + TAIL + room + CHANNEL)


@triton.jit
def _painted(value: tl.tensor, fill: tl.tensor, share: tl.tensor) -> tl.tensor:
    return tl.where(share < 1, share * value + (1 - share) * tl.load(fill), value)


@triton.jit
def _store(address: tl.tensor, like: tl.tensor, value: tl.tensor, exists: tl.tensor) -> None:
    if like.dtype.element_ty == tl.uint8 and value.dtype == tl.float32:
        value = _clamped(tl.floor(value + 0.5), 0.0, 255.0)
    pointer = address.to(tl.pointer_type(like.dtype.element_ty))
    tl.store(pointer, value.to(like.dtype.element_ty), exists)


@triton.jit(do_not_specialize=["length"])
def images(
    whole: tl.tensor,
    real: tl.tensor,
    length: tl.tensor,
    like: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BICUBIC: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Passes of `length` fields for one or three channels, into outputs of the dtype of `like`."""
    record, reals = whole + tl.program_id(1) * length, real + tl.program_id(1) * length
    x, y, exists = _tile(record, TILE)
    r, g, b = _sampled(record, x, y, exists, INPUTS, BICUBIC)
    if BICUBIC:
        most = tl.load(reals + CEILING)
        r, g, b = _clamped(r, 0.0, most), _clamped(g, 0.0, most), _clamped(b, 0.0, most)
    room = _count(record + CAPACITY)
    red = _recoloured(reals, room, (r, g, b), 0, INPUTS)
    if OUTPUTS == 3:
        g, b = (
            _recoloured(reals, room, (r, g, b), 1, INPUTS),
            _recoloured(reals, room, (r, g, b), 2, INPUTS),
        )
    at, end = _borders(record)
    while at < end:
        share = _share(record + at, x, y, _count(record + SAMPLING) <= NEAREST)
        red = _painted(red, reals + at + FILL, share)
        if OUTPUTS == 3:
            g = _painted(g, reals + at + FILL + 1, share)
            b = _painted(b, reals + at + FILL + 2, share)
        at += FILL + room
    target, plane = _address(record + TARGET, x, y), tl.load(record + TARGET + CHANNEL_STRIDE)
    _store(target, like, red, exists)
    if OUTPUTS == 3:
        _store(target + plane, like, g, exists)
        _store(target + 2 * plane, like, b, exists)


@triton.jit(do_not_specialize=["length"])
def labels(
    whole: tl.tensor, real: tl.tensor, length: tl.tensor, like: tl.tensor, TILE: tl.constexpr
) -> None:
    """The nearest id in each of any number of channels, or a fill."""
    record = whole + tl.program_id(1) * length
    x, y, exists = _tile(record, TILE)
    u, v = _mapped(record + MATRIX, x, y)
    nearest = _count(record + SAMPLING) <= NEAREST
    column, _ = _middle_pixel(record, 0, u, nearest)
    row, _ = _middle_pixel(record, 1, v, nearest)
    source, target = _source(record, column >> BITS, row >> BITS), _address(record + TARGET, x, y)
    fills = (real if like.dtype.element_ty == tl.float32 else whole) + tl.program_id(1) * length
    shown, fill = exists, tl.zeros([TILE], like.dtype.element_ty)
    at, end = _borders(record)
    while at < end:
        inside = _share(record + at, x, y, nearest) > 0
        shown &= inside
        fill = tl.where(inside, fill, tl.load(fills + at + FILL).to(like.dtype.element_ty))
        at += FILL + _count(record + CAPACITY)
    channel = 0
    while channel < _count(record + TARGET + CHANNELS):
        found = tl.load(source, shown, other=0).to(like.dtype.element_ty)
        _store(target, like, tl.where(shown, found, fill), exists)
        source += tl.load(record + SOURCE + CHANNEL_STRIDE)
        target += tl.load(record + TARGET + CHANNEL_STRIDE)
        channel += 1


@triton.jit
def _borders(record: tl.tensor) -> tl.tuple:
    """Where in the record its borders start and end."""
    first = _count(record + FIRST_BORDER)
    return first, first + _count(record + BORDER_COUNT) * (FILL + _count(record + CAPACITY))


@triton.jit
def _address(picture: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return (
        tl.load(picture) + y * tl.load(picture + ROW_STRIDE) + x * tl.load(picture + PIXEL_STRIDE)
    )


@triton.jit
def _source(record: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Pointers to these pixels of the cut."""
    x, y = x + tl.load(record + WINDOW), y + tl.load(record + WINDOW + 1)
    return _address(record + SOURCE, x, y).to(tl.pointer_type(tl.uint8))
