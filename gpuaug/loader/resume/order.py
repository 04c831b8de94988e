"""A pass's batches of indices: in torch's order, and again the same after a resume."""

from __future__ import annotations

import numbers
import os
import warnings
import zlib
from array import array
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils import data

from gpuaug._errors import GpuaugWarning
from gpuaug.loader.resume import block_shuffle, randomness
from gpuaug.loader.resume.position import Position, check_same
from gpuaug.plan.draws import Draws

_WHOLE_DATASET = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)
_MOST_REMEMBERED = 4096
_END: Any = object()


class IndexBatch(NamedTuple):
    """A batch of the sampler's stream, whose first sample is the stream's sample `start`."""

    number: int
    start: int
    indices: Sequence[Any]
    checksum: int


def samplers_of(loader: data.DataLoader) -> list[Any]:
    """The loader's sampler of batches, and each sampler that it wraps."""
    found: list[Any] = []
    sampler = loader._index_sampler
    while sampler is not None and not any(sampler is other for other in found):
        found.append(sampler)
        sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
    return found


def generators_of(loader: data.DataLoader) -> dict[str, randomness.Source]:
    """The generators that the user gave to the loader or to its samplers."""
    given = [getattr(owner, "generator", None) for owner in (loader, *samplers_of(loader))]
    distinct = {id(one): one for one in given if isinstance(one, torch.Generator)}.values()
    return {f"generator {at}": randomness.torch_source(one) for at, one in enumerate(distinct)}


def epoch_of(owner: Any) -> int | None:
    """The epoch of a sampler or dataset that can be told one, and shows it."""
    epoch = getattr(owner, "epoch", None) if hasattr(owner, "set_epoch") else None
    return int(epoch) if isinstance(epoch, numbers.Integral) else None


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _rank_and_count(samplers: list[Any]) -> tuple[int, int]:
    """A sampler's own rank comes first, so that ranks which share a shard share its draws."""
    for sampler in samplers:
        if isinstance(sampler, data.DistributedSampler):
            return sampler.rank, sampler.num_replicas
    if is_distributed():
        return dist.get_rank(), dist.get_world_size()
    rank, count = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(count)) if rank.isdigit() and count.isdigit() else (0, 1)


def _shuffles(sampler: Any) -> bool:
    return isinstance(sampler, data.RandomSampler) or getattr(sampler, "shuffle", None) is True


def _draw_seed(generator: torch.Generator | None) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


