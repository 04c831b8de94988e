"""The backend for machines with no GPU: compiled kernels on the loader's own threads."""

from __future__ import annotations

from collections.abc import Hashable

import torch

from gpuaug.backends.base import stages_of
from gpuaug.backends.cpu.buffers import BufferPool
from gpuaug.backends.cpu.render import render
from gpuaug.backends.outputs import Outputs
from gpuaug.device.streams import DeviceStream, takes_any_thread
from gpuaug.device.uploads import staging, to_device
from gpuaug.samples.jobs import Job, Results


class CpuBackend:
    name = "cpu"
    # One more than the cores, so that a core has work while a thread waits for the GIL or a file.
    waiting_threads = 1

    def __init__(self, device: torch.device, memory_format: torch.memory_format) -> None:
        self.device, self.memory_format = device, memory_format
        self.notes: list[str] = []
        self.pool, self.stream = BufferPool(), DeviceStream(device)

    def begin(self) -> _Work:
        return _Work(self)

    def route(self, job: Job) -> list[tuple[str, str]]:
        runners = {"resample": "a compiled kernel on the CPU"}
        route = [("decode", "the host"), *((s, runners.get(s, "the CPU")) for s in stages_of(job))]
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


class _Work:
    def __init__(self, backend: CpuBackend) -> None:
        self._backend, self._outputs = backend, Outputs(backend.empty, backend.memory_format)
        self._on_host: dict[Hashable, Results] = {}
        self._uploaded: dict[int, torch.Tensor] = {}

    def add(self, job: Job) -> None:
        if job := job.load():
            if self._backend.device.type != "cpu":
                self._on_host[job.column] = job.results
            render(self._outputs.place(job))

    def finish(self) -> None:
        if takes_any_thread(self._backend.device):
            self._upload()

    def hand_over(self) -> None:
        self._upload()
        self._backend.stream.hand_over(self._uploaded.values())

    def _upload(self) -> None:
        if not self._on_host:
            return
        with self._backend.stream.working():
            device = self._backend.device
            self._uploaded = {
                id(batch): to_device(batch, device) for batch in self._outputs.tensors
            }
        while self._on_host:
            column, results = self._on_host.popitem()
            holders = results.column(column)
            holders[:] = [self._uploaded.get(id(holder), holder) for holder in holders]
        del self._outputs


_ALONE = CpuBackend(torch.device("cpu"), torch.contiguous_format)


def render_alone(job: Job) -> None:
    _ALONE.begin().add(job)
