"""What `diagnose(loader).stats()` returns, and how it is concluded."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Iterator
from typing import Any

from torch.utils import data

from gpuaug._machine import ranks_on_this_machine, usable_cores
from gpuaug.diagnosis.timeline import Timeline
from gpuaug.loader import DataLoader
from gpuaug.loader.monitor import display, verdicts
from gpuaug.loader.monitor.recorder import Span
from gpuaug.loader.monitor.verdicts import KEEPING_UP, Slowdown, Staffing, Stage
from gpuaug.storage.cache.settings import format_size

_NOTABLE_GROWTH = 64e6
_NOTABLE_START_SECONDS = 0.1
_FEWEST_ROUNDS = 3


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """A loader as seen from outside. `findings` maps the name of each oddity to a sentence.

    The speed and the waiting share leave out each pass's first batch, unless passes are short.
    """

    bottleneck: Stage
    advice: str
    batches: int
    samples: int
    images_per_second: float
    waiting_share: float
    first_batch_seconds: float
    waiting_seconds: float
    consumer_seconds: float
    slowdown: Slowdown | None
    findings: dict[str, str]

    def as_dict(self) -> dict[str, Any]:
        """Plain values that JSON can hold."""
        return dataclasses.asdict(self) | {"slowdown": self.slowdown and self.slowdown._asdict()}

    def __repr__(self) -> str:
        return display.as_text(*self._report())

    def _repr_html_(self) -> str:
        return display.as_html(*self._report())

    def _report(self) -> tuple[str, display.Rows, str]:
        title = (
            f"{self.batches:,} batches at {self.images_per_second:,.0f} images/s, waiting "
            f"{self.waiting_share:.0%} of the time. Bottleneck: {self.bottleneck}"
        )
        rows = [
            ("waiting", f"{self.waiting_seconds:.2f} s"),
            ("your step", f"{self.consumer_seconds:.2f} s"),
            ("first batch", f"{self.first_batch_seconds:.2f} s"),
            *((name.replace("_", " "), text) for name, text in self.findings.items()),
        ]
        return title, rows, self.advice


def conclude(timeline: Timeline, loader: Any) -> Diagnosis:
    steady = verdicts.total(timeline.spans)
    judged = steady
    # In a short pass, the workers do much of their work during the wait for its first batch.
    if not steady.batches or steady.batches < _FEWEST_ROUNDS * timeline.workers * timeline.passes:
        starts = timeline.first_wait + timeline.later_first_waits
        judged = steady._replace(stepped=timeline.samples, waiting=steady.waiting + starts)
    share = verdicts.waiting_share(judged)
    restarts = timeline.passes - 1
    start = timeline.later_first_waits / restarts if restarts > 0 else timeline.first_wait
    slowdown = verdicts.slowdown(timeline.spans, 1, Staffing(threads=1, workers=0))
    stage, advice = _verdict(timeline, loader, share)
    return Diagnosis(
        bottleneck=stage,
        advice=advice,
        batches=timeline.batches,
        samples=timeline.samples,
        images_per_second=judged.stepped / (judged.waiting + judged.consumer or 1.0),
        waiting_share=share,
        first_batch_seconds=start,
        waiting_seconds=judged.waiting,
        consumer_seconds=steady.consumer,
        slowdown=slowdown,
        findings={
            **dict(_on_workers(timeline, loader, steady, start)),
            **dict(_on_the_run(timeline, slowdown)),
        },
    )


def _verdict(timeline: Timeline, loader: Any, share: float) -> tuple[Stage, str]:
    if not timeline.batches:
        return "consumer", "Nothing is measured yet. Iterate over what diagnose() returned."
    if isinstance(loader, DataLoader):  # It can see inside itself.
        inner = loader.stats()
        return inner.bottleneck, inner.advice
    if share < KEEPING_UP:
        return "consumer", "The loader keeps up. To go faster, speed up the training step."
    has_idle_cores = isinstance(loader, data.DataLoader) and timeline.workers < _cores()
    return "dataset", (
        "The step waits for data. gpuaug.profile(dataset) names the slow calls and what replaces "
        "them." + f" Meanwhile, try num_workers={_cores()}." * has_idle_cores
    )


def _cores() -> int:
    return max(1, usable_cores() // ranks_on_this_machine())


def _on_workers(
    timeline: Timeline, loader: Any, steady: Span, start: float
) -> Iterator[tuple[str, str]]:
    workers, elapsed = timeline.workers, steady.waiting + steady.consumer
    is_waiting = verdicts.waiting_share(steady) >= KEEPING_UP
    # A start that takes as long as any other round of batches is no finding of its own.
    usual = max(1, workers) * steady.waiting / max(1, steady.batches)
    notable = max(_NOTABLE_START_SECONDS, KEEPING_UP * elapsed / max(1, timeline.passes))
    if steady.batches and start - 2 * usual > notable:
        restarts = workers and not getattr(loader, "persistent_workers", True)
        remedy = " Try persistent_workers=True." if restarts else ""
        yield "epoch_start", f"An epoch waits {start:.2f} s for its first batch.{remedy}"
    if is_waiting and _stalls_recur(timeline):
        text = f"One batch in {workers} is late: the workers finish together, and are too slow."
        yield "recurring_stalls", text
    if workers > _cores():
        text = f"{workers} workers share {_cores()} core(s), which helps only if storage is slow."
        yield "too_many_workers", text
    runs_here = not workers and isinstance(loader, data.DataLoader)
    is_idle = is_waiting and timeline.computing < 0.2 * steady.waiting
    if runs_here and is_idle and not isinstance(loader, DataLoader):
        yield "idle_wait", "The dataset mostly waits rather than computes, as on slow storage."


def _stalls_recur(timeline: Timeline) -> bool:
    """Whether one turn in the workers' round usually takes most of the waiting."""
    workers = timeline.workers
    turns = [[w for at, w in timeline.waits if at % workers == turn] for turn in range(workers)]
    if workers < 2 or min(map(len, turns)) < _FEWEST_ROUNDS:
        return False
    usual = [statistics.median(waits) for waits in turns]
    explained = max(usual) * len(turns[0]) > 0.3 * sum(map(sum, turns))
    return explained and max(usual) > (1 + 1 / workers) / 2 * sum(usual)


def _on_the_run(timeline: Timeline, slowdown: Slowdown | None) -> Iterator[tuple[str, str]]:
    if slowdown:
        where = "your step" if slowdown.cause == "consumer" else "the loader"
        yield "slowdown", f"{slowdown.factor:.1f} times from batch {slowdown.batch:,}, in {where}."
    # Readings are a quarter further apart each, so these two spans halve the run twice.
    if len(timeline.memory) >= 7:
        (first, early), (_, middle), (last, late) = timeline.memory[-7::3]
        if (
            late - early > _NOTABLE_GROWTH
            and min(middle - early, late - middle) > (late - early) / 8
        ):
            text = (
                f"Up {format_size(late - early)} from batch {first:,} to {last:,}. Unless a cache "
                "is filling, look for kept tensors (use loss.item()) or long lists in the dataset."
            )
            yield "growing_memory", text
