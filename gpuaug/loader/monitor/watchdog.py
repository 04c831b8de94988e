"""Says what a loader is waiting for when it has waited too long."""

from __future__ import annotations

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any

from gpuaug._errors import GpuaugWarning
from gpuaug.loader.batch import Batch
from gpuaug.loader.rendering import RenderThread
from gpuaug.loader.threads import Threads, is_compiling, stack_of
from gpuaug.loader.workers.feeds import Feed
from gpuaug.loader.workers.fetching import NO_ROW
from gpuaug.loader.workers.pool import FetchLocation
from gpuaug.storage.store import name_of

_MOST_SHOWN = 8


class Watchdog:
    """Warns from a thread of its own, since the iterating thread may be the one that is stuck."""

    def __init__(self, describe: Callable[[], str]) -> None:
        self.waiting_since: float | None = None
        # Weak, so that this thread never keeps an abandoned pass alive.
        self._describe = weakref.WeakMethod(describe)
        self._stop: SimpleQueue[None] = SimpleQueue()  # Ctrl-C can leave an Event locked.
        self._threads = Threads()

    def start(self, seconds: float | None) -> None:
        if seconds is not None and 0 < seconds < threading.TIMEOUT_MAX:
            self._threads.start("watchdog", self._watch, seconds)

    def _watch(self, seconds: float) -> None:
        pause, limit, watched = seconds, seconds, None
        while True:
            with contextlib.suppress(Empty):
                return self._stop.get(timeout=pause)
            since = self.waiting_since
            if since != watched:
                watched, limit = since, seconds
            waited = 0.0 if since is None else perf_counter() - since
            if waited >= limit:
                self._warn(waited, since)
                limit = 4 * waited
            pause = min(seconds, limit - waited)

    def _warn(self, waited: float, since: float | None) -> None:
        describe = self._describe()
        if describe and (facts := describe()) and self.waiting_since == since:
            message = f"No batch has arrived for {waited:.1f} s. {facts}"
            warnings.warn(message, GpuaugWarning, stacklevel=1)

    def close(self) -> None:
        self._stop.put(None)
        self._threads.join()


def what_is_stuck(
    batch: Batch | None, feed: Feed, threads: Sequence[RenderThread], iterating_thread: int
) -> str:
    """The stage, sample, file and stack that hold up `batch`, the one being waited for."""
    found = feed.locate(batch) if batch else None
    is_rendering = batch is not None and batch.is_started and not batch.is_done
    busy = [(held, own) for own in threads if is_rendering and (held := own.batch)]
    if busy and not (found and found.step):
        facts = _in_rendering(*min(busy, key=lambda one: (one[0] is not batch, [*one[1].rows])))
        return f"{facts}\n{_in_dataset(found)}" if found else facts
    if found:
        return _in_dataset(found)
    return (
        "The iterating thread is stuck in the sampler, collate_fn, batch_transform or the "
        f"backend's start:\n{stack_of(iterating_thread)}"
    )


def _in_dataset(found: FetchLocation) -> str:
    if found.step:
        return f"An untranslated step is stuck in {found.place}, {found.step}:\n{found.stack}"
    samples = _samples(found.batch.request.indices, found.row) if found.batch else "its start"
    return f"The dataset stage is stuck in {found.place}, on {samples}:\n{found.stack}"


def _in_rendering(batch: Batch, own: RenderThread) -> str:
    if is_compiling(own.ident):
        return "gpuaug is compiling its kernels, which it does once after an install."
    fetched, request, rows, stack = batch.fetched, own.reading, own.rows, stack_of(own.ident)
    indices = fetched.indices if fetched else ()
    if request is not None:
        return (
            f"The storage stage is stuck on {_samples(indices, rows[0])}, reading "
            f"{name_of(request.source)}. Check that its drive or server still answers:\n{stack}"
        )
    named = [
        _samples(indices, row)
        + (f" ({', '.join(files)})" if (files := batch.files_of(row)) else "")
        for row in rows[:_MOST_SHOWN] or [NO_ROW]
    ]
    more = ["another of its batch"] * (len(rows) > _MOST_SHOWN)
    return f"The decode and augment stage is stuck on {' or '.join(named + more)}:\n{stack}"


def _samples(indices: Sequence[Any], row: int) -> str:
    if not indices or indices[0] is None:
        return "the next sample of its stream"
    if 0 <= row < len(indices):
        return f"dataset[{indices[row]!r}]"
    more = ", ..." if len(indices) > _MOST_SHOWN else ""
    return f"the batch of samples {', '.join(map(repr, indices[:_MOST_SHOWN]))}{more}"
