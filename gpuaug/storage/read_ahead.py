"""Threads that read files in order before they are needed, and the timing that steers them."""

from __future__ import annotations

import collections
import math
import queue
import threading
import time
from collections.abc import Callable

from gpuaug._errors import StorageFailure
from gpuaug._redaction import name_of
from gpuaug._threads import start_thread
from gpuaug.codecs.types import Encoded
from gpuaug.storage.ranged import bytes_held
from gpuaug.storage.sources.reading import close_idle_connections

MOST_BYTES_AHEAD = 256 << 20
_IDLE_SECONDS = 5.0
_JOIN_SECONDS = 0.25
# Below this, handing a read to another thread costs about what it hides.
_SLOW_SECONDS = 0.0005
# A mean this high counts too, for storage that is quick but for a few long stalls.
_SLOW_MEAN_SECONDS = 0.005
# Copying from the page cache is work rather than waiting, and is no slower than this.
_COPY_BYTES_PER_SECOND = 1e9
_FILES_PER_SECOND_AIMED_AT = 2500
_FEWEST_IN_FLIGHT, _MOST_IN_FLIGHT = 8, 64
_FIRST_WINDOW, _WINDOW, _WINDOW_SECONDS = 8, 32, 0.25


class Latency:
    """A running verdict on storage. Threads share it with no lock: a lost sample does no harm.

    A thread that returns from any system call may wait for the GIL or for a core, which looks
    just like a slow read. So some slow-looking reads are followed by the shortest of sleeps, and
    what that overruns by is discounted.
    """

    def __init__(self) -> None:
        self.is_slow = True
        self.is_known = False
        self.depth = _FEWEST_IN_FLIGHT
        """How many reads to keep in flight."""
        self._waits: list[float] = []
        self._waited = 0.0
        self._slow_looking = 0
        self._overruns: collections.deque[float] = collections.deque([0.0], maxlen=8)

    def record(self, seconds: float, size: int) -> None:
        wait = max(0.0, seconds - size / _COPY_BYTES_PER_SECOND)
        if wait > _SLOW_SECONDS:
            self._slow_looking += 1
            if self._slow_looking % 8 == 1:
                self._overruns.append(time_to_resume())
        self._waits.append(wait)
        self._waited += wait
        window = _WINDOW if self.is_known else _FIRST_WINDOW
        # Storage that has turned slow should not be waited on for a whole window.
        is_urgent = self._waited > _WINDOW_SECONDS and not (self.is_slow and self.is_known)
        if len(self._waits) >= window or is_urgent:
            waits, self._waits, self._waited = self._waits, [], 0.0
            if waits:
                self._judge(sorted(waits))

    def _judge(self, waits: list[float]) -> None:
        overruns = sorted(self._overruns)
        # A read makes several system calls, and may be held up after each.
        contention = 3 * overruns[len(overruns) * 3 // 4]
        usual, mean = waits[len(waits) * 3 // 4], sum(waits) / len(waits)
        is_slow = usual - contention > _SLOW_SECONDS or mean - contention > _SLOW_MEAN_SECONDS
        # A busy machine can hide slow storage, but cannot make it look quick.
        if self.is_slow and self.is_known and waits[len(waits) // 4] > 4 * _SLOW_SECONDS:
            is_slow = True
        wanted = math.ceil(max(usual, mean) * _FILES_PER_SECOND_AIMED_AT) if is_slow else 0
        self.depth = min(_MOST_IN_FLIGHT, max(_FEWEST_IN_FLIGHT, wanted))
        self.is_slow, self.is_known = is_slow, True


def time_to_resume() -> float:
    """How long this thread takes to run again after giving up the GIL and its core."""
    began = time.perf_counter()
    time.sleep(1e-6)
    return time.perf_counter() - began


class Ticket:
    """One read. It is queued, then perhaps begun by the pool, and at last taken or dropped."""

    __slots__ = ("_freed", "done", "is_begun", "is_wanted", "result", "size", "source")

    def __init__(self, source: str, freed: collections.deque[int]) -> None:
        self.size = 0
        self._freed = freed
        self.source = source
        self.is_begun = False
        self.is_wanted = True
        self.result: Encoded | BaseException | None = None
        self.done = threading.Lock()
        self.done.acquire()

    def empty(self) -> Encoded | BaseException | None:
        """Give up the result, and its share of the bound on bytes."""
        result, size = self.result, self.size
        self.result, self.size, self.is_wanted = None, 0, False
        if size:
            self._freed.append(size)
        return result

    # A request that is dropped without being cancelled must not shrink the bound for good.
    __del__ = empty


class ReadAhead:
    """Keeps `latency.depth` reads in flight, while their bytes stay within a bound.

    Nobody ever waits for the queue: taking a read that has not begun does it on the spot.
    """

    def __init__(self, read: Callable[[str], Encoded]) -> None:
        self.latency = Latency()
        self._read = read
        # Reentrant, since the garbage collector may close a loader on a thread that holds it.
        self._lock = threading.RLock()
        self._queued: collections.deque[Ticket] = collections.deque()
        self._in_flight: set[Ticket] = set()
        # There is a thread for each read in flight, so nothing waits here. None wakes one to end.
        self._inbox: queue.SimpleQueue[Ticket | None] = queue.SimpleQueue()
        self._threads: set[threading.Thread] = set()
        self._held = 0
        self._freed: collections.deque[int] = collections.deque()
        self._usual_size = 0.0
        self._is_resting = False

    def read(self, source: str) -> Encoded:
        """Read on this thread, and learn from the time it takes."""
        began = time.perf_counter()
        data = self._read(source)
        self.latency.record(time.perf_counter() - began, size := bytes_held(data))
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

    def take(self, ticket: Ticket) -> Encoded:
        with self._lock:
            is_begun = ticket.is_wanted = ticket.is_begun and ticket.is_wanted
        if not is_begun:
            return self.read(ticket.source)
        ticket.done.acquire()
        result = self.drop(ticket)
        if result is not None and not isinstance(result, BaseException):
            return result
        try:
            raise result or StorageFailure("the read was called off.", name_of(ticket.source))
        finally:
            del result  # The traceback holds this frame, which would make a cycle.

    def drop(self, ticket: Ticket) -> Encoded | BaseException | None:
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
            elif self._has_room() and self._has_thread() and self._queued:
                ticket = self._queued.popleft()
                # First, or Ctrl-C could leave a read in flight that no thread ever finishes.
                self._inbox.put(ticket)
                ticket.is_begun = True
                self._in_flight.add(ticket)
            else:
                return

    def _has_room(self) -> bool:
        count = len(self._in_flight)
        expected = self._held + (count + 1) * self._usual_size
        is_empty = not count and not self._held
        return count < self.latency.depth and (is_empty or expected <= MOST_BYTES_AHEAD)

    def _has_thread(self) -> bool:
        if len(self._threads) <= len(self._in_flight):
            try:
                start_thread("read", self._work, self._threads.add)
            except RuntimeError:  # No more may start. Those who take the reads will do them.
                return False
        return True

    def _work(self) -> None:
        while True:
            if self._serve_one() and not self._is_resting:
                continue
            with self._lock:
                others = self._threads - {threading.current_thread()}
                # A ticket may have come just after the wait ended.
                if len(others) >= len(self._in_flight):
                    self._threads = others
                    break
        if self._is_resting:
            close_idle_connections()

    def _serve_one(self) -> bool:
        try:
            ticket = self._inbox.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            ticket = None
        if ticket is None:
            return False
        result: Encoded | BaseException
        try:
            result = self.read(ticket.source)
        except BaseException as error:  # It is raised where the read is taken.
            result = error
        with self._lock:
            self._in_flight.discard(ticket)
            if ticket.is_wanted:
                ticket.result = result
                ticket.size = 0 if isinstance(result, BaseException) else bytes_held(result)
                self._held += ticket.size
                _wake(ticket)
            del result, ticket  # An error's traceback holds this frame.
            self._dispatch()
        return True

    def rest(self) -> None:
        """End the threads. One that is stuck in a read ends when that returns."""
        with self._lock:
            self._is_resting = True
            self._queued.clear()
            threads = self._threads - {threading.current_thread()}
            for _ in range(len(self._threads) - len(self._in_flight)):
                self._inbox.put(None)
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in threads:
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
