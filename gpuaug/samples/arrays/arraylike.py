"""Lets an `Image` stand where NumPy code expects an array.

What can be recorded is. Anything else computes the pixels on the CPU and goes on with an array.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterator
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin

from gpuaug._errors import Misuse
from gpuaug.samples import nest
from gpuaug.samples.arrays import forms
from gpuaug.samples.calls import AS_ARRAY, say_computed
from gpuaug.samples.sources import as_array
from gpuaug.samples.tracks import Recorder

View = Callable[[Any], Any]
"""Takes an array to one of its views."""


class Family:
    """An image and the views taken of it, each of which lists the way to it in `_views`.

    They stay recorded until one of them is computed. From then on they are views of one array,
    and if that is written to, it replaces what was recorded.
    """

    def __init__(self, base: Any) -> None:
        self._base = base
        self.members: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._array: np.ndarray | None = None
        self._as_computed: bytes | None = None

    def pixels(self, views: tuple[View, ...]) -> np.ndarray:
        if self._array is None:
            track = self._base._track()
            self._array = track.leaf._compute(track)[0]
            self._as_computed = self._array.tobytes()
        pixels = self._array
        for view in views:
            pixels = view(pixels)
        return pixels

    def is_written_to(self) -> bool:
        if self._array is None:
            return False
        if self._as_computed is not None and self._array.tobytes() != self._as_computed:
            self._as_computed = None
        return self._as_computed is None

    def is_shared(self) -> bool:
        """Whether a change to one member could be seen through something else."""
        return self._array is not None or len(self.members) > 1


class TorchLike:
    """What is left of `torch.from_numpy(image).permute(2, 0, 1).float()` with no `from_numpy`."""

    def permute(self: Any, *dims: Any) -> Any:
        return self.transpose(*dims)

    def contiguous(self: Any) -> Any:
        return self.copy()

    def unsqueeze(self: Any, dim: int) -> Any:
        before, after = (slice(None),) * dim, (slice(None),) * ~dim
        return self[(*before, None)] if dim >= 0 else self[(..., None, *after)]

    def to(self: Any, dtype: Any) -> Any:
        dtype = getattr(dtype, "dtype", dtype)  # As torch.FloatTensor and its kin have.
        if not isinstance(dtype, torch.dtype):
            raise Misuse(f"an image takes only a dtype here, not {dtype!r}. The loader moves it.")
        return self.astype(torch.empty(0, dtype=dtype, device="cpu").numpy().dtype)

    type = to

    def long(self: Any) -> Any:
        return self.astype(np.int64)

    def float(self: Any) -> Any:
        return self.astype(np.float32)

    def double(self: Any) -> Any:
        return self.astype(np.float64)


def _method(operation: Any) -> Any:
    return lambda image, other: operation(image, other)


for _name, _operation in {"add": "add", "sub": "sub", "mul": "mul", "div": "truediv"}.items():
    setattr(TorchLike, _name, _method(getattr(operator, _operation)))
    setattr(TorchLike, f"{_name}_", _method(getattr(operator, f"i{_operation}")))


_MOST_CONSTANTS = 16
_ALL, _REVERSED = slice(None), slice(None, None, -1)


class ArrayLike(NDArrayOperatorsMixin, TorchLike):
    # What is known with no file at hand, so that recording need not wait for storage.
    _floating = False
    _rearranged = False
    _revalued = False
    _from_skimage = False

    _family: Family | None = None
    _views: tuple[View, ...] = ()

    __hash__ = object.__hash__

    def _copy(self: Any) -> Any:
        """This image as it stands now, sharing nothing that could change."""
        leaf = super()._copy()  # type: ignore[misc]
        family = self._family
        if family is None:
            return leaf
        del leaf._family, leaf._views
        if not family.is_written_to():
            return leaf
        return self._from_array(family.pixels(self._views).copy(), leaf._form().axes)

    def __getstate__(self) -> dict[str, Any]:
        return self._copy().__dict__

    def _step(self: Any, step: Recorder, **known: bool) -> Any:
        leaf = self._then(step)
        leaf.__dict__.update(known)
        return leaf

    def _viewed(self, step: Recorder, view: View, **known: bool) -> Any:
        """As `_step`, for what NumPy answers with a view."""
        leaf, family = self._step(step, **known), self._own_family()
        leaf._family, leaf._views = family, (*self._views, view)
        family.members[id(leaf)] = leaf
        return leaf

    def _own_family(self) -> Family:
        if self._family is None:
            self._family, self._views = Family(self._copy()), ()
            self._family.members[id(self)] = self
        return self._family

    def _form(self: Any) -> Any:
        return forms.form_of(self._track())

    def _computed(self, use: str) -> np.ndarray:
        """The pixels. Writing to them changes this image and those that share its memory."""
        say_computed(use)
        return self._own_family().pixels(self._views)

    @classmethod
    def _from_array(cls: Any, array: np.ndarray, axes: str | None = None) -> Any:
        axes = axes or "HWC"[: array.ndim]
        real = axes.replace("1", "")
        pixels = array.squeeze(tuple(at for at, axis in enumerate(axes) if axis == "1"))
        leaf = cls(pixels.transpose([real.index(axis) for axis in "HWC"[: len(real)]]))
        leaf._unmarked = ()
        return leaf._step(
            forms.Reform(axes, array.dtype),
            _floating=array.dtype.kind == "f",
            _rearranged=axes not in ("HW", "HWC"),
            _from_skimage=True,
        )

    def __array__(self: Any, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self._from_skimage:
            return np.array(self._computed(AS_ARRAY), dtype=dtype, copy=copy or None)
        return super().__array__(dtype)  # type: ignore[misc]

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """For `PIL.Image.fromarray`, which calls `tobytes` when it is given strides."""
        if not self._from_skimage:
            raise AttributeError("__array_interface__")
        pixels = self._computed(AS_ARRAY)
        return {**pixels.__array_interface__, "strides": pixels.strides}

    @property
    def dtype(self) -> np.dtype:
        return self._form().dtype

    @property
    def ndim(self) -> int:
        return len(self._form().axes)

    @property
    def size(self: Any) -> int:
        return int(np.prod(self.shape))

    @property
    def T(self) -> Any:
        return self.transpose()

    def __len__(self: Any) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(self._computed("Iteration"))

    def __getitem__(self, key: Any) -> Any:
        entries = key if isinstance(key, tuple) else (key,)
        entries = tuple(int(e) if isinstance(e, np.integer) else e for e in entries)
        if not self._can_index(entries):
            return self._computed("Indexing by anything but slices and channels")[_arrays(key)]
        known = {
            "_rearranged": self._rearranged or any(entry is None for entry in entries),
            # A choice of channels changes the values that a mask would be made of.
            "_revalued": self._revalued or self._may_pick_channels(entries),
        }
        if any(isinstance(entry, list) for entry in entries):
            return self._step(forms.Index(entries), **known)
        return self._viewed(forms.Index(entries), itemgetter(entries), **known)

    def _may_pick_channels(self, entries: tuple[Any, ...]) -> bool:
        spatial = len(entries) <= 2 and all(isinstance(entry, slice) for entry in entries)
        return self._rearranged or not spatial

    def _can_index(self, entries: tuple[Any, ...]) -> bool:
        picks = [e for e in entries if not (e is None or e is Ellipsis or isinstance(e, slice))]
        if not picks:
            return True
        pick = picks[0]
        listed = isinstance(pick, list) and all(type(entry) is int for entry in pick)
        if len(picks) > 1 or not (listed or type(pick) is int):
            return False
        if not self._rearranged and len(entries) == 3 and _are_slices(entries[:2]):
            return True
        spelled = forms.spelled_out(entries, self._form().axes)
        axis = next(axis for axis, entry in spelled if entry is pick)
        return axis == "C" or (axis == "1" and pick == 0)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._computed("Assignment to pixels")[_arrays(key)] = _arrays(value)

    def astype(self, dtype: Any, *arguments: Any, **options: Any) -> Any:
        wanted = np.dtype(dtype)
        floating = wanted.kind == "f"
        if not (floating or wanted in (np.uint8, np.uint16, np.int16, np.int32, np.int64)):
            return self._computed(f"astype({wanted})").astype(dtype, *arguments, **options)
        truncates = self._floating and not floating
        return self._step(
            forms.AsType(wanted), _floating=floating, _revalued=self._revalued or truncates
        )

    def transpose(self, *axes: Any) -> Any:
        order = axes[0] if len(axes) == 1 and not isinstance(axes[0], int) else axes
        order = () if order is None else tuple(order)
        if len(order) == 2 and self.ndim != 2:  # torch's meaning; NumPy would refuse it.
            return self.swapaxes(*order)
        view = methodcaller("transpose", *order)
        return self._viewed(forms.Transpose(order), view, _rearranged=True)

    def swapaxes(self, axis1: int, axis2: int) -> Any:
        order = list(range(self.ndim))
        order[axis1], order[axis2] = order[axis2], order[axis1]
        return self.transpose(order)

    def copy(self, order: str = "C") -> Any:
        return self._copy()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "shape" or not hasattr(np.ndarray, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._computed(f".{name}"), name)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        in_place = list(options) == ["out"] and options["out"][0] is self is inputs[0]
        is_shared = self._family is not None and self._family.is_shared()
        if method == "__call__" and (not options or (in_place and not is_shared)):
            result = self._linear(ufunc, inputs, in_place)
            if result is not None and not in_place:
                return result
            if result is not None:
                self.__dict__ = result.__dict__
                return self
        use = f"numpy.{ufunc.__name__}"
        result = getattr(ufunc, method)(*_arrays(inputs, use), **_arrays(options, use))
        return self if in_place else result

    def _linear(self, ufunc: np.ufunc, inputs: tuple[Any, ...], in_place: bool) -> Any:
        """The recorded result of a ufunc that only scales and shifts values, or None."""
        if ufunc is np.negative:
            ufunc, inputs = np.multiply, (self, -1)
        if ufunc not in (np.add, np.subtract, np.multiply, np.true_divide):
            return None
        first = inputs[0] is self
        operand = inputs[first]
        if isinstance(operand, ArrayLike):
            return None
        values = as_array(operand)
        constants = values.size <= _MOST_CONSTANTS and values.size == max(values.shape, default=1)
        if not constants or values.dtype.kind not in "buif":
            return None
        floating = self._floating or values.dtype.kind == "f" or ufunc is np.true_divide
        if not (floating or self.dtype.kind == "f"):
            return None  # Integers wrap around.
        if ufunc is np.true_divide and not (first and values.all()):
            return None
        numbers = values.astype(np.float64)
        scale, offset = {
            np.add: lambda: (1, numbers),
            np.subtract: lambda: (1, -numbers) if first else (-1, numbers),
            np.multiply: lambda: (numbers, 0),
            np.true_divide: lambda: (1 / numbers, 0),
        }[ufunc]()
        step = forms.Arithmetic(
            scale, offset, operand if np.isscalar(operand) else values.copy(), in_place
        )
        return self._step(step, _floating=True, _revalued=True)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        recorded = _FUNCTIONS.get(function) if args and args[0] is self else None
        result = None if recorded is None else recorded(*args, **kwargs)
        if result is None:
            use = f"numpy.{function.__name__}"
            return function(*_arrays(args, use), **_arrays(kwargs, use))
        return result


def _are_slices(entries: tuple[Any, ...]) -> bool:
    return all(isinstance(entry, slice) for entry in entries)


def _arrays(values: Any, use: str = "Indexing with an image") -> Any:
    return nest.replace(values, ArrayLike, lambda image: image._computed(use))


def _flip(image: Any, axis: Any = None) -> Any:
    if not isinstance(axis, int):
        return None
    return image[(_ALL,) * axis + (_REVERSED,) if axis >= 0 else (..., _REVERSED) + (_ALL,) * ~axis]


def _rot90(image: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    if tuple(axes) != (0, 1):
        return None
    turned = (
        image._viewed(forms.Transpose(moved=(1, 0)), methodcaller("swapaxes", 0, 1))
        if k % 2
        else image
    )
    rows, columns = (_REVERSED if k % 4 in turns else _ALL for turns in ((1, 2), (2, 3)))
    return turned[rows, columns]


def _moveaxis(image: Any, source: Any, destination: Any) -> Any:
    step = forms.Transpose(moved=(source, destination))
    return image._viewed(step, lambda a: np.moveaxis(a, source, destination), _rearranged=True)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.copy: lambda image, *_, **__: image.copy(),
    np.expand_dims: lambda image, axis: image.unsqueeze(axis) if isinstance(axis, int) else None,
    np.flip: _flip,
    np.fliplr: lambda image: image[:, ::-1],
    np.flipud: lambda image: image[::-1],
    np.moveaxis: _moveaxis,
    np.ndim: lambda image: image.ndim,
    np.rot90: _rot90,
    np.shape: lambda image: image.shape,
    np.swapaxes: ArrayLike.swapaxes,
    np.transpose: lambda image, axes=None: image.transpose(axes),
}
