"""Shards and seeds torch's DataPipes as torch's loader does."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch.utils import data
from torch.utils.data import dataloader, graph_settings


def shared_seed(loader: data.DataLoader, seed: int | None) -> int | None:
    """The seed by which every worker and rank shuffles a pipe alike."""
    if not isinstance(loader.dataset, data.IterDataPipe):
        return None
    if seed is not None:
        return seed
    is_distributed = dist.is_available() and dist.is_initialized()
    group = dist.new_group(backend="gloo") if is_distributed else None
    return int(dataloader._share_dist_seed(loader.generator, group))


def shard(dataset: Any, ranks: int, rank: int, workers: int = 1, worker: int = 0) -> None:
    if isinstance(dataset, data.IterDataPipe | data.MapDataPipe):
        graph_settings.apply_sharding(dataset, workers * ranks, worker * ranks + rank)


def seed_pipe(dataset: Any, seed: int | None) -> None:
    if seed is not None:
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(seed))
