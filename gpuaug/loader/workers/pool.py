"""Worker processes, seen from the main one.

torch's own iterator cannot serve here: it blocks for one batch at a time, and can neither say
where a worker is stuck nor give one up promptly.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import signal
import threading
import time
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import ForkingPickler
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch

from gpuaug.loader.batch import Batch
from gpuaug.loader.rendering import rendering_paused
from gpuaug.loader.threads import BRIEF_SECONDS, PATIENCE_SECONDS, Hold, join_all, start_thread
from gpuaug.loader.workers import worker as in_worker
from gpuaug.loader.workers.feeds import FetchLocation
from gpuaug.loader.workers.fetching import NO_ROW
from gpuaug.loader.workers.transport import SHARED_MEMORY_REMEDY
from gpuaug.loader.workers.worker import (
    NO_TICKET,
    ROW,
    STACK_SIGNAL,
    STOP,
    TICKET,
    Setup,
    WorkerRequest,
)

_REMEDIES = {
    "SIGKILL": "That is usually the system ending it for lack of memory: lower num_workers, "
    "prefetch_factor or batch_size, or return gpuaug.Image(path) in place of pixels.",
    "SIGBUS": f"That usually means that shared memory ran out. {SHARED_MEMORY_REMEDY}",
}
_USUAL_REMEDY = "Look above for what it printed, or run with num_workers=0 to see the fault here."


class Worker(NamedTuple):
    process: Any
    line: Connection
    stacks: Connection


class Pool:
    """Serves any number of passes at once. One thread sends requests, and one takes the answers."""

    def __init__(self, setup: Setup, context: Any) -> None:
        self.setup = setup
        self.is_closed = False
        self.open_tickets: dict[int, Batch] = {}
        self.tickets = itertools.count()
        self._workers: list[Worker] = []
        self._threads: list[threading.Thread] = []
        self.hold = Hold()
        self._outbox: SimpleQueue[tuple[int, Any] | None] = SimpleQueue()
        self._lost: int | Exception | None = None
        self._board = torch.tensor([[NO_ROW, NO_TICKET, 0]] * setup.workers, device="cpu")
        with contextlib.suppress(RuntimeError):  # Unshared, it only leaves messages less exact.
            self._board.share_memory_()
        self._states = self._board.numpy()
        try:
            with rendering_paused():
                for number in range(setup.workers):
                    self._start(context or torch.multiprocessing, number)
        finally:
            self._threads += [start_thread("send", self._send), start_thread("take", self._take)]
            if len(self._workers) < setup.workers:
                self.close(0.0)

    def _start(self, context: Any, number: int) -> None:
        (line, their_line), (stacks, their_stacks) = context.Pipe(), context.Pipe(duplex=False)
        arguments = self.setup, number, their_line, their_stacks, self._board
        process = context.Process(target=in_worker.serve, args=arguments, daemon=True)
        with their_line, their_stacks:
            process.start()
        self._workers.append(Worker(process, line, stacks))

    @property
    def is_sound(self) -> bool:
        return not self.is_closed and self._lost is None

    def post(self, worker: int, request: WorkerRequest | None) -> None:
        self._outbox.put((worker, ForkingPickler.dumps(request)))

    def _send(self) -> None:
        for worker, message in iter(self._outbox.get, None):
            self.hold.sit_out()
            with contextlib.suppress(OSError):  # The other thread reports a worker that has gone.
                self._workers[worker].line.send_bytes(message)

    def _take(self) -> None:
        lines: dict[Any, int] = {worker.line: at for at, worker in enumerate(self._workers)}
        while lines:
            try:
                ready = wait(list(lines), timeout=1.0)
            except (OSError, ValueError):  # Closed meanwhile.
                return
            for line in ready:
                if not self._take_one(line, lines[line]):
                    del lines[line]

    def _take_one(self, line: Any, worker: int) -> bool:
        try:
            message = line.recv_bytes()
        except (EOFError, OSError, TypeError):
            self._lose(worker)
            return False
        if self.is_sound:
            try:
                ticket, fetched = pickle.loads(message)
            except Exception as error:
                self._lose(error.with_traceback(None))  # Its frames hold a socket open.
            else:
                if (batch := self.open_tickets.pop(ticket, None)) is not None:
                    batch.deliver(fetched)
        return True

    def _lose(self, reason: int | Exception) -> None:
        if self._lost is None:
            self._lost = reason
        for batch in list(self.open_tickets.values()):
            batch.bell.put(None)

    def check(self) -> None:
        if self.is_closed:
            raise RuntimeError("The loader's workers were closed during this pass. Start another.")
        if isinstance(self._lost, Exception):
            time.sleep(0.2)  # A worker that dies takes its unclaimed shared memory with it.
        for number, worker in enumerate(self._workers):
            if number == self._lost or not worker.process.is_alive():
                raise RuntimeError(self._obituary(number))
        if isinstance(self._lost, Exception):
            raise RuntimeError(
                f"A batch could not be taken from its worker ({self._lost}). If too many files "
                "are open, raise `ulimit -n`, or clone() the tensors that you keep from batches."
            ) from self._lost

    def _obituary(self, number: int) -> str:
        process = self._workers[number].process
        process.join(PATIENCE_SECONDS)
        code = process.exitcode or 0
        name = next((known.name for known in signal.Signals if known == -code), None)
        how = f"was killed by {name}" if name else f"ended with status {code}"
        batch, row = self._busy_with(number)
        indices = batch.order.indices if batch else ()
        if 0 <= row < len(indices) and indices[row] is not None:
            how += f" while fetching dataset[{indices[row]!r}]"
        return (
            f"DataLoader worker {number} (pid {process.pid}) exited unexpectedly: it {how}. "
            + _REMEDIES.get(name or "", _USUAL_REMEDY)
        )

    def _busy_with(self, number: int) -> tuple[Batch | None, int]:
        state = self._states[number]
        return self.open_tickets.get(int(state[TICKET])), int(state[ROW])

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
        return FetchLocation(*self._busy_with(number), place, "".join(frames))

    def close(self, patience: float = PATIENCE_SECONDS) -> None:
        if self.is_closed:
            return
        self.is_closed = True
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
        join_all(self._threads)
        for process, line, stacks in self._workers:
            line.close()
            stacks.close()
            with contextlib.suppress(ValueError):  # Stuck in the kernel, where no signal reaches.
                process.close()
        for batch in list(self.open_tickets.values()):
            batch.bell.put(None)
        self.open_tickets.clear()
        self._states = self._states.copy()
        del self._board


class PoolFeed:
    """One pass's use of a pool. Batches go to the workers in turn, as they do in torch."""

    def __init__(
        self, pool: Pool, is_kept: bool, depth: int, in_order: bool, pipe_seed: int | None
    ) -> None:
        self._pool, self._is_kept, self._in_order = pool, is_kept, in_order
        self._stream, self._pipe_seed = next(pool.tickets), pipe_seed
        self._workers = list(range(pool.setup.workers))
        self._last, self.hold = -1, pool.hold
        self.depth = depth * len(self._workers)

    def submit(self, batch: Batch) -> None:
        if batch.worker is None:
            batch.worker = self._last = self._next_worker()
        ticket = next(self._pool.tickets)
        self._pool.open_tickets[ticket] = batch
        self._pool.post(
            batch.worker, WorkerRequest(self._stream, ticket, batch.order, self._pipe_seed)
        )

    def _next_worker(self) -> int:
        in_turn = sorted(self._workers, key=lambda worker: worker <= self._last)
        if self._in_order:
            return in_turn[0]
        return min(in_turn, key=[b.worker for b in list(self._pool.open_tickets.values())].count)

    def end_stream(self, batch: Batch) -> bool:
        self._workers = [worker for worker in self._workers if worker != batch.worker]
        return not self._workers

    def check(self) -> None:
        self._pool.check()

    def locate(self, batch: Batch) -> FetchLocation | None:
        is_held = batch.fetched is None and not self._pool.is_closed
        return self._pool.locate(batch.worker) if is_held and batch.worker is not None else None

    def close(self, patience: float) -> None:
        pool = self._pool
        if self._is_kept and patience > BRIEF_SECONDS and pool.is_sound:
            for worker in range(pool.setup.workers):
                pool.post(worker, WorkerRequest(self._stream))
        else:
            pool.close(patience if pool.is_sound else 0.0)
