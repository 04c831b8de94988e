"""Gives an image and its slices the shared memory of a NumPy array and its views."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

View = Callable[[Any], Any]
"""Takes an array to one of its views."""


class Family:
    """An image and the views taken of it, each of which lists the way to it in `_views`.

    They stay recorded until one of them is computed. From then on they are views of one array,
    and if that is written to, it replaces what was recorded.
    """

    def __init__(self, base: Any) -> None:
        self._base = base
        self.members: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._array: np.ndarray | None = None
        self._as_computed: bytes | None = None

    def pixels(self, views: tuple[View, ...]) -> np.ndarray:
        if self._array is None:
            track = self._base._track()
            self._array = track.leaf._compute(track)[0]
            self._as_computed = self._array.tobytes()
        pixels = self._array
        for view in views:
            pixels = view(pixels)
        return pixels

    def is_written_to(self) -> bool:
        if self._array is None:
            return False
        if self._as_computed is not None and self._array.tobytes() != self._as_computed:
            self._as_computed = None
        return self._as_computed is None

    def is_shared(self) -> bool:
        """Whether a change to one member could be seen through something else."""
        return self._array is not None or len(self.members) > 1
