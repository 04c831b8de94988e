"""Finds the bottleneck, and the place of a slowdown, in a loader's recorded spans."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from gpuaug.loader.monitor.recorder import Span

Stage = Literal["storage", "dataset", "decode", "augment", "consumer"]

KEEPING_UP = 0.1
"""Below this share of waiting, the loader is not what limits the run."""

_SLOWDOWN = 1.5
_FEWEST_SPANS_A_SIDE = 4


class Slowdown(NamedTuple):
    """From `batch`, counted over all passes from 0, a sample takes `factor` times as long."""

    batch: int
    cause: Stage
    factor: float


class Staffing(NamedTuple):
    """How many threads share the rendering, and how many processes the fetching."""

    threads: int
    workers: int


def total(spans: Iterable[Span]) -> Span:
    return functools.reduce(Span.plus, spans, Span())


def waiting_share(span: Span) -> float:
    elapsed = span.waiting + span.consumer
    return span.waiting / elapsed if elapsed else 0.0


def loads(span: Span, staffing: Staffing) -> dict[Stage, float]:
    """Each stage's seconds a sample, divided among those who share it."""
    samples, threads = max(1, span.samples), max(1, staffing.threads)
    return {
        "storage": span.storage / threads / samples,
        "dataset": span.dataset / max(1, staffing.workers) / samples,
        "decode": span.decode / threads / samples,
        "augment": (span.augment / threads + span.collate) / samples,
        "consumer": span.consumer / max(1, span.stepped),
    }


def bottleneck(span: Span, share: float | None, staffing: Staffing) -> Stage:
    """`share` is that of waiting, or None before any step has been seen."""
    if not span.batches or (share is not None and share < KEEPING_UP):
        return "consumer"
    load = loads(span, staffing)
    rendering: tuple[Stage, ...] = ("storage", "decode", "augment")
    # The dataset works beside the threads, which do the other three in turn.
    if load["dataset"] >= sum(load[stage] for stage in rendering):
        return "dataset"
    return max(rendering, key=load.__getitem__)


def slowdown(spans: Sequence[Span], first_batch: int, staffing: Staffing) -> Slowdown | None:
    """The one lasting loss of speed that best explains the run, if there is any."""
    if len(spans) < 2 * _FEWEST_SPANS_A_SIDE:
        return None
    each = [loads(span, staffing) for span in spans]
    # Waits come in bursts, and later than their cause. The busiest stage's time does neither.
    costs = [
        max(one["consumer"], one["dataset"], one["storage"] + one["decode"] + one["augment"], 1e-9)
        for one in each
    ]
    at = _change_point(np.log(costs))
    if statistics.median(costs[at:]) < _SLOWDOWN * statistics.median(costs[:at]):
        return None
    before, after = _without_hiccups(spans[:at]), _without_hiccups(spans[at:])
    factor = _pace(after) / _pace(before) if _pace(before) else 0.0
    if factor < _SLOWDOWN:
        return None
    cause = max(each[0], key=lambda stage: _usual(each[at:], stage) - _usual(each[:at], stage))
    return Slowdown(first_batch + total(spans[:at]).batches, cause, factor)


def _without_hiccups(spans: Sequence[Span]) -> Span:
    """The sum of all but the slowest few, so that one late compilation hides nothing."""
    return total(sorted(spans, key=_pace)[: -1 - len(spans) // 20])


def _usual(each: Sequence[dict[Stage, float]], stage: Stage) -> float:
    return statistics.median(one[stage] for one in each)


def _pace(span: Span) -> float:
    return (span.waiting + span.consumer) / max(1, span.stepped)


def _change_point(values: np.ndarray) -> int:
    """Where a step up fits `values` best, by least squares."""
    count = len(values)
    places = np.arange(_FEWEST_SPANS_A_SIDE, count - _FEWEST_SPANS_A_SIDE + 1)
    sums = np.cumsum(values)[places - 1]
    rise = (values.sum() - sums) / (count - places) - sums / places
    return int(places[np.argmax(rise * np.sqrt(places * (count - places)))])
