"""What the loader asks of a backend."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

import torch

from gpuaug.samples.jobs import Job


class BatchWork(Protocol):
    """One batch on its way through a backend. Several batches may be under way at once.

    Each row's output, or else its failure, ends up in its job's `results`.
    """

    def add(self, job: Job) -> None:
        """Take a run of rows. It is called from many threads at once, in any order."""

    def finish(self) -> None:
        """Run what is pending, from one of the loader's threads, after the `add` calls."""

    def hand_over(self) -> None:
        """On the iterating thread: make the outputs safe to use on its current stream.

        A device that takes work from one thread only gets all of it here.
        """


class Backend(Protocol):
    name: str
    device: torch.device
    waiting_threads: int
    """How many of the loader's threads it keeps waiting, on top of one per core."""
    notes: list[str]
    """Why this backend was chosen and why anything fell back, for `loader.explain()`."""

    def begin(self) -> BatchWork: ...

    def route(self, job: Job) -> list[tuple[str, str]]:
        """(stage, what runs it) for a job of one row, such as ("decode", "nvJPEG in DALI")."""

    def close(self) -> None:
        """Release pipelines and buffers. Safe twice, and `begin` still works afterwards."""


def stages_of(job: Job) -> Iterator[str]:
    """What the first row goes through after decoding."""
    programs = job.programs
    for then in programs.passes[0, : programs.counts[0]].then.tolist():
        yield "resample"
        if then >= 0:
            yield type(programs.steps[int(then)]).__name__
