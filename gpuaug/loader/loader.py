"""`gpuaug.DataLoader`."""

from __future__ import annotations

import dataclasses
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TypeVar

import torch
from torch.utils import data

from gpuaug._errors import SampleError, warn_once
from gpuaug.backends.choice import BACKENDS
from gpuaug.integrations import accelerate, lightning
from gpuaug.loader.iteration import Pass
from gpuaug.loader.monitor.explain import explain
from gpuaug.loader.monitor.stats import Stats, summarise
from gpuaug.loader.resume import randomness
from gpuaug.loader.resume.order import epoch_of, generators_of, samplers_of
from gpuaug.loader.resume.position import Position, check_same, from_state, to_state
from gpuaug.loader.session import Session
from gpuaug.loader.workers.fetching import FetchOptions
from gpuaug.samples.columns import Marks
from gpuaug.storage.cache.settings import Cache, as_cache
from gpuaug.storage.store import Counters
from gpuaug.transforms.containers import as_transform

T_co = TypeVar("T_co", covariant=True)

_CHOICES: dict[str, tuple[Any, ...]] = {
    "backend": BACKENDS,
    "dtype": (torch.float32, torch.float16, torch.bfloat16, torch.uint8),
    "memory_format": (torch.contiguous_format, torch.channels_last),
    "on_error": ("raise", "skip", "replace"),
}


