"""`gpuaug.diagnose`: a wrapper that times any loader from outside."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from time import perf_counter, thread_time
from typing import Any, Generic, Self, TypeVar

from gpuaug.diagnosis.findings import Diagnosis, conclude
from gpuaug.diagnosis.timeline import Timeline
from gpuaug.samples import nest

T = TypeVar("T")


def diagnose(loader: Iterable[T]) -> Watched[T]:
    """Wrap any loader or iterable. Iterate over the result as usual, then call its `.stats()`."""
    if not (hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")):
        raise TypeError(f"diagnose takes a loader or another iterable, not {loader!r}.")
    return Watched(loader)


def unwrapped(loader: Any) -> Any:
    return loader._watched if isinstance(loader, Watched) else loader


class _Proxy:
    """Attributes and length are those of what is watched."""

    _watched: Any

    def __getattr__(self, name: str) -> Any:
        if name == "_watched" or name.startswith("__"):  # copy and pickle ask before it is set.
            raise AttributeError(name)
        return getattr(self._watched, name)

    def __len__(self) -> int:
        return len(self._watched)

    def __bool__(self) -> bool:
        return True


class Watched(_Proxy, Generic[T]):
    """A loader with the same batches, length and attributes, and with `stats()`."""

    _timeline: Timeline

    def __init__(self, loader: Iterable[T]) -> None:
        vars(self).update(_watched=loader, _timeline=Timeline())

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._watched, name, value)

    def __iter__(self) -> Iterator[T]:
        return _Pass(self._watched, self._timeline)

    def __enter__(self) -> Self:
        self._watched.__enter__()
        return self

    def __exit__(self, *exception: Any) -> Any:
        return self._watched.__exit__(*exception)

    def __repr__(self) -> str:
        return f"diagnose({self._watched!r})"

    def stats(self) -> Diagnosis:
        """What has been seen so far, with the bottleneck and what to do about it."""
        return conclude(self._timeline, self._watched)


class _Pass(_Proxy):
    def __init__(self, loader: Any, timeline: Timeline) -> None:
        began = perf_counter()
        self._watched, self._timeline = iter(loader), timeline
        self._opening = perf_counter() - began  # This is where torch starts its workers.
        self._left_at: float | None = None
        self._batch_size = getattr(loader, "batch_size", 1)
        workers = getattr(loader, "num_workers", 0)
        timeline.workers = workers if isinstance(workers, int) else 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        asked_at, computed = perf_counter(), thread_time()
        batch = next(self._watched)
        waited, computed = perf_counter() - asked_at, thread_time() - computed
        samples = 1 if self._batch_size is None else _rows(batch) or 1
        if self._left_at is None:
            self._timeline.add_start(samples, self._opening + waited)
        else:
            self._timeline.add(samples, waited, computed, asked_at - self._left_at)
        self._timeline.mind_memory(getattr(self._watched, "_workers", ()))
        self._left_at = perf_counter()
        return batch


def _rows(batch: Any) -> int | None:
    """The number of samples, going by the first array, or by a list of like entries."""
    if getattr(batch, "ndim", 0):
        return batch.shape[0]
    values = (nest.entries(batch) or ((), ()))[1]
    is_even = isinstance(batch, tuple | list) and len(set(map(type, values))) == 1
    # Single images and scalars are samples, where tuples may be columns of them.
    is_samples = is_even and not isinstance(values[0], tuple | list)
    if is_samples and all(getattr(value, "ndim", 3) == 3 for value in values):
        return len(values)
    return next(filter(None, map(_rows, values)), None)
