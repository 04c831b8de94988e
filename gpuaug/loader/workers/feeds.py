"""The two places where a pass's batches are fetched: this process, and a pool of workers."""

from __future__ import annotations

import threading
from queue import SimpleQueue

from gpuaug.loader.batch import Batch
from gpuaug.loader.threads import BRIEF_SECONDS, ThreadPause, Threads, stack_of
from gpuaug.loader.workers.fetching import NO_ROW, Fetched, Fetcher, FetchOptions
from gpuaug.loader.workers.pool import FetchLocation, Pool, WorkerRequest


class LocalFeed:
    """Fetches in this process: on the iterating thread, or on one that can be given up on."""

    depth = 0
    """How many batches it should have in hand to stay busy."""
    steps = None

    def __init__(self, options: FetchOptions, pipe_seed: int | None, in_background: bool) -> None:
        self._at, self.pause = [NO_ROW], ThreadPause()
        self._fetcher = Fetcher(options, self._at, pipe_seed)
        self._busy: tuple[Batch, int] | None = None
        self._inbox: SimpleQueue[Batch | None] = SimpleQueue()
        self._last: Batch | None = None
        self._is_closed = False
        self._in_background, self._threads = in_background, Threads()

    def start(self) -> None:
        if self._in_background:
            self._threads.start("fetch", self._serve)
        else:
            self._fetcher.open()

    def submit(self, batch: Batch) -> None:
        """Fetch the batch, now or later, and `deliver` it."""
        if self._in_background:
            self._last = batch
            self._inbox.put(batch)
        else:
            self._fetch(batch)

    def _fetch(self, batch: Batch) -> None:
        self._busy = batch, threading.get_ident()
        try:
            batch.deliver(self._fetcher.fetch(batch.request))
        finally:
            self._busy = None

    def _serve(self) -> None:
        while (batch := self._inbox.get()) is not None and not self._is_closed:
            self.pause.wait()
            try:
                self._fetch(batch)
            except BaseException as error:  # Such as SystemExit, which must not end in silence.
                batch.deliver(Fetched(error=error))

    @property
    def may_draw(self) -> bool:
        """Whether the dataset's code may be drawing from this process's generators."""
        return self._last is not None and self._last.fetched is None and not self._last.is_released

    def end_stream(self, batch: Batch) -> bool:
        """Note that an iterable dataset ran out at this batch. True if no stream is left."""
        return True

    def check(self) -> None:
        """Raise if a batch can no longer come. Nothing here can die unseen."""

    def locate(self, batch: Batch) -> FetchLocation | None:
        """What keeps this batch from being fetched."""
        busy = self._busy
        return busy and FetchLocation(busy[0], self._at[0], "this process", stack_of(busy[1]))

    def close(self, patience: float) -> None:
        self._is_closed = True
        self._inbox.put(None)
        self._threads.join(patience)
        self._fetcher.close()


class PoolFeed:
    """One pass's use of a pool. Batches go to the workers in turn, as they do in torch."""

    may_draw = False

    def __init__(
        self, pool: Pool, is_kept: bool, depth: int, in_order: bool, pipe_seed: int | None
    ) -> None:
        self._pool, self._is_kept, self._in_order = pool, is_kept, in_order
        self._stream, self._pipe_seed = next(pool.request_ids), pipe_seed
        self._workers = list(range(pool.setup.workers))
        self._last, self.pause, self.steps = -1, pool.pause, pool.steps
        self.depth, self.start = depth * len(self._workers), pool.start

    def submit(self, batch: Batch) -> None:
        if batch.worker is None:
            batch.worker = self._last = self._next_worker()
        request_id = next(self._pool.request_ids)
        self._pool.in_flight[request_id] = batch
        self._pool.post(
            batch.worker, WorkerRequest(self._stream, request_id, batch.request, self._pipe_seed)
        )

    def _next_worker(self) -> int:
        in_turn = sorted(self._workers, key=lambda worker: worker <= self._last)
        if self._in_order:
            return in_turn[0]
        return min(in_turn, key=[b.worker for b in list(self._pool.in_flight.values())].count)

    def end_stream(self, batch: Batch) -> bool:
        self._workers = [worker for worker in self._workers if worker != batch.worker]
        return not self._workers

    def check(self) -> None:
        self._pool.check()

    def locate(self, batch: Batch) -> FetchLocation | None:
        worker = batch.worker if batch.fetched is None else next(iter([*self.steps.running]), None)
        return None if worker is None or self._pool.is_closed else self._pool.locate(worker)

    def close(self, patience: float) -> None:
        pool = self._pool
        if self._is_kept and patience > BRIEF_SECONDS and pool.is_sound:
            for worker in range(pool.setup.workers):
                pool.post(worker, WorkerRequest(self._stream))
        else:
            pool.close(patience if pool.is_sound else 0.0)


Feed = LocalFeed | PoolFeed
