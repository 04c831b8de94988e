"""Lets a leaf stand where NumPy code expects an array.

What can be recorded is. Anything else computes the pixels on the CPU and goes on with an array.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin

from gpuaug.plan.draws import is_in_scope
from gpuaug.plan.steps.ranges import STATISTICS
from gpuaug.samples import nest
from gpuaug.samples.arrays import eager, forms, formulas, functions
from gpuaug.samples.arrays.family import Family, Pending, View
from gpuaug.samples.arrays.statistics import Statistic, standardized, statistic
from gpuaug.samples.arrays.torchlike import Size, TorchLike
from gpuaug.samples.calls import AS_ARRAY, say_computed, use_here
from gpuaug.samples.sources import as_array
from gpuaug.samples.tracks import History, Recorder, outline

_MOST_CONSTANTS = 16


class ArrayLike(NDArrayOperatorsMixin, TorchLike):
    # What is known with no file at hand, so that recording need not wait for storage.
    _floating = False
    _rearranged = False
    _revalued = False
    _is_inexact = False
    """Whether a step that is not linear changed its values, so that no mask can retrace them."""

    _stands_in = False
    """Whether it stands for what another library would have returned."""
    _keeps_formulas = False
    """Whether NumPy code that cannot be recorded gives a leaf all the same, and no plain array."""
    _dialect: Any = None
    """A class that wraps the leaf in Pillow's methods, until it is used as an array."""

    _family: Any = None
    _views: tuple[View, ...] = ()

    __hash__ = object.__hash__

    def _recorded(self: Any) -> Any:
        leaf = super()._copy()  # type: ignore[misc]
        if self._family is not None:
            leaf._family, leaf._views = None, ()
        return leaf

    def _copy(self: Any) -> Any:
        """This leaf as it stands now, sharing nothing that could change."""
        leaf = self._recorded()
        return leaf if self._family is None else self._family.current(leaf, self._views)

    def __getstate__(self) -> dict[str, Any]:
        return self._copy().__dict__

    def _with_history(self, history: History | None) -> Any:
        leaf = super()._with_history(history)  # type: ignore[misc]
        if self._stands_in:
            leaf._rearranged = True  # A transform may make a tensor of it.
        return leaf

    def _step(self: Any, step: Recorder, **known: Any) -> Any:
        """As `_then`, for a step of NumPy's or a stand-in's, which says what is `known` after."""
        base = self._as_array()
        leaf = base._then(step)
        leaf.__dict__.update({"_rearranged": base._rearranged, "_dialect": None, **known})
        return leaf

    def _as_array(self) -> Any:
        """This leaf, such that `forms.form_of` gives the array that it stands for."""
        return self

    def _viewed(self, step: Recorder, view: View, **known: bool) -> Any:
        """As `_step`, for what NumPy answers with a view."""
        family, leaf = self._own_family(), self._step(step, **known)
        leaf._family, leaf._views = family, (*self._views, view)
        family.members[id(leaf)] = leaf
        return leaf

    def _own_family(self) -> Family:
        if type(self._family) is not Family:
            base = self._copy()
            self.__dict__ = {**base.__dict__, "_family": Family(base), "_views": ()}
            self._family.members[id(self)] = self
        return self._family

    def _is_shared(self) -> bool:
        return self._family is not None and self._family.is_shared()

    def _is_same(self: Any, other: Any) -> bool:
        """Whether the two are sure to have the same pixels."""
        one, other = self._copy(), other._copy()
        is_same = one._history is other._history and one._source is other._source
        return is_same and one._likeness() == other._likeness() and one._reading == other._reading

    def _form(self) -> Any:
        return forms.form_of(outline(self._as_array()))

    def _computed(self, use: str) -> np.ndarray:
        """The pixels. Writing to them changes this leaf and those that share its memory."""
        say_computed(use)
        return self._own_family().pixels(self._views)

    def _lent(self, use: str) -> np.ndarray:
        """The same, for another library."""
        return self._computed(use)

    def _like(self: Any, result: Any) -> Any:
        """The `result` of NumPy code on this leaf's pixels, as a leaf where those are kept."""
        if not (self._keeps_formulas and isinstance(result, np.ndarray)):
            return result
        axes, shape = self._form().axes, self.shape
        if self._kind == "image" and axes[:2] == "HW" and result.shape == (*shape[:2], 3):
            return self._holding(result, "HWC")  # Such as grey that was stacked.
        return self._holding(result, axes) if result.shape == shape else result

    def _must_be_real(self) -> bool:
        return not self._keeps_formulas and eager.must_be_real()

    def __array__(self: Any, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self._stands_in:
            return np.array(self._computed(AS_ARRAY), dtype=dtype, copy=copy or None)
        if is_in_scope():
            say_computed(AS_ARRAY)
        return np.asarray(self._copy()._array(), dtype)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """For `PIL.Image.fromarray`, which calls `tobytes` when it is given strides."""
        if not self._stands_in:
            raise AttributeError("__array_interface__")
        pixels = self._computed(AS_ARRAY)
        return {**pixels.__array_interface__, "strides": pixels.strides}

    def __dlpack__(self, **options: Any) -> Any:
        """For `torch.as_tensor`, which would otherwise take the pixels one by one."""
        return np.array(self).__dlpack__(**options)

    __dlpack_device__ = np.empty(0).__dlpack_device__

    @property
    def shape(self: Any) -> tuple[int, ...]:
        """That of `np.asarray(leaf)`. It reads the file's header, and so waits for storage."""
        leaf = self._recorded() if type(self._family) is Pending else self
        return leaf._shape(outline(leaf))

    @property
    def dtype(self) -> np.dtype:
        base, formula = self._as_formula()
        return formula(np.empty(0, base._form().dtype)).dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self: Any) -> Any:
        """NumPy's count, which can be called as torch's method; or Pillow's (width, height)."""
        return (self._dialect and self._dialect(self).size) or Size(self.shape)

    @property
    def T(self) -> Any:
        return self.transpose()

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        if self._rearranged and self._form().axes[0] in ("1C" if self._keeps_formulas else "1"):
            return (self[at] for at in range(len(self)))
        return iter(self._computed("Iteration"))

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *_: Any) -> None:
        """A leaf holds no file open."""

    def __getitem__(self, key: Any) -> Any:
        entries = key if isinstance(key, tuple) else (key,)
        entries = tuple(map(_plain, entries))
        if not self._can_index(entries):
            return self._computed("Indexing by anything but slices and channels")[_arrays(key)]
        is_spatial = len(entries) <= 2 and _are_slices(entries) and not self._rearranged
        known = {
            "_rearranged": self._rearranged or any(entry is None for entry in entries),
            # A choice of channels changes the values that a mask would be made of.
            "_revalued": self._revalued or not is_spatial,
        }
        if any(isinstance(entry, list) for entry in entries):
            return self._step(forms.Index(entries), **known)
        return self._viewed(forms.Index(entries), itemgetter(entries), **known)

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
        use = "Assignment to pixels"
        is_pointwise = isinstance(key, ArrayLike) and np.isscalar(value) and not self._is_shared()
        if leaf := is_pointwise and self._pointwise(use, formulas.assigned, self, key, value):
            self.__dict__ = leaf.__dict__
        else:
            self._computed(use)[_arrays(key)] = _arrays(value)

    def _pointwise(self, use: str, function: Callable[..., Any], *operands: Any) -> Any:
        """`function` of constants and of leaves made from this one, as a formula; or None."""
        base, _ = self._as_formula()
        terms = []
        for operand in operands if self._keeps_formulas else ():
            if isinstance(operand, ArrayLike):
                other, operand = operand._as_formula()
                if not base._is_same(other):
                    return None
            elif not (operand is None or np.isscalar(operand) or isinstance(operand, np.dtype)):
                return None
            terms.append(operand)
        if not terms:
            return None
        first_use = self._family.use if type(self._family) is Pending else use_here(use)
        base._family = Pending(formulas.Formula.of(function, *terms), first_use)
        base._dialect = None
        return base

    def _as_formula(self) -> tuple[Any, formulas.Formula]:
        if type(self._family) is Pending:
            return self._recorded(), self._family.formula
        return self._copy(), formulas.Formula()

    def _is_made_float(self) -> bool:
        """Whether the code that ran on it gave floats."""
        return self.dtype.kind == "f" if type(self._family) is Pending else self._floating

    def astype(self, dtype: Any, *arguments: Any, **options: Any) -> Any:
        wanted, use = np.dtype(dtype), f"astype({np.dtype(dtype)})"
        if type(self._family) is not Pending and (leaf := self._cast(wanted)):
            return leaf
        leaf = self._pointwise(use, formulas.converted, self, wanted)
        return leaf or self._computed(use).astype(dtype, *arguments, **options)

    def _cast(self, dtype: np.dtype) -> Any:
        floating = dtype.kind == "f"
        if not (floating or dtype in (np.uint8, np.uint16, np.int16, np.int32, np.int64)):
            return None
        truncates = not floating and (self._floating or (self._stands_in and self._rearranged))
        step = forms.astype.step(dtype=dtype)
        return self._step(step, _floating=floating, _revalued=self._revalued or truncates)

    def transpose(self, *axes: Any, **method: Any) -> Any:
        if self._dialect and (method or (len(axes) == 1 and isinstance(axes[0], int))):
            return self._dialect(self).transpose(*axes, **method)
        order = axes[0] if len(axes) == 1 and not isinstance(axes[0], int) else axes
        order = () if order is None else tuple(order)
        if len(order) == 2 and self.ndim != 2:  # torch's meaning; NumPy would refuse it.
            return self.swapaxes(*order)
        view = methodcaller("transpose", *order)
        return self._viewed(forms.transpose.step(order=order), view, _rearranged=True)

    def swapaxes(self, axis1: int, axis2: int) -> Any:
        order = list(range(self.ndim))
        order[axis1], order[axis2] = order[axis2], order[axis1]
        return self.transpose(order)

    def squeeze(self, axis: Any = None, *, dim: Any = None) -> Any:
        """Without its channel axis, if that has length 1, and without added axes."""
        form, axis = self._form(), axis if dim is None else dim
        if self._must_be_real():
            return self._computed(".squeeze").squeeze(axis)
        chosen = range(len(form.axes)) if axis is None else np.ravel(axis) % len(form.axes)
        leaf = self[...]
        for at in sorted(chosen, reverse=True):
            if form.axes[at] == "1" or (form.axes[at] == "C" and form.channels == 1):
                leaf = leaf[(slice(None),) * at + (0,)]
        return leaf

    def copy(self, order: str = "C") -> Any:
        return self._dialect(self).copy() if self._dialect else self._copy()

    def clip(self, *bounds: Any, **options: Any) -> Any:
        return np.clip(self, *bounds, **options)

    def __getattr__(self, name: str) -> Any:
        if self._dialect and self._dialect.has(name):
            return getattr(self._dialect(self), name)
        # Whoever calls `resize` means Pillow's, and NumPy's would return None.
        if not (name.startswith("_") or name in ("shape", "resize")):
            if name in STATISTICS:
                return partial(statistic, name, self)
            if callable(getattr(torch.Tensor, name, None)) and self._is_tensor():
                return self._tensor_method(name)
            if hasattr(np.ndarray, name):
                return getattr(self._computed(f".{name}"), name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        in_place = list(options) == ["out"] and options["out"][0] is self is inputs[0]
        use, is_plain = f"numpy.{ufunc.__name__}", method == "__call__" and not ufunc.signature
        if is_plain and ufunc.nout == 1 and (not options or (in_place and not self._is_shared())):
            result = type(self._family) is not Pending and self._arithmetic(ufunc, inputs, in_place)
            if result := result or self._pointwise(use, ufunc, *inputs):
                self.__dict__ = result.__dict__ if in_place else self.__dict__
                return self if in_place else result
        result = getattr(ufunc, method)(*_arrays(inputs, use), **_arrays(options, use))
        return self if in_place else self._like(result)

    def _arithmetic(self, ufunc: np.ufunc, inputs: tuple[Any, ...], in_place: bool) -> Any:
        """The recorded result of a ufunc that scales, shifts or bounds values, or None."""
        if ufunc is np.negative:
            ufunc, inputs = np.multiply, (self, -1)
        first = inputs[0] is self
        operand = inputs[-first]
        if ufunc in (np.maximum, np.minimum):
            return functions.clip(self, **{"min" if ufunc is np.maximum else "max": operand})
        if ufunc not in forms.LINEAR or isinstance(operand, ArrayLike):
            return None
        if first and isinstance(operand, Statistic) and (own := standardized(self, ufunc, operand)):
            return own
        operand = operand.value() if isinstance(operand, Statistic) else operand
        values = as_array(operand)
        constants = values.size <= _MOST_CONSTANTS and values.size == max(values.shape, default=1)
        if not constants or values.dtype.kind not in "buif":
            return None
        floating = self._floating or values.dtype.kind == "f" or ufunc is np.true_divide
        if not (floating or self.dtype.kind == "f"):
            return None  # Integers wrap around.
        if ufunc is np.true_divide and not (first and values.all()):
            return None
        scale, offset = forms.LINEAR[ufunc](values.astype(np.float64), first)
        # A Python number has no say in the result's type.
        kind = None if in_place or type(operand) in (int, float) else values.dtype
        step = forms.arithmetic.step(scale, offset, shape=values.shape, kind=kind)
        return self._step(step, _floating=True, _revalued=True)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        is_ours = function is np.where or (args and args[0] is self)
        recorded = functions.FUNCTIONS.get(function) if is_ours else None
        result = None if recorded is None else recorded(*args, **kwargs)
        if result is None:
            use = f"numpy.{function.__name__}"
            return self._like(function(*_arrays(args, use), **_arrays(kwargs, use)))
        return result


def _plain(entry: Any) -> Any:
    """An index, or a few such as `torch.randperm(3)` gives, as Python's own numbers."""
    is_few = isinstance(entry, np.ndarray | torch.Tensor) and entry.ndim < 2
    is_few = is_few and entry.shape <= (_MOST_CONSTANTS,)
    return entry.tolist() if is_few or isinstance(entry, np.integer) else entry


def _are_slices(entries: tuple[Any, ...]) -> bool:
    return all(isinstance(entry, slice) for entry in entries)


def _arrays(values: Any, use: str = "Indexing with an image") -> Any:
    return nest.replace(values, ArrayLike, lambda leaf: leaf._computed(use))
