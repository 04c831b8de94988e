"""What `loader.stats()` returns."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from gpuaug.loader.monitor import display, verdicts
from gpuaug.loader.monitor.recorder import Recorder, Span
from gpuaug.loader.monitor.verdicts import Slowdown, Staffing, Stage
from gpuaug.storage.store import Counters

_STAGES = ("storage", "dataset", "decode", "augment", "collate", "consumer")
_MOST_TREND_POINTS = 24
_BARS = "_.-=+*#"


class TrendPoint(NamedTuple):
    """The speed and the bottleneck of the stretch that begins at `batch`."""

    batch: int
    images_per_second: float
    bottleneck: Stage


@dataclasses.dataclass(frozen=True, repr=False)
class Stats(display.Report):
    """Where a loader's time has gone since it was made.

    `seconds_per_sample` has each stage's time on whichever thread ran it. `waiting_share` and
    `images_per_second` leave out each pass's first batch, whose wait is `first_batch_seconds`.
    """

    bottleneck: Stage
    advice: str
    batches: int
    samples: int
    images_per_second: float
    waiting_share: float
    first_batch_seconds: float
    seconds_per_sample: dict[str, float]
    files_read: int
    bytes_read: int
    retries: int
    cache_hits: int
    cache_misses: int
    cached_bytes: int
    skipped: int
    slowest_files: list[tuple[str, float]]
    trend: list[TrendPoint]
    slowdown: Slowdown | None

    def as_dict(self) -> dict[str, Any]:
        """Plain values for JSON, with each stage's time as `<stage>_seconds_per_sample`."""
        values = dict(vars(self))
        stages = values.pop("seconds_per_sample")
        return values | {
            **{f"{stage}_seconds_per_sample": seconds for stage, seconds in stages.items()},
            "slowest_files": [{"file": name, "seconds": time} for name, time in self.slowest_files],
            "trend": [point._asdict() for point in self.trend],
            "slowdown": self.slowdown and self.slowdown._asdict(),
        }

    def _report(self) -> tuple[str, display.Rows, str]:
        title = (
            f"{self.samples:,} samples in {self.batches:,} batches, {self.images_per_second:,.0f} "
            f"images/s, waiting {self.waiting_share:.0%} of the time. Bottleneck: {self.bottleneck}"
        )
        return title, self._rows(), self.advice

    def _rows(self) -> display.Rows:
        rows = [
            (stage, f"{1000 * seconds:.2f} ms a sample")
            for stage, seconds in self.seconds_per_sample.items()
        ]
        rows.append(("first batch", f"{self.first_batch_seconds:.2f} s"))
        if lookups := self.cache_hits + self.cache_misses:
            rows.append(("cache", f"{self.cache_hits / lookups:.0%} hits of {lookups:,}"))
        if self.retries or self.skipped:
            rows.append(
                ("trouble", f"{self.retries:,} retried reads, {self.skipped:,} bad samples")
            )
        if len(self.trend) > 1:
            rows.append(("trend", _sparkline([point.images_per_second for point in self.trend])))
        if self.slowdown:
            batch, cause, factor = self.slowdown
            rows.append(("slowdown", f"{factor:.1f} times from batch {batch:,}, in {cause}"))
        slowest = [f"{1000 * time:.1f} ms  {name}" for name, time in self.slowest_files[:3]]
        return rows + [("" if at else "slowest files", text) for at, text in enumerate(slowest)]


def _sparkline(speeds: list[float]) -> str:
    top = max(speeds) or 1.0
    bars = "".join(_BARS[round(speed / top * (len(_BARS) - 1))] for speed in speeds)
    return f"{bars}  {speeds[0]:,.0f} to {speeds[-1]:,.0f} images/s"


def summarise(recorder: Recorder, counters: Counters, skipped: int) -> Stats:
    staffing = Staffing(recorder.threads, recorder.workers)
    spans, warm_up = list(recorder.spans), recorder.warm_up
    steady = verdicts.total(spans)
    whole = steady.plus(warm_up)
    judged = steady if steady.stepped >= 2 * warm_up.samples else whole
    share = verdicts.waiting_share(judged) if judged.stepped else None
    work = steady if spans else whole
    stage = verdicts.bottleneck(work, share, staffing)
    later_starts = recorder.passes - 1
    # The first few batches are prepared together, so their speed is that of the whole run.
    elapsed = recorder.first_wait + recorder.later_first_waits + whole.waiting + whole.consumer
    return Stats(
        bottleneck=stage,
        advice=_advice(stage, work, recorder, counters),
        batches=whole.batches,
        samples=whole.samples,
        images_per_second=(_speed(judged) if spans else 0.0) or whole.samples / (elapsed or 1.0),
        waiting_share=float(whole.batches > 0) if share is None else share,
        first_batch_seconds=(
            recorder.later_first_waits / later_starts if later_starts > 0 else recorder.first_wait
        ),
        seconds_per_sample={name: getattr(work, name) / max(1, work.samples) for name in _STAGES},
        skipped=skipped,
        slowest_files=sorted(recorder.slowest.items(), key=lambda entry: -entry[1]),
        trend=_trend(spans, warm_up.batches, staffing),
        slowdown=verdicts.slowdown(spans, warm_up.batches, staffing),
        **counters._asdict(),
    )


def _speed(span: Span) -> float:
    return span.stepped / (span.waiting + span.consumer) if span.stepped else 0.0


def _trend(spans: list[Span], batch: int, staffing: Staffing) -> list[TrendPoint]:
    points, stride = [], max(4, -(-len(spans) // _MOST_TREND_POINTS))
    for start in range(0, len(spans), stride):
        span = verdicts.total(spans[start : start + stride])
        if span.stepped:
            stage = verdicts.bottleneck(span, verdicts.waiting_share(span), staffing)
            points.append(TrendPoint(batch, _speed(span), stage))
        batch += span.batches
    return points


def _advice(stage: Stage, work: Span, recorder: Recorder, counters: Counters) -> str:
    if not work.batches:
        return "Nothing is measured yet. Iterate over the loader first."
    if stage == "consumer":
        if recorder.workers and recorder.later_first_waits > 0.2 * work.consumer:
            return "The loader keeps up, but each pass starts late. Try persistent_workers=True."
        return "The loader keeps up. To go faster, speed up the training step."
    if stage == "dataset":
        more = "Raise num_workers if cores are idle" if recorder.workers else "Set num_workers"
        return (
            f"The dataset's own code is slow. {more}, or return gpuaug.Image(path) and leave the "
            "pixels to transform=. gpuaug.profile(dataset) names the slow calls."
        )
    if stage == "augment":
        if work.collate > work.augment / max(1, recorder.threads):
            return "collate_fn or batch_transform takes the time, and runs on the iterating thread."
        return (
            "The transforms take the time. Crop or resize before the costly steps, replace any "
            "Lambda, give untranslated steps num_workers, or use a GPU. loader.explain() shows "
            "what runs where."
        )
    return _cache_advice(stage, counters)


def _cache_advice(stage: Stage, counters: Counters) -> str:
    what = "Reading" if stage == "storage" else "Decoding"
    if counters.cached_bytes:
        return (
            f"{what} takes the time for files that are not cached. If that lasts past the first "
            "epoch, give Cache a larger budget or a max_side. With quality=, hits are decoded too."
        )
    if stage == "decode":
        return "Decoding takes the time. Pass cache='ram', so that later epochs skip it."
    if counters.cache_misses:
        return (
            "Reading takes the time until the disk cache is full. Check that its budget suffices."
        )
    return "Reading takes the time. Pass cache='disk' to keep local copies, or cache='ram'."
