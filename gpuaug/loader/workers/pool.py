"""Worker processes: the pool that the main process holds, and what each worker runs.

torch's own iterator cannot serve here: it blocks for one batch at a time, and can neither say
where a worker is stuck nor give one up promptly.
"""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import itertools
import os
import pickle
import random
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import ForkingPickler
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data._utils import worker as torch_worker

from gpuaug.loader.batch import Batch
from gpuaug.loader.failures import shortage_remedy
from gpuaug.loader.rendering import rendering_paused
from gpuaug.loader.threads import PATIENCE_SECONDS, ThreadPause, Threads
from gpuaug.loader.workers import transport
from gpuaug.loader.workers.fetching import (
    NO_ROW,
    Fetched,
    Fetcher,
    FetchOptions,
    FetchRequest,
    shard_pipe,
)
from gpuaug.loader.workers.steps import CLOSED, StepClient, StepServer

STACK_SIGNAL = getattr(signal, "SIGURG", None)
"""Asks a worker for its stack. It is ignored by default, so an early one kills nothing."""

# The columns of a worker's row in the status table, which it shares with the main process.
ROW, REQUEST, STOP = range(3)
NO_REQUEST = -1

_REMEDIES = {
    "SIGKILL": "That is usually the system ending it for lack of memory: lower num_workers, "
    "prefetch_factor or batch_size, or return gpuaug.Image(path) in place of pixels.",
    "SIGBUS": f"That usually means that shared memory ran out. {transport.SHARED_MEMORY_REMEDY}",
}
_USUAL_REMEDY = "Look above for what it printed, or run with num_workers=0 to see the fault here."


class WorkerSetup(NamedTuple):
    options: FetchOptions
    worker_init_fn: Callable[[int], None] | None
    base_seed: int
    workers: int
    rank: int
    ranks: int

    def __reduce__(self) -> tuple[Any, ...]:
        # With spawn, `leaves`, collate_fn and a transform's steps may still be lambdas.
        is_local = "<" in getattr(self.options.collate_fn, "__qualname__", "")
        names = "leaves", "marker", *["collate_fn"] * is_local
        by_value: Any = {name: transport.ByValue(getattr(self.options, name)) for name in names}
        return WorkerSetup, (self.options._replace(**by_value), *self[1:])


class WorkerRequest(NamedTuple):
    """A batch of the pass `stream` to fetch, or with no `batch` the news that the pass is over."""

    stream: int
    request_id: int = NO_REQUEST
    batch: FetchRequest | None = None
    pipe_seed: int | None = None


class FetchLocation(NamedTuple):
    """The batch and row that some part of a feed is busy with."""

    batch: Batch | None
    row: int
    place: str
    stack: str
    step: str | None = None
    """The untranslated step and its file, if it is busy with that instead."""


class Worker(NamedTuple):
    process: Any
    pipe: Connection
    stacks: Connection


