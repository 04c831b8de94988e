"""`skimage.exposure`, with `adjust_gamma` recorded."""

from __future__ import annotations

from typing import Any

from numpy import ndarray

from gpuaug.plan.steps.tones import Gamma
from gpuaug.samples.calls import NotRecordable, recorder
from gpuaug.samples.tracks import Plan
from gpuaug.skimage import steps

__all__ = ["adjust_gamma"]

_library = steps.library("exposure")
__getattr__ = _library.passes


@_library.records
def adjust_gamma(image: Any, gamma: float = 1, gain: float = 1) -> Any:
    """`gain * image ** gamma`, where white counts as 1."""
    if gamma < 0:
        raise NotRecordable(f"gamma={gamma}")
    return steps.as_image(image)._step(_adjust_gamma.step(gamma, gain), _is_inexact=True)


@recorder
def _adjust_gamma(plan: Plan, gammas: ndarray, gains: ndarray) -> None:
    plan.add(Gamma(gammas.astype(float), gains.astype(float)))
