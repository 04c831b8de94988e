"""The threads that read and plan tables, and give their jobs to the backend in runs of rows."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from queue import SimpleQueue
from time import perf_counter
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from gpuaug._machine import keep_torch_on_this_thread, ranks_on_this_machine, usable_cores
from gpuaug.backends.base import Backend
from gpuaug.codecs.types import Opened
from gpuaug.loader.batch import Batch, requests_for
from gpuaug.loader.resume.order import is_distributed
from gpuaug.loader.threads import ThreadPause, Threads, is_compiling
from gpuaug.plan.rows import groups, in_tables, picked
from gpuaug.samples.collate import collate
from gpuaug.samples.columns import Table
from gpuaug.samples.jobs import Job
from gpuaug.samples.planning import Planner
from gpuaug.samples.tracks import OpenFiles
from gpuaug.storage.store import Request, Store
from gpuaug.transforms.base import Transform
from gpuaug.translation import seeding

# Long enough for a kernel to compile, which is the longest that a thread holds a lock.
_LONGEST_PAUSE_SECONDS = 30.0
# A thread opens files of this many pixels before it plans them, which bounds the bytes held.
_READ_PIXELS = 2**26
# A run of this many pixels takes some milliseconds, which dwarfs the Python around it.
_RUN_PIXELS = 2**20
_COSTLY_ROWS = 64
# Past this, the threads' own Python under the GIL costs more than another core gives.
_MOST_THREADS = 32

_pools: weakref.WeakSet[RenderPool] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):  # A child has none of their threads.
    os.register_at_fork(after_in_child=_pools.clear)


def thread_count() -> int:
    """How many threads this rank gives to decoding and augmenting."""
    if chosen := os.environ.get("GPUAUG_THREADS"):
        if not chosen.isdigit() or int(chosen) < 1:
            raise ValueError(f"GPUAUG_THREADS must be a whole number above 0, not {chosen!r}.")
        return int(chosen)
    neighbours = ranks_on_this_machine()
    if neighbours == 1 and is_distributed() and "LOCAL_WORLD_SIZE" not in os.environ:
        # Lightning and torch.multiprocessing.spawn give no count. Take it to be a rank a card.
        neighbours = min(dist.get_world_size(), torch.cuda.device_count() or dist.get_world_size())
    return max(1, min(_MOST_THREADS, usable_cores() // neighbours))


class RenderThread:
    """One thread, and the `rows` of a `batch` that it works on, perhaps `reading` a file."""

    def __init__(self) -> None:
        self.ident: int | None = None
        self.busy = threading.Lock()
        self.batch: Batch | None = None
        self.rows: Sequence[int] = ()
        self.reading: Request | None = None


Task = Callable[[RenderThread], None]


class RenderPool:
    """Takes the earliest rows of the earliest batch first.

    With `collates_to` it also collates, which the user then need not wait for. It begins once the
    card has passed the events `after`, since the user's steps may read what that work computes.
    """

    def __init__(
        self,
        backend: Backend,
        store: Store,
        transform: Transform | None,
        dtype: torch.dtype,
        collates_to: torch.memory_format | None,
        after: Sequence[torch.cuda.Event],
    ) -> None:
        self._backend, self._store, self._collates_to = backend, store, collates_to
        self._transform, self._dtype, self._after = transform, dtype, after
        self.pause = ThreadPause()
        self.generators: SimpleQueue[None] = SimpleQueue()
        """Holds a token while a step may seed the global generators, which are the user's."""
        self.is_recalling = False
        self._planning_lock = threading.Lock()
        # No PriorityQueue: the garbage collector may close a pass while its lock is held.
        self._tasks: list[tuple[int, int, int, Batch, Sequence[int], Task]] = []
        self._tokens: SimpleQueue[bool] = SimpleQueue()
        self._serials = itertools.count()
        self._is_closed = False
        self.threads: list[RenderThread] = []
        self._running = Threads()
        _pools.add(self)

    def start_threads(self, count: int, in_worker: Callable[..., list[Any]] | None) -> None:
        """Apart from construction, so that an interrupt here leaves a pool that can be stopped."""
        self.threads = [RenderThread() for _ in range(count)]
        for own in self.threads:
            self._running.start("render", self._serve, own, in_worker)

    def start(self, batch: Batch) -> None:
        assert batch.fetched is not None
        batch.is_started, batch.serial = True, next(self._serials)
        batch.work = self._backend.begin()
        tasks: list[tuple[Sequence[int], Task]] = []
        for table in batch.fetched.tables:
            rows = span = len(table.rows)
            if self.is_costly(table):
                span = min(_COSTLY_ROWS, math.ceil(rows / len(self.threads)))
            for start in range(0, rows, span):
                positions = list(range(start, min(rows, start + span)))
                tasks.append((table.rows[start : start + span], self._planning(table, positions)))
        batch.is_done = not tasks
        self._submit(batch, tasks)

    def is_costly(self, table: Table) -> bool:
        return table.is_costly or bool(self._transform and self._transform._is_costly)

    def _submit(self, batch: Batch, tasks: list[tuple[Sequence[int], Task]]) -> None:
        batch.count_tasks(len(tasks))
        for rows, task in tasks:
            heapq.heappush(
                self._tasks, (batch.serial, rows[0], next(self._serials), batch, rows, task)
            )
            self._tokens.put(True)

    def _serve(self, own: RenderThread, in_worker: Callable[..., list[Any]] | None) -> None:
        keep_torch_on_this_thread()
        own.ident = threading.get_ident()
        seeding.this_thread.permission = partial(self._with_generators, own)
        if in_worker is not None:
            seeding.this_thread.in_worker = partial(in_worker, lambda: not self._is_closed)
        while self._tokens.get() and not self._is_closed:
            self.pause.wait()
            with own.busy:
                self._run(own, *heapq.heappop(self._tasks)[3:])
                own.batch = own.reading = None
        self._tokens.put(False)  # For the next thread.

    @contextlib.contextmanager
    def _with_generators(self, own: RenderThread) -> Iterator[None]:
        own.busy.release()  # The wait may be long, and must not hold up a fork.
        while self.is_recalling and not self._is_closed:  # Or it would keep its turn for long.
            time.sleep(0.001)
        self.generators.get()
        own.busy.acquire()
        try:
            if self._is_closed:
                raise SystemExit  # No `except Exception` stops it, so it ends the whole task.
            yield
        finally:
            self.generators.put(None)

    def _run(self, own: RenderThread, batch: Batch, rows: Sequence[int], task: Task) -> None:
        began, fetched = perf_counter(), batch.fetched
        if fetched is None:  # Its pass has been closed.
            return
        own.batch, own.rows = batch, rows
        try:
            for event in self._after:
                event.synchronize()
            self._after = ()
            task(own)
            batch.task_seconds.append(perf_counter() - began)
        except BaseException as error:
            fetched.error = error
        if not batch.count_tasks(-1):
            own.rows = ()
            self._finish(batch)
        batch.drop_errors_if_released(fetched)

    def _planning(self, table: Table, positions: list[int]) -> Task:
        # Weak, or else the tasks that a closed pass leaves would keep themselves alive.
        return partial(RenderPool._plan, weakref.proxy(self), table, positions)

    def _plan(self, table: Table, positions: list[int], own: RenderThread) -> None:
        batch = own.batch
        if batch is None or (fetched := batch.fetched) is None:
            return
        keys, extend = fetched.keys, self._transform._extend if self._transform else None
        files = self._open(own, batch, table, positions) if table.has_files else {}
        opened = list(files) if table.has_files else positions
        own.rows, own.reading = picked(table.rows, opened), None

        def jobs(part: list[int]) -> list[Job]:
            own_keys = picked(keys, picked(table.rows, part))
            planner = Planner(table, part, own_keys, [files[at] for at in part if files])
            return planner.jobs(extend, self._dtype)

        def fail(position: int, error: Exception) -> None:
            table.results.failures[table.rows[position]] = error

        # NumPy drops the GIL so often that two threads plan more slowly than one does.
        with contextlib.nullcontext() if self.is_costly(table) else self._planning_lock:
            runs = [run for planned in in_tables(opened, jobs, fail) for run in self._runs(planned)]
        self._submit(batch, [(run[0].rows.tolist(), partial(_render, run)) for run in runs])

    def _open(
        self, own: RenderThread, batch: Batch, table: Table, positions: list[int]
    ) -> dict[int, OpenFiles]:
        """The files of the first of `positions`. The rest become a task of their own."""
        files, pixels, last = {}, 0, perf_counter()
        for done, position in enumerate(positions):
            if pixels > _READ_PIXELS:
                rest = positions[done:]
                self._submit(batch, [(picked(table.rows, rest), self._planning(table, rest))])
                break
            own.rows, opened = (row := table.rows[position],), {}
            requests = batch.requests[row] or requests_for(table, position, self._store)
            try:
                for key, own.reading in requests.items():
                    opened[key] = source = own.reading.open()
                    pixels += _to_decode(source)
                files[position] = opened
            except Exception as error:
                table.results.failures[row] = error
            batch.read_seconds[row], last = (now := perf_counter()) - last, now
        return files

    def _runs(self, jobs: list[Job]) -> list[list[Job]]:
        """Jobs for the same rows, cut into runs that are worth a thread's while."""
        if not jobs:
            return []
        pixels = sum(np.array(list(map(_to_decode, job.sources))) for job in jobs) + np.ones(1)
        has_steps = any(job.programs.steps for job in jobs)
        if self._backend.name == "cpu":
            pixels += sum(job.programs.passes.middle.prod(2).sum(1) for job in jobs)
        count = math.ceil((total := pixels.sum()) / _RUN_PIXELS)
        if count == 1 and not has_steps:
            return [jobs]
        middles = (pixels.cumsum() - pixels / 2) * max(count, len(self.threads)) // total
        return [
            [job.take(np.array(at)) for job in jobs] for at in groups(middles.tolist()).values()
        ]

    def _finish(self, batch: Batch) -> None:
        began, work, fetched = perf_counter(), batch.work, batch.fetched
        if work is None or fetched is None:
            return
        try:
            work.finish()
            if self._collates_to is not None:
                batch.hand_over()
        except BaseException as error:
            fetched.error = error
        batch.finish_seconds = (finished := perf_counter()) - began
        is_whole = not (fetched.failures or fetched.error or batch.request.is_spare)
        if self._collates_to is not None and is_whole:
            # Whatever fails here fails again on the iterating thread, which reports it.
            with contextlib.suppress(Exception):
                fetched.collated = collate(batch.samples, fetched.indices, self._collates_to)
                fetched.is_collated = True
                batch.results.clear()
            batch.collate_seconds = perf_counter() - finished
        batch.is_done = True
        batch.wakeups.put(None)

    def is_compiling(self) -> bool:
        return any(is_compiling(own.ident) for own in self.threads)

    def stop(self) -> None:
        self._is_closed = True
        _pools.discard(self)
        self.generators.put(None)
        self._tokens.put(False)

    def join(self, patience: float) -> None:
        self._running.join(patience)


def _to_decode(source: Opened) -> int:
    return 0 if source.is_decoded else source.header.height * source.header.width


def _render(jobs: list[Job], own: RenderThread) -> None:
    work, rows = own.batch.work if own.batch else None, jobs[0].rows.tolist()
    if work is None:
        return

    def add(positions: list[int]) -> None:
        for job in jobs:
            work.add(job if len(positions) == len(job) else job.take(np.array(positions)))

    def fail(position: int, error: Exception) -> None:
        jobs[0].results.failures[rows[position]] = error

    in_tables(list(range(len(rows))), add, fail)


@contextlib.contextmanager
def rendering_paused() -> Iterator[None]:
    """ThreadPause every pool between tasks, so that a fork copies no lock in a held state."""
    deadline = time.monotonic() + _LONGEST_PAUSE_SECONDS
    with contextlib.ExitStack() as held:
        for own in [own for pool in list(_pools) for own in pool.threads]:
            if own.busy.acquire(timeout=max(0.0, deadline - time.monotonic())):
                held.callback(own.busy.release)
        yield
