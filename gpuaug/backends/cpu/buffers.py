"""Reuses the memory of batches that the user has let go of.

Fresh memory costs a page fault for every 4 KB, which is more than filling it does.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import weakref
from collections import deque

import numpy as np
import torch

_WORTH_REUSING = 1 << 20
_WORTH_MAPPING = 8 << 20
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
        return _fresh_block(size)


def _fresh_block(size: int) -> np.ndarray:
    if size < _WORTH_MAPPING or not hasattr(mmap, "MADV_HUGEPAGE"):
        return np.empty(size, np.uint8)
    # malloc would keep a freed block for the thread that made it, and each pass has new threads.
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # A kernel with no huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def _give_back(pool: weakref.ref[deque[np.ndarray]], block: np.ndarray) -> None:
    if (free := pool()) is not None:
        free.append(block)
