"""The backend for machines with no GPU: compiled kernels on the loader's own threads."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence

import torch

from gpuaug._errors import BadSample
from gpuaug.backends.cpu.buffers import BufferPool
from gpuaug.backends.cpu.layout import Pixels
from gpuaug.backends.cpu.render import render
from gpuaug.device.streams import DeviceStream, takes_any_thread
from gpuaug.device.uploads import staging, to_device
from gpuaug.plan.program import Resample
from gpuaug.samples.jobs import Job


class CpuBackend:
    name = "cpu"
    # One more than the cores, so that a core has work while a thread waits for the GIL or a file.
    waiting_threads = 1

    def __init__(self, device: torch.device, memory_format: torch.memory_format) -> None:
        self.device, self.memory_format = device, memory_format
        self.notes: list[str] = []
        self.pool, self.stream = BufferPool(), DeviceStream(device)

    def begin(self, rows: int) -> _Work:
        return _Work(self, rows)

    def route(self, job: Job) -> list[tuple[str, str]]:
        route = [("decode", "the host")]
        for step in job.program.steps:
            if isinstance(step, Resample):
                route.append(("resample", "a compiled kernel on the CPU"))
            else:
                route.append((type(step).__name__, "the CPU"))
        if self.device.type != "cpu":
            route.append(("upload", f"one copy of the batch to {self.device}"))
        return route

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Memory on the host to render into. For a card it is pinned, and torch reuses it."""
        if self.device.type == "cuda":
            return staging(shape, dtype, self.device)
        return self.pool.tensor(shape, dtype)

    def close(self) -> None:
        self.pool = BufferPool()
        self.stream.close()


class _Column:
    """A batch tensor, and what the kernels need to know of it."""

    def __init__(self, job: Job, rows: int, backend: CpuBackend) -> None:
        self.form = (job.program.channels, job.program.size, job.dtype)
        channels, (height, width), dtype = self.form
        if backend.memory_format == torch.channels_last and not job.program.labels:
            batch = backend.empty((rows, height, width, channels), dtype).permute(0, 3, 1, 2)
        else:
            batch = backend.empty((rows, channels, height, width), dtype)
        self.batch, self._address = batch, batch.data_ptr()
        self._sample, plane, row, pixel = (stride * dtype.itemsize for stride in batch.stride())
        self._layout = (height, width, channels, row, pixel, plane)

    def place(self, job: Job, row: int) -> Pixels:
        job.batch, job.row = self.batch, row
        return Pixels(self._address + row * self._sample, *self._layout)


class _Work:
    def __init__(self, backend: CpuBackend, rows: int) -> None:
        self._backend, self._rows = backend, rows
        self._columns: dict[Hashable, _Column] = {}
        self._jobs: list[Job] = []
        self._uploaded: list[torch.Tensor] = []
        self._lock = threading.Lock()

    def add(self, row: int, jobs: Sequence[Job]) -> float:
        if not 0 <= row < self._rows:
            raise IndexError(f"row {row} is outside a batch of {self._rows}")
        decoding = 0.0
        for job in jobs:
            decoding += render(job, self._place(job, row))
        self._jobs += jobs
        return decoding

    def _place(self, job: Job, row: int) -> Pixels:
        column = self._columns.get(job.column)
        if column is None and job.column is not None:
            with self._lock:
                if job.column not in self._columns:
                    self._columns[job.column] = _Column(job, self._rows, self._backend)
            column = self._columns[job.column]
        if column is None or column.form != (job.program.channels, job.program.size, job.dtype):
            return _Column(job, 1, self._backend).place(job, 0)
        return column.place(job, row)

    def finish(self) -> None:
        if takes_any_thread(self._backend.device):
            self._upload()

    def hand_over(self) -> dict[int, BadSample]:
        self._upload()
        self._backend.stream.hand_over(self._uploaded)
        return {}

    def _upload(self) -> None:
        device, jobs, self._jobs = self._backend.device, self._jobs, []
        if device.type == "cpu" or not jobs:
            return
        batches = {id(job.batch): job.batch for job in jobs}
        with self._backend.stream.working():
            uploaded = {key: to_device(batch, device) for key, batch in batches.items()}
        for job in jobs:
            job.batch = uploaded[id(job.batch)]
        self._columns = {}
        self._uploaded += uploaded.values()


_ALONE = CpuBackend(torch.device("cpu"), torch.contiguous_format)


def render_alone(job: Job) -> torch.Tensor:
    """One job's (C, H, W) output."""
    render(job, _Column(job, 1, _ALONE).place(job, 0))
    return job.batch[0]
