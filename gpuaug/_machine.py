"""What this process may use of the machine."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import re
from functools import cache
from pathlib import Path

import torch

# By controller. cgroup v2 has one tree, with no name.
_QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def usable_cores() -> int:
    """The cores that affinity and the container's quota leave to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.ceil(min(cores or 1, _cpu_quota(Path("/")))))


def _cpu_quota(root: Path) -> float:
    """The least quota of this process's cgroup and of those above it, in cores."""
    try:
        listing = (root / "proc/self/cgroup").read_text()
    except OSError:
        listing = ""
    places = {
        controller: Path(path).parts[1:]
        for controllers, path in re.findall(r"^\d+:(.*?):(.*)", listing, re.MULTILINE)
        for controller in controllers.split(",")
    }
    quotas = [math.inf]
    for controller, files in _QUOTA_FILES.items():
        mount, parts = root / "sys/fs/cgroup" / controller, places.get(controller, ())
        # A container may have only its own branch mounted, yet be told the whole path.
        while parts and not os.path.isdir(mount.joinpath(*parts)):
            parts = parts[1:]
        for depth in range(len(parts) + 1):
            with contextlib.suppress(OSError, ValueError):  # No controller, or a quota of "max".
                texts = (mount.joinpath(*parts[:depth], name).read_text() for name in files)
                quota, period = map(int, " ".join(texts).split())
                quotas.append(quota / period)
    return min(quota for quota in quotas if quota > 0)


def ranks_on_this_machine() -> int:
    """How many training processes share this machine, by the launcher's own count."""
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"):
        if (count := os.environ.get(name, "")).isdigit():
            return max(1, int(count))
    return 1


def cores_of_this_rank() -> int:
    return max(1, usable_cores() // ranks_on_this_machine())


def home() -> Path:
    """The folder for the compiled kernels, the default disk cache and the self-check's verdicts."""
    if chosen := os.environ.get("GPUAUG_HOME"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpuaug")


def keep_torch_on_this_thread() -> None:
    """Stop torch's CPU operations from fanning out, on a thread that is one of a pool already.

    `torch.set_num_threads` would also change the default of the user's threads, so this sets
    OpenMP's count, which belongs to the calling thread alone.
    """
    torch.get_num_threads()  # torch sets a thread's count at its first use, which would undo ours.
    with contextlib.suppress(OSError, AttributeError):  # A build of torch with no OpenMP.
        _torch_library().omp_set_num_threads(1)


@cache  # Each handle is a reference cycle, and each pass has new threads.
def _torch_library() -> ctypes.CDLL:
    return ctypes.CDLL(torch._C.__file__)
