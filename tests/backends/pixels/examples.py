"""Bound steps of every kind that reaches a backend, for checks that must cover them all."""

from gpuaug.plan import pixel_ops as ops
from gpuaug.plan.ops import Quantize

_WINDOWS = (1, 2, 6, 5), (0, 0, 3, 7)

GROUPS = {
    "quantize": [Quantize(255), Quantize(255)],
    "truncate": [Quantize(65535, scaled=False), Quantize(65535, scaled=False)],
    "autocontrast": [ops.Autocontrast(), ops.Autocontrast()],
    "blur": [ops.Blur(7, 3, 0.2), ops.Blur(7, 3, 1.7)],
    "call": [ops.Call(lambda image: 255 - image, peak=255), ops.Call(lambda image: image.abs_())],
    "equalize": [ops.Equalize().bind(3, 255), ops.Equalize()],
    "erase": [ops.Erase(window, (0.1, 0.5, window[0])) for window in _WINDOWS],
    "erase with noise": [ops.Erase(window, None, seed=7 + window[0]) for window in _WINDOWS],
    "erase with clipped noise": [ops.Erase(window, None, 2**61, True) for window in _WINDOWS],
    "grey": [ops.Grey(1), ops.Grey(1)],
    "grey in three channels": [ops.Grey(3), ops.Grey(3)],
    "invert": [ops.Invert(), ops.Invert()],
    "jitter": [
        ops.Jitter((("saturation", 1.6), ("hue", -0.3), ("contrast", 0.7), ("brightness", 1.2))),
        ops.Jitter((("contrast", 1.4), ("brightness", 0.8))),
    ],
    "hue": [ops.Jitter((("hue", 0.5),)), ops.Jitter((("hue", 0.07), ("saturation", 0.0)))],
    "jpeg": [ops.Jpeg(10), ops.Jpeg(85)],
    "noise": [ops.Noise(2**61 + 12345, 0.1, 0.3, True), ops.Noise(1, 0.0, 0.05, True)],
    "unclipped noise": [ops.Noise(3, 0.0, 1.0, False), ops.Noise(4, -1.0, 0.0, False)],
    "posterize": [ops.Posterize(3, 255), ops.Posterize(5)],
    "reorder": [ops.Reorder((2, 0, 1)), ops.Reorder((0, 0, 0))],
    "sharpen": [ops.Sharpen(0.0), ops.Sharpen(2.5)],
    "solarize": [ops.Solarize(0.3, True), ops.Solarize(0.75, True)],
}
"""Each value is the `ops` of one call, on two RGB images of at least 8x8 pixels."""

EXAMPLES = [group[0] for group in GROUPS.values()]

REPLACED_BY_BIND = {ops.Shuffle, ops.GreyToRgb, ops.Present}
