"""Triton kernels that take a batch of pictures, of any sizes, through a whole pass.

They read the table of passes, which comes twice: as int64 `whole` and as float32 `real`. Nothing
is float64, which most cards run slowly. In `whole`, coordinates count in 2**-32 of a pixel. They
become float32 only as distances of a few pixels, so a large image is as exact as a small one.
"""

from __future__ import annotations

import math
from functools import partial
from types import ModuleType

import triton
import triton.language as tl

from gpuaug.backends.triton import TILE_WIDTH as _TILE_WIDTH
from gpuaug.plan import geometry, passes


def constants(module: ModuleType, names: str) -> list[tl.constexpr]:
    return [tl.constexpr(getattr(module, name)) for name in names.split()]


_constants = partial(constants, passes)


HEIGHT, WIDTH, CHANNELS = _constants("HEIGHT WIDTH CHANNELS")
ROW_STRIDE, PIXEL_STRIDE, CHANNEL_STRIDE = _constants("ROW_STRIDE PIXEL_STRIDE CHANNEL_STRIDE")
SOURCE, TARGET, WINDOW, MIDDLE, ORIGIN, STEP = _constants("SOURCE TARGET WINDOW MIDDLE ORIGIN STEP")
MATRIX, FILTER, SAMPLING, NEAREST, CEILING = _constants("MATRIX FILTER SAMPLING NEAREST CEILING")
MIXED, CAPACITY, TAIL, THEN = _constants("MIXED CAPACITY TAIL THEN")
EDGE_MODE, EDGE, SYMMETRIC, CUBIC, LANCZOS = _constants("EDGE_MODE EDGE SYMMETRIC CUBIC LANCZOS")
BORDER_COUNT, FIRST_BORDER, BOUNDS, FILL = _constants("BORDER_COUNT FIRST_BORDER BOUNDS FILL")

BITS, PI = tl.constexpr(geometry.BITS), tl.constexpr(math.pi)
HALF = tl.constexpr(1 << geometry.BITS - 1)
NEAREST_BIAS = tl.constexpr(int(passes.NEAREST_BIAS * 2**geometry.BITS))
TILE_WIDTH, HORIZON = tl.constexpr(_TILE_WIDTH), tl.constexpr(geometry.HORIZON)


