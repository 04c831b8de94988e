"""Bound steps of every kind that reaches a backend, for checks that must cover them all."""

import numpy as np
from numpy import array

from gpuaug.plan.rows import take
from gpuaug.plan.steps import channels, filters, noise, tones
from gpuaug.plan.steps.channels import BRIGHTNESS, CONTRAST, HUE, IDLE, SATURATION
from gpuaug.plan.steps.function import Call, Portable
from gpuaug.plan.steps.jpeg import Jpeg

_WINDOWS = array([(1, 2, 6, 5), (0, 0, 3, 7)])
_SEEDS = array([8, 7])

GROUPS = {
    "quantize": tones.Quantize(255),
    "truncate": tones.Quantize(65535, scaled=False),
    "autocontrast": tones.Autocontrast(),
    "blur": filters.Blur(7, 3, array([0.2, 1.7])),
    "call on bytes": Call(Portable(lambda image: 255 - image), _SEEDS, peak=255),
    "call in place": Call(Portable(lambda image: image.abs_()), _SEEDS),
    "equalize bytes": tones.Equalize().bind(3, 255),
    "equalize": tones.Equalize(),
    "erase": noise.Erase(_WINDOWS, (0.1, 0.5, 1.0), _SEEDS),
    "erase with noise": noise.Erase(_WINDOWS, None, _SEEDS),
    "erase with clipped noise": noise.Erase(_WINDOWS, None, np.full(2, 2**61), True),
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
    "noise": noise.Noise(array([2**61 + 12345, 1]), 0.1, 0.3, True),
    "unclipped noise": noise.Noise(array([3, 4]), 0.0, 1.0, False),
    "noise with no spread": noise.Noise(array([3, 4]), -1.0, 0.0, False),
    "posterize bytes": tones.Posterize(array([3, 5]), 255),
    "posterize": tones.Posterize(array([5, 3])),
    "shuffle": channels.Shuffle(array([1, 5])),
    "sharpen": filters.Sharpen(array([0.0, 2.5])),
    "solarize": tones.Solarize(array([0.3, 0.75]), True),
}
"""Each value is a step for two RGB images of at least 8x8 pixels."""

EXAMPLES = [take(group, [0]) for group in GROUPS.values()]

REPLACED_BY_BIND = {channels.GreyToRgb}
