"""Decodes JPEGs with nvJPEG, and resizes, warps and normalizes them, in DALI pipelines.

Whatever DALI lacks continues in the kornia backend, on the same device.
"""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import repeat
from typing import Any

import numpy as np
import torch

from gpuaug._errors import BadSample, warn_once
from gpuaug.backends.base import Outputs, PartedWork, by_column, holders_of
from gpuaug.backends.dali.graph import Settings, Variant, can_resample, define, feeds, read_settings
from gpuaug.backends.dali.pool import PipelinePool, RunFailed
from gpuaug.backends.kornia import KorniaBackend
from gpuaug.codecs.types import Header
from gpuaug.plan import geometry
from gpuaug.plan.passes import COPY, Passes
from gpuaug.plan.rows import groups
from gpuaug.samples.jobs import Job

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

    def begin(self) -> PartedWork:
        if not self._pool.usable:
            self._pool = PipelinePool(self.device, self._settings)
        return PartedWork(self)

    def route(self, job: Job) -> list[tuple[str, str]]:
        route, source = self._rest.route(job), job.sources[0]
        if encoded := _suits_nvjpeg(source, job):
            route[0] = "decode", "nvJPEG in DALI" if self.device.type == "cuda" else "DALI"
        if (encoded or self._takes(source.dtype, source.channels)) and can_resample(job)[0]:
            route[1] = "resample", f"DALI on {self.device}"
        return route

    def close(self) -> None:
        self._pool.close()
        self._rest.close()

    def prepare(self, job: Job) -> list[Job]:
        suits = [_suits_nvjpeg(source, job) for source in job.sources]
        if self._settings.verify_jpeg:  # What is damaged goes to the host, which says so.
            suits = [ok and _decodes_on_host(s) for ok, s in zip(suits, job.sources, strict=True)]
        return _split(job, np.array(suits))

    def run(self, jobs: list[Job], outputs: Outputs) -> None:
        unfinished = []
        for job in by_column(jobs):
            kinds = zip(can_resample(job).tolist(), map(self._input_of, job.sources), strict=True)
            for (resamples, takes), at in groups(kinds).items():
                alike = job.take(np.array(at))
                if takes and (resamples or not job.is_loaded):
                    unfinished += self._run_or_recover(alike, resamples, outputs)
                else:
                    unfinished.append(alike)
        self._rest.run(unfinished, outputs)

    def _takes(self, dtype: Any, channels: int) -> bool:
        return self._takes_pixels and dtype == np.uint8 and 0 < channels <= _MOST_CHANNELS

    def _input_of(self, source: Any) -> int:
        """How many channels DALI would get of a source; 0 if it does not take that."""
        if isinstance(source, np.ndarray | torch.Tensor):
            return source.shape[2] * self._takes(source.dtype, source.shape[2])
        return 3

    def _run_or_recover(self, job: Job, resamples: bool, outputs: Outputs) -> list[Job]:
        """Run a job through DALI, and return what is left of it for the kornia backend."""
        try:
            return self._through_dali(job, resamples, outputs)
        except RunFailed:
            if job.is_loaded:
                raise
        # One bad file fails the whole run, and DALI does not always say which.
        sound, culprits = _split(job, np.array(list(map(_decodes_on_host, job.sources))))
        try:
            return [culprits, *(self._through_dali(sound, resamples, outputs) if sound else ())]
        except RunFailed as error:
            note = f"The host decoded a batch of JPEGs in DALI's place. {error}"
            if not self._has_stood_in:
                self._has_stood_in = True
                self.notes.append(note)
            warn_once(note, key="DALI failed")
        return [culprits, sound.load()]

    def _through_dali(self, job: Job, resamples: bool, outputs: Outputs) -> list[Job]:
        first, variant = job.programs.first, Variant(not job.is_loaded, "cut", True)
        if resamples:
            reach: Any = "resize" if (first.sampling == COPY).all() else "warp"
            variant = Variant(variant.encoded, reach, self.memory_format == torch.channels_last)
        images = self._pool.run(variant, feeds(variant, job), job.results.size)
        shapes = images.shape()
        is_dense = len(set(shapes)) == 1
        if resamples and is_dense and _is_whole_column(job):
            batch = holders_of(outputs.place(job), job.rows)[0]
            self._pool.copy(images, batch)
            return []
        sizes = list(map(math.prod, shapes))
        dtype = torch.float32 if resamples else torch.uint8
        self._pool.copy(images, values := torch.empty(sum(sizes), dtype=dtype, device=self.device))
        pictures: list[torch.Tensor] = []
        for part, count in (
            [(values, len(job))] if is_dense else zip(values.split(sizes), repeat(1))
        ):
            batch = part.view(count, *shapes[len(pictures)])
            batch = batch.permute(0, 3, 1, 2) if variant.channels_last else batch
            pictures += batch.permute(0, 2, 3, 1).unbind()
        _leave_the_rest(first, resamples)
        return [replace(job, sources=pictures)]


