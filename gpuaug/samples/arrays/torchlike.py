"""What is left of `torch.from_numpy(image).permute(2, 0, 1).float()` once the call is deleted."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import torch

from gpuaug._errors import Misuse


class TorchLike:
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
