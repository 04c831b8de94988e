"""A weighted sum of several treatments of one picture, as AugMix makes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from numpy import ndarray

from gpuaug.plan.ops import PixelOp


@dataclass(frozen=True)
class Accumulate(PixelOp):
    """Add the picture to a total, by `weights`, and go on from the picture that was added first.

    The last goes on from the total. So the branches lie end to end in a row's program, and run as
    any other passes do. Between these steps, a backend holds the first picture and the total.
    """

    weights: ndarray
    is_last: bool

    def add(self, pixels: Any, weights: Any, held: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
        """The pixels to go on from, and what to hold next. For arrays and tensors alike."""
        first, total = held[0] if held else pixels, pixels * weights
        if held:
            total += held[1]
        return (total, ()) if self.is_last else (first, (first, total))
