"""The threads that read, plan and render samples."""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from queue import SimpleQueue
from time import perf_counter

import torch

from gpuaug._machine import keep_torch_on_this_thread
from gpuaug.backends.base import Backend
from gpuaug.loader.batch import Batch, requests_for
from gpuaug.loader.failures import failure_of
from gpuaug.loader.fetching import NO_ROW, Fetched
from gpuaug.loader.threads import Hold, is_compiling, join_all, start_thread
from gpuaug.samples.collate import collate
from gpuaug.samples.planning import plan_sample
from gpuaug.samples.recording import Recorder
from gpuaug.storage.store import Request, Store

# Long enough for a kernel to compile, which is the longest that a thread holds a lock.
_LONGEST_PAUSE_SECONDS = 30.0

_crews: weakref.WeakSet[Crew] = weakref.WeakSet()


class Hand:
    """One thread, and what it is doing. It is `reading` a file, or else rendering."""

    __slots__ = ("busy", "item", "reading", "thread")
    thread: threading.Thread

    def __init__(self) -> None:
        self.busy = threading.Lock()
        self.item: tuple[Batch, int] | None = None
        self.reading: Request | None = None


class Crew:
    """Takes samples first in, first out, so that the earliest batch is always done first.

    With `collates_to` it also collates, which the user then need not wait for. It begins once the
    card has passed the events `after`, since the user's steps may read what that work computes.
    """

    def __init__(
        self,
        backend: Backend,
        store: Store,
        transform: Recorder | None,
        dtype: torch.dtype,
        collates_to: torch.memory_format | None,
        after: Sequence[torch.cuda.Event],
    ) -> None:
        self._backend, self._store, self._collates_to = backend, store, collates_to
        self._transform, self._dtype, self._after = transform, dtype, after
        self.hold = Hold()
        self._queue: SimpleQueue[tuple[Batch, int] | None] = SimpleQueue()
        self._is_closed = False
        self.hands: list[Hand] = []
        _crews.add(self)

    def hire(self, threads: int) -> None:
        """Apart from construction, so that an interrupt here leaves a crew that can be stopped."""
        for _ in range(threads):
            hand = Hand()
            hand.thread = start_thread("render", self._serve, hand)
            self.hands.append(hand)

    def start(self, batch: Batch) -> None:
        batch.is_started = True
        batch.is_done = not batch.rows
        if batch.rows:
            batch.work = self._backend.begin(len(batch.requests))
            put = self._queue.put
            for row in batch.rows:
                put((batch, row))

    def _serve(self, hand: Hand) -> None:
        keep_torch_on_this_thread()
        get, busy = self._queue.get, hand.busy
        while (item := get()) is not None and not self._is_closed:
            self.hold.sit_out()
            with busy:
                hand.item = item
                self._take(hand, *item)
                hand.item = None
        self._queue.put(None)  # For the next thread.

    def _take(self, hand: Hand, batch: Batch, row: int) -> None:
        fetched = batch.fetched
        if fetched is None:  # Its pass has been closed.
            return
        try:
            self._render(hand, batch, fetched, row)
        except BaseException as error:
            hand.reading = None
            if isinstance(error, Exception) and not isinstance(error, torch.OutOfMemoryError):
                source = next(iter(batch.files_of(row)), None)
                fetched.failures[row] = failure_of(error, "a transform or its backend", source)
            else:
                fetched.error = error
        if next(batch.rows_done) == len(batch.rows):
            hand.item = batch, NO_ROW
            self._finish(batch, fetched)
        batch.drop_errors_if_released(fetched)

    def _render(self, hand: Hand, batch: Batch, fetched: Fetched, row: int) -> None:
        for event in self._after:
            event.synchronize()
        self._after = ()
        began, opened, work = perf_counter(), {}, batch.work
        assert work is not None
        sample = fetched.samples[row]
        for key, request in (batch.requests[row] or requests_for(sample, self._store)).items():
            hand.reading = request
            opened[key] = request.open()
        hand.reading = batch.requests[row] = None
        read = perf_counter()
        jobs = plan_sample(sample, opened, self._transform, fetched.keys[row], self._dtype)
        decoding = work.add(row, jobs)
        batch.seconds[row] = read - began, decoding, perf_counter() - read - decoding

    def _finish(self, batch: Batch, fetched: Fetched) -> None:
        began, work = perf_counter(), batch.work
        try:
            if work is not None:
                work.finish()
            if self._collates_to is not None:
                batch.hand_over()
        except BaseException as error:
            fetched.error = error
        batch.finish_seconds = perf_counter() - began
        if not (
            self._collates_to is None or fetched.failures or fetched.error or batch.task.is_spare
        ):
            self._collate(batch, fetched, self._collates_to)
        batch.is_done = True
        batch.bell.put(None)

    def _collate(self, batch: Batch, fetched: Fetched, memory_format: torch.memory_format) -> None:
        began = perf_counter()
        # Whatever fails here fails again on the iterating thread, which reports it.
        with contextlib.suppress(Exception):
            fetched.collated = collate(fetched.samples, fetched.indices, memory_format)
            fetched.is_collated = True
            for sample in fetched.samples:
                for slot in sample.slots:
                    slot.results = []
        batch.collate_seconds = perf_counter() - began

    def is_compiling(self) -> bool:
        return any(is_compiling(hand.thread.ident) for hand in self.hands)

    def stop(self) -> None:
        self._is_closed = True
        _crews.discard(self)
        self._queue.put(None)

    def join(self, patience: float) -> None:
        join_all([hand.thread for hand in self.hands], patience)


@contextlib.contextmanager
def crews_paused() -> Iterator[None]:
    """Hold every crew between samples, so that a fork copies no lock in a held state."""
    deadline = time.monotonic() + _LONGEST_PAUSE_SECONDS
    with contextlib.ExitStack() as held:
        for hand in [hand for crew in list(_crews) for hand in crew.hands]:
            if hand.busy.acquire(timeout=max(0.0, deadline - time.monotonic())):
                held.callback(hand.busy.release)
        yield


def forget_crews() -> None:
    """In a forked child, which has none of their threads."""
    _crews.clear()
