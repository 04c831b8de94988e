"""The loader's arguments, as the code below it sees them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils import data

from gpuaug.loader.workers.fetching import Recipe
from gpuaug.samples.columns import Marks
from gpuaug.storage.cache.settings import Cache

T_co = TypeVar("T_co", covariant=True)


class Arguments(data.DataLoader[T_co]):
    transform: Any
    leaves: Marks | None
    batch_transform: Callable[[Any], Any] | None
    device: str | int | torch.device
    backend: str
    dtype: torch.dtype
    memory_format: torch.memory_format
    cache: Cache | str | None
    on_error: str
    stall_warning: float | None


def recipe_of(loader: Arguments) -> Recipe:
    return Recipe(
        loader.dataset,
        loader.leaves,
        loader.collate_fn,
        loader._auto_collation,
        loader.drop_last,
        loader.transform is not None,
        loader.on_error,
    )