class Pool:
    """Serves any number of passes at once. One thread sends requests, and one takes the answers."""

    def __init__(self, setup: WorkerSetup, context: Any) -> None:
        self.setup, self._context = setup, context or torch.multiprocessing
        self.is_closed = False
        self.in_flight: dict[int, Batch] = {}
        self.request_ids = itertools.count()
        self._workers: list[Worker] = []
        self._threads = Threads()
        self.pause, self.steps = ThreadPause(), StepClient()
        self._outbox: SimpleQueue[tuple[int, Any] | None] = SimpleQueue()
        self._lost: int | Exception | None = None
        self._states = np.zeros((0, 3), np.int64)

    def start(self) -> None:
        if self._workers:  # Kept from an earlier pass.
            return
        status = torch.tensor([[NO_ROW, NO_REQUEST, 0]] * self.setup.workers, device="cpu")
        with contextlib.suppress(RuntimeError):  # Unshared, it only leaves messages less exact.
            status.share_memory_()
        self._states = status.numpy()
        with rendering_paused():
            for number in range(self.setup.workers):
                self._start(number, status)
        self._threads.start("send", self._send)
        self._threads.start("take", self._take)

    def _start(self, number: int, status: torch.Tensor) -> None:
        context = self._context
        (pipe, their_pipe), (stacks, their_stacks) = context.Pipe(), context.Pipe(duplex=False)
        calls, their_calls = context.Pipe()
        self.steps.idle.put((number, calls))
        arguments = self.setup, number, their_pipe, their_calls, their_stacks, status
        process = context.Process(target=_serve, args=arguments, daemon=True)
        with their_pipe, their_calls, their_stacks:
            process.start()
        self._workers.append(Worker(process, pipe, stacks))

    @property
    def is_sound(self) -> bool:
        return not self.is_closed and self._lost is None

    def post(self, worker: int, request: WorkerRequest | None) -> None:
        self._outbox.put((worker, ForkingPickler.dumps(request)))

    def _send(self) -> None:
        for worker, message in iter(self._outbox.get, None):
            self.pause.wait()
            with contextlib.suppress(OSError):  # The other thread reports a worker that has gone.
                self._workers[worker].pipe.send_bytes(message)

    def _take(self) -> None:
        pipes: dict[Any, int] = {worker.pipe: at for at, worker in enumerate(self._workers)}
        with contextlib.suppress(OSError, ValueError):  # Closed meanwhile.
            while pipes:
                for pipe in wait(list(pipes), timeout=1.0):
                    try:
                        self._deliver(pipe.recv_bytes())  # type: ignore[union-attr]
                    except (EOFError, OSError, TypeError):
                        self._lose(pipes.pop(pipe))

    def _deliver(self, message: bytes) -> None:
        if not self.is_sound:
            return
        try:
            request_id, fetched = pickle.loads(message)
        except Exception as error:
            self._lose(error.with_traceback(None))  # Its frames hold a socket open.
        else:
            if (batch := self.in_flight.pop(request_id, None)) is not None:
                batch.deliver(fetched)

    def _lose(self, reason: int | Exception) -> None:
        if self._lost is None:
            self._lost = reason
        for batch in list(self.in_flight.values()):
            batch.wakeups.put(None)

    def check(self) -> None:
        if self.is_closed:
            raise RuntimeError(CLOSED)
        if isinstance(self._lost, Exception):
            time.sleep(0.2)  # A worker that dies takes its unclaimed shared memory with it.
        for number, worker in enumerate(self._workers):
            if number == self._lost or not worker.process.is_alive():
                raise RuntimeError(self._exit_message(number))
        if isinstance(self._lost, Exception):
            raise RuntimeError(
                f"A batch could not be taken from its worker ({self._lost}). "
                + (shortage_remedy(self._lost) or _USUAL_REMEDY)
            ) from self._lost

    def _exit_message(self, number: int) -> str:
        process = self._workers[number].process
        process.join(PATIENCE_SECONDS)
        code = process.exitcode or 0
        name = next((known.name for known in signal.Signals if known == -code), None)
        how = f"was killed by {name}" if name else f"ended with status {code}"
        batch, row = self._busy_with(number)
        indices = batch.request.indices if batch else ()
        if 0 <= row < len(indices) and indices[row] is not None:
            how += f" while fetching dataset[{indices[row]!r}]"
        elif step := self._step_in(number):
            how += f" while running {step}"
        return (
            f"DataLoader worker {number} (pid {process.pid}) exited unexpectedly: it {how}. "
            + _REMEDIES.get(name or "", _USUAL_REMEDY)
        )

    def _busy_with(self, number: int) -> tuple[Batch | None, int]:
        state = self._states[number]
        return self.in_flight.get(int(state[REQUEST])), int(state[ROW])

    def _step_in(self, number: int) -> str | None:
        calls, (batch, row) = self.steps.running.get(number), self._busy_with(number)
        if calls is None or batch is not None or not 0 <= row < len(calls.rows):
            return None
        return " on ".join([calls.name, *calls.sources[row : row + 1]])

    def locate(self, number: int) -> FetchLocation:
        worker, stack = self._workers[number], b""
        place = f"worker {number} (pid {worker.process.pid})"
        with contextlib.suppress(OSError):
            if STACK_SIGNAL is not None and worker.process.is_alive():
                os.kill(worker.process.pid, STACK_SIGNAL)
                while worker.stacks.poll(0.1 if stack else 1.0):
                    if not (part := os.read(worker.stacks.fileno(), 65536)):
                        break
                    stack += part
        # faulthandler lists the innermost call first, under a heading.
        frames = stack.decode(errors="replace").splitlines(keepends=True)[12:0:-1]
        return FetchLocation(
            *self._busy_with(number), place, "".join(frames), self._step_in(number)
        )

    def close(self, patience: float = PATIENCE_SECONDS) -> None:
        # With no thread to tell them, workers would only be waited for in vain.
        patience, self.is_closed = patience if self._threads else 0.0, True
        self._states[:, STOP] = 1
        for number in range(len(self._workers)):
            self.post(number, None)
        self._outbox.put(None)
        deadline = time.monotonic() + patience
        for process, _, _ in self._workers:
            process.join(max(0.0, deadline - time.monotonic()))
            if process.is_alive():
                process.kill()
                process.join(PATIENCE_SECONDS)
        self.steps.close()
        self._threads.join()
        workers, self._workers = self._workers, []
        for process, pipe, stacks in workers:
            pipe.close()
            stacks.close()
            with contextlib.suppress(ValueError):  # Stuck in the kernel, where no signal reaches.
                process.close()
        for batch in list(self.in_flight.values()):
            batch.wakeups.put(None)
        self.in_flight.clear()
        self._states = self._states.copy()