def _split(job: Job, stays_encoded: np.ndarray) -> list[Job]:
    return [job.take(stays_encoded), job.take(~stays_encoded).load()]


def _suits_nvjpeg(source: Any, job: Job) -> bool:
    return (
        source.encoded is not None
        and source.header.plain_jpeg
        and source.channels == 3
        and not job.programs.labels
        and not needs_host(source.encoded, source.header)
    )


def _is_whole_column(job: Job) -> bool:
    """Whether DALI's output is the batch as it stands."""
    is_all = (
        len(job) == job.results.size and job.stacks and not job.programs.first.border_count.any()
    )
    return is_all and job.dtype == torch.float32 and bool((job.programs.counts == 1).all())


def _leave_the_rest(first: Passes, is_resampled: bool) -> None:
    """Make passes read DALI's output, and do only what it has not."""
    first.window -= first.window[:, :1].copy()
    if is_resampled:
        first.window[:, 1], first.middle = first.size[:, ::-1], first.size
        first.origin, first.step, first.matrix = 0, 1, geometry.identity(1)
        first.filter = first.ceiling = first.offset[:] = 0
        # A border's sampling says how it is painted.
        first.sampling, first.scale[:] = first.sampling * (first.border_count > 0), 1


def _decodes_on_host(source: Any) -> bool:
    try:
        source.patch(None, 8)
    except BadSample:
        return False
    return True


_START_OF_SCAN, _END_OF_IMAGE = 0xDA, 0xD9
_PROGRESSIVE_FRAME = 0xC2
_FIRST_RESTART, _RESTARTS = 0xD0, 8
# What a lost disk sector or download piece leaves behind.
_HOLE = bytes(256)


def needs_host(data: bytes, header: Header) -> bool:
    """False only for one sound-looking scan. DALI decodes a damaged one with at most a warning."""
    position = 2
    while data[position : position + 1] == b"\xff" and position + 4 <= len(data):
        marker = data[position + 1]
        if marker == _END_OF_IMAGE:
            return True  # Before any scan.
        if marker == _PROGRESSIVE_FRAME:
            return True  # nvJPEG leaves its entropy decoding to the CPU anyway.
        position += 2 + int.from_bytes(data[position + 2 : position + 4])
        if marker == _START_OF_SCAN:
            return _scan_looks_damaged(data, position, header)
    return True


def _scan_looks_damaged(data: bytes, start: int, header: Header) -> bool:
    scan = np.frombuffer(data, np.uint8)[start:]
    after_ff = np.flatnonzero(scan[:-1] == 0xFF) + 1
    markers = after_ff[scan[after_ff] != 0]
    codes = scan[markers]
    # A sound scan holds restart markers in rotation, and then ends the image.
    strays = np.flatnonzero(codes != _FIRST_RESTART + np.arange(len(codes)) % _RESTARTS)
    if not len(strays) or codes[strays[0]] != _END_OF_IMAGE:
        return True
    length = int(markers[strays[0]])
    # Each block of 64 pixels takes at least two bits.
    too_short = length * 256 < header.height * header.width
    return too_short or data.find(_HOLE, start, start + length) >= 0
