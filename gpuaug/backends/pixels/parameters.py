"""Sends each sample's parameters to the device."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from gpuaug.device import uploads


def upload(rows: Sequence[Sequence[float]], pixels: torch.Tensor) -> torch.Tensor:
    """(B, N) float32 beside `pixels`."""
    return uploads.upload(rows, np.float32, pixels.device)


def columns(rows: Sequence[Sequence[float]], pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Each parameter as (B, 1, 1, 1)."""
    return upload(rows, pixels).view(len(rows), -1, 1, 1).split(1, dim=1)
