"""Triton kernels for the steps between passes. One launch serves all rows, whatever each takes.

A step's record starts as a pass's does, with a source and a target of float32 planes. Then come
its code and its parameters.
"""

from __future__ import annotations

import triton
import triton.language as tl

from gpuaug.backends.triton import records
from gpuaug.backends.triton.kernels import (
    CHANNEL_STRIDE,
    CHANNELS,
    HEIGHT,
    SOURCE,
    TARGET,
    WIDTH,
    address_of,
    constants,
    count_at,
    tile_of,
)
from gpuaug.plan.steps import channels, noise, tones

CODE, PARAMETERS, STATISTICS = constants(records, "CODE PARAMETERS STATISTICS")
MIX, JITTER, HSV, LEVELS, GAMMA = constants(records, "MIX JITTER HSV LEVELS GAMMA")
STAIRCASE, SOLARIZE, STRETCH = constants(records, "STAIRCASE SOLARIZE STRETCH")
EQUALIZE, BLUR, SHARPEN, NOISE, ERASE = constants(records, "EQUALIZE BLUR SHARPEN NOISE ERASE")
CONTRAST, SATURATION, HUE, IDLE = constants(channels, "CONTRAST SATURATION HUE IDLE")
RED, GREEN, BLUE = map(tl.constexpr, channels.LUMA)
FIRST, SECOND, THIRD = map(tl.constexpr, noise.MULTIPLIERS)
FLAT = tl.constexpr(tones.Autocontrast.FLAT)


