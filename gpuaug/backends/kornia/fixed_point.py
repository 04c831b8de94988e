"""Coordinates as int64 that count in 2**-32 of a pixel.

float32 would pick other pixels of a wide image than the CPU does. MPS has no float64, and most
cards run it slowly.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

BITS = 32
_LARGEST = 2.0**29


def fixed(values: np.ndarray) -> np.ndarray:
    """Whole numbers that are still float64, since an upload converts them."""
    return np.rint(values.clip(-_LARGEST, _LARGEST) * 2.0**BITS)


def from_first_centre(matrices: ArrayLike) -> np.ndarray:
    """(B, rows, 3) matrices that take a pixel's index rather than its centre, from flat ones."""
    table = np.array(matrices, np.float64)
    table = table.reshape(len(table), table.shape[1] // 3, 3)
    table[:, :, 2] += 0.5 * (table[:, :, 0] + table[:, :, 1])
    return table
