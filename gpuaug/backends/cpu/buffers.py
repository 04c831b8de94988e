"""Reuses the memory of batches that the user has let go of.

Fresh memory costs a page fault for every 4 KB, which is more than filling it does.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from collections import deque

import numpy as np
import torch

_WORTH_REUSING = 1 << 20
_ALIGNMENT = 64


class BufferPool:
    def __init__(self) -> None:
        # No lock: blocks come back from finalizers, which can run in the middle of `tensor`.
        self._free: deque[np.ndarray] = deque(maxlen=6)

    def tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _WORTH_REUSING:
            return torch.empty(shape, dtype=dtype, device="cpu")
        block = self._block(size + _ALIGNMENT)
        start = -block.ctypes.data % _ALIGNMENT
        lent = block[start : start + size]
        # torch holds `lent` for as long as the tensor's storage, or any view of it, lives.
        weakref.finalize(lent, _give_back, weakref.ref(self._free), block).atexit = False
        return torch.from_numpy(lent).view(dtype).view(shape)

    def _block(self, size: int) -> np.ndarray:
        with contextlib.suppress(IndexError):  # Another thread took the last one.
            for _ in range(len(self._free)):
                block = self._free.pop()
                if len(block) == size:
                    return block
                self._free.appendleft(block)
        return np.empty(size, np.uint8)


def _give_back(pool: weakref.ref[deque[np.ndarray]], block: np.ndarray) -> None:
    if (free := pool()) is not None:
        free.append(block)
