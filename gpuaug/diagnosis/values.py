"""Brings the values of a column of images back to what a screen shows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from gpuaug.diagnosis.entries import Entry
from gpuaug.samples.tags import latest_looks

Steps = Sequence[tuple[Sequence[float], Sequence[float]]]
"""Each (scale, offset) that was applied to pixels in [0, 1], in order."""

_SLACK = 0.02
_LEAST_CONTRAST = 0.2
_MOST_PROBES = 64


def normalization(mean: Sequence[float] | float, std: Sequence[float] | float) -> Steps:
    means, stds = (np.ravel(torch.as_tensor(one).cpu().double().numpy()) for one in (mean, std))
    if not stds.all():
        raise ValueError(f"std must not hold 0, but is {std}.")
    return [((1.0,), (-means).tolist()), ((1 / stds).tolist(), (0.0,))]


_USUAL: tuple[Steps, ...] = (
    [((2.0,), (-1.0,))],
    [((1.0,), (-0.485, -0.456, -0.406)), ((1 / 0.229, 1 / 0.224, 1 / 0.225), (0.0,))],
    [((255.0,), (0.0,))],
)


class Reading(NamedTuple):
    """The steps to undo, and whether they are only a guess."""

    steps: Steps
    is_guess: bool = False

    def pixels(self, entry: Entry) -> np.ndarray:
        """HWC uint8 RGB. Of more than three channels the first three show, and of two the first."""
        planes = _undone(_floats(entry.value.reshape(-1, *entry.value.shape[-2:])), self.steps)
        planes = planes[:3] if len(planes) > 2 else planes[[0, 0, 0]]
        shown = np.rint(np.nan_to_num(planes).clip(0, 1) * 255).astype(np.uint8)
        return np.ascontiguousarray(shown.transpose(1, 2, 0))


def reading_of(column: Sequence[Entry], given: Steps | None) -> Reading:
    """One reading for all, so that a darker draw looks darker."""
    first = column[0]
    if first.kind == "depth":
        return Reading(_stretch(_probes(column)))
    if first.value.dtype in (torch.uint8, torch.uint16):
        return Reading([((torch.iinfo(first.value.dtype).max,), (0.0,))])
    channels = len(first.value)
    if given is not None:
        if not _suits(given, channels):
            raise ValueError(f"mean and std must have 1 or {channels} values, as the images do.")
        return Reading(given)
    if len(first.look) > 2:
        others = [entry.look[2] for entry in column if len(entry.look) > 2]
        steps = [step for step in first.look[2] if all(step in other for other in others)]
        was_unsigned = first.look[3]
        if _suits(steps, channels) and (was_unsigned or _fit(_probes(column), steps) is not None):
            return Reading(steps)
    return _guess(_probes(column))


def _guess(probes: np.ndarray) -> Reading:
    """The known normalization that fills [0, 1] best without leaving it, or else a stretch."""
    if _fit(probes, ()) is not None:
        return Reading(())
    recent = [look[2] for look in list(latest_looks.values()) if look[0] == "image"]
    candidates = [steps for steps in (*recent, *_USUAL) if _suits(steps, len(probes))]
    best = max(candidates, key=lambda steps: _fit(probes, steps) or 0.0)
    if (_fit(probes, best) or 0.0) < _LEAST_CONTRAST:
        best = _stretch(probes)
    return Reading(best, is_guess=True)


def _floats(tensor: torch.Tensor) -> np.ndarray:
    return tensor.cpu().float().numpy()


def _probes(column: Sequence[Entry]) -> np.ndarray:
    """A (C, N, 1) grid of the column's pixels, padding left out."""
    grids = []
    for entry in column:
        height, width = entry.extent or entry.value.shape[-2:]
        stride = max(1, max(height, width) // _MOST_PROBES)
        grid = entry.value[..., :height:stride, :width:stride]
        grids.append(_floats(grid).reshape(-1, grid.shape[-2] * grid.shape[-1], 1))
    return np.concatenate([grid for grid in grids if len(grid) == len(grids[0])], axis=1)


def _suits(steps: Steps, channels: int) -> bool:
    return all(len(values) in (1, channels) for step in steps for values in step)


def _undone(planes: np.ndarray, steps: Steps) -> np.ndarray:
    for step in reversed(steps):
        scale, offset = (np.array(values, np.float32).reshape(-1, 1, 1) for values in step)
        planes = (planes - offset) / scale
    return planes


def _range(values: np.ndarray) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    low, high = np.percentile(finite, (0.5, 99.5)) if finite.size else (0.0, 1.0)
    return float(low), float(high)


def _fit(probes: np.ndarray, steps: Steps) -> float | None:
    """How much of [0, 1] the pixels span once `steps` are undone; None if they leave it."""
    low, high = _range(_undone(probes, steps))
    return high - low if low >= -_SLACK and high <= 1 + _SLACK else None


def _stretch(probes: np.ndarray) -> Steps:
    low, high = _range(probes)
    return [((high - low or 1.0,), (low,))]