def _serve(
    setup: WorkerSetup,
    worker: int,
    pipe: Connection,
    calls: Connection,
    stacks: Connection,
    status: Any,
) -> None:
    state = memoryview(status[worker].numpy())
    _take_over_process(stacks)
    Threads().start("orphan", _exit_if_abandoned, os.getppid(), state)
    steps = StepServer(calls, state, worker)
    problem = _initialise(setup, worker)
    fetchers: dict[int, Fetcher] = {}
    with contextlib.suppress(EOFError, ConnectionError):  # The main process has gone.
        while not state[STOP]:
            if calls in wait([calls, pipe]):  # These are for earlier batches.
                steps.answer()
                continue
            if (request := pipe.recv()) is None or state[STOP]:
                break
            if request.batch is None:
                if ended := fetchers.pop(request.stream, None):
                    ended.close()
                continue
            if request.stream not in fetchers:
                fetchers[request.stream] = Fetcher(setup.options, state, request.pipe_seed, worker)
            state[REQUEST] = request.request_id
            fetched = problem or fetchers[request.stream].fetch(request.batch)
            pipe.send_bytes(transport.pack(request.request_id, fetched, worker, steps.inherited))
            state[REQUEST] = NO_REQUEST
            fetched.failures.clear()  # Their tracebacks hold frames that hold them in turn.
            del fetched


def _take_over_process(stacks: Connection) -> None:
    # Collecting what a fork inherited would copy its pages, and close the parent's loaders.
    gc.freeze()
    # Ctrl-C reaches the whole process group, and is the main process's to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if STACK_SIGNAL is not None:  # faulthandler answers even while the GIL is held.
        faulthandler.register(STACK_SIGNAL, stacks.fileno(), all_threads=False)


def _exit_if_abandoned(parent: int, state: memoryview) -> None:
    while os.getppid() == parent and not state[STOP]:
        time.sleep(1.0)
    # The pool ends its workers sooner, unless Ctrl-C came before it had noted this one.
    time.sleep(PATIENCE_SECONDS if state[STOP] else 0)
    os._exit(1)


def _initialise(setup: WorkerSetup, worker: int) -> Fetched | None:
    """Seed and set up as torch's workers do. Returns the answer to every request if that fails."""
    seed, dataset = setup.base_seed + worker, setup.options.dataset
    torch.set_num_threads(1)
    random.seed(seed)
    torch.manual_seed(seed)
    np.random.seed(torch_worker._generate_state(setup.base_seed, worker))
    torch_worker._worker_info = torch_worker.WorkerInfo(
        id=worker, num_workers=setup.workers, seed=seed, dataset=dataset
    )
    try:
        shard_pipe(dataset, setup.ranks, setup.rank, setup.workers, worker)
        if setup.worker_init_fn is not None:
            setup.worker_init_fn(worker)
    except Exception as error:
        return Fetched(error=error)
    return None
