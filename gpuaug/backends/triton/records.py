"""Puts the steps between passes into the terms of the kernels in `steps.py`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import ndarray

from gpuaug.plan.ops import PixelOp
from gpuaug.plan.passes import WINDOW
from gpuaug.plan.steps import channels, filters, noise, tones

CODE, PARAMETERS, LENGTH = WINDOW, WINDOW + 1, WINDOW + 14
STATISTICS = 3 * 256
"""Room for what a reduction finds of a picture: at most a table for each channel."""

MIX, JITTER, HSV = range(3)
STAIRCASE, SOLARIZE, STRETCH, EQUALIZE, LEVELS, GAMMA, BLUR, SHARPEN, NOISE, ERASE = range(3, 13)
_EVERYWHERE = 0, 0, 2**31, 2**31
# Beyond this many deviations, a blur's taps are too small for float32.
_BLUR_REACH = 6.1


def record_of(step: PixelOp, count: int, inputs: int) -> ndarray | None:
    """The code and parameters for each of its `count` rows, or None if no kernel runs it."""
    fields = _fields(step, inputs)
    if fields is None:
        return None
    record = np.zeros((count, LENGTH - CODE))
    for at, field in enumerate(fields):
        record[:, at] = field
    return record


def _fields(step: PixelOp, inputs: int) -> tuple[Any, ...] | None:
    match step:
        case tones.Quantize():
            return STAIRCASE, step.gain, 0, step.peak, 1 / step.peak
        case tones.Posterize():
            return STAIRCASE, *step.staircase(step.bits)
        case tones.Solarize():
            return (
                SOLARIZE,
                step.thresholds,
                *(() if step.additions is None else (1, step.additions)),
            )
        case tones.Levels(by_mean=False):
            lines = np.broadcast_arrays(step.scales, step.offsets, np.empty(inputs))[:2]
            return LEVELS, *np.stack(lines, 2).reshape(-1, 2 * inputs).T
        case tones.Gamma():
            return GAMMA, *step.curve
        case tones.Autocontrast():
            return (STRETCH,)
        case tones.Equalize():
            return EQUALIZE, step.gain, step.lift
        case filters.Sharpen():
            return SHARPEN, step.pulls
        case filters.Blur():
            # The radius down, which `first_halves` swaps for the one across.
            reach = np.floor(_BLUR_REACH * step.sigmas)
            reach = reach if step.radii is None else np.minimum(reach, step.radii)
            down, across = (np.minimum(side // 2, reach) for side in (step.height, step.width))
            return (
                BLUR,
                down,
                1,
                -0.5 / np.maximum(step.sigmas, 0.01) ** 2,
                across,
                step.repeats_edge,
            )
        case channels.Jitter():
            spare = (0, 0), (0, 4 - step.kinds.shape[1])
            kinds = np.pad(step.kinds, spare, constant_values=channels.IDLE)
            is_contrast = kinds == channels.CONTRAST
            before_contrast = np.where(is_contrast.any(1), is_contrast.argmax(1), -1)
            return JITTER, *kinds.T, *np.pad(step.factors, spare).T, before_contrast
        case channels.ShiftHsv():
            # The turn of hue, which comes last, is laid out as a jitter's first adjustment.
            return HSV, channels.HUE, *[channels.IDLE] * 3, *step.shifts.T, 0, -1
        case noise.Noise():
            paint = *[step.mean] * 3, step.sigma, step.clip
            return NOISE, *noise.keys(step.seeds), *paint, *_EVERYWHERE, step.shared, step.levels
        case noise.Erase(uniform=False, solid=False) if step.windows.ndim == 2:
            paint = (0, 0, 0, 1) if step.values is None else (*np.resize(step.values, 3), 0)
            return ERASE, *noise.keys(step.seeds), *paint, step.clip, *step.windows.T
        case tones.Invert() | channels.Grey() | channels.Shuffle():
            ((_, (scale, offset, mix)),) = step.as_colours(inputs)
            given = np.array(np.eye(inputs) if mix is None else mix, ndmin=3) * scale[0]
            weights = np.full((len(given), 3, 4), (0, 0, 0, offset[0]), float)
            weights[:, : given.shape[1], :inputs] = given
            return MIX, *weights.reshape(-1, 12).T
    return None


def first_halves(blurs: ndarray) -> ndarray:
    """The records that blur across, for those that then blur down."""
    halves = blurs.copy()
    halves[:, PARAMETERS], halves[:, PARAMETERS + 1] = blurs[:, PARAMETERS + 3], 0
    return halves


def need_statistics(records: ndarray) -> bool:
    codes = records[:, CODE]
    has_contrast = (codes == JITTER) & (records[:, PARAMETERS + 8] >= 0)
    return bool((has_contrast | (codes == STRETCH) | (codes == EQUALIZE)).any())


def need_quantiles(records: ndarray) -> bool:
    return bool(((records[:, CODE] >= NOISE) & (records[:, PARAMETERS + 5] != 0)).any())
