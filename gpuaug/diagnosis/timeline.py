"""What `diagnose` keeps of a run, in bounded memory."""

from __future__ import annotations

import contextlib
import mmap
from collections import deque
from pathlib import Path
from typing import Any

from gpuaug.loader.monitor.recorder import Span

_MOST_SPANS = 512
_RECENT_WAITS = 1024
_FIRST_MEMORY_READING = 4


class Timeline:
    """`spans` leave out each pass's first batch, and book all waiting to the dataset."""

    def __init__(self) -> None:
        self.workers = self.batches = self.samples = self.passes = 0
        self.first_wait = self.later_first_waits = self.computing = 0.0
        self.spans: list[Span] = []
        self.waits: deque[tuple[int, float]] = deque(maxlen=_RECENT_WAITS)
        """The latest waits, each with its batch's place in its pass."""
        self.memory: list[tuple[int, int]] = []
        """Counts of batches, ever further apart, and the bytes in use then."""
        self._place = 0
        self._span_rounds = 1

    def add_start(self, samples: int, waited: float) -> None:
        if self.passes:
            self.later_first_waits += waited
        else:
            self.first_wait = waited
        self.passes, self._place = self.passes + 1, 0
        self.batches, self.samples = self.batches + 1, self.samples + samples

    def add(self, samples: int, waited: float, computed: float, step: float) -> None:
        """`computed` is the part of the wait for which this thread was running."""
        self.batches, self.samples = self.batches + 1, self.samples + samples
        self.computing += computed
        self._place += 1
        self.waits.append((self._place, waited))
        span, spans = Span(1, samples, samples, waited, step, dataset=waited), self.spans
        # Workers deliver in bursts, so a span covers whole rounds of them.
        if spans and spans[-1].batches < self._span_rounds * max(1, self.workers):
            span = spans.pop().plus(span)
        elif len(spans) == _MOST_SPANS:
            self.spans = spans = list(map(Span.plus, spans[::2], spans[1::2]))
            self._span_rounds *= 2
        spans.append(span)

    def mind_memory(self, workers: Any) -> None:
        due = 1.25 * self.memory[-1][0] if self.memory else _FIRST_MEMORY_READING
        if self.batches >= due:
            pids = [getattr(w, "pid", None) for w in workers] if isinstance(workers, list) else []
            self.memory.append((self.batches, _own_bytes() + sum(map(_private_bytes, pids))))


def _own_bytes() -> int:
    """Resident memory that no file backs. It is 0 where there is no /proc."""
    with contextlib.suppress(OSError):
        _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
        return (resident - shared) * mmap.PAGESIZE
    return 0


def _private_bytes(pid: int | None) -> int:
    """A worker's resident size would hide the pages that it copies from its parent."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
            if line.startswith("Private_Dirty:"):
                return 1024 * int(line.split()[1])
    return 0
