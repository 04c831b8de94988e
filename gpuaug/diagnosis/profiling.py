"""`gpuaug.profile`."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import random
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, NamedTuple

from torch.utils import data

from gpuaug.diagnosis.replacements import READING, replacement_for
from gpuaug.diagnosis.tracing import Tracer
from gpuaug.diagnosis.watching import unwrapped
from gpuaug.loader.monitor import display
from gpuaug.transforms.arguments import positive_int

_PATIENCE_SECONDS = 10.0
_QUICK_SECONDS = 0.0005
_MOST_ROWS, _LEAST_SHARE = 10, 0.01


class Call(NamedTuple):
    """A library call or a line of the user's, with its seconds a sample and its share of all."""

    name: str
    seconds: float
    share: float
    replacement: str | None


@dataclasses.dataclass(frozen=True, repr=False)
class Profile:
    """Where `__getitem__` spends its time. `calls` has the slowest first."""

    samples: int
    seconds_per_sample: float
    calls: list[Call]
    advice: str

    def as_dict(self) -> dict[str, Any]:
        """Plain values that JSON can hold."""
        return vars(self) | {"calls": [call._asdict() for call in self.calls]}

    def __repr__(self) -> str:
        return display.as_text(*self._report())

    def _repr_html_(self) -> str:
        return display.as_html(*self._report())

    def _report(self) -> tuple[str, display.Rows, str]:
        rows = [
            (name, f"{share:4.0%} {1000 * seconds:8.2f} ms" + (f"  use {ours}" if ours else ""))
            for name, seconds, share, ours in self.calls[:_MOST_ROWS]
            if share >= _LEAST_SHARE
        ]
        title = f"A sample takes {1000 * self.seconds_per_sample:.2f} ms (mean of {self.samples})."
        return title, rows, self.advice


def profile(dataset: Any, samples: int = 32) -> Profile:
    """Name the calls that take the time in `__getitem__`, and what replaces them.

    It fetches up to `samples` samples in this process, and stops early after ten seconds. One
    more goes first, unmeasured, so that set-up is not blamed. A loader stands for its dataset.
    """
    dataset, samples = unwrapped(dataset), positive_int("samples", samples)
    dataset = dataset.dataset if isinstance(dataset, data.DataLoader) else dataset
    fetches, tracer, count = _fetches(dataset, samples + 1), Tracer(_modules_of(dataset)), 0
    try:
        next(fetches)()
        deadline = perf_counter() + _PATIENCE_SECONDS
        while count < samples and (not count or perf_counter() < deadline):
            tracer.run(next(fetches))
            count += 1
    except StopIteration:
        if not count:
            raise ValueError("The dataset has too few samples to profile.") from None
    return _summary(tracer, count)


def _fetches(dataset: Any, count: int) -> Iterator[Callable[[], Any]]:
    """Calls that run no Python of ours, which would be charged too."""
    if isinstance(dataset, data.IterableDataset) or not hasattr(dataset, "__getitem__"):
        if not hasattr(dataset, "__iter__"):
            raise TypeError(f"profile takes a dataset or a loader, not {dataset!r}.")
        return itertools.repeat(iter(dataset).__next__)
    length = len(dataset) if hasattr(dataset, "__len__") else count
    indices = random.Random(0).sample(range(length), min(count, length))
    return (functools.partial(dataset.__getitem__, index) for index in itertools.cycle(indices))


def _modules_of(dataset: Any) -> set[str]:
    """A dataset's own code counts as the user's, even when it is installed."""
    if isinstance(dataset, data.Subset):
        return _modules_of(dataset.dataset)
    if isinstance(dataset, data.ConcatDataset):
        return set().union(*map(_modules_of, dataset.datasets))
    return {kind.__module__ for kind in type(dataset).__mro__}


def _summary(tracer: Tracer, count: int) -> Profile:
    seconds = tracer.seconds()
    total = sum(seconds.values())
    calls = []
    for name, time in sorted(seconds.items(), key=lambda entry: -entry[1]):
        ours = replacement_for(name) or (READING if name in tracer.decoders else None)
        calls.append(Call(name, time / count, time / (total or 1.0), ours))
    replaceable = sum(call.share for call in calls if call.replacement)
    if replaceable >= 0.25:
        advice = (
            f"gpuaug can take over {replaceable:.0%} of this. Swap those calls, and load with "
            "gpuaug.DataLoader."
        )
    elif total / count < _QUICK_SECONDS:
        advice = "The dataset is quick. If training waits, loader.stats() says for what."
    else:
        advice = "gpuaug has no replacement for most of this. Give the loader num_workers."
    return Profile(count, total / count, calls, advice)
