"""How much more memory this process can safely take."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from gpuaug._machine import ranks_on_this_machine

_WHERE_UNKNOWN = 4 << 30
# For cgroup v2 and v1: the mount, then the names of the limit, the use and its reclaimable part.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", "inactive_file|active_file"),
    "memory": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file|total_active_file",
    ),
}


def spare_memory(root: Path = Path("/")) -> int:
    """This rank's share of the bytes that the machine, the container and `ulimit` leave."""
    shared = min([_available(root), *_left_in_cgroups(root)])
    return max(0, int(min(shared / ranks_on_this_machine(), _address_space_left(root))))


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
        mount, limit_name, use_name, reclaimable = _CGROUPS[controller]
        # Any ancestor may set the limit, and a container sees its own group as the root.
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / mount / level
            if (limit := _text(folder / limit_name).strip()).isdigit():
                used = int(_text(folder / use_name) or 0)
                yield int(limit) - max(0, used - _sum_of(reclaimable, folder / "memory.stat"))


def _address_space_left(root: Path) -> float:
    try:
        import resource
    except ImportError:
        return math.inf
    left = math.inf
    for kind, use in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            left = min(left, limit - _sum_of(use, root / "proc/self/status") * 1024)
    return left
