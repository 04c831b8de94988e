"""Numba kernels for one image on the CPU. Their loops are written so that they vectorise.

`planes` and `out` are C-contiguous float32, and shaped (C, H * W) unless neighbours matter.
"""

from __future__ import annotations

import numpy as np
from numpy import float32, uint32

from gpuaug._jit import helper, kernel
from gpuaug.backends.pixels.noise import MULTIPLIERS
from gpuaug.plan.pixel_ops import LUMA

Array = np.ndarray

_ZERO, _ONE = float32(0), float32(1)
_RED, _GREEN, _BLUE = map(float32, LUMA)
_FIRST, _SECOND, _THIRD = map(uint32, MULTIPLIERS)
_LANES = 256


@helper
def _clamped(value: float32, top: float32) -> float32:
    value = _ZERO if value < _ZERO else value
    return top if value > top else value


@helper
def _mean(values: Array) -> float:
    """Summed in lanes, since the compiler may not reorder one running sum."""
    lanes = np.zeros(_LANES, float32)
    for start in range(0, len(values), _LANES):
        chunk = values[start : start + _LANES]
        for at in range(len(chunk)):
            lanes[at] += chunk[at]
    total = 0.0
    for lane in lanes:
        total += float(lane)
    return total / len(values)


@helper
def _blend(planes: Array, own: float32, of_grey: float32, of_mean: float32) -> None:
    if of_grey:
        reds, greens, blues = planes[0], planes[1], planes[2]
        for at in range(len(reds)):
            red, green, blue = reds[at], greens[at], blues[at]
            grey = (red * _RED + green * _GREEN + blue * _BLUE) * of_grey
            reds[at] = _clamped(red * own + grey, _ONE)
            greens[at] = _clamped(green * own + grey, _ONE)
            blues[at] = _clamped(blue * own + grey, _ONE)
        return
    mean = 0.0
    for channel in range(len(planes) if of_mean else 0):
        mean += _mean(planes[channel]) * (LUMA[channel] if len(planes) == 3 else 1.0)
    values, offset = planes.reshape(-1), float32(mean * of_mean)
    for at in range(len(values)):
        values[at] = _clamped(values[at] * own + offset, _ONE)


@helper
def _channel(sixths: float32, least: float32, spread: float32) -> float32:
    wrapped = sixths - float32(6) * np.floor(sixths * float32(1 / 6))
    return _clamped(least + spread * _clamped(abs(wrapped - float32(3)) - _ONE, _ONE), _ONE)


@helper
def _turn_hue(reds: Array, greens: Array, blues: Array, turn: float32) -> None:
    for at in range(len(reds)):
        red, green, blue = reds[at], greens[at], blues[at]
        most, least = (red if red > green else green), (red if red < green else green)
        most, least = (most if most > blue else blue), (least if least < blue else blue)
        spread = most - least
        as_green, as_blue = blue - red + float32(2) * spread, red - green + float32(4) * spread
        angle = as_green if most == green else as_blue
        angle = green - blue if most == red else angle
        sixths = angle / (spread + float32(1e-20)) + float32(6) * turn
        reds[at] = _channel(sixths, least, spread)
        greens[at] = _channel(sixths - float32(2), least, spread)
        blues[at] = _channel(sixths - float32(4), least, spread)


@kernel
def jitter(planes: Array, steps: Array) -> None:
    """In place. A step is the three shares of a blend and 0, or a turn of hue, 0, 0 and 1."""
    for step in steps:
        if step[3]:
            _turn_hue(planes[0], planes[1], planes[2], step[0])
        else:
            _blend(planes, step[0], step[1], step[2])


@kernel
def staircase(
    values: Array, out: Array, gain: float32, lift: float32, top: float32, rise: float32
) -> None:
    for at in range(len(values)):
        out[at] = _clamped(np.floor(values[at] * gain + lift), top) * rise


@kernel
def solarize(values: Array, out: Array, threshold: float32) -> None:
    for at in range(len(values)):
        value = values[at]
        out[at] = _ONE - value if value >= threshold else value


@kernel
def stretch(planes: Array, out: Array, leasts: Array, spreads: Array) -> None:
    for channel in range(len(planes)):
        values, target = planes[channel], out[channel]
        least, spread = leasts[channel], spreads[channel]
        for at in range(len(values)):
            target[at] = _clamped((values[at] - least) / spread, _ONE)


