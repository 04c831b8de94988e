"""One batch on its way from the sampler to the user."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from queue import SimpleQueue
from typing import TYPE_CHECKING

from gpuaug.loader.fetching import Fetched, Task
from gpuaug.loader.order import Drawn
from gpuaug.storage.store import Request, Store, name_of

if TYPE_CHECKING:
    from gpuaug.backends.base import BatchWork

Bell = SimpleQueue[None]
"""Rung by any thread that has moved a batch on, to wake the iterating thread."""


class Batch:
    """A feed sets `fetched`, and the crew `is_done`. The iterating thread decides the rest."""

    work: BatchWork | None = None
    fetched: Fetched | None = None
    worker: int | None = None
    is_requested = is_started = is_done = False
    finish_seconds = 0.0

    def __init__(self, drawn: Drawn, task: Task, bell: Bell) -> None:
        self.drawn, self.task, self.bell = drawn, task, bell
        self.requests: list[dict[Hashable, Request] | None] = []
        self.rows: list[int] = []
        self.rows_done = itertools.count(1)
        self.seconds: dict[int, tuple[float, float, float]] = {}
        """For each rendered row: its time in reading, decoding and augmenting."""

    def deliver(self, fetched: Fetched) -> None:
        self.fetched = fetched
        self.bell.put(None)

    def request_files(self, store: Store) -> int:
        """Announce the samples' files to storage, and return how many there are."""
        assert self.fetched is not None
        request, samples = store.request, self.fetched.samples
        self.requests = [
            {key: request(*file) for key, file in sample.files().items()} if sample else {}
            for sample in samples
        ]
        self.rows = [row for row, sample in enumerate(samples) if sample]
        self.is_requested = True
        return sum(map(len, self.requests))  # type: ignore[arg-type]

    def files_of(self, row: int) -> list[str]:
        """The names of a fetched sample's files."""
        samples = self.fetched.samples if self.fetched else ()
        sample = samples[row] if row < len(samples) else None
        return [name_of(source) for source, _ in sample.files().values()] if sample else []

    def release(self) -> None:
        """Let go of the bytes and tensors, whoever may still hold the batch itself."""
        for requests in filter(None, self.requests):
            for request in requests.values():
                request.cancel()
        if self.fetched is not None:
            # Their tracebacks hold frames that hold them in turn.
            self.fetched.failures.clear()
            self.fetched.error = None
        self.requests, self.fetched, self.work = [], None, None
