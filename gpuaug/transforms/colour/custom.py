"""A user's own function of pixels."""

from __future__ import annotations

from collections.abc import Callable

import torch

from gpuaug.plan.steps.function import Call, Portable
from gpuaug.samples.tracks import Plan
from gpuaug.transforms.base import Transform


class Lambda(Transform):
    """Run `function` on each image, on the device. Masks, boxes and points pass by.

    It takes a (C, H, W) tensor in the image's type and units at that step, which it may change in
    place, and returns one of the same shape and type. It must not move pixels: derive geometry
    from `Geometric`. Inside it, `gpuaug.rng()` follows the loader's seed.
    """

    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        if not callable(function):
            raise TypeError(f"Lambda takes a function of one tensor, not {function!r}.")
        self.function = Portable(function)

    def _extend(self, plan: Plan) -> None:
        plan.add(Call(self.function, plan.seeds()))