@triton.jit
def count_at(field: tl.tensor) -> tl.tensor:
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
def tile_of(record: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The columns and rows of this program's output pixels, and which of them exist."""
    height, width = count_at(record + TARGET + HEIGHT), count_at(record + TARGET + WIDTH)
    across = (width + TILE_WIDTH - 1) // TILE_WIDTH
    lane = tl.arange(0, TILE)
    x = tl.program_id(0) % across * TILE_WIDTH + lane % TILE_WIDTH
    y = tl.program_id(0) // across * (TILE // TILE_WIDTH) + lane // TILE_WIDTH
    return x.to(tl.int64), y.to(tl.int64), (x < width) & (y < height)


@triton.jit
def _projected(row: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    across, down = x.to(tl.int32).to(tl.float32) + 0.5, y.to(tl.int32).to(tl.float32) + 0.5
    return tl.load(row) * across + tl.load(row + 1) * down + tl.load(row + 2)


@triton.jit
def _divided(value: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """In fixed point. Past the horizon, it is outside every border."""
    seen = _clamped(value / tl.maximum(divisor, HORIZON), -(2.0**28), 2.0**28)
    return (tl.where(divisor > HORIZON, seen, -(2.0**30)) * 2.0**32).to(tl.int64)


@triton.jit
def _mapped(matrix: tl.tensor, real: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tuple:
    """Where the centres of these pixels go. `real` is the same matrix, for perspective."""
    a, b, d, e = tl.load(matrix), tl.load(matrix + 1), tl.load(matrix + 3), tl.load(matrix + 4)
    u = a * x + b * y + (tl.load(matrix + 2) + (a + b >> 1))
    v = d * x + e * y + (tl.load(matrix + 5) + (d + e >> 1))
    if tl.load(real + 6) != 0 or tl.load(real + 7) != 0:
        divisor = _projected(real + 6, x, y)
        u = _divided(_projected(real, x, y), divisor)
        v = _divided(_projected(real + 3, x, y), divisor)
    return u, v


@triton.jit
def _share_along(bounds: tl.tensor, at: tl.tensor, nearest: tl.tensor) -> tl.tensor:
    before, after = at - tl.load(bounds), tl.load(bounds + 2) - at
    inside = (before >= -NEAREST_BIAS) & (after > NEAREST_BIAS)
    share = _clamped(_in_pixels(tl.minimum(before, after) + HALF), 0.0, 1.0)
    return tl.where(nearest, inside.to(tl.float32), share)


@triton.jit
def _share(
    border: tl.tensor, real: tl.tensor, x: tl.tensor, y: tl.tensor, nearest: tl.tensor
) -> tl.tensor:
    """The picture's share of each pixel, as `Passes` defines it."""
    u, v = _mapped(border, real, x, y)
    return _share_along(border + BOUNDS, u, nearest) * _share_along(border + BOUNDS + 1, v, nearest)


@triton.jit
def _middle_pixel(
    record: tl.tensor, AXIS: tl.constexpr, position: tl.tensor, nearest: tl.tensor
) -> tl.tuple:
    """The centre, in the cut, of the first middle pixel sampled, and the next one's weight."""
    step, last = tl.load(record + STEP + AXIS), tl.load(record + MIDDLE + 1 - AXIS) - 1
    at = tl.where(nearest, (position + NEAREST_BIAS) >> BITS << BITS, position - HALF)
    if count_at(record + EDGE_MODE) != EDGE:
        repeats_edge = (count_at(record + EDGE_MODE) == SYMMETRIC).to(tl.int64)
        period = tl.maximum(2 * (last + repeats_edge), 1) << BITS
        at %= period
        at = tl.where(at < 0, at + period, at)
        at = tl.minimum(at, period - (repeats_edge << BITS) - at)
    at = _clamped(at, 0, last << BITS)
    centre = tl.load(record + ORIGIN + AXIS) + (step >> 1) + (at >> BITS) * step
    return centre, tl.where(nearest, 0.0, _fraction(at))


@triton.jit
def _filter(offset: tl.tensor, narrowing: tl.tensor, RADIUS: tl.constexpr) -> tl.tensor:
    distance = tl.abs(offset) * narrowing
    if RADIUS == LANCZOS:
        square, sinc = distance * distance * (PI * PI / 9), 1.0
        for n in tl.static_range(14, 0, -2):  # Taylor's series, since tl.sin brings in float64.
            sinc = 1 - square * sinc * (1 / (n * (n + 1)))
        weight = tl.where(distance < 3, (1 - square * sinc * sinc * (4 / 3)) * sinc * sinc, 0.0)
    elif RADIUS == CUBIC:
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
    RADIUS: tl.constexpr,
) -> tl.tuple:
    """One axis of a sample of the middle, as weights on a run of the cut's pixels.

    The sample blends two middle pixels, each a filtered sum, so the weights are two filters.
    Returns the run's first pixel and its length, the cut's size, and the terms for `_weight`.
    """
    size = count_at(record + WINDOW + 2 + AXIS) - count_at(record + WINDOW + AXIS)
    step, limit = tl.load(record + STEP + AXIS), size.to(tl.int64) << BITS
    centre, share = _middle_pixel(record, AXIS, position, nearest)
    other = _clamped(tl.where(nearest, centre, centre + step), 0, limit)
    centre = _clamped(centre, 0, limit)
    radius = tl.maximum(tl.abs(step), 2 * HALF) * RADIUS
    span = tl.where(nearest, 2 * radius, 2 * radius + tl.abs(step))
    count = ((span - 1) >> BITS).to(tl.int32) + (count_at(record + FILTER) != 0).to(tl.int32)
    start = (tl.minimum(centre, other) - radius + HALF) >> BITS
    first = start.to(tl.int32)
    narrowing = 1 / tl.maximum(tl.abs(_in_pixels(step)), 1.0)
    first_centre = (start << BITS) + HALF
    offset, other_offset = _in_pixels(first_centre - centre), _in_pixels(first_centre - other)
    total, other_total = tl.zeros_like(offset), tl.zeros_like(offset)
    k = 0
    while k < count:
        in_cut = (first + k >= 0) & (first + k < size)
        total += tl.where(in_cut, _filter(offset + k, narrowing, RADIUS), 0.0)
        other_total += tl.where(in_cut, _filter(other_offset + k, narrowing, RADIUS), 0.0)
        k += 1
    gain, other_gain = (1 - share) / total, share / tl.maximum(other_total, 0.001)
    return first, count, size, (narrowing, offset, gain, other_offset, other_gain)


@triton.jit
def _weight(terms: tl.tuple, k: tl.tensor, RADIUS: tl.constexpr) -> tl.tensor:
    narrowing, offset, gain, other_offset, other_gain = terms
    weight = gain * _filter(offset + k, narrowing, RADIUS)
    return weight + other_gain * _filter(other_offset + k, narrowing, RADIUS)


@triton.jit
def _weighted(address: tl.tensor, weight: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    """A pixel of no weight is not read, since it may lie outside the cut, or be a NaN."""
    return weight * tl.load(address.to(tl.pointer_type(STORED)), weight != 0, other=0).to(
        tl.float32
    )


@triton.jit
def _sampled(
    record: tl.tensor,
    reals: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    exists: tl.tensor,
    STORED: tl.constexpr,
    INPUTS: tl.constexpr,
    RADIUS: tl.constexpr,
) -> tl.tuple:
    """Slots 1 to 3, as three planes, of which those beyond `INPUTS` are zero."""
    nearest = count_at(record + SAMPLING) <= NEAREST
    u, v = _mapped(record + MATRIX, reals + MATRIX, x, y)
    left, columns, width, across = _taps(record, 0, u, nearest, RADIUS)
    top, rows, height, down = _taps(record, 1, v, nearest, RADIUS)
    row = _source(record, left, top)
    row_stride = tl.load(record + SOURCE + ROW_STRIDE)
    plane = tl.load(record + SOURCE + CHANNEL_STRIDE)
    pixel_stride = tl.load(record + SOURCE + PIXEL_STRIDE)
    red = tl.zeros(x.shape, tl.float32)
    green, blue = red, red
    j = 0
    while j < rows:
        row_weight = _weight(down, j, RADIUS)
        row_in_cut = exists & (top + j >= 0) & (top + j < height)
        k, pixel = 0, row
        while k < columns:
            in_cut = row_in_cut & (left + k >= 0) & (left + k < width)
            weight = tl.where(in_cut, row_weight * _weight(across, k, RADIUS), 0.0)
            red += _weighted(pixel, weight, STORED)
            if INPUTS == 3:
                green += _weighted(pixel + plane, weight, STORED)
                blue += _weighted(pixel + 2 * plane, weight, STORED)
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
    blend = tl.where(share > 0, share * value, 0.0) + (1 - share) * tl.load(fill)
    return tl.where(share < 1, blend, value)


@triton.jit
def _store(address: tl.tensor, value: tl.tensor, exists: tl.tensor, TYPE: tl.constexpr) -> None:
    if tl.uint8 == TYPE and value.dtype == tl.float32:
        value = _clamped(tl.floor(value + 0.5), 0.0, 255.0)
    tl.store(address.to(tl.pointer_type(TYPE)), value.to(TYPE), exists)


@triton.jit(do_not_specialize=["length"])
def images(
    whole: tl.tensor,
    real: tl.tensor,
    length: tl.tensor,
    WANTED: tl.constexpr,
    STORED: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    RADIUS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Passes of `length` fields for one or three channels. One with a THEN writes float32."""
    record, reals = whole + tl.program_id(1) * length, real + tl.program_id(1) * length
    x, y, exists = tile_of(record, TILE)
    r, g, b = _sampled(record, reals, x, y, exists, STORED, INPUTS, RADIUS)
    if RADIUS >= CUBIC:
        most = tl.load(reals + CEILING)
        if most > 0:
            r, g, b = _clamped(r, 0.0, most), _clamped(g, 0.0, most), _clamped(b, 0.0, most)
    room, sampled = count_at(record + CAPACITY), (r, g, b)
    r = _recoloured(reals, room, sampled, 0, INPUTS)
    if OUTPUTS == 3:
        g = _recoloured(reals, room, sampled, 1, INPUTS)
        b = _recoloured(reals, room, sampled, 2, INPUTS)
    at, end = _borders(record)
    while at < end:
        share = _share(record + at, reals + at, x, y, count_at(record + SAMPLING) <= NEAREST)
        r = _painted(r, reals + at + FILL, share)
        if OUTPUTS == 3:
            g = _painted(g, reals + at + FILL + 1, share)
            b = _painted(b, reals + at + FILL + 2, share)
        at += FILL + room
    target, plane = address_of(record + TARGET, x, y), tl.load(record + TARGET + CHANNEL_STRIDE)
    results = r, g, b
    for channel in tl.static_range(OUTPUTS):
        if count_at(record + THEN) != 0:
            _store(target + channel * plane, results[channel], exists, tl.float32)
        else:
            _store(target + channel * plane, results[channel], exists, WANTED)


@triton.jit(do_not_specialize=["length"])
def labels(
    whole: tl.tensor,
    real: tl.tensor,
    length: tl.tensor,
    WANTED: tl.constexpr,
    STORED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The nearest id in each of any number of channels, or a fill."""
    record, reals = whole + tl.program_id(1) * length, real + tl.program_id(1) * length
    x, y, exists = tile_of(record, TILE)
    u, v = _mapped(record + MATRIX, reals + MATRIX, x, y)
    nearest = count_at(record + SAMPLING) <= NEAREST
    column, _ = _middle_pixel(record, 0, u, nearest)
    row, _ = _middle_pixel(record, 1, v, nearest)
    source, target = _source(record, column >> BITS, row >> BITS), address_of(record + TARGET, x, y)
    fills = reals if tl.float32 == WANTED else record
    shown, fill = exists, tl.zeros([TILE], WANTED)
    at, end = _borders(record)
    while at < end:
        inside = _share(record + at, reals + at, x, y, nearest) > 0
        shown &= inside
        fill = tl.where(inside, fill, tl.load(fills + at + FILL).to(WANTED))
        at += FILL + count_at(record + CAPACITY)
    channel = 0
    while channel < count_at(record + TARGET + CHANNELS):
        found = tl.load(source.to(tl.pointer_type(STORED)), shown, other=0).to(WANTED)
        _store(target, tl.where(shown, found, fill), exists, WANTED)
        source += tl.load(record + SOURCE + CHANNEL_STRIDE)
        target += tl.load(record + TARGET + CHANNEL_STRIDE)
        channel += 1


@triton.jit
def _borders(record: tl.tensor) -> tl.tuple:
    """Where in the record its borders start and end."""
    first = count_at(record + FIRST_BORDER)
    return first, first + count_at(record + BORDER_COUNT) * (FILL + count_at(record + CAPACITY))


@triton.jit
def address_of(picture: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return (
        tl.load(picture) + y * tl.load(picture + ROW_STRIDE) + x * tl.load(picture + PIXEL_STRIDE)
    )


@triton.jit
def _source(record: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """The addresses of these pixels of the cut."""
    x, y = x + tl.load(record + WINDOW), y + tl.load(record + WINDOW + 1)
    return address_of(record + SOURCE, x, y)
