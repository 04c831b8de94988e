"""The three ways to run a batch of programs. Each is imported only when it is used."""

from __future__ import annotations

import torch

from gpuaug.samples.jobs import Job


def render_now(job: Job) -> torch.Tensor:
    """One job's (C, H, W) output, computed on this thread."""
    from gpuaug.backends.cpu import render_alone

    return render_alone(job)