@triton.jit
def _plane(picture: tl.tensor, channel: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Pointers into a channel. The only one of a grey image stands for all three."""
    channel = tl.minimum(channel, count_at(picture + CHANNELS) - 1)
    address = address_of(picture, x, y) + channel * tl.load(picture + CHANNEL_STRIDE)
    return address.to(tl.pointer_type(tl.float32))


@triton.jit
def _pixel(record: tl.tensor, x: tl.tensor, y: tl.tensor, exists: tl.tensor) -> tl.tuple:
    red = tl.load(_plane(record + SOURCE, 0, x, y), exists, other=0.0)
    green = tl.load(_plane(record + SOURCE, 1, x, y), exists, other=0.0)
    return red, green, tl.load(_plane(record + SOURCE, 2, x, y), exists, other=0.0)


@triton.jit
def _up_to(value: tl.tensor, most: tl.tensor) -> tl.tensor:
    """Clamped from 0. Unlike `tl.minimum`, it keeps a NaN."""
    return tl.where(value < 0, 0.0, tl.where(value > most, most, value))


@triton.jit
def _luminance(record: tl.tensor, r: tl.tensor, g: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(count_at(record + SOURCE + CHANNELS) == 1, r, r * RED + g * GREEN + b * BLUE)


@triton.jit
def _at_hue(sixths: tl.tensor, least: tl.tensor, spread: tl.tensor) -> tl.tensor:
    wrapped = sixths - 6 * tl.floor(sixths * (1 / 6))
    return _up_to(least + spread * _up_to(tl.abs(wrapped - 3) - 1, 1.0), 1.0)


@triton.jit
def _jittered(
    record: tl.tensor, given: tl.tensor, pixel: tl.tuple, mean: tl.tensor, count: tl.tensor
) -> tl.tuple:
    """After the first `count` adjustments. `mean` is the grey that contrast blends with."""
    r, g, b = pixel
    at = 0
    while at < count:
        kind, factor = count_at(record + PARAMETERS + at), tl.load(given + 4 + at)
        if kind == HUE:
            most, least = tl.maximum(tl.maximum(r, g), b), tl.minimum(tl.minimum(r, g), b)
            spread = most - least
            angle = tl.where(most == g, b - r + 2 * spread, r - g + 4 * spread)
            sixths = tl.where(most == r, g - b, angle) / (spread + 1e-20) + 6 * factor
            r, g = _at_hue(sixths, least, spread), _at_hue(sixths - 2, least, spread)
            b = _at_hue(sixths - 4, least, spread)
        elif kind != IDLE:
            grey = tl.where(kind == SATURATION, _luminance(record, r, g, b), 0.0)
            rest = tl.where(kind == CONTRAST, mean, grey) * (1 - factor)
            r, g = _up_to(r * factor + rest, 1.0), _up_to(g * factor + rest, 1.0)
            b = _up_to(b * factor + rest, 1.0)
        at += 1
    return r, g, b


@triton.jit
def _shifted(shifts: tl.tensor, r: tl.tensor, g: tl.tensor, b: tl.tensor) -> tl.tuple:
    """In saturation and value."""
    r, g = _up_to(tl.floor(r * 255 + 0.5), 255.0), _up_to(tl.floor(g * 255 + 0.5), 255.0)
    b = _up_to(tl.floor(b * 255 + 0.5), 255.0)
    most, least = tl.maximum(tl.maximum(r, g), b), tl.minimum(tl.minimum(r, g), b)
    saturation = _up_to((most - least) / tl.maximum(most, 1.0) + tl.load(shifts), 1.0)
    top = _up_to(most / 255 + tl.load(shifts + 1), 1.0)
    gain = top * saturation / tl.maximum(most - least, 1.0)
    return top + (r - most) * gain, top + (g - most) * gain, top + (b - most) * gain


@triton.jit
def _share_of(weight: tl.tensor, value: tl.tensor) -> tl.tensor:
    return tl.where(tl.load(weight) == 0, 0.0, tl.load(weight) * value)


@triton.jit
def _mixed(row: tl.tensor, r: tl.tensor, g: tl.tensor, b: tl.tensor) -> tl.tensor:
    return _share_of(row, r) + _share_of(row + 1, g) + _share_of(row + 2, b) + tl.load(row + 3)


@triton.jit
def _level(given: tl.tensor, value: tl.tensor) -> tl.tensor:
    level = value * tl.load(given) + tl.load(given + 1)
    return tl.where(level > 0, tl.minimum(level, 255.0), 0.0).to(tl.int32)


@triton.jit
def _inside(position: tl.tensor, length: tl.tensor, repeats_edge: tl.tensor) -> tl.tensor:
    folded = tl.abs(length - 1 - tl.abs(position) % tl.maximum(2 * length - 2, 1))
    nearest = tl.minimum(tl.maximum(position, 0), length - 1)
    return tl.where(repeats_edge, nearest, length - 1 - folded)


@triton.jit
def _blurred(
    record: tl.tensor, given: tl.tensor, c: tl.tensor, x: tl.tensor, y: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    """Along one axis."""
    radius, down = count_at(record + PARAMETERS), count_at(record + PARAMETERS + 1) != 0
    length = count_at(record + SOURCE + tl.where(down, HEIGHT, WIDTH))
    total, weights, k = tl.zeros(x.shape, tl.float32), 0.0, -radius
    while k <= radius:
        weight = tl.exp(k * k * tl.load(given + 2))
        place = _inside(tl.where(down, y, x) + k, length, tl.load(given + 4) != 0)
        column, row = tl.where(down, x, place), tl.where(down, place, y)
        total += weight * tl.load(_plane(record + SOURCE, c, column, row), exists, other=0.0)
        weights += weight
        k += 1
    return total / weights


@triton.jit
def _normal(
    record: tl.tensor, quantiles: tl.tensor, c: tl.tensor, x: tl.tensor, y: tl.tensor
) -> tl.tensor:
    height, width = count_at(record + SOURCE + HEIGHT), count_at(record + SOURCE + WIDTH)
    state = ((c * height + y) * width + x).to(tl.uint32) * FIRST
    state += tl.load(record + PARAMETERS).to(tl.uint32)
    state = (state ^ state >> 16) * SECOND ^ tl.load(record + PARAMETERS + 1).to(tl.uint32)
    return tl.load(quantiles + ((state ^ state >> 15) * THIRD >> 16).to(tl.int32))


@triton.jit
def _channel(
    record: tl.tensor, given: tl.tensor, found: tl.tensor, quantiles: tl.tensor, c: tl.tensor,
    x: tl.tensor, y: tl.tensor, exists: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The steps that take each channel alone. `found` has what `statistics` found of it."""
    code, value = count_at(record + CODE), tl.load(_plane(record + SOURCE, c, x, y), exists, 0.0)
    if code == STAIRCASE:
        stair = tl.floor(value * tl.load(given) + tl.load(given + 1))
        value = _up_to(stair, tl.load(given + 2)) * tl.load(given + 3)
    elif code == SOLARIZE:
        adds, raised = tl.load(given + 1) != 0, _up_to(value + tl.load(given + 2), 1.0)
        value = tl.where(
            value >= tl.load(given), tl.where(adds, value, 1 - value), tl.where(adds, raised, value)
        )
    elif code == LEVELS:
        value = _up_to(value * tl.load(given + 2 * c) + tl.load(given + 2 * c + 1), 1.0)
    elif code == GAMMA:
        base = tl.where(value < tl.load(given + 2), tl.load(given + 2), value)
        power = tl.exp2(tl.log2(tl.where(base == 0, 1.0, base)) * tl.load(given))
        value = _up_to(tl.where(base == 0, 0.0, power) * tl.load(given + 1), tl.load(given + 3))
    elif code == STRETCH:
        value = _up_to((value - tl.load(found)) / tl.load(found + 1), 1.0)
    elif code == EQUALIZE:
        value = tl.load(found + _level(given, value))
    elif code == BLUR:
        value = _blurred(record, given, c, x, y, exists)
    elif code == SHARPEN:
        height, width = count_at(record + SOURCE + HEIGHT), count_at(record + SOURCE + WIDTH)
        inner, total = (x > 0) & (x < width - 1) & (y > 0) & (y < height - 1), tl.zeros_like(value)
        for k in tl.static_range(9):
            near = _plane(record + SOURCE, c, x + (k % 3 - 1), y + (k // 3 - 1))
            total += tl.load(near, inner, other=0.0)
        sharp = _up_to(tl.where(inner, value + (total / 9 - value) * tl.load(given), value), 1.0)
        value = tl.where(tl.minimum(height, width) < 3, value, sharp)
    else:
        # Noise and erasing: a mean, a deviation, whether to clamp, the window, whether the
        # channels share their noise, and its levels.
        painted, levels = tl.zeros_like(value) + tl.load(given + 2 + c), tl.load(given + 12)
        if tl.load(given + 5) != 0:
            plane = tl.where(tl.load(given + 11) != 0, 0, c)
            painted += _normal(record, quantiles, plane, x, y) * tl.load(given + 5)
        if levels != 0:
            painted = (painted * levels).to(tl.int32).to(tl.float32) / levels
        painted += tl.where(code == NOISE, value, 0.0)
        painted = tl.where(tl.load(given + 6) != 0, _up_to(painted, 1.0), painted)
        window = record + PARAMETERS + 7
        inside = (x >= tl.load(window)) & (y >= tl.load(window + 1))
        inside &= (x < tl.load(window + 2)) & (y < tl.load(window + 3))
        value = tl.where(inside, painted, value)
    return value


@triton.jit(do_not_specialize=["length"])
def steps(
    whole: tl.tensor, real: tl.tensor, length: tl.tensor, found: tl.tensor, quantiles: tl.tensor,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    record, given = whole + tl.program_id(1) * length, real + tl.program_id(1) * length + PARAMETERS
    found += tl.program_id(1) * STATISTICS
    x, y, exists = tile_of(record, TILE)
    code, outputs = count_at(record + CODE), count_at(record + TARGET + CHANNELS)
    if code <= HSV:
        r, g, b = _pixel(record, x, y, exists)
        if code == MIX:
            r, g, b = _mixed(given, r, g, b), _mixed(given + 4, r, g, b), _mixed(given + 8, r, g, b)
        else:
            if code == HSV:
                r, g, b = _shifted(given + 5, r, g, b)
            before_contrast = count_at(record + PARAMETERS + 8)
            mean = tl.load(found, before_contrast >= 0, other=0.0)
            r, g, b = _jittered(record, given, (r, g, b), mean, 4)
        tl.store(_plane(record + TARGET, 0, x, y), r, exists)
        tl.store(_plane(record + TARGET, 1, x, y), g, exists & (outputs == 3))
        tl.store(_plane(record + TARGET, 2, x, y), b, exists & (outputs == 3))
    else:
        c = 0
        while c < outputs:
            value = _channel(record, given, found + 256 * c, quantiles, c, x, y, exists)
            tl.store(_plane(record + TARGET, c, x, y), value, exists)
            c += 1


@triton.jit
def _block(record: tl.tensor, start: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    at, width = start + tl.arange(0, BLOCK), count_at(record + SOURCE + WIDTH)
    return at % width, at // width, at // width < count_at(record + SOURCE + HEIGHT)


@triton.jit
def _find_mean(
    record: tl.tensor, given: tl.tensor, found: tl.tensor, pixels: tl.tensor, BLOCK: tl.constexpr
) -> None:
    total, start = tl.zeros([BLOCK], tl.float32), 0
    while start < pixels:
        x, y, exists = _block(record, start, BLOCK)
        before_contrast = count_at(record + PARAMETERS + 8)
        r, g, b = _jittered(record, given, _pixel(record, x, y, exists), 0.0, before_contrast)
        total += tl.where(exists, _luminance(record, r, g, b), 0.0)
        start += BLOCK
    tl.store(found, tl.sum(total) / pixels)


@triton.jit
def _find_range(
    record: tl.tensor, found: tl.tensor, c: tl.tensor, pixels: tl.tensor, BLOCK: tl.constexpr
) -> None:
    least, start = tl.full([BLOCK], float("inf"), tl.float32), 0
    most, holes = -least, tl.zeros([BLOCK], tl.float32)
    while start < pixels:
        x, y, exists = _block(record, start, BLOCK)
        value = tl.load(_plane(record + SOURCE, c, x, y), exists, other=0.0)
        least = tl.where(exists, tl.minimum(least, value), least)
        most = tl.where(exists, tl.maximum(most, value), most)
        holes += tl.where(value != value, value, 0.0)  # A NaN spreads, as it does in torch.
        start += BLOCK
    black = tl.min(least) + tl.sum(holes)
    spread = tl.max(most) - black
    tl.store(found, tl.where(spread <= FLAT, 0.0, black))
    tl.store(found + 1, tl.where(spread <= FLAT, 1.0, spread))


@triton.jit
def _find_table(
    record: tl.tensor, given: tl.tensor, found: tl.tensor, c: tl.tensor, pixels: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    counts, levels, start = tl.zeros([256], tl.int32), tl.arange(0, 256), 0
    while start < pixels:
        x, y, exists = _block(record, start, BLOCK)
        value = tl.load(_plane(record + SOURCE, c, x, y), exists, other=0.0)
        counts += tl.histogram(tl.where(exists, _level(given, value), 0), 256)
        start += BLOCK
    counts -= tl.where(levels == 0, start - pixels, 0)  # The lanes past the last pixel.
    below = tl.cumsum(counts) - counts
    step = tl.max(tl.where(counts > 0, below, 0)) // 255
    table = tl.where(step > 0, tl.minimum((below + step // 2) // tl.maximum(step, 1), 255), levels)
    tl.store(found + levels, table.to(tl.float32) * (1 / 255))


@triton.jit(do_not_specialize=["length"])
def statistics(
    whole: tl.tensor, real: tl.tensor, length: tl.tensor, found: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """One program goes through a whole picture, so that its sums are the same in every run."""
    record, given = whole + tl.program_id(1) * length, real + tl.program_id(1) * length + PARAMETERS
    found += tl.program_id(1) * STATISTICS
    code = count_at(record + CODE)
    pixels = count_at(record + SOURCE + HEIGHT) * count_at(record + SOURCE + WIDTH)
    if code == JITTER and count_at(record + PARAMETERS + 8) >= 0:
        _find_mean(record, given, found, pixels, BLOCK)
    c = 0
    while c < count_at(record + SOURCE + CHANNELS):
        if code == STRETCH:
            _find_range(record, found + 256 * c, c, pixels, BLOCK)
        elif code == EQUALIZE:
            _find_table(record, given, found + 256 * c, c, pixels, BLOCK)
        c += 1
