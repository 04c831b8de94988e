"""Turns the loader's `backend` and `device` into something that runs."""

from __future__ import annotations

import torch

from gpuaug.backends.base import Backend

BACKENDS = ("auto", "dali", "kornia", "cpu")


def resolve_device(device: str | int | torch.device) -> torch.device:
    return torch.device("cpu" if device == "auto" else device)


def open_backend(name: str, device: torch.device, memory_format: torch.memory_format) -> Backend:
    if name == "dali":
        from gpuaug.backends.dali import DaliBackend

        return DaliBackend(device, memory_format)
    if name == "kornia":
        from gpuaug.backends.kornia import KorniaBackend

        return KorniaBackend(device, memory_format)
    from gpuaug.backends.cpu import CpuBackend

    return CpuBackend(device, memory_format)