@kernel
def equalize(planes: Array, out: Array, gain: float32, lift: float32) -> None:
    levels, table = np.empty(planes.shape[1], np.uint8), np.empty(256, float32)
    for channel in range(len(planes)):
        values, target, counts = planes[channel], out[channel], np.zeros(256, np.int64)
        for at in range(len(values)):
            level = values[at] * gain + lift
            levels[at] = np.int32(_clamped(level, float32(255)) if level > _ZERO else _ZERO)
        for level in levels:
            counts[level] += 1
        step, below = (len(values) - counts[levels.max()]) // 255, 0
        for level in range(256):
            mapped = min((below + step // 2) // step, 255) if step else level
            table[level] = float32(mapped) * float32(1 / 255)
            below += counts[level]
        for at in range(len(values)):
            target[at] = table[levels[at]]


@helper
def _reflected(position: int, length: int) -> int:
    return length - 1 - abs(length - 1 - abs(position))


@helper
def _add_scaled(total: Array, values: Array, weight: float32) -> None:
    for at in range(len(total)):
        total[at] += values[at] * weight


@kernel
def blur(planes: Array, out: Array, across: Array, down: Array) -> None:
    """For (C, H, W). Each side is longer than half its taps."""
    channels, height, width = planes.shape
    margin = len(across) // 2
    line = np.empty(width + 2 * margin, float32)
    middle = line[margin : margin + width]
    for channel in range(channels):
        for y in range(height):
            middle[:] = 0
            for tap in range(len(down)):
                source = planes[channel, _reflected(y + tap - len(down) // 2, height)]
                _add_scaled(middle, source, down[tap])
            for x in range(1, margin + 1):
                line[margin - x], line[margin + width - 1 + x] = middle[x], middle[width - 1 - x]
            target = out[channel, y]
            target[:] = 0
            for tap in range(len(across)):
                _add_scaled(target, line[tap:], across[tap])


@kernel
def sharpen(planes: Array, out: Array, pull: float32) -> None:
    """For (C, H, W): move each inner pixel towards its 3x3 mean."""
    channels, height, width = planes.shape
    sums = np.empty(width, float32)
    for channel in range(channels):
        for y in range(height):
            row, target = planes[channel, y], out[channel, y]
            for x in range(width):
                target[x] = _clamped(row[x], _ONE)
            if 0 < y < height - 1:
                above, below = planes[channel, y - 1], planes[channel, y + 1]
                for x in range(width):
                    sums[x] = above[x] + row[x] + below[x]
                for x in range(width - 2):
                    mean, value = (sums[x] + sums[x + 1] + sums[x + 2]) / float32(9), row[x + 1]
                    target[x + 1] = _clamped(value + (mean - value) * pull, _ONE)


@helper
def _rank(counter: int, first: uint32, second: uint32) -> uint32:
    state = uint32(uint32(counter) * _FIRST + first)
    state = uint32(uint32(uint32(state ^ state >> uint32(16)) * _SECOND) ^ second)
    return uint32(uint32(state ^ state >> uint32(15)) * _THIRD) >> uint32(16)


@kernel
def add_noise(
    values: Array,
    out: Array,
    keys: Array,
    quantiles: Array,
    mean: float32,
    sigma: float32,
    clip: bool,
) -> None:
    """`quantiles` is indexed by the rank's 16 bits read as unsigned."""
    first, second = keys[0], keys[1]
    for at in range(len(values)):
        noisy = quantiles[_rank(at, first, second)] * sigma + mean + values[at]
        out[at] = _clamped(noisy, _ONE) if clip else noisy


@kernel
def paint_noise(out: Array, window: Array, keys: Array, quantiles: Array, clip: bool) -> None:
    """For (C, H, W), in place."""
    channels, height, width = out.shape
    for channel in range(channels):
        for y in range(window[1], min(window[3], height)):
            for x in range(window[0], min(window[2], width)):
                value = quantiles[_rank((channel * height + y) * width + x, keys[0], keys[1])]
                out[channel, y, x] = _clamped(value, _ONE) if clip else value
