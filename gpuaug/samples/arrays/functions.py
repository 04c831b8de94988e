"""NumPy's functions that can be recorded on a leaf. Each gives None for a call that cannot."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np

from gpuaug.plan.passes import EDGES
from gpuaug.samples.arrays import forms
from gpuaug.samples.arrays.statistics import statistic

_ALL, _REVERSED = slice(None), slice(None, None, -1)


def flip(image: Any, axis: Any = None) -> Any:
    for at in () if axis is None else np.ravel(axis).tolist():
        image = image[(_ALL,) * at + (_REVERSED,) if at >= 0 else (..., _REVERSED) + (_ALL,) * ~at]
    return None if axis is None else image


def _rot90(image: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    if tuple(axes) != (0, 1):
        return None
    if k % 2:
        image = image._viewed(forms.transpose.step(moved=(1, 0)), methodcaller("swapaxes", 0, 1))
    rows, columns = (_REVERSED if k % 4 in turns else _ALL for turns in ((1, 2), (2, 3)))
    return image[rows, columns]


def _moveaxis(image: Any, source: Any, destination: Any) -> Any:
    step = forms.transpose.step(moved=(source, destination))
    return image._viewed(step, lambda a: np.moveaxis(a, source, destination), _rearranged=True)


def _pad(image: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    value = options.pop("constant_values", None)
    if options or mode not in ("constant", *EDGES) or np.size(value) > 1 or image._must_be_real():
        return None
    axes = image._form().axes
    widths = np.broadcast_to(pad_width, (len(axes), 2))
    by_axis = dict(zip(axes, widths.tolist(), strict=True))
    before, after = zip(by_axis.pop("W"), by_axis.pop("H"), strict=True)
    if widths.min() < 0 or widths.dtype.kind not in "iu" or np.any(list(by_axis.values())):
        return None
    fill = None if value is None else (float(np.ravel(value)[0]),)
    return image._step(forms.pad.step(before, after, fill=fill, edge=mode))


def clip(image: Any, a_min: Any = None, a_max: Any = None, **options: Any) -> Any:
    bounds = options.pop("min", a_min), options.pop("max", a_max)
    are_numbers = all(bound is None or np.isscalar(bound) for bound in bounds)
    if options or not are_numbers or image._must_be_real():
        return None
    if image._kind != "image":
        return image._pointwise("numpy.clip", np.clip, image, *bounds)
    low, high = (sign * np.inf if b is None else b for sign, b in zip((-1, 1), bounds, strict=True))
    floats = any(isinstance(bound, float | np.floating) for bound in bounds)
    step = forms.clip.step((low, high), floats=floats)
    return image._step(step, _floating=image._floating or floats, _is_inexact=True)


def _where(*operands: Any) -> Any:
    leaf = next(each for each in operands if hasattr(each, "_pointwise"))
    return leaf._pointwise("numpy.where", np.where, *operands) if len(operands) == 3 else None


def _isin(image: Any, ids: Any, **options: Any) -> Any:
    function = partial(np.isin, test_elements=np.array(ids), **options)
    return image._pointwise("numpy.isin", function, image)


def _filled_like(function: Any) -> Callable[..., Any]:
    def call(image: Any, *arguments: Any, **options: Any) -> Any:
        bound = partial(function, **options)
        return None if "shape" in options else image._pointwise("", bound, image, *arguments)

    return call


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.amax: partial(statistic, "max"),
    np.amin: partial(statistic, "min"),
    np.clip: clip,
    np.copy: lambda image, *_, **__: image.copy(),
    np.expand_dims: lambda image, axis: image.unsqueeze(axis) if isinstance(axis, int) else None,
    np.flip: lambda x, axis=None: None if np.ndim(axis) and x._must_be_real() else flip(x, axis),
    np.fliplr: lambda image: image[:, ::-1],
    np.flipud: lambda image: image[::-1],
    np.full_like: _filled_like(np.full_like),
    np.isin: _isin,
    np.max: partial(statistic, "max"),
    np.mean: partial(statistic, "mean"),
    np.min: partial(statistic, "min"),
    np.moveaxis: _moveaxis,
    np.ndim: lambda image: image.ndim,
    np.ones_like: _filled_like(np.ones_like),
    np.pad: _pad,
    np.rot90: _rot90,
    np.shape: lambda image: image.shape,
    np.squeeze: lambda image, axis=None: image.squeeze(axis),
    np.std: partial(statistic, "std"),
    np.swapaxes: lambda image, axis1, axis2: image.swapaxes(axis1, axis2),
    np.transpose: lambda image, axes=None: image.transpose(axes),
    np.where: _where,
    np.zeros_like: _filled_like(np.zeros_like),
}
