"""The memory that cached pixels lie in, and who may take how much of it."""

from __future__ import annotations

import collections
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from gpuaug._errors import warn_once
from gpuaug._machine import ranks_on_this_machine
from gpuaug.device import DeviceStream, upload_all
from gpuaug.storage.cache.settings import format_size

HOST = torch.device("cpu")
# torch has few operations for the wider unsigned types, and float64 would waste the card.
DEVICE_DTYPES = frozenset(map(np.dtype, ("u1", "i1", "i2", "i4", "i8", "f2", "f4")))
_WHERE_UNKNOWN = 4 << 30
# By mount, for cgroup v2 and v1: the names of the limit, the use and its reclaimable part.
_CGROUPS = {
    "": ("memory.max", "memory.current", "(?:in)?active_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"),
}


class Account:
    """The bytes that all of this process's caches hold on one device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.lock = threading.Lock()
        self.used = 0
        self._default_budget: int | None = None
        # Entries die in the garbage collector, perhaps while this thread holds the lock.
        self.freed: collections.deque[int] = collections.deque()

    def room(self) -> int:
        """What is left of the default budget. Call it with the lock held."""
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

    def has_room(self, size: int) -> bool:
        with self.account.lock:
            return size <= self._room()

    def _room(self) -> int:
        self.account.settle()
        return self.account.room() if self._budget is None else self._budget - self.used

    def reserve(self, size: int, is_shared: bool = False) -> bool:
        """Charge for pixels, if they fit. The account has paid for another loader's already."""
        with self.account.lock:
            if size > self._room() and not (is_shared and self._budget is None):
                return False
            self.used += size
            self.account.used += 0 if is_shared else size
        return True

    def give_up(self, size: int) -> None:
        """Undo a reservation that memory could not meet, and admit no more."""
        with self.account.lock:
            self.used -= size
            self.account.used -= size
            self._budget = 0

    def place(self, pixels: np.ndarray) -> np.ndarray | torch.Tensor:
        """The pixels, contiguous, on this device, and keeping no other memory alive."""
        if self.device != HOST:
            with self._stream.working():
                return upload_all([pixels], self.device)[0]
        owner = pixels if pixels.base is None else pixels.base
        is_owned = isinstance(owner, np.ndarray) and owner.flags.owndata
        is_whole = is_owned and owner.nbytes == pixels.nbytes and pixels.flags.c_contiguous
        return pixels if is_whole else pixels.copy()

    def close(self) -> None:
        self.used = 0
        self._stream.close()


def spare_memory(root: Path = Path("/")) -> int:
    """This rank's share of the bytes that the machine, the container and `ulimit` leave."""
    shared = min([_available(root), *_left_in_cgroups(root)])
    return max(0, int(min([shared / ranks_on_this_machine(), *_left_by_ulimit(root)])))


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _sum_of(names: str, path: Path) -> int:
    return sum(map(int, re.findall(rf"^(?:{names}):?\s+(\d+)", _text(path), re.MULTILINE)))


def _available(root: Path) -> float:
    if kilobytes := _sum_of("MemAvailable", root / "proc/meminfo"):
        return kilobytes * 1024
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2
    except (AttributeError, ValueError, OSError):
        return _WHERE_UNKNOWN


def _left_in_cgroups(root: Path) -> Iterator[int]:
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        limit_name, use_name, reclaimable = _CGROUPS[controller]
        # Any ancestor may set the limit, and a container sees its own group as the root.
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controller / level
            if (limit := _text(folder / limit_name).strip()).isdigit():
                used = int(_text(folder / use_name) or 0)
                yield int(limit) - max(0, used - _sum_of(reclaimable, folder / "memory.stat"))


def _left_by_ulimit(root: Path) -> Iterator[int]:
    try:
        import resource
    except ImportError:
        return
    for kind, use in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield limit - _sum_of(use, root / "proc/self/status") * 1024
