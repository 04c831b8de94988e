"""Copies from the host to a device, which on CUDA never make the host wait."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch

_ALIGNMENT = 16
TORCH_TYPES = {
    np.dtype(name): getattr(torch, name)
    for name in ("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
}


def staging(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A host tensor to copy from. torch reuses a pinned one only once its copy has run."""
    if device.type != "cuda":
        return torch.empty(shape, dtype=dtype, device="cpu")
    with torch.cuda.device(device):  # Pinning needs a context, which must not open on card 0.
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)


def to_device(staged: torch.Tensor, device: torch.device) -> torch.Tensor:
    # Only CUDA's allocator keeps the host's bytes alive for a copy that is still queued.
    return staged.to(device, non_blocking=device.type == "cuda")


def send(
    arrays: Sequence[np.ndarray], device: torch.device, dtypes: Sequence[np.dtype] | None = None
) -> tuple[torch.Tensor, list[int]]:
    """Upload arrays, as `dtypes`, in one copy. Returns the bytes, and where each array starts."""
    dtypes = dtypes or [array.dtype for array in arrays]
    sizes = (array.size * dtype.itemsize for array, dtype in zip(arrays, dtypes, strict=True))
    *starts, total = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
    host = staging([total or _ALIGNMENT], torch.uint8, device)
    memory = host.numpy()
    for array, dtype, start in zip(arrays, dtypes, starts, strict=True):
        np.copyto(np.ndarray(array.shape, dtype, memory, start), array, casting="unsafe")
    return to_device(host, device), starts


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
        .view(TORCH_TYPES[dtype])
        .view(array.shape)
        for array, dtype, start in zip(arrays, dtypes, starts, strict=True)
    ]


def upload(values: object, dtype: type, device: torch.device) -> torch.Tensor:
    """A tensor of a small table of numbers."""
    return upload_all([np.asarray(values, dtype)], device)[0]
