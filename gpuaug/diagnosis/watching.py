"""`gpuaug.diagnose`: a wrapper that times any loader from outside, and what it concludes."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import statistics
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from time import perf_counter, thread_time
from typing import Any, Generic, Self, TypeVar

from torch.utils import data

from gpuaug._machine import cores_of_this_rank
from gpuaug.loader import DataLoader
from gpuaug.loader.monitor import display, verdicts
from gpuaug.loader.monitor.recorder import History, Span
from gpuaug.loader.monitor.verdicts import KEEPING_UP, Slowdown, Staffing, Stage
from gpuaug.samples import nest
from gpuaug.storage.cache.settings import format_size

T = TypeVar("T")
_RECENT_WAITS = 1024
_FIRST_MEMORY_READING = 4
_NOTABLE_GROWTH = 64e6
_NOTABLE_START_SECONDS = 0.1
_FEWEST_ROUNDS = 3


def diagnose(loader: Iterable[T]) -> Watched[T]:
    """Wrap any loader or iterable. Iterate over the result as usual, then call its `.stats()`."""
    if not (hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")):
        raise TypeError(f"diagnose takes a loader or another iterable, not {loader!r}.")
    return Watched(loader)


def unwrapped(loader: Any) -> Any:
    return loader._watched if isinstance(loader, Watched) else loader


class _Proxy:
    """Attributes and length are those of what is watched."""

    _watched: Any

    def __getattr__(self, name: str) -> Any:
        if name == "_watched" or name.startswith("__"):  # copy and pickle ask before it is set.
            raise AttributeError(name)
        return getattr(self._watched, name)

    def __len__(self) -> int:
        return len(self._watched)

    def __bool__(self) -> bool:
        return True


class Watched(_Proxy, Generic[T]):
    """A loader with the same batches, length and attributes, and with `stats()`."""

    _timeline: Timeline

    def __init__(self, loader: Iterable[T]) -> None:
        vars(self).update(_watched=loader, _timeline=Timeline())

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._watched, name, value)

    def __iter__(self) -> Iterator[T]:
        return _Pass(self._watched, self._timeline)

    def __enter__(self) -> Self:
        self._watched.__enter__()
        return self

    def __exit__(self, *exception: Any) -> Any:
        return self._watched.__exit__(*exception)

    def __repr__(self) -> str:
        return f"diagnose({self._watched!r})"

    def stats(self) -> Diagnosis:
        """What has been seen so far, with the bottleneck and what to do about it."""
        return conclude(self._timeline, self._watched)


class _Pass(_Proxy):
    def __init__(self, loader: Any, timeline: Timeline) -> None:
        began = perf_counter()
        self._watched, self._timeline = iter(loader), timeline
        self._opening = perf_counter() - began  # This is where torch starts its workers.
        self._left_at: float | None = None
        self._batch_size = getattr(loader, "batch_size", 1)
        workers = getattr(loader, "num_workers", 0)
        timeline.workers = workers if isinstance(workers, int) else 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        asked_at, computed = perf_counter(), thread_time()
        batch = next(self._watched)
        waited, computed = perf_counter() - asked_at, thread_time() - computed
        samples = 1 if self._batch_size is None else _rows(batch) or 1
        if self._left_at is None:
            self._timeline.add_start(samples, self._opening + waited)
        else:
            self._timeline.add(samples, waited, computed, asked_at - self._left_at)
        self._timeline.read_memory(getattr(self._watched, "_workers", ()))
        self._left_at = perf_counter()
        return batch


def _rows(batch: Any) -> int | None:
    """The number of samples, going by the first array, or by a list of like entries."""
    if getattr(batch, "ndim", 0):
        return batch.shape[0]
    values = (nest.entries(batch) or ((), ()))[1]
    is_even = isinstance(batch, tuple | list) and len(set(map(type, values))) == 1
    # Single images and scalars are samples, where tuples may be columns of them.
    is_samples = is_even and not isinstance(values[0], tuple | list)
    if is_samples and all(getattr(value, "ndim", 3) == 3 for value in values):
        return len(values)
    return next(filter(None, map(_rows, values)), None)


class Timeline(History):
    """A run, in bounded memory. `spans` omit first batches, and book all waits to the dataset."""

    def __init__(self) -> None:
        super().__init__()
        self.batches, self.samples, self.computing, self._place = 0, 0, 0.0, 0
        self.waits: deque[tuple[int, float]] = deque(maxlen=_RECENT_WAITS)
        """The latest waits, each with its batch's place in its pass."""
        self.memory: list[tuple[int, int]] = []
        """Counts of batches, ever further apart, and the bytes in use then."""

    def add_start(self, samples: int, waited: float) -> None:
        self.note_start(waited)
        self.batches, self.samples, self._place = self.batches + 1, self.samples + samples, 0

    def add(self, samples: int, waited: float, computed: float, step: float) -> None:
        """`computed` is the part of the wait for which this thread was running."""
        self.batches, self.samples = self.batches + 1, self.samples + samples
        self.computing += computed
        self._place += 1
        self.waits.append((self._place, waited))
        # Workers deliver in bursts, so a span covers whole rounds of them.
        self.append(Span(1, samples, samples, waited, step, dataset=waited), max(1, self.workers))

    def read_memory(self, workers: Any) -> None:
        due = 1.25 * self.memory[-1][0] if self.memory else _FIRST_MEMORY_READING
        if self.batches >= due:
            pids = [getattr(w, "pid", None) for w in workers] if isinstance(workers, list) else []
            # A worker's resident size would hide the pages that it copies from its parent.
            used = sum(bytes_in(f"/proc/{pid}/smaps_rollup", "Private_Dirty") for pid in pids)
            self.memory.append((self.batches, used + bytes_in("/proc/self/status", "RssAnon")))


