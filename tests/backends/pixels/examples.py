"""Bound steps of every kind that reaches a backend, for checks that must cover them all."""

import numpy as np
from numpy import array

from gpuaug.plan.rows import take
from gpuaug.plan.steps import channels, filters, histograms, noise, ranges, tones
from gpuaug.plan.steps.channels import BRIGHTNESS, CONTRAST, HUE, IDLE, SATURATION
from gpuaug.plan.steps.function import Call, Portable
from gpuaug.plan.steps.jpeg import Jpeg

_WINDOWS = array([(1, 2, 6, 5), (0, 0, 3, 7)])
_HOLES = array([[(1, 2, 6, 5), (4, 4, 8, 7)], [(0, 0, 3, 7), (0, 0, 0, 0)]])
_SEEDS = array([8, 7])

GROUPS = {
    "quantize": tones.Quantize(255),
    "truncate": tones.Quantize(65535, scaled=False),
    "autocontrast": tones.Autocontrast(),
    "blur": filters.Blur(7, 3, array([0.2, 1.7])),
    "narrowed blur": filters.Blur(21, 21, array([4.0, np.inf]), array([10, 2])),
    "blur with repeated edges": filters.Blur(5, 19, array([0.9, 3.0]), repeats_edge=True),
    "convolve": filters.Convolve(np.random.default_rng(0).uniform(-0.1, 0.2, (2, 5, 5))),
    "median": filters.Median(array([3, 7])),
    "clahe": histograms.Clahe(array([2.0, 40.0]), 3, 2),
    "equalize as OpenCV": histograms.EqualizeHist(),
    "call on bytes": Call(Portable(lambda image: 255 - image), _SEEDS, peak=255),
    "call in place": Call(Portable(lambda image: image.abs_()), _SEEDS),
    "clamp": ranges.Clamp(array([(0.2, 0.7), (-np.inf, 0.5)])),
    "equalize bytes": tones.Equalize().bind(3, 255),
    "equalize": tones.Equalize(),
    "erase": noise.Erase(_WINDOWS, (0.1, 0.5, 1.0), _SEEDS),
    "erase with noise": noise.Erase(_WINDOWS, None, _SEEDS),
    "erase with clipped noise": noise.Erase(_WINDOWS, None, np.full(2, 2**61), True),
    "holes": noise.Erase(_HOLES, (0.3,), _SEEDS),
    "holes with uniform noise": noise.Erase(_HOLES, None, _SEEDS, uniform=True),
    "erase with a random colour": noise.Erase(_WINDOWS, None, _SEEDS, solid=True),
    "levels": tones.Levels(array([[1.3], [-0.5]]), array([[-0.1], [0.2]])),
    "levels of each channel": tones.Levels(np.ones((2, 1)), array([(0.2, -0.3, 0), (0, 0.1, 0.5)])),
    "levels by the mean": tones.Levels(array([[0.8], [1.2]]), array([[0.3], [-0.2]]), True),
    "hsv": channels.ShiftHsv(array([(0.1, 0.3, -0.2), (-0.4, -0.2, 0.25)])),
    "average": channels.Grey(1, (1 / 3,) * 3),
    "gamma": tones.Gamma(array([0.7, 0.0]), array([1.0, 0.5])),
    "clipped gamma": tones.Gamma(array([2.2, 0.5]), array([1.0, 1.4]), clip=True),
    "grey": channels.Grey(1),
    "grey in three channels": channels.Grey(3),
    "invert": tones.Invert(),
    "jitter": channels.Jitter(
        array([(SATURATION, HUE, CONTRAST, BRIGHTNESS), (CONTRAST, BRIGHTNESS, IDLE, IDLE)]),
        array([(1.6, -0.3, 0.7, 1.2), (1.4, 0.8, 1, 1)]),
    ),
    "hue": channels.Jitter(array([(HUE, IDLE), (HUE, SATURATION)]), array([(0.5, 1), (0.07, 0)])),
    "jpeg": Jpeg(array([10, 85])),
    "jpeg of BGR": Jpeg(array([10, 85]), bgr=True),
    "shared noise in levels": noise.Noise(
        _SEEDS, array([0, 0.1]), array([0.02, 0.1]), True, True, 255
    ),
    "noise": noise.Noise(array([2**61 + 12345, 1]), 0.1, 0.3, True),
    "unclipped noise": noise.Noise(array([3, 4]), 0.0, 1.0, False),
    "noise with no spread": noise.Noise(array([3, 4]), -1.0, 0.0, False),
    "posterize bytes": tones.Posterize(array([3, 5]), 255),
    "posterize": tones.Posterize(array([5, 3])),
    "shuffle": channels.Shuffle(array([1, 5])),
    "sharpen": filters.Sharpen(array([0.0, 2.5])),
    "solarize by adding": tones.Solarize(array([0.5, 0.9]), True, array([0.1, 0.4])),
    "solarize": tones.Solarize(array([0.3, 0.75]), True),
    "standardize": ranges.Standardize(np.eye(5)[array([(2, 3), (0, 1)])], by_channel=True),
}
"""Each value is a step for two RGB images of at least 8x8 pixels."""

EXAMPLES = [take(group, [0]) for group in GROUPS.values()]

REPLACED_BY_BIND = {channels.GreyToRgb, noise.EraseMaps}

LEFT_TO_TORCH = {
    "call on bytes", "call in place", "clahe", "convolve", "equalize as OpenCV",
    "erase with a random colour", "holes", "holes with uniform noise", "jpeg", "jpeg of BGR",
    "levels by the mean", "median", "clamp", "standardize",
}  # fmt: skip
"""Those for which Triton has no code."""
