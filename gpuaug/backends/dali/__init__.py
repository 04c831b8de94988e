"""Decodes JPEGs with nvJPEG, and resizes, warps and normalizes them, in DALI pipelines.

Whatever DALI lacks continues in the kornia backend, on the same device.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import torch

from gpuaug._errors import BadSample, warn_once
from gpuaug.backends.dali.feeds import feeds, reach_of
from gpuaug.backends.dali.graph import Variant, define
from gpuaug.backends.dali.pool import PipelinePool, RunFailed
from gpuaug.backends.dali.scans import needs_host
from gpuaug.backends.dali.settings import Settings, read_settings
from gpuaug.backends.kornia import KorniaBackend
from gpuaug.backends.kornia.warp import paint
from gpuaug.backends.outputs import Outputs, Task
from gpuaug.backends.parts import PartedWork, decoded
from gpuaug.plan.program import Resample
from gpuaug.samples.jobs import Job

Failures = dict[int, BadSample]

_MOST_CHANNELS = 4


class DaliBackend:
    """With `takes_pixels`, images that the host decoded go through DALI too."""

    name = "dali"

    def __init__(
        self,
        device: torch.device,
        memory_format: torch.memory_format,
        rest: KorniaBackend | None = None,
        takes_pixels: bool = True,
        settings: Settings | None = None,
    ) -> None:
        self.device, self.memory_format = device, memory_format
        self._settings = settings or read_settings()
        self._rest = rest or KorniaBackend(device, memory_format)
        self._takes_pixels = takes_pixels
        self._has_stood_in = False
        self._pool = PipelinePool(device, self._settings)
        self.stream, self.notes = self._rest.stream, self._rest.notes
        self.part_bytes = self._settings.part_bytes
        self.waiting_threads = self._settings.pipelines

    def try_device(self) -> None:
        """Raise now if DALI cannot decode on the card, since later it would blame the files."""
        if self.device.type == "cuda":
            settings = self._settings._replace(threads=1)
            define(Variant(True, "cut", True), 1, settings, True, self.device.index).build()

    def begin(self, rows: int) -> PartedWork:
        if not self._pool.usable:
            self._pool = PipelinePool(self.device, self._settings)
        return PartedWork(self, Outputs(rows, self.device, self.memory_format))

    def route(self, job: Job) -> list[tuple[str, str]]:
        route = self._rest.route(job)
        encoded = _suits_nvjpeg(job)
        if encoded:
            route[0] = "decode", "nvJPEG in DALI" if self.device.type == "cuda" else "DALI"
        takes = encoded or (self._takes_pixels and _is_usual(job.source.dtype, job.source.channels))
        if takes and reach_of(job.first) != "cut":
            route[1] = "resample", f"DALI on {self.device}"
        return route

    def close(self) -> None:
        self._pool.close()
        self._rest.close()

    def prepare(self, row: int, job: Job) -> Task:
        if not _suits_nvjpeg(job):
            return decoded(row, job)
        if self._settings.verify_jpeg:
            job.source.patch(job.first.window, 8)
        return Task(row, job, None, job.first)

    def run(self, tasks: list[Task], outputs: Outputs) -> Failures:
        failures: Failures = {}
        groups: dict[Hashable, list[Task]] = {}
        unfinished = []
        for task in tasks:
            if (key := self._group_key(task)) is None:
                unfinished.append(task)
            else:
                groups.setdefault(key, []).append(task)
        for group in groups.values():
            for start in range(0, len(group), outputs.rows):
                unfinished += self._run_group(
                    group[start : start + outputs.rows], outputs, failures
                )
        return failures | self._rest.run(sorted(unfinished, key=lambda task: task.row), outputs)

    def _group_key(self, task: Task) -> Hashable | None:
        """Tasks with equal keys share a run. None is for those that DALI has no part in."""
        _, job, pixels, first = task
        only_cut = reach_of(first) == "cut"
        if pixels is None:
            return job.column, only_cut
        if not self._takes_pixels or only_cut or not isinstance(pixels, np.ndarray):
            return None
        channels = pixels.shape[2]
        return (job.column, "pixels", channels) if _is_usual(pixels.dtype, channels) else None

    def _run_group(self, tasks: list[Task], outputs: Outputs, failures: Failures) -> list[Task]:
        """Run tasks through DALI, and return what is left of them for the kornia backend."""
        try:
            return self._through_dali(tasks, outputs)
        except RunFailed:
            if tasks[0].pixels is not None:
                raise
        # One bad file fails the whole run, and DALI does not always say which.
        culprits = [task for task in tasks if not _decodes_on_host(task.job)]
        others = [task for task in tasks if task not in culprits]
        unfinished = list(_on_host(culprits, failures))
        try:
            return unfinished + (self._through_dali(others, outputs) if others else [])
        except RunFailed as error:
            note = f"The host decoded a batch of JPEGs in DALI's place. {error}"
            if not self._has_stood_in:
                self._has_stood_in = True
                self.notes.append(note)
            warn_once(note, key="DALI failed")
        return unfinished + list(_on_host(others, failures))

    def _through_dali(self, tasks: list[Task], outputs: Outputs) -> list[Task]:
        variant = self._variant(tasks)
        images = self._pool.run(variant, feeds(variant, tasks), outputs.rows)
        for task in tasks if variant.encoded else ():
            del task.job.source
        if variant.reach != "cut" and _is_whole_column(tasks, outputs.rows):
            outputs.place(tasks)
            batch = tasks[0].job.batch
            self._pool.copy(images, batch)
            paint(batch, [task.first for task in tasks], finite=True)
            return []
        shapes = images.shape()
        sizes = list(map(math.prod, shapes))
        dtype = torch.uint8 if variant.reach == "cut" else torch.float32
        values = torch.empty(sum(sizes), dtype=dtype, device=self.device)
        self._pool.copy(images, values)
        pictures = map(torch.Tensor.view, values.split(sizes), shapes)
        return [_remainder(*pair, variant) for pair in zip(tasks, pictures, strict=True)]

    def _variant(self, tasks: Sequence[Task]) -> Variant:
        encoded = tasks[0].pixels is None
        if reach_of(tasks[0].first) == "cut":
            return Variant(encoded, "cut", channels_last=True)
        warps = any(task.first.matrix for task in tasks)
        channels_last = self.memory_format == torch.channels_last
        return Variant(encoded, "warp" if warps else "resize", channels_last)


def _suits_nvjpeg(job: Job) -> bool:
    source = job.source
    return (
        source.encoded is not None
        and source.header.plain_jpeg
        and source.channels == 3
        and not job.program.labels
        and not needs_host(source.encoded, source.header)
    )


def _is_usual(dtype: np.dtype, channels: int) -> bool:
    return dtype == np.uint8 and 0 < channels <= _MOST_CHANNELS


def _is_whole_column(tasks: Sequence[Task], rows: int) -> bool:
    """Whether DALI's output is the batch as it stands, but for its borders."""
    size = tasks[0].first.size
    return (
        len(tasks) == rows
        and all(
            row == at and len(job.program.steps) == 1 and first.size == size
            for at, (row, job, _, first) in enumerate(tasks)
        )
        and tasks[0].job.column is not None
        and tasks[0].job.dtype == torch.float32
    )


def _remainder(task: Task, picture: torch.Tensor, variant: Variant) -> Task:
    """The task with DALI's output for its pixels, and a first pass that does only the rest."""
    picture = picture if variant.channels_last else picture.permute(1, 2, 0)
    first = task.first
    whole = (0, 0, picture.shape[1], picture.shape[0])
    if variant.reach == "cut":
        return task._replace(pixels=picture, first=first._replace(window=whole))
    borders_only = Resample(
        whole, whole, first.size, None, None, first.interpolation, "edge", first.size,
        borders=first.borders,
    )  # fmt: skip
    return task._replace(pixels=picture, first=borders_only)


def _decodes_on_host(job: Job) -> bool:
    try:
        job.source.patch(None, 8)
    except BadSample:
        return False
    return True


def _on_host(tasks: Sequence[Task], failures: Failures) -> Iterator[Task]:
    for task in tasks:
        try:
            yield decoded(task.row, task.job)
        except BadSample as problem:
            failures[task.row] = problem
