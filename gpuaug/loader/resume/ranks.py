"""This process's place among the training processes, and its share of the machine."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from gpuaug._machine import ranks_on_this_machine, usable_cores

# Past this, the threads' own Python under the GIL costs more than another core gives.
_MOST_THREADS = 32


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank_and_count(samplers: Iterable[Any]) -> tuple[int, int]:
    """A sampler's own rank comes first, so that ranks which share a shard share its draws."""
    for sampler in samplers:
        if isinstance(sampler, DistributedSampler):
            return sampler.rank, sampler.num_replicas
    if _is_distributed():
        return dist.get_rank(), dist.get_world_size()
    rank, count = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(count)) if rank.isdigit() and count.isdigit() else (0, 1)


def thread_count() -> int:
    """How many threads this rank gives to decoding and augmenting."""
    if chosen := os.environ.get("GPUAUG_THREADS"):
        if not chosen.isdigit() or int(chosen) < 1:
            raise ValueError(f"GPUAUG_THREADS must be a whole number above 0, not {chosen!r}.")
        return int(chosen)
    neighbours = ranks_on_this_machine()
    if neighbours == 1 and _is_distributed() and "LOCAL_WORLD_SIZE" not in os.environ:
        # Lightning and torch.multiprocessing.spawn give no count. Take it to be a rank a card.
        neighbours = min(dist.get_world_size(), torch.cuda.device_count() or dist.get_world_size())
    return max(1, min(_MOST_THREADS, usable_cores() // neighbours))