def bytes_in(file: str, field: str) -> int:
    """A size from a table in /proc, or 0 where there is none."""
    with contextlib.suppress(OSError, IndexError):
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path(file).read_text())[0])
    return 0


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis(display.Report):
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
        findings=_of_workers(timeline, loader, steady, start) | _of_the_run(timeline, slowdown),
    )


def _verdict(timeline: Timeline, loader: Any, share: float) -> tuple[Stage, str]:
    if not timeline.batches:
        return "consumer", "Nothing is measured yet. Iterate over what diagnose() returned."
    if isinstance(loader, DataLoader):  # It can see inside itself.
        inner = loader.stats()
        return inner.bottleneck, inner.advice
    if share < KEEPING_UP:
        return "consumer", "The loader keeps up. To go faster, speed up the training step."
    has_idle_cores = isinstance(loader, data.DataLoader) and timeline.workers < cores_of_this_rank()
    return "dataset", (
        "The step waits for data. gpuaug.profile(dataset) names the slow calls and what replaces "
        "them." + f" Meanwhile, try num_workers={cores_of_this_rank()}." * has_idle_cores
    )


def _of_workers(timeline: Timeline, loader: Any, steady: Span, start: float) -> dict[str, str]:
    found, workers, elapsed = {}, timeline.workers, steady.waiting + steady.consumer
    is_waiting = verdicts.waiting_share(steady) >= KEEPING_UP
    # A start that takes as long as any other round of batches is no finding of its own.
    usual = max(1, workers) * steady.waiting / max(1, steady.batches)
    notable = max(_NOTABLE_START_SECONDS, KEEPING_UP * elapsed / max(1, timeline.passes))
    if steady.batches and start - 2 * usual > notable:
        restarts = workers and not getattr(loader, "persistent_workers", True)
        remedy = " Try persistent_workers=True." if restarts else ""
        found["epoch_start"] = f"An epoch waits {start:.2f} s for its first batch.{remedy}"
    if is_waiting and _stalls_recur(timeline):
        text = f"One batch in {workers} is late: the workers finish together, and are too slow."
        found["recurring_stalls"] = text
    if workers > (cores := cores_of_this_rank()):
        text = f"{workers} workers share {cores} core(s), which helps only if storage is slow."
        found["too_many_workers"] = text
    runs_here = not workers and isinstance(loader, data.DataLoader)
    is_idle = is_waiting and timeline.computing < 0.2 * steady.waiting
    if runs_here and is_idle and not isinstance(loader, DataLoader):
        found["idle_wait"] = "The dataset mostly waits rather than computes, as on slow storage."
    return found


def _stalls_recur(timeline: Timeline) -> bool:
    """Whether one turn in the workers' round usually takes most of the waiting."""
    workers = timeline.workers
    turns = [[w for at, w in timeline.waits if at % workers == turn] for turn in range(workers)]
    if workers < 2 or min(map(len, turns)) < _FEWEST_ROUNDS:
        return False
    usual = [statistics.median(waits) for waits in turns]
    explained = max(usual) * len(turns[0]) > 0.3 * sum(map(sum, turns))
    return explained and max(usual) > (1 + 1 / workers) / 2 * sum(usual)


def _of_the_run(timeline: Timeline, slowdown: Slowdown | None) -> dict[str, str]:
    found = {}
    if slowdown:
        batch, cause, factor = slowdown
        where = "your step" if cause == "consumer" else "the loader"
        found["slowdown"] = f"{factor:.1f} times from batch {batch:,}, in {where}."
    # Readings are a quarter further apart each, so these two spans halve the run twice.
    if len(timeline.memory) >= 7:
        (first, early), (_, middle), (last, late) = timeline.memory[-7::3]
        growth = late - early
        if growth > _NOTABLE_GROWTH and min(middle - early, late - middle) > growth / 8:
            found["growing_memory"] = (
                f"Up {format_size(growth)} from batch {first:,} to {last:,}. Unless a cache "
                "is filling, look for kept tensors (use loss.item()) or long lists in the dataset."
            )
    return found
