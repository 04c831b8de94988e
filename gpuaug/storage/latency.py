"""Judges from timed reads whether storage is slow enough to be read ahead."""

from __future__ import annotations

import collections
import math
import time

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
