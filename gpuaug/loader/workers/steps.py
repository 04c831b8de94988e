"""Has the workers run the steps that have no translation, beside the training loop.

The render threads still read, cache and compute all that comes before and after such a step. Each
worker has a pipe for these calls, which one thread uses at a time.
"""

from __future__ import annotations

import contextlib
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any

from gpuaug._errors import warn_once
from gpuaug.loader.workers import transport
from gpuaug.loader.workers.fetching import NO_ROW
from gpuaug.translation.remote import Calls, Step, known
from gpuaug.translation.seeding import seeded_calls

CLOSED = "The loader's workers were closed during this pass. Start another."


class StepClient:
    """The main process's end. `running` has each busy worker's calls, the oldest first."""

    is_closed = False

    def __init__(self) -> None:
        self.running: dict[int, Calls] = {}
        self.idle: SimpleQueue[tuple[int, Connection] | None] = SimpleQueue()

    def run(self, is_wanted: Callable[[], bool], step: Step, calls: Calls) -> list[Any]:
        """Each row's results, or none if the step cannot get to a worker."""
        message, worker = transport.dumps((step.token, calls)), self.idle.get()
        try:
            answer = worker and is_wanted() and self._ask(*worker, message, step, calls)
        finally:
            self.idle.put(worker)
            if self.is_closed:
                self.close()
        if not answer:
            # No `except Exception` stops SystemExit, so it ends the thread's whole task.
            raise RuntimeError(CLOSED) if is_wanted() else SystemExit
        results, error, cause = pickle.loads(answer)
        if error is not None:
            raise error from cause
        return results

    def _ask(
        self, number: int, pipe: Connection, message: bytes, step: Step, calls: Calls
    ) -> bytes | None:
        self.running[number] = calls
        with contextlib.suppress(EOFError, OSError):
            pipe.send_bytes(message)
            if not (answer := pipe.recv_bytes()):  # It was spawned, or is older than the step.
                pipe.send_bytes(_pickled(step, calls.name))
                answer = pipe.recv_bytes()
            del self.running[number]
            return answer
        while not self.is_closed:  # The iterating thread reports a worker that has gone.
            time.sleep(0.01)
        return None

    def close(self) -> None:
        """A pipe that is in use is closed by its thread."""
        self.is_closed = True
        with contextlib.suppress(Empty):
            while True:
                if worker := self.idle.get_nowait():
                    worker[1].close()
        self.idle.put(None)


def _pickled(step: Step, name: str) -> bytes:
    try:
        return pickle.dumps(step)
    except Exception as error:
        with contextlib.suppress(Warning):  # Even as an error, it must not leave a worker waiting.
            warn_once(f"{name} cannot be pickled ({error}), so it runs here and not in workers.")
        return pickle.dumps(None)


class StepServer:
    """A worker's end. It keeps the row that it is busy with in `at[0]`, for the watchdog."""

    def __init__(self, pipe: Connection, at: Any, worker: int) -> None:
        self._pipe, self._at, self._worker = pipe, at, worker
        self._steps, self.inherited = dict(known), set(known)

    def answer(self) -> None:
        message = self._pipe.recv_bytes()
        try:
            answer = transport.dumps((self._results(*pickle.loads(message)), None, None))
        except Exception as error:
            chain = (e and transport.portable(e, self._worker) for e in (error, error.__cause__))
            answer = pickle.dumps((None, *chain))
        self._at[0] = NO_ROW
        self._pipe.send_bytes(answer)

    def _results(self, token: int | bytes, calls: Calls) -> list[Any]:
        step = pickle.loads(token) if isinstance(token, bytes) else self._steps.get(token)
        if step is None:
            self._pipe.send_bytes(b"")
            step = self._steps[token] = self._pipe.recv()
        if step is None:
            return []
        return seeded_calls(partial(calls.run, step.function), self._noted(calls.rows))

    def _noted(self, rows: Sequence[Any]) -> Iterator[Any]:
        for at, row in enumerate(rows):
            self._at[0] = at
            yield row
