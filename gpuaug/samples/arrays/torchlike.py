"""What is left of `torch.from_numpy(image).permute(2, 0, 1).float()` with no `from_numpy`."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np
import torch

from gpuaug._errors import Misuse
from gpuaug.samples.arrays import functions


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


class TorchLike:
    def permute(self: Any, *dims: Any) -> Any:
        return self.transpose(*dims)

    def contiguous(self: Any) -> Any:
        return self.copy()

    clone = numpy = contiguous

    def dim(self: Any) -> Any:
        return self.ndim

    def flip(self: Any, *dims: Any) -> Any:
        return functions.flip(self, dims).copy()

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


def _method(operation: Any) -> Any:
    return lambda image, other: operation(image, other)


def _conversion(dtype: torch.dtype) -> Any:
    return lambda leaf: leaf.to(dtype)


def _in_place(name: str) -> Any:
    def change(leaf: Any, *arguments: Any, **options: Any) -> Any:
        leaf.__dict__ = getattr(leaf, name)(*arguments, **options)._copy().__dict__
        return leaf

    return change


for _name, _operation in {"add": "add", "sub": "sub", "mul": "mul", "div": "truediv"}.items():
    setattr(TorchLike, _name, _method(getattr(operator, _operation)))
    setattr(TorchLike, f"{_name}_", _method(getattr(operator, f"i{_operation}")))
for _name in ("long", "int", "short", "bool", "float", "double", "half"):
    setattr(TorchLike, _name, _conversion(getattr(torch, _name)))
for _name in ("squeeze", "unsqueeze", "clamp"):
    setattr(TorchLike, f"{_name}_", _in_place(_name))
TorchLike.byte = _conversion(torch.uint8)  # type: ignore[attr-defined]
