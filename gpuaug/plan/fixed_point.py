"""Coordinates as int64 that count in 2**-32 of a pixel.

float32 would pick other pixels of a wide image than the CPU does. MPS has no float64, and most
cards run it slowly.
"""

from __future__ import annotations

import numpy as np

BITS = 32
_LARGEST = 2.0**29


def fixed(values: np.ndarray) -> np.ndarray:
    """Whole numbers that are still float64, since an upload converts them."""
    return np.rint(values.clip(-_LARGEST, _LARGEST) * 2.0**BITS)