class DataLoader(data.DataLoader[T_co]):
    """torch's DataLoader, which also decodes and augments the leaves of its samples.

    It takes all of torch's arguments, with their meanings, and these:

    Args:
        transform: Applied to each sample's leaves. Another library's pipeline is translated.
        leaves: Marks entries of each sample by key or position, as in `{"annotation": Mask}`.
        batch_transform: Called on each finished batch, on the iterating thread.
        device: Where the pixels end up. "auto" is the current CUDA device, else MPS, else the CPU.
        backend: "dali", "kornia" or "cpu", which runs or raises; or "auto", which may fall back.
        seed: Fixes the augmentation and the shuffle. By default torch's generator decides both.
        dtype: Of images: float32, float16, bfloat16 or uint8.
        memory_format: Of images: contiguous or `torch.channels_last`.
        cache: "ram", "device", "disk" or a `Cache`.
        on_error: For a bad sample, "raise", "skip" it, or "replace" it with another.
        stall_warning: Seconds of waiting before a warning says what is stuck. None turns it off.
    """

    sampler = lightning.WatchedSampler()  # type: ignore[assignment]
    timeout: float = 0
    _skipped_batches = 0

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        transform: Any = None,
        leaves: Marks | None = None,
        batch_transform: Callable[[Any], Any] | None = None,
        device: str | int | torch.device = "auto",
        backend: str = "auto",
        seed: int | None = None,
        dtype: torch.dtype = torch.float32,
        memory_format: torch.memory_format = torch.contiguous_format,
        cache: Cache | str | None = None,
        on_error: str = "raise",
        stall_warning: float | None = 60.0,
    ) -> None:
        super().__init__(
            dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn,
            pin_memory, drop_last, timeout, worker_init_fn, multiprocessing_context, generator,
            prefetch_factor=prefetch_factor, persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device, in_order=in_order,
        )  # fmt: skip
        # Lightning rebuilds a loader from the attributes that are named like its arguments.
        self.transform = None if transform is None else as_transform(transform)
        self.leaves, self.batch_transform = leaves, batch_transform
        self.device, self.backend = device, backend
        self.seed = None if seed is None else _whole_number("seed", seed)
        self.dtype, self.memory_format, self.cache = dtype, memory_format, cache
        self.on_error, self.stall_warning = on_error, stall_warning
        self._check_arguments()
        self._session = Session()
        accelerate.patch(DataLoader)

    def _check_arguments(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {value!r}.")
        leaves, seconds = self.leaves, self.stall_warning
        if leaves is not None and not (
            isinstance(leaves, Mapping) and all(map(callable, leaves.values()))
        ):
            raise TypeError(
                "leaves must map keys or positions to kinds of leaf, as in "
                f"{{0: gpuaug.Image, 1: gpuaug.Mask}}, not {leaves!r}."
            )
        if self.batch_transform is not None and not callable(self.batch_transform):
            raise TypeError(f"batch_transform must be callable, not {self.batch_transform!r}.")
        if seconds is not None and not (isinstance(seconds, numbers.Real) and float(seconds) >= 0):
            raise ValueError(f"stall_warning must be seconds or None, not {seconds!r}.")
        as_cache(self.cache)

    def __iter__(self) -> Pass:
        session = self._session
        for earlier in list(session.pipelines):
            # In a notebook, its traceback would keep it for good.
            if earlier.has_raised or earlier.is_closed:
                earlier.close()
        # Resuming at an epoch's end, Lightning may open a pass and drop it untouched.
        position = (session.loaded if session.is_under_lightning else None) or session.upcoming
        if position is not session.loaded:
            session.loaded = None
        if hasattr(self.dataset, "set_epoch"):
            shown = epoch_of(self.dataset)
            position.dataset_epoch = session.told_epoch if shown is None else shown
        if not position.is_begun:
            position.seed = self.seed
            position.base_seed = position.base_seed or session.kept_seed
        session.current, session.upcoming = position, Position(position.epoch + 1)
        session.recorder.workers = self.num_workers
        begun = Pass(self, position)
        self._warn_of_repeated_order(position)
        session.is_untouched = True
        return begun

    def __len__(self) -> int:
        return max(0, super().__len__() - self._skipped_batches)

    @property
    def _index_sampler(self) -> Any:
        """As torch's, but unseen by `WatchedSampler`."""
        return self.batch_sampler if self._auto_collation else vars(self)["sampler"]

    def _warn_of_repeated_order(self, position: Position) -> None:
        finished = self._session.finished
        if finished is None or finished.epoch + 1 != position.epoch:
            return
        if finished.sampler_epoch == position.sampler_epoch and any(
            isinstance(s, data.DistributedSampler) and s.shuffle for s in samplers_of(self)
        ):
            warn_once(
                "The DistributedSampler gives the same order as in the last epoch. Call "
                "loader.set_epoch(epoch) before each one."
            )

    def set_epoch(self, epoch: int) -> None:
        """Number the next pass, and tell the sampler. A resume within that epoch stays in place."""
        epoch = _whole_number("epoch", epoch)
        for owner in (*samplers_of(self), self.dataset):
            if callable(tell := getattr(owner, "set_epoch", None)):
                tell(epoch)
        session = self._session
        session.current = session.loaded = None
        if session.upcoming.epoch != epoch:
            session.upcoming = Position(epoch)
        if hasattr(self.dataset, "set_epoch"):
            session.upcoming.dataset_epoch = session.told_epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch yielded, in plain values that JSON can hold."""
        position = self._session.current or self._before_next_pass()
        # Lightning stops at a loader's length without asking for more, so it never ends a pass.
        if self._session.is_under_lightning and position.batches == _length(self):
            told, position = position.sampler_epoch, self._before_next_pass()
            position.sampler_epoch = None if told is None else told + 1
        return to_state(self._with_generators(position), self._shape())

    _samplers = samplers_of

    def _fetch_options(self) -> FetchOptions:
        transform = None if self.transform is None else as_transform(self.transform)
        return FetchOptions(
            self.dataset, self.leaves, self.collate_fn, self._auto_collation, self.drop_last,
            transform is not None, self.on_error,
            marker=transform if hasattr(transform, "_marked") else None, guard=self._session.guard,
        )  # fmt: skip

    def _before_next_pass(self) -> Position:
        upcoming = self._session.upcoming
        if upcoming.is_begun:  # It was loaded, and not yet iterated.
            return upcoming
        base_seed = upcoming.base_seed or self._session.kept_seed
        return dataclasses.replace(upcoming, seed=self.seed, base_seed=base_seed)

    def _with_generators(self, position: Position) -> Position:
        """Until a pass has shuffled, its order lies in the user's generators as they are now."""
        if position.is_begun or position.random.keys() & {"start", "next"}:
            return position
        states = {name: randomness.as_text(one.read()) for name, one in generators_of(self).items()}
        return dataclasses.replace(position, random=position.random | {"start": states})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from `state`. The batches before that place are not read."""
        position = from_state(state, self._shape())
        if position.is_begun and isinstance(self.dataset, data.IterableDataset):
            # Each worker has a stream of its own, and only their turns put those in one order.
            check_same("worker count", max(1, position.workers), max(1, self.num_workers))
            if self.num_workers > 1 and not self.in_order:
                raise ValueError(
                    "An iterable dataset can resume mid-epoch only with in_order=True."
                )
        if position.seed is not None:
            self.seed = position.seed
        session, told = self._session, position.dataset_epoch
        if told not in (None, epoch_of(self.dataset)) and hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(told)
        session.current, session.upcoming = None, position
        session.loaded, session.told_epoch = position, told

    def _shape(self) -> dict[str, int | None]:
        sizes = (getattr(sampler, "batch_size", None) for sampler in samplers_of(self))
        batch_size = next((int(size) for size in sizes if isinstance(size, numbers.Integral)), None)
        return {"dataset_length": _length(self.dataset), "batch_size": batch_size}

    @property
    def skipped(self) -> list[SampleError]:
        """A `SampleError`, with `.index` and `.source`, for each sample skipped or replaced."""
        return self._session.skipped.errors

    def stats(self) -> Stats:
        """Where the time has gone so far, with the bottleneck and what to do about it."""
        store = self._session.store
        counters = store.counters() if store else Counters()
        return summarise(self._session.recorder, counters, len(self.skipped))

    def explain(self) -> str:
        """Which steps are recorded, which run as they are and where, and what forced pixels.

        It fetches one sample in this process, and leaves the run as it was.
        """
        return explain(self)

    def close(self) -> None:
        """End every pass, thread and worker, and free the caches. The loader can be used again."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts the pass that this loader would start next, with nothing running."""
        return vars(self) | {
            "_session": to_state(self._session.upcoming, {}),
            "memory_format": self.memory_format == torch.channels_last,  # It cannot be pickled.
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _session=Session(from_state(state["_session"], {})))
        self.memory_format = _CHOICES["memory_format"][state["memory_format"]]
        accelerate.patch(DataLoader)


def _whole_number(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}.") from None


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None
