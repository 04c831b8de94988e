"""Decodes on the host, uploads the pixels as they are stored, and augments them in batches."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from gpuaug._errors import BadSample
from gpuaug.backends.kornia.rounds import Underway, run_rounds
from gpuaug.backends.lane import Lane
from gpuaug.backends.outputs import Outputs, Task
from gpuaug.backends.parts import PartedWork, decoded
from gpuaug.backends.transfer import upload_all
from gpuaug.plan.program import Resample
from gpuaug.samples.jobs import Job

_WIDER = {"b1": "u1", "u2": "i4", "u4": "i8", "u8": "i8"}


class KorniaBackend:
    name = "kornia"
    part_bytes = 128 * 2**20

    def __init__(self, device: torch.device, memory_format: torch.memory_format) -> None:
        self.device, self.memory_format = device, memory_format
        self.waiting_threads = 0 if device.type == "cpu" else 1
        self.notes: list[str] = []
        self.lane = Lane(device)

    def begin(self, rows: int) -> PartedWork:
        return PartedWork(self, Outputs(rows, self.device, self.memory_format))

    def route(self, job: Job) -> list[tuple[str, str]]:
        return [("decode", "the host"), ("resample", f"torch on {self.device}")]

    def close(self) -> None:
        self.lane.close()

    prepare = staticmethod(decoded)

    def run(self, tasks: list[Task], outputs: Outputs) -> dict[int, BadSample]:
        outputs.place(tasks)
        tasks = _on_device([task for task in tasks if task.job.program.channels], self.device)
        run_rounds([Underway(t.job, t.pixels.permute(2, 0, 1), (t.first, *t.later)) for t in tasks])
        return {}


def _on_device(tasks: Sequence[Task], device: torch.device) -> list[Task]:
    on_host = [task for task in tasks if isinstance(task.pixels, np.ndarray)]
    cuts = [task.cut() for task in on_host]
    uploaded = iter(upload_all(cuts, device, [_travelling_type(task) for task in on_host]))
    moved = []
    for task in tasks:
        if isinstance(task.pixels, np.ndarray):
            pixels = next(uploaded)
            first = Resample((0, 0, pixels.shape[1], pixels.shape[0]), *task.first[1:])
            task = Task(task.row, task.job, pixels, first)
        moved.append(task)
    return moved


def _travelling_type(task: Task) -> np.dtype:
    dtype = task.pixels.dtype
    if dtype.kind == "f" and dtype.itemsize > 4:
        return np.dtype("f8" if task.job.dtype == torch.float64 else "f4")
    code = dtype.str[1:]
    return np.dtype(_WIDER.get(code, code))
