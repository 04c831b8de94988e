"""A shuffle for datasets that are read in blocks, which keeps only a window of them in use.

Its `_gpuaug_blocks()` gives each sample's block, and how many blocks may be in use at once.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils import data


def in_place_of(samplers: list[Any]) -> Any:
    """The outermost of some nested samplers. A plain shuffle of blocks becomes a `BlockShuffle`."""
    *wrappers, inner = samplers
    if type(inner) is data.DistributedSampler and inner.shuffle:
        found = _blocks_of(inner.dataset)
    elif isinstance(inner, data.RandomSampler) and _is_known(inner) and not inner.replacement:
        # Fewer samples than the dataset has are to come from all over it.
        found = _blocks_of(inner.data_source)
        found = found if found and len(found[0]) == len(inner) else None
    else:
        found = None
    if found is None or not all(map(_is_known, wrappers)):
        return samplers[0]
    sampler = BlockShuffle(inner, *found)
    for wrapper in map(copy.copy, reversed(wrappers)):
        vars(wrapper)["batch_sampler" if "batch_sampler" in vars(wrapper) else "sampler"] = sampler
        sampler = wrapper
    return sampler


def _is_known(sampler: Any) -> bool:
    """A user's sampler may keep a state, or mean something by its order."""
    return type(sampler).__module__.startswith(("torch.utils.data.", "accelerate."))


def _blocks_of(dataset: Any) -> tuple[np.ndarray, int] | None:
    if isinstance(dataset, data.Subset) and (found := _blocks_of(dataset.dataset)):
        return found[0][np.asarray(dataset.indices, np.int64)], found[1]
    if isinstance(dataset, data.ConcatDataset):
        parts = list(filter(None, map(_blocks_of, dataset.datasets)))
        if len(parts) == len(dataset.datasets):
            apart = [blocks * len(parts) + number for number, (blocks, _) in enumerate(parts)]
            return np.concatenate(apart), min(window for _, window in parts)
    found = dataset._gpuaug_blocks() if hasattr(type(dataset), "_gpuaug_blocks") else None
    # A subclass may number its samples otherwise.
    return found if found and len(found[0]) == len(dataset) else None


class BlockShuffle:
    """As many indices as `sampler` gives, in an order that its randomness alone decides."""

    def __init__(self, sampler: Any, blocks: np.ndarray, window: int) -> None:
        self._sampler, self._blocks, self._window = sampler, blocks, window

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[int]:
        sampler, count, rank = self._sampler, len(self), 0
        if isinstance(sampler, data.DistributedSampler):
            seed, rank = [sampler.seed % 2**64, sampler.epoch % 2**64], sampler.rank
        else:
            # All are drawn, as they would be, since that moves the sampler's generator on.
            seed = list(sampler)[:64]
        if not count:
            return
        rng = np.random.default_rng(seed)
        blocks = np.unique(self._blocks, return_inverse=True)[1]
        places = rng.permutation(blocks.max() + 1)[blocks]
        order = np.lexsort((rng.random(len(places)), places))
        # A rank takes a run of blocks. The last wraps around, as DistributedSampler pads.
        own = order.take(np.arange(rank * count, (rank + 1) * count), mode="wrap")
        turns = np.diff(places[own], prepend=places[own[0]]).astype(bool).cumsum()
        # Each block's samples are spread over the time for which a sliding window covers it.
        opens = np.maximum(turns - self._window + 1, 0)
        closes = np.minimum(turns, opens[-1]) + 1
        yield from own[rng.uniform(opens, closes).argsort()].tolist()
