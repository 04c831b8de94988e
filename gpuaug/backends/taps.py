"""The weights of an antialiased resize along one axis, shared by the backends."""

from __future__ import annotations

import math

import numpy as np

from gpuaug._jit import helper, kernel
from gpuaug.plan.passes import AREA, CUBIC, GAUSSIAN, TRIANGLE


@kernel
def filter_taps(
    start: float, step: float, count: int, limit: int, code: int
) -> tuple[np.ndarray, np.ndarray]:
    """How `count` pixels from `start`, each `step` wide, draw on `limit` input pixels.

    Output i is the sum over k of `weights[i, k] * input[first[i] + k]`, all within the input.
    Returns `first` (int32) and `weights` (float32).
    """
    width = max(abs(step), 1.0)
    radius = int(2 * (width - 1) + 0.5) + 1.0 if code == GAUSSIAN else width * code
    if code == AREA:
        radius = (abs(step) + 1) / 2
    taps = min(math.ceil(2 * radius - 1e-9), limit)
    first = np.empty(count, np.int32)
    weights = np.empty((count, taps), np.float32)
    for i in range(count):
        centre = min(max(start + (i + 0.5) * step, 0.0), limit)
        low = first[i] = min(max(math.floor(centre - radius + 0.5), 0), limit - taps)
        total = 0.0
        for k in range(taps):
            if code == GAUSSIAN:
                weight = _mirrored_gaussian(low + k, centre, limit, (width - 1) / 2, radius - 1)
            elif code == AREA:
                weight = min(max(radius - abs(low + k + 0.5 - centre), 0.0), abs(step), 1.0)
            else:
                weight = _pillows(abs(low + k + 0.5 - centre) / width, code)
            weights[i, k] = weight
            total += weight
        share = np.float32(1 / total)
        for k in range(taps):
            weights[i, k] *= share
    return first, weights


@helper
def _pillows(distance: float, code: int) -> float:
    """A triangle, Catmull-Rom, or Lanczos with three lobes."""
    if distance >= code:
        return 0.0
    if code == TRIANGLE:
        return 1 - distance
    if code == CUBIC and distance < 1:
        return (1.5 * distance - 2.5) * distance * distance + 1
    if code == CUBIC:
        return ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
    third = max(distance, 1e-9) * (math.pi / 3)
    sine = math.sin(third)  # sin(3x) follows from it.
    return (1 - sine * sine * (4 / 3)) * (sine / third) ** 2


@helper
def _mirrored_gaussian(pixel: int, centre: float, limit: int, sigma: float, reach: float) -> float:
    """A pixel's weight in a bilinear sample of the blurred input, mirrored about its end pixels."""
    below = math.floor(centre - 0.5)
    weight = 0.0
    for image in range(3):
        at = pixel if image == 0 else -pixel if image == 1 else 2 * (limit - 1) - pixel
        if image == 0 or at != pixel:
            for sampled in range(below, below + 2):
                if abs(at - sampled) <= reach:
                    blur = math.exp(-0.5 * ((at - sampled) / max(sigma, 1e-9)) ** 2)
                    weight += blur * (1 - abs(sampled + 0.5 - centre))
    return weight
