"""Sends each sample's parameters to the device."""

from __future__ import annotations

from collections.abc import Sequence

import torch


def upload(rows: Sequence[Sequence[float]], pixels: torch.Tensor) -> torch.Tensor:
    """(B, N) float32 beside `pixels`, in one copy that the host does not wait for."""
    table = torch.tensor(rows, dtype=torch.float32, device="cpu")
    # CUDA stages the copy before it returns. MPS may read the source after it has been freed.
    return table.to(pixels.device, non_blocking=pixels.device.type != "mps")


def columns(rows: Sequence[Sequence[float]], pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Each parameter as (B, 1, 1, 1)."""
    return upload(rows, pixels).view(len(rows), -1, 1, 1).split(1, dim=1)
