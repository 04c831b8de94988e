"""A pool of threads that read files before they are needed, in the order asked for."""

from __future__ import annotations

import collections
import queue
import threading
import time
from collections.abc import Callable

from gpuaug._errors import StorageFailure
from gpuaug.storage.failures import redact
from gpuaug.storage.latency import Latency
from gpuaug.storage.sources.reading import close_idle_connections

MOST_BYTES_AHEAD = 256 << 20
_IDLE_SECONDS = 5.0
_JOIN_SECONDS = 0.25


class Ticket:
    """One read. It is queued, then perhaps begun by the pool, and at last taken or dropped."""

    __slots__ = ("_freed", "done", "is_begun", "is_wanted", "result", "size", "source")

    def __init__(self, source: str, freed: collections.deque[int]) -> None:
        self.size = 0
        self._freed = freed
        self.source = source
        self.is_begun = False
        self.is_wanted = True
        self.result: bytes | BaseException | None = None
        self.done = threading.Lock()
        self.done.acquire()

    def empty(self) -> bytes | BaseException | None:
        """Give up the result, and its share of the bound on bytes."""
        result, size = self.result, self.size
        self.result, self.size, self.is_wanted = None, 0, False
        if size:
            self._freed.append(size)
        return result

    # A request that is dropped without being cancelled must not shrink the bound for good.
    __del__ = empty


Inbox = queue.SimpleQueue[Ticket | None]


class ReadAhead:
    """Keeps `latency.depth` reads in flight, while their bytes stay within a bound.

    Nobody ever waits for the queue: taking a read that has not begun does it on the spot.
    """

    def __init__(self, read: Callable[[str], bytes]) -> None:
        self.latency = Latency()
        self._read = read
        # Reentrant, since the garbage collector may close a loader on a thread that holds it.
        self._lock = threading.RLock()
        self._queued: collections.deque[Ticket] = collections.deque()
        self._in_flight: set[Ticket] = set()
        self._threads: dict[Inbox, threading.Thread] = {}
        self._idle: list[Inbox] = []
        self._held = 0
        self._freed: collections.deque[int] = collections.deque()
        self._usual_size = 0.0
        self._is_resting = False

    def read(self, source: str) -> bytes:
        """Read on this thread, and learn from the time it takes."""
        began = time.perf_counter()
        data = self._read(source)
        self.latency.record(time.perf_counter() - began, size := len(data))
        # Quick to rise and slow to fall, since it guards the bound.
        self._usual_size += (size - self._usual_size) * (0.5 if size > self._usual_size else 0.05)
        return data

    def submit(self, source: str) -> Ticket:
        ticket = Ticket(source, self._freed)
        with self._lock:
            self._is_resting = False
            self._queued.append(ticket)
            self._dispatch()
        return ticket

    def take(self, ticket: Ticket) -> bytes:
        with self._lock:
            is_begun = ticket.is_wanted = ticket.is_begun and ticket.is_wanted
        if not is_begun:
            return self.read(ticket.source)
        ticket.done.acquire()
        result = self.drop(ticket)
        if isinstance(result, bytes):
            return result
        try:
            raise result or StorageFailure("the read was called off.", redact(ticket.source))
        finally:
            del result  # The traceback holds this frame, which would make a cycle.

    def drop(self, ticket: Ticket) -> bytes | BaseException | None:
        with self._lock:
            result = ticket.empty()
            _wake(ticket)
            self._dispatch()
        return result

    def _dispatch(self) -> None:
        while self._freed:
            self._held -= self._freed.popleft()
        while self._queued and not self._is_resting:
            if not self._queued[0].is_wanted:
                self._queued.popleft()
            elif self._has_room() and (inbox := self._free_thread()) and self._queued:
                ticket = self._queued.popleft()
                ticket.is_begun = True
                self._in_flight.add(ticket)
                inbox.put(ticket)
            else:
                return

    def _has_room(self) -> bool:
        count = len(self._in_flight)
        expected = self._held + (count + 1) * self._usual_size
        is_empty = not count and not self._held
        return count < self.latency.depth and (is_empty or expected <= MOST_BYTES_AHEAD)

    def _free_thread(self) -> Inbox | None:
        if self._idle:
            return self._idle.pop()
        inbox = Inbox()
        # A daemon, so that a read that never returns cannot keep the interpreter from exiting.
        thread = threading.Thread(target=self._work, args=(inbox,), name="gpuaug-read", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # No more threads may start. Those who take the reads will do them.
            return None
        self._threads[inbox] = thread
        return inbox

    def _work(self, inbox: Inbox) -> None:
        while self._serve_one(inbox):
            pass
        with self._lock:
            self._threads.pop(inbox, None)
        if self._is_resting:
            close_idle_connections()

    def _serve_one(self, inbox: Inbox) -> bool:
        ticket = self._next_ticket(inbox)
        if ticket is None:
            return False
        result: bytes | BaseException
        try:
            result = self.read(ticket.source)
        except BaseException as error:  # It is raised where the read is taken.
            result = error
        with self._lock:
            self._in_flight.discard(ticket)
            if ticket.is_wanted:
                ticket.result = result
                ticket.size = len(result) if isinstance(result, bytes) else 0
                self._held += ticket.size
                _wake(ticket)
            del result, ticket  # An error's traceback holds this frame.
            if self._is_resting:
                return False
            self._idle.append(inbox)
            self._dispatch()
        return True

    def _next_ticket(self, inbox: Inbox) -> Ticket | None:
        try:
            return inbox.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            with self._lock:
                if inbox in self._idle:
                    self._idle.remove(inbox)
                # A ticket may have come just after the wait ended.
                return None if inbox.empty() else inbox.get()

    def rest(self) -> None:
        """End the threads. One that is stuck in a read ends when that returns."""
        with self._lock:
            self._is_resting = True
            self._queued.clear()
            while self._idle:
                self._idle.pop().put(None)
            threads = list(self._threads.values())
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))
        close_idle_connections()

    def close(self) -> None:
        """Rest, and release anyone who waits for a read in flight."""
        with self._lock:
            self._is_resting = True
            for ticket in list(self._in_flight):
                self.drop(ticket)
        self.rest()


def _wake(ticket: Ticket) -> None:
    if ticket.done.locked():
        ticket.done.release()
