"""What is left of `torch.from_numpy(image).permute(2, 0, 1).float()` with no `from_numpy`."""

from __future__ import annotations

import math
import operator
from functools import partial
from typing import Any

import numpy as np
import torch

from gpuaug._errors import Misuse
from gpuaug.plan.ops import Present
from gpuaug.samples import nest
from gpuaug.samples.arrays import forms, functions
from gpuaug.samples.arrays.eager import goes_to_torch
from gpuaug.samples.tracks import outline


class Size(int):
    """NumPy's `size`, which as torch's method gives the shape."""

    _shape: torch.Size

    def __new__(cls, shape: tuple[int, ...]) -> Size:
        size = super().__new__(cls, math.prod(shape))
        size._shape = torch.Size(shape)
        return size

    def __call__(self, dim: int | None = None) -> Any:
        return self._shape if dim is None else self._shape[dim]

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    dtype = torch.float32 if dtype is torch.bfloat16 else dtype
    return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype


_RECORDED = ("clamp", "clip", "clone", "flip", "permute", "squeeze", "unsqueeze")
_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "div": "truediv"}


class TorchLike:
    def _is_tensor(self) -> bool:
        """Whether a step made a tensor of it, whose methods mean other things than an array's."""
        kinds = [op.kind for _, op in outline(self).ops if type(op) is Present]
        return kinds[-1:] == ["tensor"]

    @property
    def __torch_function__(self: Any) -> Any:
        """A plain image's axes would be a guess, and `torch.Tensor(x)` refuses all that has one."""
        if goes_to_torch() or not (self._stands_in or self._rearranged or self._kind != "image"):
            raise AttributeError("__torch_function__")
        return self._torch_function

    @classmethod
    def _torch_function(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name in _RECORDED and args and isinstance(args[0], cls):
            return getattr(args[0], name)(*args[1:], **kwargs)
        if name in _ARITHMETIC and function is getattr(torch.Tensor, name):
            return NotImplemented  # So that Python asks the leaf, which records.
        return _on_tensors(function, f"torch.{name}", *args, **kwargs)

    def _tensor_method(self, name: str) -> Any:
        return partial(_on_tensors, getattr(torch.Tensor, name), f".{name}", self)

    def numpy(self: Any) -> Any:
        return self._step(forms.present.step(kind="array"))

    def permute(self: Any, *dims: Any) -> Any:
        return self.transpose(*dims)

    def contiguous(self: Any) -> Any:
        return self.copy()

    clone = cpu = detach = contiguous

    def dim(self: Any) -> Any:
        return self.ndim

    def flip(self: Any, *axes: Any, dims: Any = None) -> Any:
        return functions.flip(self, axes or dims).copy()

    def unsqueeze(self: Any, dim: Any) -> Any:
        before, after = (slice(None),) * dim, (slice(None),) * ~dim
        return self[(*before, None)] if dim >= 0 else self[(..., None, *after)]

    def clamp(self: Any, *bounds: Any, **options: Any) -> Any:
        return self.clip(*bounds, **options)

    def to(self: Any, dtype: Any) -> Any:
        dtype = getattr(dtype, "dtype", dtype)  # As torch.FloatTensor and its kin have.
        if not isinstance(dtype, torch.dtype):
            raise Misuse(f"an image takes only a dtype here, not {dtype!r}. The loader moves it.")
        return self.astype(numpy_dtype(dtype))

    type = to


def _on_tensors(function: Any, use: str, /, *arguments: Any, **options: Any) -> Any:
    """torch's own `function` on computed pixels. A picture that it gives is a leaf again."""
    leaves: list[Any] = []

    def tensor(leaf: Any) -> torch.Tensor:
        leaves.append(leaf)
        pixels = leaf._computed(use)
        return torch.from_numpy(pixels.copy() if min(pixels.strides) < 0 else pixels)

    given, named = nest.replace((arguments, options), TorchLike, tensor)
    result = function(*given, **named)
    axes, channels = (leaf := leaves[0])._form()[:2]
    sides = dict(zip(axes, result.shape, strict=False)) if torch.is_tensor(result) else {}
    is_picture = sides and result.ndim == len(axes) and sides.get("1", 1) == 1
    if not is_picture or sides.get("C", channels) not in (channels, *[3] * (leaf._kind == "image")):
        return result
    return leaf._holding(result.numpy(), axes)._step(forms.present.step(kind="tensor"))


def _method(operation: Any) -> Any:
    return lambda image, other: operation(image, other)


def _conversion(dtype: torch.dtype) -> Any:
    return lambda leaf: leaf.to(dtype)


def _in_place(name: str) -> Any:
    def change(leaf: Any, *arguments: Any, **options: Any) -> Any:
        leaf.__dict__ = getattr(leaf, name)(*arguments, **options)._copy().__dict__
        return leaf

    return change


for _name, _operation in _ARITHMETIC.items():
    setattr(TorchLike, _name, _method(getattr(operator, _operation)))
    setattr(TorchLike, f"{_name}_", _method(getattr(operator, f"i{_operation}")))
for _name in ("long", "int", "short", "bool", "float", "double", "half", "byte"):
    setattr(TorchLike, _name, _conversion(getattr(torch, _name, torch.uint8)))
for _name in ("squeeze", "unsqueeze", "clamp"):
    setattr(TorchLike, f"{_name}_", _in_place(_name))
