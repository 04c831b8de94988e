"""Copies from the host to a device that never make the host wait."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch

_ALIGNMENT = 16
_TORCH_TYPES = {
    np.dtype(name): getattr(torch, name)
    for name in ("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
}


def staging(size: int, device: torch.device) -> torch.Tensor:
    """Host bytes to copy from. torch reuses pinned ones only once their copy has run."""
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")


def send(
    arrays: Sequence[np.ndarray], device: torch.device, dtypes: Sequence[np.dtype] | None = None
) -> tuple[torch.Tensor, list[int]]:
    """Upload arrays, as `dtypes`, in one copy. Returns the bytes, and where each array starts."""
    dtypes = dtypes or [array.dtype for array in arrays]
    sizes = (array.size * dtype.itemsize for array, dtype in zip(arrays, dtypes, strict=True))
    *starts, total = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
    host = staging(total or _ALIGNMENT, device)
    memory = host.numpy()
    for array, dtype, start in zip(arrays, dtypes, starts, strict=True):
        np.copyto(np.ndarray(array.shape, dtype, memory, start), array, casting="unsafe")
    # Only CUDA's allocator keeps the host's bytes alive for a copy that is still queued.
    return host.to(device, non_blocking=device.type == "cuda"), starts


def upload_all(
    arrays: Sequence[np.ndarray], device: torch.device, dtypes: Sequence[np.dtype] | None = None
) -> list[torch.Tensor]:
    """Contiguous tensors of the arrays, as `dtypes`, after one copy."""
    if not arrays:
        return []
    dtypes = dtypes or [array.dtype for array in arrays]
    memory, starts = send(arrays, device, dtypes)
    return [
        memory[start : start + array.size * dtype.itemsize]
        .view(_TORCH_TYPES[dtype])
        .view(array.shape)
        for array, dtype, start in zip(arrays, dtypes, starts, strict=True)
    ]


def upload(values: object, dtype: type, device: torch.device) -> torch.Tensor:
    """A tensor of a small table of numbers."""
    return upload_all([np.asarray(values, dtype)], device)[0]
