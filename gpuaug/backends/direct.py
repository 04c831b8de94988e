"""Runs jobs at once, on the caller's thread and stream, where a finished batch already lies."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache

import torch

from gpuaug.backends.base import Outputs
from gpuaug.backends.cpu import CpuBackend
from gpuaug.backends.kornia import KorniaBackend
from gpuaug.samples.jobs import Job

# Kept, so that a Triton kernel that has failed is not tried again for each batch.
_on_device = cache(KorniaBackend)


def render_here(
    jobs: Sequence[Job], device: torch.device, memory_format: torch.memory_format, use_triton: bool
) -> None:
    """Nothing waits for the device, since the sources and the outputs share the current stream."""
    card = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with card, torch.no_grad(), torch.autocast(device.type, enabled=False):
        if device.type == "cpu":
            work = CpuBackend(device, memory_format).begin()
            for job in jobs:
                work.add(job)
            return
        outputs = Outputs(
            lambda shape, dtype: torch.empty(shape, dtype=dtype, device=device), memory_format
        )
        _on_device(device, memory_format, use_triton).run([job.load() for job in jobs], outputs)
