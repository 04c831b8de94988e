"""Adds up where a loader's time goes, in bounded memory. `stats.py` makes sense of it."""

from __future__ import annotations

import operator
from typing import NamedTuple

from gpuaug._errors import warn_once
from gpuaug.loader.batch import Batch

_MOST_SPANS = 512
_MOST_SLOW_FILES = 5
# These are under way while kernels load and compile, which tells nothing about the run.
WARM_UP_BATCHES = 3
_SLOW_SAMPLE_SECONDS = 0.002
_SLOW_FOR_SECONDS = 0.2


class Span(NamedTuple):
    """Sums over consecutive batches. All but the first three are seconds.

    `waiting` and `consumer` leave out each pass's first batch, and cover `stepped` samples.
    """

    batches: int = 0
    samples: int = 0
    stepped: int = 0
    waiting: float = 0.0
    consumer: float = 0.0
    dataset: float = 0.0
    storage: float = 0.0
    decode: float = 0.0
    augment: float = 0.0
    collate: float = 0.0

    def plus(self, other: Span) -> Span:
        return Span._make(map(operator.add, self, other))


class History:
    """A run's waits for first batches, and its `spans`, which are merged when they are many."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.passes, self.workers, self._span_rounds = 0, 0, 1
        self.first_wait = self.later_first_waits = 0.0

    def note_start(self, waited: float) -> None:
        if self.passes:
            self.later_first_waits += waited
        else:
            self.first_wait = waited
        self.passes += 1

    def append(self, span: Span, batches_a_round: int = 1) -> None:
        spans = self.spans
        if spans and spans[-1].batches < self._span_rounds * batches_a_round:
            span = spans.pop().plus(span)
        elif len(spans) == _MOST_SPANS:
            spans[:] = map(Span.plus, spans[::2], spans[1::2])
            self._span_rounds *= 2
        spans.append(span)


class Recorder(History):
    """Fed once a batch, on the iterating thread."""

    def __init__(self) -> None:
        super().__init__()
        self.warm_up = Span()
        self.slowest: dict[str, float] = {}
        self.threads, self.decodes_late = 0, False
        self._slow_floor = 0.0
        self._slow_batches, self._slow_seconds = 0, 0.0

    def add(
        self, batch: Batch, samples: int, waited: float, step: float | None, collating: float
    ) -> None:
        """`step` is the user's time since the last batch, and None at the start of a pass."""
        assert batch.fetched is not None
        storage, decode = float(batch.read_seconds.sum()), float(batch.results.decode_seconds.sum())
        augment = max(0.0, sum(batch.task_seconds) - storage - decode)
        self._note_slow_files(batch)
        # DALI decodes when the batch is finished, where the other backends only augment.
        decode += batch.finish_seconds * self.decodes_late
        augment += batch.finish_seconds * (not self.decodes_late)
        if step is None:
            self.note_start(waited)
        pace = (0, 0.0, 0.0) if step is None else (samples, waited, step)
        span = Span(1, samples, *pace, batch.fetched.seconds, storage, decode, augment, collating)
        if self.warm_up.batches < WARM_UP_BATCHES:
            self.warm_up = self.warm_up.plus(span)
        else:
            self.append(span)
        if not self.workers:
            self._warn_of_slow_dataset(span, waited + (step or 0.0))

    def _note_slow_files(self, batch: Batch) -> None:
        is_warm = self.warm_up.batches == WARM_UP_BATCHES
        times = batch.read_seconds + is_warm * batch.results.decode_seconds
        for row in (-times).argsort()[:_MOST_SLOW_FILES].tolist():
            seconds = float(times[row])
            if seconds > self._slow_floor and (name := " + ".join(batch.files_of(row))):
                slowest = self.slowest
                slowest[name] = max(seconds, slowest.get(name, 0.0))
                if len(slowest) > _MOST_SLOW_FILES:
                    self._slow_floor = slowest.pop(min(slowest, key=slowest.__getitem__))

    def _warn_of_slow_dataset(self, span: Span, elapsed: float) -> None:
        if span.dataset < max(_SLOW_SAMPLE_SECONDS * span.samples, 0.2 * elapsed):
            self._slow_batches, self._slow_seconds = 0, 0.0
            return
        self._slow_batches += 1
        self._slow_seconds += span.dataset
        if self._slow_batches >= 3 and self._slow_seconds > _SLOW_FOR_SECONDS:
            warn_once(
                f"__getitem__ takes {1000 * span.dataset / max(1, span.samples):.0f} ms a sample, "
                "and runs one sample at a time. Give the loader num_workers, or return "
                "gpuaug.Image(path) and leave the pixels to transform=.",
                key="slow __getitem__",
            )
