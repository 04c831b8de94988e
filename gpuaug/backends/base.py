"""What the loader asks of a backend."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch

from gpuaug._errors import BadSample
from gpuaug.samples.jobs import Job


class BatchWork(Protocol):
    """One batch on its way through a backend. Several batches may be under way at once."""

    def add(self, row: int, jobs: Sequence[Job]) -> float:
        """Take one sample's jobs, and return the seconds of that call which went on decoding.

        Called from many threads at once, in any order of rows. It raises `BadSample` for a sample
        that cannot be decoded; its row may then stay empty, or be added again with other jobs.
        """
        ...

    def finish(self) -> None:
        """Run what is pending, from one of the loader's threads, after the `add` calls."""
        ...

    def hand_over(self) -> dict[int, BadSample]:
        """On the iterating thread: make the outputs safe to use on its current stream.

        A device that takes work from one thread only gets all of it here. Every job then has its
        `batch` and `row`, but for those of the rows returned, which failed after their `add`.
        """
        ...


class Backend(Protocol):
    name: str
    device: torch.device
    waiting_threads: int
    """How many of the loader's threads it keeps waiting, on top of one per core."""
    notes: list[str]
    """Why this backend was chosen and why anything fell back, for `loader.explain()`."""

    def begin(self, rows: int) -> BatchWork: ...

    def route(self, job: Job) -> list[tuple[str, str]]:
        """(stage, what runs it) for a job not yet added, such as ("decode", "nvJPEG in DALI")."""
        ...

    def close(self) -> None:
        """Release pipelines and buffers. Safe twice, and `begin` still works afterwards."""
        ...
