"""Keeps a pass's batches moving ahead of need, and waits for the next one."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Sequence
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import data

from gpuaug._errors import BackendUnavailable, StallError
from gpuaug.backends.choice import resolve_device
from gpuaug.device import queued_work
from gpuaug.loader.batch import Batch
from gpuaug.loader.monitor.watchdog import Watchdog, what_is_stuck
from gpuaug.loader.rendering import RenderPool
from gpuaug.loader.resume.order import IndexBatch, Order, is_distributed
from gpuaug.loader.resume.position import Position
from gpuaug.loader.threads import PATIENCE_SECONDS, ThreadPause
from gpuaug.loader.workers.feeds import Feed, LocalFeed, PoolFeed
from gpuaug.loader.workers.fetching import Fetched, FetchRequest, shard_pipe
from gpuaug.plan.draws import Draws
from gpuaug.storage.store import Store
from gpuaug.transforms.containers import as_transform

if TYPE_CHECKING:
    from gpuaug.loader import DataLoader

_USUAL_PREFETCH = 2
_CHECK_SECONDS = 0.1
_QUICK_FETCH_SECONDS, _EXTRA_QUICK_FETCHES = 0.0005, 5


def _work_before_the_pass(loader: DataLoader) -> list[torch.cuda.Event]:
    if torch.cuda.is_initialized():
        # A bad device is reported by the first batch that needs it.
        with contextlib.suppress(BackendUnavailable):
            return queued_work(resolve_device(loader.device))
    return []


def _pipe_seed(loader: DataLoader, position: Position) -> int | None:
    """The seed by which every worker and rank shuffles a DataPipe alike."""
    if not isinstance(loader.dataset, data.IterDataPipe):
        return None
    if position.seed is not None:
        return Draws(f"{position.seed}/{position.epoch}".encode()).seed()
    group = torch.distributed.new_group(backend="gloo") if is_distributed() else None
    return int(data.dataloader._share_dist_seed(loader.generator, group))


def _open_feed(loader: DataLoader, position: Position, pipe_seed: int | None) -> Feed:
    if not loader.num_workers:
        shard_pipe(loader.dataset, position.ranks, position.rank)
        return LocalFeed(loader._fetch_options(), pipe_seed, in_background=loader.timeout > 0)
    if not loader.prefetch_factor:
        raise ValueError("prefetch_factor must be greater than 0 when there are workers.")
    pool, is_kept = loader._session.pool(loader, position), loader.persistent_workers
    return PoolFeed(pool, is_kept, loader.prefetch_factor, loader.in_order, pipe_seed)


class Pipeline:
    """Runs on the iterating thread. Feeds and renderers only wake it, so there are no locks."""

    is_closed = has_raised = False

    def __init__(self, loader: DataLoader, position: Position) -> None:
        self._loader, self._session, self._process = loader, loader._session, os.getpid()
        pipe_seed = _pipe_seed(loader, position)
        self.order = Order(loader, position, loader._skipped_batches)
        self._feed = _open_feed(loader, position, pipe_seed)
        # After a resume, a stream's first batches are fetched and dropped.
        self._unseen = position.batches if self.order.is_iterable else 0
        self._in_order = loader.in_order or not loader.num_workers
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._pending: list[Batch] = []
        self._renderers: RenderPool | None = None
        self._is_exhausted = False
        # With no leaves nothing is rendered, and looking further than torch does gains nothing.
        self._render_depth = self._files_per_batch = 0
        self._deadline = math.inf
        self._awaited: Batch | None = None
        self._thread = threading.get_ident()
        self._after = _work_before_the_pass(loader)
        self._watchdog = Watchdog(self._what_is_stuck)

    def start(self) -> None:
        """Nothing runs before the session knows of it, so Ctrl-C leaves nothing out of reach."""
        self._session.pipelines.add(self)
        self._feed.start()
        self._watchdog.start(self._loader.stall_warning)
        self.fill()

    @property
    def _store(self) -> Store:
        assert self._session.store is not None
        return self._session.store

    def start_clock(self, now: float) -> None:
        self._watchdog.waiting_since, self._thread = now, threading.get_ident()
        self._deadline = now + (self._loader.timeout or math.inf)

    def stop_clock(self) -> None:
        self._watchdog.waiting_since = self._awaited = None

    def fill(self, at_least: int = 0) -> None:
        """Draw from the sampler until enough batches are under way."""
        self._advance()
        while not self._is_exhausted and len(self._pending) < max(at_least, self._wanted()):
            self._draw()
            self._advance()

    def refill(self, step: float) -> None:
        """`fill`, just before a batch is handed to a user whose last step took `step` seconds."""
        is_ahead = all(batch.is_done for batch in self._pending if batch.is_started)
        if self._renderers and is_ahead and step > 4 * ThreadPause.SECONDS:
            self._renderers.pause.begin()
            self._feed.pause.begin()
            last = self._pending[-1].fetched if self._pending else None
            is_quick = last is not None and last.seconds < _QUICK_FETCH_SECONDS
            if is_quick and not self._loader.num_workers and len(self._pending) < self._wanted():
                # A step leaves the CPU caches cold, so several cost little more than one.
                self.fill(at_least=self._wanted() + _EXTRA_QUICK_FETCHES)
        self.fill()

    def _wanted(self) -> int:
        ahead = self._render_depth
        if self._files_per_batch and (files := self._store.wanted_ahead):
            ahead = max(ahead, 1 + math.ceil(files / self._files_per_batch))
        return ahead + self._feed.depth

    def _draw(self) -> None:
        try:
            drawn = self.order.draw()
        except Exception as error:  # The batches before it are still the user's.
            batch = Batch(IndexBatch(-1, 0, (), 0), FetchRequest((), b""), self._wakeups)
            batch.fetched, self._is_exhausted = Fetched(error=error), True
            self._pending.append(batch)
            return
        if drawn is None:
            self._is_exhausted = True
            return
        batch = Batch(
            drawn, FetchRequest(drawn.indices, self.order.key, drawn.start), self._wakeups
        )
        self._pending.append(batch)
        self._feed.submit(batch)

    def _advance(self) -> None:
        """Request the files of fetched batches, and have the earliest of those rendered."""
        started = 0
        for batch in tuple(self._pending):
            fetched = batch.fetched
            if fetched is None:
                if self._in_order:
                    return
            elif batch.is_started:
                started += 1
            elif fetched.is_end:
                self._is_exhausted |= self._feed.end_stream(batch)
                self._pending.remove(batch)
            elif self._unseen and fetched.error is None:
                self._unseen -= 1
                self._pending.remove(batch)
                self.start_clock(perf_counter())
            else:
                self._admit(batch, fetched, started)
                started += batch.is_started

    def _admit(self, batch: Batch, fetched: Fetched, started: int) -> None:
        if not fetched.has_leaves:
            batch.is_started = batch.is_done = True
            return
        renderers = self._renderers or self._start_renderers(fetched)
        if not batch.is_requested:
            files = batch.request_files(self._store)
            self._files_per_batch = max(self._files_per_batch, files)
        if not self._render_depth:
            # Small batches need more of them to give every thread something to do.
            enough = math.ceil(2 * len(renderers.threads) / max(1, len(fetched.indices)))
            self._render_depth = 1 + max(self._loader.prefetch_factor or _USUAL_PREFETCH, enough)
        if started < self._render_depth:
            renderers.start(batch)

    def _start_renderers(self, first: Fetched) -> RenderPool:
        began, loader = perf_counter(), self._loader
        backend = self._session.open(loader)
        transform = None if loader.transform is None else as_transform(loader.transform)
        # On a device, collating belongs on the stream that is current when the batch is asked for.
        collates = (
            backend.device.type == "cpu"
            and loader.collate_fn is data.default_collate
            and loader._auto_collation
        )
        collates_to = loader.memory_format if collates else None
        self._renderers = RenderPool(
            backend, self._store, transform, loader.dtype, collates_to, self._after
        )
        count = self._session.recorder.threads
        if (steps := self._feed.steps) and any(map(self._renderers.is_costly, first.tables)):
            count += loader.num_workers  # A thread waits while a worker runs a step for it.
        self._renderers.start_threads(count, steps.run if steps else None)
        self._deadline += (loading := perf_counter() - began)  # Loading a backend is no stall.
        if self._watchdog.waiting_since is not None:
            self._watchdog.waiting_since += loading
        return self._renderers

    def take(self) -> Batch | None:
        """Wait for the next batch to be done. It is then the caller's to release."""
        while True:
            self._clear_wakeups()
            self.fill(at_least=1)
            if not self._pending:
                return None
            for batch in self._pending[:1] if self._in_order else self._pending:
                if batch.is_done:
                    self._pending.remove(batch)
                    return batch
            self._wait(self._pending[0])

    def spare(self, for_batch: Batch, indices: Sequence[Any], key: bytes) -> Batch:
        """Fetch and render some samples outside the sampler's order."""
        batch = Batch(for_batch.drawn, FetchRequest(indices, key, is_spare=True), self._wakeups)
        batch.worker = for_batch.worker
        self._feed.submit(batch)
        while True:
            self._clear_wakeups()
            if batch.fetched is not None and not batch.is_started:
                self._admit(batch, batch.fetched, 0)
            if batch.is_done:
                return batch
            self._wait(batch)

    def _clear_wakeups(self) -> None:
        """Forget past wake-ups, just before looking at what they were about."""
        while not self._wakeups.empty():
            self._wakeups.get()

    def _wait(self, batch: Batch) -> None:
        self._awaited = batch
        if batch.fetched is None or (self._feed.steps and self._feed.steps.running):
            self._feed.check()
        if renderers := self._renderers:
            renderers.pause.end()
            self._feed.pause.end()
        if renderers is None or self._feed.may_draw:
            self._get(self._wakeups)
            return
        # Only during this wait is the user's code sure not to draw from the global generators.
        renderers.generators.put(None)
        self._get(self._wakeups)
        renderers.is_recalling = True
        while not (self._get(renderers.generators) or self.is_closed):
            pass
        renderers.is_recalling = False

    def _get(self, queue: SimpleQueue[None]) -> bool:
        """Whether an item came within a short while. Past the timeout it raises."""
        began = perf_counter()
        if (left := self._deadline - began) <= 0:
            raise StallError(
                f"DataLoader timed out after {self._loader.timeout} seconds. "
                + self._what_is_stuck()
            )
        try:
            queue.get(timeout=min(left, _CHECK_SECONDS))
        except Empty:
            return False
        finally:
            if self._loader.timeout and self._renderers and self._renderers.is_compiling():
                self._deadline += perf_counter() - began
        return True

    def _what_is_stuck(self) -> str:
        batch = self._awaited or next(iter(self._pending), None)
        return what_is_stuck(
            batch, self._feed, self._renderers.threads if self._renderers else (), self._thread
        )

    def close(self, patience: float = PATIENCE_SECONDS) -> None:
        """If this is interrupted, the session keeps the pipeline and closes it again."""
        if self not in self._session.pipelines or self._process != os.getpid():
            return
        self.is_closed = self._is_exhausted = True
        self._watchdog.close()
        if self._renderers is not None:
            self._renderers.stop()
        for batch in tuple(self._pending):
            batch.release()  # This also frees a thread that waits for one of its reads.
        self._pending = []
        self._feed.close(patience)
        if self._renderers is not None:
            self._renderers.join(patience)
        self._renderers = None
        self._wakeups.put(None)
        self._session.leave(self)
