"""Decodes on the host, uploads the pixels as they are stored, and augments them in batches."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from gpuaug._errors import BadSample, warn_once
from gpuaug.backends.kornia import fused
from gpuaug.backends.kornia.rounds import Underway, run_rounds
from gpuaug.backends.outputs import Outputs, Task
from gpuaug.backends.parts import PartedWork, decoded, gist
from gpuaug.device.streams import DeviceStream
from gpuaug.device.uploads import upload_all
from gpuaug.plan.program import Resample
from gpuaug.samples.jobs import Job

_WIDER = {"b1": "u1", "u2": "i4", "u4": "i8", "u8": "i8"}


class KorniaBackend:
    """With `use_triton`, the fused kernels run each first pass that they can."""

    name = "kornia"
    part_bytes = 128 * 2**20

    def __init__(
        self, device: torch.device, memory_format: torch.memory_format, use_triton: bool = False
    ) -> None:
        self.device, self.memory_format, self.use_triton = device, memory_format, use_triton
        self.waiting_threads = 0 if device.type == "cpu" else 1
        self.notes: list[str] = []
        self.stream = DeviceStream(device)
        self._refused: set[fused.Form] = set()

    def begin(self, rows: int) -> PartedWork:
        return PartedWork(self, Outputs(rows, self.device, self.memory_format))

    def route(self, job: Job) -> list[tuple[str, str]]:
        route = [("decode", "the host")]
        for step in job.program.steps:
            stage = "resample" if isinstance(step, Resample) else type(step).__name__
            route.append((stage, f"torch on {self.device}"))
        if self.use_triton and (job.program.labels or job.source.dtype == np.uint8):
            form = fused.form_of(job, job.first, job.source.channels)
            if form and form not in self._refused:
                route[1] = "resample", f"the fused Triton kernel on {self.device}"
        return route

    def close(self) -> None:
        self.stream.close()

    def prepare(self, row: int, job: Job) -> Task:
        return decoded(row, job)

    def run(self, tasks: list[Task], outputs: Outputs) -> dict[int, BadSample]:
        outputs.place(tasks)
        tasks = [task for task in tasks if task.job.program.channels]
        underway: list[Underway] = []
        if self.use_triton:
            forms, tasks = fused.sort_by_form(tasks)
            for form, alike in forms.items():
                if not self._run_fused(form, alike, underway):
                    tasks += alike
        for task in _on_device(tasks, self.device):
            steps = task.first, *task.later
            underway.append(Underway(task.row, task.job, task.pixels.permute(2, 0, 1), steps))
        return run_rounds(underway)

    def _run_fused(self, form: fused.Form, tasks: list[Task], underway: list[Underway]) -> bool:
        if form in self._refused:
            return False
        try:
            unfinished = fused.run_first_pass(form, tasks, self.device, self.memory_format)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Each form is compiled at first use, by tools that may fail.
            self._refused.add(form)
            note = f"The fused Triton kernel failed, so torch does its work: {gist(error)}"
            self.notes.append(note)
            warn_once(note, key="Triton failed")
            return False
        underway += [
            Underway(task.row, task.job, pixels, task.later) for task, pixels in unfinished
        ]
        return True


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
