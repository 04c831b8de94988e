"""Decodes on the host, uploads the pixels as they are stored, and augments them in batches."""

from __future__ import annotations

import numpy as np
import torch

from gpuaug.backends.base import stages_of
from gpuaug.backends.kornia.rounds import run_rounds
from gpuaug.backends.outputs import Outputs
from gpuaug.backends.parts import PartedWork, by_column
from gpuaug.backends.triton.launch import FusedPasses
from gpuaug.device.streams import DeviceStream
from gpuaug.device.uploads import upload_all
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
        self._fused = FusedPasses(self.notes) if use_triton else None

    def begin(self) -> PartedWork:
        return PartedWork(self)

    def route(self, job: Job) -> list[tuple[str, str]]:
        route = [("decode", "the host"), *((s, f"torch on {self.device}") for s in stages_of(job))]
        is_bytes = job.programs.labels or job.sources[0].dtype == np.uint8
        if self._fused and self._fused.variants(job, np.array([is_bytes])):
            route[1] = "resample", f"the fused Triton kernel on {self.device}"
        return route

    def close(self) -> None:
        self.stream.close()

    def prepare(self, job: Job) -> list[Job]:
        return [job.load()]

    def run(self, jobs: list[Job], outputs: Outputs) -> None:
        jobs = [job for whole in by_column(jobs) if (job := outputs.place(whole))]
        _upload_windows(jobs, self.device)
        for job in jobs:
            run_rounds(job, self._fused)


def _upload_windows(jobs: list[Job], device: torch.device) -> None:
    """Put on the device, in one copy, what the jobs read of the pictures that are on the host."""
    places, cuts, dtypes = [], [], []
    for job in jobs:
        at = [at for at, pixels in enumerate(job.sources) if type(pixels) is np.ndarray]
        windows = job.programs.first.window
        for position, ((left, top), (right, bottom)) in zip(
            at, windows[at].astype(int).tolist(), strict=True
        ):
            places.append((job.sources, position))
            cuts.append(job.sources[position][top:bottom, left:right])
            dtypes.append(_travelling_type(cuts[-1].dtype, job.dtype))
        windows[at] -= windows[at, :1]
    for (sources, position), pixels in zip(places, upload_all(cuts, device, dtypes), strict=True):
        sources[position] = pixels


def _travelling_type(stored: np.dtype, wanted: torch.dtype) -> np.dtype:
    if stored.kind == "f" and stored.itemsize > 4:
        return np.dtype("f8" if wanted == torch.float64 else "f4")
    code = stored.str[1:]
    return np.dtype(_WIDER.get(code, code))
