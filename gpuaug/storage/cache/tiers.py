"""The memory that cached pixels lie in, and who may take how much of it."""

from __future__ import annotations

import collections
import os
import threading

import numpy as np
import torch

from gpuaug._errors import warn_once
from gpuaug.device.streams import DeviceStream
from gpuaug.device.uploads import upload_all
from gpuaug.storage.cache.memory import spare_memory
from gpuaug.storage.cache.settings import format_size

HOST = torch.device("cpu")
# torch has few operations for the wider unsigned types, and float64 would waste the card.
_DEVICE_DTYPES = frozenset(map(np.dtype, ("u1", "i1", "i2", "i4", "i8", "f2", "f4")))


class Account:
    """The bytes that all of this process's caches hold on one device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.lock = threading.Lock()
        self.used = 0
        self._default_budget: int | None = None
        # Entries die in the garbage collector, perhaps while this thread holds the lock.
        self.freed: collections.deque[int] = collections.deque()

    def default_room(self) -> int:
        """What is left of the default budget. Call it with the lock held."""
        self.settle()
        if self._default_budget is None:
            self._default_budget = self._measure_default()
        return self._default_budget - self.used

    def settle(self) -> None:
        while self.freed:
            self.used -= self.freed.popleft()
            if not self.used:
                self._default_budget = None

    def _measure_default(self) -> int:
        if self.device.type == "cuda":
            # The first batches are cached before the model has taken its share.
            free, total = torch.cuda.mem_get_info(self.device)
            return min(total // 4, (free + self.used) // 2)
        return (spare_memory() + self.used) // 2


_accounts: dict[torch.device, Account] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_accounts.clear)


class Tier:
    """One loader's allowance on one device. With no `budget`, it draws on the process's."""

    def __init__(self, device: torch.device, budget: int | None) -> None:
        self.device = device
        self.account = _accounts.setdefault(device, Account(device))
        self.used = 0
        self._budget = budget
        self._stream = DeviceStream(device)
        if device == HOST and budget is not None and budget > (spare := spare_memory()):
            warn_once(
                f"The RAM cache may take {format_size(budget)}, but only {format_size(spare)} is "
                "free for this process. Lower the budget, or the system may end the run.",
                key="RAM budget",
            )

    def takes(self, dtype: np.dtype) -> bool:
        return self.device == HOST or dtype in _DEVICE_DTYPES

    def has_room(self, size: int) -> bool:
        with self.account.lock:
            return size <= self._room()

    def _room(self) -> int:
        self.account.settle()
        return self.account.default_room() if self._budget is None else self._budget - self.used

    def reserve(self, size: int) -> bool:
        """Charge for new pixels, if they fit. Their entry repays the account when it dies."""
        with self.account.lock:
            if size > self._room():
                return False
            self.used += size
            self.account.used += size
        return True

    def share(self, size: int) -> bool:
        """Count pixels that another loader has already been charged for, if they fit."""
        with self.account.lock:
            if self._budget is not None and size > self._room():
                return False
            self.used += size
        return True

    def give_up(self, size: int) -> None:
        """Undo a reservation that memory could not meet, and admit no more."""
        with self.account.lock:
            self.used -= size
            self.account.used -= size
            self._budget = 0

    def place(self, pixels: np.ndarray) -> np.ndarray | torch.Tensor:
        """The pixels, contiguous, on this device, and keeping no other memory alive."""
        if self.device == HOST:
            return pixels if _owns_its_memory(pixels) else pixels.copy()
        with self._stream.working():
            return upload_all([pixels], self.device)[0]

    def hand_back(self) -> None:
        self.used = 0
        self._stream.close()


def _owns_its_memory(pixels: np.ndarray) -> bool:
    owner = pixels if pixels.base is None else pixels.base
    return (
        isinstance(owner, np.ndarray)
        and owner.flags.owndata
        and owner.nbytes == pixels.nbytes
        and pixels.flags.c_contiguous
    )