class Order:
    """Opens the sampler as torch's iterators do, drawing the same numbers at the same moments."""

    def __init__(self, loader: data.DataLoader, position: Position, skipped: int) -> None:
        self._position, self._skipped = position, skipped
        self._samplers = samplers = samplers_of(loader)
        self._is_batched = loader._auto_collation
        self.is_iterable = isinstance(loader.dataset, data.IterableDataset)
        self._generators = generators_of(loader)
        self._is_stock = self.is_iterable or all(
            type(sampler) in (data.BatchSampler, *_WHOLE_DATASET) for sampler in samplers
        )
        if hasattr(loader.dataset, "_note_order"):
            loader.dataset._note_order(is_shuffled=any(map(_shuffles, samplers)))
        self._number = self._start = self._checksum = 0
        self._remembered: list[Any] = []
        self._take_place(loader)
        self._stream = self._open(loader)
        seed = position.base_seed if position.seed is None else position.seed
        self.key = f"{seed}/{position.epoch}/{position.rank}/".encode()

    def _take_place(self, loader: data.DataLoader) -> None:
        position = self._position
        rank, ranks = _rank_and_count(self._samplers)
        if position.is_begun:
            check_same("rank count", position.ranks, ranks)
        # Trainers save one rank's state for all of them.
        self._is_checked = position.is_begun and position.rank == rank
        position.rank, position.ranks, position.workers = rank, ranks, loader.num_workers
        for sampler in self._samplers:
            if epoch_of(sampler) is not None:
                if position.sampler_epoch is not None:
                    sampler.set_epoch(position.sampler_epoch)
                position.sampler_epoch = sampler.epoch
                break

    def _open(self, loader: data.DataLoader) -> Iterator[Any]:
        position = self._position
        randomness.restore(self._generators, position.random.pop("start", {}))
        if position.seed is not None:
            key = b"%d/%d/%d/workers" % (position.seed, position.epoch, position.rank)
            position.base_seed = Draws(key).seed()
        sampler = block_shuffle.in_place_of(self._samplers)
        with self._repeatable("iter"):
            stream = iter(sampler)
        if position.base_seed is None:
            position.base_seed = _draw_seed(loader.generator)
            if loader.num_workers:  # With workers, torch opens the sampler a second time.
                position.random.pop("iter")
                with self._repeatable("iter"):
                    stream = iter(sampler)
        return stream

    def _repeatable(self, moment: str) -> AbstractContextManager[None]:
        sources = self._generators | ({} if self._is_stock else randomness.GLOBAL_SOURCES)
        record = self._position.random.setdefault(moment, {})
        return randomness.repeatable(sources, record, self._shuffle_key(moment))

    def _shuffle_key(self, moment: str) -> bytes | None:
        # No rank is in it: samplers that shard one shuffle need the same one on every rank.
        seed, epoch = self._position.seed, self._position.epoch
        return None if seed is None else f"{seed}/{epoch}/{moment}".encode()

    def draw(self) -> IndexBatch | None:
        """The next batch that has not been delivered, or None at the end."""
        while (entry := next(self._stream, _END) if self._number else self._first()) is not _END:
            indices = list(entry) if self._is_batched else [entry]
            self._checksum = _extended(self._checksum, indices)
            drawn = IndexBatch(self._number, self._start, indices, self._checksum)
            self._number += 1
            self._start += len(indices)
            if len(self._remembered) < _MOST_REMEMBERED:
                self._remembered += indices
            is_past = drawn.number < self._skipped or self._position.has_taken(drawn.number)
            if self.is_iterable or not is_past:
                return drawn
            self._pass_over(drawn)
        return None

    def _first(self) -> Any:
        """Samplers are lazy, so this is where they shuffle."""
        position, sampler = self._position, self._samplers[-1]
        record = position.random.setdefault("next", {})
        for name in self._generators.keys() - record.keys():
            # Even one that the sampler leaves alone decides the passes after this one.
            record[name] = randomness.as_text(self._generators[name].read())
        with self._repeatable("next"):
            if not self._is_stock or type(sampler) is not data.RandomSampler or sampler.generator:
                return next(self._stream, _END)
            # Drawing its seed for it gives the same order, and a state of one number.
            if position.shuffle_seed is None:
                key = self._shuffle_key("next")
                position.shuffle_seed = _draw_seed(None) if key is None else Draws(key).seed()
            sampler.generator = torch.Generator().manual_seed(position.shuffle_seed)
            try:
                return next(self._stream, _END)
            finally:
                sampler.generator = None

    def _pass_over(self, drawn: IndexBatch) -> None:
        position = self._position
        if drawn.number >= position.batches:
            position.take(drawn.number, drawn.checksum)
        elif self._is_checked and drawn.number == position.batches - 1:
            self._is_checked = False
            if drawn.checksum != position.checksum:
                warnings.warn(
                    "The sampler gives other indices than before the state was saved, so the rest "
                    "of this epoch may repeat or miss samples. Have it draw its whole order when "
                    "it starts, from a seed and the epoch or from a global generator.",
                    GpuaugWarning,
                    stacklevel=2,
                )

    def stand_ins(self, drawn: IndexBatch) -> Sequence[Any]:
        """The indices that may replace a bad one: only those which the sampler could give."""
        sampler = self._samplers[-1]
        if self._is_stock and self._is_batched == (len(self._samplers) > 1):
            source = sampler.dataset if hasattr(sampler, "dataset") else sampler.data_source
            return range(len(source))
        if type(sampler) is data.SubsetRandomSampler:
            return sampler.indices
        # None from later batches, or the choice would depend on how far ahead the loader is.
        return [*self._remembered[: drawn.start], *drawn.indices]


def _extended(checksum: int, indices: list[Any]) -> int:
    try:
        return zlib.crc32(array("q", indices), checksum)
    except (TypeError, OverflowError):  # Keys of other kinds go unchecked.
        return checksum
