"""The places where a pass's batches are fetched. The pool of workers is in `pool.py`."""

from __future__ import annotations

import threading
from queue import SimpleQueue
from typing import NamedTuple, Protocol

from gpuaug.loader.batch import Batch
from gpuaug.loader.threads import Hold, join_all, stack_of, start_thread
from gpuaug.loader.workers.fetching import NO_ROW, Fetched, Fetcher, Recipe


class FetchLocation(NamedTuple):
    """The batch and row that some part of a feed is busy with."""

    batch: Batch | None
    row: int
    place: str
    stack: str


class Feed(Protocol):
    hold: Hold
    depth: int
    """How many batches it should have in hand to stay busy."""

    def submit(self, batch: Batch) -> None:
        """Fetch the batch, now or later, and `deliver` it."""

    def end_stream(self, batch: Batch) -> bool:
        """Note that an iterable dataset ran out at this batch. True if no stream is left."""

    def check(self) -> None:
        """Raise if a batch can no longer come."""

    def locate(self, batch: Batch) -> FetchLocation | None:
        """What keeps this batch from being fetched."""

    def close(self, patience: float) -> None: ...


class LocalFeed:
    """Fetches in this process: on the iterating thread, or on one that can be given up on."""

    depth = 0

    def __init__(self, recipe: Recipe, in_background: bool) -> None:
        self._at, self.hold = [NO_ROW], Hold()
        self._fetcher = Fetcher(recipe, self._at)
        self._busy: tuple[Batch, int] | None = None
        self._inbox: SimpleQueue[Batch | None] = SimpleQueue()
        self._is_closed = False
        self._threads = [start_thread("fetch", self._serve)] if in_background else []
        if not in_background:
            self._fetcher.open()

    def submit(self, batch: Batch) -> None:
        if self._threads:
            self._inbox.put(batch)
        else:
            self._fetch(batch)

    def _fetch(self, batch: Batch) -> None:
        self._busy = batch, threading.get_ident()
        try:
            batch.deliver(self._fetcher.fetch(batch.order))
        finally:
            self._busy = None

    def _serve(self) -> None:
        while (batch := self._inbox.get()) is not None and not self._is_closed:
            self.hold.sit_out()
            try:
                self._fetch(batch)
            except BaseException as error:  # Such as SystemExit, which must not end in silence.
                batch.deliver(Fetched(error=error))

    def end_stream(self, batch: Batch) -> bool:
        return True

    def check(self) -> None:
        """Nothing here can die unseen."""

    def locate(self, batch: Batch) -> FetchLocation | None:
        busy = self._busy
        return busy and FetchLocation(busy[0], self._at[0], "this process", stack_of(busy[1]))

    def close(self, patience: float) -> None:
        self._is_closed = True
        self._inbox.put(None)
        join_all(self._threads, patience)
