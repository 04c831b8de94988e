"""An image's own minimum, maximum, mean and deviation, left unknown while code scales by it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.lib.mixins import NDArrayOperatorsMixin
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from gpuaug.plan.fuse import peak_of
from gpuaug.plan.ops import Cast
from gpuaug.plan.steps.ranges import STATISTICS, Standardize
from gpuaug.samples import nest
from gpuaug.samples.arrays.forms import current_form
from gpuaug.samples.calls import recorder
from gpuaug.samples.tracks import Plan

_BASIS = np.eye(5)
_MINIMUM, _ONE = _BASIS[0], _BASIS[-1]


class Statistic(NDArrayOperatorsMixin):
    """A sum of `image`'s STATISTICS and of 1, with `weights`. Any other use takes its `value()`."""

    def __init__(
        self, image: Any, weights: ndarray, by_channel: bool, value: Callable[[], Any]
    ) -> None:
        self.image, self.weights, self.by_channel, self.value = image, weights, by_channel, value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        options.pop("out", None)  # As for a scalar, `total += 1` makes a new one.

        def value() -> Any:
            return getattr(ufunc, method)(*values(inputs), **options)

        weights = None if options or method != "__call__" else self._combined(ufunc, inputs)
        return (
            value() if weights is None else Statistic(self.image, weights, self.by_channel, value)
        )

    def _combined(self, ufunc: np.ufunc, inputs: tuple[Any, ...]) -> ndarray | None:
        if len(inputs) != 2 or not all(np.isscalar(e) or self.is_like(e) for e in inputs):
            return None
        first, second = (e * _ONE if np.isscalar(e) else e.weights for e in inputs)
        if ufunc in (np.add, np.subtract):
            return ufunc(first, second)
        if ufunc in (np.multiply, np.true_divide) and np.isscalar(inputs[1]) and inputs[1]:
            return ufunc(first, inputs[1])
        return second * inputs[0] if ufunc is np.multiply and np.isscalar(inputs[0]) else None

    def is_like(self, other: Any) -> bool:
        is_alike = isinstance(other, Statistic) and other.by_channel == self.by_channel
        return is_alike and other.image._is_same(self.image)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return function(*values(args), **values(kwargs))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> ndarray:
        return np.asarray(self.value(), dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.value(), name)

    def __reduce__(self) -> Any:
        return self.value().__reduce__()


def _on_the_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda statistic, *arguments: function(statistic.value(), *arguments)


for _function in (bool, int, float, round, format, repr, hash, operator.index, operator.getitem):
    setattr(Statistic, f"__{_function.__name__}__", _on_the_value(_function))


def values(given: Any) -> Any:
    return nest.replace(given, Statistic, lambda statistic: statistic.value())


# torch documents this table as the way to have a type of one's own collated.
default_collate_fn_map[Statistic] = lambda batch, **_: default_collate(values(batch))


def statistic(name: str, image: Any, axis: Any = None, *rest: Any, **options: Any) -> Any:
    """`image.max()` and its kin: over all values, or over each channel's."""
    if options.keys() & {"dim", "keepdim"} or (axis is not None and image._is_tensor()):
        return image._tensor_method(name)(*[axis] * (axis is not None), *rest, **options)
    snapshot = image._copy()

    def value() -> Any:
        return getattr(snapshot._computed(f".{name}"), name)(axis, *rest, **options)

    if rest or options.keys() - {"keepdims"} or image._kind != "image" or image._must_be_real():
        return value()
    if axis is not None:
        axes = image._form().axes
        reduced = {axes[at] for at in np.ravel(axis) if -len(axes) <= at < len(axes)}
        if reduced != {"H", "W"} or not (axes.endswith("C") or options.get("keepdims")):
            return value()
    return Statistic(snapshot, _BASIS[STATISTICS.index(name)], axis is not None, value)


def standardized(image: Any, ufunc: np.ufunc, by: Statistic) -> Any:
    """The recorded `image - by` or `image / by`, or None. `by` may date from before a shift."""
    shift, divisor, source = 0 * _ONE, _ONE, image
    if ufunc is np.subtract:
        is_safe = by.weights[2:4].any() or (by.weights == _MINIMUM).all()
        if not is_safe and image.dtype.kind != "f":  # Integers would wrap around.
            return None
        shift = by.weights
    elif ufunc is np.true_divide:
        divisor, last = by.weights, image._history and image._history.recording
        is_shifted = last and getattr(last.step, "recorder", None) is _standardize
        if is_shifted and not image._is_same(by.image) and (last.step.values[1] == _ONE).all():
            shift, source = last.step.values[0], last.inputs[0]
            if last.step.options["by_channel"] != by.by_channel:
                return None
    else:
        return None
    if not source._is_same(by.image):
        return None
    is_whole = ufunc is np.subtract and bool((shift == _MINIMUM).all())
    step = _standardize.step(shift, divisor, by_channel=by.by_channel, is_whole=is_whole)
    return source._step(step, _floating=image._floating or not is_whole, _is_inexact=True)


@recorder
def _standardize(
    plan: Plan, shifts: ndarray, divisors: ndarray, *, by_channel: bool, is_whole: bool
) -> None:
    form = current_form(plan)
    dtype = form.dtype if is_whole or form.dtype.kind == "f" else np.dtype(np.float64)
    plan.add(Cast(None, scale=False), Standardize(np.stack([shifts, divisors], 1), by_channel))
    plan.add(Cast(peak_of(dtype), scale=False), form._replace(dtype=dtype))
